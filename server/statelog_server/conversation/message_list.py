"""Finding the list of messages in a state."""

from collections.abc import Iterator
from itertools import islice

from statelog_schemas.state import pointer, type_tags
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import Tokens
from statelog_server.conversation.content import paragraphs
from statelog_server.conversation.utterances import utterance_of

KEYS_SEARCHED_MAX = 50
DEPTH_MAX = 2


def messages_path(state: Json) -> Tokens | None:
    """That of `messages`, or else of the first list near the top that begins or ends with a message."""
    if type(state) is dict and (inside := _list_in(state.get("messages"))) is not None:
        return ("messages", *inside)
    return next(_candidates(state, ()), None)


def holds_messages(state: Json) -> bool:
    messages = _messages_in(state)
    return any(type(each) is not str and utterance_of(each) for each in messages[:3] + messages[-3:])


def system_prompt(state: Json) -> str:
    """What the system has said among a state's messages."""
    said = filter(None, map(utterance_of, _messages_in(state)))
    return paragraphs(*(each.content.text if each.role == "system" else each.system for each in said))


def _messages_in(state: Json) -> list[Json]:
    path = messages_path(state)
    found: list[Json] = [] if path is None else pointer.lookup(state, path)
    return found


def _list_in(value: Json) -> Tokens | None:
    """The way to the items of a list, a tuple or a deque."""
    if type(value) is list:
        return ()
    tag = type_tags.tag_of(value)
    return (tag,) if tag and type(value[tag]) is list else None


def _candidates(value: Json, path: Tokens) -> Iterator[Tokens]:
    if (inside := _list_in(value)) is not None:
        items = value[inside[0]] if inside else value
        if any(map(_has_sender, items[:1] + items[-1:])):
            yield (*path, *inside)
    elif type(value) is dict and len(path) < DEPTH_MAX:
        for key, item in islice(value.items(), KEYS_SEARCHED_MAX):
            if type(item) in (dict, list):
                yield from _candidates(item, (*path, key))


def _has_sender(item: Json) -> bool:
    """A list of people, each with a `role`, is no conversation."""
    said = None if type(item) is str else utterance_of(item)
    return bool(said and said.role in ("user", "assistant", "system", "tool") and said.spelled())
