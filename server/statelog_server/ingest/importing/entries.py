"""What a reader makes of one message or event, whatever its format. conversation.py turns it into records."""

from dataclasses import dataclass, field
from typing import Any

from statelog_schemas.record.cause import Call, Usage
from statelog_schemas.record.marks import RunStatus
from statelog_schemas.state.pointer import MISSING


@dataclass(kw_only=True)
class ModelReply:
    """What a model said, and what that used."""

    model: str = ""
    id: str = ""
    output: Any = None
    error: str = ""
    usage: Usage | None = None
    # Some formats spread one reply over several entries. They all have the same `piece_of`, and become one
    # call with all their texts and the last usage.
    piece_of: str = ""
    # The usage is a total that the file gives for a whole run, so it is added to the latest call.
    is_total: bool = False


@dataclass(kw_only=True)
class CallRequest:
    """A call that has started. A CallResult with its id, or failing that its name, ends it."""

    name: str
    id: str = ""
    input: Any = None
    kind: str = "tool_call"
    # Only its result can tell whether this is a tool call or a hand-over.
    may_hand_over: bool = False


@dataclass(kw_only=True)
class CallResult:
    id: str = ""
    name: str = ""
    output: Any = None
    error: str = ""
    # By default, the time since the request.
    seconds: Any = None
    handed_to: str = ""


@dataclass(kw_only=True)
class SourceEntry:
    """One message or event. All of its fields are optional."""

    intent: str = ""
    time_us: int | None = None

    # How the state changes: `message` is added to /messages.
    message: Any = MISSING
    patch: list[Any] = field(default_factory=list)
    state: Any = MISSING
    # The change is put down to the latest call, which is not counted again.
    follows_call: bool = False

    # The user's input, which starts a run.
    prompt: Any = None
    # It starts a run even without a prompt.
    starts_run: bool = False
    # The file's own id for the run that this entry may start.
    run_id: str = ""

    # A system prompt, for the next reply.
    system: str = ""
    reply: ModelReply | None = None
    requests: list[CallRequest] = field(default_factory=list)
    results: list[CallResult] = field(default_factory=list)
    # Calls that need no result.
    whole: list[Call] = field(default_factory=list)

    # The file says that the run has this status now.
    status: RunStatus | None = None
    # The status that the run will have if nothing follows. By default the calls tell.
    outcome: RunStatus | None = None
    error: str = ""
    ends_agent: bool = False

    @property
    def is_work(self) -> bool:
        return bool(self.reply or self.requests or self.results or self.whole)
