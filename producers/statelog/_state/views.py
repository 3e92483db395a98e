"""A logged state as Python values that refuse writes.

Views are real dicts, lists and sets, so C code such as orjson and pydantic reads them rightly. Each
knows the logged value that it shows, and a new version's view shares the parts that did not change.
Values that cannot be made read-only, such as an array from a codec, are "loose": every reader gets
a copy of its own.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

from statelog.errors import ReadOnlyState
from statelog_schemas.limits import STATE_DEPTH_MAX
from statelog_schemas.state import jsontext, type_tags, values
from statelog_schemas.state.diff import Edits, shared_ends
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

_IMMUTABLE_TAGS = frozenset(type_tags.SCALAR_TAGS) - {"$sl:bytearray"}


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ReadOnlyState("agent.state is read-only. Change it inside `with agent.mutate() as state:`.")


class _View(values.Logged):
    __slots__ = ()
    _logged: Json
    _depth: int

    def __logged__(self, path: values.Path) -> Json:
        return moved(self._logged, self._depth, path)

    def __reduce_ex__(self, _: Any) -> Any:
        return values.decode, (self._logged,)

    def __deepcopy__(self, _: Any) -> Any:
        return values.decode(self._logged)


class DictView(_View, dict[Any, Any]):
    # `_loose` has the keys, or positions, under which a loose value lies at any depth.
    __slots__ = ("_depth", "_logged", "_loose")
    _loose: set[Any] | None

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse


class ListView(_View, list[Any]):
    __slots__ = ("_depth", "_logged", "_loose")
    _loose: set[int] | None

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse


class SetView(_View, set[Any]):
    __slots__ = ("_depth", "_logged")

    __iand__ = __ior__ = __isub__ = __ixor__ = add = clear = discard = pop = remove = update = _refuse
    difference_update = intersection_update = symmetric_difference_update = _refuse

    def __repr__(self) -> str:
        return repr(set(self))

    def copy(self) -> set[Any]:
        return set(self)


VIEWS = frozenset({DictView, ListView, SetView})


def moved(logged: Json, depth: int, path: values.Path) -> Json:
    """A logged value that was within the limit at `depth`, checked for its new place."""
    if len(path) > depth and jsontext.nests_deeper(logged, STATE_DEPTH_MAX - len(path)):
        return values.encode(values.decode(logged), path=path)
    return logged


def view_of(logged: Json, earlier: Any = None, edits: Edits | None = None, depth: int = 0) -> Any:
    """The view of a logged value, which shares what it can with an `earlier` view of the same place."""
    kind = type(logged)
    if kind is not dict and kind is not list:
        return logged
    if type(earlier) in VIEWS and earlier._logged is logged:
        return earlier
    view: Any
    if kind is list:
        view = _list_view(logged, earlier if type(earlier) is ListView else None, edits, depth + 1)
    elif len(logged) != 1 or (tag := type_tags.tag_of(logged)) is None:
        view = _dict_view(logged, earlier if type(earlier) is DictView else None, edits, depth + 1)
    elif tag == "$sl:set" and all(map(_is_immutable, logged[tag])):
        view = SetView(values.decode(logged[tag]))
    else:
        return values.decode(logged)
    view._logged, view._depth = logged, depth
    return view


def handed_out(view: Any, logged: Json) -> Any:
    """The view with copies of its loose values, so that no write to one shows in the next reader's."""
    if not is_loose(view, logged):
        return view
    if type(view) not in VIEWS:
        return values.decode(logged)
    copy = type(view)(view)
    copy._logged, copy._depth, copy._loose = logged, view._depth, view._loose
    plain: Any = type(logged)
    for key in view._loose:
        part = logged[key if plain is list else values.encode_key(key)]
        plain.__setitem__(copy, key, handed_out(view[key], part))
    return copy


def is_loose(view: Any, logged: Json) -> bool:
    kind = type(view)
    if kind is DictView or kind is ListView:
        return bool(view._loose)
    return view is not logged and kind is not SetView and not _is_immutable(logged)


def _is_immutable(logged: Json) -> bool:
    if type(logged) is not dict:
        return type(logged) is not list
    tag = type_tags.tag_of(logged)
    if tag in ("$sl:tuple", "$sl:frozenset"):
        return all(map(_is_immutable, logged[tag]))
    return tag in _IMMUTABLE_TAGS


def _dict_view(logged: Json, earlier: DictView | None, edits: Edits | None, depth: int) -> DictView:
    edit = edits.get(id(logged)) if edits else None
    names: Iterable[str]
    if edit and earlier is not None and edit.before is earlier._logged:
        view, names = DictView(earlier), edit.written
        loose = earlier._loose and earlier._loose.difference(edit.removed, edit.written)
        for name in edit.removed:
            dict.pop(view, name, None)
    else:
        view, names, loose = DictView(), logged, None
    for name in names:
        key = values.decode_key(name) if name.startswith(type_tags.KEY_PREFIX) else name
        item = part = logged[name]
        if type(part) is dict or type(part) is list:
            item = view_of(part, earlier.get(key) if earlier else None, edits, depth)
            if is_loose(item, part):
                loose = loose or set()
                loose.add(key)
        dict.__setitem__(view, key, item)
    view._loose = loose
    return view


def _list_view(logged: Json, earlier: ListView | None, edits: Edits | None, depth: int) -> ListView:
    before, shown = (earlier._logged, earlier) if earlier is not None else ([], ListView())
    start, kept = shared_ends(before, logged)
    old_end, new_end = len(before) - kept, len(logged) - kept
    loose = set()
    if earlier is not None and earlier._loose:
        shift = new_end - old_end
        loose = {at if at < start else at + shift for at in earlier._loose if not start <= at < old_end}
    known = dict(zip(map(id, before[start:old_end]), shown[start:old_end], strict=True))
    middle = logged[start:new_end]
    for position, part in enumerate(middle, start):
        if type(part) is dict or type(part) is list:
            # Popped, so that no two places share a loose value.
            if (item := known.pop(id(part), MISSING)) is MISSING:
                item = view_of(part, shown[position] if position < old_end else None, edits, depth)
            if is_loose(item, part):
                loose.add(position)
            middle[position - start] = item
    view = ListView(shown[:start] + middle + shown[old_end:])
    view._loose = loose or None
    return view
