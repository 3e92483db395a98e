"""The logged form of whatever a framework holds. Unlike the plain SDK, this refuses no value."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from itertools import compress, count, repeat
from operator import is_not
from pathlib import PurePath
from typing import Any

from statelog_schemas.errors import InvalidInput
from statelog_schemas.state import values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

# How deep to look for parts that can be logged, inside a value that as a whole cannot.
SALVAGED_DEPTH_MAX = 12


def logged_form(value: Any, like: Json = MISSING, path: values.Path = ()) -> Json:
    """A part without a logged form leaves its type's name, since its text could hold a secret."""
    return _salvaged(value, like, path, ())


def _salvaged(value: Any, like: Json, path: values.Path, around: tuple[int, ...]) -> Json:
    stand_in = f"<{type(value).__name__}>"
    if id(value) in around:
        return stand_in
    try:
        return values.encode(value, like, path)
    except InvalidInput:
        if len(around) >= SALVAGED_DEPTH_MAX:
            return stand_in
    around = (*around, id(value))
    if isinstance(value, list | tuple):
        return [_salvaged(item, MISSING, (*path, place), around) for place, item in enumerate(value)]
    if (members := _members(value)) is not None:
        return {
            values.encode_key(str(key)): _salvaged(item, MISSING, (*path, str(key)), around)
            for key, item in members.items()
        }
    return values.encode(str(value)) if isinstance(value, PurePath) else stand_in


def _members(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping) or hasattr(type(value), "__pydantic_fields_set__"):
        return dict(value)
    if dataclasses.is_dataclass(type(value)):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


class MessageForms:
    """The logged form of a list of messages, again and again as it grows, at the cost of what is new."""

    def __init__(self, as_json: Callable[[Any], Any] = lambda message: message) -> None:
        self._as_json = as_json
        self._messages: list[Any] = []
        self._forms: list[Json] = []

    def of(self, messages: Sequence[Any]) -> list[Json]:
        # Frameworks go on filling in their latest message.
        settled = self._messages[:-1]
        forms = [*self._forms, *repeat(MISSING, len(messages))][: len(messages)]
        others = compress(count(), map(is_not, messages, settled))
        edited = [place for place in others if messages[place] != settled[place]]
        for place in (*edited, *range(len(settled), len(messages))):
            forms[place] = logged_form(self._as_json(messages[place]), forms[place], ("messages", place))
        self._messages, self._forms = list(messages), forms
        return forms
