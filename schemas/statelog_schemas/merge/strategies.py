"""Three-way merges, with a strategy for each path."""

from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from statelog_schemas.errors import InvalidInput
from statelog_schemas.merge.resources import is_object
from statelog_schemas.state import jsontext, pointer, type_tags, values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING, Tokens

Strategy = str | Callable[[Any, Any, Any], Any]

LAST_WRITER_WINS, COUNTER, SET = NAMES = "last_writer_wins", "counter", "set"


class Strategies:
    """By pattern, in which `*` is any key. The longest pattern at or above a path decides.

    A counter or a set applies to each value below its pattern. The other two take the value at their
    pattern as a whole. Without a pattern, the last writer wins at each key by itself.
    """

    def __init__(self, chosen: Mapping[str, Strategy] | None = None) -> None:
        for strategy in (chosen or {}).values():
            if not callable(strategy) and strategy not in NAMES:
                raise InvalidInput(f"A strategy is {', '.join(NAMES)} or a function, not {strategy!r}.")
        patterns = [(pointer.parse(path), strategy) for path, strategy in (chosen or {}).items()]
        self._patterns = sorted(patterns, key=lambda each: (-len(each[0]), each[0].count("*"), each[0]))

    def is_whole(self, path: Tokens) -> bool:
        return self._find(path) not in (None, COUNTER, SET)

    def merge(self, path: Tokens, ancestor: Json, earlier: Json, later: Json) -> Json:
        """Any of the three may be MISSING. Where a strategy does not fit the values, `later` wins."""
        if jsontext.same(ancestor, earlier):
            return later
        if jsontext.same(ancestor, later):
            return earlier
        strategy = self._find(path)
        if is_object(earlier) and is_object(later) and not self.is_whole(path):
            sides = (ancestor if is_object(ancestor) else {}, earlier, later)
            merged = {
                key: self.merge((*path, key), *(side.get(key, MISSING) for side in sides))
                for key in earlier | later
            }
            return {key: value for key, value in merged.items() if value is not MISSING}
        if callable(strategy):
            given = (None if side is MISSING else values.decode(side) for side in (ancestor, earlier, later))
            return values.encode(strategy(*given), path=path)
        if strategy == COUNTER:
            return _counted(ancestor, earlier, later)
        return _united(ancestor, earlier, later) if strategy == SET else later

    def _find(self, path: Tokens) -> Strategy | None:
        for pattern, strategy in self._patterns:
            if len(pattern) <= len(path) and pointer.overlaps(pattern, path):
                return strategy
        return None


def _counted(ancestor: Json, earlier: Json, later: Json) -> Json:
    start, one, other = (0 if side is MISSING else values.decode(side) for side in (ancestor, earlier, later))
    kinds = {type(start), type(one), type(other)}
    if later is MISSING or not (kinds <= {int, float} or kinds <= {int, Decimal}):
        return later
    return values.encode(one + (other - start))


def _united(ancestor: Json, earlier: Json, later: Json) -> Json:
    start, one, other = map(_members, (ancestor, earlier, later))
    if start is None or one is None or other is None or later is MISSING:
        return later
    kept = {
        key: item for key, item in (one | other).items() if key not in start or (key in one and key in other)
    }
    tag = type_tags.tag_of(later)
    return {tag: [kept[key] for key in sorted(kept)]} if tag else list(kept.values())


def _members(value: Json) -> dict[bytes, Json] | None:
    if (tag := type_tags.tag_of(value)) in ("$sl:set", "$sl:frozenset"):
        value = value[tag]
    items = [] if value is MISSING else value
    return {jsontext.canonical(item): item for item in items} if type(items) is list else None
