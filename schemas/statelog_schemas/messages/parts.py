"""Cutting a message that is too large for its topic into parts. avro/part.avsc documents each field.

On a compacted topic only the last message of a key survives. So there the last part has the message's own
key, and each of the others has a *side key* of its own.
"""

import hashlib
import os
from typing import NamedTuple

from statelog_schemas.errors import UnreadableRecord
from statelog_schemas.limits import TOPIC_LIMIT_BYTES_MIN
from statelog_schemas.record.framing import AvroFormat

PART = AvroFormat("part")

PARTS_MAX = 1024
LIFETIME_MS_MAX = 600_000
# No key of ours holds this byte, which UTF-8 never uses.
_SIDE_MARK = b"\xff"
# For Kafka's own framing and our headers.
_ENVELOPE_BYTES = 1024
# For a part's other fields, and what a side key adds.
_PART_FIELDS_BYTES = 256


class MessagePart(NamedTuple):
    attempt: bytes
    digest: bytes
    index: int  # type: ignore[assignment]
    count: int  # type: ignore[assignment]
    lifetime_ms: int
    data: bytes


def room(limit_bytes: int, key: bytes | None) -> int:
    """The largest value that a topic with this `max.message.bytes` is sure to take."""
    # Compression makes random bytes a little longer.
    return limit_bytes - limit_bytes // 64 - _ENVELOPE_BYTES - len(key or b"")


def split(message: bytes, key: bytes | None, lifetime_ms: int = LIFETIME_MS_MAX) -> list[MessagePart]:
    """A new attempt at a message, in parts that any topic takes."""
    size = room(TOPIC_LIMIT_BYTES_MIN, key) - _PART_FIELDS_BYTES
    attempt, digest, starts = os.urandom(16), hashlib.sha256(message).digest(), range(0, len(message), size)
    return [
        MessagePart(attempt, digest, index, len(starts), lifetime_ms, message[start : start + size])
        for index, start in enumerate(starts)
    ]


def encode_part(part: MessagePart) -> bytes:
    return PART.write(part._asdict())


def is_part(message: bytes) -> bool:
    return message[: len(PART.header)] in PART.released


def decode_part(message: bytes) -> MessagePart:
    part = MessagePart(**PART.read(message))
    if not 0 <= part.index < part.count <= PARTS_MAX:
        raise UnreadableRecord(f"No message has a part {part.index + 1:,} of {part.count:,}.")
    return part


def side_key(key: bytes, attempt: bytes, index: int) -> bytes:
    return b"%b%b%b/%d" % (key, _SIDE_MARK, attempt.hex().encode(), index)


def own_key(key: bytes) -> bytes:
    """The key of the message that a side key belongs to. Any other key is returned as it is."""
    return key.partition(_SIDE_MARK)[0]
