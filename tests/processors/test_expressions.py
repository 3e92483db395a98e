import random
from datetime import UTC, datetime
from decimal import Decimal

import cel
import pytest

from statelog_processors.rules.cel.expression import Expression
from statelog_processors.rules.loader import parse_rules
from statelog_processors.rules.plain import mutation_of
from statelog_processors.rules.source import RulesError
from statelog_schemas.errors import InvalidInput
from tests.support.chains import Chain


def holds(text, state):
    chain = Chain("a", state)
    return Expression(text).holds(chain.records[0], chain.head, None, 10)


@pytest.mark.parametrize("written", [100, 100.0, Decimal(100)], ids=repr)
@pytest.mark.parametrize(
    "text",
    [
        "90 <= state.n * 0.9 && 91 > state.n * 0.9",
        "state.n + 1 == 101 && 0.5 + state.n == 100.5 && state.n - 1u == 99",
        "state.n / 4 == 25 && state.n / 8.0 == 12.5 && 1.0 / state.n == 0.01",
        "state.n % 7 == 2 && -state.n % 7 == -2 && state.n % 7.5 == 2.5",
        "(state.n + 1) * 0.5 - 2 * state.n / 4 == 0.5",
        "state.n in [100] && state.n in [100.0] && [state.n] == [100] && state.n >= 100.0 && state.n <= 100",
        "['a', 'b'][state.n - 99] == 'b' && {100: true}[state.n]",
        "[1, 2.5].all(x, x * state.n >= 100)",
        "state.n * 0.5 == 50 && 7 / 2 == 3 && -7 / 2 == -3 && 'a' + 'b' == 'ab' && [1] + [2] == [1, 2]",
        "state.n * 0.5 == 50 && mutation.time + duration('1h') - mutation.time == duration('60m')",
        "string(state.n) == '100' && state.n / 0.0 > 1e308",
        "state.n" + " + 0.5 + 1" * 90 + " == 235",
    ],
    ids=lambda text: text[:40],
)
def test_arithmetic_works_however_a_number_was_written(text, written):
    assert holds(text, {"n": written}) is True


@pytest.mark.parametrize(
    "text",
    [
        "size(state.name) == 5 && state.name.size() == 5 && size('héllo') <= 5",
        "size('👍🏽') == 2 && size(state.name + 'é') == 6 && size(bytes(state.name)) == 6",
        "size(state.names) == 2 && size(state) == 2 && state.names.all(string, string.size() == 1)",
        "size(state.names.filter(x, size(x) == 1)) == 2 && size(state.names[size('é')]) == 1",
        "size( // of the name\n state.name\n) * 0.5 == 2.5",
        "size(string(" * 11 + "'é'" + "))" * 11 + " == 1",
    ],
)
def test_size_counts_code_points(text):
    assert holds(text, {"name": "héllo", "names": ["é", "名"]}) is True


@pytest.mark.parametrize(
    ("text", "column", "words"),
    [
        ("state.costs.sum() < 5", 13, 'unknown method "sum"'),
        ("len(state.items) < 5", 1, "write size"),
        ("state.name.startswith('a')", 12, 'did you mean "startsWith"'),
        ("matches(state.name, 'a')", 1, "is a method"),
        ("agent.metadata.team == 'x'", 7, 'unknown field "metadata"; expected one of: id, type, tags'),
        ("mutation['cause'].nmae == 'x'", 19, 'did you mean "name"'),
        ("agent.id.length > 3", 10, "write size"),
        ("state.done == True", 15, "write true"),
        ("state.items.all(x, x > 0) && x > 0", 30, 'unknown variable "x"'),
        ("size(state.a, state.b) > 0", 1, "takes 1 argument, not 2"),
        ("state.items.all(i, x, x > 0)", 13, "takes 2 arguments, not 3"),
        ("state.items.all(1, true)", 17, "expected a name"),
        ("mutation.time.getHours('UTC') < 18", 15, "takes 0 arguments"),
        ("0 < state.risk < 1", 16, "a < b && b < c"),
        ("mutation.time > '2030-01-01'", 15, "does not take a timestamp and a string"),
        ("mutation.paths.contains('/a')", 16, "x in list"),
        ("'x' in agent.id", 5, "text.contains"),
        ("size(state.items)", 1, "gives a number"),
        ("has(state['a b'])", 5, "in state"),
        ("state.a > 1 and state.b > 1", 13, "write &&"),
        ("state.a = 1", 9, "write =="),
        ("state.a == “x”", 12, "straight quotes"),
        ("state.name.matches('(?=a)')", 20, "look-around"),
        ("mutation.time - state.at < duration('1d')", 37, "'36h'"),
        ("state.at < timestamp('2030-01-01')", 22, "expected a time"),
    ],
)
def test_what_can_never_run_is_refused_with_its_place(text, column, words):
    with pytest.raises(RulesError, match=f"rules:3:16: .* at its line 1, column {column}: .*{words}"):
        parse_rules(f"rules:\n  - alert: A\n    invariant: |\n      {text}".encode())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("state.absent * 0.5 > 1", "there is no key 'absent'"),
        ("state.none * 0.5 > 1", r"^\* does not take null and float$"),
        ("state.yes + 1 > 1", "does not take bool and int"),
        ("state.text * 2 == 'aa'", "does not take str and int"),
        ("size(state.none) > 1", r"size\(\) got a value"),
        ("state.none > 1", "such as null"),
        ("1 / state.zero > 1", "divided by zero"),
        ("state.text", "gave str"),
        ("state.items.length > 0", "write size"),
    ],
)
def test_a_failure_names_its_cause_and_is_not_logged(text, words, caplog):
    with pytest.raises(InvalidInput, match=words):
        holds(text, {"none": None, "yes": True, "text": "a", "zero": 0, "items": []})
    assert caplog.records == []


def test_it_knows_what_it_reads():
    text = (
        "has(state.a.b) && state['c d'].e[0].f > previous.g && state.h.all(state, state.i) && 'state.j' != ''"
    )
    assert Expression(text).paths == {"state": [("a", "b"), ("c d", "e"), ("h",)], "previous": [("g",)]}


# No map has two keys, since the library loops over them in a random order.
STATE = {
    "i": 7, "j": -2, "f": 2.5, "w": 4.0, "s": "abc", "b": True, "z": None, "l": [1, 2.0, 3],
    "m": {"a": 1}, "t": datetime(2030, 1, 1, tzinfo=UTC),
}  # fmt: skip
LEAVES = [
    *(f"state.{key}" for key in STATE), "state.i", "state.f", "state.absent", "state['m'].a", "agent.id",
    "agent.tags", "mutation.version", "mutation.time", "mutation.paths", "mutation.cause.input",
    "0", "2", "0x10", "3u", "0.5", "1e2", "'a'", '"12"', r"r'\d'", "'''a'b'''", "b'a'", "true",
    "false", "null", "int", "duration('1h')", "has(state.m.a)", "has(state.q)", "x", "[]", "{'a': 2}",
]  # fmt: skip
SYMBOLS = ["+", "-", "*", "/", "%", "+", "-", "<", "<=", ">", ">=", "==", "!=", "in", "&&", "||"]
FUNCTIONS = ["size", "int", "uint", "double", "string", "bytes", "type", "dyn", "timestamp", "duration"]
FORMS = [
    *(f"@ {symbol} @" for symbol in SYMBOLS),
    *(f"{name}(@)" for name in FUNCTIONS),
    *(f"(@).{name}(x, @)" for name in ("all", "exists", "exists_one", "filter", "map")),
    *(f"(@).{name}(@)" for name in ("contains", "startsWith", "endsWith", "matches")),
    "(@)", "!(@)", "-(@)", "--(@)", "(@) ? (@) : @", "[@, @]", "{'a': @}", "(@)[@]", "(@).a", "(@).size()",
    "(@).getHours()", "(@).getDayOfWeek()", "optional.of(@).orValue(@)", "state.l.map(x, @, @)",
]  # fmt: skip


def generated(chance, depth):
    if not depth or chance.random() < 0.15:
        return chance.choice(LEAVES)
    first, *rest = chance.choice(FORMS).split("@")
    return first + "".join(generated(chance, depth - 1) + piece for piece in rest)


def test_an_expression_that_the_library_can_evaluate_keeps_its_meaning():
    chance, chain, compared = random.Random(1), Chain("a", STATE), 0
    [record] = chain.records
    variables = {
        "state": STATE,
        "mutation": mutation_of(record),
        "agent": {"id": "a", "type": "test", "tags": {}},
    }
    for _ in range(6000):
        inner = generated(chance, chance.randint(1, 3))
        try:
            value = cel.evaluate(inner, variables)
            text = f"({inner}) == {value!r}" if type(value) in (int, float, str) else f"({inner}) == true"
            expected = cel.evaluate(text, variables)
        except Exception:
            continue
        try:
            expression = Expression(text)
        except InvalidInput:
            # It worked only by passing over a part that can never run.
            assert any(lazy in text for lazy in ("&&", "||", "?", "(x, ")), text
            continue
        assert expression.holds(record, chain.head, None, 10) is expected, text
        compared += 1
    assert compared > 1000
