"""`statelog rules extract`: each alert of a real server becomes a test that gives it again."""

import json
import random
from pathlib import Path

import pytest

import statelog
from statelog_processors.core.backtest import backtest
from statelog_processors.rules.extraction import Incident, extract
from statelog_processors.rules.loader import load_rules, parse_rules
from statelog_processors.rules.scripts import records_of, run_scripts
from statelog_processors.rules.source import parse
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.cause import Call
from tests.processors.calling import Caller
from tests.support.programs import eventually
from tests.support.server import Server, cli

HERE = Path(__file__).parent


def incident_of(alert):
    fields = alert.id, alert.rule, alert.agent_id, alert.version, alert.summary, alert.started_us
    return Incident(*fields, json.loads(alert.values))


def extracted(folder, rules_text, agent):
    """The test for the agent's first alert, which passes with these rules."""
    (folder / "rules.yml").write_text(rules_text)
    rules = load_rules(folder / "rules.yml")
    text = extract(incident_of(backtest(rules, agent.records)[0]), agent.records, rules, "rules.yml")
    (folder / "test.yml").write_text(text, encoding="utf-8")
    assert [result.problems for result in run_scripts(folder / "test.yml")] == [[]]
    return text


def test_the_alerts_of_every_kind_can_be_extracted():
    rules, kinds = load_rules(HERE / "kinds.yml"), set()
    for test in (
        parse((HERE / "kinds_test.yml").read_bytes(), "", HERE).fields("rules", "tests")["tests"].items()
    ):
        records = records_of(test)
        for alert in backtest(rules, records, records[-1].time_us + 3600_000_000):
            if alert.kind == "rule_failed" or alert.kind in kinds:
                continue
            about = [
                each for each in records if alert.agent_id in (each.agent_id, each.ext.get("statelog.family"))
            ]
            assert f"alert: {alert.rule}" in extract(incident_of(alert), about, rules, None)
            kinds.add(alert.kind)
    assert kinds >= {
        "loop",
        "call",
        "spawning",
        "doubling",
        "stall",
        "rate",
        "spike",
        "python",
        "transitions",
    }


def test_a_long_history_gives_a_short_test_without_the_state(tmp_path):
    agent = Caller(state={"customer": "PRIVATE"}).user()
    for n in range(303):
        agent.tools(("search", {"page": min(n, 300)}, "nothing"))
    text = extracted(tmp_path, "defaults: true", agent)
    assert "PRIVATE" not in text
    assert text.count("stage: ended") == 3
    (tmp_path / "rules.yml").write_text("rules: [{alert: Loop, loop: {repeats: 4}}]")
    assert run_scripts(tmp_path / "test.yml")[0].problems[0].startswith("missing: alert Loop")


@pytest.mark.parametrize(
    "value",
    [
        "$version",
        "2026-01-01",
        "no\n\tway: #\x1b[2J\x85\u2028é😀 ",
        "<<",
        1e-7,
        2**62,
        (1, None),
        {"<<": {1.0}},
        "",
    ],
)
def test_values_come_through_as_they_were(tmp_path, value):
    agent = Caller(state={"a": [1, 2], "other": "PRIVATE"}).log(state={"a": [0, 1, 2]})
    agent.log(Call("tool_call", "pay", input=[value]), state={"a": [value]})
    text = extracted(tmp_path, "rules: [{alert: A, call: call.input != state.a}]", agent)
    last = records_of(parse(text.encode(), "", None).fields("rules", "tests")["tests"].items()[0])[-1]
    assert (last.cause, last.ops) == (agent.records[-1].cause, agent.records[-1].ops)
    assert "PRIVATE" not in text


def test_an_incident_that_is_too_large_or_does_not_come_again_is_refused():
    agent = Caller().log(state={"text": random.Random(1).randbytes(2_200_000).hex()})
    rules = parse_rules(b"rules: [{alert: Large, growth: {above: 1MB}}]")
    incident = incident_of(backtest(rules, agent.records)[0])
    with pytest.raises(InvalidInput, match="larger than"):
        extract(incident, agent.records, rules, None)
    with pytest.raises(InvalidInput, match="do not give Large again"):
        extract(incident, agent.records, parse_rules(b"rules: [{alert: Large, growth: {above: 9MB}}]"), None)


def test_the_command_on_a_live_server(tmp_path):
    rules = tmp_path / "rules.yml"
    rules.write_text("defaults: true\nrules: [{alert: Big, call: call.input.amount <= state.limit}]")
    with (
        Server(tmp_path, "--rules", rules) as server,
        statelog.Log(server.url, journal=tmp_path / "j") as log,
    ):
        agent = log.agent("it's me", initial={"limit": 500})
        agent.record({"limit": 400}, cause=statelog.Cause("tool_call", "payout", input={"amount": 450}))
        for depth in range(6):
            agent = agent.spawn(f"helper-{depth}", initial={})
        history = statelog.History(server.url)
        eventually(lambda: len(history.alerts()) == 2)
        server.settle()
        ids = {alert.rule: alert.id for alert in history.alerts()}
        (tmp_path / "tests").mkdir()
        written, printed = tmp_path / "tests/big.yml", tmp_path / "tests/spawning.yml"
        assert server.cli("rules", "extract", ids["Big"], "--rules", rules, "-o", written).returncode == 0
        printed.write_text(server.cli("rules", "extract", ids["RunawaySpawning"]).stdout)
        assert "2 passed, 0 failed" in cli("rules", "test", written, printed).stdout
        assert "rules: ../rules.yml" in written.read_text()
        assert "--rules" in server.cli("rules", "extract", ids["Big"]).stderr
        assert "No alert has the id" in server.cli("rules", "extract", "nonsense").stderr
