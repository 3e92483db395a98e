"""guard() and aguard(), against a real server."""

import asyncio
import os
import subprocess
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

import statelog
from statelog import Cause
from statelog.http import Http
from statelog_schemas.api.guarding import WatchMarks
from tests.support.programs import eventually, free_port
from tests.support.server import Server

RULES = """\
rules:
  - alert: BigPayout
    call: "call.name != 'payout' || call.input.amount <= 500"
    action: deny
  - alert: Wipe
    call: "call.name != 'wipe'"
    action: stop
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guard")
    (folder / "rules.yml").write_text(RULES)
    with Server(folder, "--rules", folder / "rules.yml") as running:
        yield running


@pytest.fixture
def log(server, tmp_path):
    with statelog.Log(server.url, journal=tmp_path / "journal", verdict_timeout_seconds=60) as opened:
        yield opened


@pytest.fixture
def history(server):
    with statelog.History(server.url) as opened:
        yield opened


@pytest.fixture
def agent(log):
    """At version 2, where n is 2."""
    opened = log.agent(uuid.uuid4().hex, type=uuid.uuid4().hex, initial={"n": 0}, tags={"team": "red"})
    opened.record({"n": 1})
    opened.record({"n": 2})
    assert log.flush()
    return opened


def payout(amount, **fields):
    return Cause("tool_call", "payout", input={"amount": amount}, **fields)


def raised(agent, kind):
    """Guard until the order has arrived."""

    def attempt():
        try:
            agent.guard(timeout=0)
        except kind as error:
            return error

    return eventually(attempt)


def intents(log, history, agent):
    assert log.flush()
    return [each.intent for each in history.records(agent.id)][3:]


def calls(log, history, agent):
    assert log.flush()
    return history.sql(
        f"SELECT input, error, output FROM calls WHERE agent_id = '{agent.id}' AND kind = 'tool_call' "
        "ORDER BY version"
    )


def guard_threads():
    return {each for each in threading.enumerate() if each.name == "statelog-guard"}


def test_one_listener_serves_all_agents_and_starts_at_the_first_guard(log):
    before = guard_threads()
    agents = [log.agent(uuid.uuid4().hex, initial={}, resume="never") for _ in range(20)]
    assert log.flush()
    assert guard_threads() <= before
    assert not any(each.guard() for each in agents)
    assert len(guard_threads() - before) == 2
    assert {each.version for each in agents} == {0}


def test_a_pause_holds_every_thread_and_is_logged_once(log, history, agent):
    history.pause(agent.id, reason="Looks wrong.")
    paused = raised(agent, statelog.Paused)
    assert paused.directive["reason"] == "Looks wrong."
    assert "Looks wrong." in str(paused)
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(agent.guard) for _ in range(3)]
        time.sleep(0.2)
        assert not any(each.done() for each in waiting)
        history.release(agent.id)
        assert [each.result(60) for each in waiting] == 3 * [False]
    assert intents(log, history, agent) == ["paused", "released"]


def test_a_stop_ends_the_run_without_a_crash_and_binds_another_machine(server, log, history, agent, tmp_path):
    history.stop(agent.id, reason="Enough.")
    with pytest.raises(statelog.Stopped), agent, agent.run():
        raise raised(agent, statelog.Stopped)
    assert intents(log, history, agent) == ["run_started", "stopped", "run_stopped"]
    with statelog.Log(server.url, journal=tmp_path / "elsewhere") as other:
        resumed = other.agent(agent.id)
        with pytest.raises(statelog.Stopped, match="Enough"):
            resumed.guard()
        history.release(agent.id)
        eventually(lambda: resumed.guard() is False, ignoring=(statelog.Stopped,))


def test_an_order_on_a_type_or_a_family_binds_agents_that_start_later(log, history, agent):
    history.pause(agent.id, family=True, reason="All of them.")
    raised(agent, statelog.Paused)
    grandchild = agent.spawn(f"{agent.id}/1", initial={}).spawn(f"{agent.id}/2", initial={})
    with pytest.raises(statelog.Paused):
        grandchild.guard(timeout=0)
    stranger = log.agent(uuid.uuid4().hex, type=agent.type, initial={})
    assert stranger.guard() is False
    history.stop(type=agent.type, reason="A bad release.")
    raised(stranger, statelog.Stopped)
    with pytest.raises(statelog.Stopped):
        log.agent(uuid.uuid4().hex, type=agent.type, initial={}).guard()


def test_a_rollback_is_made_once_by_the_agents_own_writer(server, log, history, agent, tmp_path):
    history.pause(agent.id, reason="Too far.")
    raised(agent, statelog.Paused)
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(agent.guard) for _ in range(3)]
        time.sleep(0.2)
        history.release(agent.id, rollback_to=1)
        assert [each.result(60) for each in waiting] == 3 * [True]
    assert agent.state == {"n": 1}
    agent.record({"n": 7})
    assert agent.guard() is False
    agent.close()
    with statelog.Log(server.url, journal=tmp_path / "elsewhere") as other:
        resumed = other.agent(agent.id)
        assert (resumed.guard(), resumed.state) == (False, {"n": 7})
    assert [each.kind for each in history.records(agent.id)][3:] == ["mutate", "rollback", "mutate"]
    assert history.verify(agent.id).ok


def test_a_rollback_that_the_server_has_not_stored_is_not_made_again(server, history, agent, tmp_path):
    agent.close()
    history.pause(agent.id, reason="Too far.")
    history.release(agent.id, rollback_to=1)
    # Its records go to a broker that is not there, so only the journal knows of the rollback.
    options = {
        "kafka": f"127.0.0.1:{free_port()}",
        "close_timeout_seconds": 0,
        "journal": tmp_path / "cut-off",
    }
    for is_first in (True, False):
        with statelog.Log(server.url, **options) as cut_off:
            resumed = cut_off.agent(agent.id)
            assert resumed.guard() is is_first
            resumed.record({"n": resumed.state["n"] + 10})
    assert resumed.state == {"n": 21}


def test_a_rollback_to_a_state_that_is_refused_leaves_the_agent_paused(log, history, agent):
    agent.close()
    agent = log.agent(agent.id, validate=lambda state: state["n"] >= 2)
    history.pause(agent.id, reason="Too far.")
    raised(agent, statelog.Paused)
    history.release(agent.id, rollback_to=0)
    eventually(lambda: raised(agent, statelog.Paused) and "rollback_refused" in intents(log, history, agent))
    assert raised(agent, statelog.Paused).directive["reason"] == "Too far."
    history.release(agent.id)
    assert (agent.guard(timeout=60), agent.state) == (False, {"n": 2})


def test_a_call_is_judged_before_it_runs_and_counts_once(log, history, agent):
    agent.guard(payout(100), wait=True)
    agent.record({"n": 100}, cause=payout(100, output="paid"))
    for _ in range(2):
        with pytest.raises(statelog.Denied, match="BigPayout") as refusal:
            agent.guard(payout(900, id="call_0"), wait=True)
        assert refusal.value.rules == ["BigPayout"]
    allowed, refused = calls(log, history, agent)
    assert allowed == {"input": '{"amount":100}', "error": "", "output": '"paid"'}
    assert refused["error"].startswith("Denied: The rule BigPayout")


def test_a_call_that_sets_off_a_stop_is_not_made(log, history, agent):
    with pytest.raises(statelog.Stopped, match="Wipe"):
        agent.guard(Cause("tool_call", "wipe"), wait=True)
    assert calls(log, history, agent)[0]["error"].startswith("Stopped")


def test_a_call_from_before_a_rollback_is_refused(history, agent):
    history.pause(agent.id, reason="Too far.")
    raised(agent, statelog.Paused)
    history.release(agent.id, rollback_to=1)
    with pytest.raises(statelog.Denied, match="rolled back"):
        agent.guard(payout(1), wait=True)


def test_paused_tasks_hold_up_neither_the_loop_nor_a_cancellation(log, history, agent):
    async def main():
        history.pause(agent.id, reason="Wait.")
        raised(agent, statelog.Paused)
        cancelled, *others = [asyncio.create_task(agent.aguard()) for _ in range(100)]
        with pytest.raises(statelog.Paused):
            await agent.aguard(timeout=0.1)
        cancelled.cancel()
        await asyncio.to_thread(history.release, agent.id, rollback_to=1)
        assert all(await asyncio.gather(*others))
        assert cancelled.cancelled()
        with pytest.raises(statelog.Denied):
            await agent.aguard(payout(900), wait=True)
        await agent.aguard(payout(9), wait=True)

    asyncio.run(main())
    assert intents(log, history, agent) == ["paused", "released", "proposed", "refused", "proposed"]


def test_closing_the_log_ends_the_wait(log, history, agent):
    history.pause(agent.id, reason="Wait.")
    raised(agent, statelog.Paused)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(agent.guard)
        log.close()
        assert isinstance(waiting.exception(60), statelog.Closed)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")
def test_a_forked_child_listens_by_itself(server, tmp_path):
    program = """if True:
        import os, sys, time, statelog
        log = statelog.Log(sys.argv[1], journal=sys.argv[2])
        agent = log.agent("forking", initial={})
        agent.guard()
        if os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
        agent.guard()
        statelog.History(sys.argv[1]).stop("forking", reason="Enough.")
        try:
            while not agent.guard():
                time.sleep(0.01)
        except statelog.Stopped:
            os._exit(7)
    """
    assert subprocess.run([sys.executable, "-c", program, server.url, tmp_path], timeout=120).returncode == 7


@pytest.mark.parametrize(
    ("choice", "plain", "guarded"),
    [
        ("refuse_guarded", None, statelog.Denied),
        ("allow", None, None),
        ("refuse", statelog.Paused, statelog.Paused),
    ],
)
def test_what_happens_without_an_answer(choice, plain, guarded, tmp_path):
    def outcome(*arguments, **keywords):
        try:
            agent.guard(*arguments, timeout=0.1, **keywords)
        except statelog.StatelogError as error:
            return type(error)

    url = f"http://127.0.0.1:{free_port()}"
    with statelog.Log(url, journal=tmp_path, when_unanswered=choice, verdict_timeout_seconds=0.2) as log:
        agent = log.agent("a", initial={}, resume="never")
        assert (outcome(), outcome(payout(1), wait=True)) == (plain, guarded)


def test_a_call_that_goes_on_without_a_verdict_says_so_in_the_log(server, history, tmp_path):
    options = {"journal": tmp_path, "when_unanswered": "allow", "verdict_timeout_seconds": 0.2}
    with statelog.Log(f"http://127.0.0.1:{free_port()}", **options) as log:
        log.agent("unjudged", initial={}, resume="never").guard(payout(900), wait=True)
    with statelog.Log(server.url, **options) as log:
        assert log.flush()
    history.sync()
    _, proposed, unjudged = history.records("unjudged")
    assert (unjudged.intent, unjudged.cause.id) == ("unjudged", proposed.ext["statelog.proposal"])
    [alert] = eventually(lambda: history.alerts("unjudged"))
    assert alert.outcome_note == "The verdict was to refuse the call."


def test_a_verdict_that_comes_before_the_directives_lets_no_paused_agent_call(
    server, history, tmp_path, monkeypatch
):
    """As when a process has started during an outage, and the server is just back."""
    is_back, ask = threading.Event(), Http.ask

    def without_directives(http, request, **options):
        if isinstance(request, WatchMarks) and not is_back.is_set():
            raise statelog.Unavailable("Not yet.")
        return ask(http, request, **options)

    monkeypatch.setattr(Http, "ask", without_directives)
    history.pause("restarted", reason="Wait.")
    with statelog.Log(server.url, journal=tmp_path, verdict_timeout_seconds=3) as log:
        agent = log.agent("restarted", initial={})
        with pytest.raises(statelog.Denied, match="could not be judged"):
            agent.guard(payout(5), wait=True)
        threading.Timer(0.2, is_back.set).start()
        with pytest.raises((statelog.Paused, statelog.Denied)):
            agent.guard(payout(5), wait=True, timeout=0)


def test_a_pause_outlasts_an_outage(server, log, history, agent):
    history.pause(agent.id, reason="Wait.")
    raised(agent, statelog.Paused)
    server.kill(children=True)
    try:
        with pytest.raises(statelog.Paused):
            agent.guard(timeout=0.3)
    finally:
        server.start()
    with pytest.raises(statelog.Paused):
        agent.guard(timeout=1.5)
    history.release(agent.id)
    agent.guard(timeout=60)
    assert intents(log, history, agent) == ["paused", "released"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"wait": True}, "needs the call"),
        ({"cause": "payout", "wait": True}, "takes a statelog.Cause"),
        ({"cause": Cause("note", "payout"), "wait": True}, "judge only calls"),
        ({"timeout": "1s"}, "number of seconds"),
    ],
)
def test_a_mistaken_guard_says_what_is_wrong(keywords, message, tmp_path):
    with statelog.Log(journal=tmp_path) as log, pytest.raises(statelog.InvalidInput, match=message):
        log.agent("a", initial={}).guard(**keywords)
