"""A fleet with planted faults gives the same alerts in each mode, and with a worker killed."""

import json
import subprocess

import pytest

import statelog
from statelog_schemas.record import RecordCause
from statelog_schemas.record.marks import Family
from statelog_schemas.times import now_us
from tests.processors.calling import Caller
from tests.support.chains import Chain
from tests.support.programs import eventually
from tests.support.receivers import AlertmanagerServer
from tests.support.server import STATELOG, Server, environment

RULES = """
gap_grace: 1s
rules:
  - {alert: TooFast, agents: {type: loan}, rate: {above: 20, per: 10s}}
  - {alert: Risk, agents: {type: loan}, invariant: state.risk <= 1.0}
  - {alert: Looping, loop: {repeats: 3}}
  - {alert: Stalled, agents: {type: support}, stall: 2s}
  - {alert: KeepsFailing, repeated_failure: {}}
  - {alert: RunFailed, failed_run: {}}
  - {alert: Doubling, doubling: {}}
  - {alert: Spawning, spawning: {depth: 3, agents: 10}}
  - {alert: BigPayout, call: "call.name != 'payout' || call.input.amount <= 500"}
  - {alert: OverBudget, budget: {tokens: 1199, per: 1h, by: tags.customer}}
  - {alert: OnBudget, budget: {tokens: 1200, by: tags.customer}}
  - {alert: CallBudget, agents: {id: spender-0}, budget: {calls: 9}}
  - {alert: Unfinished, sql: {every: 1s, query: "SELECT agent_id FROM runs WHERE status = 'failed'"}}
  - {alert: Surge, agents: {type: crowd}, spike: {}}
"""
PLANTED = {
    ("TooFast", "runaway", 20),
    ("Risk", "risky", 7),
    ("Looping", "stuck", 8),
    ("Stalled", "silent", 0),
    ("Gap", "holed", 3),
    ("Divergence", "twins", 4),
    ("Crash", "crashed", 9),
    ("Surge", "", 0),
    ("Looping", "cycling", 19),
    ("Looping", "batching", 16),
    ("Looping", "graph", 7),
    ("KeepsFailing", "failing", 10),
    ("RunFailed", "failing", 14),
    ("BigPayout", "paying", 3),
    ("Doubling", "doubling", 5),
    ("Spawning", "deep", 0),
    ("Spawning", "wide", 0),
    ("Unlogged", "paying", 5),
    ("OverBudget", "", 0),
    ("CallBudget", "spender-0", 10),
    ("Unfinished", "failing", 0),
}


def callers(start_us):
    """Agents as adapters log them. Most are in the middle of their fault when the worker is killed."""
    names = ("cycling", "batching", "polling", "graph", "failing", "paying")
    cycling, batching, polling, graph, failing, paying = agents = [
        Caller(name, start_us=start_us).user() for name in names
    ]
    doubling = Caller("doubling", "x" * 1000, start_us=start_us)
    for turn in range(4):
        cycling.tools(("open", {}, "empty")).tools(("grep", {}, "none"))
        batching.tools(("open", {}, "empty"), ("grep", {}, "none"), order=[turn % 2, 1 - turn % 2])
        polling.tools(("status", {}, turn))
        graph.node("plan").node("check")
        failing.tools(("get", {"n": turn}, OSError(f"down (request {turn})")))
    for _ in range(8):
        doubling.log(state=2 * doubling.state)
    failing.log(status="failed", error="gave up")
    paying.tools(("payout", {"amount": 900}, "paid")).log(unlogged="The journal was full.")
    families = [Family("deep", depth) for depth in range(1, 7)] + 14 * [Family("wide", 1)]
    spawned = (
        Caller(f"sub-{n}", start_us=start_us + n * 500_000, family=family)
        for n, family in enumerate(families)
    )
    spenders = [Caller(f"spender-{n}", start_us=start_us, tags={"customer": "c-9"}) for n in range(12)]
    for spender in spenders * 10:
        spender.log(statelog.Cause("llm_call", "gpt-4o", usage=statelog.Usage(9, 1)))
    return [*agents, doubling, *spawned, *spenders]


def fleet():
    start_us = now_us() - 50_000_000

    def loan(name, steps=10, step_us=1_000_000, fields=lambda _: {}, risk=lambda _: 0.5):
        chain = Chain(name, {"risk": 0.0}, agent_type="loan", start_us=start_us, step_us=step_us)
        for version in range(1, steps):
            chain.add({"risk": risk(version), "n": version}, **fields(version))
        return chain

    def search(version):
        return {"cause": RecordCause("tool_call", "search", f"c{version}", str(min(version, 6)))}

    holed, twins = loan("holed"), loan("twins")
    del holed.records[3], holed.messages[3]
    chains = [
        *(loan(f"sound-{number}") for number in range(20)),
        loan("runaway", 40, 1000),
        loan("risky", risk=lambda version: 1.5 if version == 7 else 0.5),
        loan("stuck", fields=search),
        loan("crashed", fields=lambda version: {"kind": "crash"} if version == 9 else {}),
        Chain("silent", {}, agent_type="support", start_us=start_us),
        holed,
        twins,
        twins.branch(3).add({"risk": 0.1}),
        *callers(start_us),
    ]
    for number in range(45):
        surging = number >= 5
        begin_us, step_us = (start_us + 42_000_000, 100_000) if surging else (start_us, 1_000_000)
        chains.append(
            chain := Chain(f"crowd-{number}", {}, agent_type="crowd", start_us=begin_us, step_us=step_us)
        )
        for version in range(4 if surging else 44):
            chain.add({"n": version})
    pairs = [pair for chain in chains for pair in zip(chain.records, chain.messages, strict=True)]
    return [message for _, message in sorted(pairs, key=lambda pair: pair[0].time_us)]


@pytest.mark.parametrize(
    "way", ["embedded", *(pytest.param(way, marks=pytest.mark.kafka) for way in ("kafka", "worker killed"))]
)
def test_each_planted_fault_is_one_alert(tmp_path, request, way):
    (tmp_path / "rules.yml").write_text(RULES)
    kafka = None if way == "embedded" else request.getfixturevalue("kafka")
    with Server(tmp_path, "--rules", tmp_path / "rules.yml", kafka=kafka) as server:
        history, messages = statelog.History(server.url), fleet()
        if way == "worker killed":
            server.send(messages[:400])
            eventually(lambda: history.alerts(rule="BigPayout"))
            [worker] = [child for child in server.children() if "process" in child.cmdline()]
            worker.kill()
        server.send(messages)

        def found():
            return sorted((alert.rule, alert.agent_id, alert.version) for alert in history.alerts())

        eventually(lambda: set(found()) >= PLANTED or print(found()))
        assert found() == sorted(PLANTED)
        if not kafka:
            tried = server.cli("rules", "backtest", tmp_path / "rules.yml", "--agent", "risky", "--json")
            assert [(alert["rule"], alert["version"]) for alert in json.loads(tried.stdout)] == [("Risk", 7)]
            [over] = history.alerts(rule="OverBudget")
            case = tmp_path / "case.yml"
            made = server.cli("rules", "extract", over.id, "--rules", tmp_path / "rules.yml", "-o", case)
            assert (made.stderr, server.cli("rules", "test", case).returncode) == ("", 0)


def test_alertmanager_and_tail_see_an_agent_go_wrong_and_recover(tmp_path):
    (tmp_path / "rules.yml").write_text(RULES)
    with (
        AlertmanagerServer(tmp_path / "alertmanager") as manager,
        Server(tmp_path, "--rules", tmp_path / "rules.yml", "--alertmanager", manager.url) as server,
        statelog.Log(server.url, journal=tmp_path / "journal") as log,
    ):
        agent = log.agent("a", type="loan", initial={"risk": 0.1})
        assert log.flush()
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment()}
        command = [*STATELOG, "tail", "--url", server.url]
        records, alerts = (
            subprocess.Popen([*command, *more], **streams) for more in (["--json"], ["--alerts"])
        )
        try:
            assert all("Following" in tail.stderr.readline() for tail in (records, alerts))
            agent.record({"risk": 2.0}, "misjudged")
            assert json.loads(records.stdout.readline())["intent"] == "misjudged"
            assert "firing  Risk  a v1" in alerts.stdout.readline()
            [firing] = eventually(manager.firing)
            assert firing["generatorURL"].startswith(f"{server.url}/#/agent?id=a&version=1")
            agent.record({"risk": 0.2})
            assert "resolved  Risk  a v1" in alerts.stdout.readline()
        finally:
            for tail in (records, alerts):
                tail.kill()
                tail.communicate()
