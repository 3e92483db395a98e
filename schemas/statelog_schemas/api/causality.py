"""Many agents: their order, their shared resources, and settling a divergence."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from statelog_schemas.api.parameters import (
    AgentId,
    AgentType,
    Limit,
    OptionalVersion,
    TagPairs,
    TimeText,
    Version,
)
from statelog_schemas.api.reading import ChainProblem
from statelog_schemas.api.records import AttributionJson, RefJson
from statelog_schemas.api.request import ApiRequest, Spec
from statelog_schemas.messages.alerts import AlertStatus

_GraphLimit = Annotated[int, Spec("About how many records to show.", ge=1, le=5000)]


class HappenedBeforeAnswer(TypedDict):
    before: bool


@dataclass(kw_only=True)
class GetHappenedBefore(ApiRequest[HappenedBeforeAnswer]):
    route = "GET /v1/happened-before"
    agent: AgentId
    version: Version
    other: AgentId
    other_version: Version


class GraphNode(AttributionJson):
    """A record, with the first few paths that it changed."""

    agent_id: str
    agent_type: str
    paths: list[str]


# `kind` is "message", "spawn", "fork" or "merge"; or "next", to the next shown record of the same agent.
GraphEdge = TypedDict("GraphEdge", {"from": RefJson, "to": RefJson, "kind": str})


class TeamCrossing(RefJson):
    """A record of the team that took in something `from` outside it, or that went `to` an agent outside."""

    direction: Literal["from", "to"]


class Graph(TypedDict):
    """The nodes come in causal order. `truncated` says that the limit left some out."""

    nodes: list[GraphNode]
    edges: list[GraphEdge]
    truncated: bool
    # Only for a token that is limited to a team: where the graph leads out of the team.
    outside: NotRequired[list[TeamCrossing]]


class WhyAnswer(Graph):
    origins: list[RefJson]


@dataclass(kw_only=True)
class GetWhy(ApiRequest[WhyAnswer]):
    route = "GET /v1/why"
    agent: AgentId
    version: Version
    limit: _GraphLimit = 200


class ReachedAgent(TypedDict):
    """The versions that a record could have influenced, and the first few paths that they changed."""

    agent_id: str
    type: str
    first_version: int
    last_version: int
    paths: list[str]


class ImpactAnswer(Graph):
    reached: list[ReachedAgent]


@dataclass(kw_only=True)
class GetImpact(ApiRequest[ImpactAnswer]):
    route = "GET /v1/impact"
    agent: AgentId
    version: Version
    limit: _GraphLimit = 1000


class GraphConflict(TypedDict):
    """A conflict's alert, and the two records that it is about."""

    id: str
    status: AlertStatus
    path: str
    summary: str
    first: RefJson
    second: RefJson


class GraphAnswer(Graph):
    """`problems` names each shown record that fails its hash, and any damage to the asked record's state."""

    conflicts: list[GraphConflict]
    problems: list[ChainProblem]


@dataclass(kw_only=True)
class GetGraph(ApiRequest[GraphAnswer]):
    route = "GET /v1/graph"
    agent: str | None = None
    version: OptionalVersion = None
    since: TimeText = None
    limit: _GraphLimit = 100


class MemberState(RefJson):
    time: str
    state: Any


class MessageInFlight(TypedDict):
    """`receiver` and `received_version` are null if nobody has received it since."""

    sender: str
    version: int
    time: str
    intent: str
    task: str
    receiver: str | None
    received_version: int | None


class SnapshotAnswer(TypedDict):
    time: str
    agents: list[MemberState]
    not_started: list[str]
    in_flight: list[MessageInFlight]


@dataclass(kw_only=True)
class GetSnapshot(ApiRequest[SnapshotAnswer]):
    route = "GET /v1/snapshot"
    member: Annotated[list[str] | None, Spec("An agent of the group. Repeatable.")] = None
    agent_type: AgentType = None
    tag: TagPairs = None
    at: TimeText = None
    agent: Annotated[str | None, Spec("With `version`, the record to take it at.")] = None
    version: OptionalVersion = None


class ReplicasAnswer(TypedDict):
    agents: list[str]


@dataclass(kw_only=True)
class GetReplicas(ApiRequest[ReplicasAnswer]):
    route = "GET /v1/replicas"
    resource: str


class ConflictingWrite(RefJson):
    """`old` or `new` is left out where there was no value."""

    time: str
    path: str
    old: NotRequired[Any]
    new: NotRequired[Any]


class ConflictPair(TypedDict):
    first: ConflictingWrite
    second: ConflictingWrite


class ConflictsAnswer(TypedDict):
    conflicts: list[ConflictPair]
    more: bool


@dataclass(kw_only=True)
class GetConflicts(ApiRequest[ConflictsAnswer]):
    route = "GET /v1/conflicts"
    resource: str
    limit: Limit = 1000


class ResolveAnswer(TypedDict):
    """The version of the record that settles it, and the paths that both sides had changed."""

    version: int
    overlaps: list[str]


@dataclass(kw_only=True)
class PostResolve(ApiRequest[ResolveAnswer]):
    route = "POST /v1/resolve"
    sent_as = "json"
    agent: str
    keep: Annotated[str, Spec("main, a writer's id, or the start of a branch's last hash.")] = "main"
    merge: Annotated[bool, Spec("Carry the other branches' changes over to the kept one.")] = False
    strategies: dict[str, Literal["last_writer_wins", "counter", "set"]] = field(default_factory=dict)
    reason: Annotated[str, Spec(max_length=1000)] = ""
