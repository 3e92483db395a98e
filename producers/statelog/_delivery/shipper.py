"""The background thread that takes records from the journal to Kafka or the server."""

import logging
import threading
import time
from collections.abc import Sequence

from statelog._delivery.journal import Journal, JournalRow
from statelog._delivery.retention import Retention
from statelog._delivery.transports import Transport
from statelog_schemas.backoff import Backoff
from statelog_schemas.errors import Conflict, InvalidInput, StatelogError
from statelog_schemas.limits import MIB

BATCH_RECORDS_MAX = 5_000
BATCH_BYTES_MAX = 4 * MIB
# The wait for more records before a batch goes, unless somebody is waiting for delivery.
LINGER_SECONDS = 0.02
# How often to look for records that other processes left behind.
IDLE_SECONDS = 1.0
POLL_SECONDS = 0.02
RETRY_SECONDS_MIN = 0.1
RETRY_SECONDS_MAX = 3.0
STOP_SECONDS = 1.0

logger = logging.getLogger("statelog")


class Shipper:
    def __init__(self, journal: Journal, transport: Transport, retention: Retention) -> None:
        self._journal, self._transport, self._retention = journal, transport, retention
        # Why the latest attempt failed, or None if it did not.
        self.error: str | None = None
        self.shipped_total = 0
        # Rejected records get one more try from each new Log, in case the cause was mended.
        self._retried_seq: int | None = 0
        self._reset()

    def _reset(self) -> None:
        self._work, self._hurry, self._stop = threading.Event(), threading.Event(), threading.Event()
        self._progress = threading.Condition()
        self._failures = 0
        self._thread: threading.Thread | None = None

    def notify(self) -> None:
        """There are records to ship."""
        if not self._work.is_set():
            with self._progress:
                if self._thread is None:
                    self._thread = threading.Thread(target=self._run, name="statelog-shipper", daemon=True)
                    self._thread.start()
            self._work.set()

    def wait(self, seq: int, timeout: float | None, *, patient: bool = True) -> bool:
        """Whether every record up to `seq` was shipped in time. Unless `patient`, one failure ends it."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        failures = self._failures
        if self._has_shipped(seq):
            return True
        self.notify()
        self._hurry.set()
        with self._progress:
            while not self._has_shipped(seq):
                left = deadline - time.monotonic()
                if left <= 0 or self._stop.is_set() or (not patient and self._failures > failures):
                    return False
                # Another process may be the one that ships.
                self._progress.wait(min(left, POLL_SECONDS))
        return True

    def after_fork(self) -> None:
        self._transport.after_fork()
        self._reset()

    def stop(self) -> None:
        for event in (self._stop, self._work, self._hurry):
            event.set()
        if self._thread is not None:
            self._thread.join(STOP_SECONDS)

    def _has_shipped(self, seq: int) -> bool:
        retrying = self._retried_seq is not None and self._journal.next_rejected(self._retried_seq)
        return not retrying and self._journal.progress()[0] >= seq

    def _run(self) -> None:
        backoff = Backoff(RETRY_SECONDS_MIN, RETRY_SECONDS_MAX)
        while not self._stop.is_set():
            self._work.wait(IDLE_SECONDS)
            self._hurry.wait(LINGER_SECONDS)
            self._work.clear()
            self._hurry.clear()
            try:
                self._ship()
                backoff.reset()
            except Exception as error:  # Whatever went wrong, the records are still in the journal.
                self._failed(error)
                self._stop.wait(RETRY_SECONDS_MIN)
                self._hurry.wait(backoff.after_failure() - RETRY_SECONDS_MIN)
                self._work.set()
        self._transport.close()

    def _ship(self) -> None:
        if self._stop.is_set() or self._has_shipped(self._journal.progress()[1]):
            return
        if not self._journal.begin_shipping():
            self._work.set()
            return
        try:
            while self._retried_seq is not None and (rows := self._journal.next_rejected(self._retried_seq)):
                self._deliver(rows)
                self._retried_seq = rows[0].seq
            self._retried_seq = None
            if rows := self._journal.next_batch(BATCH_RECORDS_MAX, BATCH_BYTES_MAX):
                self._deliver(rows)
            if self._journal.progress()[1] > (rows[-1].seq if rows else 0):
                self._work.set()
            if len(rows) == BATCH_RECORDS_MAX or sum(len(row.message) for row in rows) > BATCH_BYTES_MAX // 2:
                self._hurry.set()
            else:
                self._retention.when_caught_up()
        finally:
            self._journal.end_shipping()

    def _deliver(self, rows: Sequence[JournalRow]) -> None:
        # The mark comes after the send: a crash between the two repeats records, which readers skip.
        try:
            self._transport.send(rows, self._stop)
        except (InvalidInput, Conflict) as refusal:
            self._refused(rows, refusal)
            return
        self._journal.mark_shipped(rows)
        self.shipped_total += len(rows)
        self._retention.after_delivery(rows)
        if self.error is not None:
            logger.info("Records reach %s again.", self._transport.address)
            self.error = None
        with self._progress:
            self._progress.notify_all()

    def _refused(self, rows: Sequence[JournalRow], refusal: StatelogError) -> None:
        """Halve the batch until the refused record stands alone, and set that one aside."""
        if len(rows) > 1:
            self._deliver(rows[: len(rows) // 2])
            self._deliver(rows[len(rows) // 2 :])
            return
        [row] = rows
        known = self._journal.next_rejected(-1)
        self._journal.mark_shipped(rows, rejection=str(refusal))
        logger.log(
            logging.DEBUG if known else logging.ERROR,
            "Version %d of agent %r was refused, and stays in the journal. %s Log.status() lists it.",
            *(row.version, row.agent_id, refusal),
        )

    def _failed(self, error: Exception) -> None:
        if self.error is None and not self._stop.is_set():
            logger.warning(
                "Records do not reach %s, and wait in %s. %s",
                *(self._transport.address, self._journal.folder, error),
                exc_info=not isinstance(error, StatelogError),
            )
        self.error = str(error)
        with self._progress:
            self._failures += 1
            self._progress.notify_all()
