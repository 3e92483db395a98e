"""Pairing: a message with the call that made it, and a tool's request with its call and its result.

Each of these may come first, and any may never come. Whichever is first makes the item, in its step, and the
others are added to that. Of one record, the messages are given before the calls.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from statelog_schemas.api.conversation import ItemKind
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.calls import StoredCall
from statelog_schemas.state import jsontext
from statelog_server.conversation.content import Content, as_text, content_of, result_of, same_text, untagged
from statelog_server.conversation.items import StoryItem, StoryStep
from statelog_server.conversation.utterances import Utterance, utterance_of
from statelog_server.ingest.importing.entries import CallRequest, CallResult
from statelog_server.ingest.importing.fields import dig, text_of

# How many items back anything looks for its other half.
RECENT_ITEMS = 300

_OWN_KINDS: dict[str, ItemKind] = {"approval": "approval", "handoff": "handoff", "directive": "directive"}


@dataclass
class Placement:
    """Where one message of the state went, so that text which is streamed into it can follow."""

    item: StoryItem | None = None
    piece: int = 0
    requests: list[StoryItem] = field(default_factory=list)


def value_of(text: str) -> Any:
    """A call's input or output as plain JSON."""
    try:
        return untagged(jsontext.loads(text)) if text else None
    except InvalidInput:
        return text


def said_by(call: StoredCall) -> Content:
    """What a user or a model said in a call. Some give the text, and some the whole message."""
    given = value_of(call.input if call.kind == "user_input" else call.output)
    if given is None:
        return Content()
    said = utterance_of(given) or (
        utterance_of(given[0]) if type(given) is list and len(given) == 1 else None
    )
    return said.content if said else content_of(given) or Content(as_text(given))


class Dialogue:
    step: StoryStep

    def __init__(self) -> None:
        self._recent: deque[StoryItem] = deque(maxlen=RECENT_ITEMS)
        self._by_identity: dict[tuple[str, ...], StoryItem] = {}
        self._systems: deque[str] = deque(maxlen=8)
        self._latest_system = ""

    def add(self, kind: ItemKind, **fields: Any) -> StoryItem:
        item = StoryItem(kind, self.step, **fields)
        self.step.items.append(item)
        self._recent.append(item)
        return self._touched(item)

    def end_run(self) -> None:
        """Calls without a result are no longer waited for. One that does come is still paired."""
        for item in self._recent:
            if item.is_pending and not item.status:
                item.status, item.revised_at = "unanswered", self.step.version

    def _touched(self, item: StoryItem) -> StoryItem:
        item.touch(self.step.version)
        return item

    def _latest(self, fits: Callable[[StoryItem], object]) -> StoryItem | None:
        return next(filter(fits, reversed(self._recent)), None)

    def _is_new(self, item: StoryItem) -> bool:
        return item.last_version == self.step.version

    # Messages

    def say(self, said: Utterance) -> Placement:
        placement = Placement()
        if said.system:
            self._system_message(Content(said.system))
        if said.role != "assistant":
            self._add_results(said.results)
        if said.role == "system" and said.content:
            self._system_message(said.content)
        elif said.content or (said.role == "assistant" and not _only_asks_a_person(said)):
            item = placement.item = self._touched(self._home_of(said) or self.add("message", role=said.role))
            placement.piece = len(item.pieces)
            item.pieces.append(said.content)
            item.is_in_state, item.author, item.name = True, said.author, item.name or said.model
            item.message_id = said.id
        placement.requests = [*map(self._request, said.requests)]
        if said.role == "assistant":
            self._add_results(said.results, are_hosted=True)
        return placement

    def grow(self, placement: Placement, said: Utterance) -> None:
        """A message that was given to say() has more in it now."""
        if placement.item is None:
            placement.item = self.add("message", role=said.role, is_in_state=True, pieces=[said.content])
        self._touched(placement.item).pieces[placement.piece] = said.content
        for item, request in zip(placement.requests, said.requests, strict=False):
            if not item.call_versions:
                self._touched(item).input = _input_text(request.input)
                item.name, item.id = request.name, request.id
        placement.requests += map(self._request, said.requests[len(placement.requests) :])

    def _system_message(self, content: Content) -> None:
        self._systems.append(content.text)
        self.add("message", role="system", pieces=[content], is_in_state=True)

    def _home_of(self, said: Utterance) -> StoryItem | None:
        """The item that has an earlier piece of this message, or that its call has made already."""
        latest = self._latest(lambda item: item.kind == "message" and item.role != "system")
        if said.role == "assistant" and latest and latest.is_reply and latest.is_in_state:
            # The Responses API gives its items no common id, so a result is what ends a reply there.
            if said.is_piece:
                return None if self._has_result_since(latest) else latest
            if said.id and said.id == latest.message_id:
                return latest

        def made_by_its_call(item: StoryItem) -> bool:
            if item.kind != "message" or item.is_in_state or item.role != said.role or item.error:
                return False
            if said.id and said.id == item.id:
                return True
            text = item.output.text if item.output else ""
            return same_text(text, said.content.text) and (bool(text) or item is latest)

        return self._latest(made_by_its_call)

    def _has_result_since(self, reply: StoryItem) -> bool:
        later = takewhile(lambda item: item is not reply, reversed(self._recent))
        return any(item.kind == "run" or (item.result is not None and not item.is_hosted) for item in later)

    def _request(self, request: CallRequest) -> StoryItem:
        kind, given = _OWN_KINDS.get(request.kind, "tool_call"), _input_text(request.input)
        logged = self._call_for(
            request.id, request.name, given, lambda it: it.kind == kind and not it.is_in_state
        )
        # A call that is long over is another one, for some models give every call the same id.
        if (
            logged
            and not logged.is_pending
            and (logged.result is not None or not same_text(logged.input, given))
        ):
            logged = None
        item = logged or self.add(kind, name=request.name, id=request.id, input=given)
        item.is_in_state = True
        return self._touched(item)

    def _add_results(self, results: list[CallResult], *, are_hosted: bool = False) -> None:
        for result in results:
            item = self._call_for(result.id, result.name, "", _takes_a_result)
            if item is None and result.id:
                item = self._call_for(result.id, "", "", _takes_a_result)
            item = item or self.add("tool_call", name=result.name, id=result.id)
            # ADK gives a call that waits for a person an error, which only stands in for its result.
            if not self._is_in_question(item):
                item.result = Content() if result.output is None else result_of(result.output)
                self._touched(item).result_error, item.is_hosted = result.error, are_hosted

    def _is_in_question(self, call: StoryItem) -> bool:
        if call.kind != "tool_call" or call.has_ended or not call.call_versions:
            return False
        question = self._latest(lambda it: it.kind == "approval" and it.is_in_state and it.name == call.name)
        return bool(question and question.is_pending and question.step.version >= call.step.version)

    def _call_for(
        self, call_id: str, name: str, given: str, fits: Callable[[StoryItem], bool]
    ) -> StoryItem | None:
        """Ids may repeat, so of those that fit, this takes the latest step's first with the same input."""
        found = [
            item
            for item in self._recent
            if item.kind != "message"
            and (item.id == call_id or not (item.id and call_id))
            and (item.name == name or not (item.name and name))
            and fits(item)
        ]
        found = [item for item in found if item.id == call_id] or found
        found = [item for item in found if given and same_text(item.input, given)] or found
        return next((item for item in found if item.step is found[-1].step), None)

    # Calls

    def hear(self, call: StoredCall) -> None:
        if call.kind == "user_input":
            item = self._input_of(call)
        else:
            identity = _identity(call)
            item = self._by_identity.get(identity) or (
                self._reply_of(call) if call.kind == "llm_call" else self._use_of(call)
            )
            if identity:
                self._by_identity[identity] = item
            self._fill(item, call)
        item.call_versions.append(self.step.version)
        self._touched(item)

    def _fill(self, item: StoryItem, call: StoredCall) -> None:
        """As in the view `calls`, the first mention that has a value counts."""
        is_first, given = not item.call_versions, value_of(call.input)
        if item.is_reply and (system := dig(given, "system")):
            self._system_before(item, text_of(system) or as_text(system))
            given = {key: value for key, value in given.items() if key != "system"} or None
        if given is not None and (not item.input or (is_first and call.stage)):
            item.input = as_text(given)
        if is_first or not item.name:
            item.name = call.name or item.name
        item.id, item.error, item.is_plain = item.id or call.id, item.error or call.error, not call.stage
        if call.output and item.output is None:
            item.output = said_by(call) if item.is_reply else result_of(value_of(call.output))
        if call.usage:
            item.usage = replace(call.usage, **item.usage.known()) if item.usage else call.usage
        # A program may give the same Cause for the model's request, and again for the result.
        is_request = item.is_plain and item.is_in_state and item.step is self.step
        if call.output or call.error or (call.stage != "begun" and not is_request):
            item.has_ended = True

    def _system_before(self, reply: StoryItem, system: str) -> None:
        """Adapters log the system prompt with each run. It is shown where it is news."""
        known, self._latest_system = self._latest_system, system
        if system != known and "".join(system.split()) not in "".join("".join(self._systems).split()):
            item = StoryItem("message", reply.step, role="system", pieces=[Content(system)])
            reply.step.items.insert(reply.step.items.index(reply), self._touched(item))

    def _input_of(self, call: StoredCall) -> StoryItem:
        content = said_by(call)

        def is_free(item: StoryItem) -> bool:
            return item.kind == "message" and item.role in ("user", "") and not item.call_versions

        item = self._latest(lambda it: is_free(it) and self._is_new(it)) or self._latest(
            lambda it: is_free(it) and same_text(it.content.text, content.text)
        )
        item = item or self.add("message")
        item.role, item.output = "user", content
        return item

    def _reply_of(self, call: StoredCall) -> StoryItem:
        text = said_by(call).text
        free = [
            item
            for item in reversed(self._recent)
            if item.kind == "message" and item.role in ("assistant", "") and not item.call_versions
        ]
        latest = self._latest(lambda item: item.kind == "message" and item.role != "system")
        # A message is this call's if it is new. So is the last one, which may have been streamed before.
        near = [item for item in free if self._is_new(item) or item is latest]
        fitting = [
            *(item for item in free if call.id and item.message_id == call.id),
            *(item for item in near if same_text(item.content.text, text) and (text or self._is_new(item))),
            *(item for item in near if self._is_new(item) or not (text or self._has_result_since(item))),
        ]
        if fitting and (not call.error or self._is_new(fitting[0]) or self._broke_off(fitting[0])):
            fitting[0].role = "assistant"
            return fitting[0]
        # Each piece of a stream may have the model as its cause.
        is_streamed = latest and latest.is_reply and self._is_new(latest) and latest.step is not self.step
        if latest and is_streamed and not call.stage and not (call.usage and latest.usage):
            return latest
        item = self.add("message", role="assistant")
        # Its tool calls follow it, even if their messages have come first.
        asked = (at for at, it in enumerate(self.step.items) if it.kind == "tool_call" and it.is_pending)
        self.step.items.insert(next(asked, len(self.step.items) - 1), self.step.items.pop())
        return item

    def _broke_off(self, reply: StoryItem) -> bool:
        """A stream that fails may leave an empty message, a record before its call is logged."""
        return not reply.content and reply is self._recent[-1]

    def _use_of(self, call: StoredCall) -> StoryItem:
        kind, given = _OWN_KINDS.get(call.kind, "tool_call"), _input_text(value_of(call.input))
        found = None
        if kind == "handoff":
            # To the model, a hand-over is a tool.
            found = self._latest(
                lambda it: (
                    it.kind == "tool_call" and it.name.startswith("transfer_to_") and not it.call_versions
                )
            )
            if found:
                found.kind = kind
        elif kind != "directive":
            found = self._call_for(
                call.id, call.name, given, lambda it: it.kind == kind and not it.call_versions
            )
            # A program's own id for a call need not be the model's.
            if not (found or call.stage):
                found = self._call_for(
                    "", call.name, given, lambda it: it.kind == kind and self._has_news(it)
                )
        return found or self.add(kind, name=call.name, id=call.id)

    def _has_news(self, item: StoryItem) -> bool:
        """Whether this record's messages, and none of its calls so far, have told of an item."""
        return self._is_new(item) and self.step.version not in item.call_versions


def _identity(call: StoredCall) -> tuple[str, ...]:
    """Equal for the mentions of one call, as in the view `calls`. It is empty if there is only one."""
    if call.key:
        return call.kind, "key", call.key
    return (call.kind, "id", call.id) if call.id and not call.stage and call.kind != "directive" else ()


def _input_text(given: Any) -> str:
    return "" if given is None else as_text(given)


def _takes_a_result(item: StoryItem) -> bool:
    is_asked = item.kind == "tool_call" or (item.kind in ("approval", "handoff") and item.is_in_state)
    return is_asked and item.result is None


def _only_asks_a_person(said: Utterance) -> bool:
    return bool(said.requests) and all(each.kind == "approval" for each in said.requests)
