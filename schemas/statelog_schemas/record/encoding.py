"""Records to and from Avro messages."""

from statelog_schemas.errors import UnreadableRecord
from statelog_schemas.limits import AGENT_ID_BYTES_MAX, RECORD_BYTES_MAX, TIME_US_MAX
from statelog_schemas.record.framing import AvroFormat, split_batch
from statelog_schemas.record.model import FORMAT, Anchor, Record, RecordCause, Ref
from statelog_schemas.record.plain_avro import read_plain
from statelog_schemas.state.ops import Op

MUTATION = AvroFormat("mutation")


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
    return _decoded(message)[0]


def receive_record(message: bytes) -> tuple[Record, bytes]:
    """As decode_record(), and also a message of the record that is plain, as plain_avro.py defines that."""
    record, is_plain = _decoded(message)
    return record, message if is_plain else encode_record(record)


def _decoded(message: bytes) -> tuple[Record, bool]:
    """The record, and whether its message is plain."""
    if len(message) > RECORD_BYTES_MAX:
        raise UnreadableRecord(f"The record has {len(message):,} bytes; the limit is {RECORD_BYTES_MAX:,}.")
    record = (plain := read_plain(message)) or decode_any(message)
    if problem := envelope_problem(record):
        raise UnreadableRecord(problem)
    return record, plain is not None


def decode_any(message: bytes) -> Record:
    """Any valid spelling of any released schema, read by fastavro."""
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
    return [record for record, _ in receive_batch(batch)]


def receive_batch(batch: bytes) -> list[tuple[Record, bytes]]:
    """As decode_batch(), with a plain message beside each record."""
    received: list[tuple[Record, bytes]] = []
    for message in split_batch(batch):
        try:
            received.append(receive_record(message))
        except UnreadableRecord as error:
            raise UnreadableRecord(f"Record {len(received)}: {error}", index=len(received)) from None
    return received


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
