"""Reads the commonest records in half of fastavro's time, which is the largest cost of a sink.

It takes only a well-formed body with no anchor and nothing in `ext`, `clock` or `parents`. Everything
else is left to fastavro, which stays the definition: a fuzz test holds the two to the same answers.
"""

from typing import Any

# The start of a message in the one form of the schema that this module can read.
HEADER = bytes.fromhex("c301 c65eae779b1c5328")

Fields = tuple[Any, ...]

_FLAGS = {b"\0\0": (False, False), b"\1\0": (True, False), b"\0\1": (False, True), b"\1\1": (True, True)}


def _long(body: bytes, at: int) -> tuple[int, int]:
    """A number that is not negative, and where it ends."""
    value = shift = 0
    while (byte := body[at]) > 127 and shift < 56:
        value |= (byte & 127) << shift
        shift += 7
        at += 1
    value |= byte << shift
    if value & 1 or byte > 127:
        raise ValueError
    return value >> 1, at + 1


def _texts(body: bytes, at: int, count: int, found: list[Any]) -> int:
    while count:
        count -= 1
        size = body[at]
        if size & 129:
            size, start = _long(body, at)
            at = start + size
        else:
            start = at + 1
            at = start + (size >> 1)
        found.append(body[start:at].decode())
    return at


def usual_fields(body: bytes, at: int, op_names: tuple[str, ...]) -> Fields | None:
    """The fields of the Mutation that begins at `at`, or None if it is not one of the usual."""
    try:
        if body[at] != 2:
            return None
        head: list[Any] = []
        version, at = _long(body, _texts(body, at + 1, 2, head))
        time_us, at = _long(body, _texts(body, at, 1, head))
        flags, kind = _FLAGS[body[at : at + 2]], body[at + 2]
        at = _texts(body, at + 3, 1, head)
        has_cause = body[at]
        at = _texts(body, at + 1, 7 if has_cause else 2, head)
        tags: list[str] = []
        if count := body[at]:
            at = _texts(body, at + 1, count, tags)
        if has_cause not in (0, 2) or (kind | count) & 129 or body[at : at + 4] != b"\0\0\0\0":
            return None
        count, at = _long(body, at + 4)
        ops = []
        for _ in range(count):
            if body[at] & 1:
                return None
            ops.append(op := [op_names[body[at] >> 1]])
            at = _texts(body, at + 1, 3, op)
        if body[at:-64] != (b"\0\0" if count else b"\0"):
            return None
    except (ValueError, LookupError):
        return None
    return head, version, time_us, flags, kind >> 1, tags, ops
