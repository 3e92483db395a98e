"""Embedded mode's way into the store: acknowledge from the intake file, and insert in batches.

The durable steps are, in order:

1. The records of all waiting requests go into the intake file, and are acknowledged.
2. A thread inserts what has gathered: when there is enough, when it is old enough, or when a read needs it.
3. The store's own alerts on those records are stored and sent.
4. The records leave the intake file. After a crash before this they are inserted again, and collapse.
"""

import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.errors import StatelogError, Unavailable
from statelog_schemas.limits import MIB
from statelog_schemas.record import Record, receive_batch
from statelog_schemas.times import now_us
from statelog_server.runtime.pipeline.intake import IntakeFile
from statelog_sinks.clickhouse.packing import pack
from statelog_sinks.clickhouse.store import Entry, Store
from statelog_sinks.notify import Dispatcher

logger = logging.getLogger(__name__)

PARTITION = -1
# An insert is due when any of these is reached.
INSERT_AFTER_SECONDS, INSERT_RECORDS, INSERT_BYTES = 2.0, 10_000, 8 * MIB
# With this much not yet inserted, writes wait.
WAITING_BYTES_MAX = 64 * MIB
# Kept free on the disk, so that what is acknowledged can also be inserted.
SPARE_BYTES = 40 * MIB
RETRY_SECONDS = 1.0
# An insert that takes this long is stuck.
INSERT_SECONDS_MAX = 30.0
WAIT_SECONDS_MAX = 120.0
_TICK_SECONDS = 0.25


class TakenBatch(NamedTuple):
    """Records that were acknowledged together. `size_bytes` counts them as they were sent."""

    entries: list[Entry]
    size_bytes: int


@dataclass
class _StoreRequest:
    records: Sequence[Record]
    messages: Sequence[bytes]
    is_done: bool = False
    refusal: str | None = None


class StoreWriter:
    """Thread-safe. `on_taken` gets each batch in the order of the log, before it is acknowledged.

    What an earlier run left in the intake file is in the store once this is made.
    """

    def __init__(
        self, path: Path, store: Store, dispatcher: Dispatcher, on_taken: Callable[[TakenBatch], None]
    ) -> None:
        self._store, self._dispatcher, self._on_taken = store, dispatcher, on_taken
        self._file = IntakeFile(path)
        self.stats = {"records": 0.0, "delay_seconds": 0.0}
        # Why the last write was refused and when, and why the last insert failed.
        self.refusal: str | None = None
        self.refused_at = 0.0
        self.outage: str | None = None
        self._requests: deque[_StoreRequest] = deque()
        self._committing = threading.Lock()
        # These change under `_changed`: what is acknowledged and not inserted, and who waits for it.
        self._changed = threading.Condition()
        self._waiting: list[TakenBatch] = []
        self._waiting_bytes, self._waiting_agents = 0, Counter[str]()
        self._due_at, self._failures = 0.0, 0
        self._busy_since: float | None = None
        try:
            self._insert_left_over()
        except BaseException:
            self._file.close()
            raise
        # The positions of the last record that was acknowledged, and of the last that is in the store.
        self.taken = self._inserted = self._last_given = store.last_position()

    @property
    def stuck(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > INSERT_SECONDS_MAX

    def start_after(self, position: int) -> None:
        """Call before the first write. The store's last position falls when repeats collapse."""
        self.taken = self._inserted = self._last_given = max(position, self.taken)

    def write(self, records: Sequence[Record], messages: Sequence[bytes]) -> None:
        """The records are durable on return. Their messages must be plain, as encode_record() makes them.

        Whichever thread comes first commits for all that wait.
        """
        if self._waiting_bytes > WAITING_BYTES_MAX:
            self._await(lambda: self._waiting_bytes <= WAITING_BYTES_MAX, WAIT_SECONDS_MAX)
        self._requests.append(request := _StoreRequest(records, messages))
        with self._committing:
            if not request.is_done:
                self._commit([self._requests.popleft() for _ in range(len(self._requests))])
        if request.refusal:
            raise Unavailable(request.refusal)

    def flush(self, timeout_seconds: float = WAIT_SECONDS_MAX, agent_id: str | None = None) -> None:
        """Return once all that was acknowledged is in the store, or all of one agent. Raises Unavailable."""
        wanted = self.taken
        if self._inserted < wanted and (agent_id is None or agent_id in self._waiting_agents):
            self._await(lambda: self._inserted >= wanted, timeout_seconds)

    def scrub(self) -> None:
        """Leave no copy in the intake file of anything that was acknowledged so far."""
        self.flush()
        self._file.scrub()

    def run(self, stopping: threading.Event) -> None:
        """Insert until told to stop, and then once more."""
        is_last = False
        while not is_last:
            with self._changed:
                while not (is_last := stopping.is_set()) and (seconds := self._seconds_until_due()) > 0:
                    self._changed.wait(min(seconds, _TICK_SECONDS))
                batches, self._due_at = list(self._waiting), time.monotonic() + INSERT_AFTER_SECONDS
            if batches and not self._insert_waiting(batches):
                stopping.wait(RETRY_SECONDS)

    def close(self) -> None:
        self._file.close()

    def _seconds_until_due(self) -> float:
        if self._waiting_bytes >= INSERT_BYTES or self.taken - self._inserted >= INSERT_RECORDS:
            return 0
        return self._due_at - time.monotonic() if self._waiting else _TICK_SECONDS

    def _commit(self, requests: list[_StoreRequest]) -> None:
        records = [record for request in requests for record in request.records]
        messages = [message for request in requests for message in request.messages]
        size = sum(map(len, messages))
        arrival_us, first = now_us(), self._last_given + 1
        # A failed write may still have landed, so its positions are never given out again.
        self._last_given += len(records)
        refusal: str | None = "The server failed while it took the records."
        try:
            spare = SPARE_BYTES + self._waiting_bytes + size
            entries = _entries(records, messages, first, arrival_us)
            principals = [(record.principal, record.team) for record in records]
            self._file.add(first, arrival_us, messages, principals, spare)
            self._note_taken(TakenBatch(entries, size))
            refusal = None
        except Unavailable as error:
            refusal, self.refused_at = f"The store refused the last write: {error}", time.monotonic()
        finally:
            self.refusal = refusal
            for request in requests:
                request.is_done, request.refusal = True, refusal

    def _note_taken(self, batch: TakenBatch) -> None:
        with self._changed:
            if not self._waiting:
                self._due_at = time.monotonic() + INSERT_AFTER_SECONDS
            self._waiting.append(batch)
            self._waiting_bytes += batch.size_bytes
            self._waiting_agents.update(entry.record.agent_id for entry in batch.entries)
            self.taken = batch.entries[-1].position
            if self._seconds_until_due() <= 0:
                self._changed.notify_all()
        self._on_taken(batch)

    def _await(self, is_reached: Callable[[], bool], timeout_seconds: float) -> None:
        deadline, failures = time.monotonic() + timeout_seconds, self._failures
        while True:
            with self._changed:
                if is_reached():
                    return
                if self._failures > failures:
                    raise Unavailable(self.outage or "The store failed to take records. Try again.")
                if (seconds := deadline - time.monotonic()) < 0:
                    raise Unavailable("The store is too slow. Try again.")
                if self._due_at and self._busy_since is None:
                    self._due_at = 0.0
                    self._changed.notify_all()
                self._changed.wait(min(seconds, _TICK_SECONDS))
                if is_reached():
                    return
            check_cancelled()

    def _insert_waiting(self, batches: list[TakenBatch]) -> bool:
        entries, self._busy_since = [entry for batch in batches for entry in batch.entries], time.monotonic()
        try:
            self._insert(entries)
            self.outage = None
        except StatelogError as error:
            if self.outage is None:
                logger.warning("Records wait in the intake file. %s", error)
            self.outage = f"The store refused the last insert: {error}"
        with self._changed:
            if self.outage:
                self._failures += 1
            else:
                del self._waiting[: len(batches)]
                self._waiting_bytes -= sum(batch.size_bytes for batch in batches)
                # Not in place, since flush() looks without the lock.
                self._waiting_agents = self._waiting_agents - Counter(
                    each.record.agent_id for each in entries
                )
                self._inserted = entries[-1].position
            self._busy_since = None
            self._changed.notify_all()
        return self.outage is None

    def _insert(self, entries: list[Entry]) -> None:
        if alerts := self._store.insert(entries):
            self._store.insert_alerts(alerts)
            self._dispatcher.submit(alerts)
            # An erasure that ran meanwhile has cleared the outbox too early for these.
            names = {each.agent_id for each in alerts}
            if erased := [
                it for it in names if self._store.is_erased(it) and not self._store.has_expired(it)
            ]:
                self._dispatcher.forget(erased)
        self._file.drop_until(entries[-1].position)
        counted = {"records": self.stats["records"] + len(entries)}
        self.stats = self.stats | counted | entries[0].delays(now_us())

    def _insert_left_over(self) -> None:
        left_over, self._file.left_over = self._file.left_over, []
        entries = []
        for batch in left_over:
            records, messages = zip(*receive_batch(batch.messages), strict=True)
            for record, principal in zip(records, batch.principals, strict=False):
                record.principal, record.team = principal
            entries += _entries(records, messages, batch.position, batch.arrival_us)
        if entries:
            self._insert(entries)
        self._file.scrub()


def _entries(
    records: Sequence[Record], messages: Sequence[bytes], first: int, arrival_us: int
) -> list[Entry]:
    return [
        Entry(record, PARTITION, position, arrival_us, pack(record, message))
        for position, (record, message) in enumerate(zip(records, messages, strict=True), first)
    ]
