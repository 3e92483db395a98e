"""Finds out whether the server still has what was delivered, and has the journal send what it lacks.

A server that is restored from a backup has lost its latest records, and cannot know it. But it has an
epoch, a random name that is new at each start and comes with every acknowledgement. The journal remembers
the epochs that it was compared with, and an unknown one starts a comparison. So a Log that is writing
over HTTP pays nothing, and any other asks one small question now and then.
"""

import logging
import threading
import time
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from statelog._delivery import tables
from statelog._delivery.database import retried
from statelog._delivery.journal import Journal
from statelog._delivery.losses import Losses
from statelog._delivery.outgoing import Outgoing
from statelog._delivery.retention import Retention
from statelog.http import Http
from statelog_schemas.api.ingest import COMPARED_MAX, CompareRecords, Comparison, RecordName
from statelog_schemas.errors import StatelogError, UnreadableRecord
from statelog_schemas.record import decode_record

# How often a Log that has heard nothing from the server asks for its epoch.
ASK_EVERY_SECONDS = 10.0
ANSWER_SECONDS = 5.0
# Several servers may stand behind one address, each with its own epoch.
EPOCHS_MAX = 64
UNCONFIRMED_AGENTS_MAX = 100_000
# A failed attempt is followed by a pause this many times its length, so a hung server costs little.
_PAUSE_FACTOR = 5

ItemT = TypeVar("ItemT")

logger = logging.getLogger("statelog")


class Reconciler:
    """Thread-safe. It never raises for a server that does not answer, or that is too old to compare."""

    def __init__(
        self, journal: Journal, losses: Losses, retention: Retention, url: str, token: str | None
    ) -> None:
        self._journal, self._outgoing = journal, Outgoing(journal)
        self._losses, self._retention = losses, retention
        self._url, self._token = url, token
        self._known_epoch = self._new_epoch = ""
        self._heard_at = self._tried_at = self._paused_until = float("-inf")
        self.connect()

    def connect(self) -> None:
        """Also for the child of a fork."""
        self._http = Http(self._url, self._token)
        self._checking = threading.Lock()
        # By agent, the first and last version that went to Kafka since the server was last asked.
        self._unconfirmed: dict[str, tuple[int, int]] = {}

    def close(self) -> None:
        self._http.close()

    def heard(self, epoch: str) -> None:
        """Call with each epoch that the server names, before marking what it acknowledged as sent."""
        self._heard_at = time.monotonic()
        if epoch in (self._known_epoch, self._new_epoch):
            return
        if epoch in self._epochs() or not self._journal.has_delivered():
            self._remember(epoch)
        else:
            self._new_epoch, self._tried_at = epoch, float("-inf")

    def note_unconfirmed(self, agent_id: str, version: int) -> None:
        """For a record that goes straight to Kafka, which cannot say whether its agent was erased."""
        if known := self._unconfirmed.get(agent_id):
            self._unconfirmed[agent_id] = min(known[0], version), max(known[1], version)
        elif len(self._unconfirmed) < UNCONFIRMED_AGENTS_MAX:
            self._unconfirmed[agent_id] = version, version

    def check_if_due(self) -> None:
        now = time.monotonic()
        has_question = self._new_epoch or self._unconfirmed or now > self._heard_at + ASK_EVERY_SECONDS
        if has_question and now > self._tried_at + ASK_EVERY_SECONDS:
            self.check(ASK_EVERY_SECONDS)

    def check(self, trusted_seconds: float, timeout_seconds: float = ANSWER_SECONDS) -> None:
        """Settle all open questions. What the server said within `trusted_seconds` is not asked again."""
        if timeout_seconds <= 0 or not self._checking.acquire(timeout=timeout_seconds):
            return
        started = time.monotonic()
        try:
            if started < self._paused_until:
                return
            is_stale = started > self._heard_at + trusted_seconds and self._journal.has_delivered()
            if self._unconfirmed or is_stale:
                self._ask_about_erasures(timeout_seconds)
            if epoch := self._new_epoch:
                self._compare(None, timeout_seconds)
                self._remember(epoch)
        except StatelogError as error:
            self._paused_until = time.monotonic() + _PAUSE_FACTOR * (time.monotonic() - started)
            logger.debug("The journal was not compared with the server. %s", error)
        finally:
            self._tried_at = time.monotonic()
            self._checking.release()

    def compare(self, agent_id: str | None, timeout_seconds: float) -> int:
        """Compare one agent or all, whatever the epoch. Returns how many records are to be sent again."""
        try:
            return self._compare(agent_id, timeout_seconds)
        except StatelogError as error:
            level = logging.WARNING if agent_id is None else logging.DEBUG
            logger.log(level, "It is unknown whether the server still has all that was delivered. %s", error)
            return 0

    def _ask_about_erasures(self, seconds: float) -> None:
        for asked in _batches(list(self._unconfirmed.items())) if self._unconfirmed else [[]]:
            versions = dict(asked)
            answer = self._http.ask(CompareRecords(agents=list(versions)), timeout=seconds)
            self.heard(answer["epoch"])
            if erased := answer["erased"]:
                self._losses.note_erased({agent_id: versions[agent_id] for agent_id in erased})
                self._retention.drop_erased(erased)
            for agent_id, span in asked:
                if self._unconfirmed.get(agent_id) == span:
                    del self._unconfirmed[agent_id]

    def _compare(self, agent_id: str | None, seconds: float) -> int:
        # The latest record of each agent is enough to clear all but a few of them.
        found = self._ask(self._names(self._journal.latest_delivered(agent_id)), seconds)
        doubtful = {*found.first_absent, *found.gaps, *found.diverged}
        found = self._ask(self._all_names(doubtful), seconds)
        if any(self._beyond_repair(found)):
            # With Kafka, the sink may only be behind.
            found = self._ask(self._all_names(doubtful), seconds, fresh=True)
        for name, first, last in self._beyond_repair(found):
            self._losses.note_gap(name, first, last)
        # The later records go too, so that the rules see them in order.
        count = sum(self._outgoing.send_again(name, first) for name, first in found.first_absent.items())
        if count:
            logger.warning(
                "The server at %s lacks records that were delivered, perhaps after a restore. "
                "%d records of %d agents are sent again.",
                *(self._url, count, len(found.first_absent)),
            )
        return count

    def _ask(self, names: Iterable[RecordName], seconds: float, fresh: bool = False) -> "_Findings":
        found = _Findings()
        for batch in _batches(names):
            answer = self._http.ask(CompareRecords(records=batch), fresh=fresh, timeout=seconds)
            found.add(answer)
            self._retention.drop_erased(answer["erased"])
        return found

    def _all_names(self, agents: Collection[str]) -> Iterator[RecordName]:
        return self._names(
            (name, version)
            for name in sorted(agents)
            for version in self._journal.versions(name, tables.DELIVERED)
        )

    def _names(self, places: Iterable[tuple[str, int]]) -> Iterator[RecordName]:
        for agent_id, version in places:
            if (message := self._journal.message(agent_id, version)) is not None:
                try:
                    yield {
                        "agent_id": agent_id,
                        "version": version,
                        "hash": decode_record(message).hash.hex(),
                    }
                except UnreadableRecord:
                    continue

    def _beyond_repair(self, found: "_Findings") -> Iterator[tuple[str, int, int]]:
        """The parts of the server's gaps that the journal does not have either."""
        for agent_id, gaps in found.gaps.items():
            held = self._journal.versions(agent_id)
            for first, last in gaps:
                for version in (*(each for each in held if first <= each <= last), last + 1):
                    if first < version:
                        yield agent_id, first, version - 1
                    first = version + 1

    @retried
    def _epochs(self) -> list[str]:
        with self._journal.database.reading() as connection:
            return (tables.fact(connection, "epochs") or "").split()

    @retried
    def _remember(self, epoch: str) -> None:
        with self._journal.database.transaction() as connection:
            if epoch not in (known := self._epochs()):
                epochs = " ".join([*known, epoch][-EPOCHS_MAX:])
                connection.execute("REPLACE INTO facts VALUES ('epochs', ?)", (epochs,))
        self._known_epoch = epoch
        if self._new_epoch == epoch:
            self._new_epoch = ""


class _Findings:
    """Several answers together. An agent's records must be asked about in order."""

    def __init__(self) -> None:
        self.first_absent: dict[str, int] = {}
        self.gaps: dict[str, list[tuple[int, int]]] = {}
        self.diverged: set[str] = set()

    def add(self, answer: Comparison) -> None:
        for name in answer["absent"]:
            self.first_absent.setdefault(name["agent_id"], name["version"])
        self.gaps |= answer["gaps"]
        self.diverged.update(answer["diverged"])


def _batches(items: Iterable[ItemT]) -> Iterator[list[ItemT]]:
    remaining = iter(items)
    while batch := list(islice(remaining, COMPARED_MAX)):
        yield batch
