"""Running the queries of sql rules: on the store, or on a scratch copy of some records as time goes by."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from statelog_history.sql.gate import Gate, Limits
from statelog_processors.core.backtest import last_statuses
from statelog_processors.core.rule import RuleSet
from statelog_processors.rules.kinds.queries import ROWS_MAX, RowAlerts, ScheduledQuery, scheduled
from statelog_schemas.errors import InvalidInput
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.record import Record
from statelog_sinks.clickhouse.engine import parse_result
from statelog_sinks.clickhouse.store import Entry, Store

LIMITS = Limits(concurrent=1, result_rows=100_000, wait_seconds=60)
# In a backtest, a rule is run no more often than this. Over a long range, its runs are further apart.
RUNS_MAX = 200
INSERT_RECORDS_MAX = 5000

_QUOTED_OR_CLOCK = re.compile(
    r"""--[^\n]*|/\*.*?\*/|'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`"""
    r"|\b(now|now64|today|yesterday)\s*\([^()]*\)",
    re.IGNORECASE | re.DOTALL,
)


class QueryResult(NamedTuple):
    types: dict[str, str]
    rows: list[list[Any]]
    # The type and the tags of each agent that a row names.
    agents: dict[str, dict[str, Any]]


class QueryRuns:
    """Has a gate of its own, so that people's queries and the rules' do not hold each other up."""

    def __init__(self, store: Store) -> None:
        self._store, self._gate = store, Gate(store, LIMITS)

    def ask(self, query: str) -> QueryResult:
        answer = parse_result(self._gate.run(query, "JSONCompact"))
        types, rows, agents = {each["name"]: each["type"] for each in answer["meta"]}, answer["data"], {}
        if "agent_id" in types and 0 < len(rows) <= ROWS_MAX:
            place = [*types].index("agent_id")
            found = self._store.engine.dicts(
                "SELECT agent_id, agent_type, tags FROM agents WHERE agent_id IN %(ids)s",
                {"ids": [str(row[place]) for row in rows]},
            )
            agents = {each.pop("agent_id"): each for each in found}
        return QueryResult(types, rows, agents)

    def run(
        self,
        rule: ScheduledQuery,
        alerts: RowAlerts,
        now_us: int,
        query: str = "",
        known: QueryResult | None = None,
    ) -> QueryResult | None:
        """A fault of the query becomes an alert. An outage is raised, as Unavailable."""
        try:
            result = known or self.ask(query or rule.query)
            alerts.judge(rule, result.types, result.rows, now_us, result.agents)
        except InvalidInput as error:
            alerts.fail(rule, error, now_us)
            return None
        return result


def open_alerts(store: Store) -> list[Alert]:
    columns = ", ".join(f"`{each.name}`" for each in fields(Alert))
    query = f"SELECT {columns} FROM alert_log FINAL WHERE kind = 'sql' AND status != 'resolved'"
    return [Alert(**row) for row in store.engine.dicts(query)]


def check(rules: RuleSet) -> None:
    """Raises RulesError for a query that the gate refuses, or that fails even on an empty log."""
    if not scheduled(rules):
        return
    with _scratch_store(rules) as store:
        for rule in scheduled(rules):
            try:
                rule.key_columns(QueryRuns(store).ask(rule.query).types)
            except InvalidInput as error:
                raise rule.source.mistake(str(error)) from None


def backtest(rules: RuleSet, records: Iterable[Record], since_us: int, until_us: int) -> list[Alert]:
    """What the sql rules would have fired, had each record been stored at its own time, in that order."""
    upcoming = iter(records) if scheduled(rules) else iter(())
    if (record := next(upcoming, None)) is None:
        return []
    alerts, position = RowAlerts(), 0
    with _scratch_store(rules) as store:
        runs, results = QueryRuns(store), dict[tuple[str, int], QueryResult | None]()
        for now_us, rule in _schedule(scheduled(rules), max(since_us, record.time_us), until_us):
            batch: list[Entry] = []
            while record is not None and record.time_us <= now_us:
                batch.append(Entry(record, -1, position := position + 1, record.time_us))
                record = next(upcoming, None)
                if len(batch) == INSERT_RECORDS_MAX:
                    store.insert(batch)
                    batch = []
            if batch:
                store.insert(batch)
            # A query that reads no clock gives the same rows until there are new records.
            query = _as_of(rule.query, now_us)
            results = {asked: result for asked, result in results.items() if asked[1] == position}
            result = runs.run(rule, alerts, now_us, query, results.get((query, position)))
            if query == rule.query:
                results[query, position] = result
    return last_statuses(alerts.outbox)


def _schedule(
    rules: Sequence[ScheduledQuery], first_us: int, last_us: int
) -> list[tuple[int, ScheduledQuery]]:
    """Each rule also runs at the very end, so that it sees all records."""
    runs = []
    for rule in rules:
        step_us = rule.every_us * (1 + (last_us - first_us) // (rule.every_us * RUNS_MAX))
        times = range(first_us - first_us % rule.every_us + step_us, last_us, step_us)
        runs += [(time_us, rule) for time_us in (*times, last_us)]
    return sorted(runs, key=lambda each: each[0])


def _as_of(query: str, now_us: int) -> str:
    """The query with its clock set to that time."""
    moment = f"fromUnixTimestamp64Micro(toInt64({now_us}), 'UTC')"
    clocks = {"now": f"toDateTime({moment})", "now64": moment, "today": f"toDate({moment})"}
    clocks["yesterday"] = f"(toDate({moment}) - 1)"
    return _QUOTED_OR_CLOCK.sub(lambda found: clocks[found[1].lower()] if found[1] else found[0], query)


@contextmanager
def _scratch_store(rules: RuleSet) -> Iterator[Store]:
    with tempfile.TemporaryDirectory(prefix="statelog-") as folder, Store.open(Path(folder)) as store:
        store.prices.set_own(scheduled(rules)[0].prices)
        yield store
