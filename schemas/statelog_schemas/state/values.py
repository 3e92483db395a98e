"""Python values to and from their logged form.

JSON types stay plain JSON. Other types become tagged objects. A key that is not a string, or that
could be taken for a tag, becomes "$sl:key:" and the JSON text of its logged form, so that a dict
stays a dict and paths reach into it.
"""

import dataclasses
import math
import re
from collections import deque
from collections.abc import Mapping
from enum import Enum
from typing import Any

import orjson

from statelog_schemas.errors import InvalidInput, LimitExceeded, UnsupportedValue
from statelog_schemas.limits import STATE_DEPTH_MAX
from statelog_schemas.state import jsontext, pointer, type_tags
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

Path = tuple[str | int, ...]

_STRICT = orjson.OPT_PASSTHROUGH_SUBCLASS | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_DATACLASS
_TAG = re.compile(re.escape(type_tags.PREFIX.encode()))
_COLLECTIONS: dict[str, type] = {"$sl:tuple": tuple, "$sl:set": set, "$sl:frozenset": frozenset}
_DEQUE = "$sl:deque:"


class Logged:
    """The base of values that know their own logged form."""

    __slots__ = ()

    def __logged__(self, path: Path) -> Json:
        raise NotImplementedError


def encode(value: Any, like: Json = MISSING, path: Path = ()) -> Json:
    """Return a logged copy of the value, which shares nothing with it.

    Parts that are the same as in `like`, an earlier logged value, are shared with that instead.
    `path` is where the value lies in the state, for errors and for the limit on depth.
    """
    kind = type(value)
    if kind is str:
        if value.isascii() or _is_utf8(value):
            return value
    elif kind is int:
        if -(2**63) <= value < 2**64:
            return value
    elif kind is float:
        if math.isfinite(value):
            return value
    elif kind is bool or value is None:
        return value
    elif kind is dict or kind is list:
        return _encode_container(value, like, path)
    elif isinstance(value, Logged):
        return value.__logged__(path)
    return _encode_other(value, like, path)


def check_depth(path: Path) -> None:
    """Raise unless a container may lie at this path."""
    if len(path) >= STATE_DEPTH_MAX:
        raise _too_deep(path)


def encode_key(key: Any, path: Path = ()) -> str:
    if type(key) is str and not key.startswith(type_tags.PREFIX) and (key.isascii() or _is_utf8(key)):
        return key
    logged = encode(key, path=path)
    if type(logged) is str and not logged.startswith(type_tags.PREFIX):
        return logged
    if type(logged) is dict and not type_tags.tag_of(logged):
        raise _unsupported(key, path, "a key of type")
    return type_tags.KEY_PREFIX + jsontext.canonical(logged).decode()


def decode(logged: Json) -> Any:
    """Return the Python value of a logged one, which shares nothing with it."""
    if type(logged) is not dict and type(logged) is not list:
        return logged
    text = orjson.dumps(logged)
    if not _has_tag(text):
        return orjson.loads(text)
    try:
        return _decode(logged)
    except (ValueError, TypeError, ArithmeticError, AttributeError, LookupError) as error:
        raise InvalidInput(f"A tagged value cannot be decoded: {error}") from error


def decode_key(key: str) -> Any:
    return (
        decode(jsontext.loads(key[len(type_tags.KEY_PREFIX) :]))
        if key.startswith(type_tags.KEY_PREFIX)
        else key
    )


def _decode(logged: Json) -> Any:
    if type(logged) is list:
        return [_decode(item) for item in logged]
    if type(logged) is not dict:
        return logged
    if (tag := type_tags.tag_of(logged)) is None:
        return {decode_key(key): _decode(item) for key, item in logged.items()}
    content = _decode(logged[tag])
    if codec := type_tags.SCALAR_TAGS.get(tag) or type_tags.CODEC_TAGS.get(tag):
        return codec.decode(content)
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](content)
    if tag.startswith(_DEQUE):
        bound = tag.removeprefix(_DEQUE)
        return deque(content, int(bound) if bound else None)
    if tag.startswith(type_tags.CODEC_PREFIX):
        return type_tags.Opaque(tag.removeprefix(type_tags.CODEC_PREFIX), content)
    raise ValueError(f"the tag {tag!r} is unknown")


def _has_tag(text: bytes) -> bool:
    # Both searches go by the first byte, which is rare. `in` would stop at every colon.
    first = text.find(ord(type_tags.PREFIX[0]))
    return first >= 0 and _TAG.search(text, first) is not None


def _is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def plain_text(value: Any) -> bytes | None:
    """The value's JSON text, unless it plainly needs a tag. Tuples, NaN and UUIDs slip through."""
    try:
        text = orjson.dumps(value, option=_STRICT)
    except TypeError:
        return None
    # orjson writes an enum as its value, and so would hide one from its codec.
    hides_codec = type_tags.CODECS and any(issubclass(kind, Enum) for kind in type_tags.CODECS)
    return None if hides_codec or _has_tag(text) else text


def _equal(value: Any, logged: Json) -> bool:
    try:
        return bool(value == logged)
    except Exception:  # An array inside the value may refuse to be compared.
        return False


def _encode_container(value: Any, like: Json, path: Path) -> Json:
    # Whatever slips through plain_text is unequal to its JSON, so each shortcut checks both.
    if type(like) is type(value) and like:
        if _equal(value, like) and plain_text(value) == orjson.dumps(like):
            return like
    elif (text := plain_text(value)) is not None and _equal(value, copy := orjson.loads(text)):
        room = STATE_DEPTH_MAX - len(path)
        if len(text) > 2 * room and jsontext.nests_deeper(copy, room):
            raise _too_deep(path)
        return copy
    return encode_mapping(value, like, path) if type(value) is dict else _encode_items(value, like, path)


def encode_mapping(value: Mapping[Any, Any], like: Json, path: Path) -> Json:
    check_depth(path)
    earlier = like if type(like) is dict else {}
    logged = {}
    for key, item in value.items():
        name = encode_key(key, path)
        if name in logged:
            raise UnsupportedValue(f"Two keys at {_where(path)} are both logged as {name!r}.", path=_at(path))
        logged[name] = encode(item, earlier.get(name, MISSING), (*path, name))
    return logged


def _encode_items(value: Any, like: Json, path: Path) -> list[Json]:
    check_depth(path)
    earlier = like if type(like) is list else []
    return [
        encode(item, earlier[position] if position < len(earlier) else MISSING, (*path, position))
        for position, item in enumerate(value)
    ]


def _encode_other(value: Any, like: Json, path: Path) -> Json:
    kind = type(value)
    if codec := type_tags.SCALARS.get(kind):
        return {codec.tag: codec.encode(value)}
    if codec := next((type_tags.CODECS[base] for base in kind.__mro__ if base in type_tags.CODECS), None):
        return _encode_coded(codec.tag, codec.encode(value), like, path)
    if kind is type_tags.Opaque:
        return _encode_coded(type_tags.CODEC_PREFIX + value.codec, value.value, like, path)
    if isinstance(value, Enum):
        return encode(value.value, like, path)
    if isinstance(value, tuple | deque):
        tag = "$sl:tuple" if isinstance(value, tuple) else f"{_DEQUE}{value.maxlen}".removesuffix("None")
        return {tag: _encode_items(value, pointer.lookup(like, [tag]), path)}
    if isinstance(value, set | frozenset):
        tag = "$sl:set" if isinstance(value, set) else "$sl:frozenset"
        items = _encode_items(value, MISSING, path)
        for member, item in zip(value, items, strict=True):
            if type(item) is dict and not type_tags.tag_of(item):
                raise _unsupported(member, path, "a set member of type")
        return {tag: sorted(items, key=jsontext.canonical)}
    if isinstance(value, Mapping):
        return encode_mapping(value, like, path)
    if isinstance(value, list):
        return _encode_items(value, like, path)
    if (fields := _fields(value)) is not None:
        return encode_mapping(fields, like, path)
    if isinstance(value, str):
        return encode(str.__str__(value))
    if isinstance(value, int):
        return encode(int(value))
    if isinstance(value, float):
        return encode(float(value))
    raise _unsupported(value, path, "a value of type")


def _encode_coded(tag: str, content: Any, like: Json, path: Path) -> Json:
    check_depth(path)
    return {tag: encode(content, pointer.lookup(like, [tag]), (*path, tag))}


def _fields(value: Any) -> dict[str, Any] | None:
    """The fields of a dataclass or of a pydantic model."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if hasattr(type(value), "__pydantic_fields_set__"):
        return dict(iter(value))
    return None


def _at(path: Path) -> str:
    return pointer.join(path)


def _where(path: Path) -> str:
    return _at(path) or "the root"


def _unsupported(value: Any, path: Path, what: str) -> UnsupportedValue:
    return UnsupportedValue(
        f"Cannot log {what} {type(value).__qualname__} at {_where(path)}. "
        "Convert it, or call statelog.register_codec() for its type.",
        path=_at(path),
    )


def _too_deep(path: Path) -> LimitExceeded:
    return LimitExceeded(
        f"The value at {_where(path[:8])} is nested more than {STATE_DEPTH_MAX} deep, or contains itself.",
        path=_at(path),
    )
