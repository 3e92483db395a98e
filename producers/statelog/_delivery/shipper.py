"""The background thread that takes records from the journal to Kafka or the server."""

import logging
import threading
import time
from collections.abc import Callable, Sequence

from statelog import _cancellation
from statelog._delivery.contact import Contact
from statelog._delivery.database import JournalChanged
from statelog._delivery.journal import Journal, JournalRow
from statelog._delivery.losses import Losses
from statelog._delivery.outgoing import Outgoing
from statelog._delivery.reconciler import Reconciler
from statelog._delivery.retention import Retention
from statelog._delivery.transports import Transport
from statelog_schemas.api.ingest import Accepted
from statelog_schemas.backoff import Backoff
from statelog_schemas.errors import Conflict, InvalidInput, StatelogError
from statelog_schemas.limits import MIB

BATCH_RECORDS_MAX = 5_000
BATCH_BYTES_MAX = 4 * MIB
# The wait for more records before a batch goes, unless somebody is waiting for delivery. A request costs
# the agent as much CPU as several records do.
LINGER_SECONDS = 0.05
# How often to look for records that other processes left behind.
IDLE_SECONDS = 1.0
POLL_SECONDS = 0.02
RETRY_SECONDS_MIN = 0.1
RETRY_SECONDS_MAX = 3.0
STOP_SECONDS = 1.0

logger = logging.getLogger("statelog")


class Shipper:
    def __init__(
        self,
        journal: Journal,
        transport: Transport,
        retention: Retention,
        losses: Losses,
        reconciler: Reconciler | None,
        contact: Contact,
    ) -> None:
        self._contact = contact
        self._journal, self._outgoing, self._transport = journal, Outgoing(journal), transport
        self._retention, self._losses, self._reconciler = retention, losses, reconciler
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

    def hurry(self) -> None:
        """Ship now, without waiting for more records."""
        self.notify()
        self._hurry.set()

    def wait(self, is_done: Callable[[], bool], timeout: float | None, *, patient: bool = True) -> bool:
        """Ship at once until `is_done`, and return whether it is. Unless `patient`, a failure ends it."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        failures = self._failures
        if not self._is_retrying() and is_done():
            return True
        self.hurry()
        with self._progress:
            while self._is_retrying() or not is_done():
                left = deadline - time.monotonic()
                is_stopped = self._stop.is_set() or _cancellation.is_requested()
                if left <= 0 or is_stopped or (not patient and self._failures > failures):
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

    def _is_retrying(self) -> bool:
        return self._retried_seq is not None and bool(self._outgoing.next_rejected(self._retried_seq))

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
            except JournalChanged:
                self._stop.wait(RETRY_SECONDS_MIN)
                self._work.set()
            except Exception as error:  # Whatever went wrong, the records are still in the journal.
                self._failed(error)
                self._stop.wait(RETRY_SECONDS_MIN)
                self._hurry.wait(backoff.after_failure() - RETRY_SECONDS_MIN)
                self._work.set()
        self._transport.close()

    def _ship(self) -> None:
        if self._stop.is_set():
            return
        self._losses.log_new()
        if self._reconciler and self.error and self._transport.answers:
            # The outage may have been a restore. What the server has lost should reach it first.
            self._reconciler.check(trusted_seconds=0)
        elif self._reconciler:
            self._reconciler.check_if_due()
        if not (self._is_retrying() or self._outgoing.progress().pending):
            return
        if not self._journal.begin_shipping():
            self._work.set()
            return
        try:
            # Read before the rows are. If the file is replaced in between, they are only sent twice.
            generation = self._journal.database.generation
            while self._retried_seq is not None and (rows := self._outgoing.next_rejected(self._retried_seq)):
                self._deliver(rows, generation)
                self._retried_seq = rows[0].seq
            self._retried_seq = None
            rows = self._outgoing.next_batch(BATCH_RECORDS_MAX, BATCH_BYTES_MAX)
            if rows and generation == self._journal.database.generation:
                self._deliver(rows, generation)
            if self._outgoing.progress().pending:
                self._work.set()
            if len(rows) == BATCH_RECORDS_MAX or sum(len(row.message) for row in rows) > BATCH_BYTES_MAX // 2:
                self._hurry.set()
            else:
                self._retention.when_caught_up()
        finally:
            self._journal.end_shipping()

    def _deliver(self, rows: Sequence[JournalRow], generation: int) -> None:
        # The mark comes after the send: a crash between the two repeats records, which readers skip.
        # What the answer says is noted before the mark, because a waiting writer looks once it sees that.
        try:
            answer = self._transport.send(rows, self._stop)
        except (InvalidInput, Conflict) as refusal:
            self._refused(rows, generation, refusal)
            return
        self._contact.is_down = False
        erased = self._take_in(answer, rows)
        if not self._outgoing.mark_sent(rows, generation):
            return
        self.shipped_total += sum(row.agent_id not in erased for row in rows) if erased else len(rows)
        self._retention.drop_erased(erased)
        if self.error is not None:
            logger.info("Records reach %s again.", self._transport.address)
            self.error = None
        with self._progress:
            self._progress.notify_all()
        # A new epoch is dealt with before anything is trimmed that the server may need again.
        if self._reconciler:
            self._reconciler.check_if_due()
        self._retention.after_delivery(rows)

    def _take_in(self, answer: Accepted | None, rows: Sequence[JournalRow]) -> dict[str, tuple[int, int]]:
        """Returns the erased agents among the rows, each with its first and last version there."""
        erased: dict[str, tuple[int, int]] = {}
        if self._reconciler and answer is None:
            for row in rows:
                self._reconciler.note_unconfirmed(row.agent_id, row.version)
        # A server of release 0.1 says neither its epoch nor who was erased.
        if self._reconciler and answer and "epoch" in answer:
            self._reconciler.heard(answer["epoch"])
            if named := set(answer["erased"]):
                for row in (row for row in rows if row.agent_id in named):
                    erased[row.agent_id] = erased.get(row.agent_id, (row.version,))[0], row.version
                self._losses.note_erased(erased)
        return erased

    def _refused(self, rows: Sequence[JournalRow], generation: int, refusal: StatelogError) -> None:
        """Halve the batch until the refused record stands alone, and set that one aside."""
        if len(rows) > 1:
            self._deliver(rows[: len(rows) // 2], generation)
            self._deliver(rows[len(rows) // 2 :], generation)
            return
        [row] = rows
        known = self._outgoing.next_rejected(-1)
        self._outgoing.mark_sent(rows, generation, rejection=str(refusal))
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
        self.error, self._contact.is_down = str(error), True
        with self._progress:
            self._failures += 1
            self._progress.notify_all()
