"""Two runs side by side. Logged values are given as text, as in a conversation."""

from dataclasses import dataclass
from typing import Annotated, Literal, NotRequired

from typing_extensions import TypedDict

from statelog_schemas.api.conversation import StepChange
from statelog_schemas.api.records import UsageJson
from statelog_schemas.api.request import ApiRequest, Spec
from statelog_schemas.limits import MIB

# What one side of a comparison may have.
COMPARED_CALLS_MAX = 5000
COMPARED_VERSIONS_MAX = 50_000
COMPARED_BYTES_MAX = 32 * MIB

RUN_TEXT = "A run's id, its number (1 is the first, and -1 the latest), or versions as in 10..40."

CallPart = Literal["name", "input", "output", "error"]
PartingReason = Literal[CallPart, "only_a", "only_b", "a_ended", "b_ended"]


class ComparedCallJson(TypedDict):
    """`kind` is that of a call, or `system` for the system prompt of the model call that follows."""

    kind: str
    name: str
    # Where it was made, and where its outcome was logged.
    version: int
    last_version: int
    input: NotRequired[str]
    output: NotRequired[str]
    error: NotRequired[str]
    pending: NotRequired[bool]
    usage: NotRequired[UsageJson]
    # A text is cut. Two that differ are both cut to the place where they begin to.
    cut: NotRequired[bool]


class ComparedRow(TypedDict):
    """A call of each run, or of one alone. `differs` is empty for a call that only one has made."""

    status: Literal["same", "changed", "only_a", "only_b"]
    differs: list[CallPart]
    a: ComparedCallJson | None
    b: ComparedCallJson | None


class ComparedSide(TypedDict):
    agent_id: str
    # The versions that were compared.
    first: int
    last: int
    # How many runs the agent has had, and the number of the one that was chosen.
    runs: int
    run: int | None
    calls: int
    failed_calls: int
    usage: UsageJson


class StateGap(TypedDict):
    """How two states differ. In each change, `old` is a's value and `new` is b's."""

    versions: list[int]
    changes: list[StepChange]
    changes_left_out: int


class Parting(TypedDict):
    # The place among all rows, from 0.
    row: int
    reason: PartingReason
    state: StateGap


class CompareAnswer(TypedDict):
    a: ComparedSide
    b: ComparedSide
    # The first version of each at which their calls differ. A run that ended first gives its last.
    parted_at: list[int] | None
    summary: str
    parting: Parting | None
    end_state: StateGap
    total_rows: int
    differing_rows: int
    offset: int
    rows: list[ComparedRow]


@dataclass(kw_only=True)
class GetCompare(ApiRequest[CompareAnswer]):
    route = "GET /v1/compare"
    agents: Annotated[list[str], Spec("Give it twice: a's id, and then b's.", min_length=2, max_length=2)]
    run_a: Annotated[str | None, Spec(f"{RUN_TEXT} By default, all that a has done.", max_length=1000)] = None
    run_b: Annotated[str | None, Spec("The same for b.", max_length=1000)] = None
    tools_only: Annotated[bool, Spec("Leave out what models and users said.")] = False
    exact: Annotated[bool, Spec("Count ids and times inside values as differences.")] = False
    offset: Annotated[int | None, Spec("By default, just before the runs part.", ge=0, le=10**6)] = None
    limit: Annotated[int, Spec("Rows.", ge=1, le=2 * COMPARED_CALLS_MAX)] = 100
    text_max: Annotated[int, Spec("Longer texts are cut.", ge=20, le=MIB)] = 4000
