"""Logged values as JSON text: writing, reading, exact equality and the state hash.

A logged value is a tree of plain JSON types, as values.encode() makes them. Versions of a state
share their unchanged parts, so nobody may change a logged value in place.
"""

import gc
import hashlib
import json
import math
import re
from contextlib import suppress
from typing import Any

import orjson

from statelog_schemas.errors import InvalidInput

Json = Any

# The standard library's spelling of floats is fixed, while orjson's has changed between releases.
_CANONICAL = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, allow_nan=False, sort_keys=True, separators=(",", ":")
)
# Today the two differ only below 0.0001, where orjson writes 0.00001 and 1.5e-7. These find such numbers.
_SMALL_FRACTION, _SMALL_EXPONENT = b"0.0000", re.compile(rb"-(?<=[0-9]e-)[0-9]+(?:[]}]|,(?! )|$)")
_PROBES = [0.0, -0.0, 0.0001, 1.0, 123.456, 9999999999999998.0, 1e16, -1.5e22, 1e100, "\0\x7f\u2028/"]
# False under a release of orjson that spells otherwise, which then makes no canonical text.
_ORJSON_AGREES = orjson.dumps(_PROBES) == _CANONICAL.encode(_PROBES).encode() and all(
    _SMALL_FRACTION in text or _SMALL_EXPONENT.search(text)
    for text in map(orjson.dumps, (9.9e-5, 1e-6, 1.5e-7, 1e-10, 5e-324))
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


def is_written_as(value: Json, text: str) -> bool:
    return orjson.dumps(value) == text.encode()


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
    """The one text of a value, which is what gets hashed. The quicker orjson writes it where it can."""
    with suppress(TypeError):
        text = fingerprint(value)
        if _ORJSON_AGREES and _SMALL_FRACTION not in text and not _SMALL_EXPONENT.search(text):
            return text
    return _CANONICAL.encode(value).encode()


def state_hash(value: Json) -> bytes:
    return hashlib.sha256(canonical(value)).digest()


def nests_deeper(value: Json, levels: int) -> bool:
    """Whether containers in the value are nested more than `levels` deep."""
    layer = [value]
    while layer and levels > 0:
        # The items of each list and the values of each dict, without a step of Python's for each.
        layer, levels = gc.get_referents(*layer), levels - 1
    return any(type(each) in (dict, list) for each in layer)
