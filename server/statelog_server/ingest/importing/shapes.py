"""Telling messages, tool calls and events from plain states, so that they are never stored as states."""

import re
from typing import Any

from statelog_server.ingest.importing.fields import TIME_KEYS

# Keys are compared in lower case, without "_" and "-".
_SPEAKER_KEYS = {"role", "type", "from", "sender", "speaker", "author", "source", "actor"}
_SPEAKERS = {"user", "human", "assistant", "ai", "gpt", "model", "bot", "agent", "system", "tool"}
_TEXT_KEYS = {"content", "parts", "text", "message", "value", "data"}
_CALL_KEYS = {
    *("toolcall", "toolcalls", "toolcallid", "tooluse", "tooluseid", "toolresult", "toolinvocations"),
    *("functioncall", "functionresponse"),
}
_TOOL_KEYS = {"tool", "toolname", "function", "functionname"}
_ARGUMENT_KEYS = {"args", "arguments", "input", "toolinput", "toolargs", "params", "parameters"}
_EVENT_KEYS = {"event", "eventtype", "eventname", "hookeventname", "spanid", "jsonrpc", "runtype"}
_KIND_KEYS = ("type", "kind", "object", "action", "op")
_EVENT_WORDS = re.compile(
    r"(^|[._: -])(event|message|tool|llm|span|delta|chunk|completion|start|started|completed|finished)"
    r"($|[._: -])"
)
_CALL_BLOCK = re.compile(r"(tool|function)[._-]?(use|call|result|invocation)")
_DEPTH_MAX = 6


def _folded(value: dict[str, Any]) -> dict[str, Any]:
    return {key.lower().replace("_", "").replace("-", ""): item for key, item in value.items()}


def talk_in(value: Any, depth: int = 0) -> str:
    """Returns "messages" or "tool calls" if the value holds any, in whatever shape, or else ""."""
    if depth > _DEPTH_MAX or type(value) not in (dict, list):
        return ""
    if type(value) is dict:
        fields = _folded(value)
        speakers = {said.lower() for key in _SPEAKER_KEYS if type(said := fields.get(key)) is str}
        if speakers & _SPEAKERS and any(type(fields.get(key)) in (str, list, dict) for key in _TEXT_KEYS):
            return "messages"
        if is_call(value):
            return "tool calls"
    inner = value.values() if type(value) is dict else value
    return next(filter(None, (talk_in(each, depth + 1) for each in inner if type(each) in (dict, list))), "")


def is_call(value: dict[str, Any]) -> bool:
    """Whether this very object is, or lists, a tool's call or result. A mere count of calls is neither."""
    fields = _folded(value)
    return bool(
        any(fields[key] and type(fields[key]) in (str, list, dict) for key in fields.keys() & _CALL_KEYS)
        or (fields.keys() & _TOOL_KEYS and fields.keys() & _ARGUMENT_KEYS)
        or ("name" in fields and fields.keys() & {"arguments", "args"} and fields.keys() & {"id", "callid"})
        or (type(kind := fields.get("type")) is str and _CALL_BLOCK.search(kind.lower()))
    )


class EventWatch:
    """Sees the values of a file one by one. States of one thing keep their kind, and events do not."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[str, frozenset[str]]] = {}

    def sees_events(self, value: Any) -> bool:
        if type(value) is not dict:
            return False
        fields = _folded(value)
        if any(fields.get(key) for key in _EVENT_KEYS):
            return True
        for key in _KIND_KEYS:
            if type(kind := fields.get(key)) is not str:
                continue
            first_kind, first_keys = self._first.setdefault(key, (kind, frozenset(fields)))
            is_log = first_keys != fields.keys() or (
                key != "action" and not value.keys().isdisjoint(TIME_KEYS)
            )
            is_log = is_log or bool(fields.keys() & {"payload", "data"})
            if (kind != first_kind and is_log) or (key != "action" and _EVENT_WORDS.search(kind.lower())):
                return True
        return False
