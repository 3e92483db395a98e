"""An agent as a conversation, in one shape whichever framework wrote it.

All logged values are given as text: a string as it is, and anything else as plain JSON. A member that would
be empty is left out.
"""

from dataclasses import dataclass
from typing import Annotated, Literal, NotRequired

from typing_extensions import TypedDict

from statelog_schemas.api.parameters import AgentId, Version
from statelog_schemas.api.records import RefJson, UsageJson
from statelog_schemas.api.request import ApiRequest, Spec
from statelog_schemas.limits import MIB, STATE_BYTES_MAX, VERSION_MAX

ItemKind = Literal[
    "message", "tool_call", "approval", "handoff", "directive", "run", "edit", "removal", "rollback", "note"
]


class AttachmentJson(TypedDict):
    """An image or a file. `data` is base64, and only ever that of a PNG, JPEG, GIF or WebP image."""

    kind: Literal["image", "file"]
    media_type: NotRequired[str]
    name: NotRequired[str]
    # Where the message says that it is. The server never fetches it.
    url: NotRequired[str]
    # The size of what the message holds inline.
    bytes: NotRequired[int]
    data: NotRequired[str]


class ConversationItem(TypedDict):
    """One thing that was said or done. docs/investigate/history.md says which members each kind has."""

    kind: ItemKind
    # user, assistant, system, or whatever else the message calls its sender.
    role: NotRequired[str]
    # The name of the agent or the person, where a message has one.
    author: NotRequired[str]
    # The model, the tool, the agent that takes over, or the directive's action.
    name: NotRequired[str]
    id: NotRequired[str]
    status: NotRequired[str]
    text: NotRequired[str]
    reasoning: NotRequired[str]
    # What a message said before an edit.
    old: NotRequired[str]
    input: NotRequired[str]
    # A call's result. Of a model, what it said if the state's message says something else.
    output: NotRequired[str]
    error: NotRequired[str]
    # What the model was given as a tool's result, if that is neither `output` nor `error`.
    told: NotRequired[str]
    attachments: NotRequired[list[AttachmentJson]]
    usage: NotRequired[UsageJson]
    # The other agents that it started, or handed over to.
    agents: NotRequired[list[str]]
    # How many messages left the state.
    count: NotRequired[int]
    to_version: NotRequired[int]
    # The version that last added to it, if that is later than its step's.
    last_version: NotRequired[int]
    # One of its texts is longer than `text_max`, and was cut.
    cut: NotRequired[bool]


class StepChange(TypedDict):
    """A change outside the messages. An `append` has the added text in `new`, a `trim` the lost in `old`."""

    op: str
    path: str
    old: NotRequired[str]
    new: NotRequired[str]
    # The values are strings, and not JSON text.
    is_text: bool
    # Two long values are both cut to the place where they begin to differ.
    cut: NotRequired[bool]


class ConversationStep(TypedDict):
    """One version, or those up to `last_version` if the later ones only streamed text."""

    version: int
    last_version: int
    # Null if the record has no time.
    time: str | None
    intent: str
    run_id: str
    items: list[ConversationItem]
    changes: list[StepChange]
    # The records of other agents that led to it, such as the one that spawned this agent.
    sources: NotRequired[list[RefJson]]
    items_left_out: NotRequired[int]
    changes_left_out: NotRequired[int]


class ConversationAnswer(TypedDict):
    """The conversation as it stood at the version `last`.

    `steps` are those from `first` on. Before them come any earlier steps that these versions added to, as
    with a tool's result. Of two answers that have the same step, keep that with the higher `last`.
    """

    agent_id: str
    first: int
    last: int
    # The agent's stored history. If `earliest` is above 0, the versions before it have expired.
    earliest: int
    latest: int
    # Whether the state has messages at `last`, or a person or a model has said something in these steps.
    has_messages: bool
    steps: list[ConversationStep]


@dataclass(kw_only=True)
class GetConversation(ApiRequest[ConversationAnswer]):
    route = "GET /v1/conversation"
    agent: AgentId
    first: Version = 0
    last: Version = VERSION_MAX
    limit: Annotated[int, Spec("Versions, not counting those that only stream text.", ge=1, le=1000)] = 100
    newest: Annotated[bool, Spec("Take the end of the range rather than its start.")] = True
    text_max: Annotated[int, Spec("Longer texts are cut.", ge=20, le=STATE_BYTES_MAX)] = 4000
    image_bytes_max: Annotated[int, Spec("Larger images come without data.", ge=0, le=12 * MIB)] = 0
