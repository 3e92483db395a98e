"""The steps and items of a conversation while they are put together."""

from dataclasses import dataclass, field
from typing import Any

from statelog_schemas.api.conversation import ItemKind
from statelog_schemas.record import Record, Ref
from statelog_schemas.record.cause import Usage
from statelog_schemas.state import jsontext
from statelog_schemas.state.ops import Op
from statelog_schemas.state.pointer import MISSING
from statelog_server.conversation.content import Content, untagged


@dataclass
class FieldChange:
    op: str
    path: str
    old: Any = MISSING
    new: Any = MISSING

    @classmethod
    def of(cls, op: Op) -> "FieldChange":
        old, new = (untagged(jsontext.loads(text)) if text else MISSING for text in (op.old, op.new))
        return cls(op.op, op.path, old, new)


@dataclass(eq=False)
class StoryStep:
    version: int
    last_version: int
    time_us: int
    time_unknown: bool
    intent: str
    run_id: str
    sources: list[Ref]
    items: list["StoryItem"] = field(default_factory=list)
    changes: list[FieldChange] = field(default_factory=list)

    @classmethod
    def of(cls, record: Record, run_id: str) -> "StoryStep":
        sources = [each for each in record.parents if each.agent_id != record.agent_id]
        version = record.version
        return cls(version, version, record.time_us, record.time_unknown, record.intent, run_id, sources)

    @property
    def revised_at(self) -> int:
        return max([self.last_version, *(item.revised_at for item in self.items)])


@dataclass(eq=False)
class StoryItem:
    kind: ItemKind
    step: StoryStep
    role: str = ""
    author: str = ""
    name: str = ""
    id: str = ""
    status: str = ""
    old: str = ""
    count: int = 0
    to_version: int | None = None
    agents: list[str] = field(default_factory=list)

    # What the state's messages say. A reply may be spread over several.
    pieces: list[Content] = field(default_factory=list)
    is_in_state: bool = False
    # The id of the message, which need not be that of its call.
    message_id: str = ""
    result: Content | None = None
    result_error: str = ""
    # The provider has run the tool, so its result is part of the reply.
    is_hosted: bool = False

    # What the records' calls say.
    call_versions: list[int] = field(default_factory=list)
    has_ended: bool = False
    # A program has logged it as a plain Cause, and no adapter.
    is_plain: bool = False
    input: str = ""
    output: Content | None = None
    error: str = ""
    usage: Usage | None = None

    # The last version that added to it, and the last that changed how it is shown.
    last_version: int = 0
    revised_at: int = 0

    @property
    def content(self) -> Content:
        return self.pieces[0] if len(self.pieces) == 1 else sum(self.pieces, Content())

    @property
    def is_reply(self) -> bool:
        return self.kind == "message" and self.role == "assistant"

    @property
    def is_pending(self) -> bool:
        return self.kind in ("tool_call", "approval") and not self.has_ended and self.result is None

    def touch(self, version: int) -> None:
        self.last_version = self.revised_at = version
