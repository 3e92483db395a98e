"""The way from a received record to the store and to an alert, in each of the two modes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from statelog_schemas.api.lag import Lag
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.record import Record

# For each part of the pipeline ("worker", "sink"), its counters and gauges by name.
Stats = dict[str, Mapping[str, float]]
# Called with records once they are durable, before they are acknowledged. In embedded mode, in log order.
OnTaken = Callable[[Sequence[Record]], None]


class Pipeline(Protocol):
    # Whether a plain read may miss delivered records. If not, call wait_stored() before each read.
    reads_lag: bool

    def ingest(self, records: Sequence[Record], messages: Sequence[bytes]) -> None:
        """Take records, with their bytes. They are durable on return; Unavailable means try again."""

    def wait_stored(self, timeout_seconds: float, agent_id: str | None = None) -> None:
        """Return once all that was delivered before this call is in the store, or raise Unavailable.

        For a caller that reads only one agent, it may return sooner.
        """

    def store_lag(self) -> Lag:
        """How far the store was last known to be behind. This neither waits nor asks anybody."""

    def forget(self, tombstones: Mapping[str, str]) -> None:
        """Remove agents, given with their keyed hashes, from the snapshot table and the notifiers."""

    def problems(self) -> list[str]:
        """Why the pipeline as a whole is not ready, such as rules that are behind. Empty when it is."""

    def publish(self, alerts: Sequence[Alert]) -> None:
        """Have the server's own alerts acted on, stored and notified. A repeat changes nothing."""

    def takes_records(self) -> bool:
        """Whether ingest() can be expected to work, whatever the rules are doing."""

    def stats(self) -> Stats: ...
