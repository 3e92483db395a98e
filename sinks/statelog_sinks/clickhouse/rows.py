"""Records as the table `records` holds them, and reading them back. packing.py writes them."""

from typing import Any, NamedTuple

from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.record import Anchor, Record, RecordCause, Ref
from statelog_schemas.state.ops import Op


class Packed(NamedTuple):
    """A record's own columns in Avro. `wrong_hash` is empty, or the hash that its fields really have."""

    columns: bytes
    wrong_hash: str


class Entry(NamedTuple):
    """A record at its place in the log. In embedded mode the partition is -1."""

    record: Record
    partition: int
    position: int
    arrival_us: int
    # If this is given, the store does not look at the record's ops and anchor.
    packed: Packed | None = None

    def delays(self, stored_us: int) -> dict[str, float]:
        """Seconds from its arrival, and from its mutation, to being stored. An import has no such moment."""
        since = {"delay_seconds": self.arrival_us}
        if not self.record.imported:
            since["end_to_end_seconds"] = self.record.time_us
        return {name: max(0, stored_us - time_us) / 1e6 for name, time_us in since.items()}


_COLUMNS = (
    "format", "agent_id", "agent_type", "version", "writer", "time", "imported", "time_unknown", "kind",
    "intent", "has_cause", "cause_kind", "cause_name", "cause_id", "cause_input", "cause_error",
    "trace_id", "span_id", "tags", "ext", "clock", "parents", "ops",
    "has_anchor", "anchor_state", "anchor_state_hash", "anchor_schema_version", "anchor_previous_version",
    "anchor_previous_hash", "anchor_reason", "anchor_metadata", "anchor_clock", "anchor_resources",
    "prev_hash", "hash", "_partition", "_position", "_arrival", "_principal", "_team",
)  # fmt: skip
_READ = {name: f"toUnixTimestamp64Micro({name})" for name in ("time", "_arrival")} | {
    name: f"hex({name})" for name in ("anchor_state_hash", "anchor_previous_hash", "prev_hash", "hash")
}

# What to select from `records` or `main_line` for entry_of().
ENTRY_SQL = ", ".join(_READ.get(name, name) for name in _COLUMNS)

_READ_NO_CAUSE = ["", "", "", "", ""]
_READ_NO_ANCHOR = ["", "0" * 64, 0, 0, "0" * 64, "", "", {}, {}]


def entry_of(row: list[Any]) -> Entry:
    """The entry in a row of ENTRY_SQL, as it is stored. Its hash is not checked here."""
    check_cancelled()
    record = Record(
        format=row[0], agent_id=row[1], agent_type=row[2], version=row[3], writer=row[4], time_us=row[5],
        imported=row[6], time_unknown=row[7], kind=row[8], intent=row[9],
        trace_id=row[16], span_id=row[17], tags=row[18], ext=row[19], clock=row[20],
        parents=[*map(Ref._make, row[21])], ops=[*map(Op._make, row[22])],
        prev_hash=bytes.fromhex(row[33]), hash=bytes.fromhex(row[34]), principal=row[38], team=row[39],
    )  # fmt: skip
    cause, anchor = row[11:16], row[24:33]
    if row[10]:
        record.cause = RecordCause._make(cause)
    if row[23]:
        anchor[1], anchor[4] = bytes.fromhex(anchor[1]), bytes.fromhex(anchor[4])
        record.anchor = Anchor._make(anchor)
    if (not row[10] and cause != _READ_NO_CAUSE) or (not row[23] and anchor != _READ_NO_ANCHOR):
        # SQL shows these columns whatever their flag says, so a value in one has to break the hash.
        record.ext["statelog.stray_columns"] = "true"
    return Entry(record, row[35], row[36], row[37])


def _pairs(column: str) -> str:
    pairs = f"arrayZip(mapKeys({column}), mapValues({column}))"
    return f"arrayFlatten(arrayMap(e -> [e.1, toString(e.2)], arraySort({pairs})))"


# record_hash() over the columns of a row. As above, a stray value under a false flag breaks it.
RECORD_HASH_SQL = f"""SHA256(arrayStringConcat(arrayConcat(
    ['statelog/' || toString(format),
     arrayStringConcat([toUInt64(has_cause), length(tags), length(ext), length(clock), length(parents),
                        length(ops), toUInt64(has_anchor), length(anchor_clock),
                        length(anchor_resources)], ' '),
     agent_id, toString(agent_type), toString(version), writer, toString(toUnixTimestamp64Micro(time)),
     toString(toUInt8(imported)), toString(toUInt8(time_unknown)), toString(kind), intent],
    if(has_cause OR cause_kind || cause_name || cause_id || cause_input || cause_error != '',
       [cause_kind, cause_name, cause_id, cause_input, cause_error], []),
    [trace_id, span_id],
    {_pairs("tags")},
    {_pairs("ext")},
    {_pairs("clock")},
    arrayFlatten(arrayMap(p -> [p.1, toString(p.2)], parents)),
    arrayFlatten(arrayMap(o -> [o.1, o.2, o.3, o.4], ops)),
    if(has_anchor OR anchor_state || anchor_reason || anchor_metadata != '' OR anchor_schema_version != 0
           OR anchor_previous_version != 0 OR notEmpty(anchor_state_hash) OR notEmpty(anchor_previous_hash),
       [anchor_state, lower(hex(anchor_state_hash)), toString(anchor_schema_version),
        toString(anchor_previous_version), lower(hex(anchor_previous_hash)), anchor_reason, anchor_metadata],
       []),
    {_pairs("anchor_clock")},
    {_pairs("anchor_resources")},
    [lower(hex(prev_hash))]
), '\\xFF'))"""
