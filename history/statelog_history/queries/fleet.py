"""Views of the whole fleet over a range of time. Each is a view in the store, so SQL gives the same."""

from dataclasses import dataclass, replace
from typing import Any

from statelog_history.queries.browse import equal_to, time_sql
from statelog_history.queries.travel import HAS_CAUSE_ID
from statelog_history.reader import Reader
from statelog_schemas.api.fleet import (
    ChangedRow,
    DeltaSizeRow,
    HotPathRow,
    LatestRow,
    MutatorRow,
    RateAnswer,
    TypeRow,
    UsageOrder,
    UsageRow,
)
from statelog_schemas.errors import InvalidInput
from statelog_schemas.times import format_us

RATE_STEPS_MAX = 10_000
RATE_ROWS_MAX = 200_000
_STEPS_WANTED = 120
_USAGE_KEYS = {
    "model": "name",
    "type": "agent_type",
    "family": "family",
    "agent": "agent_id",
    "tag": "arrayJoin(emptyArrayToSingle(arrayMap((k, v) -> k || '=' || v, mapKeys(tags), mapValues(tags))))",
    "fleet": "''",
}
_USAGE_ORDERS = {
    "cost": "cost_usd DESC NULLS LAST",
    "tokens": "input_tokens + output_tokens DESC",
    "failed_runs": "failed_runs DESC, errors DESC",
}
_LLM = "'llm_call'"
_ROUND_STEPS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200, 86400)


@dataclass(frozen=True)
class FleetRange:
    """Both times are inclusive."""

    since_us: int
    until_us: int
    agent_type: str | None = None

    def __post_init__(self) -> None:
        if self.since_us > self.until_us:
            raise InvalidInput("The range of time ends before it begins.")


def rate(reader: Reader, scope: FleetRange, step_seconds: int | None = None) -> RateAnswer:
    """Records in each step of time, by type. Steps without any are left out."""
    if not scope.since_us:
        query = (
            "SELECT toUnixTimestamp64Micro(time) FROM timeline WHERE NOT time_unknown ORDER BY time LIMIT 1"
        )
        [[first_us]] = reader.engine.rows(query) or [[scope.until_us]]
        scope = replace(scope, since_us=min(first_us - first_us % 1_000_000, scope.until_us))
    seconds = (scope.until_us - scope.since_us) // 1_000_000
    wanted = seconds // _STEPS_WANTED
    step = step_seconds or next((step for step in _ROUND_STEPS if step >= wanted), wanted - wanted % 86400)
    if seconds // step > RATE_STEPS_MAX:
        raise InvalidInput(f"That makes more than {RATE_STEPS_MAX:,} steps. Choose a longer step.")
    view = f"mutation_rate({_times(scope)}, step_seconds = {step:d})"
    return {
        "since": format_us(scope.since_us),
        "until": format_us(scope.until_us),
        "step_seconds": step,
        "rows": _rows(reader, view, scope, "time, agent_type", RATE_ROWS_MAX),
    }


def top_mutators(reader: Reader, scope: FleetRange, limit: int) -> list[MutatorRow]:
    return _rows(reader, f"top_mutators({_times(scope)})", scope, "mutations DESC, agent_id", limit)


def hot_paths(reader: Reader, scope: FleetRange, limit: int) -> list[HotPathRow]:
    return _rows(reader, f"hot_paths({_times(scope)})", scope, "changes DESC, path, agent_type", limit)


def delta_sizes(reader: Reader, scope: FleetRange, limit: int) -> list[DeltaSizeRow]:
    return _rows(reader, f"delta_sizes({_times(scope)})", scope, "bytes DESC, agent_type", limit)


def types(reader: Reader, limit: int) -> list[TypeRow]:
    """Every type of agent, the commonest first."""
    rows: list[Any] = reader.engine.dicts(
        f"""SELECT agent_type, count() AS agents FROM agents
        GROUP BY agent_type ORDER BY agents DESC, agent_type LIMIT {limit:d}"""
    )
    return rows


def usage(
    reader: Reader, scope: FleetRange, by: str, limit: int, order: UsageOrder = "cost"
) -> list[UsageRow]:
    """Sums over the views `calls` and `runs`."""
    prefix, _, tag = by.partition(".")
    if (key := "tags[%(tag)s]" if tag and prefix in ("tags", "tag") else _USAGE_KEYS.get(by)) is None:
        raise InvalidInput(f"Usage is summed by {', '.join(_USAGE_KEYS)} or tags.NAME, not by {by!r}.")
    filters = {"agent_type": scope.agent_type}
    in_range = f"BETWEEN {time_sql(scope.since_us)} AND {time_sql(scope.until_us)}"
    # Both views group an agent's whole history before they know a time, so this spares them the idle agents.
    active = f"agent_id IN (SELECT agent_id FROM timeline WHERE time {in_range})" if scope.since_us else "1"
    has_tokens = "coalesce(input_tokens, output_tokens) IS NOT NULL"
    calls = f"calls WHERE {active} AND {f'(kind = {_LLM} OR {has_tokens})' if by == 'model' else '1'}"
    runs = f"(SELECT * FROM runs WHERE {active} AND coalesce(ended, started) {in_range}) AS r"
    if by == "model":
        runs += f" JOIN (SELECT DISTINCT agent_id, run_id, name FROM {calls}) AS m USING (agent_id, run_id)"
    rows: list[Any] = reader.engine.dicts(
        f"""SELECT key, uniqExact(agent_id) AS agents, countIf(kind = {_LLM}) AS llm_calls,
            countIf(kind = 'tool_call') AS tool_calls, countIf(has_error) AS errors,
            sum(ifNull(u.input_tokens, 0)) AS input_tokens, sum(ifNull(u.output_tokens, 0)) AS output_tokens,
            sum(u.cost_usd) AS cost_usd, countIf(is_unpriced) AS unpriced,
            countIf(run_status != '') AS runs, countIf(run_status = 'failed') AS failed_runs
        FROM (
            SELECT {key} AS key, agent_id, kind, error != '' AS has_error, input_tokens, output_tokens,
                cost_usd,
                cost_usd IS NULL AND ({has_tokens} OR (kind = {_LLM} AND error = '')) AS is_unpriced,
                '' AS run_status
            FROM {calls} AND {equal_to(filters)} AND time {in_range}
            UNION ALL
            SELECT {key}, agent_id, '', 0, NULL, NULL, NULL, 0, status FROM {runs} WHERE {equal_to(filters)}
        ) AS u
        GROUP BY key ORDER BY {_USAGE_ORDERS[order]}, input_tokens + output_tokens DESC, key
        LIMIT {limit:d}""",
        filters | {"tag": tag},
    )
    return rows


def quiet_agents(reader: Reader, scope: FleetRange, limit: int) -> list[LatestRow]:
    """Agents that have not ended and have been silent since the start of the range, latest first."""
    return _rows(
        reader, f"quiet_agents(since = {time_sql(scope.since_us)})", scope, "time DESC, agent_id", limit
    )


def changed_by(
    reader: Reader, cause_id: str | None, trace_id: str | None, limit: int, offset: int = 0
) -> list[ChangedRow]:
    """Every op of one call or one trace, across agents, in order of time."""
    if not (cause_id or trace_id):
        raise InvalidInput("Name a cause id or a trace id.")
    filters = {"trace_id": trace_id or None}
    caused = f"(agent_id, version) IN (SELECT agent_id, version FROM main_line WHERE {HAS_CAUSE_ID})"
    rows: list[Any] = reader.engine.dicts(
        f"""SELECT time, agent_id, version, intent, cause_name, op, path, old, new FROM changes
        WHERE {equal_to(filters)} AND {caused if cause_id else "1"}
        ORDER BY time, agent_id, version, op_index LIMIT {limit:d} OFFSET {offset:d}""",
        filters | {"id": cause_id or ""},
    )
    return rows


def _times(scope: FleetRange) -> str:
    return f"since = {time_sql(scope.since_us)}, until = {time_sql(scope.until_us)}"


def _rows(reader: Reader, view: str, scope: FleetRange, order: str, limit: int) -> list[Any]:
    filters = {"agent_type": scope.agent_type}
    return reader.engine.dicts(
        f"SELECT * FROM {view} WHERE {equal_to(filters)} ORDER BY {order} LIMIT {limit:d}", filters
    )
