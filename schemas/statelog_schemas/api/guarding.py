"""What an agent asks: whether a directive binds it, and whether a call that it has proposed may run.

A listener follows the *marks* of all standing directives, which name no agent. It asks for a *ruling* only
on an agent that a mark fits, and again whenever one of that agent's marks changes.
"""

import hashlib
from dataclasses import dataclass
from typing import Annotated, Literal

from typing_extensions import TypedDict

from statelog_schemas.api.request import ApiRequest, Spec
from statelog_schemas.messages.rulings import Denial, DirectiveAction, Ruling, Subject, TargetKind

WATCH_SECONDS_MAX = 20.0
VERDICT_SECONDS_MAX = 20.0
SUBJECTS_MAX = 1000


def mark_of(kind: TargetKind, target: str) -> str:
    return hashlib.sha256(f"{kind}\n{target}".encode(errors="replace")).hexdigest()[:20]


class MarkState(TypedDict):
    """The latest directive on a target. `id` changes whenever the ruling on one of its agents may have."""

    id: str
    action: DirectiveAction


class MarksAnswer(TypedDict):
    cursor: str
    # Whether these are all the marks. If not, they are the changes since the request's cursor.
    whole: bool
    # None for a target whose directives no longer matter to any agent.
    marks: dict[str, MarkState | None]


@dataclass(kw_only=True)
class WatchMarks(ApiRequest[MarksAnswer]):
    route = "GET /v1/guard/marks"
    cursor: Annotated[
        str, Spec("From the last answer. Without it, all marks come at once.", max_length=200)
    ] = ""
    wait_seconds: Annotated[float, Spec("How long to wait for a change.", ge=0, le=WATCH_SECONDS_MAX)] = 0.0


class RulingsAnswer(TypedDict):
    # In the order of the request's agents.
    rulings: list[Ruling]


@dataclass(kw_only=True)
class AskRulings(ApiRequest[RulingsAnswer]):
    route = "POST /v1/guard/rulings"
    sent_as = "json"
    agents: Annotated[list[Subject], Spec(max_length=SUBJECTS_MAX)]


class VerdictAnswer(TypedDict):
    # "unknown" means that the rules have not judged the proposal yet.
    verdict: Literal["allow", "deny", "unknown"]
    denials: list[Denial]
    # Whether the proposal has set off a pause or a stop. A ruling that is asked for now includes it.
    held: bool


@dataclass(kw_only=True)
class AskVerdict(ApiRequest[VerdictAnswer]):
    route = "GET /v1/guard/verdict"
    agent: Annotated[str, Spec(min_length=1, max_length=512)]
    proposal: Annotated[
        str, Spec("The `statelog.proposal` in the `ext` of the record.", min_length=1, max_length=64)
    ]
    wait_seconds: Annotated[float, Spec("How long to wait for it.", ge=0, le=VERDICT_SECONDS_MAX)] = 0.0
