"""Sessions of Google's Agent Development Kit, or their events, in camelCase or in snake_case."""

from typing import Any

from pydantic.alias_generators import to_snake

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.cause import Call
from statelog_schemas.state.pointer import MISSING
from statelog_server.ingest.importing.conversation import Conversation
from statelog_server.ingest.importing.entries import CallRequest, CallResult, ModelReply, SourceEntry
from statelog_server.ingest.importing.fields import (
    dig,
    failure,
    name_of,
    objects,
    text_at,
    text_of,
    total,
    typed,
    usage_of,
)
from statelog_server.ingest.importing.readers.base import FormatReader, each_numbered

# ADK puts a question to a person as a call of one of these, which no model has made.
_QUESTIONS = ("adk_request_confirmation", "adk_request_credential", "adk_request_input")
_TRANSFER = "transfer_to_agent"
_CODE = "code_execution"


class AdkReader(FormatReader):
    agent_type = "adk"

    @staticmethod
    def recognises(value: Any) -> bool:
        keys = value.keys() if type(value) is dict else set[str]()
        is_session = "events" in keys and keys & {"appName", "app_name"}
        return bool(is_session or ("author" in keys and keys & {"invocationId", "invocation_id"}))

    def read(self, value: Any) -> None:
        if "events" not in snake_fields(value):
            self._event(self.conversation(self.stem, {"state": {}, "messages": []}), value)
            return
        session, name = snake_fields(value), self.next_name()
        events, agent_id = objects(session, "events"), name_of(session, "id") or name
        if agent_id in self.conversations:
            agent_id = f"{name}/{agent_id}"
        # A session has only its latest state. What no event has set was there from the start. Once an event
        # sets such a key its first value is gone from the file, so what was stored of it comes first.
        changed = {key for event in events for key in _delta(snake_fields(event))}
        state = {key: field for key, field in typed(session, "state", dict).items() if key not in changed}
        if (initial := self.stored_first_state(agent_id)) is MISSING:
            owner = {key: session.get(key) for key in ("app_name", "user_id")}
            initial = {**owner, "state": state, "messages": []}
        elif type(initial) is dict and type(stored := initial.get("state")) is dict:
            # Masking must see a secret again, to strike it from the events just as it did the first time.
            initial["state"] = stored | {
                key: field for key, field in state.items() if "masked" in repr(stored.get(key)).lower()
            }
        conversation = self.conversation(agent_id, initial)
        each_numbered("Event", events, lambda event: self._event(conversation, event))

    def _event(self, conversation: Conversation, given: Any) -> None:
        event = snake_fields(given)
        if not (author := name_of(event, "author")):
            raise InvalidInput('An event needs its "author".')
        if event.get("partial"):
            return
        entry = SourceEntry(
            intent=author, time_us=self.time(event), message=given, run_id=name_of(event, "invocation_id")
        )
        for key, value in _delta(event).items():
            token = key.replace("~", "~0").replace("/", "~1")
            entry.patch.append({"op": "add", "path": f"/state/{token}", "value": value})
        parts = [snake_fields(part) for part in objects(typed(event, "content", dict), "parts")]
        actions = snake_fields(event.get("actions") or {})
        for part in parts:
            read_part(part, actions, entry)
        if successor := name_of(actions, _TRANSFER):
            # Any tool or callback may hand over, and not only the one that is made for it.
            if transfers := [result for result in entry.results if result.name == _TRANSFER]:
                transfers[-1].handed_to = successor
            else:
                entry.whole.append(Call("handoff", successor))
        questions = [request for request in entry.requests if request.kind == "approval"]
        if author == "user" and entry.results:
            entry.outcome = "running"
        elif author == "user" and parts:
            entry.prompt = text_of(parts) or dig(given, "content", "parts")
        elif _is_reply(event, bool(parts) and not (entry.results or questions)):
            entry.reply = _reply(event, text_of(parts))
        elif entry.results and actions.get("skip_summarization"):
            entry.outcome = "succeeded"
        if questions or event.get("long_running_tool_ids"):
            entry.status = "waiting"
        conversation.add(entry)


def snake_fields(value: Any) -> dict[str, Any]:
    """An object with its own keys in snake_case. Those further in may be the user's, and are left alone."""
    if type(value) is not dict:
        raise InvalidInput("Expected an object.")
    return {
        to_snake(key) if len(key) < 50 and not key.islower() else key: each for key, each in value.items()
    }


def _delta(event: dict[str, Any]) -> dict[str, Any]:
    delta = typed(snake_fields(event.get("actions") or {}), "state_delta", dict)
    return {key: value for key, value in delta.items() if not key.startswith("temp:")}


def _is_reply(event: dict[str, Any], has_content: bool) -> bool:
    reported = event.get("usage_metadata") or event.get("error_code") or event.get("error_message")
    return bool(reported or (has_content and text_at(event, "content", "role") != "user"))


def _reply(event: dict[str, Any], text: str) -> ModelReply:
    counts = snake_fields(event.get("usage_metadata") or {})
    usage = usage_of(
        None,
        input_tokens=total(counts.get("prompt_token_count"), counts.get("tool_use_prompt_token_count")),
        output_tokens=total(counts.get("candidates_token_count"), counts.get("thoughts_token_count")),
        cache_read_tokens=counts.get("cached_content_token_count"),
        cache_write_tokens=event.get("cache_creation_token_count"),
    )
    error = ": ".join(filter(None, (name_of(event, "error_code"), name_of(event, "error_message"))))
    return ModelReply(model=name_of(event, "model_version"), output=text or None, error=error, usage=usage)


def read_part(part: dict[str, Any], actions: dict[str, Any], entry: SourceEntry) -> None:
    if call := typed(part, "function_call", dict):
        name, given = name_of(call, "name"), call.get("args") or {}
        request = CallRequest(name=name, id=name_of(call, "id"), input=given, may_hand_over=name == _TRANSFER)
        if name in _QUESTIONS:
            request.kind, request.name = "approval", text_at(given, "originalFunctionCall", "name") or name
        entry.requests.append(request)
    elif answer := typed(part, "function_response", dict):
        name, call_id, output = name_of(answer, "name"), name_of(answer, "id"), answer.get("response")
        # This only stands in for the result, until a person has answered.
        if any(
            call_id in typed(actions, key, dict)
            for key in ("requested_tool_confirmations", "requested_auth_configs")
        ):
            return
        error = ""
        if dig(output, "error") or dig(output, "status") == "error":
            error = failure(dig(output, "error") or dig(output, "error_message") or output)
        # ADK wraps what a tool returns, unless that is an object.
        if type(output) is dict and output.keys() == {"result"}:
            output = output["result"]
        entry.results.append(CallResult(id=call_id, name=name, output=output, error=error))
    elif code := typed(part, "executable_code", dict):
        entry.requests.append(CallRequest(name=_CODE, input=code))
    elif ran := typed(part, "code_execution_result", dict):
        error = "" if ran.get("outcome") in ("OUTCOME_OK", None) else failure(ran.get("output"))
        entry.results.append(CallResult(name=_CODE, output=ran.get("output"), error=error))
