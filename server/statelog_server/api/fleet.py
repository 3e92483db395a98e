"""The fleet as a whole: its agents, views over time, and what has just arrived."""

from typing import Any

from statelog_history.queries import backtest, browse, fields, fleet, tail
from statelog_history.queries.fleet import FleetRange
from statelog_schemas.api import fleet as api
from statelog_schemas.api.alerts import AlertsRequest
from statelog_schemas.errors import InvalidInput
from statelog_schemas.limits import TIME_US_MAX
from statelog_schemas.record.framing import join_batch
from statelog_schemas.state.ops import parse_value
from statelog_schemas.times import now_us, parse_time
from statelog_server.api import lanes
from statelog_server.api.context import ReaderDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import READ

routes = Routes("fleet")


def tag_filter(given: list[str] | None) -> dict[str, str]:
    if not all("=" in each for each in given or ()):
        raise InvalidInput("A tag is written NAME=VALUE.")
    return {name: value for name, _, value in (each.partition("=") for each in given or ())}


def range_of(request: api.RangeRequest[Any] | AlertsRequest[Any]) -> FleetRange:
    now = now_us()
    open_end = now if isinstance(request, api.RecentRequest) else TIME_US_MAX
    return FleetRange(
        parse_time(request.since, now) if request.since else 0,
        parse_time(request.until, now) if request.until else open_end,
        request.agent_type,
    )


@routes.add(READ)
def get_agents(request: api.GetAgents, reader: ReaderDep) -> api.AgentsAnswer:
    """A page of agents, and how many fit."""
    return browse.agents(
        reader,
        search=request.search,
        agent_type=request.agent_type,
        tags=tag_filter(request.tag),
        ended=request.ended,
        order=request.order,
        limit=request.limit,
        offset=request.offset,
    )


@routes.add(READ)
def get_types(request: api.GetTypes, reader: ReaderDep) -> api.TypesAnswer:
    """Every type of agent, the commonest first."""
    return {"rows": fleet.types(reader, request.limit)}


@routes.add(READ)
def get_rate(request: api.GetRate, reader: ReaderDep) -> api.RateAnswer:
    """Records in each step of time, by agent type. Steps without any are left out."""
    return fleet.rate(reader, range_of(request), request.step_seconds)


@routes.add(READ)
def get_top_mutators(request: api.GetTopMutators, reader: ReaderDep) -> api.MutatorsAnswer:
    """The agents that wrote the most records."""
    return {"rows": fleet.top_mutators(reader, range_of(request), request.limit)}


@routes.add(READ)
def get_hot_paths(request: api.GetHotPaths, reader: ReaderDep) -> api.HotPathsAnswer:
    """The paths that changed most often, with * for a number."""
    return {"rows": fleet.hot_paths(reader, range_of(request), request.limit)}


@routes.add(READ)
def get_delta_sizes(request: api.GetDeltaSizes, reader: ReaderDep) -> api.DeltaSizesAnswer:
    """The bytes of old and new values in each change, by agent type."""
    return {"rows": fleet.delta_sizes(reader, range_of(request), request.limit)}


@routes.add(READ, lanes.SCANS)
def get_usage(request: api.GetUsage, reader: ReaderDep) -> api.UsageAnswer:
    """Calls, tokens, cost and runs, summed by model, agent type, tag, family or agent."""
    return {"rows": fleet.usage(reader, range_of(request), request.by, request.limit, request.order)}


@routes.add(READ)
def get_quiet(request: api.GetQuiet, reader: ReaderDep) -> api.QuietAnswer:
    """The agents that have not ended and have written nothing since a time, the latest to write first."""
    silence = FleetRange(parse_time(request.since or "10m ago", now_us()), 2**63, request.agent_type)
    return {"rows": fleet.quiet_agents(reader, silence, request.limit)}


@routes.add(READ, lanes.SCANS)
def get_held(request: api.GetHeld, reader: ReaderDep) -> api.HeldAnswer:
    """Every agent whose field held a value at some time in a range. A * in the path matches any key."""
    return fields.held(reader, request.path, parse_value(request.value), range_of(request), request.limit)


@routes.add(READ, lanes.SCANS)
def get_durations(request: api.GetDurations, reader: ReaderDep) -> api.DurationsAnswer:
    """How long a field kept each value, and how long before each next one. Values are JSON text."""
    return fields.durations(reader, request.path, range_of(request))


@routes.add(READ)
def get_changed(request: api.GetChanged, reader: ReaderDep) -> api.ChangedAnswer:
    """Every op of one call or one trace, across agents. Old and new values are JSON text."""
    return {"rows": fleet.changed_by(reader, request.cause, request.trace, request.limit, request.offset)}


@routes.add(READ)
def tail_records(request: api.GetTailRecords, reader: ReaderDep) -> api.TailRecordsAnswer:
    """The records stored since the cursor, and the next cursor. If `more` is true, ask again at once."""
    return tail.records(reader, request.cursor, {"agent_id": request.agent, "agent_type": request.agent_type})


@routes.add(READ)
def tail_alerts(request: api.GetTailAlerts, reader: ReaderDep) -> api.TailAlertsAnswer:
    """The alerts that began or changed since the cursor. Answers overlap: skip a known id and status."""
    return tail.alerts(reader, request.cursor, {"agent_id": request.agent, "agent_type": request.agent_type})


@routes.add(READ, lanes.SCANS)
def backtest_records(request: api.GetRecordsByTime, reader: ReaderDep) -> bytes:
    """A page of the main lines' records by time, agent and version. An empty one is the end.

    For the next page, set `since_us` to the last record's time, and `skip` to the records seen at that time.
    A backtest runs its rules on these in the client, so the server runs nobody's code.
    """
    records = backtest.records_by_time(
        reader,
        agents=request.agent,
        agent_type=request.agent_type,
        since_us=request.since_us,
        until_us=request.until_us,
    )
    return join_batch(backtest.page(records, request.skip))
