"""Records as the JSON that the API returns."""

from typing import cast

from statelog_schemas.api.records import AttributionJson, CauseJson, RecordJson, RefJson
from statelog_schemas.record import Record, RecordCause, Ref
from statelog_schemas.record.calls import CALLS, StoredCall, causes_of
from statelog_schemas.record.marks import run_of
from statelog_schemas.times import format_us


def named(place: Ref) -> RefJson:
    return {"agent_id": place.agent_id, "version": place.version}


def attribution(record: Record) -> AttributionJson:
    """When a record was written, by whom and why. Inputs and outputs stay JSON text."""
    # A cause that release 0.1 made of several calls is shown as it was stored.
    causes = causes_of(record) if CALLS in record.ext or not record.cause else [StoredCall(*record.cause)]
    found: AttributionJson = {
        "version": record.version,
        "time": format_us(record.time_us),
        "time_unknown": record.time_unknown,
        "kind": record.kind,
        "intent": record.intent,
        "cause": _shown(causes[0]) if causes else None,
        "trace_id": record.trace_id,
        "span_id": record.span_id,
        "writer": record.writer,
        "principal": record.principal,
    }
    if len(causes) > 1:
        found["other_causes"] = [*map(_shown, causes[1:])]
    if run := run_of(record.ext):
        found["run"] = {"id": run.id, "status": run.status or "", "error": str(run.error or "")}
    return found


def _shown(call: StoredCall) -> CauseJson:
    optional = {"output": call.output, "usage": call.usage and call.usage.known(), "stage": call.stage}
    always = dict(zip(RecordCause._fields, call, strict=False))
    return cast(CauseJson, always | {name: value for name, value in optional.items() if value})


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
