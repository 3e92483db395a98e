"""Giving plain values the dataclasses and pydantic models that their annotations name.

Objects are filled in directly. Their validators and __post_init__ ran when they were first made,
and running them again could change what was logged.
"""

import dataclasses
import types
import typing
from collections import Counter, OrderedDict, abc, defaultdict, deque
from enum import Enum
from functools import lru_cache
from typing import Annotated, Any, Literal, get_args, get_origin

from statelog.errors import InvalidState
from statelog_schemas.state import pointer, type_tags
from statelog_schemas.state.values import Path


def is_model(kind: Any) -> bool:
    return isinstance(kind, type) and (dataclasses.is_dataclass(kind) or _is_pydantic(kind))


def restore(hint: Any, value: Any, path: Path = ()) -> Any:
    """The value as the type that `hint` names. Raises InvalidState if its fields do not fit."""
    kind, arguments = get_origin(hint) or hint, get_args(hint)
    if value is None or isinstance(value, type_tags.Masked):
        return value
    if kind is Annotated:
        return restore(arguments[0], value, path)
    if kind in (typing.Union, types.UnionType):
        return _restore_union(arguments, value, path)
    if kind is Literal:
        return next((each for each in arguments if isinstance(each, Enum) and each.value == value), value)
    if not isinstance(kind, type):
        return value
    if is_model(kind):
        return value if isinstance(value, kind) else _restore_model(kind, value, path)
    if issubclass(kind, Enum):
        try:
            return kind(value)
        except ValueError:
            raise _misfit(kind, path, f"it has no member {value!r}") from None
    if type(value) is dict:
        return _restore_dict(kind, arguments, value, path)
    if type(value) is tuple and hasattr(kind, "_fields"):
        return _restore_named_tuple(kind, value, path)
    if type(value) is tuple and kind is tuple and arguments and arguments[-1] is not ...:
        return tuple(_restore_each(kind, arguments, value, path))
    if type(value) in (list, tuple, set, frozenset, deque) and arguments:
        items = _restore_each(kind, arguments[:1] * len(value), value, path)
        return deque(items, value.maxlen) if type(value) is deque else type(value)(items)
    return value


def _restore_named_tuple(kind: Any, value: tuple[Any, ...], path: Path) -> Any:
    return kind(*_restore_each(kind, [_hints(kind).get(name) for name in kind._fields], value, path))


def _restore_each(kind: type, hints: abc.Sequence[Any], items: abc.Collection[Any], path: Path) -> list[Any]:
    if len(hints) != len(items):
        raise _misfit(kind, path, f"it has {len(items)} items")
    return [restore(hints[position], item, (*path, position)) for position, item in enumerate(items)]


def _restore_dict(kind: type, arguments: tuple[Any, ...], value: dict[Any, Any], path: Path) -> Any:
    if typing.is_typeddict(kind):
        return {key: restore(_hints(kind).get(key), item, (*path, key)) for key, item in value.items()}
    key_hint, item_hint = (*arguments, None, None)[:2]
    items = {
        restore(key_hint, key, path): restore(item_hint, item, (*path, key)) for key, item in value.items()
    }
    if kind is defaultdict:
        factory = get_origin(item_hint) or item_hint
        return defaultdict(factory if isinstance(factory, type) else None, items)
    return kind(items) if kind in (Counter, OrderedDict) else items


def _restore_union(options: tuple[Any, ...], value: Any, path: Path) -> Any:
    """The first option that the value fits. Models are told apart by their fields and Literal values."""
    options = tuple(option for option in options if option is not types.NoneType)
    if len(options) == 1:
        return restore(options[0], value, path)
    for option in sorted(options, key=lambda option: not _has_fields_of(option, value)):
        kind = get_origin(option) or option
        if kind is type(value):
            return restore(option, value, path)
        try:
            if (restored := restore(option, value, path)) is not value:
                return restored
        except InvalidState:
            continue
    return value


def _has_fields_of(kind: Any, value: Any) -> bool:
    if not is_model(kind) or type(value) is not dict or value.keys() != (fields := _fields(kind)).keys():
        return False
    literals = {name: get_args(hint) for name, hint in fields.items() if get_origin(hint) is Literal}
    return all(restore(fields[name], value[name]) in allowed for name, allowed in literals.items())


def _restore_model(kind: Any, value: Any, path: Path) -> Any:
    if getattr(kind, "__pydantic_root_model__", False) and type(value) is not dict:
        value = {"root": value}
    if type(value) is not dict:
        raise _misfit(kind, path, f"it is a {type(value).__name__}")
    hints = _fields(kind)
    open_ended = _is_pydantic(kind) and kind.model_config.get("extra") == "allow"
    if not open_ended and (unknown := [name for name in value if name not in hints]):
        raise _misfit(kind, path, f"the type has no field {unknown[0]!r}")
    given = {name: restore(hints.get(name), item, (*path, name)) for name, item in value.items()}
    if _is_pydantic(kind):
        missing = [
            name for name, field in kind.model_fields.items() if field.is_required() and name not in given
        ]
        if missing:
            raise _misfit(kind, path, f"the field {missing[0]!r} is missing")
        return kind.model_construct(**given)
    made = object.__new__(kind)
    for field in dataclasses.fields(kind):
        if field.name in given:
            object.__setattr__(made, field.name, given[field.name])
        elif field.default is not dataclasses.MISSING:
            object.__setattr__(made, field.name, field.default)
        elif field.default_factory is not dataclasses.MISSING:
            object.__setattr__(made, field.name, field.default_factory())
        elif field.init:
            raise _misfit(kind, path, f"the field {field.name!r} is missing")
    return made


def _is_pydantic(kind: type) -> bool:
    return hasattr(kind, "model_construct")


def _fields(kind: Any) -> dict[str, Any]:
    if _is_pydantic(kind):
        return {name: field.annotation for name, field in kind.model_fields.items()}
    return {field.name: _hints(kind).get(field.name) for field in dataclasses.fields(kind)}


@lru_cache(maxsize=512)
def _hints(kind: type) -> dict[str, Any]:
    try:
        return typing.get_type_hints(kind, localns={kind.__name__: kind})
    except NameError as error:
        raise InvalidState(
            f"The annotations of {kind.__name__} cannot be resolved ({error}). Define its types in a module."
        ) from None


def _misfit(kind: type, path: Path, why: str) -> InvalidState:
    where = pointer.join(path)
    return InvalidState(
        f"The value at {where or 'the root'} is no {kind.__name__}: {why}. "
        "If the type has changed, register a migration.",
        path=where,
    )
