"""Message histories of pydantic-ai, as all_messages_json() and new_messages_json() give them."""

import hashlib
import json
from datetime import timedelta
from functools import cached_property
from typing import Any

from pydantic import TypeAdapter, ValidationError

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.cause import Call
from statelog_schemas.state.pointer import MISSING
from statelog_server.ingest.importing.conversation import Conversation
from statelog_server.ingest.importing.entries import CallRequest, CallResult, ModelReply, SourceEntry
from statelog_server.ingest.importing.fields import (
    dig,
    embedded,
    failure,
    name_of,
    objects,
    text_at,
    text_of,
    usage_of,
)
from statelog_server.ingest.importing.readers.base import FormatReader, each_numbered

_DURATION = TypeAdapter(timedelta)
_FAILURES = ("failed", "denied", "interrupted", "retried")


class PydanticAiReader(FormatReader):
    agent_type = "pydantic-ai"

    @staticmethod
    def recognises(value: Any) -> bool:
        message = dig(value, "messages", 0) or value
        return text_at(message, "kind") in ("request", "response") and type(message.get("parts")) is list

    @cached_property
    def _seen(self) -> set[bytes]:
        return set()

    @cached_property
    def _system_prompts(self) -> dict[str, str]:
        return {}

    def read(self, value: Any) -> None:
        if type(dig(value, "messages")) is list:
            name = self.next_name()
            agent_id = name_of(value, "conversation_id", "id") or name
            each_numbered("Message", value["messages"], lambda message: self._message(message, agent_id))
        else:
            self._message(value, self.stem)

    def _message(self, message: Any, default_id: str) -> None:
        parts = objects(message, "parts")
        if message.get("kind") not in ("request", "response"):
            raise InvalidInput('A message\'s "kind" is request or response.')
        conversation = self.conversation(name_of(message, "conversation_id") or default_id)
        time_us = self.time(message) or (self.time(parts[-1]) if parts else None)
        # A file may have the whole history once for each run. A message's time tells it from a repetition.
        digest = hashlib.sha256(json.dumps([conversation.agent_id, message]).encode()).digest()
        if time_us and digest in self._seen:
            return
        self._seen.add(digest)
        if message["kind"] == "request":
            entries = self._request(conversation, message, parts)
        else:
            entries = [response_entry(message, parts)]
        for entry in entries:
            entry.time_us, entry.run_id = time_us, name_of(message, "run_id")
            conversation.add(entry)

    def _request(
        self, conversation: Conversation, message: dict[str, Any], parts: list[dict[str, Any]]
    ) -> list[SourceEntry]:
        def contents(kind: str) -> list[Any]:
            return [part.get("content") for part in parts if part.get("part_kind") == kind]

        if system := text_of(contents("system-prompt")):
            self._system_prompts[conversation.agent_id] = system
        system = text_of([self._system_prompts.get(conversation.agent_id), message.get("instructions")])
        entry = SourceEntry(intent="request", message=message)
        for part in parts:
            kind = name_of(part, "part_kind")
            if kind in ("tool-return", "retry-prompt") and part.get("tool_name") and not is_output(part):
                entry.results.append(tool_result(part))
            elif kind in ("retry-prompt", "retry-feedback") or part.get("outcome") == "retried":
                entry.outcome = "running"
            elif kind == "tool-return":
                entry.outcome = "succeeded"
        prompts = contents("user-prompt")
        # Within a run, a prompt beside results is more of what a tool returned.
        is_new_run = not entry.results or name_of(message, "run_id") not in ("", conversation.run_id)
        if not (prompts and is_new_run):
            entry.system = "" if entry.outcome == "succeeded" and not entry.results else system
            return [entry]
        prompt = "\n".join(map(text_of, prompts)) or prompts
        entry.message = MISSING
        return [entry, SourceEntry(intent="user", message=message, prompt=prompt, system=system)]


def is_output(part: dict[str, Any]) -> bool:
    """A structured answer travels as the call of a tool that does not exist."""
    return part.get("tool_kind") == "output" or name_of(part, "tool_name").startswith("final_result")


def tool_result(part: dict[str, Any]) -> CallResult:
    failed = part.get("part_kind") == "retry-prompt" or part.get("outcome") in _FAILURES
    return CallResult(
        id=name_of(part, "tool_call_id"),
        name=name_of(part, "tool_name"),
        output=part.get("content"),
        error=failure(part.get("content")) if failed else "",
    )


def _seconds(holder: dict[str, Any]) -> float | None:
    try:
        return _DURATION.validate_python(holder.get("duration")).total_seconds()
    except ValidationError:
        return None


def _usage(holder: dict[str, Any]) -> Any:
    figures = holder.get("usage")
    return usage_of(
        figures,
        holder.get("provider_name"),
        # Releases before 0.7 had these names.
        input_tokens=dig(figures, "request_tokens"),
        output_tokens=dig(figures, "response_tokens"),
        # A cost is a decimal number in a string.
        cost_usd=embedded(dig(figures, "cost")) or None,
        seconds=_seconds(holder),
    )


def response_entry(message: dict[str, Any], parts: list[dict[str, Any]]) -> SourceEntry:
    reply = ModelReply(
        model=name_of(message, "model_name"),
        id=name_of(message, "provider_response_id", "vendor_id"),
        output=text_of([part.get("content") for part in parts if part.get("part_kind") == "text"]) or None,
        error="The model's response ended in an error." if message.get("finish_reason") == "error" else "",
        usage=_usage(message),
    )
    entry = SourceEntry(intent="response", message=message, reply=reply)
    for attempt in objects(message, "failed_attempts"):
        error = failure(attempt.get("error") or attempt.get("outcome"))
        entry.whole.append(
            Call("llm_call", name_of(attempt, "model_name"), error=error, usage=_usage(attempt))
        )
    for part in parts:
        kind, arguments = name_of(part, "part_kind"), embedded(part.get("args") or {})
        if kind == "tool-call" and is_output(part):
            reply.output = arguments
        elif kind in ("tool-call", "builtin-tool-call"):
            name, call_id = name_of(part, "tool_name"), name_of(part, "tool_call_id")
            entry.requests.append(CallRequest(name=name, id=call_id, input=arguments))
        elif kind == "builtin-tool-return":
            entry.results.append(tool_result(part))
    if message.get("state") == "interrupted":
        entry.outcome = "stopped"
    return entry
