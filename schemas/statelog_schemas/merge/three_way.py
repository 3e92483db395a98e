"""Carrying a change over to a state that has moved on since."""

from collections.abc import Callable

from statelog_schemas.errors import Conflict
from statelog_schemas.state import jsontext, pointer, type_tags
from statelog_schemas.state.diff import changed_spans
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING
from statelog_schemas.state.values import Path

Settle = Callable[[Path, Json, Json, Json], Json]


def _refuse(path: Path, *_: Json) -> Json:
    raise Conflict(f"Both changed {pointer.join(path) or 'the whole state'}.", path=pointer.join(path))


def rebase(base: Json, ours: Json, theirs: Json, path: Path = (), settle: Settle = _refuse) -> Json:
    """The logged state with the changes of both sides. Where they overlap, `settle` gives the value.

    By default it raises Conflict, with `path`. Two sides that wrote the same value overlap too: each
    may have added 1 to a counter.
    """
    if jsontext.same(base, ours):
        return theirs
    if jsontext.same(base, theirs):
        return ours
    if type(base) is type(ours) is type(theirs) is list:
        return _rebase_list(base, ours, theirs, path, settle)
    if type(base) is type(ours) is type(theirs) is dict:
        kinds = {type_tags.tag_of(side) for side in (base, ours, theirs)}
        if kinds == {None}:
            return _rebase_dict(base, ours, theirs, path, settle)
        if kinds == {"$sl:set"}:
            return {"$sl:set": _rebase_set(*(side["$sl:set"] for side in (base, ours, theirs)))}
    return settle(path, base, ours, theirs)


def _rebase_dict(base: Json, ours: Json, theirs: Json, path: Path, settle: Settle) -> Json:
    merged = {}
    for key in theirs | ours | base:
        old, left, right = (side.get(key, MISSING) for side in (base, ours, theirs))
        if (value := rebase(old, left, right, (*path, key), settle)) is not MISSING:
            merged[key] = value
    return merged


def _rebase_set(base: Json, ours: Json, theirs: Json) -> Json:
    old, left, right = ({jsontext.canonical(item): item for item in side} for side in (base, ours, theirs))
    members = left | right
    return [members[key] for key in sorted(members) if key not in old or (key in left and key in right)]


def _rebase_list(base: Json, ours: Json, theirs: Json, path: Path, settle: Settle) -> Json:
    our_items, our_insertions = _aligned(base, ours)
    their_items, their_insertions = _aligned(base, theirs)
    merged = []
    for position in range(len(base) + 1):
        merged += their_insertions.get(position, []) + our_insertions.get(position, [])
        if position < len(base):
            item = rebase(
                base[position], our_items[position], their_items[position], (*path, position), settle
            )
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
