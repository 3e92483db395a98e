"""What happens to a record once it is built: into the journal, and from there to the server or Kafka."""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from statelog._delivery.journal import Journal
from statelog._delivery.past import Past
from statelog._delivery.retention import Retention
from statelog._delivery.shipper import Shipper
from statelog._delivery.transports import Transport
from statelog.errors import JournalError, JournalFull, NotDelivered
from statelog.options import DeliveryOptions
from statelog_schemas.record import Record

_PROGRESS_SECONDS = 0.5


class Delivery:
    """One for each Log, shared by its agents. Without a transport, records stay in the journal."""

    def __init__(self, folder: Path, transport: Transport | None, options: DeliveryOptions) -> None:
        self.options = options
        self.journal = Journal(folder, options.journal_bytes_max, options.durability == "fsync")
        self.past = Past(
            self.journal,
            options.url,
            options.token,
            options.resume_timeout_seconds,
            ships=transport is not None,
        )
        self._retention = Retention(self.journal, options.history_versions, has_server=bool(options.url))
        self.shipper = Shipper(self.journal, transport, self._retention) if transport else None
        # Whether append() can take long enough that a coroutine should call it on a thread.
        self.append_may_wait = options.when_full == "block" or options.durability == "fsync"

    def append(self, record: Record, message: bytes, may_wait: bool) -> int:
        """Journal a record, and return its place in the journal."""
        try:
            seq = self.journal.append(record, message)
        except JournalFull:
            seq = self._append_when_full(record, message, may_wait and self.options.when_full == "block")
        if self.shipper:
            self.shipper.notify()
        return seq

    def acknowledge(self, agent_id: str, version: int, seq: int) -> None:
        """With the durability "delivered", wait for a record. Raises NotDelivered."""
        if self.options.durability != "delivered" or self.shipper is None:
            return
        if not self.shipper.wait(seq, self.options.delivery_timeout_seconds):
            why = f"It will be sent again. {self.shipper.error or ''}".strip()
        elif refused := [row for row in self.journal.rejections() if row[:2] == (agent_id, version)]:
            why = refused[0].reason
        else:
            return
        raise NotDelivered(
            f"Version {version} of agent {agent_id!r} is in the journal, but not delivered. {why}",
            agent_id=agent_id,
            version=version,
        )

    def flush(self, timeout_seconds: float | None) -> bool:
        delivered, written = self.journal.progress()
        shipped = self.shipper.wait(written, timeout_seconds) if self.shipper else delivered >= written
        return shipped and not self.journal.rejections()

    def ship(self, patience_seconds: float, on_progress: Callable[[], object]) -> int:
        """Ship the records that are there now, for as long as some get through. Returns how many are left."""
        reached, last = self.journal.progress()
        progressed_at = time.monotonic()
        while self.shipper and not self.shipper.wait(last, _PROGRESS_SECONDS):
            on_progress()
            if (delivered := self.journal.progress()[0]) > reached:
                reached, progressed_at = delivered, time.monotonic()
            elif time.monotonic() - progressed_at > patience_seconds:
                break
        return max(0, last - self.journal.progress()[0])

    def close(self, timeout_seconds: float) -> None:
        # A journal whose disk has gone must not hide the program's own error, or its exit status.
        if self.shipper:
            with suppress(JournalError):
                self.shipper.wait(self.journal.progress()[1], timeout_seconds, patient=False)
            self.shipper.stop()
        self.past.close()
        with suppress(JournalError):
            self.journal.close()

    def before_fork(self) -> None:
        # SQLite forbids carrying a connection through a fork. Each side connects again when it needs to.
        self.journal.database.lock.acquire()
        self.journal.database.disconnect()

    def after_fork(self, in_child: bool) -> None:
        self.journal.database.lock.release()
        if in_child:
            self.journal.drop_locks()
            self.past.connect()
            if self.shipper:
                self.shipper.after_fork()

    def _append_when_full(self, record: Record, message: bytes, block: bool) -> int:
        while True:
            delivered, written = self.journal.progress()
            self._retention.shrink(len(message))
            try:
                return self.journal.append(record, message)
            except JournalFull:
                if not block or self.shipper is None or delivered == written:
                    raise
            self.shipper.wait(delivered + 1, None)
