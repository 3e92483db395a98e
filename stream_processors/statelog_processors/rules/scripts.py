"""Tests for a rules file: scripted histories, and the alerts that each must give."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast, get_args

from statelog_processors.core.alerting import SECOND_US
from statelog_processors.core.backtest import backtest
from statelog_processors.core.chain_alerts import NAMES as INTEGRITY_NAMES
from statelog_processors.core.guard import RULE_FAILED
from statelog_processors.core.rule import RuleSet
from statelog_processors.rules.loader import load_rules
from statelog_processors.rules.source import RulesError, Source, parse, read_file
from statelog_schemas.errors import InvalidInput
from statelog_schemas.messages.alerts import STATUS_RANK, Alert
from statelog_schemas.record import Kind, Record, RecordCause, chain
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.diff import diff_ops
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Editor

START_US = 1_700_000_000 * SECOND_US
RECORDS_MAX = 100_000

_STEP_FIELDS = ("after", "repeat", "steps", "state", "set", "append", "remove", "intent", "cause", "kind")
_KINDS = [kind for kind in get_args(Kind) if kind not in ("init", "resolve", "erase")]
_ALERT_FIELDS = {
    "alert": "rule",
    "agent": "agent_id",
    "version": "version",
    "path": "path",
    "status": "status",
}


class Result(NamedTuple):
    name: str
    # A sentence for each alert that was expected and did not come, or came and was not expected.
    problems: list[str]


def run_scripts(path: Path) -> list[Result]:
    """Run every test in a file. Raises RulesError for a mistake in it or in its rules."""
    fields = parse(read_file(path), str(path), path.parent).fields("tests", optional=["rules"])
    rules = load_rules(path.parent / fields["rules"].text() if "rules" in fields else None)
    if not fields["tests"].items():
        raise fields["tests"].mistake("there are no tests")
    return [_run(test, rules) for test in fields["tests"].items()]


def _run(test: Source, rules: RuleSet) -> Result:
    fields = test.fields("name", "agents", "expect", optional=["wait"])
    expected = [_expectation(item, rules) for item in fields["expect"].items()]
    records: list[Record] = []
    ids: set[str] = set()
    for agent in fields["agents"].items():
        for script in _scripts(agent, records):
            if script.agent_id in ids:
                raise agent.mistake(f'two agents have the id "{script.agent_id}"')
            ids.add(script.agent_id)
    records.sort(key=lambda record: record.time_us)
    last_us = records[-1].time_us if records else START_US
    alerts = backtest(
        rules, records, last_us + (fields["wait"].duration_us(zero=True) if "wait" in fields else 0)
    )

    problems = []
    # The most exact expectations choose first, so that a loose one does not take their alert.
    for wanted in sorted(expected, key=len, reverse=True):
        fitting = (each for each in alerts if wanted.items() <= _described(each).items())
        if found := next(fitting, None):
            alerts.remove(found)
        else:
            problems.append(f"missing: {_spelled(wanted)}")
    # A failing rule has an alert for each agent. Expecting the one that notifies covers the rest.
    alerts = [alert for alert in alerts if alert.notify or alert.rule != RULE_FAILED.name]
    problems += [f"unexpected: {_spelled(_described(alert))}. {alert.summary}" for alert in alerts]
    return Result(fields["name"].text(), problems)


def _expectation(source: Source, rules: RuleSet) -> dict[str, Any]:
    fields = source.fields("alert", optional=_ALERT_FIELDS) if source.is_mapping else {"alert": source}
    fields["alert"].choice([*(rule.identity.name for rule in rules.rules), *sorted(INTEGRITY_NAMES)], "alert")
    if "status" in fields:
        fields["status"].choice(STATUS_RANK)
    return {name: value.count() if name == "version" else value.text() for name, value in fields.items()}


def _described(alert: Alert) -> dict[str, Any]:
    return {name: getattr(alert, attribute) for name, attribute in _ALERT_FIELDS.items()}


def _spelled(fields: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in fields.items() if value != "")


def _scripts(agent: Source, records: list[Record]) -> Iterator["_Script"]:
    fields = agent.fields("id", optional=["type", "tags", "copies", "start", "initial", "steps"])
    name = fields["id"].text()
    copies = range(1, fields["copies"].count(1) + 1) if "copies" in fields else None
    for agent_id in [name] if copies is None else (f"{name}-{number}" for number in copies):
        script = _Script(agent_id, fields, records)
        script.log(agent, fields["initial"].json() if "initial" in fields else {}, kind="init")
        yield script
        if "steps" in fields:
            script.play(fields["steps"])


class _Script:
    """Writes one agent's records."""

    def __init__(self, agent_id: str, fields: dict[str, Source], records: list[Record]) -> None:
        self.agent_id, self.records = agent_id, records
        self.agent_type = fields["type"].text() if "type" in fields else ""
        self.tags = fields["tags"].texts() if "tags" in fields else {}
        self.time_us = START_US + (fields["start"].duration_us(zero=True) if "start" in fields else 0)
        self.head = chain.Head()

    def play(self, steps: Source) -> None:
        for step in steps.items():
            fields = step.fields(optional=_STEP_FIELDS)
            if "steps" in fields and (fields.keys() - {"steps", "repeat"} or not fields["steps"].items()):
                raise step.mistake('a group has a list of "steps", and beside it only "repeat"')
            for _ in range(fields["repeat"].count(1) if "repeat" in fields else 1):
                if "steps" in fields:
                    self.play(fields["steps"])
                else:
                    self._step(step, fields)

    def log(self, place: Source, state: Json, **meaning: Any) -> None:
        if len(self.records) >= RECORDS_MAX:
            raise place.mistake(f"a test may have at most {RECORDS_MAX:,} records")
        record = Record(
            agent_id=self.agent_id,
            agent_type=self.agent_type,
            tags=self.tags,
            time_us=self.time_us,
            **meaning,
        )
        try:
            record.ops = diff_ops(self.head.state, state) if self.head.version >= 0 else []
            self.head, _ = chain.extend(self.head, record, state)
        except InvalidInput as error:
            raise place.mistake(str(error)) from None
        self.records.append(record)

    def _step(self, step: Source, fields: dict[str, Source]) -> None:
        self.time_us += fields["after"].duration_us(zero=True) if "after" in fields else SECOND_US
        editor = Editor(self._numbered(fields["state"]) if "state" in fields else self.head.state)
        try:
            for key, value in fields["set"].pairs() if "set" in fields else ():
                editor.put(key.path(), self._numbered(value))
            for key, value in fields["append"].pairs() if "append" in fields else ():
                if type(items := pointer.lookup(editor.state, key.path())) is not list:
                    raise key.mistake("there is no list at this path")
                editor.insert([*key.path(), str(len(items))], self._numbered(value))
            for path in fields["remove"].items() if "remove" in fields else ():
                editor.remove(path.path())
        except RulesError:
            raise
        except InvalidInput as error:
            raise step.mistake(str(error)) from None
        self.log(
            step,
            editor.state,
            kind=cast(Kind, fields["kind"].choice(_KINDS, "record kind")) if "kind" in fields else "mutate",
            intent=fields["intent"].text() if "intent" in fields else "",
            cause=self._cause(fields["cause"]) if "cause" in fields else None,
        )

    def _cause(self, source: Source) -> RecordCause:
        fields = source.fields(optional=RecordCause._fields)
        texts = {
            name: value.text().replace("$version", self._version)
            for name, value in fields.items()
            if name != "input"
        }
        arguments = jsontext.dumps(self._numbered(fields["input"])) if "input" in fields else ""
        return RecordCause(**{"kind": "tool_call", **texts, "input": arguments})

    @property
    def _version(self) -> str:
        return str(self.head.version + 1)

    def _numbered(self, source: Source) -> Json:
        """The value, with the record's version for each $version in it."""
        text = jsontext.dumps(source.json())
        return jsontext.loads(text.replace('"$version"', self._version).replace("$version", self._version))
