"""Searching for a text in what agents held or passed to tools."""

from dataclasses import dataclass
from typing import Annotated, Literal

from typing_extensions import TypedDict

from statelog_schemas.api.parameters import AgentType, TagPairs, TimeText
from statelog_schemas.api.request import ApiRequest, Spec

# Written into the state, taken out of it, or a call's input, output or error.
SearchPart = Literal["state", "removed", "input", "output", "error"]

SEARCH_PAGE_HITS_MAX = 1000


class SearchHitJson(TypedDict):
    agent_id: str
    agent_type: str
    version: int
    time: str
    part: SearchPart
    # A JSON Pointer to the field that holds the text: in the state, or in the call's input or output.
    path: str
    # The first match in that field, with some text around it.
    snippet: str
    # The match as the snippet spells it.
    matched: str
    # Whether the record is off the main line. A branch is read by its writer's id.
    on_branch: bool
    writer: str
    # These are empty for a hit in the state.
    call_kind: str
    call_name: str
    call_id: str


class SearchAnswer(TypedDict):
    hits: list[SearchHitJson]
    # The cursor of the next page, or None at the end. A slow page may end before it is full.
    next: str | None


@dataclass(kw_only=True)
class PostSearch(ApiRequest[SearchAnswer]):
    """It only reads. It is a POST to keep the text out of addresses, which proxies log."""

    route = "POST /v1/search"
    sent_as = "json"
    refuses_unknown_fields = True
    text: Annotated[str, Spec("Found in any case, also inside a word. No character has a special meaning.")]
    agent: Annotated[str | None, Spec("Only this agent.")] = None
    agent_type: AgentType = None
    tag: TagPairs = None
    since: TimeText = None
    until: TimeText = None
    part: Annotated[list[SearchPart] | None, Spec("Only hits in these parts.")] = None
    limit: Annotated[int, Spec(ge=1, le=SEARCH_PAGE_HITS_MAX)] = 100
    cursor: Annotated[str | None, Spec("The `next` of the page before.", max_length=8192)] = None
