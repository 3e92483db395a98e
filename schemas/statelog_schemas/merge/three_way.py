"""The three-way merge: one value that holds the changes which two sides made to a common ancestor.

It serves overlapping mutate() blocks, undoing one past change, settling a divergence, and replicas.
They differ only in how far they look into a value, and in what they do where both sides changed it.
"""

from collections.abc import Callable

from statelog_schemas.errors import Conflict
from statelog_schemas.state import jsontext, pointer, type_tags
from statelog_schemas.state.diff import changed_spans
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING
from statelog_schemas.state.values import Path

# Both are called with a path and the three values there, of which any may be MISSING.
Opens = Callable[[Path, Json, Json, Json], bool]
Settle = Callable[[Path, Json, Json, Json], Json]

_SET = "$sl:set"


def _refuse(path: Path, *_: Json) -> Json:
    raise Conflict(f"Both changed {pointer.join(path) or 'the whole state'}.", path=pointer.join(path))


def _alike(_: Path, *sides: Json) -> bool:
    """Whether all are lists, all are objects, or all are sets."""
    shapes = {(type(side), type_tags.tag_of(side)) for side in sides}
    return shapes in ({(list, None)}, {(dict, None)}, {(dict, _SET)})


def merge(
    base: Json, ours: Json, theirs: Json, path: Path = (), settle: Settle = _refuse, opens: Opens = _alike
) -> Json:
    """The logged value with the changes of both sides.

    Where both changed a value, it is merged part by part if `opens` says so, and otherwise `settle`
    gives the result. By default that raises Conflict, with `path`. Two sides that wrote the same value
    have both changed it: each may have added 1 to a counter.
    """

    def merged(path: Path, base: Json, ours: Json, theirs: Json) -> Json:
        if jsontext.same(base, ours):
            return theirs
        if jsontext.same(base, theirs):
            return ours
        if not opens(path, base, ours, theirs):
            return settle(path, base, ours, theirs)
        if type(ours) is list:
            return _merge_lists(path, base, ours, theirs, merged)
        if type_tags.tag_of(ours) == _SET:
            return {_SET: sorted(merge_members(base[_SET], ours[_SET], theirs[_SET]), key=jsontext.canonical)}
        return _merge_objects(path, base if type_tags.is_object(base) else {}, ours, theirs, merged)

    return merged(path, base, ours, theirs)


def merge_members(base: list[Json], ours: list[Json], theirs: list[Json]) -> list[Json]:
    """Three lists taken as sets: what either side added is in, and what either removed is out."""
    old, left, right = ({jsontext.canonical(item): item for item in side} for side in (base, ours, theirs))
    return [item for key, item in (right | left).items() if key not in old or (key in left and key in right)]


def _merge_objects(path: Path, base: Json, ours: Json, theirs: Json, merge_part: Settle) -> Json:
    # The base's keys count too: one that both sides removed is an overlap, which `settle` may refuse.
    parts = {
        key: merge_part((*path, key), *(side.get(key, MISSING) for side in (base, ours, theirs)))
        for key in theirs | ours | base
    }
    return {key: value for key, value in parts.items() if value is not MISSING}


def _merge_lists(path: Path, base: Json, ours: Json, theirs: Json, merge_part: Settle) -> Json:
    our_items, our_insertions = _aligned(base, ours)
    their_items, their_insertions = _aligned(base, theirs)
    merged = []
    for position in range(len(base) + 1):
        merged += their_insertions.get(position, []) + our_insertions.get(position, [])
        if position < len(base):
            item = merge_part((*path, position), base[position], our_items[position], their_items[position])
            if item is not MISSING:
                merged.append(item)
    return merged


def _aligned(base: Json, side: Json) -> tuple[list[Json], dict[int, list[Json]]]:
    """What became of each item of `base`, and the items that were inserted before each position."""
    items, insertions = list(base), {}
    for start, end, new_start, new_end in changed_spans(base, side):
        if end - start == new_end - new_start:
            items[start:end] = side[new_start:new_end]
        else:
            # Guessing which item became which could edit the wrong one.
            items[start:end] = [MISSING] * (end - start)
            insertions[start] = side[new_start:new_end]
    return items, insertions
