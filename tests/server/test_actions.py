"""Rules that pause, stop and deny, on a real server in both modes."""

import asyncio
from dataclasses import replace

import pytest

import statelog
from statelog import Cause
from statelog_schemas.api.directives import PostGuard
from statelog_schemas.api.guarding import AskVerdict
from statelog_schemas.errors import Unavailable
from statelog_schemas.messages.verdicts import Verdict
from statelog_schemas.record.cause import Call
from statelog_schemas.record.marks import PROPOSAL
from statelog_schemas.teams import WHOLE_FLEET, Team
from statelog_schemas.times import now_us
from statelog_server.control.verdicts import VerdictBoard
from tests.processors.calling import Caller
from tests.support.programs import eventually
from tests.support.receivers import Inbox
from tests.support.server import Server, Service, free_port

RULES = """
defaults: {actions: {Loop: pause}}
rules:
  - alert: BigPayout
    call: "call.name != 'payout' || call.input.amount <= 500"
    action: deny
  - alert: Wipe
    call: "call.name != 'wipe'"
    action: stop
    action_limit: {agents: 1, per: 1h}
  - alert: Erase
    call: "call.name != 'erase'"
    action: pause
  - alert: Spend
    budget: {calls: 2, by: tags.customer}
    action: pause
  - alert: Flagged
    sql: {every: 1s, query: "SELECT agent_id FROM agents WHERE agent_type = 'flagged'"}
    action: pause
"""


@pytest.fixture
def rules(tmp_path):
    (path := tmp_path / "rules.yml").write_text(RULES)
    return path


def proposing(agent_id, amount):
    agent = Caller(agent_id, start_us=now_us() - 2_000_000)
    call = Call("tool_call", "payout", input={"amount": amount}, stage="begun", key="k")
    return agent.log(call, ext={PROPOSAL: "p"}).messages


def calling(agent_id, tool, age_seconds=2, **options):
    agent = Caller(agent_id, start_us=now_us() - age_seconds * 10**6, **options)
    return agent.log(Call("tool_call", tool), **options).messages


def verdict(server, agent_id, seconds=20):
    return server.http.ask(AskVerdict(agent=agent_id, proposal="p", wait_seconds=seconds), timeout=60)


def is_paused(agent):
    try:
        agent.guard(timeout=0)
    except statelog.Paused:
        return True
    return False


def test_rules_deny_pause_and_stop_and_their_alerts_say_so(tmp_path, rules, mode):
    with (
        Inbox() as inbox,
        Server(tmp_path / "server", "--rules", rules, "--webhook", inbox.url, **mode) as server,
        statelog.Log(server.url, journal=tmp_path / "journal.db", verdict_timeout_seconds=60) as log,
    ):
        history = statelog.History(server.url)

        def outcomes(rule):
            return sorted((each.status, each.outcome) for each in history.alerts() if each.rule == rule)

        payer = log.agent("payer", initial={})
        payer.guard(Cause("tool_call", "payout", input={"amount": 5}), wait=True)
        with pytest.raises(statelog.Denied, match=r"BigPayout.*is 900"):
            payer.guard(Cause("tool_call", "payout", input={"amount": 900}), wait=True)
        payer.record({}, cause=Cause("tool_call", "payout", input={"amount": 901}))
        eventually(lambda: outcomes("BigPayout") == [("firing", "denied"), ("firing", "not_refused")])

        # The call that trips a rule is held before it runs. The second agent is past the rule's limit.
        with pytest.raises(statelog.Stopped):
            log.agent("wiper-1", initial={}).guard(Cause("tool_call", "wipe"), wait=True)
        log.agent("wiper-2", initial={}).guard(Cause("tool_call", "wipe"), wait=True)
        eventually(lambda: outcomes("Wipe") == [("firing", "limited"), ("firing", "stopped")])

        looper = log.agent("looper", initial={})
        for turn in (1, 2):
            for _ in range(3):
                looper.guard(timeout=0)
                looper.record({}, cause=Cause("tool_call", "search", input={"q": 1}, output="nothing"))
            eventually(lambda: is_paused(looper))
            history.release("looper")
            looper.guard(timeout=60)
            eventually(lambda turn=turn: outcomes("Loop") == [("resolved", "paused")] * turn)

        spender, idle = (
            log.agent(name, initial={}, tags={"customer": "kim"}) for name in ("spender", "idle")
        )
        for number in range(3):
            spender.record({}, cause=Cause("tool_call", "buy", input=number))
        flagged = log.agent("flagged", initial={}, type="flagged")
        eventually(lambda: is_paused(idle) and is_paused(flagged))
        eventually(lambda: outcomes("Spend") == outcomes("Flagged") == [("firing", "paused")])
        assert not is_paused(payer)

        told = eventually(lambda: next((it for it in inbox.alerts if it["outcome"] == "stopped"), None))
        assert [each["id"] for each in history.directives("wiper-1")] == [told["directive"]]
        assert told["release_link"].startswith(f"{server.url}/#/agent?id=wiper-1&")

        # Records that were imported, or that come an hour late, only alert.
        server.send(calling("imported", "erase", imported=True) + calling("late", "erase", age_seconds=3600))
        eventually(lambda: outcomes("Erase") == [("firing", "skipped")] * 2)
        assert history.directives("imported") == history.directives("late") == []


def test_a_verdict_outlives_a_restart_and_not_an_erasure(tmp_path, rules):
    with Server(tmp_path / "server", "--rules", rules) as server:
        server.send(proposing("big", 900) + proposing("small", 1))
        before = [verdict(server, name) for name in ("big", "small")]
        assert [each["verdict"] for each in before] == ["deny", "allow"]
        assert verdict(server, "other", 0)["verdict"] == "unknown"
        assert server.stop() == 0
        server.start()
        assert [verdict(server, name) for name in ("big", "small")] == before
        statelog.History(server.url).erase("small")
        assert verdict(server, "small", 0.3)["verdict"] == "unknown"


@pytest.mark.kafka
def test_verdicts_and_directives_outlast_a_killed_worker_and_a_killed_server(tmp_path, rules, kafka):
    port, cluster = free_port(), ("--kafka", kafka.bootstrap, "--kafka-prefix", kafka.prefix)
    command = ["process", *cluster, "--rules", rules, "--data", tmp_path / "worker", "--metrics-port", port]
    with (
        Service(tmp_path, port, command) as worker,
        Server(tmp_path / "first", "--no-worker", kafka=kafka) as first,
    ):
        first.send(early := proposing("early", 900))
        before = verdict(first, "early")
        assert before["verdict"] == "deny"
        history = statelog.History(first.url)
        first.send(tripping := calling("held", "erase") + calling("released", "erase"))
        eventually(lambda: len(history.directives()) == 2)
        history.release("released")
        worker.kill()
        history.stop(type="later", reason="It must not start.")
        first.send(early + tripping + proposing("big", 900) + proposing("small", 1))
        assert verdict(first, "small", 0.2)["verdict"] == "unknown"
        worker.start()
        eventually(lambda: verdict(first, "small")["verdict"] == "allow", timeout=120)
        assert verdict(first, "early") == before
        # A server keeps verdicts only in memory, so this one has them from the topic, as any other would.
        first.kill()
        first.start()
        assert verdict(first, "early") == before
        assert [verdict(first, name)["verdict"] for name in ("big", "small")] == ["deny", "allow"]
        asked = [PostGuard(agent="held"), PostGuard(agent="released"), PostGuard(agent="new", type="later")]
        assert [first.http.ask(each)["action"] for each in asked] == ["pause", "go", "stop"]


def test_the_board_is_bounded_keeps_teams_apart_and_lets_a_denial_stand():
    board = VerdictBoard(list, bytes_max=10_000)
    allowed = Verdict(agent_id="a", proposal="p", version=1, agent_type="loans")
    denied = replace(allowed, denials=[{"rule": "R", "reason": "No.", "alert": "x"}])

    def ask(team=WHOLE_FLEET):
        return asyncio.run(board.wait(("a", "p"), team, 0))["verdict"]

    board.post([allowed, denied])
    assert (ask(), ask(Team.of(["loans"])), ask(Team.of(["cards"]))) == ("allow", "allow", "unknown")
    board.post([replace(denied, version=2), replace(allowed, version=3)])
    assert ask() == "deny"
    board.post([replace(allowed, proposal=str(number)) for number in range(20)])
    assert ask() == "unknown"
    board.refusal = "There is no topic."
    with pytest.raises(Unavailable, match="no topic"):
        ask()
