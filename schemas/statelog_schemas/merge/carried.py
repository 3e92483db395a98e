"""A difference between two states, carried along while one of them goes on changing.

Undoing an old change or a transaction needs this. The state without it differs from the real one in a few
places, and most later records touch none of them. Such a record costs only a look at its ops' paths.
For any other, the caller makes a three-way merge, which costs the size of the state.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from statelog_schemas.merge import three_way
from statelog_schemas.state import jsontext, pointer, type_tags
from statelog_schemas.state.diff import changed_spans
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Op
from statelog_schemas.state.pointer import MISSING, Tokens

_SET = "$sl:set"
_START = attrgetter("start")


class CarriedDifference:
    """How `other` differs from `real`."""

    def __init__(self, real: Json, other: Json) -> None:
        self._root = _difference(real, other)

    def carry_past(self, ops: Sequence[Op]) -> bool:
        """Follow a change of the real state. False, with nothing done, if it touches the difference."""
        shifts: list[_Shift] = []
        if self._root is None or all(self._root.avoids(op, pointer.parse(op.path), shifts) for op in ops):
            return True
        for stretches, by in shifts:
            _shift(stretches, -by)
        return False

    def applied_to(self, real: Json) -> Json:
        """The other state, given the real one after all the ops that were carried past."""
        return real if self._root is None else self._root.applied_to(real)


def with_changes(state: Json, changes: Iterable[tuple[Json, Json, Sequence[Op]]]) -> Json:
    """The state after a three-way merge with each change, given as (before, after, ops). Raises Conflict."""
    real, difference = state, CarriedDifference(state, state)
    for before, after, ops in changes:
        if before is not real:
            difference = CarriedDifference(before, difference.applied_to(real))
        if not difference.carry_past(ops):
            difference = CarriedDifference(
                after, three_way.merge(before, difference.applied_to(before), after)
            )
        real = after
    return difference.applied_to(real)


@dataclass
class _Stretch:
    """Items of a real list. `other` is the items in their place, or how the one item differs."""

    start: int
    end: int
    other: "list[Json] | _Difference"


_Shift = tuple[list[_Stretch], int]


class _Difference:
    """Of one value, which the other state has wholly otherwise. Subclasses look inside the value."""

    def __init__(self, real: Json, other: Json) -> None:
        self._other = other

    def avoids(self, op: Op, path: Tokens, shifts: list[_Shift]) -> bool:
        """Whether an op, at `path` below this value, leaves the difference alone. It notes what it moves."""
        return False

    def applied_to(self, real: Json) -> Json:
        return self._other


class _ObjectDifference(_Difference):
    def __init__(self, real: Json, other: Json) -> None:
        found = ((key, _difference(real.get(key, MISSING), other.get(key, MISSING))) for key in real | other)
        self._parts = {key: part for key, part in found if part is not None}

    def avoids(self, op: Op, path: Tokens, shifts: list[_Shift]) -> bool:
        if not path:
            return False
        return path[0] not in self._parts or self._parts[path[0]].avoids(op, path[1:], shifts)

    def applied_to(self, real: Json) -> Json:
        changed = {key: part.applied_to(real.get(key, MISSING)) for key, part in self._parts.items()}
        return {key: value for key, value in (real | changed).items() if value is not MISSING}


class _ListDifference(_Difference):
    def __init__(self, real: Json, other: Json) -> None:
        self._stretches: list[_Stretch] = []
        for start, end, other_start, other_end in changed_spans(real, other):
            if end - start != other_end - other_start:
                self._stretches.append(_Stretch(start, end, other[other_start:other_end]))
                continue
            for position, item in enumerate(other[other_start:other_end], start):
                if part := _difference(real[position], item):
                    self._stretches.append(_Stretch(position, position + 1, part))

    def avoids(self, op: Op, path: Tokens, shifts: list[_Shift]) -> bool:
        if not path or (position := pointer.index(path[0])) is None:
            return False
        stretches = self._stretches
        inserts, removes = (len(path) == 1 and op.op == name for name in ("add", "remove"))
        # As in the three-way merge, a new item goes before a stretch that starts at its place.
        later = (bisect_left if inserts else bisect_right)(stretches, position, key=_START)
        if later and position < stretches[later - 1].end:
            part = stretches[later - 1].other
            return isinstance(part, _Difference) and part.avoids(op, path[1:], shifts)
        if (inserts or removes) and later < len(stretches):
            shifts.append(shift := (stretches[later:], 1 if inserts else -1))
            _shift(*shift)
        return True

    def applied_to(self, real: Json) -> Json:
        items: list[Json] = []
        done = 0
        for each in self._stretches:
            items += real[done : each.start]
            items += each.other if isinstance(each.other, list) else [each.other.applied_to(real[each.start])]
            done = each.end
        return items + real[done:]


class _SetDifference(_Difference):
    def __init__(self, real: Json, other: Json) -> None:
        ours, theirs = ({jsontext.canonical(item): item for item in side[_SET]} for side in (real, other))
        self._differing = ours.keys() ^ theirs.keys()
        self._added = [theirs[key] for key in theirs.keys() - ours.keys()]

    def avoids(self, op: Op, path: Tokens, shifts: list[_Shift]) -> bool:
        if len(path) != 2 or op.op in ("append", "trim"):
            return False
        members = (jsontext.canonical(jsontext.loads(text)) for text in (op.old, op.new) if text)
        return self._differing.isdisjoint(members)

    def applied_to(self, real: Json) -> Json:
        kept = [item for item in real[_SET] if jsontext.canonical(item) not in self._differing]
        return {_SET: sorted(kept + self._added, key=jsontext.canonical)}


_BY_SHAPE: dict[tuple[type, str | None], type[_Difference]] = {
    (dict, None): _ObjectDifference,
    (list, None): _ListDifference,
    (dict, _SET): _SetDifference,
}


def _difference(real: Json, other: Json) -> _Difference | None:
    if jsontext.same(real, other):
        return None
    shape, other_shape = ((type(side), type_tags.tag_of(side)) for side in (real, other))
    return (_BY_SHAPE.get(shape, _Difference) if shape == other_shape else _Difference)(real, other)


def _shift(stretches: list[_Stretch], by: int) -> None:
    for each in stretches:
        each.start += by
        each.end += by
