"""A query on a schedule. The server runs it, and this turns each of its rows into an alert."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from statelog_processors.core.alerting import (
    SECOND_US,
    Alerter,
    Identity,
    OpenAlert,
    OpenAlerts,
    shorten,
    spell,
)
from statelog_processors.core.guard import RULE_FAILED
from statelog_processors.core.rule import AgentFilter, Rule, RuleSet, digest
from statelog_processors.rules.source import Source
from statelog_schemas.errors import InvalidInput
from statelog_schemas.limits import VERSION_MAX
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.state import jsontext

ROWS_MAX = 1000
EVERY_US_MIN = SECOND_US
LABEL_CHARACTERS_MAX = 200
_TEXT_TYPE = re.compile(r"((LowCardinality|Nullable)\()*(String|FixedString|Enum|UUID)")

# A rule's name, and a digest of the labels of a row's alert. For the rule's own failure, that is empty.
RowKey = tuple[str, str]


class ScheduledQuery(Rule):
    kind = "sql"
    # It sees no agent's records.
    scope = AgentFilter(types=frozenset())

    def __init__(self, settings: Source) -> None:
        fields = settings.fields("query", "every", optional=["key"])
        self.source, self.query = fields["query"], fields["query"].text()
        if not self.query.strip():
            raise self.source.mistake("expected a SELECT")
        self.every_us = fields["every"].duration_us()
        if self.every_us < EVERY_US_MIN:
            raise fields["every"].mistake("expected at least 1s")
        self.key = [each.text() for each in fields["key"].items()] if "key" in fields else None

    def key_columns(self, types: Mapping[str, str]) -> list[str]:
        """The columns that tell one row from another. `types` has each column's type in ClickHouse."""
        if self.identity.action.holds and not types.keys() & {"agent_id", "agent_type", "tags"}:
            raise InvalidInput(
                f"To {self.identity.action.name}, the query needs a column that says whom: "
                '"agent_id", "agent_type" or "tags".'
            )
        if self.key is None:
            return [name for name, kind in types.items() if _TEXT_TYPE.match(kind) and name != "summary"]
        if unknown := [name for name in self.key if name not in types]:
            raise InvalidInput(f'The query has no column "{unknown[0]}", which its key names.')
        return self.key


def scheduled(rules: RuleSet) -> list[ScheduledQuery]:
    return [rule for rule in rules.rules if isinstance(rule, ScheduledQuery)]


class RowAlerts(Alerter):
    """The open alerts of all sql rules. Each method adds to `outbox`.

    An alert's id comes from its rule, its row and the scheduled time of the run that found it. So servers
    that run the same rule raise the same alert.
    """

    __slots__ = ("rows",)

    def __init__(self) -> None:
        super().__init__()
        self.rows: dict[RowKey, OpenAlerts] = {}

    def subject(self) -> dict[str, Any]:
        return {"agent_id": "", "agent_type": "", "version": 0}

    def take_over(self, stored: Iterable[Alert], rules: Sequence[ScheduledQuery]) -> None:
        """Follow the alerts that an earlier start or another server has left open."""
        waits = {rule.identity.name: rule.identity.for_us for rule in rules}
        known = {each.alert.id for alerts in self.rows.values() for each in alerts.values()}
        for alert in (_without_outcome(each) for each in stored if each.id not in known):
            key = alert.rule, digest(alert.labels)
            if alert.rule == RULE_FAILED.name:
                key = jsontext.loads(alert.values).get("rule", ""), ""
            self.alerts = self.rows.setdefault(key, {})
            found = OpenAlert(alert, key[0], "", fire_arrival_us=alert.started_us + waits.get(key[0], 0))
            # If two servers have each raised one for the row, both keep the same one.
            if other := self.alerts.get((key[0], "")):
                found, self.alerts[key[0], ""] = sorted((found, other), key=lambda each: each.alert.id)
                self.resolve(self.alerts[key[0], ""])
            self.alerts[key[0], ""] = found

    def judge(
        self,
        rule: ScheduledQuery,
        types: Mapping[str, str],
        rows: Sequence[Sequence[Any]],
        now_us: int,
        agents: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        """Raises InvalidInput, and changes nothing, if the rows cannot be told apart or are too many.

        `agents` has the `agent_type` and the `tags` of those that the rows name.
        """
        if len(rows) > ROWS_MAX:
            raise InvalidInput(f"The query gave more than {ROWS_MAX:,} rows. Group them, or add a LIMIT.")
        name, columns, found = rule.identity.name, rule.key_columns(types), {}
        for row in (dict(zip(types, each, strict=True)) for each in rows):
            own = rule.identity.labels
            labels = own | {f"{'column_' * (each in own)}{each}": _label(row[each]) for each in columns}
            if (key := (name, digest(labels))) in found:
                shown = f"the same {', '.join(columns)}" if columns else "no text column"
                raise InvalidInput(
                    f'Two rows have {shown}. Name the columns that tell them apart, with "key".'
                )
            found[key] = row, labels
        self.now_us = now_us
        for key in [*found, *(each for each in self.rows if each[0] == name and each not in found)]:
            row, labels = found.get(key, ({}, {}))
            self._enter(key, replace(rule.identity, labels=labels) if key[1] else RULE_FAILED)
            if key not in found:
                self.clear()
            else:
                about = _subject(row) | _target(row)
                about = {**(agents or {}).get(about.get("agent_id", ""), {}), **about}
                self.follow_action(self.rule)
                self.violate(_summary(row), row, occasion=f"{key[1]} {now_us}", **about)
            self._leave(key)

    def fail(self, rule: ScheduledQuery, error: Exception, now_us: int) -> None:
        """The rule's other alerts stay as they are, since nothing is known of their rows."""
        name, self.now_us = rule.identity.name, now_us
        self._enter((name, ""), RULE_FAILED)
        values = {"rule": name, "error": str(error)}
        self.violate(f'The query of the rule "{name}" failed. {error}', values, occasion=f"failure {now_us}")

    def keep_only(self, rules: Sequence[ScheduledQuery], now_us: int) -> None:
        """Resolve the alerts of rules that are gone."""
        names, self.now_us = {rule.identity.name for rule in rules}, now_us
        for key in [each for each in self.rows if each[0] not in names]:
            self.alerts = self.rows.pop(key)
            for found in list(self.alerts.values()):
                self.resolve(found)

    def forget(self, agent_ids: Iterable[str]) -> None:
        erased = set(agent_ids)
        self.outbox = [each for each in self.outbox if each.agent_id not in erased]
        self.rows = {
            key: alerts
            for key, alerts in self.rows.items()
            if not any(each.alert.agent_id in erased for each in alerts.values())
        }

    def _enter(self, key: RowKey, identity: Identity) -> None:
        # Alerts go by the rule's name, so that they stay open when its query is edited.
        self.rule, self.alerts = replace(identity, key=key[0], kind="sql"), self.rows.setdefault(key, {})

    def _leave(self, key: RowKey) -> None:
        self.review()
        if not self.alerts:
            del self.rows[key]


def _without_outcome(stored: Alert) -> Alert:
    """The server says anew what came of an order, each time that the alert passes through it."""
    return replace(stored, outcome="", outcome_note="", directive="") if stored.ordered_us else stored


def _label(value: Any) -> str:
    text = value if isinstance(value, str) else jsontext.dumps(value)
    return (
        text if len(text) <= LABEL_CHARACTERS_MAX else f"{text[: LABEL_CHARACTERS_MAX - 20]}…{digest(text)}"
    )


def _summary(row: Mapping[str, Any]) -> str:
    if isinstance(row.get("summary"), str):
        return shorten(row["summary"])
    cells = ", ".join(f"{name} is {spell(value)}" for name, value in row.items())
    return f"The query has a row in which {cells}."


def _target(row: Mapping[str, Any]) -> dict[str, Any]:
    """A row without an agent may order a pause or a stop for a type, or for one tag, but not for both."""
    about = _subject(row)
    if "agent_id" in row or ("agent_type" in row) == ("tags" in row):
        return {}
    if "agent_type" in row:
        return {"target_kind": "type"}
    return {"target_kind": "tag"} if len(about.get("tags", ())) == 1 else {}


def _subject(row: Mapping[str, Any]) -> dict[str, Any]:
    """Columns with these names say what the alert is about."""
    about = {name: row[name] for name in ("agent_id", "agent_type") if isinstance(row.get(name), str)}
    if type(version := row.get("version")) is int and 0 <= version <= VERSION_MAX:
        about["version"] = version
    if isinstance(tags := row.get("tags"), dict):
        about["tags"] = {name: value for name, value in tags.items() if isinstance(value, str)}
    return about
