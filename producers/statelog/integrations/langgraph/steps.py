"""One step of a graph as a record: its state, its nodes and its tool call."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import compress, count, repeat
from operator import ne
from pathlib import PurePath
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import Checkpoint

from statelog.cause import Cause
from statelog.integrations.langgraph.channels import SENDS
from statelog_schemas.errors import UnsupportedValue
from statelog_schemas.state import values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

# How far back a tool's result looks for its call.
CALL_DISTANCE_MAX = 200


class NodeProgress(NamedTuple):
    """What a checkpoint says of the nodes: the triggers that each has seen, and those that are sent work."""

    seen: Mapping[str, Any]
    sent_to: list[str]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "NodeProgress":
        sends = checkpoint["channel_values"].get(SENDS) or ()
        return cls(checkpoint["versions_seen"], [send.node for send in sends if hasattr(send, "node")])


def intent_of(source: str, before: NodeProgress | None, after: NodeProgress) -> str:
    if source != "loop":
        return "update_state" if source == "update" else source
    seen, sent_to = before or ({}, [])
    ran = {name for name, triggers in after.seen.items() if triggers and triggers != seen.get(name)}
    nodes = sorted(name for name in (*ran, *set(sent_to) - ran) if not name.startswith("__"))
    return ", ".join(nodes) or "input"


def logged_state(channels: dict[str, Any], before: Json) -> tuple[Json, Cause | None]:
    """The logged form, which shares what it can with the one before, and the cause in its new messages."""
    state, cause = {}, None
    for name, value in channels.items():
        like = before.get(name, MISSING) if type(before) is dict else MISSING
        if type(value) is list and value and isinstance(value[-1], BaseMessage):
            state[name], new = _messages(value, like if type(like) is list else [], name)
            cause = cause or _cause(new, value)
        else:
            state[name] = _logged(value, like, (name,))
    return state, cause


def _messages(messages: list[Any], like: list[Json], name: str) -> tuple[list[Json], list[Any]]:
    # Comparing fields, not identities, also finds a message that was edited in place.
    fields = map(getattr, messages, repeat("__dict__"), repeat(None))
    logged, new = [*like, *repeat(MISSING, len(messages) - len(like))][: len(messages)], []
    for place in [*compress(count(), map(ne, fields, logged))]:
        new.append(message := messages[place])
        logged[place] = _message(message, logged[place], (name, place))
    known = {each.get("id") for each in like if type(each) is dict} - {None} if len(new) > 1 else ()
    return logged, [each for each in new if isinstance(each, BaseMessage) and each.id not in known]


def _message(message: Any, like: Json, path: values.Path) -> Json:
    if isinstance(message, BaseMessage) and not message.__pydantic_extra__:
        # Field by field, the logged form keeps the message's own strings, which then compare at once.
        with suppress(UnsupportedValue):
            return values.encode_mapping(vars(message), like, path)
    return _logged(message, like, path)


def _logged(value: Any, like: Json, path: values.Path) -> Json:
    """A value without a logged form leaves its type's name. Its text could hold a secret."""
    try:
        return values.encode(value, like, path)
    except UnsupportedValue:
        if isinstance(value, Mapping) or hasattr(value, "__pydantic_fields_set__"):
            items = dict(value).items()
            return {
                values.encode_key(str(key)): _logged(item, MISSING, (*path, str(key))) for key, item in items
            }
        if isinstance(value, list | tuple):
            return [_logged(item, MISSING, (*path, place)) for place, item in enumerate(value)]
        return values.encode(str(value)) if isinstance(value, PurePath) else f"<{type(value).__name__}>"


def _cause(new: list[Any], messages: list[Any]) -> Cause | None:
    if results := [each for each in new if each.type == "tool"]:
        recent = messages[-CALL_DISTANCE_MAX:]
        asked = {call["id"]: call for each in recent for call in getattr(each, "tool_calls", ())}
        calls = [
            asked.get(each.tool_call_id) or {"id": each.tool_call_id, "name": each.name} for each in results
        ]
        return _tool_cause(calls, "\n".join(each.text for each in results if each.status == "error"))
    if calls := [call for each in new for call in getattr(each, "tool_calls", ())]:
        return _tool_cause(calls, "")
    if new and new[-1].type == "ai":
        return Cause("llm_call", str(new[-1].response_metadata.get("model_name") or ""))
    return Cause("user_input") if new and new[-1].type == "human" else None


def _tool_cause(calls: list[Any], error: str) -> Cause:
    """Calls that one step makes side by side are one cause, with their arguments in a list."""
    names, ids = (", ".join(str(call.get(key) or "") for call in calls) for key in ("name", "id"))
    arguments = [values.decode(_logged(call.get("args"), MISSING, ())) for call in calls]
    return Cause("tool_call", names, ids, arguments[0] if len(calls) == 1 else arguments, error or None)


# Its name in release 0.1.
Progress = NodeProgress
