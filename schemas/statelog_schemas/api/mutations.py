"""Changes as JSON, from agents in any language."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NotRequired

from typing_extensions import TypedDict

from statelog_schemas.api.records import UsageJson
from statelog_schemas.api.request import ApiRequest, Spec
from statelog_schemas.limits import VERSION_MAX
from statelog_schemas.state.pointer import MISSING


class GivenCause(TypedDict, total=False):
    kind: str
    name: str
    id: str
    input: Any
    error: str
    output: Any
    usage: UsageJson


class GivenRun(TypedDict):
    """The run that a record belongs to. Give a status where it starts, waits, goes on or ends."""

    id: str
    status: NotRequired[Literal["running", "waiting", "succeeded", "failed", "stopped"]]
    error: NotRequired[str]


class Written(TypedDict):
    """`logged` is false if the request changed nothing, or was a repeat."""

    version: int
    hash: str
    logged: bool


@dataclass(kw_only=True)
class PostMutation(ApiRequest[Written]):
    route = "POST /v1/mutations"
    sent_as = "json"
    refuses_unknown_fields = True
    agent: Annotated[str, Spec(min_length=1, max_length=512)]
    state: Annotated[Any, Spec("The whole state after the change.")] = MISSING
    patch: Annotated[list[dict[str, Any]] | None, Spec("Or else an RFC 6902 patch.")] = None
    expected_version: Annotated[
        int | None, Spec("The version that this builds on. -1 for none.", ge=-1, le=VERSION_MAX, strict=True)
    ] = None
    idempotency_key: Annotated[str | None, Spec(min_length=1, max_length=200)] = None
    kind: Literal["mutate", "checkpoint", "rollback", "crash", "end"] = "mutate"
    intent: str = ""
    cause: Annotated[GivenCause | list[GivenCause] | None, Spec("One, or those made side by side.")] = None
    run: GivenRun | None = None
    proposal: Annotated[
        str, Spec("A random id, to have the calls judged. Ask /v1/guard/verdict by it.", max_length=64)
    ] = ""
    type: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    trace_id: Annotated[str, Spec(pattern="^([0-9a-f]{32})?$")] = ""
    span_id: Annotated[str, Spec(pattern="^([0-9a-f]{16})?$")] = ""
    secrets: Annotated[list[str], Spec("Key names and paths to mask, beside the usual.", max_length=100)] = (
        field(default_factory=list)
    )


class StoredHead(TypedDict):
    version: int
    hash: str


@dataclass(kw_only=True)
class PostHeads(ApiRequest[dict[str, StoredHead]]):
    route = "POST /v1/heads"
    sent_as = "json"
    agents: Annotated[list[str], Spec(max_length=10_000)]
