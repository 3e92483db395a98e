"""Logged values as JSON text: writing, reading, exact equality and the state hash.

A logged value is a tree of plain JSON types, as values.encode() makes them. Versions of a state
share their unchanged parts, so nobody may change a logged value in place.
"""

import hashlib
import json
import math
from typing import Any

import orjson

from statelog_schemas.errors import InvalidInput

Json = Any

# The standard library's spelling of floats is fixed, while orjson's has changed between releases.
_CANONICAL = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, allow_nan=False, sort_keys=True, separators=(",", ":")
)


def dumps(value: Json) -> str:
    return orjson.dumps(value).decode()


def loads(text: str | bytes) -> Json:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        if "failed to allocate memory" not in error.msg:
            raise InvalidInput(f"Not JSON: {error}") from None
    # orjson 3.13 sizes its memory by the text's length, and takes too little for an indented text that
    # holds a long, dense list such as [0,1,0]. Trailing spaces make it take more.
    content = text.encode() if isinstance(text, str) else text
    try:
        return orjson.loads(content.ljust(2 * len(content)))
    except orjson.JSONDecodeError as error:
        raise InvalidInput(f"Not JSON: {error}") from None


def size(value: Json) -> int:
    """The length of the value's JSON text, in bytes."""
    return len(orjson.dumps(value))


def fingerprint(value: Json) -> bytes:
    """Bytes that are equal exactly when same() is true. For use in memory, not for storing."""
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS)


def same(left: Json, right: Json) -> bool:
    """Equality that tells 1, 1.0 and true apart, and 0.0 from -0.0. Key order does not count."""
    if left is right:
        return True
    kind = type(left)
    if kind is not type(right) or left != right:
        return False
    if kind is dict or kind is list:
        return orjson.dumps(left) == orjson.dumps(right) or fingerprint(left) == fingerprint(right)
    return kind is not float or math.copysign(1, left) == math.copysign(1, right)


def canonical(value: Json) -> bytes:
    return _CANONICAL.encode(value).encode()


def state_hash(value: Json) -> bytes:
    return hashlib.sha256(canonical(value)).digest()


def nests_deeper(value: Json, levels: int) -> bool:
    """Whether containers in the value are nested more than `levels` deep."""
    layer = [value] if type(value) in (dict, list) else []
    while layer and levels > 0:
        layer = [
            child
            for parent in layer
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        levels -= 1
    return bool(layer)
