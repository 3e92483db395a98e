"""Users' expressions, schemas and functions are ended at a time limit, and cannot harm their host."""

import json
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import jsonschema
import psutil
import pytest

from statelog_processors.core.backtest import backtest
from statelog_processors.rules.json_schema import SchemaCheck
from statelog_processors.rules.limited import runner
from statelog_processors.rules.loader import load_rules, parse_rules
from statelog_processors.rules.source import RulesError
from tests.support.chains import Chain
from tests.support.server import STATELOG, cli
from tests.support.workers import until

NAME = r"schema: {properties: {name: {pattern: '^(\w+\s?)*$'}}}"
LOOPS = "state.items.exists(a, state.items.exists(b, state.items.exists(c, a + b + c < 0)))"
HARD = {"name": "a" * 44 + "!", "items": list(range(1000))}
MODULE = """
import ctypes, os, re, time
calls = 0

def check(state, previous, mutation):
    exec(state.get("do", ""))
    return state.get("say")

def count(state, previous, mutation):
    global calls
    calls += 1
    return f"{calls} {state!r} {previous!r} {mutation['agent_id']} {mutation['time'].year}"
"""


@pytest.fixture
def rules_file(tmp_path):
    (tmp_path / "checks.py").write_text(MODULE)

    def write(rule):
        (tmp_path / "rules.yml").write_text(f"rules: [{{alert: Tested, {rule}}}]")
        return tmp_path / "rules.yml"

    return write


def summaries(rules, **states):
    """By rule and agent. Each agent has one record, and they come in the order given."""
    alerts = backtest(rules, [Chain(name, state).records[0] for name, state in states.items()])
    return {(alert.rule, alert.agent_id): alert.summary for alert in alerts}


@pytest.mark.parametrize(
    ("rule", "hard", "wrong"),
    [
        (NAME, HARD, {"name": "!"}),
        (f"invariant: '!{LOOPS}'", HARD, {"items": [-1]}),
        ("python: checks:check", {"do": "while True: pass"}, {"say": "No."}),
    ],
    ids=["schema", "invariant", "python"],
)
def test_a_rule_is_cut_off_and_goes_on_with_other_agents(rules_file, rule, hard, wrong):
    found = summaries(load_rules(rules_file(f"{rule}, time_limit: 0.2s")), hard=hard, wrong=wrong)
    assert set(found) == {("RuleFailed", "hard"), ("Tested", "wrong")}
    assert "more than 0.2 s of CPU time" in found["RuleFailed", "hard"]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("os._exit(3)", "exited with status 3"),
        ("ctypes.string_at(0)", "Segmentation fault"),
        ("raise SystemExit", "tried to exit"),
        ("raise KeyboardInterrupt", "KeyboardInterrupt"),
        ("input()", "EOFError"),
        ("bytearray(3 * 1024**3)", "more than 2 GiB of memory"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_function_that_misbehaves_is_reported(rules_file, code, words):
    found = summaries(load_rules(rules_file("python: checks:check")), bad={"do": code}, wrong={"say": "No."})
    assert words in found["RuleFailed", "bad"]
    assert found["Tested", "wrong"] == "No."


def test_waiting_is_not_charged_as_cpu_time_but_has_an_end(rules_file, monkeypatch):
    rules = load_rules(rules_file("python: checks:check, time_limit: 0.1s"))
    assert summaries(rules, slow={"do": "time.sleep(0.3)", "say": "No."}) == {("Tested", "slow"): "No."}
    monkeypatch.setattr(runner, "WAIT_EXTRA_SECONDS", 0)
    assert "gave no answer" in summaries(rules, stuck={"do": "time.sleep(1000)"})["RuleFailed", "stuck"]


def test_a_function_gets_python_values_and_its_module_is_loaded_once(rules_file):
    state = {"pair": (1, 2), "at": datetime(2030, 1, 1, tzinfo=UTC)}
    first, reloaded = (load_rules(rules_file("python: checks:count")) for _ in range(2))
    assert summaries(first, a=state) == {("Tested", "a"): f"1 {state!r} None a 2023"}
    assert summaries(reloaded, b={}) == {("Tested", "b"): "2 {} None b 2023"}


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("while True: pass", "CPU time"),
        ("import os; os._exit(1)", "exited with status 1"),
        ("import absent", "ModuleNotFoundError"),
        ("def check(state): pass", "must take the arguments"),
        ("async def check(state, previous, mutation): pass", "without async"),
        ("check = 1", "not a function"),
    ],
)
def test_a_module_that_cannot_run_is_refused(rules_file, tmp_path, monkeypatch, module, words):
    monkeypatch.setattr(runner, "LOADING_SECONDS", 1)
    (tmp_path / "checks.py").write_text(module)
    with pytest.raises(RulesError, match=f"1:33: .*cannot load checks:check: .*{words}"):
        load_rules(rules_file("python: checks:check"))


def test_the_child_dies_with_its_parent_even_inside_a_regular_expression(rules_file, tmp_path):
    mark = tmp_path / "pid"
    code = f"open({str(mark)!r}, 'w').write(str(os.getpid())); re.match('(a+)+$', 'a' * 60 + '!')"
    rules_file("python: checks:check, time_limit: 30s")
    test = {"name": "hangs", "agents": [{"id": "a", "initial": {"do": code}}], "expect": []}
    (tmp_path / "test.yml").write_text(json.dumps({"rules": "rules.yml", "tests": [test]}))
    with subprocess.Popen([*STATELOG, "rules", "test", tmp_path / "test.yml"]) as parent:
        child = psutil.Process(int(until(lambda: mark.exists() and mark.read_text())))
        os.kill(parent.pid, signal.SIGKILL)

    def has_died():
        try:
            assert sum(child.cpu_times()[:2]) < 5
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(has_died)


def test_a_child_outlives_the_thread_that_started_it(rules_file):
    with ThreadPoolExecutor(1) as thread:
        rules = thread.submit(load_rules, rules_file("python: checks:count")).result()
        thread.submit(summaries, rules, a={}).result()
    assert summaries(rules, b={})["Tested", "b"].startswith("2 ")


def test_rules_test_reports_a_time_out_and_keeps_prints_out_of_its_json(rules_file, tmp_path):
    rules_file("python: checks:check, time_limit: 0.2s")
    test = {"name": "hangs", "agents": [{"id": "a", "initial": {"do": "print('hello')\nwhile True: pass"}}]}
    (tmp_path / "test.yml").write_text(json.dumps({"rules": "rules.yml", "tests": [test | {"expect": []}]}))
    done = cli("rules", "test", tmp_path / "test.yml", "--json")
    assert (done.returncode, "hello" in done.stderr) == (1, True)
    assert "CPU time" in json.loads(done.stdout)[0]["problems"][0]


def test_the_limit_is_set_for_a_file_or_a_rule_and_changes_no_identity():
    text = "rules: [{alert: A, invariant: state.a}, {alert: B, invariant: state.b%s}]"
    usual, limited = (
        parse_rules((text % "").encode()),
        parse_rules(f"time_limit: 5s\n{text % ', time_limit: 1s'}".encode()),
    )
    assert [rule.cpu_seconds for rule in usual.rules[-2:] + limited.rules[-2:]] == [2, 2, 5, 1]
    assert usual.by_key.keys() == limited.by_key.keys()
    with pytest.raises(RulesError, match="to 30s"):
        parse_rules(b"{time_limit: 5m, rules: []}")
    with pytest.raises(RulesError, match="only invariant, call, schema and python"):
        parse_rules(b"rules: [{alert: A, stall: 5m, time_limit: 1s}]")


def test_an_expression_without_loops_is_cut_off_too_if_its_values_are_large():
    text = f"size({' + '.join(['state.n'] * 90)}) > 0"
    rules = parse_rules(f"rules: [{{alert: Tested, invariant: {text}, time_limit: 0.05s}}]".encode())
    assert set(summaries(rules, small={"n": [1]}, large={"n": [1] * 200_000})) == {("RuleFailed", "large")}


def test_an_id_pattern_with_many_stars_does_not_backtrack():
    rules = parse_rules(b"rules: [{alert: Tested, agents: {id: '%sb'}, invariant: 'false'}]" % (b"*a" * 40))
    assert set(summaries(rules, **{"a" * 200: {}, "a" * 200 + "b": {}})) == {("Tested", "a" * 200 + "b")}


@pytest.mark.parametrize("draft", ["", "$schema: 'http://json-schema.org/draft-07/schema#', "])
def test_unique_items_checks_20_000_objects_within_the_limit(draft):
    rules = parse_rules(
        b"rules: [{alert: Tested, schema: {%sproperties: {n: {uniqueItems: true}}}}]" % draft.encode()
    )
    items = [{"id": n, "tags": [n]} for n in range(20_000)]
    found = summaries(rules, good={"n": items}, wrong={"n": [*items, {"tags": [7.0], "id": 7}]})
    assert set(found) == {("Tested", "wrong")}


def test_unique_items_agrees_with_the_library():
    chance, schema = random.Random(1), {"uniqueItems": True}
    pool = [0, 1, 1.0, True, False, None, "1", [], {}, [1], [True], [1.0], {"a": 1}, {"a": True}, {"a": [0]}]
    ours, theirs = SchemaCheck(schema), jsonschema.Draft202012Validator(schema)
    for _ in range(500):
        items = [{"item": each} for each in chance.choices(pool, k=3)]
        assert (ours(items) is None) == theirs.is_valid(items), items


def test_a_reference_that_leads_nowhere_is_refused():
    text = "rules: [{alert: A, schema: {items: {$ref: '%s'}, $defs: {a: {not: {$ref: '#'}}, b: {$ref: x}}}}]"
    parse_rules((text % "#/$defs/a").encode())
    for reference in ("#/$defs/c", "other.json", "#/$defs/b"):
        with pytest.raises(RulesError, match="leads nowhere"):
            parse_rules((text % reference).encode())
