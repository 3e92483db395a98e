"""Encoding a large state that is handed over whole, again and again, with little changed.

`==` finds the changed parts at C speed, but takes 1 for 1.0. So the result is trusted only if its JSON
text equals that of the given state. The texts of the parts that did not change are kept between calls.
"""

from itertools import compress, repeat
from operator import ne
from typing import Any

import orjson

from statelog_schemas.state import values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

# Below this, comparing a value afresh is as fast.
BYTES_MIN = 8 * 1024


class Shadow:
    """A logged value with its text. The rest is made when a change first lies inside it."""

    __slots__ = ("logged", "parts", "text", "texts", "twins")

    def __init__(self, logged: Json, texts: dict[Any, Any] | None = None) -> None:
        self.logged, self.texts = logged, texts
        self.text = orjson.dumps(logged if texts is None else _shaped(type(logged), texts))
        self.parts: dict[Any, Shadow] = {}
        # Copies of the parts as they were given. They share the caller's strings, which makes `==` fast.
        self.twins: dict[Any, Any] = {}

    def encoded(self, state: Any) -> "Shadow":
        """The shadow of values.encode(state)."""
        if (text := values.plain_text(state)) is not None and (guess := self._follow(state, ())).text == text:
            return guess
        return Shadow(values.encode(state, self.logged))

    def _follow(self, value: Any, path: values.Path) -> "Shadow":
        like, kind = self.logged, type(value)
        if kind not in (dict, list) or kind is not type(like) or len(self.text) < BYTES_MIN:
            return Shadow(values.encode(value, like, path))
        old, new = _keyed(like), _keyed(value)
        if self.texts is None:
            self.texts = {key: orjson.Fragment(orjson.dumps(item)) for key, item in old.items()}
            self.twins = {
                key: _twin(new[key]) if new.get(key, MISSING) == item else MISSING
                for key, item in old.items()
            }
        changed = [*new] != [*old]
        logged, texts, twins = (
            _picked(each, new) if changed else each.copy() for each in (old, self.texts, self.twins)
        )
        parts = {key: part for key, part in self.parts.items() if key in new}
        for key in [*compress(new, map(ne, new.values(), twins.values()))]:
            item, before = new[key], logged[key]
            if before is MISSING:
                part = Shadow(values.encode(item, path=(*path, key)))
            else:
                part = (parts.pop(key, None) or Shadow(before))._follow(item, (*path, key))
            changed |= part.logged is not before
            logged[key], texts[key] = part.logged, orjson.Fragment(part.text)
            # A part with a shadow of its own is entered each time, so that nothing is compared twice.
            twins[key] = MISSING if part.texts else _twin(item)
            if part.texts:
                parts[key] = part
        shadow = Shadow(_shaped(kind, logged) if changed else like, texts)
        shadow.parts, shadow.twins = parts, twins
        return shadow


def _picked(source: dict[Any, Any], keys: dict[Any, Any]) -> dict[Any, Any]:
    return dict(zip(keys, map(source.get, keys, repeat(MISSING)), strict=True))


def _keyed(container: Any) -> dict[Any, Any]:
    return container if type(container) is dict else dict(enumerate(container))


def _shaped(kind: type, items: dict[Any, Any]) -> Any:
    return items if kind is dict else [*items.values()]


def _twin(value: Any) -> Any:
    if type(value) is dict:
        return {key: _twin(item) for key, item in value.items()}
    return [*map(_twin, value)] if type(value) is list else value
