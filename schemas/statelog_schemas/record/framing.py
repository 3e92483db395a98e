"""Avro messages as bytes: single-object encoding, Confluent's framing, and batches for HTTP."""

import io
import json
import re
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
    """One kind of message. It is written with `avro/NAME.avsc`, and read whichever release wrote it.

    `avro/released` keeps each form that the schema has had. docs/reference/format.md says how to change one.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    @cached_property
    def text(self) -> str:
        return (resources.files("statelog_schemas") / f"avro/{self.name}.avsc").read_text(encoding="utf-8")

    @cached_property
    def schema(self) -> Any:
        return fastavro.parse_schema(json.loads(self.text))

    @cached_property
    def header(self) -> bytes:
        """The first bytes of each message that write() makes."""
        return _header_of(self.schema)

    @cached_property
    def released(self) -> dict[bytes, Any]:
        """Each form that the schema has had, by the header of its messages, newest first."""
        files = (resources.files("statelog_schemas") / "avro/released").iterdir()
        named = ((re.fullmatch(rf"{self.name}-(\d+)\.avsc", file.name), file) for file in files)
        texts = {int(match[1]): file.read_bytes() for match, file in named if match}
        schemas = (fastavro.parse_schema(json.loads(texts[number])) for number in sorted(texts, reverse=True))
        return {_header_of(schema): schema for schema in schemas}

    def write(self, fields: dict[str, Any]) -> bytes:
        buffer = io.BytesIO()
        buffer.write(self.header)
        fastavro.schemaless_writer(buffer, self.schema, fields)
        return buffer.getvalue()

    def read(self, message: bytes) -> dict[str, Any]:
        """The fields of today's schema, from either framing. Those that the writer lacked have defaults."""
        header = message[:_HEADER_BYTES]
        if header == self.header or (header.startswith(_SINGLE_OBJECT) and header in self.released):
            return self._read_body(message, _HEADER_BYTES, header)
        if header.startswith(_SINGLE_OBJECT):
            raise UnreadableRecord(f"The schema with fingerprint {header[2:].hex()} is unknown.")
        if not header.startswith(b"\x00"):
            raise UnreadableRecord("The message has neither an Avro single-object nor a Confluent header.")
        # A Confluent id is not looked up. Fields are added only at the end, so just one form fits the body.
        refusals = []
        for written in dict.fromkeys((self.header, *self.released)):
            try:
                return self._read_body(message, CONFLUENT_BYTES, written)
            except UnreadableRecord as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def upgraded(self, message: bytes) -> bytes:
        """The message as write() would make it today."""
        return message if message.startswith(self.header) else self.write(self.read(message))

    def _read_body(self, message: bytes, start: int, written: bytes) -> dict[str, Any]:
        schemas = (self.schema, None) if written == self.header else (self.released[written], self.schema)
        buffer = io.BytesIO(message)
        buffer.seek(start)
        try:
            fields = fastavro.schemaless_reader(buffer, *schemas)
        except Exception as error:  # Damaged input makes fastavro raise errors of many built-in types.
            raise UnreadableRecord(f"The Avro body is damaged ({type(error).__name__}).") from None
        if buffer.tell() != len(message):
            raise UnreadableRecord(f"{len(message) - buffer.tell()} stray bytes follow the Avro body.")
        return fields  # type: ignore[return-value]


def _header_of(schema: Any) -> bytes:
    return _SINGLE_OBJECT + bytes.fromhex(fingerprint(to_parsing_canonical_form(schema), "CRC-64-AVRO"))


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
