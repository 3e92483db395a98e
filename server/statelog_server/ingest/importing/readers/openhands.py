"""Events of OpenHands: the actions and observations of its 0.x releases, and the events of its SDK."""

from functools import cached_property
from typing import Any

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.cause import Usage
from statelog_schemas.record.marks import RunStatus
from statelog_server.ingest.importing.conversation import Conversation
from statelog_server.ingest.importing.entries import CallRequest, CallResult, ModelReply, SourceEntry
from statelog_server.ingest.importing.fields import (
    dig,
    exit_failure,
    failure,
    name_of,
    objects,
    plain,
    text_at,
    text_of,
    typed,
    usage_of,
)
from statelog_server.ingest.importing.readers.base import FormatReader, each_numbered
from statelog_server.ingest.importing.readers.messages import tool_request

_SOURCES = ("user", "agent", "environment", "hook")
_NOT_TOOLS = (
    "message",
    "system",
    "null",
    "change_agent_state",
    "recall",
    "condensation",
    "condensation_request",
)
_STATES: dict[str, RunStatus] = {
    "error": "failed",
    "stuck": "failed",
    "stopped": "stopped",
    "paused": "waiting",
    "awaiting_user_confirmation": "waiting",
    "waiting_for_confirmation": "waiting",
}


class OpenHandsReader(FormatReader):
    agent_type = "openhands"

    @staticmethod
    def recognises(value: Any) -> bool:
        return is_event(value) or any(is_event(dig(value, key, 0)) for key in ("history", "events", "items"))

    @cached_property
    def _loose(self) -> "_Stream":
        """For events that come one by one."""
        return _Stream(self, self.conversation(self.stem))

    def read(self, value: Any) -> None:
        key = next((key for key in ("history", "events", "items") if type(dig(value, key)) is list), "")
        if not key or is_event(value):
            self._loose.read(value)
            return
        name, instance = self.next_name(), name_of(value, "instance_id")
        agent_id = f"{self.stem}/{instance}" if instance else name
        stream = _Stream(self, self.conversation(name if agent_id in self.conversations else agent_id))
        each_numbered("Event", objects(value, key), stream.read)


def is_event(value: Any) -> bool:
    if text_at(value, "source") not in _SOURCES:
        return False
    is_old = (text_at(value, "action") and "args" in value) or (
        text_at(value, "observation") and "extras" in value
    )
    return bool(is_old or (text_at(value, "kind").endswith("Event") and "id" in value))


class _Stream:
    def __init__(self, reader: FormatReader, conversation: Conversation) -> None:
        self._reader = reader
        # The agent, and then those that it has delegated to. Events belong to the last.
        self._agents = [conversation]
        self._delegations: list[str] = []
        self._call_ids: dict[str, str] = {}
        self._accumulated = Usage(0, 0, 0.0, None, 0, 0)
        self._model = self._latest_response = ""

    def read(self, event: Any) -> None:
        kind = typed(event, "kind", str)
        if not (kind or event.get("action") or event.get("observation")):
            raise InvalidInput('An event needs its "action", "observation" or "kind".')
        entry = SourceEntry(intent=kind or name_of(event, "action", "observation"), message=event)
        entry.time_us = self._reader.time(event)
        if kind:
            _read_sdk_event(kind, event, entry)
        elif event.get("action"):
            self._action(event, entry)
        else:
            self._observation(event, entry)
        self._agents[-1].add(entry)
        if event.get("action") == "delegate" and entry.requests:
            name = f"{text_at(event, 'args', 'agent') or 'delegate'}-{name_of(event, 'id')}"
            self._agents.append(self._reader.child(self._agents[-1], name))
            self._delegations.append(entry.requests[0].id)

    def _action(self, event: dict[str, Any], entry: SourceEntry) -> None:
        action, args = entry.intent, typed(event, "args", dict)
        if action == "system":
            entry.system = text_at(args, "content")
        elif event.get("source") == "user" and action == "message":
            entry.prompt = text_at(args, "content") or text_at(event, "message")
        elif event.get("source") == "agent" and (action == "message" or action not in _NOT_TOOLS):
            entry.reply = self._reply(event, args)
            if action in ("finish", "reject"):
                entry.outcome = "succeeded" if action == "finish" else "failed"
            elif action != "message":
                entry.requests = [request := _request(action, event, args)]
                self._call_ids[name_of(event, "id")] = request.id

    def _reply(self, event: dict[str, Any], args: dict[str, Any]) -> ModelReply:
        response = dig(event, "tool_call_metadata", "model_response")
        self._model = text_at(response, "model") or self._model
        said = text_at(args, "final_thought") or text_at(args, "thought")
        reply = ModelReply(model=self._model, id=text_at(response, "id"), output=said or None)
        if event["action"] == "message":
            reply.output = text_at(args, "content") or None
        # Each action of one reply repeats the response. A plain message has only the totals so far.
        reply.piece_of, spent = reply.id, self._spent(event.get("llm_metrics"))
        reply.usage = usage_of(dig(response, "usage"), cost_usd=spent.pop("cost_usd", None))
        if not dig(response, "usage"):
            reply.usage = usage_of(None, **spent, cost_usd=reply.usage and reply.usage.cost_usd)
        if reply.id and reply.id == self._latest_response:
            reply.usage = None
        self._latest_response = reply.id
        return reply

    def _spent(self, metrics: Any) -> dict[str, Any]:
        """By how much the totals have grown since the action before."""
        now = usage_of(dig(metrics, "accumulated_token_usage"), cost_usd=dig(metrics, "accumulated_cost"))
        if now is None:
            return {}
        before, self._accumulated = self._accumulated.known(), now
        grown = {name: round(figure - before.get(name, 0), 9) for name, figure in now.known().items()}
        return {name: figure for name, figure in grown.items() if figure > 0}

    def _observation(self, event: dict[str, Any], entry: SourceEntry) -> None:
        kind, content, extras = entry.intent, event.get("content"), event.get("extras")
        call_id = text_at(event, "tool_call_metadata", "tool_call_id") or self._call_ids.get(
            name_of(event, "cause")
        )
        if kind == "agent_state_changed":
            entry.status, entry.error = _STATES.get(text_at(extras, "agent_state")), text_at(extras, "reason")
            return
        if kind == "delegate" and self._delegations:
            self._agents.pop()
            call_id = self._delegations.pop()
        if call_id and kind != "null":
            error = exit_failure(dig(extras, "metadata", "exit_code") or dig(extras, "exit_code"), content)
            if (
                kind in ("error", "user_rejected")
                or dig(extras, "error") is True
                or text_of(content).startswith("ERROR:")
            ):
                error = failure(content)
            entry.results = [CallResult(id=call_id, output=content, error=error)]


def _request(action: str, event: dict[str, Any], args: dict[str, Any]) -> CallRequest:
    """The call as the model made it. An action is a translation, with the model's thought in it."""
    metadata = typed(event, "tool_call_metadata", dict)
    call_id = name_of(metadata, "tool_call_id")
    calls = dig(metadata, "model_response", "choices", 0, "message", "tool_calls")
    for call in calls if call_id and type(calls) is list else ():
        if dig(call, "id") == call_id:
            return tool_request(call)
    given = {key: value for key, value in args.items() if key != "thought"}
    name = name_of(metadata, "function_name") or action
    return CallRequest(name=name, id=call_id or f"event-{name_of(event, 'id')}", input=given)


def _read_sdk_event(kind: str, event: dict[str, Any], entry: SourceEntry) -> None:
    call_id, tool, response_id = (
        name_of(event, key) for key in ("tool_call_id", "tool_name", "llm_response_id")
    )
    if kind == "SystemPromptEvent":
        entry.system = text_of(event.get("system_prompt"))
    elif kind == "MessageEvent" and event.get("source") == "user":
        entry.prompt = text_of(dig(event, "llm_message", "content"))
    elif kind == "MessageEvent" and event.get("source") == "agent":
        entry.reply = ModelReply(id=response_id, output=text_of(dig(event, "llm_message", "content")) or None)
    elif kind == "ActionEvent":
        entry.reply = ModelReply(
            id=response_id, piece_of=response_id, output=text_of(event.get("thought")) or None
        )
        if tool == "finish":
            entry.reply.output = text_at(event, "action", "message") or entry.reply.output
            entry.outcome = "succeeded"
        else:
            request = tool_request(typed(event, "tool_call", dict))
            given = event.get("action") if request.input is None else request.input
            entry.requests = [CallRequest(name=tool, id=call_id, input=given)]
    elif kind == "ObservationEvent" and tool == "finish":
        entry.outcome = "succeeded"
    elif kind == "ObservationEvent":
        seen = typed(event, "observation", dict)
        output = plain(seen.get("content") or seen.get("output") or "")
        error = exit_failure(seen.get("exit_code"), output) or (
            failure(output) if seen.get("is_error") else ""
        )
        entry.results = [CallResult(id=call_id, name=tool, output=output, error=error)]
    elif kind in ("AgentErrorEvent", "UserRejectObservation"):
        error = failure(event.get("error") or event.get("rejection_reason"))
        entry.results = [CallResult(id=call_id, name=tool, error=error)]
    elif kind == "ConversationErrorEvent":
        entry.status, entry.error = "failed", f"{name_of(event, 'code')}: {name_of(event, 'detail')}"
    elif kind in ("PauseEvent", "InterruptEvent"):
        entry.status = "waiting"
    elif kind == "ConversationStateUpdateEvent" and event.get("key") == "execution_status":
        entry.status = _STATES.get(name_of(event, "value"))
