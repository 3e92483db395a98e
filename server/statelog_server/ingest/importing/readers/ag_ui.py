"""Events of AG-UI. Each thread is an agent, and its state is the one that the events share with the screen.

A change of state has the step that is running as its intent, and the latest tool call as its cause.
"""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pydantic.alias_generators import to_camel

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.cause import Call
from statelog_server.ingest.importing.conversation import Conversation
from statelog_server.ingest.importing.entries import CallRequest, CallResult, ModelReply, SourceEntry
from statelog_server.ingest.importing.fields import (
    dig,
    embedded,
    first_of,
    name_of,
    objects,
    plain,
    text_at,
    text_of,
    time_of,
    typed,
    usage_of,
)
from statelog_server.ingest.importing.readers.base import FormatReader
from statelog_server.ingest.importing.readers.messages import message_entry, said_error

_EVENT_TYPE = re.compile(r"(RUN|STEP|STATE|MESSAGES|TEXT_MESSAGE|TOOL_CALL|SUBAGENT)_[A-Z_]+")


def is_event(value: Any) -> bool:
    return _EVENT_TYPE.fullmatch(text_at(value, "type")) is not None


@dataclass
class _Streamed:
    """A message or a tool call that arrives in pieces. `name` is the role or the tool."""

    conversation: Conversation
    is_call: bool
    id: str
    name: str
    pieces: list[str] = field(default_factory=list)


class AgUiReader(FormatReader):
    agent_type = "ag-ui"
    recognises = staticmethod(is_event)

    _thread_id = _step = ""
    _time_us: int | None = None
    # Chunks have no end of their own: this one ends with the first event that does not continue it.
    _chunked: _Streamed | None = None

    @cached_property
    def _streams(self) -> dict[tuple[bool, str], _Streamed]:
        return {}

    @cached_property
    def _children(self) -> dict[str, Conversation]:
        return {}

    @cached_property
    def _seen(self) -> set[tuple[str, str, str]]:
        """Snapshots repeat the messages, calls and results so far. These are the ones that were counted."""
        return set()

    def read(self, value: Any) -> None:
        if not (kind := typed(value, "type", str)):
            raise InvalidInput('An event needs its "type".')
        event = _fields(value)
        time_us = time_of(value, 1000 if type(event.get("timestamp")) is int else None)
        is_call = kind.startswith("TOOL_CALL_")
        stream_id = name_of(event, "toolCallId" if is_call else "messageId")
        if (chunked := self._chunked) and not (
            kind.endswith("_CHUNK") and chunked.is_call == is_call and stream_id in ("", chunked.id)
        ):
            self._end_chunks()
        self._time_us = time_us
        if kind == "TOOL_CALL_RESULT":
            output = plain(event.get("content"))
            result = CallResult(id=stream_id, output=output, error=said_error(output))
            self._seen.add((self._thread_id, "result", stream_id))
            self._add(self._owner(event), SourceEntry(intent=kind.lower(), results=[result]))
        elif is_call or kind.startswith("TEXT_MESSAGE_"):
            self._stream(kind.rpartition("_")[2], is_call, stream_id, event)
        elif kind == "RUN_STARTED":
            self._start(event)
        elif kind in ("RUN_FINISHED", "RUN_ERROR", "SUBAGENT_FINISHED", "SUBAGENT_ERROR"):
            self._end(kind, event)
        elif kind == "SUBAGENT_STARTED":
            self._spawn(event)
        elif kind in ("STEP_STARTED", "STEP_FINISHED"):
            self._step = name_of(event, "stepName") if kind == "STEP_STARTED" else ""
        elif kind == "MESSAGES_SNAPSHOT":
            for message in objects(event, "messages"):
                self._message(message)
        elif kind == "STATE_SNAPSHOT":
            if "snapshot" not in event:
                raise InvalidInput('A STATE_SNAPSHOT needs its "snapshot".')
            entry = SourceEntry(intent=kind.lower(), state=event["snapshot"], follows_call=True)
            self._add(self._thread(event["snapshot"]), entry)
        elif kind == "STATE_DELTA" and (patch := typed(event, "delta", list)):
            self._add(self._thread(), SourceEntry(intent=kind.lower(), patch=patch, follows_call=True))

    def finish(self) -> None:
        # Arguments that are whole JSON cannot go on. Anything else is left for a file that has grown.
        if self._chunked and self._chunked.is_call and type(embedded("".join(self._chunked.pieces))) is dict:
            self._end_chunks()
        super().finish()

    def _thread(self, initial: Any = None) -> Conversation:
        return self.conversation(self._thread_id or self.stem, {} if initial is None else initial)

    def _owner(self, event: dict[str, Any]) -> Conversation:
        return self._children.get(name_of(event, "subagentRunId")) or self._thread()

    def _add(self, conversation: Conversation, entry: SourceEntry) -> None:
        # Only its own events end a run.
        entry.time_us, entry.intent, entry.outcome = self._time_us, self._step or entry.intent, "running"
        conversation.add(entry)

    def _start(self, event: dict[str, Any]) -> None:
        self._thread_id, self._step = name_of(event, "threadId"), ""
        given = _fields(event.get("input") or {})
        entry = SourceEntry(intent="run_started", run_id=name_of(event, "runId"))
        if given.get("state") is not None:
            entry.state = given["state"]
        for answer in map(_fields, objects(given, "resume")):
            output = first_of(answer, "payload", "status")
            entry.results.append(CallResult(id=f"interrupt {name_of(answer, 'interruptId')}", output=output))
        messages = objects(given, "messages")
        # The input repeats the thread so far. Only what follows the last reply is new.
        replied = max(
            (at for at, each in enumerate(messages, 1) if each.get("role") == "assistant"), default=0
        )
        new = [self._unseen(message) for message in messages][replied:]
        entry.results += [result for each in new for result in each.results]
        # A run that answers an interrupt goes on with the one that was waiting.
        if not given.get("resume"):
            entry.starts_run = True
            entry.prompt = next((each.prompt for each in reversed(new) if each.prompt is not None), None)
        self._add(self._thread(given.get("state")), entry)

    def _end(self, kind: str, event: dict[str, Any]) -> None:
        conversation = self._owner(event) if kind.startswith("SUBAGENT") else self._thread()
        if kind.startswith("SUBAGENT") and not conversation.family.depth:
            return
        for figures in map(_fields, objects(event, "usage")):
            usage = usage_of(
                None,
                figures.get("provider"),
                input_tokens=figures.get("inputTokens"),
                output_tokens=figures.get("outputTokens"),
                cache_read_tokens=figures.get("cachedInputTokens"),
                cache_write_tokens=figures.get("cacheWriteInputTokens"),
            )
            reply = ModelReply(model=name_of(figures, "model"), usage=usage, is_total=True)
            self._add(conversation, SourceEntry(intent="usage", reply=reply))
        entry = SourceEntry(intent=kind.lower(), status="succeeded")
        outcome = text_at(event, "outcome", "type") or text_at(event, "outcome")
        if kind.endswith("_ERROR"):
            entry.status = "failed"
            entry.error = ": ".join(filter(None, (name_of(event, "code"), name_of(event, "message"))))
        elif outcome == "cancelled":
            entry.status = "stopped"
        elif outcome in ("interrupt", "suspended"):
            entry.status = "waiting"
            for asked in objects(event["outcome"], "interrupts") if dig(event, "outcome", "type") else ():
                call_id, question = f"interrupt {name_of(asked, 'id')}", first_of(asked, "message", "reason")
                entry.requests.append(
                    CallRequest(kind="approval", name=name_of(asked, "reason"), id=call_id, input=question)
                )
        self._add(conversation, entry)

    def _spawn(self, event: dict[str, Any]) -> None:
        if not (run_id := name_of(event, "subagentRunId")):
            raise InvalidInput('A SUBAGENT_STARTED needs its "subagentRunId".')
        parent = self._children.get(name_of(event, "parentSubagentRunId")) or self._thread()
        is_new = f"{parent.agent_id}/{run_id}" not in self.conversations
        child = self._children[run_id] = self.child(parent, run_id, {})
        self._add(child, SourceEntry(intent="subagent_started", starts_run=is_new, run_id=run_id))

    def _stream(self, stage: str, is_call: bool, stream_id: str, event: dict[str, Any]) -> None:
        key, delta = (is_call, stream_id), typed(event, "delta", str)
        name = name_of(event, "toolCallName") if is_call else name_of(event, "role") or "assistant"
        if stage == "CHUNK":
            self._chunked = self._chunked or _Streamed(self._owner(event), is_call, stream_id, name)
            self._chunked.pieces.append(delta)
        elif stage == "START":
            self._streams[key] = _Streamed(self._owner(event), is_call, stream_id, name)
        elif stage == "END" and key in self._streams:
            self._complete(self._streams.pop(key))
        elif key in self._streams:
            self._streams[key].pieces.append(delta)

    def _end_chunks(self) -> None:
        chunked, self._chunked = self._chunked, None
        if chunked:
            self._complete(chunked)

    def _complete(self, streamed: _Streamed) -> None:
        text = "".join(streamed.pieces)
        if streamed.is_call:
            self._seen.add((self._thread_id, "call", streamed.id))
            request = CallRequest(name=streamed.name, id=streamed.id, input=embedded(text or "{}"))
            self._add(streamed.conversation, SourceEntry(intent="tool_call_end", requests=[request]))
        else:
            self._seen.add((self._thread_id, f"streamed {streamed.name}", text))
            message = {"id": streamed.id, "role": streamed.name, "content": text}
            self._seen.add((self._thread_id, "message", streamed.id))
            self._say(streamed.conversation, message_entry(message))

    def _unseen(self, message: dict[str, Any]) -> SourceEntry:
        """What a message of a snapshot holds that no event has told of."""

        def is_new(what: str, name: str) -> bool:
            key = (self._thread_id, what, name)
            was_seen = key in self._seen
            self._seen.add(key)
            return not was_seen

        entry, text = message_entry(message), text_of(message.get("content"))
        entry.requests = [each for each in entry.requests if is_new("call", each.id)]
        entry.results = [each for each in entry.results if is_new("result", each.id)]
        # Some servers give a message one id as it streams, and another in a snapshot.
        was_streamed = (self._thread_id, f"streamed {entry.intent}", text) in self._seen
        if not is_new("message", name_of(message, "id") or text) or was_streamed or not text:
            entry.prompt = entry.reply = None
            entry.system = ""
        return entry

    def _message(self, message: dict[str, Any]) -> None:
        entry = self._unseen(message)
        if entry.is_work or entry.prompt is not None:
            self._say(self._owner(_fields(message)), entry)

    def _say(self, conversation: Conversation, said: SourceEntry) -> None:
        """Messages are no part of the state, and a user's message does not start a run of its own."""
        entry = SourceEntry(
            intent=said.intent,
            system=said.system,
            reply=said.reply,
            requests=said.requests,
            results=said.results,
        )
        entry.whole = [] if said.prompt is None else [Call("user_input", input=said.prompt)]
        self._add(conversation, entry)


def _fields(value: Any) -> dict[str, Any]:
    """An object with its own keys in camelCase, which Python's SDK writes only if it is asked to."""
    if type(value) is not dict:
        raise InvalidInput("Expected an object.")
    return {to_camel(key) if "_" in key and len(key) < 50 else key: each for key, each in value.items()}
