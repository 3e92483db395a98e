"""Choosing alerts, and listing them or counting them by rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from statelog_history.queries.browse import equal_to, has_tags, has_text, time_sql, total_of
from statelog_history.reader import Reader
from statelog_schemas.api.alerts import AlertCounts, AlertGroupsAnswer
from statelog_schemas.api.fleet import AlertsAnswer
from statelog_schemas.limits import TIME_US_MAX
from statelog_sinks.clickhouse.engine import bind

# The worst first. Any other word comes after these, and no severity at all last.
SEVERITIES = ["page", "critical", "error", "high", "warning", "medium", "low", "info"]

_SEVERITY = "labels['severity']"
_MILDNESS = f"""if({_SEVERITY} = '', 200, if(has({SEVERITIES}, lower({_SEVERITY})),
    indexOf({SEVERITIES}, lower({_SEVERITY})), 100))"""
_HANDLED = "(acknowledged_at IS NOT NULL OR notEmpty(silenced_by))"
_COUNTS = {
    "alerts": "1",
    "firing": "status = 'firing'",
    "pending": "status = 'pending'",
    "resolved": "status = 'resolved'",
    "unhandled": f"status = 'firing' AND NOT {_HANDLED}",
    "acknowledged": "acknowledged_at IS NOT NULL",
    "silenced": "notEmpty(silenced_by)",
    "acted": "outcome IN ('paused', 'stopped', 'denied')",
}


@dataclass(frozen=True, kw_only=True)
class AlertChoice:
    """The alerts that fit all of this. None stands for any."""

    # Values for columns of the view `alerts`.
    columns: Mapping[str, str | None] = field(default_factory=dict)
    since_us: int = 0
    until_us: int = TIME_US_MAX
    open_since_us: int = 0
    stored_until_us: int = TIME_US_MAX
    severity: str | None = None
    handled: bool | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    search: str = ""

    def condition(self) -> str:
        """For the view `alerts`, with all values in place."""
        parts = [
            bind(equal_to(self.columns), self.columns),
            f"started BETWEEN {time_sql(self.since_us)} AND {time_sql(self.until_us)}",
            has_tags(self.tags),
            has_text(self.search, "rule", "agent_id", "agent_type", "summary"),
        ]
        if self.open_since_us:
            parts.append(f"(status != 'resolved' OR updated >= {time_sql(self.open_since_us)})")
        if self.stored_until_us != TIME_US_MAX:
            parts.append(f"_arrival <= {time_sql(self.stored_until_us)}")
        if self.severity is not None:
            parts.append(bind(f"{_SEVERITY} = %(severity)s", {"severity": self.severity}))
        if self.handled is not None:
            parts.append(_HANDLED if self.handled else f"NOT {_HANDLED}")
        return " AND ".join(parts)


def page(reader: Reader, choice: AlertChoice, limit: int, offset: int = 0) -> AlertsAnswer:
    """The latest to begin first."""
    source = f"alerts WHERE {choice.condition()}"
    found: list[Any] = reader.engine.dicts(
        f"SELECT * FROM {source} ORDER BY started DESC, id LIMIT {limit:d} OFFSET {offset:d}"
    )
    return {"alerts": found, "total": total_of(reader, source, len(found), limit, offset)}


def groups(reader: Reader, choice: AlertChoice, limit: int) -> AlertGroupsAnswer:
    """Counts play no part in the order, so that groups keep their places while a storm grows."""
    [[as_of]] = reader.engine.rows("SELECT now64(6, 'UTC')")
    counted = ", ".join(f"countIf({condition}) AS {name}" for name, condition in _COUNTS.items())
    found: list[Any] = reader.engine.dicts(
        f"""SELECT rule, argMax(a.kind, started) AS kind, argMin({_SEVERITY}, {_MILDNESS}) AS severity,
            {counted}, uniqExactIf(agent_id, agent_id != '') AS agents,
            arraySlice(arraySort(groupUniqArrayIf(toString(agent_type), agent_type != '')), 1, 10) AS types,
            min(started) AS first, max(started) AS latest, argMax(a.summary, (started, id)) AS summary
        FROM (SELECT * FROM alerts WHERE {choice.condition()}) AS a
        GROUP BY rule ORDER BY unhandled = 0, firing = 0, min({_MILDNESS}), rule"""
    )
    counts = cast(AlertCounts, {name: sum(group[name] for group in found) for name in _COUNTS})
    return {"groups": found[:limit], "total": len(found), "counts": counts, "as_of": as_of}
