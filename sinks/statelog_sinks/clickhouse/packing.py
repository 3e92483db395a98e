"""Turns records into an Avro file that ClickHouse inserts into the table `records` as it is.

A row is the record's own message, with two changes. Its cause and anchor are spelled out even where it has
none, so that each of their fields is a column. And the store's own columns follow at its end. The long texts
are thus never converted again.

Only plain messages may go this way, and only after they were decoded: ClickHouse would believe a wrong
length, and take the next record for a part of this one.
"""

import io
import json
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import fastavro

from statelog_schemas.record import MUTATION, Record, encode_record, record_hash
from statelog_schemas.record.plain_avro import HASHES_BYTES, body_start, cause_start, long_bytes, text_bytes
from statelog_sinks.clickhouse.engine import Engine
from statelog_sinks.clickhouse.rows import Entry, Packed

_OWN_COLUMNS = {
    "_position": "long", "_partition": "int", "_arrival_us": "long",
    "_principal": "string", "_team": "string", "_wrong_hash": "string",
}  # fmt: skip
# In Avro a zero byte is an empty text, an empty map and the number 0. An anchor also has two hashes.
_NO_CAUSE, _NO_ANCHOR = bytes(5), bytes(7 + 2 * 32)
_SYNC_MARKER = bytes(16)


def pack(record: Record, plain_message: bytes | None = None) -> Packed:
    """Give the record's message if there is one, as receive_record() or encode_record() returns it."""
    message = plain_message or encode_record(record)
    view, start = memoryview(message), body_start(message)
    pieces: list[bytes | memoryview] = []
    if record.cause is None:
        pieces += view[start : (start := cause_start(message) + 1)], _NO_CAUSE
    if record.anchor is None:
        pieces += view[start : (start := len(message) - HASHES_BYTES)], _NO_ANCHOR
    actual = record_hash(record)
    return Packed(b"".join([*pieces, view[start:]]), "" if actual == record.hash else actual.hex())


def insert_packed(engine: Engine, rows: Sequence[tuple[Entry, Packed]]) -> None:
    pieces: list[bytes] = []
    for (record, partition, position, arrival_us, _), (columns, wrong_hash) in rows:
        ending = _ending(partition, arrival_us, record.principal, record.team, wrong_hash)
        pieces += columns, long_bytes(position) + ending
    if rows:
        names, header = _layout()
        block = long_bytes(len(rows)) + long_bytes(sum(map(len, pieces)))
        engine.insert_formatted("records", names, "Avro", [header, block, *pieces, _SYNC_MARKER])


@lru_cache(64)
def _ending(partition: int, arrival_us: int, *texts: str) -> bytes:
    return b"".join([long_bytes(partition), long_bytes(arrival_us), *map(text_bytes, texts)])


@cache
def _layout() -> tuple[list[str], bytes]:
    """The names of the columns, and the start of a file whose schema has a field for each."""
    types: dict[str, Any] = {}
    for field in json.loads(MUTATION.text, object_hook=_without_doc)["fields"]:
        name, kind = field["name"], field["type"]
        if type(kind) is list:
            # The index of the union's branch reads as the number 0 or 1.
            types[f"has_{name}"] = "int"
            types |= {f"{name}_{each['name']}": each["type"] for each in kind[1]["fields"]}
        else:
            types["_time_us" if name == "time_us" else name] = kind
    types |= _OWN_COLUMNS
    fields = [{"name": name, "type": kind} for name, kind in types.items()]
    schema = {"type": "record", "name": "Row", "fields": fields}
    fastavro.writer(header := io.BytesIO(), schema, [], sync_marker=_SYNC_MARKER)
    return list(types), header.getvalue()


def _without_doc(part: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in part.items() if key != "doc"}
