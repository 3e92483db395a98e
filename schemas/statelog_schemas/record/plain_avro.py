"""Reads plain messages of records, in about a third of the time that fastavro and a conversion take.

Avro allows several spellings of one value, and its readers disagree about some of them, such as a key that
comes twice. A message is *plain* if it has today's schema and none of those, which is what every usual
writer makes. Any reader, ClickHouse's too, finds the same record in it.

All else is left to fastavro, which stays the definition: a fuzz test holds the two to the same answers.
"""

from typing import Any, get_args

from statelog_schemas.record.framing import CONFLUENT_BYTES
from statelog_schemas.record.model import FORMAT, Anchor, Kind, Record, RecordCause, Ref
from statelog_schemas.state.ops import Op, OpName

# The start of a message in the one form of the schema that this module can read.
HEADER = bytes.fromhex("c301 c65eae779b1c5328")
# The record's last two fields are hashes.
HASHES_BYTES = 64

# Avro doubles a number that is not negative, and so also the index of an enum or a union.
_KINDS = {2 * index: name for index, name in enumerate(get_args(Kind))}
_OP_NAMES = {2 * index: name for index, name in enumerate(get_args(OpName))}
_BOOLEANS, _IS_PRESENT = {0: False, 1: True}, {0: False, 2: True}
_new = tuple.__new__


def read_plain(message: bytes) -> Record | None:
    """The record, or None if the message is not plain."""
    if not message.startswith((HEADER, b"\0")):
        return None
    try:
        return _record(message, body_start(message))
    except (ValueError, LookupError):
        return None


def body_start(message: bytes) -> int:
    """Where the first field of a plain message is."""
    return len(HEADER) if message[0] else CONFLUENT_BYTES


def cause_start(message: bytes) -> int:
    """Where the cause of a plain message is."""
    passed: list[str] = []
    _, at = _long(message, _texts(message, body_start(message) + 1, 2, passed))
    _, at = _long(message, _texts(message, at, 1, passed))
    return _texts(message, at + 3, 1, passed)


def long_bytes(number: int) -> bytes:
    """A number as Avro writes it: its sign in the lowest bit, and then seven bits to a byte."""
    rest, found = number << 1 ^ number >> 63, []
    while rest > 127:
        found.append(rest & 127 | 128)
        rest >>= 7
    return bytes([*found, rest])


def text_bytes(text: str) -> bytes:
    return long_bytes(len(encoded := text.encode())) + encoded


def _record(body: bytes, at: int) -> Record:
    if body[at] != 2 * FORMAT:
        raise ValueError
    texts: list[str] = []
    version, at = _long(body, _texts(body, at + 1, 2, texts))
    time_us, at = _long(body, _texts(body, at, 1, texts))
    imported, time_unknown, kind = _BOOLEANS[body[at]], _BOOLEANS[body[at + 1]], _KINDS[body[at + 2]]
    at = _texts(body, at + 3, 1, texts)
    has_cause = _IS_PRESENT[body[at]]
    at = _texts(body, at + 1, 7 if has_cause else 2, texts)
    tags, at = _text_map(body, at) if body[at] else ({}, at + 1)
    ext, at = _text_map(body, at) if body[at] else ({}, at + 1)
    clock, at = _clock(body, at) if body[at] else ({}, at + 1)
    parents, at = _references(body, at) if body[at] else ([], at + 1)
    ops, at = _ops(body, at) if body[at] else ([], at + 1)
    anchor, at = _anchor(body, at + 1) if _IS_PRESENT[body[at]] else (None, at + 1)
    if len(body) - at != HASHES_BYTES:
        raise ValueError
    return Record(
        agent_id=texts[0], agent_type=texts[1], version=version, writer=texts[2], time_us=time_us,
        imported=imported, time_unknown=time_unknown, kind=kind, intent=texts[3],
        cause=_new(RecordCause, texts[4:9]) if has_cause else None, trace_id=texts[-2], span_id=texts[-1],
        tags=tags, ext=ext, clock=clock, parents=parents, ops=ops, anchor=anchor,
        prev_hash=body[at : at + 32], hash=body[at + 32 :],
    )  # fmt: skip


# Each function below reads at a place, and also returns where it ended. A list or a map is one block of items
# after their count, and then a zero.


def _long(body: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := body[at]) > 127 and shift < 63:
        value |= (byte & 127) << shift
        shift += 7
        at += 1
    if (value := value | byte << shift) >> 64:
        raise ValueError
    return ~(value >> 1) if value & 1 else value >> 1, at + 1


def _texts(body: bytes, at: int, count: int, found: list[Any]) -> int:
    """Adds `count` strings to `found`. One that runs past the body's end fails the read that follows it."""
    while count:
        count -= 1
        if not (size := body[at]):
            found.append("")
            at += 1
            continue
        if not size & 129:
            start, size = at + 1, size >> 1
        elif not size & 1 and body[at + 1] < 128:
            start, size = at + 2, (size & 127) >> 1 | body[at + 1] << 6
        else:
            size, start = _long(body, at)
            if size < 0:
                raise ValueError
        at = start + size
        found.append(body[start:at].decode())
    return at


def _count(body: bytes, at: int) -> tuple[int, int]:
    count, at = _long(body, at) if body[at] & 129 else (body[at] >> 1, at + 1)
    if count <= 0:
        raise ValueError
    return count, at


def _text_map(body: bytes, at: int) -> tuple[dict[str, str], int]:
    count, at = _count(body, at)
    at = _texts(body, at, 2 * count, texts := list[str]())
    entries = {}
    for place in range(0, 2 * count, 2):
        entries[texts[place]] = texts[place + 1]
    if body[at] or len(entries) != count:
        raise ValueError
    return entries, at + 1


def _references(body: bytes, at: int) -> tuple[list[Ref], int]:
    count, at = _count(body, at)
    references, names = [], list[str]()
    for _ in range(count):
        version, at = _long(body, _texts(body, at, 1, names))
        references.append(_new(Ref, (names[-1], version)))
    if body[at]:
        raise ValueError
    return references, at + 1


def _clock(body: bytes, at: int) -> tuple[dict[str, int], int]:
    references, at = _references(body, at)
    if len(clock := dict(references)) != len(references):
        raise ValueError
    return clock, at


def _ops(body: bytes, at: int) -> tuple[list[Op], int]:
    count, at = _count(body, at)
    ops = []
    for _ in range(count):
        fields = [_OP_NAMES[body[at]]]
        at = _texts(body, at + 1, 3, fields)
        ops.append(_new(Op, fields))
    if body[at]:
        raise ValueError
    return ops, at + 1


def _anchor(body: bytes, at: int) -> tuple[Anchor, int]:
    at = _texts(body, at, 1, texts := list[str]())
    state_hash = body[at : at + 32]
    schema_version, at = _long(body, at + 32)
    previous_version, at = _long(body, at)
    previous_hash = body[at : at + 32]
    at = _texts(body, at + 32, 2, texts)
    clock, at = _clock(body, at) if body[at] else ({}, at + 1)
    resources, at = _text_map(body, at) if body[at] else ({}, at + 1)
    state, reason, metadata = texts
    return Anchor(
        state, state_hash, schema_version, previous_version, previous_hash, reason, metadata, clock, resources
    ), at
