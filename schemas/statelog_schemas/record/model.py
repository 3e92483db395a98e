"""The record: its fields and its hash. avro/mutation.avsc documents each field."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from statelog_schemas.state.ops import Op

FORMAT = 1
ZERO_HASH = bytes(32)

Kind = Literal[
    "init", "mutate", "undo", "redo", "rollback", "checkpoint", "fork", "send", "receive", "merge",
    "migrate", "crash", "end", "resolve", "erase",
]  # fmt: skip


class RecordCause(NamedTuple):
    """A cause as it is stored, with its input as JSON text."""

    kind: str = ""
    name: str = ""
    id: str = ""
    input: str = ""
    error: str = ""


class Ref(NamedTuple):
    agent_id: str
    version: int


class Anchor(NamedTuple):
    state: str
    state_hash: bytes
    schema_version: int
    previous_version: int
    previous_hash: bytes
    reason: str
    metadata: str
    clock: dict[str, int]
    resources: dict[str, str]


@dataclass(slots=True, kw_only=True)
class Record:
    format: int = FORMAT
    agent_id: str
    agent_type: str = ""
    version: int = 0
    writer: str = ""
    time_us: int
    imported: bool = False
    time_unknown: bool = False
    kind: Kind = "mutate"
    intent: str = ""
    cause: RecordCause | None = None
    trace_id: str = ""
    span_id: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    ext: dict[str, str] = field(default_factory=dict)
    clock: dict[str, int] = field(default_factory=dict)
    parents: list[Ref] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    anchor: Anchor | None = None
    prev_hash: bytes = ZERO_HASH
    hash: bytes = ZERO_HASH
    # Who delivered it. The server or a sink sets this. It is in neither the record's bytes nor its hash.
    principal: str = field(default="", compare=False)
    # The limits of the token that delivered it, as Team.key spells them. This too is outside both.
    team: str = field(default="", compare=False)


def record_hash(record: Record) -> bytes:
    """SHA-256 of the fields before `hash` as text, joined by the byte 0xFF, which UTF-8 never holds.

    The counts come first and fix the number of parts, so no two records share a layout. Any
    language can build it, and so can SQL from the stored columns.
    """
    cause, anchor = record.cause, record.anchor
    counts = (
        f"{0 if cause is None else 1} {len(record.tags)} {len(record.ext)} {len(record.clock)} "
        f"{len(record.parents)} {len(record.ops)} "
        + ("0 0 0" if anchor is None else f"1 {len(anchor.clock)} {len(anchor.resources)}")
    )
    parts = [
        f"statelog/{record.format}",
        counts,
        record.agent_id,
        record.agent_type,
        str(record.version),
        record.writer,
        str(record.time_us),
        "1" if record.imported else "0",
        "1" if record.time_unknown else "0",
        record.kind,
        record.intent,
        *(cause or ()),
        record.trace_id,
        record.span_id,
    ]
    for entries in (record.tags, record.ext, record.clock):
        if entries:
            parts += _entries(entries)
    for parent in record.parents:
        parts += (parent.agent_id, str(parent.version))
    for op in record.ops:
        parts += op
    if anchor is not None:
        parts += (anchor.state, anchor.state_hash.hex(), str(anchor.schema_version))
        parts += (str(anchor.previous_version), anchor.previous_hash.hex(), anchor.reason, anchor.metadata)
        parts += _entries(anchor.clock) + _entries(anchor.resources)
    parts.append(record.prev_hash.hex())
    return hashlib.sha256(b"\xff".join(map(str.encode, parts))).digest()


def _entries(entries: dict[str, str] | dict[str, int]) -> list[str]:
    parts: list[str] = []
    for key in sorted(entries):
        parts += key, str(entries[key])
    return parts
