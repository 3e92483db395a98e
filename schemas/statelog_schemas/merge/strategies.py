"""What a merge does where two sides changed one value, chosen by the user for each path."""

from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from statelog_schemas.errors import InvalidInput
from statelog_schemas.merge import three_way
from statelog_schemas.state import jsontext, pointer, type_tags, values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING
from statelog_schemas.state.values import Path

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

    def is_whole(self, path: Path) -> bool:
        """Whether the strategy takes an object at this path as one value."""
        return self._find(path) not in (None, COUNTER, SET)

    def merge(self, path: Path, ancestor: Json, earlier: Json, later: Json) -> Json:
        """Any of the three may be MISSING. Where a strategy does not fit the values, `later` wins."""

        def settle(at: Path, ancestor: Json, later: Json, earlier: Json) -> Json:
            # A key that both removed from an opened object is simply gone.
            return (
                MISSING
                if earlier is later is MISSING and at != path
                else self._settle(at, ancestor, earlier, later)
            )

        return three_way.merge(ancestor, later, earlier, path, settle, self._opens)

    def _opens(self, path: Path, _ancestor: Json, later: Json, earlier: Json) -> bool:
        return type_tags.is_object(earlier) and type_tags.is_object(later) and not self.is_whole(path)

    def _settle(self, path: Path, ancestor: Json, earlier: Json, later: Json) -> Json:
        strategy = self._find(path)
        if callable(strategy):
            given = (None if side is MISSING else values.decode(side) for side in (ancestor, earlier, later))
            return values.encode(strategy(*given), path=path)
        if strategy == COUNTER:
            return _counted(ancestor, earlier, later)
        return _united(ancestor, earlier, later) if strategy == SET else later

    def _find(self, path: Path) -> Strategy | None:
        for pattern, strategy in self._patterns:
            if len(pattern) <= len(path) and pointer.overlaps(pattern, [*map(str, path)]):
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
    kept, tag = three_way.merge_members(start, other, one), type_tags.tag_of(later)
    return {tag: sorted(kept, key=jsontext.canonical)} if tag else kept


def _members(value: Json) -> list[Json] | None:
    if (tag := type_tags.tag_of(value)) in ("$sl:set", "$sl:frozenset"):
        value = value[tag]
    return [] if value is MISSING else value if type(value) is list else None
