"""Many agents: their order, their shared resources, and settling a divergence."""

from itertools import islice
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from statelog_history.queries import browse, causality, group_snapshot, sharing
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Ref
from statelog_schemas.times import now_us, parse_time
from statelog_server.api.analytics import AgentType, Limit, Tags, Time, tag_filter
from statelog_server.api.context import ADMIN, READ, RESUME, ServicesDep
from statelog_server.api.reading import FRESH_SECONDS_MAX, Agent, OptionalVersion, ReaderDep, Version, as_json
from statelog_server.ingest.resolving import resolution

router = APIRouter(prefix="/v1", tags=["causality"])

GraphLimit = Annotated[int, Query(ge=1, le=5000, description="About how many records to show.")]


class ResolveRequest(BaseModel):
    agent: str
    keep: str = Field("main", description="main, a writer's id, or the start of a branch's last hash.")
    merge: bool = Field(False, description="Carry the other branches' changes over to the kept one.")
    strategies: dict[str, Literal["last_writer_wins", "counter", "set"]] = {}
    reason: str = Field("", max_length=1000)


@router.get("/happened-before", dependencies=[READ])
def get_happened_before(
    agent: Agent, version: Version, other: Agent, other_version: Version, reader: ReaderDep
) -> dict[str, bool]:
    """Whether one record came before the other, in the same agent or through messages."""
    return {"before": causality.happened_before(reader, Ref(agent, version), Ref(other, other_version))}


@router.get("/why", dependencies=[READ])
def get_why(agent: Agent, version: Version, reader: ReaderDep, limit: GraphLimit = 200) -> Response:
    """The causes and messages behind a record, back to its `origins`. Nodes come in causal order."""
    return as_json(causality.why(reader, Ref(agent, version), limit))


@router.get("/impact", dependencies=[READ])
def get_impact(agent: Agent, version: Version, reader: ReaderDep, limit: GraphLimit = 1000) -> Response:
    """Every agent that a record could have `reached`, and the messages that carried it."""
    return as_json(causality.impact(reader, Ref(agent, version), limit))


@router.get("/graph", dependencies=[READ])
def get_graph(
    reader: ReaderDep,
    agent: str | None = None,
    version: OptionalVersion = None,
    since: Time = None,
    limit: GraphLimit = 100,
) -> Response:
    """The links and conflicts around one agent's record, or the latest ones of the whole fleet."""
    point = None if agent is None else Ref(agent, reader.latest(agent) if version is None else version)
    return as_json(causality.around(reader, point, parse_time(since, now_us()) if since else 0, limit))


@router.get("/snapshot", dependencies=[READ])
def get_snapshot(
    reader: ReaderDep,
    member: Annotated[list[str] | None, Query(description="An agent of the group. Repeatable.")] = None,
    agent_type: AgentType = None,
    tag: Tags = None,
    at: Time = None,
    agent: Annotated[str | None, Query(description="With `version`, the record to take it at.")] = None,
    version: OptionalVersion = None,
) -> Response:
    """The states of a group of agents, with no receive whose send is missing, and the messages in flight."""
    if (agent is None) != (version is None) or (at and agent is not None):
        raise InvalidInput("Take a snapshot at a time, or else at an agent and a version.")
    names = list(member or ())
    if agent_type is not None or tag or not names:
        chosen = browse.agents(
            reader, agent_type=agent_type, tags=tag_filter(tag), limit=group_snapshot.AGENTS_MAX + 1
        )
        names += [row["agent_id"] for row in chosen["agents"]]
    moment = Ref(agent, version or 0) if agent is not None else parse_time(at or "now", now_us())
    return as_json(group_snapshot.snapshot(reader, names, moment))


@router.get("/replicas", dependencies=[RESUME])
def get_replicas(resource: str, reader: ReaderDep) -> Response:
    """The agents that have declared a copy of a resource."""
    return as_json({"agents": sharing.replicas(reader, resource)})


@router.get("/conflicts", dependencies=[READ])
def get_conflicts(resource: str, reader: ReaderDep, limit: Limit = 1000) -> Response:
    """Each pair of writes to overlapping paths of a resource, of which neither saw the other."""
    found = list(islice(sharing.conflicts(reader, resource), limit + 1))
    return as_json({"conflicts": found[:limit], "more": len(found) > limit})


@router.post("/resolve", dependencies=[ADMIN])
def post_resolve(body: ResolveRequest, services: ServicesDep, reader: ReaderDep) -> Response:
    """Settle a divergence with a record that extends the kept branch. Stop the agent's writers first."""
    services.pipeline.wait_stored(FRESH_SECONDS_MAX)
    merge = body.strategies if body.merge or body.strategies else None
    record, message, overlaps = resolution(reader, body.agent, body.keep, merge, body.reason)
    services.pipeline.ingest([record], [message])
    services.pipeline.wait_stored(FRESH_SECONDS_MAX)
    return as_json({"version": record.version, "overlaps": overlaps})
