"""One agent's history. States and values are in logged form: JSON, with a tagged object for other types."""

from dataclasses import dataclass
from typing import Annotated, Any, NotRequired

from typing_extensions import TypedDict

from statelog_schemas.api.parameters import AgentId, Limit, OptionalVersion, Pointer, TimeText, Version
from statelog_schemas.api.records import AttributionJson, RecordJson
from statelog_schemas.api.request import AnswerT, ApiRequest, Spec
from statelog_schemas.limits import VERSION_MAX
from statelog_schemas.record.framing import BATCH_MEDIA_TYPE

POINT_TEXT = (
    "A version, a time, latest, checkpoint:NAME, before-alert:ID, before-cause:ID or before-change:PATH."
)
_Writer = Annotated[str | None, Spec("Read this writer's branch in place of the main line.", max_length=1000)]


@dataclass(kw_only=True)
class PointRequest(ApiRequest[AnswerT]):
    """One moment of an agent, named by at most one field. Without any, it is the latest version."""

    agent: AgentId
    version: OptionalVersion = None
    at: TimeText = None
    checkpoint: str | None = None
    before_alert: Annotated[str | None, Spec("An alert's id.")] = None
    before_cause: Annotated[str | None, Spec("A cause's id.")] = None
    before_change: Annotated[str | None, Spec("A path: before its first change.")] = None


@dataclass(kw_only=True)
class GetReplay(PointRequest[bytes]):
    route = "GET /v1/replay"
    media_types = (BATCH_MEDIA_TYPE,)


@dataclass(kw_only=True)
class GetRecords(ApiRequest[bytes]):
    route = "GET /v1/records"
    media_types = (BATCH_MEDIA_TYPE,)
    agent: AgentId
    first: Version = 0
    last: Version = VERSION_MAX


class StateAnswer(TypedDict):
    agent_id: str
    version: int
    time: str
    hash: str
    path: str
    state: Any


@dataclass(kw_only=True)
class GetState(PointRequest[StateAnswer]):
    route = "GET /v1/state"
    path: Pointer = ""
    writer: _Writer = None


class PatchStep(TypedDict):
    """A step of an RFC 6902 patch."""

    op: str
    path: str
    value: NotRequired[Any]
    old: NotRequired[Any]


DiffAnswer = TypedDict("DiffAnswer", {"agent_id": str, "from": int, "to": int, "patch": list[PatchStep]})


@dataclass(kw_only=True)
class GetDiff(ApiRequest[DiffAnswer]):
    route = "GET /v1/diff"
    agent: AgentId
    start: Annotated[str, Spec(POINT_TEXT, alias="from")]
    end: Annotated[str, Spec(POINT_TEXT, alias="to")] = "latest"
    old: Annotated[bool, Spec("Add the value that each step replaces or removes.")] = False
    writer: _Writer = None


class ChainProblem(TypedDict):
    """The facts of a BrokenChain error."""

    message: str
    agent_id: str
    version: int
    problem: str


class CheckedRecord(RecordJson):
    """`problem` says that a record fails its hash, or does not follow from the version before."""

    problem: ChainProblem | None


class LogAnswer(TypedDict):
    """`next` is the next page's `last`, or its `first`. It is null after the last page."""

    records: list[CheckedRecord]
    next: int | None


@dataclass(kw_only=True)
class GetLog(ApiRequest[LogAnswer]):
    route = "GET /v1/log"
    agent: AgentId
    first: Version = 0
    last: Version = VERSION_MAX
    limit: Annotated[int, Spec(ge=1, le=5000)] = 100
    newest: Annotated[bool, Spec("Take the end of the range rather than its start.")] = True
    writer: _Writer = None


class BlamedChange(AttributionJson):
    """`old` or `new` is left out where there was no value."""

    path: str
    old: NotRequired[Any]
    new: NotRequired[Any]


class BlameCursor(TypedDict):
    """What to ask for the next page with."""

    version: int
    path: str


class BlameAnswer(TypedDict):
    agent_id: str
    version: int
    changes: list[BlamedChange]
    next: BlameCursor | None


@dataclass(kw_only=True)
class GetBlame(PointRequest[BlameAnswer]):
    route = "GET /v1/blame"
    path: Pointer
    limit: Limit = 100
    writer: _Writer = None


class AnnotatedField(TypedDict):
    """`change` is null for a field that has not changed since older records expired."""

    path: str
    value: Any
    change: AttributionJson | None


class AnnotateAnswer(TypedDict):
    agent_id: str
    version: int
    fields: list[AnnotatedField]


@dataclass(kw_only=True)
class GetAnnotate(PointRequest[AnnotateAnswer]):
    route = "GET /v1/annotate"
    depth: Annotated[int | None, Spec(ge=0, le=1000)] = None


class BisectAnswer(TypedDict):
    record: RecordJson | None


@dataclass(kw_only=True)
class GetBisect(ApiRequest[BisectAnswer]):
    route = "GET /v1/bisect"
    agent: AgentId
    expression: Annotated[str, Spec("CEL, such as state.risk > 0.8.")]
    first: OptionalVersion = None
    last: OptionalVersion = None


class SeriesPlace(TypedDict):
    """The version that set a number, and where it lay then."""

    version: int
    path: str


class SeriesPoint(TypedDict):
    """The extremes and the last value of a bucket of versions. Null stands for what is no number."""

    min: float | None
    max: float | None
    version: int
    time: str
    value: float | None
    path: str
    min_at: SeriesPlace | None
    max_at: SeriesPlace | None


class SeriesAnswer(TypedDict):
    first: int
    last: int
    versions_per_point: int
    points: list[SeriesPoint]


@dataclass(kw_only=True)
class GetSeries(ApiRequest[SeriesAnswer]):
    route = "GET /v1/series"
    agent: AgentId
    path: Pointer
    first: Version = 0
    last: Version = VERSION_MAX
    points: Limit = 500
    version: Annotated[
        int | None, Spec("Follow the list item that lies at `path` in this version.", ge=0, le=VERSION_MAX)
    ] = None
    writer: _Writer = None


class CheckpointRow(TypedDict):
    version: int
    time: str
    name: str


class BranchRow(TypedDict):
    """The records of one writer that are off the main line."""

    writer: str
    reason: str
    first_version: int
    last_version: int
    records: int
    tip_hash: str
    last_time: str


class AgentDetails(TypedDict):
    """The members that are not required come from the latest record. A damaged store may lack it."""

    agent_id: str
    agent_type: NotRequired[str]
    version: int
    time: NotRequired[str]
    kind: NotRequired[str]
    intent: NotRequired[str]
    tags: NotRequired[dict[str, str]]
    ended: NotRequired[bool]
    diverged: NotRequired[bool]
    hash: NotRequired[str]
    first_version: int
    started: str
    checkpoints: list[CheckpointRow]
    branches: list[BranchRow]
    # Whether its latest records have calls, and whether it reads as a conversation.
    has_calls: NotRequired[bool]
    has_messages: NotRequired[bool]


@dataclass(kw_only=True)
class GetAgent(ApiRequest[AgentDetails]):
    route = "GET /v1/agent"
    agent: AgentId
