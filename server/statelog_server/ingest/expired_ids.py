"""The alert that something writes to an id which retention has closed.

An adapter does not fail its agent when a record is refused, and an exporter of spans is told nothing.
So without an alert, a conversation that comes back would go unlogged, and nobody would know.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from statelog_schemas.errors import Unavailable
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.times import now_us
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import expired_id_alert

REMEMBERED_MAX = 10_000


class ExpiredIds:
    """For writes that the server drops itself. The store reports those that get as far as it."""

    def __init__(self, store: Store, publish: Callable[[Sequence[Alert]], object]) -> None:
        self._store, self._publish = store, publish
        self._reported: set[str] = set()

    def report(self, agent_id: str, agent_type: str, tags: Mapping[str, str], time_us: int) -> None:
        """Raise the alert, if the agent has expired and the write is too new to be a redelivery."""
        if agent_id in self._reported or not self._store.has_expired(agent_id, before_us=time_us):
            return
        with suppress(Unavailable):  # The next write tries again.
            self._publish([expired_id_alert(agent_id, agent_type, dict(tags), now_us())])
            if len(self._reported) >= REMEMBERED_MAX:
                self._reported.clear()
            self._reported.add(agent_id)
