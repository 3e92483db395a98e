"""Shared resources: what a record wrote to an agent's copy, and which writes conflict."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from statelog_schemas.record import Record
from statelog_schemas.record.chain import Head
from statelog_schemas.record.clocks import Stamp
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING, Tokens
from statelog_schemas.state.type_tags import is_object
from statelog_schemas.times import format_us

# Keys of a merge record's `ext`: the resource, the writes that it took in, and the latest write of
# each replica that the copy now holds.
RESOURCE, WRITES, SEEN = "resource", "writes", "seen"

IsWhole = Callable[[Tokens], bool]


class PathChange(NamedTuple):
    """The path starts at the resource. `old` and `new` are logged values, or MISSING."""

    path: Tokens
    old: Json
    new: Json


class Write(NamedTuple):
    """One record's changes to a copy. A declaration has one change, which brings the whole first value."""

    stamp: Stamp
    time_us: int
    changes: list[PathChange]
    declares: bool = False


def _changes(old: Json, new: Json, path: Tokens, whole: IsWhole | None) -> Iterator[PathChange]:
    """Objects are opened. A list or a set is one value, since an edit may move all of its items."""
    if old is new:
        return
    if is_object(old) and is_object(new) and not (whole and whole(path)):
        for key in old | new:
            if (before := old.get(key, MISSING)) is not (after := new.get(key, MISSING)):
                yield from _changes(before, after, (*path, key), whole)
    elif not jsontext.same(old, new):
        yield PathChange(path, old, new)


def copy_of(head: Head, resource: str) -> Json:
    return pointer.lookup(head.state, pointer.parse(head.base.resources[resource]))


def write_of(
    agent_id: str, resource: str, before: Head | None, after: Head, whole: IsWhole | None = None
) -> Write | None:
    """The write between two consecutive heads, if any. Do not ask for a merge of this resource."""
    if resource not in after.base.resources:
        return None
    stamp, value = Stamp(agent_id, after.version, after.clock), copy_of(after, resource)
    if before is None or resource not in before.base.resources:
        return Write(stamp, after.time_us, [PathChange((), MISSING, value)], declares=True)
    changes = list(_changes(copy_of(before, resource), value, (), whole))
    return Write(stamp, after.time_us, changes) if changes else None


def merges(record: Record, resource: str) -> bool:
    return record.kind == "merge" and record.ext.get(RESOURCE) == resource


def concurrent(one: Stamp, other: Stamp) -> bool:
    return not (one.has_seen(other.agent_id, other.version) or other.has_seen(one.agent_id, one.version))


def overlap(one: Write, other: Write) -> tuple[PathChange, PathChange] | None:
    """The first change of each at one path, or with one path inside the other."""
    for ours in one.changes:
        for theirs in other.changes:
            if ours.path[: len(theirs.path)] == theirs.path[: len(ours.path)]:
                return ours, theirs
    return None


def shown(write: Write, change: PathChange) -> dict[str, Json]:
    """One side of a conflict."""
    values = {
        name: value for name, value in (("old", change.old), ("new", change.new)) if value is not MISSING
    }
    place = {"agent_id": write.stamp.agent_id, "version": write.stamp.version}
    return {**place, "time": format_us(write.time_us), "path": pointer.join(change.path), **values}


def changes_json(changes: list[PathChange]) -> list[Json]:
    """A value is in a list of one, which is empty if it is MISSING."""
    return [
        [list(path), *([] if each is MISSING else [each] for each in values)] for path, *values in changes
    ]


def changes_of(listed: list[Json]) -> list[PathChange]:
    return [PathChange(tuple(path), (*old, MISSING)[0], (*new, MISSING)[0]) for path, old, new in listed]
