"""One step of a graph as a record: its state, its nodes and its new messages."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import compress, count, repeat
from operator import ne
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import Checkpoint

from statelog.integrations.langgraph.channels import SENDS
from statelog.integrations.recording import logged_form
from statelog_schemas.errors import InvalidInput
from statelog_schemas.state import values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

# The intent of the step that takes in a run's input.
INPUT = "input"


class NodeProgress(NamedTuple):
    """What a checkpoint says of the nodes: the triggers that each has seen, and those that are sent work."""

    seen: Mapping[str, Any]
    sent_to: list[str]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "NodeProgress":
        sends = checkpoint["channel_values"].get(SENDS) or ()
        return cls(checkpoint["versions_seen"], [send.node for send in sends if hasattr(send, "node")])


class NewMessages(NamedTuple):
    new: list[Any]
    # The whole list that they are in.
    among: list[Any]


def intent_of(source: str, before: NodeProgress | None, after: NodeProgress) -> str:
    if source != "loop":
        return "update_state" if source == "update" else source
    seen, sent_to = before or ({}, [])
    ran = {name for name, triggers in after.seen.items() if triggers and triggers != seen.get(name)}
    return intent_after((*ran, *sent_to))


def intent_after(nodes: Iterable[str]) -> str:
    return ", ".join(sorted({name for name in nodes if not name.startswith("__")})) or INPUT


def as_channels(state: Any) -> Mapping[str, Any]:
    """A graph of the functional API has one value, and none until it returns."""
    return state if isinstance(state, dict) else {} if state is None else {"__root__": state}


def logged_state(channels: Mapping[str, Any], before: Json) -> tuple[Json, list[NewMessages]]:
    """The logged form, which shares what it can with the one before, and the messages that are new in it."""
    state, news = {}, []
    for name, value in channels.items():
        like = before.get(name, MISSING) if type(before) is dict else MISSING
        if type(value) is list and value and isinstance(value[-1], BaseMessage):
            state[name], new = _messages(value, like if type(like) is list else [], name)
            news.append(NewMessages(new, value))
        elif isinstance(value, BaseMessage):
            [state[name]], new = _messages([value], [like] if type(like) is dict else [], name)
            news.append(NewMessages(new, [value]))
        else:
            state[name] = logged_form(value, like, (name,))
    return state, news


def _messages(messages: list[Any], like: list[Json], name: str) -> tuple[list[Json], list[Any]]:
    # Comparing fields, not identities, also finds a message that was edited in place.
    fields = map(getattr, messages, repeat("__dict__"), repeat(None))
    logged = [*like, *repeat(MISSING, len(messages) - len(like))][: len(messages)]
    changed = [*compress(count(), map(ne, fields, logged))]
    for place in changed:
        logged[place] = _message(messages[place], logged[place], (name, place))
    if changed and changed[0] < len(like):
        # Messages were edited, or have moved because others were removed.
        known = {each.get("id") for each in like if type(each) is dict} - {None}
        changed = [
            place
            for place in changed
            if getattr(messages[place], "id", None) not in known
            and (place >= len(like) or (logged[place] != like[place] and logged[place] not in like))
        ]
    return logged, [messages[place] for place in changed if isinstance(messages[place], BaseMessage)]


def _message(message: Any, like: Json, path: values.Path) -> Json:
    if isinstance(message, BaseMessage) and not message.__pydantic_extra__:
        # Field by field, the logged form keeps the message's own strings, which then compare at once.
        with suppress(InvalidInput):
            return values.encode_mapping(vars(message), like, path)
    return logged_form(message, like, path)


# Its name in release 0.1.
Progress = NodeProgress
