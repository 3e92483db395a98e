"""Ties records to OpenTelemetry's current span. `tracing` is its module, if the program has imported it."""

from typing import Any

from statelog_schemas.record.builder import RecordOptions

AGENT_ATTRIBUTE, VERSION_ATTRIBUTE = "statelog.agent_id", "statelog.version"


def attach(options: RecordOptions, tracing: Any) -> None:
    """Put the span's ids on a record."""
    if (span := _current(tracing)) and (context := span.get_span_context()).is_valid:
        options["trace_id"], options["span_id"] = f"{context.trace_id:032x}", f"{context.span_id:016x}"


def note(tracing: Any, agent_id: str, version: int) -> None:
    """Put a record's place on the span. The last one that is written in a span stays."""
    if (span := _current(tracing)) and span.is_recording():
        span.set_attributes({AGENT_ATTRIBUTE: agent_id, VERSION_ATTRIBUTE: version})


def _current(tracing: Any) -> Any:
    # Another thread may still be importing the module.
    current = getattr(tracing, "get_current_span", None)
    return current and current()
