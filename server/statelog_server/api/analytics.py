"""The fleet as a whole: its agents, its alerts, views over time, and SQL."""

import threading
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import BaseModel

from statelog_history.queries import browse, fields, fleet
from statelog_history.queries.fleet import FleetRange
from statelog_history.sql.cookbook import recipes
from statelog_history.sql.gate import Gate
from statelog_history.sql.spreadsheet import to_csv
from statelog_schemas.errors import InvalidInput
from statelog_schemas.limits import TIME_US_MAX
from statelog_schemas.messages.alerts import Status
from statelog_schemas.state.ops import parse_value
from statelog_schemas.times import now_us, parse_time
from statelog_server.api.context import READ, ServicesDep
from statelog_server.api.reading import Path, ReaderDep, as_json

router = APIRouter(prefix="/v1", dependencies=[READ], tags=["fleet"])

Limit = Annotated[int, Query(ge=1, le=10_000)]
Offset = Annotated[int, Query(ge=0, le=100_000_000)]
Time = Annotated[str | None, Query(description='ISO 8601, "now", or as in "10m ago". Inclusive.')]
AgentType = Annotated[str | None, Query(alias="type")]
Tags = Annotated[list[str] | None, Query(description="NAME=VALUE. Repeatable.")]

_FORMATS = {
    "json": ("JSONCompact", "application/json"),
    "csv": ("JSONCompact", "text/csv"),
    "parquet": ("Parquet", "application/vnd.apache.parquet"),
}
_gate_lock = threading.Lock()


def tag_filter(given: list[str] | None) -> dict[str, str]:
    if not all("=" in each for each in given or ()):
        raise InvalidInput("A tag is written NAME=VALUE.")
    return {name: value for name, _, value in (each.partition("=") for each in given or ())}


async def _all_time(since: Time = None, until: Time = None, agent_type: AgentType = None) -> FleetRange:
    now = now_us()
    return FleetRange(
        parse_time(since, now) if since else 0, parse_time(until, now) if until else TIME_US_MAX, agent_type
    )


async def _recent(since: Time = "1h ago", until: Time = "now", agent_type: AgentType = None) -> FleetRange:
    return await _all_time(since, until or "now", agent_type)


def _gate(request: Request, services: ServicesDep) -> Gate:
    with _gate_lock:
        gate = getattr(request.app.state, "gate", None) or Gate(services.store)
        request.app.state.gate = gate
    return gate


AllTime = Annotated[FleetRange, Depends(_all_time)]
Recent = Annotated[FleetRange, Depends(_recent)]
GateDep = Annotated[Gate, Depends(_gate)]


class SqlRequest(BaseModel):
    sql: str
    format: Literal["json", "csv", "parquet"] = "json"


@router.get("/agents")
def get_agents(
    reader: ReaderDep,
    search: Annotated[str, Query(description="Looked for in ids, types and tag values, in any case.")] = "",
    agent_type: AgentType = None,
    tag: Tags = None,
    ended: bool | None = None,
    order: browse.AgentOrder = "recent",
    limit: Limit = 100,
    offset: Offset = 0,
) -> Response:
    """A page of agents, and how many fit."""
    return as_json(
        browse.agents(
            reader,
            search=search,
            agent_type=agent_type,
            tags=tag_filter(tag),
            ended=ended,
            order=order,
            limit=limit,
            offset=offset,
        )
    )


@router.get("/alerts")
def get_alerts(
    reader: ReaderDep,
    scope: AllTime,
    agent: str | None = None,
    rule: str | None = None,
    status: Status | None = None,
    alert_id: Annotated[str | None, Query(alias="id")] = None,
    limit: Limit = 100,
    offset: Offset = 0,
) -> Response:
    """A page of alerts, the latest to begin first, and how many fit. `values` and `cause` are JSON text."""
    filters = {
        "agent_id": agent,
        "agent_type": scope.agent_type,
        "rule": rule,
        "status": status,
        "id": alert_id,
    }
    return as_json(
        browse.alerts(
            reader, filters, since_us=scope.since_us, until_us=scope.until_us, limit=limit, offset=offset
        )
    )


@router.get("/fleet/rate")
def get_rate(
    reader: ReaderDep, scope: Recent, step_seconds: Annotated[int | None, Query(ge=1, le=10**9)] = None
) -> Response:
    """Records in each step of time, by agent type. Steps without any are left out."""
    return as_json(fleet.rate(reader, scope, step_seconds))


@router.get("/fleet/top-mutators")
def get_top_mutators(reader: ReaderDep, scope: Recent, limit: Limit = 20) -> Response:
    """The agents that wrote the most records."""
    return as_json({"rows": fleet.top_mutators(reader, scope, limit)})


@router.get("/fleet/hot-paths")
def get_hot_paths(reader: ReaderDep, scope: Recent, limit: Limit = 20) -> Response:
    """The paths that changed most often, with * for a number."""
    return as_json({"rows": fleet.hot_paths(reader, scope, limit)})


@router.get("/fleet/delta-sizes")
def get_delta_sizes(reader: ReaderDep, scope: Recent, limit: Limit = 20) -> Response:
    """The bytes of old and new values in each change, by agent type."""
    return as_json({"rows": fleet.delta_sizes(reader, scope, limit)})


@router.get("/fleet/quiet")
def get_quiet(
    reader: ReaderDep, since: Time = "10m ago", agent_type: AgentType = None, limit: Limit = 20
) -> Response:
    """The agents that have not ended and have written nothing since a time, the latest to write first."""
    scope = FleetRange(parse_time(since or "10m ago", now_us()), 2**63, agent_type)
    return as_json({"rows": fleet.quiet_agents(reader, scope, limit)})


@router.get("/fleet/held")
def get_held(
    reader: ReaderDep,
    path: Path,
    value: Annotated[str, Query(description="JSON text.")],
    scope: AllTime,
    limit: Annotated[int, Query(ge=1, le=1_000_000)] = 1000,
) -> Response:
    """Every agent whose field held a value at some time in a range. A * in the path matches any key."""
    return as_json(fields.held(reader, path, parse_value(value), scope, limit))


@router.get("/fleet/durations")
def get_durations(reader: ReaderDep, path: Path, scope: AllTime) -> Response:
    """How long a field kept each value, and how long before each next one. Values are JSON text."""
    return as_json(fields.durations(reader, path, scope))


@router.get("/fleet/changed")
def get_changed(
    reader: ReaderDep,
    cause: str | None = None,
    trace: str | None = None,
    limit: Limit = 1000,
    offset: Offset = 0,
) -> Response:
    """Every op of one call or one trace, across agents. Old and new values are JSON text."""
    return as_json({"rows": fleet.changed_by(reader, cause, trace, limit, offset)})


@router.post("/sql", responses={200: {"content": {media: {} for _, media in _FORMATS.values()}}})
def post_sql(body: SqlRequest, gate: GateDep, _: ReaderDep) -> Response:
    """Run one SELECT. JSON has `meta`, with the columns' names and types, and `data`, with the rows."""
    output_format, media_type = _FORMATS[body.format]
    result = gate.run(body.sql, output_format)
    return Response(to_csv(result) if body.format == "csv" else result, media_type=media_type)


@router.get("/schema")
def get_schema(gate: GateDep) -> Response:
    """What SQL may read: each view with its comment, parameters and columns."""
    return as_json({"tables": gate.schema()})


@router.get("/cookbook")
def get_cookbook() -> Response:
    """Audit queries to start from."""
    return as_json({"recipes": [recipe._asdict() for recipe in recipes()]})
