"""What happens to a record once it is built: into the journal, and from there to the server or Kafka."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from statelog import _cancellation
from statelog._delivery.contact import Contact
from statelog._delivery.in_memory import MemoryJournal
from statelog._delivery.journal import Journal, JournalRow
from statelog._delivery.leases import HeldLease, LeaseKeeper
from statelog._delivery.losses import Losses
from statelog._delivery.outgoing import Backlog, Outgoing
from statelog._delivery.past import Past
from statelog._delivery.reconciler import ANSWER_SECONDS, Reconciler
from statelog._delivery.retention import Retention
from statelog._delivery.shipper import Shipper
from statelog._delivery.transports import Transport
from statelog.errors import AgentErased, Closed, JournalError, JournalFull, NotDelivered
from statelog.options import DeliveryOptions, Lease
from statelog_schemas.errors import InvalidInput, Unavailable
from statelog_schemas.record import Record

# What a record does at a full journal: as the Log's `when_full` says, raise at once, or go in all the same.
IfFull = Literal["as_configured", "raise", "exceed"]

_PROGRESS_SECONDS = 0.5
# No server is stopped, restored and started in less time than this.
_RESTORE_SECONDS_MIN = 1.0

logger = logging.getLogger("statelog")


class Delivery:
    """One for each Log, shared by its agents. Without a transport, records stay in the journal.

    Without a folder, the journal is in memory.
    """

    def __init__(self, folder: Path | None, transport: Transport | None, options: DeliveryOptions) -> None:
        self.options, url = options, options.url
        self.goes_to_kafka = transport is not None and not transport.answers
        self.journal = journal = (
            MemoryJournal(options.journal_bytes_max)
            if folder is None
            else Journal(folder, options.journal_bytes_max, options.durability == "fsync")
        )
        # With nothing on disk to go by, an agent must not start anew just because the server is away.
        self.resumes_from_server = folder is None and bool(url)
        self._leases, self._contact = LeaseKeeper(url, options) if url else None, Contact()
        self.outgoing, self.losses = Outgoing(journal), Losses(journal.database)
        self._retention = Retention(journal, options.history_versions, has_server=bool(url))
        self._reconciler = (
            Reconciler(journal, self.losses, self._retention, url, options.token) if url else None
        )
        self.shipper = (
            Shipper(journal, transport, self._retention, self.losses, self._reconciler, self._contact)
            if transport
            else None
        )
        self.past = Past(
            journal,
            options,
            self._bring_server_up_to_date if transport else None,
            # Whether the server answers says nothing of Kafka.
            self._contact if transport and transport.answers else Contact(),
        )
        # Whether append() can take long enough that a coroutine should call it on a thread.
        self.append_may_wait = options.when_full == "block" or options.durability == "fsync"
        # Another process may ship this one's records, so it keeps its own list of what to ask about.
        self._asks_after_sending = self._reconciler if self.goes_to_kafka else None
        self.losses.log_new()

    def append(self, record: Record, message: bytes, generation: int, if_full: IfFull) -> None:
        """Journal a record. Raises JournalChanged if the journal's file is no longer of that generation."""
        try:
            self.journal.append(record, message, generation)
        except JournalFull:
            self._append_when_full(record, message, generation, if_full)
        if self._asks_after_sending:
            self._asks_after_sending.note_unconfirmed(record.agent_id, record.version)
        if self.shipper:
            self.shipper.notify()

    def take_lease(self, agent_id: str, terms: Lease) -> HeldLease:
        if self._leases is None:
            raise InvalidInput(
                "An exclusive agent needs a Log with the server's URL, since that gives the lease."
            )
        return self._leases.take(agent_id, terms)

    def append_under_lease(self, lease: HeldLease, record: Record, message: bytes) -> None:
        """Have the server take a record. The journal only keeps a copy, so it never sends one late."""
        facts = {"agent_id": record.agent_id, "version": record.version}
        subject = f"Version {record.version} of agent {record.agent_id!r}"
        try:
            answer = lease.keeper.write(lease, message)
        except Unavailable as outage:
            raise NotDelivered(
                f"{subject} may or may not be in the log. Open the agent again to see. {outage}",
                **facts,
            ) from None
        if answer["erased"]:
            raise AgentErased(f"{subject} was not stored. The agent was erased or has expired.", **facts)
        with suppress(JournalError, Closed):
            if self._reconciler:
                self._reconciler.heard(answer["epoch"])
            self.journal.keep_delivered(record, message)
            if record.anchor or record.kind == "end":
                row = JournalRow(
                    0, record.agent_id, record.version, record.kind, bool(record.anchor), message
                )
                self._retention.after_delivery([row])
                self._retention.when_caught_up()

    def hand_over(self, agent_id: str, timeout_seconds: float | None) -> bool:
        """Wait until an agent's records are delivered, unless that is known to be in vain."""
        seconds = self.options.close_timeout_seconds if timeout_seconds is None else timeout_seconds
        deadline = time.monotonic() + seconds
        with suppress(JournalError, Closed):
            if not self.journal.has_undelivered(agent_id):
                return True
            if self.shipper is None or self._contact.is_down or seconds <= 0:
                return False
            # One failure may only mean that an idle connection was closed.
            for _ in range(2):
                backlog, seconds = Backlog(self.outgoing), deadline - time.monotonic()
                if self.shipper.wait(backlog.is_shipped, seconds, patient=False):
                    return not self.journal.has_undelivered(agent_id)
            # A wait that the caller has cut short says little about the server.
            self._contact.is_down |= timeout_seconds is None and not _cancellation.is_requested()
        return False

    def acknowledge(self, agent_id: str, version: int) -> None:
        """With the durability "delivered", wait for a record. Raises NotDelivered."""
        if self.options.durability != "delivered" or self.shipper is None:
            return
        shipped = self.shipper.wait(Backlog(self.outgoing).is_shipped, self.options.delivery_timeout_seconds)
        if shipped and self._asks_after_sending:
            self._asks_after_sending.check(math.inf)
        facts = {"agent_id": agent_id, "version": version}
        if loss := self.losses.covering(agent_id, version):
            error = AgentErased if loss.kind == "erased" else NotDelivered
            raise error(f"Version {version} of agent {agent_id!r} was not stored. {loss.reason}", **facts)
        if not shipped and self.journal.has_undelivered(agent_id):
            why = f"It will be sent again. {self.shipper.error or ''}".strip()
        elif refused := [row for row in self.outgoing.rejections() if row[:2] == (agent_id, version)]:
            why = refused[0].reason
        else:
            return
        raise NotDelivered(
            f"Version {version} of agent {agent_id!r} is in the journal, but not delivered. {why}", **facts
        )

    def flush(self, timeout_seconds: float | None, heal: Callable[[], object]) -> bool:
        """`heal` has the open agents write what a damaged journal has lost of them."""
        shipped = self._drain(timeout_seconds, heal, _RESTORE_SECONDS_MIN, patient=True)
        return not self.losses.take_news() and shipped and not self.outgoing.rejections()

    def ship(self, patience_seconds: float, on_progress: Callable[[], object]) -> int:
        """Ship the records that are there now, for as long as some get through. Returns how many are left."""
        if self._reconciler:
            self._reconciler.compare(None, max(patience_seconds, ANSWER_SECONDS))
        backlog = Backlog(self.outgoing)
        fewest, progressed_at = backlog.left(), time.monotonic()
        while self.shipper and not self.shipper.wait(backlog.is_shipped, _PROGRESS_SECONDS):
            on_progress()
            if (left := backlog.left()) < fewest:
                fewest, progressed_at = left, time.monotonic()
            elif time.monotonic() - progressed_at > patience_seconds:
                break
        if self._asks_after_sending:
            self._asks_after_sending.check(math.inf)
        return backlog.left()

    def ship_before_closing(self, timeout_seconds: float, heal: Callable[[], object]) -> None:
        # A journal whose disk has gone must not hide the program's own error, or its exit status.
        with suppress(JournalError):
            self._drain(timeout_seconds, heal, math.inf, patient=False)
            self.losses.log_new()

    def close(self, timeout_seconds: float) -> None:
        if self.shipper:
            # Other threads may have written since ship_before_closing().
            with suppress(JournalError):
                if self.shipper.error is None:
                    self.shipper.wait(Backlog(self.outgoing).is_shipped, timeout_seconds, patient=False)
            self.shipper.stop()
        if self._leases:
            self._leases.close(timeout_seconds)
        if isinstance(self.journal, MemoryJournal) and (pending := self.outgoing.progress().pending):
            logger.error(
                "%d records were not delivered, and are lost with a Log that has no journal.", pending
            )
        if self._reconciler:
            self._reconciler.close()
        self.past.close()
        with suppress(JournalError):
            self.journal.close()

    def before_fork(self) -> None:
        # SQLite forbids carrying a connection through a fork. Each side connects again when it needs to.
        self.journal.database.lock.acquire()
        with suppress(JournalError):
            self.outgoing.progress()  # The connection may be the last way to a deleted file's records.
        self.journal.database.disconnect()

    def after_fork(self, in_child: bool) -> None:
        self.journal.database.lock.release()
        if in_child:
            self.journal.drop_locks()
            self.past.connect()
            if self._leases:
                self._leases.connect()
            if self._reconciler:
                self._reconciler.connect()
            if self.shipper:
                self.shipper.after_fork()

    def _drain(
        self, timeout_seconds: float | None, heal: Callable[[], object], trusted_seconds: float, patient: bool
    ) -> bool:
        """Shipping may show that the journal is damaged or the server restored, and so bring more to ship."""
        deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)
        generation = None
        while generation != self.journal.database.generation:
            generation = self.outgoing.progress().generation
            heal()
            backlog = Backlog(self.outgoing)
            if self.shipper is None:
                return backlog.is_shipped()
            if not self.shipper.wait(backlog.is_shipped, deadline - time.monotonic(), patient=patient):
                return False
            if self._reconciler:
                self._reconciler.check(trusted_seconds, min(ANSWER_SECONDS, deadline - time.monotonic()))
                if not self.shipper.wait(backlog.is_shipped, deadline - time.monotonic(), patient=patient):
                    return False
        return True

    def _bring_server_up_to_date(self, agent_id: str, timeout_seconds: float) -> bool:
        """Ship what the server lacks of an agent. Returns whether it lacked anything."""
        assert self.shipper is not None
        if self._reconciler:
            self._reconciler.compare(agent_id, timeout_seconds)
        if not self.journal.has_undelivered(agent_id):
            return False
        self.shipper.wait(Backlog(self.outgoing).is_shipped, timeout_seconds, patient=False)
        return True

    def _append_when_full(self, record: Record, message: bytes, generation: int, if_full: IfFull) -> None:
        blocks = if_full == "as_configured" and self.options.when_full == "block"
        while True:
            before = self.outgoing.progress()
            self._retention.shrink(len(message))
            try:
                return self.journal.append(record, message, generation, beyond_limit=if_full == "exceed")
            except JournalFull:
                if not blocks or self.shipper is None or not before.pending:
                    raise
            self.shipper.wait(lambda: self.outgoing.progress() != before, None)  # noqa: B023
            _cancellation.proceed()
