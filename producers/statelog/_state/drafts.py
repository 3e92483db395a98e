"""The dicts and lists that a mutate() block changes.

A draft begins as a shallow copy of a view, and turns a child into a draft when the child is first
reached. So a block costs the containers that it touches, and nothing that it holds can write to the
logged state: what C code takes from a draft behind its back is a read-only view.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Self, SupportsIndex

from statelog._state.views import VIEWS, DictView, ListView, SetView, moved
from statelog_schemas.state import type_tags, values
from statelog_schemas.state.diff import Edit, Edits, shared_ends
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING
from statelog_schemas.state.values import Path

# heapq takes items from a list without calling its methods. A list of lists up to this long may be
# a heap, and so its items are drafted at once.
HEAP_ENTRY_LENGTH_MAX = 16


def draft_of(view: Any, logged: Json, edits: Edits) -> Any:
    """A value to change freely. Encoding it adds to `edits` which keys of its dicts were written."""
    if type(view) in VIEWS:
        return _draft(view, edits)
    return values.decode(logged)


def _draft(view: Any, edits: Edits) -> Any:
    if type(view) is SetView:
        return set(view)
    if type(view) is DictView:
        mapping = DictDraft(view)
        mapping._base, mapping._edits, mapping._written, mapping._removed = view, edits, {}, ()
        return mapping
    items = ListDraft(view)
    items._base, items._edits = view, edits
    for position in view._loose or ():
        if type(view[position]) not in VIEWS:
            list.__setitem__(items, position, values.decode(view._logged[position]))
    if len(view) == 1 or (view and type(view[0]) is ListView and len(view[0]) <= HEAP_ENTRY_LENGTH_MAX):
        items._draft_all()
    return items


class DictDraft(values.Logged, dict[Any, Any]):
    __slots__ = ("_base", "_edits", "_removed", "_stored_keys", "_written")
    _base: DictView
    _edits: Edits
    # The keys whose values may differ from the base's, in order, and those that left their place.
    _written: dict[Any, None]
    _removed: tuple[()] | dict[Any, None]
    # Set only once it is needed.
    _stored_keys: dict[Any, Any]

    def __getitem__(self, key: Any) -> Any:
        value = dict.__getitem__(self, key)
        if type(value) in VIEWS:
            value = self[key] = _draft(value, self._edits)
        elif (loose := self._base._loose) and key in loose and key not in self._written:
            value = self[key] = values.decode(self._base._logged[values.encode_key(self._stored_key(key))])
        return value

    def __setitem__(self, key: Any, value: Any) -> None:
        dict.__setitem__(self, key, value)
        self._written[key] = None

    def __delitem__(self, key: Any) -> None:
        dict.__delitem__(self, key)
        self._written.pop(key, None)
        self._removed = self._removed or {}
        self._removed[key] = None

    def __iter__(self) -> Iterator[Any]:
        # Defining this makes dict(draft), {**draft} and update() go through __getitem__.
        return dict.__iter__(self)

    def __or__(self, other: Any) -> Any:
        return {**self, **other} if isinstance(other, dict) else NotImplemented

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def __reduce_ex__(self, _: Any) -> Any:
        return dict, (), None, None, iter(self.items())

    def get(self, key: Any, default: Any = None, /) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: Any, default: Any = None, /) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def pop(self, key: Any, default: Any = MISSING, /) -> Any:
        if default is not MISSING and key not in self:
            return default
        value = self[key]
        del self[key]
        return value

    def popitem(self) -> tuple[Any, Any]:
        for key in reversed(self):
            return key, self.pop(key)
        return dict.popitem(self)

    def update(self, other: Any = (), /, **more: Any) -> None:
        for key, value in dict(other, **more).items():
            self[key] = value

    def clear(self) -> None:
        for key in list(self):
            del self[key]

    def copy(self) -> dict[Any, Any]:
        return dict(self)

    def values(self) -> Any:
        self._draft_all()
        return dict.values(self)

    def items(self) -> Any:
        self._draft_all()
        return dict.items(self)

    @classmethod
    def fromkeys(cls, keys: Iterable[Any], value: Any = None, /) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)

    def _stored_key(self, key: Any) -> Any:
        """It may be another than the one asked for, as 1 is for True."""
        if type(key) is str:
            return key
        if not hasattr(self, "_stored_keys"):
            self._stored_keys = {each: each for each in self._base}
        return self._stored_keys[key]

    def _draft_all(self) -> None:
        for key in self:
            self[key]

    def __logged__(self, path: Path) -> Json:
        before, written, removed = self._base._logged, self._written, self._removed
        values.check_depth(path)
        for key in (*written, *removed):
            if type(key) is not str or not key.isascii() or key.startswith(type_tags.PREFIX):
                return self._logged_key_by_key(path)
        changes = {}
        for key in written:
            old = before.get(key, MISSING)
            new = values.encode(dict.__getitem__(self, key), old, (*path, key))
            if new is not old or key in removed:
                changes[key] = new
        after = before
        if changes or removed:
            after = before.copy()
            for key in removed:
                after.pop(key, None)
            after.update(changes)
            self._edits[id(after)] = Edit(before, after, changes, removed)
        return moved(after, self._base._depth, path)

    def _logged_key_by_key(self, path: Path) -> Json:
        return values.encode_mapping(dict(dict.items(self)), self._base._logged, path)


class ListDraft(values.Logged, list[Any]):
    """Writes are not tracked: the items are compared with the base's by identity, at C speed."""

    __slots__ = ("_base", "_edits")
    _base: ListView
    _edits: Edits

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return [self[position] for position in range(*index.indices(len(self)))]
        item = list.__getitem__(self, index)
        if type(item) in VIEWS:
            item = self[index] = _draft(item, self._edits)
        return item

    def __iter__(self) -> Iterator[Any]:
        for position, item in enumerate(list.__iter__(self)):
            yield self[position] if type(item) in VIEWS else item

    def __reversed__(self) -> Iterator[Any]:
        for position in reversed(range(len(self))):
            if position >= len(self):
                return
            yield self[position]

    def __add__(self, other: Any) -> Any:
        return [*self, *other] if isinstance(other, list) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        # Declining lets `other += self` extend in place. The items are drafts by then.
        self._draft_all()
        return NotImplemented

    def __iadd__(self, other: Iterable[Any]) -> Self:  # type: ignore[misc]
        self.extend(other)
        return self

    def __mul__(self, count: SupportsIndex) -> list[Any]:
        return list(self) * count

    __rmul__ = __mul__

    def __imul__(self, count: SupportsIndex) -> Self:
        self[:] = self * count
        return self

    def __reduce_ex__(self, _: Any) -> Any:
        return list, (), None, iter(self)

    def extend(self, other: Iterable[Any], /) -> None:
        list.extend(self, list(other))

    def pop(self, index: SupportsIndex = -1, /) -> Any:
        item = list.pop(self, index)
        return _draft(item, self._edits) if type(item) in VIEWS else item

    def copy(self) -> list[Any]:
        return list(self)

    def _draft_all(self) -> None:
        for _ in self:
            pass

    def __logged__(self, path: Path) -> Json:
        base, before = self._base, self._base._logged
        values.check_depth(path)
        items = list.copy(self)
        start, kept = shared_ends(base, items)
        old_end = len(before) - kept
        known = dict(zip(map(id, base[start:old_end]), before[start:old_end], strict=True))
        middle = items[start : len(items) - kept]
        for position, item in enumerate(middle, start):
            if (new := known.get(id(item), MISSING)) is MISSING:
                old = before[position] if position < old_end else MISSING
                new = values.encode(item, old, (*path, position))
            middle[position - start] = new
        unchanged = len(items) == len(before) and shared_ends(middle, before[start:old_end])[0] == len(middle)
        return moved(before if unchanged else before[:start] + middle + before[old_end:], base._depth, path)
