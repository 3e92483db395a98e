"""Records as the JSON that the API returns."""

from typing import Any

from statelog_schemas.record import Record
from statelog_schemas.times import format_us


def attribution(record: Record) -> dict[str, Any]:
    """When a record was written, by whom and why. The cause's input stays JSON text."""
    return {
        "version": record.version,
        "time": format_us(record.time_us),
        "time_unknown": record.time_unknown,
        "kind": record.kind,
        "intent": record.intent,
        "cause": record.cause and record.cause._asdict(),
        "trace_id": record.trace_id,
        "span_id": record.span_id,
        "writer": record.writer,
    }


def described(record: Record) -> dict[str, Any]:
    """All but the anchor's content. Old and new values stay JSON text, and are null where there is none."""
    return {
        **attribution(record),
        "ops": [
            {"op": op, "path": path, "old": old or None, "new": new or None}
            for op, path, old, new in record.ops
        ],
        "tags": record.tags,
        "ext": record.ext,
        "clock": record.clock,
        "parents": [parent._asdict() for parent in record.parents],
        "imported": record.imported,
        "anchored": record.anchor is not None,
        "hash": record.hash.hex(),
    }
