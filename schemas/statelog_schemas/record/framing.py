"""Avro messages as bytes: single-object encoding, Confluent's framing, and batches for HTTP."""

import io
import json
import struct
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib import resources
from typing import Any

import fastavro
from fastavro.schema import fingerprint, to_parsing_canonical_form

from statelog_schemas.errors import UnreadableRecord

BATCH_MEDIA_TYPE = "application/vnd.statelog.records"

_SINGLE_OBJECT = b"\xc3\x01"
_HEADER_BYTES = 10
_CONFLUENT_HEADER = struct.Struct(">bI")
CONFLUENT_BYTES = _CONFLUENT_HEADER.size
_LENGTH = struct.Struct(">I")


class AvroFormat:
    """One schema from the `avro` folder, loaded on first use."""

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def text(self) -> str:
        return (resources.files("statelog_schemas") / "avro" / f"{self.name}.avsc").read_text(
            encoding="utf-8"
        )

    @cached_property
    def schema(self) -> Any:
        return fastavro.parse_schema(json.loads(self.text))

    @cached_property
    def header(self) -> bytes:
        canonical = to_parsing_canonical_form(self.schema)
        return _SINGLE_OBJECT + bytes.fromhex(fingerprint(canonical, "CRC-64-AVRO"))

    def write(self, fields: dict[str, Any]) -> bytes:
        buffer = io.BytesIO()
        buffer.write(self.header)
        fastavro.schemaless_writer(buffer, self.schema, fields)
        return buffer.getvalue()

    def read(self, message: bytes) -> dict[str, Any]:
        """Read either framing. A Confluent id is not looked up: the body must be of this schema."""
        buffer = io.BytesIO(message)
        if message.startswith(self.header):
            buffer.seek(_HEADER_BYTES)
        elif message.startswith(b"\x00"):
            buffer.seek(CONFLUENT_BYTES)
        elif message.startswith(_SINGLE_OBJECT):
            raise UnreadableRecord(
                f"The schema with fingerprint {message[2:_HEADER_BYTES].hex()} is unknown."
            )
        else:
            raise UnreadableRecord("The message has neither an Avro single-object nor a Confluent header.")
        try:
            fields = fastavro.schemaless_reader(buffer, self.schema)
        except Exception as error:  # Damaged input makes fastavro raise errors of many built-in types.
            raise UnreadableRecord(f"The Avro body is damaged ({type(error).__name__}).") from None
        if buffer.tell() != len(message):
            raise UnreadableRecord(f"{len(message) - buffer.tell()} stray bytes follow the Avro body.")
        return fields  # type: ignore[return-value]


def confluent_framed(message: bytes, schema_id: int) -> bytes:
    """Turn a single-object message into one for a schema registry's readers."""
    return _CONFLUENT_HEADER.pack(0, schema_id) + message[_HEADER_BYTES:]


def join_batch(messages: Iterable[bytes]) -> bytes:
    """Each message, after its length as four big-endian bytes."""
    return b"".join(part for message in messages for part in (_LENGTH.pack(len(message)), message))


def split_batch(batch: bytes) -> Iterator[bytes]:
    offset = index = 0
    while offset < len(batch):
        start = offset + _LENGTH.size
        offset = start + int.from_bytes(batch[offset:start])
        if offset > len(batch):
            raise UnreadableRecord(f"The batch ends inside record {index}.", index=index)
        yield batch[start:offset]
        index += 1
