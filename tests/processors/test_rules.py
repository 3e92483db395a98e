import json
from pathlib import Path

import pytest

from benchmarks import loops
from statelog_processors.core.backtest import backtest
from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_processors.rules.loader import KINDS, load_rules, parse_rules
from statelog_processors.rules.scripts import run_scripts
from statelog_processors.rules.source import RulesError
from statelog_schemas.record import RecordCause
from tests.support import shared
from tests.support.chains import Chain
from tests.support.runs import chain_of
from tests.support.server import cli

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"


def test_every_kind_fires_and_stays_quiet():
    assert [result for result in run_scripts(HERE / "kinds_test.yml") if result.problems] == []
    assert {rule.kind for rule in load_rules(HERE / "kinds.yml").rules} == set(KINDS) - {
        "ping_pong",
        "budget",
        "sql",
    }


def test_without_results_the_default_rules_find_the_loops_of_the_real_runs_and_no_others():
    looping = json.loads(shared.data("runs/repeats.json").read_text())
    records = [record for run in shared.recorded_runs().runs() for record in chain_of(run).records]
    alerts = backtest(load_rules(None), sorted(records, key=lambda record: record.time_us))
    assert {alert.agent_id for alert in alerts if alert.rule == "Loop"} == set(looping)
    assert {alert.rule for alert in alerts} == {"Loop"}


def test_with_results_they_find_those_loops_and_leave_the_solved_runs_alone():
    looping, rules = json.loads(shared.data("runs/repeats.json").read_text()), load_rules(None)
    stuck = [loops.default_alerts(*run, rules) for run in loops.recorded_runs() if run[0] in looping]
    assert stuck == len(looping) * [{"Loop"}]
    solved = list(loops.solved_runs(exits_are_errors=True))
    assert sum(bool(loops.default_alerts(*run, rules)) for run in solved) <= len(solved) / 100


def test_an_alert_carries_its_values_and_cause_under_a_stable_id():
    rules = parse_rules(b"rules: [{alert: Risk, invariant: state.risk <= 1.0, labels: {team: loans}}]")
    chain = Chain("a", {"risk": 0.0}).add({"risk": 2.0}, intent="scored", cause=RecordCause("tool_call", "t"))
    [alert], [again] = backtest(rules, chain.records), backtest(rules, 2 * chain.records)
    assert alert == again
    assert (alert.path, json.loads(alert.values), alert.intent) == ("/risk", {"state.risk": 2.0}, "scored")
    assert (json.loads(alert.cause)["name"], alert.labels) == ("t", {"team": "loans"})
    assert alert.link("http://host/") == f"http://host/#/agent?id=a&version=1&alert={alert.id}"


def test_imported_records_notify_nobody_and_unknown_times_trip_no_rate():
    rules = parse_rules(b"rules: [{alert: Fast, rate: {above: 1, per: 1m}}, {alert: Fixed, immutable: /n}]")
    chain = Chain("a", {"n": 0}, imported=True, time_unknown=True).add({"n": 1}).add({"n": 1, "m": 1})
    assert [(alert.rule, alert.notify) for alert in backtest(rules, chain.records)] == [("Fixed", False)]


def test_a_rule_runs_only_when_a_change_touches_what_it_reads():
    rules = parse_rules(b"rules: [{alert: Risk, invariant: state.risk <= 1.0}]")
    rule, seen = rules.rules[-1], []
    rule.on_record = lambda step, _: seen.append(step.record.version)
    backtest(rules, Chain("a", {"risk": 0}).add({"risk": 0, "n": 1}).add({"risk": 1, "n": 1}).records)
    assert seen == [0, 2]


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("rules:\n  - alert: A\n    rate: {above: 1, pre: 1s}", (3, 22), 'did you mean "per"'),
        ("rules:\n  - alert: A\n    invariant: 'state.risk <'", (3, 16), "not CEL"),
        ("rules:\n  - alert: A\n    invariant: stat.risk < 1", (3, 16), 'unknown variable "stat"'),
        ("rules:\n  - alert: A\n    immutable: risk", (3, 16), "slash"),
        ("rules:\n  - alert: A\n    stall: 5", (3, 12), "a number and a unit"),
        ("rules:\n  - alert: A\n", (2, 5), "needs one of"),
        ("rules:\n  - {alert: Gap, loop: {}}", (2, 5), "built-in"),
        ("rules:\n  - {alert: A, python: 'os:getcwd'}", (2, 24), "only a rules file"),
        ("rules:\n  - alert: A\n    invariant: !state.failed && state.ok", (3, 30), "must be in quotes"),
        ("rules:\n  - alert: A\n    invariant: ! state.failed", (3, 16), "must be in quotes"),
        ("rules:\n  - alert: A\n    invariant: state.a\xa0> 1", (3, 16), "no-break space"),
        ("rules:\n  - alert: A\n    invariant: state.größe > 1", (3, 16), "write such a key"),
        ("rules:\n  - alert:\xa0A\n    stall: 5m", (3, 10), "line 2 has a no-break space"),
        ("rules:\n\t- alert: A", (2, 1), "not tabs"),
        ("```yaml\nrules: []\n```", (1, 1), "backticks"),
        ("rules: [\n", (2, 1), "not YAML"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_column(text, place, words):
    with pytest.raises(RulesError, match=words) as mistake:
        parse_rules(text.encode())
    assert (mistake.value.line, mistake.value.column) == place


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_gives_the_same_rules(encoding):
    text = (EXAMPLES / "rules.yml").read_text()
    assert parse_rules(text.replace("\n", "\r\n").encode(encoding)).stamp == parse_rules(text.encode()).stamp


def test_the_commands_check_and_test_files(tmp_path):
    assert "valid" in cli("rules", "check", EXAMPLES / "rules.yml").stdout
    assert "0 failed" in cli("rules", "test", EXAMPLES / "rules_test.yml").stdout
    (tmp_path / "test.yml").write_text("tests: [{name: wrong, agents: [{id: a}], expect: [Loop]}]")
    failed = cli("rules", "test", tmp_path / "test.yml")
    assert (failed.returncode, "missing: alert Loop" in failed.stdout) == (1, True)


def test_a_clock_that_is_ahead_gets_an_alert_and_disturbs_no_other_agent():
    stages = Stages(parse_rules(b"rules: [{alert: Stall, stall: 5m}, {alert: Spike, spike: {}}]"), NoTable())
    sound = Chain("sound", {}).add({"n": 1})
    skewed = Chain("skewed", {}, start_us=sound.records[0].time_us + 86_400_000_000).add({"n": 1})
    for position, record in enumerate(sound.records + skewed.records):
        stages.agents.process(record, position, sound.records[1].time_us)
    stages.run_until(sound.records[1].time_us + 60_000_000)
    assert [(alert.rule, alert.agent_id) for alert in stages.take_alerts()] == [("ClockSkew", "skewed")]
