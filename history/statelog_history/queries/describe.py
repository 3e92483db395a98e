"""Records as the JSON that the API returns."""

from typing import cast

from statelog_schemas.api.records import AttributionJson, CauseJson, RecordJson, RefJson
from statelog_schemas.record import Record, Ref
from statelog_schemas.times import format_us


def named(place: Ref) -> RefJson:
    return {"agent_id": place.agent_id, "version": place.version}


def attribution(record: Record) -> AttributionJson:
    """When a record was written, by whom and why. The cause's input stays JSON text."""
    return {
        "version": record.version,
        "time": format_us(record.time_us),
        "time_unknown": record.time_unknown,
        "kind": record.kind,
        "intent": record.intent,
        "cause": cast(CauseJson, record.cause._asdict()) if record.cause else None,
        "trace_id": record.trace_id,
        "span_id": record.span_id,
        "writer": record.writer,
    }


def described(record: Record) -> RecordJson:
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
        "parents": [named(parent) for parent in record.parents],
        "imported": record.imported,
        "anchored": record.anchor is not None,
        "hash": record.hash.hex(),
    }
