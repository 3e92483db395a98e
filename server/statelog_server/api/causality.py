"""Many agents: their order, their shared resources, and settling a divergence."""

from itertools import islice

from statelog_history.queries import browse, causality, group_snapshot, sharing
from statelog_history.queries.crossings import within_team
from statelog_history.queries.why import why
from statelog_schemas.api import causality as api
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Ref
from statelog_schemas.times import now_us, parse_time
from statelog_server.api import lanes
from statelog_server.api.context import FRESH_SECONDS_MAX, CallerDep, ReaderDep, SelfLimitedServicesDep
from statelog_server.api.fleet import tag_filter
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import ADMIN, READ, RESUME
from statelog_server.ingest.resolving import resolution

routes = Routes("causality")


@routes.add(READ)
def get_happened_before(request: api.GetHappenedBefore, reader: ReaderDep) -> api.HappenedBeforeAnswer:
    """Whether one record came before the other, in the same agent or through messages."""
    one, other = Ref(request.agent, request.version), Ref(request.other, request.other_version)
    return {"before": causality.happened_before(reader, one, other)}


@routes.add(READ)
def get_why(request: api.GetWhy, reader: ReaderDep) -> api.WhyAnswer:
    """The causes and messages behind a record, back to its `origins`. Nodes come in causal order."""
    return within_team(reader, why(reader, Ref(request.agent, request.version), request.limit))


@routes.add(READ, lanes.SCANS)
def get_impact(request: api.GetImpact, reader: ReaderDep) -> api.ImpactAnswer:
    """Every agent that a record could have `reached`, and the messages that carried it."""
    found = causality.impact(reader, Ref(request.agent, request.version), request.limit)
    return within_team(reader, found, {each["agent_id"]: each["first_version"] for each in found["reached"]})


@routes.add(READ, lanes.SCANS)
def get_graph(request: api.GetGraph, reader: ReaderDep) -> api.GraphAnswer:
    """The links and conflicts around one agent's record, or the latest ones of the whole fleet."""
    agent, version = request.agent, request.version
    point = None if agent is None else Ref(agent, reader.latest(agent) if version is None else version)
    since_us = parse_time(request.since, now_us()) if request.since else 0
    found = causality.around(reader, point, since_us, request.limit)
    return within_team(reader, found, dict([point]) if point else None)


@routes.add(READ, lanes.SCANS)
def get_snapshot(request: api.GetSnapshot, reader: ReaderDep) -> api.SnapshotAnswer:
    """The states of a group of agents, with no receive whose send is missing, and the messages in flight."""
    agent, version = request.agent, request.version
    if (agent is None) != (version is None) or (request.at and agent is not None):
        raise InvalidInput("Take a snapshot at a time, or else at an agent and a version.")
    names = list(request.member or ())
    if request.agent_type is not None or request.tag or not names:
        tags, limit = tag_filter(request.tag), group_snapshot.AGENTS_MAX + 1
        chosen = browse.agents(reader, agent_type=request.agent_type, tags=tags, limit=limit)
        names += [row["agent_id"] for row in chosen["agents"]]
    moment = Ref(agent, version or 0) if agent is not None else parse_time(request.at or "now", now_us())
    return group_snapshot.snapshot(reader, names, moment)


@routes.add(RESUME)
def get_replicas(request: api.GetReplicas, reader: ReaderDep) -> api.ReplicasAnswer:
    """The agents that have declared a copy of a resource. A name means nothing across teams."""
    return {"agents": sharing.replicas(reader, request.resource)}


@routes.add(READ, lanes.SCANS)
def get_conflicts(request: api.GetConflicts, reader: ReaderDep) -> api.ConflictsAnswer:
    """Each pair of writes to overlapping paths of a resource, of which neither saw the other."""
    found = list(islice(sharing.conflicts(reader, request.resource), request.limit + 1))
    return {"conflicts": found[: request.limit], "more": len(found) > request.limit}


@routes.add(ADMIN)
def post_resolve(
    request: api.PostResolve, caller: CallerDep, services: SelfLimitedServicesDep, reader: ReaderDep
) -> api.ResolveAnswer:
    """Settle a divergence with a record that extends the kept branch. Stop the agent's writers first."""
    services.pipeline.wait_stored(FRESH_SECONDS_MAX)
    merge = request.strategies if request.merge or request.strategies else None
    record, message, overlaps = resolution(reader, request.agent, request.keep, merge, request.reason)
    record.principal = caller.name

    def store() -> None:
        services.pipeline.ingest([record], [message])
        services.pipeline.wait_stored(FRESH_SECONDS_MAX)

    services.auditor.resolve(record, store)
    return {"version": record.version, "overlaps": overlaps}
