"""Pausing, stopping and refusing calls, on all four frameworks. Only the models are scripts."""

import asyncio
import json
import time
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel

import statelog
from statelog.integrations.recording.guarded import GuardedTools, as_json_arguments
from tests.adapters.orders import BIG, SMALL, WIRE, Bank, Operator, in_background, server_with_rules
from tests.adapters.scenarios import RESEARCH
from tests.support.frameworks import FRAMEWORKS, Say, Use, driver
from tests.support.programs import eventually, free_port

TOOL_CALLS = "kind = 'tool_call'"


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    with server_with_rules(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def start(framework, log, agent_id, bank):
    return lambda replies, **options: driver(framework, log, agent_id, replies, tools=bank.tools, **options)


def calls_after_the_third(framework, log, history, agent_id):
    """The model takes half a second, and repeats a call that waits for no verdict. Three repeats are a loop.

    Once released, it asks for a transfer that is denied.
    """

    def lookup(order: str) -> str:
        """Say where an order is."""
        calls.append("tool")
        return "Unknown."

    def replies():
        while not may_finish:
            calls.append("model")
            time.sleep(0.5)
            yield Use(("lookup", {"order": "7"}))
        yield from (Use(BIG), Say("Done."))

    bank, operator, calls, may_finish = Bank(), Operator(log, history, agent_id), [], False
    agent = driver(framework, log, agent_id, replies(), tools=[lookup, *bank.tools], guarded="wire")
    running = in_background(agent.say, "Pay.")
    operator.wait_until_paused()
    made, may_finish = [*calls], True
    history.release(agent_id)

    assert (running.result(60), bank.wired) == ("Done.", [])
    assert "That is too much." in [*agent.script.results.values()][-1]
    assert made[:6] == ["model", "tool"] * 3
    return made[6:]


def check_runaway_and_refusal(framework, log, history, agent_id):
    """A busy machine may keep the server from running for half a second, so there are three tries."""
    later = []
    while len(later) < 3 and all(len(each) > 1 for each in later):
        later.append(calls_after_the_third(framework, log, history, f"{agent_id}-{len(later)}"))
    assert len(later[-1]) <= 1, later


def test_a_runaway_is_paused_within_one_call_and_a_denied_tool_never_runs(framework, log, history, agent_id):
    check_runaway_and_refusal(framework, log, history, agent_id)


@pytest.mark.kafka
def test_the_same_on_kafka(kafka, tmp_path):
    with (
        server_with_rules(tmp_path, kafka=kafka) as server,
        statelog.Log(server.url, journal=tmp_path) as log,
    ):
        history = statelog.History(server.url)
        log.agent("first", initial={}).close()
        server.settle()  # By now the workers have their partitions.
        for framework in FRAMEWORKS:
            check_runaway_and_refusal(framework, log, history, framework)


def test_no_guarded_call_follows_a_loop_however_fast_the_model(start, bank, operator):
    running = in_background(start([WIRE] * 4 + [Say("Done.")], guarded="wire").say, "Pay.")
    operator.wait_until_paused()
    made = len(bank.wired)
    operator.order("release")
    assert (running.result(30), made, bank.wired) == ("Done.", 3, [5] * 4)


@pytest.mark.parametrize("style", ["sync", "async", "stream"])
def test_a_refusal_is_the_tools_error_and_calls_beside_it_go_on(style, start, bank, operator, no_warnings):
    agent = start([Use(BIG, SMALL), Say("Only one.")], guarded=["wire"], style=style)

    assert agent.say("Pay both.") == "Only one."

    assert bank.wired == [5]
    refused, sent = agent.script.results.values()
    assert ("That is too much." in refused, "Sent 5." in sent) == (True, True)
    calls = sorted(operator.select("input, error", "calls", TOOL_CALLS))
    assert [(given, "BigTransfer" in error) for given, error in calls] == [
        ('{"amount":5}', False),
        ('{"amount":900}', True),
    ]
    assert operator.select("status", "runs") == [("succeeded",)]
    operator.check_all_is_closed()


def test_the_verdict_is_on_the_arguments_that_the_tool_gets(framework, start, bank, operator):
    start([Use(("wire", {})), Use(("wire", {"amount": "7"})), Say("Done.")], guarded=True).say("Pay.")

    [(default, _), (converted, _)] = operator.select("input, error", "calls", TOOL_CALLS)
    assert default == '{"amount":1000}'
    # ADK passes the text on as it is, and the rule cannot compare that.
    assert bank.wired == ([] if json.loads(converted)["amount"] == "7" else [7])
    assert framework == "google_adk" or bank.wired == [7]


@pytest.mark.parametrize(("amount", "wired"), [(900, []), (5, [5])])
def test_an_approval_does_not_overrule_a_verdict(framework, amount, wired, start, bank, operator):
    agent = start([Use(("payout", {"amount": amount})), Say("Done.")], guarded="payout")
    agent.say("Pay.")
    if framework != "langgraph" or wired:  # There the tool itself asks, so a denied one never gets to.
        assert agent.answer(True) == "Done."

    assert bank.wired == wired
    assert operator.select("error != ''", "calls", TOOL_CALLS) == [(not wired,)]
    operator.check_all_is_closed()


def test_a_sub_agents_tools_are_guarded(start, bank, no_warnings):
    agent = start([RESEARCH, Say("Done.")], helper=[Use(BIG), WIRE, Say("Paid.")], guarded="wire")
    assert (agent.say("Pay."), bank.wired) == ("Done.", [5])


@pytest.mark.parametrize("trouble", ["no server", "outage", "full journal", "closed"])
def test_a_call_that_cannot_be_logged_or_judged_is_refused(framework, trouble, bank, history, tmp_path):
    url = {"no server": None, "outage": f"http://127.0.0.1:{free_port()}"}.get(trouble, history.url)
    limit = {"journal_bytes_max": 200_000} if trouble == "full journal" else {}
    arguments = {"amount": 5, "memo": "x" * 300_000} if limit else {"amount": 5}

    def wire(amount: int, memo: str = "") -> str:
        """Send money."""
        bank.wired.append(amount)

    def lookup(order: str) -> str:
        """Say where an order is."""
        return "Shipped."

    with statelog.Log(url, journal=tmp_path, verdict_timeout_seconds=0.2, **limit) as log:
        replies = [Use(("wire", arguments), ("lookup", {"order": "7"})), Say("Done.")]
        agent = driver(
            framework, log, f"{framework} {trouble}", replies, tools=[wire, lookup], guarded="wire"
        )
        if trouble == "closed":
            log.close()
        assert agent.say("Pay.") == "Done."

    refused, found = agent.script.results.values()
    assert (bank.wired, "was refused" in refused, "Shipped." in found) == ([], True, True)
    # The server's address, and how to start it, are not for the model.
    assert ("127.0.0.1" in refused, "statelog" in refused) == (False, False)


def test_a_log_may_let_calls_go_on_without_a_verdict(framework, bank, history, agent_id, tmp_path):
    options = {"journal": tmp_path, "when_unanswered": "allow", "verdict_timeout_seconds": 0.2}
    with statelog.Log(f"http://127.0.0.1:{free_port()}", **options) as log:
        agent = driver(framework, log, agent_id, [Use(BIG), Say("Done.")], tools=bank.tools, guarded="wire")
        assert (agent.say("Pay."), bank.wired) == ("Done.", [900])
    with statelog.Log(history.url, **options) as log:
        operator = Operator(log, history, agent_id)
        assert operator.select("name, error", "calls", TOOL_CALLS) == [("wire", "")]
    assert [each.intent for each in history.records(agent_id)].count("unjudged") == 1


@pytest.mark.parametrize("framework", ["google_adk"])
def test_adk_warns_of_a_sub_agent_that_it_cannot_guard(start, caplog):
    agent = start([RESEARCH, RESEARCH, Say("Done.")], helper=[Say("One."), Say("Two.")], guarded="wire")
    agent.agent.tools[-1].include_plugins = False
    agent.say("Go.")
    warning = "The AgentTool 'research' has include_plugins=False, so its tools get no verdict."
    assert [each.getMessage() for each in caplog.records if each.name == "statelog"] == [warning]


@pytest.mark.parametrize("framework", ["google_adk"])
def test_a_stop_leaves_adk_no_event_whose_parts_are_missing(start, operator, agent_id):
    agent = start([])
    operator.order("stop")
    with pytest.raises(statelog.Stopped):
        agent.say("Go.")
    session = asyncio.run(agent.sessions.get_session(app_name="shop", user_id="u", session_id=agent_id))
    assert [part.text for each in session.events if each.content for part in each.content.parts] == ["Go."]


@pytest.mark.parametrize(("style", "moment"), [("sync", "tool"), ("async", "model"), ("stream", "tool")])
def test_a_pause_holds_the_next_call_until_the_release(style, moment, start, bank, operator, no_warnings):
    def replies():
        if moment == "model":
            operator.order("pause")
        yield WIRE
        answered.append(True)
        yield Say("Done.")

    answered = []
    if moment == "tool":
        bank.during = lambda: operator.order("pause")
    running = in_background(start(replies(), style=style).say, "Pay.")

    operator.wait_until_paused()
    assert (bank.wired, answered) == ([5] if moment == "tool" else [], [])
    operator.order("release")
    assert (running.result(30), bank.wired) == ("Done.", [5])
    assert operator.select("status", "runs") == [("succeeded",)]
    assert operator.obeyed() == ["pause", "release"]


@pytest.mark.parametrize(
    ("style", "moment"), [("sync", "model"), ("async", "tool"), ("stream", "start"), ("stream", "model")]
)
def test_a_stop_ends_the_run_and_the_conversation_goes_on_elsewhere_after_a_release(
    style, moment, start, bank, operator, tmp_path, caplog
):
    def replies():
        if moment == "model":
            operator.order("stop")
        if moment != "start":
            yield WIRE
        yield Say("Hello again.")

    agent = start(replies(), style=style)
    if moment == "start":
        operator.order("stop")
    bank.during = lambda: operator.order("stop")

    with pytest.raises(statelog.Stopped, match="Checking") as raised:
        agent.say("Pay.")
    assert (raised.type, raised.value.directive["action"]) == (statelog.Stopped, "stop")
    assert bank.wired == ([5] if moment == "tool" else [])
    assert operator.select("status", "runs") == [("stopped",)]

    operator.order("release")
    with statelog.Log(operator.history.url, journal=tmp_path / "elsewhere") as other:
        agent.use(other)
        assert agent.say("Hello.") == "Hello again."
    assert None not in agent.script.results.values()
    assert ("Sent 5." in str(agent.script.results)) == (moment == "tool")
    assert operator.select("status", "runs") == [("stopped",), ("succeeded",)]
    assert operator.obeyed() == ["stop", "release"]
    operator.check_all_is_closed()
    assert [each.getMessage() for each in caplog.records if each.levelname in ("WARNING", "ERROR")] == []


@pytest.mark.parametrize(("style", "target"), [("sync", "parent"), ("stream", "family"), ("async", "child")])
def test_a_stop_inside_a_sub_agent_ends_the_whole_run(style, target, start, bank, operator, agent_id):
    def helper():
        yield WIRE
        child = eventually(lambda: operator.select("agent_id", "runs", "agent_id != family"))[0][0]
        operator.order("stop", child if target == "child" else agent_id, family=target == "family")
        yield WIRE
        went_on.append("helper")

    def replies():
        yield RESEARCH
        went_on.append("parent")

    went_on = []
    with pytest.raises(statelog.Stopped) as raised:
        start(replies(), helper=helper(), style=style).say("Go.")

    assert (raised.type, bank.wired, went_on) == (statelog.Stopped, [5], [])
    assert operator.select("status", "runs") == [("stopped",)] * 2
    children = f"SELECT ended FROM agents WHERE startsWith(agent_id, '{agent_id}/')"
    assert operator.history.sql(children) == [{"ended": True}]
    operator.check_all_is_closed()


@pytest.mark.parametrize("family", [False, True])
def test_a_pause_of_the_parent_holds_its_sub_agent(family, start, bank, operator):
    def helper():
        operator.order("pause", family=family)
        yield from (WIRE, Say("Paid."))

    running = in_background(start([RESEARCH, Say("Done.")], helper=helper()).say, "Go.")
    operator.wait_until_paused()
    eventually(lambda: len(operator.select("agent_id", "calls", "name = 'pause'")) == 1 + family)
    assert bank.wired == []

    operator.order("release", family=family)
    assert (running.result(30), bank.wired) == ("Done.", [5])
    operator.check_all_is_closed()


def test_a_paused_run_leaves_its_event_loop_free_and_can_be_cancelled(start, bank, operator):
    def replies():
        operator.order("pause")
        yield WIRE

    async def cancel_when_paused():
        task = asyncio.create_task(agent.arun("Pay."))
        await asyncio.to_thread(operator.wait_until_paused)
        task.cancel()
        await asyncio.wait([task])
        await asyncio.to_thread(operator.order, "release")
        return task.cancelled()

    agent = start(replies())
    assert in_background(cancel_when_paused).result(30)
    assert (bank.wired, operator.select("status", "runs")) == ([], [("stopped",)])
    operator.check_all_is_closed()


@pytest.mark.parametrize("framework", [each for each in FRAMEWORKS if each != "langgraph"])
def test_a_framework_that_cannot_go_back_says_so_and_stays_paused(start, bank, operator, agent_id):
    def replies():
        operator.order("pause")
        yield from (WIRE, Say("Done."))

    running = in_background(start(replies()).say, "Pay.")
    operator.wait_until_paused()
    [(said,)] = operator.select("input", "calls", "kind = 'directive'")
    with pytest.raises(statelog.StatelogError) as refusal:
        operator.history.release(agent_id, rollback_to=0, wait=10)

    assert json.loads(said)["cannot_roll_back"] in str(refusal.value)
    assert bank.wired == []
    operator.order("release")
    assert running.result(30) == "Done."


def test_a_name_that_no_tool_has_is_warned_of_once(start, caplog):
    agent = start([Say("Hello."), Say("Hello.")], guarded=["wire", "payuot"])
    agent.say("Hello.")
    agent.say("Hello.")
    warning = "guarded= names 'payuot', but no tool of this run had that name. Did you mean 'payout'?"
    assert [each.getMessage() for each in caplog.records if each.name == "statelog"] == [warning]


@pytest.mark.parametrize("given", [7, [print], [""], print, b"wire"])
def test_guarded_takes_only_names(given):
    with pytest.raises(statelog.InvalidInput, match="names of tools"):
        GuardedTools(given)


def test_validated_arguments_are_judged_as_plain_json():
    class Transfer(BaseModel):
        amount: Decimal
        due: date

    given = {"transfers": (Transfer(amount="9.5", due="2026-01-02"),), "fee": Decimal(2)}
    assert as_json_arguments(given) == {"transfers": [{"amount": 9.5, "due": "2026-01-02"}], "fee": 2}
