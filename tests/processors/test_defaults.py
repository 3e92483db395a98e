"""The default rules on runaways, what a file can do with the defaults, and what alerts show."""

import json
import random

import pytest

from statelog_processors.rules.loader import load_rules, parse_rules
from statelog_processors.rules.source import RulesError
from statelog_schemas.record.calls import StoredCall
from statelog_schemas.record.cause import Call, Cause
from statelog_schemas.record.marks import Family
from tests.processors.calling import Caller, alerts_of, fired
from tests.support.chains import START_US
from tests.support.folding import Folding

GROWTH = "rules: [{alert: Growth, doubling: {}}]"
PAYOUT = """rules: [{alert: Big, call: "call.name != 'payout' || call.input.amount <= 500"}]"""


def names(text):
    return {rule.identity.name for rule in parse_rules(text.encode()).rules}


def test_a_file_replaces_the_defaults_unless_it_asks_for_them():
    defaults, standing = {rule.identity.name for rule in load_rules(None).rules}, names("rules: []")
    own = "rules: [{alert: Mine, stall: 5m}]\n"
    assert defaults - standing >= {"Loop", "RepeatedFailure", "RunFailed", "RunawayGrowth", "RunawaySpawning"}
    assert names(own) == names(own + "defaults: false") == standing | {"Mine"}
    assert names(own + "defaults: true") == defaults | {"Mine"}
    assert names("defaults: {except: [Spike, Loop]}") == defaults - {"Spike", "Loop"}


def test_a_rule_takes_the_place_of_the_default_of_its_name():
    rules = parse_rules(b"defaults: true\nrules: [{alert: Loop, loop: {repeats: 5}}]").rules
    assert [rule.repeats for rule in rules if rule.kind == "loop"] == [5]


def test_a_file_for_the_first_release_may_use_any_name_that_is_new():
    for name in ("Unlogged", "RunFailed", "RepeatedFailure"):
        rules = parse_rules(f"rules: [{{alert: {name}, stall: 5m}}]".encode()).rules
        assert [rule.kind for rule in rules if rule.identity.name == name] == ["stall"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("defaults: {except: [Lop]}", 'did you mean "Loop"'),
        ("defaults: {except: Crash}", "always on"),
        ("defaults: [Loop]", "expected true, false"),
        ("gap_grace: 1s", '"rules" is missing'),
        ("rules: [{alert: A, call: call.nme == 'x'}]", 'did you mean "name"'),
        ("rules: [{alert: A, call: call.name > 5}]", "does not take a string and a number"),
        ("rules: [{alert: A, call: call.usage.tokens < 5}]", 'unknown field "tokens"'),
        ("rules: [{alert: A, invariant: call.name == 'x'}]", 'write a "call" rule'),
        ("rules: [{alert: A, invariant: state.n < 1, summary: 'It is {n}'}]", "{n} names no value"),
        ("rules: [{alert: A, call: state.ok, summary: '{call.nme}'}]", "names no value"),
        ("rules: [{alert: A, spawning: {agents: 1000000}}]", "at most 10,000"),
    ],
)
def test_a_mistake_is_refused(text, words):
    with pytest.raises(RulesError, match=words):
        parse_rules(text.encode())


@pytest.mark.parametrize(
    ("factors", "prompt_bytes", "bytes_max"),
    [
        *((factors, 0, 100_000) for factors in ([2], [3], [1.5], [1.5, 1.35])),
        ([1.6, 3.5, 2.2, 1.4, 2.9], 0, 400_000),
        ([2], 20_000, 1_000_000),
        ([3], 20_000, 2_000_000),
    ],
)
def test_a_state_that_multiplies_fires_before_it_is_large(factors, prompt_bytes, bytes_max):
    agent, size = Caller(state={"prompt": "p" * prompt_bytes}), 10.0
    while size < bytes_max:
        size *= factors[len(agent.records) // 2 % len(factors)]
        agent.log(state=agent.state | {"text": "x" * int(size)})
        agent.log(state=agent.state | {"n": agent.version})
    [alert] = alerts_of(agent, rules=GROWTH)
    assert alert.path == "/text"
    assert json.loads(alert.values)["bytes"] < bytes_max


@pytest.mark.parametrize("seed", range(10))
def test_a_conversation_with_results_of_all_sizes_does_not_multiply(seed):
    chance, agent = random.Random(seed), Caller()
    for turn in range(60):
        size = int(chance.lognormvariate(7, 1.5)) if turn % 2 else 200
        agent.log(state={"messages": [*agent.state["messages"], "x" * size]})
    assert fired(agent, rules=GROWTH) == []


def spawned(count, depth=1, seconds=1, **first):
    return [
        Caller(f"{depth}-{n}", start_us=START_US + n * seconds * 10**6, family=Family("root", depth), **first)
        for n in range(count)
    ]


def test_a_family_has_one_alert_in_whatever_order_its_spawns_arrive(tmp_path):
    records, ids = [agent.records[0] for agent in spawned(120)], set()
    for seed in range(3):
        random.Random(seed).shuffle(records)
        fold = Folding(tmp_path / str(seed), "defaults: true")
        fold.now_us += 200_000_000
        fold.feed(*records[:30])
        fold.restart()
        fold.feed(*records)
        fold.close()
        [alert] = [each for each in fold.alerts if each.rule == "RunawaySpawning"]
        ids.add((alert.id, alert.agent_id))
    assert ids == {(alerts_of(*spawned(120))[0].id, "root")}


def test_a_slow_or_modest_family_is_quiet_and_an_imported_one_notifies_nobody():
    assert fired(*spawned(50, depth=5)) == fired(*spawned(200, seconds=15)) == []
    assert [alert.notify for alert in alerts_of(*spawned(1, depth=6, imported=True))] == [False]


def test_a_call_is_judged_at_its_first_mention_even_if_its_id_repeats():
    def payout(amount, **more):
        return Cause("tool_call", "payout", "call_0", {"amount": amount}, **more)

    agent = (
        Caller().log(payout(900)).log(payout(900, output="paid")).log(Cause("tool_call", "payout", "call_0"))
    )
    agent.log(payout(5)).log(payout(901)).log(Cause("llm_call", "some-model")).log(payout(901))
    agent.log(Call("tool_call", "payout", input={"amount": 902}, stage="echo"))
    assert fired(agent, rules=PAYOUT) == [("Big", 1), ("Big", 5), ("Big", 7)]


def test_a_call_that_cannot_be_judged_is_reported_and_hides_none_beside_it():
    agent = Caller().log(
        [Call("tool_call", "payout", "a", {}), Call("tool_call", "payout", "b", {"amount": 900})]
    )
    big, failed = alerts_of(agent, rules=PAYOUT)
    assert (big.rule, json.loads(big.cause)["id"], failed.rule) == ("Big", "b", "RuleFailed")
    assert json.loads(big.values) == {"call.name": "payout", "call.input.amount": 900}


@pytest.mark.parametrize(
    ("fields", "summary"),
    [
        ("", "This does not hold: state.risk <= 1, where state.risk is 1.5."),
        ("summary: '{state.who} has a risk of {state.risk}.'", "Kim {state.risk} has a risk of 1.5."),
        ("annotations: {summary: 'Too risky {{ $value }}'}", "Too risky {{ $value }}"),
    ],
)
def test_an_alert_shows_its_values_and_its_rules_own_summary(fields, summary):
    agent = Caller(state={"risk": 1.5, "who": "Kim {state.risk}"})
    [alert] = alerts_of(agent, rules=f"rules: [{{alert: Risk, invariant: state.risk <= 1, {fields}}}]")
    assert (alert.summary, json.loads(alert.values)["state.risk"]) == (summary, 1.5)


def test_the_memory_of_the_first_release_is_migrated():
    rules = parse_rules(b"rules: [{alert: L, loop: {}}, {alert: F, repeated_failure: {}}]").rules
    loop, failing = rules[-2:]
    memory = loop.restore(loop.migrate({"call": "0123456789abcdef", "count": 40, "ids": ["c1"]}, 1))
    assert (len(memory.calls.actions), memory.calls.stuck) == (3, [["0123456789ab", ""]])
    streak = {"failure": "f", "arguments": "a", "count": 2, "varied": True, "undecided": False}
    saved = {"tools": {"open": streak}, "ids": ["c1"], "failed_ids": ["c1"], "words": {"c1": ["a"]}}
    memory = failing.restore(failing.migrate(saved, 1))
    assert memory.tools["open"].count == 2
    assert not memory.tracker.mention(StoredCall("tool_call", "open", "c1"), 9).is_first
