"""Traces that were saved as OTLP. They are read just as those that are sent to the server."""

from functools import cached_property
from typing import Any

from statelog_schemas.times import now_us
from statelog_server.ingest import otlp
from statelog_server.ingest.importing.fields import dig
from statelog_server.ingest.importing.readers.base import FormatReader

# A trace without its root is taken to be going on for this long after its latest span.
UNFINISHED_US = 600_000_000


class OtlpReader(FormatReader):
    if_empty = (
        "It holds no span of an agent, a model or a tool, in the GenAI conventions or in OpenInference."
    )

    @staticmethod
    def recognises(value: Any) -> bool:
        return type(value) is bytes or any(
            dig(value, key) is not None for key in ("resourceSpans", "resource_spans")
        )

    @cached_property
    def _spans(self) -> list[Any]:
        return []

    def read(self, value: Any) -> None:
        # The Collector can write logs and metrics to the same file. They have no spans.
        self._spans.extend(
            otlp.spans_in_protobuf(value) if type(value) is bytes else otlp.spans_in_json(value)
        )

    def finish(self) -> None:
        # A span is written when it ends, so a trace can be understood only once all of it has been read.
        rooted = {span.trace_id for span in self._spans if not span.parent_id or span.has_remote_parent}
        recent = {span.trace_id for span in self._spans if abs(now_us() - span.end_us) < UNFINISHED_US}
        if unfinished := recent - rooted:
            self.notes.append(
                f"{len(unfinished):,} of its traces may be going on, and are left for a later import."
            )
        self.changes.extend(
            otlp.changes_for([span for span in self._spans if span.trace_id not in unfinished])
        )
