"""A span in our own words, whichever convention it came in."""

from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from typing import Literal

from statelog_schemas.record.masking import MASKED_TEXT, Masker
from statelog_schemas.state import jsontext, type_tags
from statelog_schemas.state.jsontext import Json
from statelog_server.ingest.otlp.messages import Message

# "agent" is the work of an agent with a name. "step" is any other part of a framework's work, such as a chain
# or a graph's node. "other" only links a parent to its grandchildren.
Role = Literal["model", "tool", "handoff", "agent", "step", "other"]

_CONTENT = ("prompt", "reply", "system", "input", "output", "questions", "answers", "error")


@dataclass(kw_only=True, slots=True)
class TracedSpan:
    trace_id: str
    id: str
    # Who posted it.
    principal: str = ""
    parent_id: str = ""
    has_remote_parent: bool = False
    start_us: int
    end_us: int
    role: Role = "other"
    # That of the model, the tool, the agent, the agent who takes over, or the step.
    name: str = ""
    # The agent that the span says it is part of.
    agent: str = ""
    conversation: str = ""
    # Whether the span says that its run was started by another.
    is_nested: bool = False
    # Whether the SDK or an adapter has logged this work.
    is_logged: bool = False
    tags: dict[str, str] = field(default_factory=dict)
    call_id: str = ""
    # The fields of a Usage that are known, without the seconds.
    usage: dict[str, Json] = field(default_factory=dict)
    error: str = ""
    was_cancelled: bool = False
    # Whether it is a model's failed attempt, inside the span of the one that then answered.
    is_failed_attempt: bool = False
    # What a model was given, without the system prompt, and what it said.
    prompt: list[Message] = field(default_factory=list)
    reply: list[Message] = field(default_factory=list)
    system: str = ""
    # A tool's arguments and result. For an agent or a step, the input is the user's text.
    input: Json = None
    output: Json = None
    # Whether the work stopped in order to wait, and what it asks of a person: "id", "name" and "input".
    waits: bool = False
    questions: list[dict[str, Json]] = field(default_factory=list)
    # Whether a tool either waits for approval or has returned nothing. Only later spans tell which.
    may_wait: bool = False
    # The answers that the work went on with, by the id of their question, or under "" if that is unknown.
    answers: dict[str, Json] = field(default_factory=dict)

    @property
    def is_call(self) -> bool:
        return self.role in ("model", "tool", "handoff")

    @property
    def is_news(self) -> bool:
        """Whether it is worth beginning a run for."""
        return self.is_call or self.waits or self.role == "agent"

    def as_json(self) -> dict[str, Json]:
        """The keywords that make it again."""
        found = ((each.name, getattr(self, each.name)) for each in fields(self))
        kept = ("start_us", "end_us", "input", "output")
        return {name: value for name, value in found if value or (name in kept and value is not None)}

    def masked(self, masker: Masker) -> "TracedSpan":
        """With the text "[masked]" in the place of each secret."""
        # Our own names for the parts are left out, since a user may have marked one, such as "prompt".
        names = [name for name in _CONTENT if getattr(self, name)]
        text = masker.value([getattr(self, name) for name in names])
        parts = jsontext.loads(text.replace(jsontext.dumps(type_tags.MASKED), f'"{MASKED_TEXT}"'))
        return replace(self, tags=masker.tags(self.tags), **dict(zip(names, parts, strict=True)))

    def outline(self) -> "TracedSpan":
        """Without what is needed only to log the span itself. The rest serves the spans that come later."""
        bare = replace(self, prompt=[], reply=[], system="", input=None, output=None, questions=[])
        return replace(bare, error="", answers={}) if self.is_call else bare

    def erased(self, agent_ids: Collection[str]) -> "TracedSpan":
        """An outline with no free text. If it names one of these agents, nothing beneath it is logged."""
        blank = replace(self, error=self.error and "[erased]", answers={}, tags={}, call_id="")
        return replace(blank, conversation="", is_logged=True) if self.conversation in agent_ids else blank
