"""The rules that tell an agent which is stuck from one which repeats itself and gets on."""

import json
import random

import pytest

from statelog_processors.core.backtest import backtest
from statelog_processors.core.rule import RuleSet
from statelog_processors.rules.loader import parse_rules
from statelog_processors.rules.progress.results import failure_digest
from statelog_schemas.record.cause import Call, Cause
from tests.processors.calling import Caller, alerts_of, fired
from tests.support.folding import Folding

LOOP = "rules: [{alert: Loop, loop: {repeats: 3}}]"
FAILING = "rules: [{alert: Failing, repeated_failure: {repeats: 3}}]"


def lookup(name, result="nothing"):
    return name, {"q": "fees"}, result


@pytest.mark.parametrize("length", [1, 2, 3, 4, 9])
def test_a_cycle_fires_on_the_result_that_completes_its_third_round(length):
    agent = Caller().user().tools(lookup("first"))
    for _ in range(3):
        for number in range(length):
            agent.tools(lookup(f"t{number}"))
    completed = agent.version
    for number in range(5 * length):
        agent.tools(lookup(f"t{number % length}"))
    [alert] = alerts_of(agent)
    assert (alert.rule, alert.version, alert.status) == ("Loop", completed, "firing")


def test_the_alert_says_what_repeats_and_how_often():
    single, cycle, batch = (Caller(name).user() for name in ("a", "b", "c"))
    for _ in range(3):
        single.tools(lookup("search"))
        cycle.tools(lookup("open")).tools(lookup("grep"))
        batch.tools(lookup("open"), ("open", {"q": 2}, "x"), lookup("grep"))
    alerts = sorted(alerts_of(single, cycle, batch), key=lambda alert: alert.agent_id)
    assert [alert.summary for alert in alerts] == [
        "search was called 3 times in a row with the same input, and gave the same result.",
        "The calls to open and grep were made in turn 3 times with the same inputs, and gave the same "
        "results.",
        "The calls to open (2) and grep were made together 3 times with the same inputs, and gave the same "
        "results.",
    ]
    shown = {"tool": "search", "input": {"q": "fees"}, "output": "nothing", "repeats": 3, "since_version": 3}
    assert json.loads(alerts[0].values) == shown


@pytest.mark.parametrize("seed", range(20))
def test_a_batch_repeats_in_any_order_and_one_changing_result_is_progress(seed):
    chance = random.Random(seed)
    size, stuck, working = chance.randint(2, 12), Caller("stuck").user(), Caller("working").user()
    for turn in range(6):
        for agent in (stuck, working):
            calls = [lookup(f"t{n}", turn if agent is working and not n else "same") for n in range(size)]
            chance.shuffle(calls)
            agent.tools(*calls, order=chance.sample(range(size), size), together=chance.random() < 0.3)
        if turn == 2:
            completed = stuck.version
    assert [(each.agent_id, each.version) for each in alerts_of(stuck, working)] == [("stuck", completed)]


def test_a_batch_is_not_judged_until_all_of_it_has_ended():
    agent = Caller().user().tools(lookup("a")).tools(lookup("a")).tools(lookup("a"), lookup("new"))
    assert fired(agent) == []


def test_like_calls_side_by_side_count_once():
    assert fired(Caller().user().tools(*5 * [lookup("roll")])) == []


def test_polling_is_quiet_until_the_answer_stops_changing_and_resolves_when_it_moves():
    agent = Caller().user()
    for done in range(200):
        agent.tools(("status", {"job": 1}, {"done": done})).tools(("sleep", {"seconds": 5}, None))
    assert fired(agent) == []
    for done in (200, 200, 200, 201):
        agent.tools(("status", {"job": 1}, {"done": done})).tools(("sleep", {"seconds": 5}, None))
    assert [(alert.rule, alert.status) for alert in alerts_of(agent)] == [("Loop", "resolved")]


def test_separate_turns_and_separate_runs_start_afresh():
    asked, scheduled = Caller("asked"), Caller("scheduled")
    for turn in range(6):
        asked.user("Again").tools(lookup("balance")).tools(lookup("balance")).log(status="succeeded")
        scheduled.run = f"night-{turn}"
        scheduled.log(status="running").tools(("get", {"n": turn}, OSError("down"))).log(status="succeeded")
    assert fired(asked, scheduled) == []


def test_edits_and_test_runs_are_quiet_while_the_results_change():
    agent = Caller().user()
    for left in range(9, 0, -1):
        agent.tools(("fix", {}, "ok")).tools(("test", {}, AssertionError(f"{left} failed in 0.{left}s")))
        agent.tools(("lint", {"run": left}, AssertionError(f"{left * 100} problems")))
    assert fired(agent) == []


def test_calls_whose_content_was_not_recorded_are_no_loop():
    agent = Caller().user()
    for _ in range(6):
        agent.log(Call("tool_call", "search"))
    assert fired(agent) == []


def test_a_call_that_was_interrupted_does_not_hide_a_loop():
    agent = Caller().user()
    for turn in range(3):
        agent.log(Call("tool_call", "pay", input={"q": "fees"}, stage="begun", key=f"left-{turn}"))
        agent.log(status="waiting").log(status="running").tools(lookup("pay"))
    assert fired(agent) == [("Loop", agent.version)]


def test_a_loop_runs_out_once_its_run_has_ended(tmp_path):
    agent = Caller().user().tools(lookup("a")).tools(lookup("a")).tools(lookup("a")).log(status="stopped")
    fold = Folding(tmp_path, LOOP)
    assert fold.feed(*agent.records) == [("Loop", "firing", 10)]
    assert fold.wait(301) == [("Loop", "resolved", 10)]
    fold.close()


def said(agent, text):
    message = {"type": "ai", "content": text, "id": f"m{agent.version}", "usage_metadata": agent.version}
    return [*agent.state["messages"], message]


@pytest.mark.parametrize(
    ("writes", "is_stuck"),
    [
        (lambda agent, name, turn: {}, True),
        (lambda agent, name, turn: {"next": name}, True),
        (lambda agent, name, turn: {"messages": said(agent, name)}, True),
        (lambda agent, name, turn: {"last": said(agent, name)[-1]}, True),
        (lambda agent, name, turn: {"messages": said(agent, f"draft {turn}")}, False),
        (lambda agent, name, turn: {"done": turn}, False),
        (lambda agent, name, turn: {"messages": [*agent.state["messages"], {"id": turn}]}, False),
    ],
)
def test_two_nodes_are_judged_by_what_they_write(writes, is_stuck):
    agent = Caller().user()
    for turn in range(8):
        for name in ("write", "review"):
            agent.model(name).node(name, **writes(agent, name, turn))
    summaries = [alert.summary.replace("review and write", "write and review") for alert in alerts_of(agent)]
    assert summaries == is_stuck * ["write and review ran in turn 3 times with the same results."]


def test_a_graph_that_polls_through_a_tool_is_judged_by_the_tool():
    agent = Caller().user()
    for turn in range(8):
        agent.node("agent").tools(lookup("status", turn)).node("tools")
    assert fired(agent) == fired(agent, rules="rules: [{alert: L, loop: {ignore: status}}]") == []


@pytest.mark.parametrize("is_stuck", [True, False])
def test_hand_overs_are_a_loop_unless_something_new_is_said(is_stuck):
    agent = Caller().user()
    for turn in range(5):
        for name in ("billing", "triage"):
            agent.model("" if is_stuck else f"draft {turn}").log(Call("handoff", name))
    assert [rule for rule, _ in fired(agent)] == is_stuck * ["Loop"]


@pytest.mark.parametrize("is_stuck", [True, False])
def test_a_conversation_without_tools_is_a_loop_if_the_same_is_said(is_stuck):
    agent = Caller().user()
    for turn in range(5):
        for text in ("A draft." if is_stuck else f"Draft {turn}.", "Try again."):
            agent.log(Call("llm_call", "some-model", output=text), {"messages": said(agent, text)})
    summaries = [alert.summary for alert in alerts_of(agent)]
    assert summaries == is_stuck * ["The model repeated the same 2 messages 3 times, and called no tool."]


def test_one_answer_to_many_questions_is_no_loop():
    agent = Caller().user().node("load")
    for _ in range(10):
        agent.model("spam")
    assert fired(agent.node("classify", done=True)) == []


def test_plain_causes_with_results():
    def search(call_id, **result):
        return Cause("tool_call", "search", call_id, {"q": "fees"}, **result)

    same_id, two_records, polling, one_call = map(Caller, ("same id", "two records", "polling", "one call"))
    for turn in range(3):
        same_id.log(Cause("llm_call", "some-model")).log(search("call_0", output="nothing"))
        two_records.log(search(f"c{turn}")).log(Cause("tool_result", id=f"c{turn}", output="nothing"))
        polling.log(search(f"c{turn}")).log(search(f"c{turn}", output=turn))
        one_call.log(search("c1", output="nothing"))
    alerts = alerts_of(same_id, two_records, polling, one_call)
    assert [(alert.agent_id, alert.version) for alert in alerts] == [("same id", 6), ("two records", 6)]
    assert {alert.summary.split()[0] for alert in alerts} == {"search"}


@pytest.mark.parametrize("seed", range(30))
def test_without_results_a_loop_is_the_same_call_in_a_row(seed):
    chance, agent = random.Random(seed), Caller()
    repeats, last, count, expected = chance.randint(2, 4), None, 0, []
    for number in range(80):
        call = chance.choice("aab"), chance.choice([1, 1, 1, None])
        last, count = call, count + 1 if call == last else 1
        call_id = chance.choice(["", f"c{number}"])
        agent.log(Cause("tool_call", call[0], call_id, call[1]))
        expected += [("Loop", agent.version)] * (count == repeats)
        for _ in range(chance.randrange(3)):
            agent.log(Cause("tool_call", call[0], call_id) if call_id else Cause("llm_call", "m"))
    assert fired(agent, rules=LOOP.replace("3", str(repeats))) == expected


def test_without_results_a_batch_on_one_record_still_repeats():
    agent = Caller()
    for turn in range(3):
        agent.log([Cause("tool_call", name, f"{name}{turn}", {}) for name in "ab"])
    assert fired(agent) == [("Loop", 3)]


@pytest.mark.parametrize(
    "error",
    [
        "503 from upstream (request {n})",
        "Rate limited, request_id=req_{n}Xk; retry after {n} seconds",
        "no such order: order-{n} [attempt {n}]",
        "Gateway timeout #{n} at 2026-01-0{n}T10:00:0{n}Z after {n}00 ms",
        '{{"code": 500, "requestId": "{n}f3a"}}',
        "backend 1700{n} (a1b2c3d{n})",
    ],
)
@pytest.mark.parametrize("form", [OSError, "Error: {}".format, lambda text: {"error": text}])
def test_a_tool_keeps_failing_under_changing_arguments_and_request_numbers(error, form):
    changing, same = Caller("changing").user(), Caller("same").user()
    for n in range(1, 4):
        changing.tools(("think", {"n": n}, n)).tools(("get", {"id": f"order-{n}"}, form(error.format(n=n))))
        same.tools(("get", {}, form(error.replace("order-{n}", "it").format(n=n))))
    assert fired(changing, rules=FAILING) == [("Failing", changing.version)]
    assert fired(same, rules=LOOP) == [("Loop", same.version)]


@pytest.mark.parametrize(
    "error",
    [
        "{n} tests failed",
        "HTTP 50{n}",
        "only {n}0000 of 90000 bytes",
        "test_parses_dates_{n} failed",
        "line {n}",
    ],
)
def test_failures_that_say_something_else_differ(error):
    assert failure_digest(error.format(n=1)) != failure_digest(error.format(n=2))


def test_failures_that_were_asked_for_together_count_once_and_a_success_ends_them():
    agent = Caller().user().tools(*[("get", {"n": n}, OSError("down")) for n in range(9)]).model()
    for n in range(9):
        agent.log(Call("tool_call", "get", input={"n": n}, error=OSError("down")))
    for n in range(9):
        agent.tools(("get", {"n": n}, OSError("down") if n % 3 else "Error count: 0"))
    assert fired(agent, rules=FAILING) == []


def test_memory_holds_no_output_and_survives_a_restart_at_any_record(tmp_path):
    agent = Caller().user()
    for _ in range(4):
        agent.tools(lookup("a", "PRIVATE"), lookup("b"), order=[1, 0])
    for n in range(4):
        agent.tools(("get", {"n": n}, OSError("PRIVATE")))
    for n in range(6):
        agent.node("ab"[n % 2])
    rules = "rules: [{alert: Loop, loop: {}}, {alert: Failing, repeated_failure: {}}]"
    fold = Folding(tmp_path, rules)
    for record in agent.records:
        fold.feed(record)
        assert "PRIVATE" not in repr(fold.agent().watch.memories)
        fold.restart()
    fold.close()
    assert [(each.rule, each.version) for each in fold.alerts if each.status == "firing"] == fired(
        agent, rules=rules
    )
    assert [rule for rule, _ in fired(agent, rules=rules)] == ["Loop", "Failing", "Loop"]


def test_memory_stays_small_however_long_the_agent_works():
    rule, sizes = parse_rules(LOOP.encode()).rules[-1], []
    judge = rule.on_record
    rule.on_record = lambda step, memory: (judge(step, memory), sizes.append(len(repr(rule.save(memory)))))
    agent = Caller().user()
    for n in range(400):
        agent.tools(("get", {"n": n * (n < 200)}, n))
    backtest(RuleSet([rule]), agent.records)
    assert max(sizes) < 8000
