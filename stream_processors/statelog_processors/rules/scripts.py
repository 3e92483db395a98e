"""Tests for a rules file: scripted histories, and the alerts that each must give."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from statelog_processors.core.backtest import backtest
from statelog_processors.core.chain_alerts import NAMES as INTEGRITY_NAMES
from statelog_processors.core.guard import RULE_FAILED
from statelog_processors.core.rule import RuleSet
from statelog_processors.rules.actions import ACTIONS
from statelog_processors.rules.kinds.queries import scheduled
from statelog_processors.rules.loader import load_rules
from statelog_processors.rules.preview import effects_of
from statelog_processors.rules.prices_file import load_prices
from statelog_processors.rules.scripted_agent import AGENT_FIELDS, START_US, ScriptedAgent
from statelog_processors.rules.source import Source, parse, read_file
from statelog_schemas.messages.alerts import STATUS_RANK, Alert
from statelog_schemas.record import Record
from statelog_schemas.state import jsontext

# A test may hold real states and outputs, so its file may be this many times as large as a rules file.
TEST_FILE_SCALE = 16

_ALERT_FIELDS = {
    "alert": "rule",
    "agent": "agent_id",
    "version": "version",
    "path": "path",
    "status": "status",
    "summary": "summary",
}
# What an expectation's `action` is, where the rule's own was not taken.
_TAKEN: dict[str, str] = {"unguarded": "none", "nothing": "none"}


# Gives the alerts of sql rules, for records and a range of time. That takes a store, which the caller has.
QueryRunner = Callable[[RuleSet, Iterable[Record], int, int], list[Alert]]


class Result(NamedTuple):
    name: str
    # A sentence for each alert that was expected and did not come, or came and was not expected.
    problems: list[str]


def run_scripts(path: Path, run_queries: QueryRunner | None = None) -> list[Result]:
    """Run every test in a file. Raises RulesError for a mistake in it or in its rules."""
    whole = parse(read_file(path, TEST_FILE_SCALE), str(path), path.parent, TEST_FILE_SCALE)
    fields = whole.fields("tests", optional=["rules", "prices"])
    rules_file, prices_file = (
        path.parent / fields[name].text() if name in fields else None for name in ("rules", "prices")
    )
    rules = load_rules(rules_file, load_prices(prices_file))
    if not fields["tests"].items():
        raise fields["tests"].mistake("there are no tests")
    return [run_test(test, rules, run_queries) for test in fields["tests"].items()]


def records_of(test: Source) -> list[Record]:
    """What a test's agents log, in order of time."""
    records: list[Record] = []
    agents: dict[str, ScriptedAgent] = {}
    for source in _fields(test)["agents"].items():
        fields = source.fields("id", optional=AGENT_FIELDS)
        name = fields["id"].text()
        copies = range(1, fields["copies"].count(1) + 1) if "copies" in fields else None
        for agent_id in [name] if copies is None else (f"{name}-{number}" for number in copies):
            if agent_id in agents:
                raise source.mistake(f'two agents have the id "{agent_id}"')
            agents[agent_id] = ScriptedAgent(agent_id, source, records, agents)
    return sorted(records, key=lambda record: record.time_us)


def fired_in(test: Source, rules: RuleSet, run_queries: QueryRunner | None = None) -> list[Alert]:
    """The alerts that a test's agents give, of the rules that it is about."""
    fields, records = _fields(test), records_of(test)
    only = {_alert_name(item, rules) for item in fields["only"].items()} if "only" in fields else None
    if only is not None and not only:
        raise fields["only"].mistake("expected the name of an alert, or a list of them")
    last_us = records[-1].time_us if records else START_US
    wait_us = fields["wait"].duration_us(zero=True) if "wait" in fields else 0
    alerts = backtest(rules, records, last_us + wait_us)
    if names := [rule.identity.name for rule in scheduled(rules) if not only or rule.identity.name in only]:
        if run_queries is None:
            raise test.mistake(f'the sql rule "{names[0]}" needs a store: use `statelog rules test`')
        alerts += run_queries(rules, records, 0, last_us + wait_us)
    return [each for each in alerts if not only or _is_about(each, only)]


def run_test(test: Source, rules: RuleSet, run_queries: QueryRunner | None = None) -> Result:
    fields = _fields(test)
    expected = [_expectation(item, rules) for item in fields["expect"].items()]
    alerts = fired_in(test, rules, run_queries)
    taken = {each.alert.id: _TAKEN.get(each.would, each.would) for each in effects_of(alerts)}
    problems = []

    def described(alert: Alert) -> dict[str, Any]:
        return _described(alert) | {"action": taken.get(alert.id, "none")}

    # The most exact expectations choose first, so that a loose one does not take their alert.
    for wanted in sorted(expected, key=len, reverse=True):
        fitting = (each for each in alerts if wanted.items() <= described(each).items())
        if found := next(fitting, None):
            alerts.remove(found)
        else:
            problems.append(f"missing: {_spelled(wanted)}")
    # A failing rule has an alert for each agent. Expecting the one that notifies covers the rest.
    alerts = [alert for alert in alerts if alert.notify or alert.rule != RULE_FAILED.name]
    for alert in alerts:
        shown = described(alert) if alert.action else _described(alert)
        problems.append(f"unexpected: {_spelled(shown | {'summary': ''})}. {alert.summary}")
    return Result(fields["name"].text(), problems)


def _fields(test: Source) -> dict[str, Source]:
    return test.fields("name", "agents", "expect", optional=["wait", "only"])


def _is_about(alert: Alert, names: set[str]) -> bool:
    """A test must not pass because the rule that it is about could not run."""
    is_failure = alert.rule == RULE_FAILED.name
    return alert.rule in names or (is_failure and jsontext.loads(alert.values).get("rule") in names)


def _alert_name(source: Source, rules: RuleSet) -> str:
    return source.choice([*(rule.identity.name for rule in rules.rules), *sorted(INTEGRITY_NAMES)], "alert")


def _expectation(source: Source, rules: RuleSet) -> dict[str, Any]:
    fields = (
        source.fields("alert", optional=[*_ALERT_FIELDS, "action"])
        if source.is_mapping
        else {"alert": source}
    )
    _alert_name(fields["alert"], rules)
    if "status" in fields:
        fields["status"].choice(STATUS_RANK)
    if "action" in fields:
        fields["action"].choice([*ACTIONS, "limited", "none"], "action")
    return {name: value.count() if name == "version" else value.text() for name, value in fields.items()}


def _described(alert: Alert) -> dict[str, Any]:
    return {name: getattr(alert, attribute) for name, attribute in _ALERT_FIELDS.items()}


def _spelled(fields: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in fields.items() if value != "")
