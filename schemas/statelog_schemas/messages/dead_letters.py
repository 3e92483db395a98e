"""Messages that were not records. avro/dead_letter.avsc documents each field."""

from typing import NamedTuple

from statelog_schemas.record.framing import AvroFormat

DEAD_LETTER = AvroFormat("dead_letter")


class DeadLetter(NamedTuple):
    topic: str
    partition: int
    offset: int
    time_us: int
    reason: str
    key: bytes
    value: bytes


def encode_dead_letter(letter: DeadLetter) -> bytes:
    return DEAD_LETTER.write(letter._asdict())


def decode_dead_letter(message: bytes) -> DeadLetter:
    return DeadLetter(**DEAD_LETTER.read(message))
