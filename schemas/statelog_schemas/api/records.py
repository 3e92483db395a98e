"""Records and alerts as the answers of many routes show them. Times are ISO 8601 text, in UTC."""

from typing import NotRequired

from typing_extensions import TypedDict

from statelog_schemas.messages.alerts import AlertStatus


class RefJson(TypedDict):
    agent_id: str
    version: int


class UsageJson(TypedDict, total=False):
    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    cost_usd: float
    seconds: float
    provider: str


class CauseJson(TypedDict):
    """`input` and `output` are JSON text. What is not known is empty, or left out.

    `stage` is begun, ended, whole or echo where an adapter has logged the call.
    """

    kind: str
    name: str
    id: str
    input: str
    error: str
    output: NotRequired[str]
    usage: NotRequired[UsageJson]
    stage: NotRequired[str]


class RunJson(TypedDict):
    """`status` and `error` are empty, except on a record at which they change."""

    id: str
    status: str
    error: str


class AttributionJson(TypedDict):
    """When a record was written, by whom and why."""

    version: int
    time: str
    time_unknown: bool
    kind: str
    intent: str
    cause: CauseJson | None
    # The calls that were made side by side with the first.
    other_causes: NotRequired[list[CauseJson]]
    run: NotRequired[RunJson]
    trace_id: str
    span_id: str
    writer: str
    # Who delivered it. Empty for a record that release 0.1 stored.
    principal: str


class OpJson(TypedDict):
    """`old` and `new` are JSON text, and null where there is no value."""

    op: str
    path: str
    old: str | None
    new: str | None


class RecordJson(AttributionJson):
    """All of a record but its anchor's content."""

    ops: list[OpJson]
    tags: dict[str, str]
    ext: dict[str, str]
    clock: dict[str, int]
    parents: list[RefJson]
    imported: bool
    anchored: bool
    hash: str


class AlertJson(TypedDict):
    """An alert with its latest status. `values` and `cause` are JSON text."""

    id: str
    rule: str
    kind: str
    status: AlertStatus
    agent_id: str
    agent_type: str
    version: int
    summary: str
    started: str
    updated: str
    path: str
    values: str
    intent: str
    cause: str
    related: list[str]
    labels: dict[str, str]
    annotations: dict[str, str]
    notify: bool
    _arrival: str
    tags: dict[str, str]
    acknowledged_at: str | None
    acknowledged_by: str
    acknowledged_reason: str
    # The ids of the silences that cover it now.
    silenced_by: list[str]
    # The rule's action, whom it is for, what came of it, and the id of the directive that was given.
    action: str
    target_kind: str
    outcome: str
    outcome_note: str
    directive: str
