"""The tagged forms of values that JSON cannot hold, such as {"$sl:decimal": "1.50"}."""

import base64
import datetime as dt
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NamedTuple, TypeVar
from uuid import UUID

from statelog_schemas.errors import InvalidInput
from statelog_schemas.state.jsontext import Json

PREFIX = "$sl:"
KEY_PREFIX = "$sl:key:"
CODEC_PREFIX = "$sl:codec:"

T = TypeVar("T")


@dataclass(frozen=True)
class Masked:
    """Stands where a secret was."""


@dataclass(frozen=True)
class Opaque:
    """A value whose codec is not registered in this process. It is logged again unchanged."""

    codec: str
    value: Any


MASKED: Json = {"$sl:masked": True}


class Codec(NamedTuple):
    tag: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def _write_time(value: dt.datetime | dt.time) -> str:
    """ISO 8601, followed by the zone's name and by the fold where there is one."""
    zone = getattr(value.tzinfo, "key", None)
    return value.isoformat() + (f"[{zone}]" if zone else "") + ("[fold]" if value.fold else "")


def _read_time(kind: type[dt.datetime] | type[dt.time], text: str) -> dt.datetime | dt.time:
    from zoneinfo import ZoneInfo

    stamp, *notes = text.replace("]", "").split("[")
    value = kind.fromisoformat(stamp)
    for note in notes:
        value = value.replace(fold=1) if note == "fold" else value.replace(tzinfo=ZoneInfo(note))
    return value


def _write_bytes(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _write_int(value: int) -> str:
    # Python refuses to convert very long integers to or from decimal text.
    return str(value) if value.bit_length() < 2000 else hex(value)


# Of int, float and str, only the values that JSON cannot carry are tagged.
SCALARS: dict[type, Codec] = {
    int: Codec("$sl:int", _write_int, lambda text: int(text, 0)),
    float: Codec("$sl:float", repr, float),
    str: Codec(
        "$sl:str",
        lambda text: text.encode("unicode_escape").decode(),
        lambda text: text.encode().decode("unicode_escape"),
    ),
    bytes: Codec("$sl:bytes", _write_bytes, base64.b64decode),
    bytearray: Codec("$sl:bytearray", _write_bytes, lambda text: bytearray(base64.b64decode(text))),
    dt.datetime: Codec("$sl:datetime", _write_time, lambda text: _read_time(dt.datetime, text)),
    dt.date: Codec("$sl:date", dt.date.isoformat, dt.date.fromisoformat),
    dt.time: Codec("$sl:time", _write_time, lambda text: _read_time(dt.time, text)),
    dt.timedelta: Codec(
        "$sl:timedelta",
        lambda span: f"{span.days} {span.seconds} {span.microseconds}",
        lambda text: dt.timedelta(*map(int, text.split())),
    ),
    Decimal: Codec("$sl:decimal", str, Decimal),
    UUID: Codec("$sl:uuid", str, UUID),
    Masked: Codec("$sl:masked", lambda _: True, lambda _: Masked()),
}
SCALAR_TAGS = {codec.tag: codec for codec in SCALARS.values()}

CODECS: dict[type, Codec] = {}
CODEC_TAGS: dict[str, Codec] = {}


def register_codec(
    kind: type[T], name: str, *, encode: Callable[[T], Any], decode: Callable[[Any], T]
) -> None:
    """Log values of your own type as whatever `encode` returns, under a name that never changes."""
    tag = CODEC_PREFIX + name
    if kind in SCALARS or kind in (dict, list, tuple, set, frozenset, bool, type(None)):
        raise InvalidInput(f"{kind.__name__} is logged exactly already, and cannot take a codec.")
    if any(codec.tag == tag and other is not kind for other, codec in CODECS.items()):
        raise InvalidInput(f"The codec name {name!r} is taken by another type.")
    CODECS[kind] = CODEC_TAGS[tag] = Codec(tag, encode, decode)


def tag_of(value: Json) -> str | None:
    """The tag of a logged value, or None if it is plain JSON."""
    if type(value) is dict and len(value) == 1:
        key: str = next(iter(value))
        if key.startswith(PREFIX) and not key.startswith(KEY_PREFIX):
            return key
    return None


def is_object(value: Json) -> bool:
    """Whether a logged value is a plain JSON object, rather than a tagged value or anything else."""
    return type(value) is dict and tag_of(value) is None
