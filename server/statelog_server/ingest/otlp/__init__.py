"""OpenTelemetry's spans as agents, runs and calls.

The reader has no I/O, and serves both files and the route. A span passes through its modules in this order:

    wire.py         OTLP's two encodings, to plain attributes
    conventions.py  what those attributes mean, as a TracedSpan (spans.py), with its messages (messages.py)
    placing.py      which run of which agent the span belongs to
    narrating.py    the changes that log it, which keep the agent's messages (transcript.py)

The route's spans wait in buffer.py, and rounds.py makes records of them for runtime/span_receiver.py.
"""

from statelog_server.ingest.otlp.conventions import spans_in_json, spans_in_protobuf
from statelog_server.ingest.otlp.narrating import changes_for

__all__ = ["changes_for", "spans_in_json", "spans_in_protobuf"]
