"""The record: its fields, its hash and its bytes. avro/mutation.avsc documents each field."""

import hashlib
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from statelog_schemas.errors import UnreadableRecord
from statelog_schemas.limits import AGENT_ID_BYTES_MAX, RECORD_BYTES_MAX, TIME_US_MAX
from statelog_schemas.record.framing import CONFLUENT_BYTES, AvroFormat, split_batch
from statelog_schemas.record.quick import HEADER, usual_fields
from statelog_schemas.state.ops import Op, OpName

FORMAT = 1
ZERO_HASH = bytes(32)
MUTATION = AvroFormat("mutation")

Kind = Literal[
    "init", "mutate", "undo", "redo", "rollback", "checkpoint", "fork", "send", "receive", "merge",
    "migrate", "crash", "end", "resolve", "erase",
]  # fmt: skip

_KINDS, _OP_NAMES, _new = get_args(Kind), get_args(OpName), tuple.__new__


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
    if anchor is None and "".join(parts).isascii():
        return hashlib.sha256("\xff".join(parts).encode("latin-1")).digest()  # The same bytes, sooner.
    return hashlib.sha256(b"\xff".join(map(str.encode, parts))).digest()


def _entries(entries: dict[str, str] | dict[str, int]) -> list[str]:
    return [part for key in sorted(entries) for part in (key, str(entries[key]))]


def encode_record(record: Record) -> bytes:
    """The record in Avro's single-object encoding."""
    cause, anchor = record.cause, record.anchor
    return MUTATION.write(
        {
            "format": record.format,
            "agent_id": record.agent_id,
            "agent_type": record.agent_type,
            "version": record.version,
            "writer": record.writer,
            "time_us": record.time_us,
            "imported": record.imported,
            "time_unknown": record.time_unknown,
            "kind": record.kind,
            "intent": record.intent,
            # Naming the branch of a union spares fastavro from validating the value against each.
            "cause": ("null", None) if cause is None else ("statelog.Cause", cause._asdict()),
            "trace_id": record.trace_id,
            "span_id": record.span_id,
            "tags": record.tags,
            "ext": record.ext,
            "clock": record.clock,
            "parents": [parent._asdict() for parent in record.parents],
            "ops": [{"op": op, "path": path, "old": old, "new": new} for op, path, old, new in record.ops],
            "anchor": ("null", None) if anchor is None else ("statelog.Anchor", anchor._asdict()),
            "prev_hash": record.prev_hash,
            "hash": record.hash,
        }
    )


def decode_record(message: bytes) -> Record:
    """Raises UnreadableRecord for what no reader could use. The hash is not checked here."""
    if len(message) > RECORD_BYTES_MAX:
        raise UnreadableRecord(f"The record has {len(message):,} bytes; the limit is {RECORD_BYTES_MAX:,}.")
    record = _decode_usual(message) or decode_any(message)
    if problem := envelope_problem(record):
        raise UnreadableRecord(problem)
    return record


def _decode_usual(message: bytes) -> Record | None:
    start = len(HEADER) if message.startswith(HEADER) else CONFLUENT_BYTES if message[:1] == b"\0" else 0
    if not start or (fields := usual_fields(message, start, _OP_NAMES)) is None or fields[4] >= len(_KINDS):
        return None
    texts, version, time_us, (imported, time_unknown), kind, tags, ops = fields
    return Record(
        agent_id=texts[0], agent_type=texts[1], version=version, writer=texts[2], time_us=time_us,
        imported=imported, time_unknown=time_unknown, kind=_KINDS[kind], intent=texts[3],
        cause=_new(RecordCause, texts[4:9]) if len(texts) > 6 else None,
        trace_id=texts[-2], span_id=texts[-1],
        tags=dict(zip(tags[::2], tags[1::2], strict=True)) if tags else {}, ext={}, clock={}, parents=[],
        ops=[_new(Op, op) for op in ops], prev_hash=message[-64:-32], hash=message[-32:],
    )  # fmt: skip


def decode_any(message: bytes) -> Record:
    record = Record(**(fields := MUTATION.read(message)))
    record.ops = [Op(**op) for op in fields["ops"]]
    if record.cause is not None:
        record.cause = RecordCause(**fields["cause"])
    if record.parents:
        record.parents = [Ref(**parent) for parent in fields["parents"]]
    if record.anchor is not None:
        record.anchor = Anchor(**fields["anchor"])
    return record


def decode_batch(batch: bytes) -> list[Record]:
    """An UnreadableRecord's `index` is the place of the first bad record."""
    records: list[Record] = []
    for message in split_batch(batch):
        try:
            records.append(decode_record(message))
        except UnreadableRecord as error:
            raise UnreadableRecord(f"Record {len(records)}: {error}", index=len(records)) from None
    return records


def envelope_problem(record: Record) -> str | None:
    if record.format != FORMAT:
        return f"The record has format {record.format}; this release reads format {FORMAT}."
    if not 0 < len(record.agent_id.encode()) <= AGENT_ID_BYTES_MAX:
        return f"An agent id must have from 1 to {AGENT_ID_BYTES_MAX} bytes."
    if record.version < 0:
        return f"The version {record.version} is negative."
    if not 0 <= record.time_us <= TIME_US_MAX:
        return f"The time {record.time_us} is not in microseconds between the years 1970 and 2261."
    return None
