"""The fleet as a whole: its agents, its alerts, views over time, and what has just arrived."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from typing_extensions import TypedDict

from statelog_schemas.api.alerts import AlertsRequest
from statelog_schemas.api.parameters import AgentType, Limit, Offset, Pointer, TagPairs, TimeText
from statelog_schemas.api.records import AlertJson, RecordJson
from statelog_schemas.api.request import AnswerT, ApiRequest, Spec
from statelog_schemas.limits import AGENT_ID_BYTES_MAX, TIME_US_MAX
from statelog_schemas.record.framing import BATCH_MEDIA_TYPE

AgentOrder = Literal["recent", "id", "versions"]
UsageOrder = Literal["cost", "tokens", "failed_runs"]

_CURSOR = "From the previous answer. Leave it out to start now."
_Microseconds = Annotated[int, Spec("UTC microseconds, inclusive.", ge=0, le=TIME_US_MAX)]


@dataclass(kw_only=True)
class ListRequest(ApiRequest[AnswerT]):
    """One page of a list."""

    # The member of the answer that holds the page.
    listed: ClassVar[str]
    limit: Limit = 100
    offset: Offset = 0


@dataclass(kw_only=True)
class RangeRequest(ApiRequest[AnswerT]):
    """About a range of time, which is all time unless it says otherwise."""

    since: TimeText = None
    until: TimeText = None
    agent_type: AgentType = None


@dataclass(kw_only=True)
class RecentRequest(RangeRequest[AnswerT]):
    since: TimeText = "1h ago"
    until: TimeText = "now"


class LatestRow(TypedDict):
    """An agent's latest record."""

    agent_id: str
    agent_type: str
    version: int
    time: str
    kind: str
    intent: str


class AgentRow(LatestRow):
    tags: dict[str, str]
    ended: bool
    diverged: bool


class AgentsAnswer(TypedDict):
    agents: list[AgentRow]
    total: int


@dataclass(kw_only=True)
class GetAgents(ListRequest[AgentsAnswer]):
    route = "GET /v1/agents"
    listed = "agents"
    search: Annotated[str, Spec("Looked for in ids, types and tags, in any case.")] = ""
    agent_type: AgentType = None
    tag: TagPairs = None
    ended: bool | None = None
    order: AgentOrder = "recent"


class AlertsAnswer(TypedDict):
    alerts: list[AlertJson]
    total: int


@dataclass(kw_only=True)
class GetAlerts(ListRequest[AlertsAnswer], AlertsRequest[AlertsAnswer]):
    route = "GET /v1/alerts"
    listed = "alerts"


class TypeRow(TypedDict):
    agent_type: str
    agents: int


class TypesAnswer(TypedDict):
    rows: list[TypeRow]


@dataclass(kw_only=True)
class GetTypes(ApiRequest[TypesAnswer]):
    route = "GET /v1/fleet/types"
    limit: Limit = 1000


class RateRow(TypedDict):
    """`per_second` is for the part of the step that is in the range and has passed."""

    time: str
    agent_type: str
    mutations: int
    per_second: float


class RateAnswer(TypedDict):
    # The range that was counted. One from the beginning of time starts at the first record.
    since: str
    until: str
    step_seconds: int
    rows: list[RateRow]


@dataclass(kw_only=True)
class GetRate(RecentRequest[RateAnswer]):
    route = "GET /v1/fleet/rate"
    step_seconds: Annotated[int | None, Spec(ge=1, le=10**9)] = None


class MutatorRow(TypedDict):
    agent_id: str
    agent_type: str
    mutations: int
    bytes: int
    last_time: str


class MutatorsAnswer(TypedDict):
    rows: list[MutatorRow]


@dataclass(kw_only=True)
class GetTopMutators(RecentRequest[MutatorsAnswer]):
    route = "GET /v1/fleet/top-mutators"
    limit: Limit = 20


class HotPathRow(TypedDict):
    path: str
    agent_type: str
    changes: int
    agents: int


class HotPathsAnswer(TypedDict):
    rows: list[HotPathRow]


@dataclass(kw_only=True)
class GetHotPaths(RecentRequest[HotPathsAnswer]):
    route = "GET /v1/fleet/hot-paths"
    limit: Limit = 20


class DeltaSizeRow(TypedDict):
    """Sizes are in bytes."""

    agent_type: str
    mutations: int
    bytes: int
    p50: int
    p99: int
    largest: int
    largest_agent_id: str


class DeltaSizesAnswer(TypedDict):
    rows: list[DeltaSizeRow]


@dataclass(kw_only=True)
class GetDeltaSizes(RecentRequest[DeltaSizesAnswer]):
    route = "GET /v1/fleet/delta-sizes"
    limit: Limit = 20


class UsageRow(TypedDict):
    """`cost_usd` sums the costs that are known, and is null if none is. `unpriced` calls are not in it.

    A run counts at its end, or at its start while it has none. By model, it counts for each that it called.
    """

    key: str
    agents: int
    llm_calls: int
    tool_calls: int
    errors: int
    input_tokens: int
    output_tokens: int
    cost_usd: float | None
    unpriced: int
    runs: int
    failed_runs: int


class UsageAnswer(TypedDict):
    rows: list[UsageRow]


@dataclass(kw_only=True)
class GetUsage(RangeRequest[UsageAnswer]):
    route = "GET /v1/fleet/usage"
    by: Annotated[str, Spec("model, type, family, agent, tag, tags.NAME, or fleet for one row.")] = "model"
    order: UsageOrder = "cost"
    limit: Limit = 100


class QuietAnswer(TypedDict):
    rows: list[LatestRow]


@dataclass(kw_only=True)
class GetQuiet(ApiRequest[QuietAnswer]):
    route = "GET /v1/fleet/quiet"
    since: TimeText = "10m ago"
    agent_type: AgentType = None
    limit: Limit = 20


class HeldRow(TypedDict):
    """The first stretch of time in which an agent held the value. `until` is null if it still does."""

    agent_id: str
    agent_type: str
    path: str
    version: int
    since: str
    until: str | None


class HeldAnswer(TypedDict):
    """`skipped` names the agents whose history is broken."""

    rows: list[HeldRow]
    more: bool
    skipped: list[str]


@dataclass(kw_only=True)
class GetHeld(RangeRequest[HeldAnswer]):
    route = "GET /v1/fleet/held"
    path: Pointer
    value: Annotated[str, Spec("JSON text.")]
    limit: Annotated[int, Spec(ge=1, le=1_000_000)] = 1000


class DurationRow(TypedDict):
    """How long a field kept a value, which is given as JSON text."""

    value: str
    count: int
    p50_seconds: float
    p99_seconds: float
    max_seconds: float


class TransitionRow(DurationRow):
    """`next_value` is null where the field was removed."""

    next_value: str | None


class DurationsAnswer(TypedDict):
    """`skipped` names the agents whose history is broken."""

    statuses: list[DurationRow]
    transitions: list[TransitionRow]
    skipped: list[str]


@dataclass(kw_only=True)
class GetDurations(RangeRequest[DurationsAnswer]):
    route = "GET /v1/fleet/durations"
    path: Pointer


class ChangedRow(TypedDict):
    """One op. `old` and `new` are JSON text, and null where there is no value."""

    time: str
    agent_id: str
    version: int
    intent: str
    cause_name: str
    op: str
    path: str
    old: str | None
    new: str | None


class ChangedAnswer(TypedDict):
    rows: list[ChangedRow]


@dataclass(kw_only=True)
class GetChanged(ListRequest[ChangedAnswer]):
    route = "GET /v1/fleet/changed"
    listed = "rows"
    cause: str | None = None
    trace: str | None = None
    limit: Limit = 1000


class TailedRecord(RecordJson):
    agent_id: str
    agent_type: str


class TailRecordsAnswer(TypedDict):
    """If `more` is true, ask again at once."""

    records: list[TailedRecord]
    cursor: str
    more: bool


@dataclass(kw_only=True)
class GetTailRecords(ApiRequest[TailRecordsAnswer]):
    route = "GET /v1/tail/records"
    cursor: Annotated[str | None, Spec(_CURSOR, max_length=50_000)] = None
    agent: str | None = None
    agent_type: AgentType = None


class TailAlertsAnswer(TypedDict):
    alerts: list[AlertJson]
    cursor: int


@dataclass(kw_only=True)
class GetTailAlerts(ApiRequest[TailAlertsAnswer]):
    route = "GET /v1/tail/alerts"
    cursor: Annotated[int | None, Spec(_CURSOR, ge=0, le=TIME_US_MAX)] = None
    agent: str | None = None
    agent_type: AgentType = None


@dataclass(kw_only=True)
class GetRecordsByTime(ApiRequest[bytes]):
    route = "GET /v1/backtest/records"
    media_types = (BATCH_MEDIA_TYPE,)
    agent: Annotated[list[str] | None, Spec(max_length=100)] = None
    agent_type: Annotated[AgentType, Spec(max_length=AGENT_ID_BYTES_MAX)] = None
    since_us: _Microseconds = 0
    until_us: _Microseconds = TIME_US_MAX
    skip: Annotated[int, Spec(ge=0, le=10**9)] = 0
