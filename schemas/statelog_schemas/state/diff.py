"""The ops that turn one logged state into another, as few and as small as can be found cheaply."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import compress, count
from operator import is_not
from typing import Any, NamedTuple

from statelog_schemas.state import type_tags
from statelog_schemas.state.jsontext import Json, dumps, fingerprint, same
from statelog_schemas.state.matching import Span, unmatched_spans
from statelog_schemas.state.ops import Op
from statelog_schemas.state.pointer import MISSING, escape

# A shorter string is replaced whole, so that a reader of the log sees both of its values.
APPEND_LENGTH_MIN = 64
# A list of scalars that needs more ops than this, and than half its length, is replaced whole.
SCALAR_OPS_MAX = 16
# Matching lists takes a step for each pair of equal items, which is quadratic where items repeat.
EQUAL_PAIRS_MAX = 200_000


class Edit(NamedTuple):
    """`after` is a copy of the dict `before`, with some keys removed and then some written."""

    before: Json
    after: Json
    written: Collection[str]
    removed: Collection[str]


# By the id of `after`.
Edits = dict[int, Edit]


def diff_ops(
    before: Json, after: Json, path: str = "", *, portable: bool = False, edits: Edits | None = None
) -> list[Op]:
    """Parts that the two states share cost nothing, and `edits` spare the search through wide dicts.

    With `portable`, the ops fit RFC 6902: none edits a string or reaches into a tagged value.
    """
    differ = _Differ(portable, edits or {})
    differ.value(before, after, path)
    return differ.ops


class _Differ:
    def __init__(self, portable: bool, edits: Edits) -> None:
        self.portable = portable
        self.edits = edits
        self.ops: list[Op] = []

    def value(self, before: Json, after: Json, path: str) -> None:
        kind = type(before) if type(before) is type(after) else None
        if kind is dict and (edit := self.edits.get(id(after))) and edit.before is before:
            self._dict(before, after, path, {**dict.fromkeys(edit.removed), **dict.fromkeys(edit.written)})
            return
        if same(before, after):
            return
        if kind is dict and self._can_enter(before, after):
            self._dict(before, after, path, _differing_keys(before, after))
        elif kind is list:
            self._list(before, after, path)
        elif kind is str and not self.portable and (op := _text_edit(before, after, path)):
            self.ops.append(op)
        else:
            self.ops.append(Op("replace", path, dumps(before), dumps(after)))

    def _can_enter(self, before: Json, after: Json) -> bool:
        tag = type_tags.tag_of(before)
        if tag != type_tags.tag_of(after):
            return False
        return tag is None or not (self.portable or tag in type_tags.SCALAR_TAGS)

    def _dict(
        self, before: dict[str, Json], after: dict[str, Json], path: str, keys: Collection[str]
    ) -> None:
        for key in keys:
            old, new = before.get(key, MISSING), after.get(key, MISSING)
            if old is new:
                continue
            if new is MISSING:
                self.ops.append(Op("remove", f"{path}/{escape(key)}", dumps(old), ""))
            elif old is MISSING:
                self.ops.append(Op("add", f"{path}/{escape(key)}", "", dumps(new)))
            else:
                self.value(old, new, f"{path}/{escape(key)}")

    def _list(self, before: list[Json], after: list[Json], path: str) -> None:
        start = len(self.ops)
        for old_start, old_end, new_start, new_end in changed_spans(before, after):
            self._span(before[old_start:old_end], after[new_start:new_end], path, new_start)
        scattered = len(self.ops) - start > max(SCALAR_OPS_MAX, max(len(before), len(after)) // 2)
        if scattered and not any(type(item) in (dict, list) for item in (*before, *after)):
            self.ops[start:] = [Op("replace", path, dumps(before), dumps(after))]

    def _span(self, old: list[Json], new: list[Json], path: str, position: int) -> None:
        """Turn the items `old`, which now begin at `position`, into `new`."""
        paired = min(len(old), len(new))
        if len(old) != len(new) and paired and _likeness(old[-1], new[-1]) > _likeness(old[0], new[0]):
            self._span(old[:-paired], new[:-paired], path, position)
            position += len(new) - paired
            old, new = old[-paired:], new[-paired:]
        for offset in range(paired):
            self.value(old[offset], new[offset], f"{path}/{position + offset}")
        for offset in reversed(range(paired, len(old))):
            self.ops.append(Op("remove", f"{path}/{position + offset}", dumps(old[offset]), ""))
        for offset in range(paired, len(new)):
            self.ops.append(Op("add", f"{path}/{position + offset}", "", dumps(new[offset])))


def _differing_keys(before: dict[str, Json], after: dict[str, Json]) -> Collection[str]:
    """At least the keys whose values are not the very same objects."""
    if len(before) > SCALAR_OPS_MAX and [*before] == [*after]:
        return [*compress(before, map(is_not, before.values(), after.values()))]
    return before | after


def _text_edit(before: str, after: str, path: str) -> Op | None:
    if len(before) >= APPEND_LENGTH_MIN and after.startswith(before):
        return Op("append", path, "", dumps(after[len(before) :]))
    if len(after) >= APPEND_LENGTH_MIN and before.startswith(after):
        return Op("trim", path, dumps(before[len(after) :]), "")
    return None


def _likeness(old: Json, new: Json) -> int:
    if type(old) is not dict or type(new) is not dict:
        return 0
    return sum(key in new and new[key] == item for key, item in old.items())


def shared_ends(before: Sequence[Any], after: Sequence[Any]) -> tuple[int, int]:
    """How many items at the start of two lists are the very same objects, and how many more at the end."""
    shorter = min(len(before), len(after))
    start = next(compress(count(), map(is_not, before, after)), shorter)
    if start == shorter:
        return start, 0
    end = next(compress(count(), map(is_not, reversed(before), reversed(after))), shorter)
    return start, min(end, shorter - start)


def changed_spans(before: Sequence[Json], after: Sequence[Json]) -> Iterator[Span]:
    """The stretches in which two lists differ, as (start, end) in `before` and then in `after`."""
    start, kept = shared_ends(before, after)
    old_end, new_end = len(before) - kept, len(after) - kept
    while start < old_end and start < new_end and same(before[start], after[start]):
        start += 1
    while start < old_end and start < new_end and same(before[old_end - 1], after[new_end - 1]):
        old_end -= 1
        new_end -= 1
    if start in (old_end, new_end) or old_end == new_end == start + 1:
        yield start, old_end, start, new_end
        return
    old_items = [fingerprint(item) for item in before[start:old_end]]
    new_items = [fingerprint(item) for item in after[start:new_end]]
    for a, b, c, d in _match(old_items, new_items):
        yield start + a, start + b, start + c, start + d


def _match(old: list[bytes], new: list[bytes]) -> list[Span]:
    if dropped := _slide(old, new):
        return [(0, dropped, 0, 0), (len(old), len(old), len(old) - dropped, len(new))]
    counts = Counter(old)
    if sum(counts[item] for item in new) > EQUAL_PAIRS_MAX + len(new):
        return [(0, len(old), 0, len(new))]
    return unmatched_spans(old, new)


def _slide(old: list[bytes], new: list[bytes]) -> int:
    """How many items a sliding window dropped from its front, or 0 if that is not what happened."""
    for dropped in range(1, min(len(old) // 2, SCALAR_OPS_MAX) + 1):
        if old[dropped] == new[0] and old[dropped:] == new[: len(old) - dropped]:
            return dropped
    return 0
