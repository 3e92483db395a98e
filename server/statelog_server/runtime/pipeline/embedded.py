"""Embedded mode: one thread stores records with fsync and answers, and another runs the rules on them.

The writer never waits for the rules. It leaves each stored batch in memory for them while there is room,
and they read from the store whatever they do not find there. The fold saves its position with its entries,
and after a restart reads on from that, so a crash at any point repeats work and loses none.
"""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from statelog_processors.local import LocalProcessor
from statelog_schemas.api.lag import Lag
from statelog_schemas.errors import StatelogError, Unavailable
from statelog_schemas.limits import MIB
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.record import Record
from statelog_schemas.times import now_us
from statelog_server.runtime.background import Background
from statelog_server.runtime.pipeline import Stats
from statelog_server.runtime.settings import Settings
from statelog_sinks.clickhouse.store import Entry, Store
from statelog_sinks.notify import Dispatcher

logger = logging.getLogger(__name__)

PARTITION = -1
TICK_SECONDS = 0.1
SAVE_SECONDS = 5.0
CATCH_UP_RECORDS = 2_000
# Of the stored records that wait in memory for the rules, counted as they were sent.
FRESH_BYTES_MAX = 8 * MIB
BEHIND_SECONDS_MAX = 15.0
# An insert that takes this long is stuck. After a refused one, a load balancer is kept away for as long.
INSERT_SECONDS_MAX = 30.0
WAIT_SECONDS_MAX = 120.0


@dataclass
class _StoreRequest:
    records: Sequence[Record]
    size_bytes: int
    done: Future[None] = field(default_factory=Future)


@dataclass
class _ForgetRequest:
    agent_ids: list[str]
    done: Future[None] = field(default_factory=Future)


class _StoreWriter:
    """Stores what is sent, and leaves it for the rules."""

    def __init__(self, store: Store, dispatcher: Dispatcher) -> None:
        self._store, self._dispatcher = store, dispatcher
        self.writes: queue.SimpleQueue[_StoreRequest] = queue.SimpleQueue()
        # The position of the last stored record, and the batches that the rules have not taken, with sizes.
        self.stored = -1
        self.fresh: deque[tuple[list[Entry], int]] = deque()
        self.news = threading.Event()
        self.stats = {"records": 0.0, "delay_seconds": 0.0}
        self.refusal: str | None = None
        self.refused_at = 0.0
        self._busy_since: float | None = None
        self._position = -1
        self._unsent_alerts: list[Alert] = []

    @property
    def stuck(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > INSERT_SECONDS_MAX

    def start_after(self, position: int) -> None:
        self._position = self.stored = position

    def run(self, stopping: threading.Event) -> None:
        """Store all waiting writes in one insert, since its cost hardly depends on its size."""
        while not stopping.is_set():
            try:
                writes = [self.writes.get(timeout=10 * TICK_SECONDS if self._unsent_alerts else TICK_SECONDS)]
            except queue.Empty:
                self._send_alerts()
                continue
            while not self.writes.empty():
                writes.append(self.writes.get())
            self._busy_since = time.monotonic()
            try:
                self._insert(writes)
            except StatelogError as error:
                self.refusal, self.refused_at = f"The store refused the last write: {error}", time.monotonic()
            else:
                self.refusal = None
            self._send_alerts()
            self._busy_since = None
            for write in writes:
                if self.refusal:
                    write.done.set_exception(Unavailable(self.refusal))
                else:
                    write.done.set_result(None)

    def _insert(self, writes: list[_StoreRequest]) -> None:
        records = [record for write in writes for record in write.records]
        arrival_us, first = now_us(), self._position + 1
        # A failed insert may still have landed, so its positions are never given out again.
        self._position += len(records)
        entries = [Entry(record, PARTITION, at, arrival_us) for at, record in enumerate(records, first)]
        self._unsent_alerts += self._store.insert(entries)
        if sum(size for _, size in self.fresh.copy()) < FRESH_BYTES_MAX:
            self.fresh.append(
                (entries, max(sum(write.size_bytes for write in writes), FRESH_BYTES_MAX // 256))
            )
        self.stored = self._position
        self.news.set()
        self.stats = (
            self.stats | {"records": self.stats["records"] + len(records)} | entries[0].delays(now_us())
        )

    def _send_alerts(self) -> None:
        """The store's own, such as on a divergence. After a crash here, Store.repair() finds them again."""
        if not self._unsent_alerts:
            return
        try:
            self._store.insert_alerts(self._unsent_alerts)
            self._dispatcher.submit(self._unsent_alerts)
            # An erasure that ran meanwhile has cleared the outbox too early for these.
            agent_ids = {alert.agent_id for alert in self._unsent_alerts}
            if erased := [agent_id for agent_id in agent_ids if self._store.is_erased(agent_id)]:
                self._dispatcher.forget(erased)
            self._unsent_alerts = []
        except StatelogError as error:
            logger.debug("The store's alerts must wait: %s", error)


class EmbeddedPipeline:
    def __init__(self, store: Store, dispatcher: Dispatcher, background: Background) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self._background = background
        self._writer = _StoreWriter(store, dispatcher)
        self._erasures: queue.SimpleQueue[_ForgetRequest] = queue.SimpleQueue()
        # The rules have seen all records up to this position, and all that arrived before this time.
        self._folded = -1
        self._folded_until_us = now_us()
        # The last position that was stored before this start, once the writer runs.
        self._inherited: int | None = None
        self._saved_at = self._ticked_at = time.monotonic()
        self._fold_stats: Mapping[str, float] = {}

    def ingest(self, records: Sequence[Record], messages: Sequence[bytes]) -> None:
        self._writer.writes.put(write := _StoreRequest(records, sum(map(len, messages))))
        _wait(write.done, "The store is too slow. Try again.")

    def wait_stored(self, timeout_seconds: float) -> None:
        """A record is stored before it is acknowledged, so there is never anything to wait for."""

    def store_lag(self) -> Lag:
        return Lag(0)

    def forget(self, tombstones: Mapping[str, str]) -> None:
        """This goes ahead of any records that wait for the rules, which then drop those of these agents."""
        self._erasures.put(erasure := _ForgetRequest(list(tombstones)))
        self._writer.news.set()
        _wait(erasure.done, "The rules are stuck, and have not forgotten the agents yet. Try again.")

    def takes_records(self) -> bool:
        writer = self._writer
        # A refusal must run out, since only a write that a load balancer lets through can end it.
        refusing = writer.refusal is not None and time.monotonic() - writer.refused_at < INSERT_SECONDS_MAX
        return self._inherited is not None and not (refusing or writer.stuck)

    def problems(self) -> list[str]:
        writer, problems = self._writer, []
        if self._inherited is None or self._folded < self._inherited:
            problems.append("The rules are catching up with the stored log.")
        elif (seconds := self._behind_seconds()) > BEHIND_SECONDS_MAX:
            problems.append(
                f"The rules are {seconds:.0f} s and {writer.stored - self._folded:,} records behind."
            )
        if writer.stuck:
            problems.append(f"The store has not finished a write in {INSERT_SECONDS_MAX:.0f} s.")
        return problems + ([writer.refusal] if writer.refusal else [])

    def stats(self) -> Stats:
        lag = max(0, self._writer.stored - self._folded)
        behind = {"lag": lag, "behind_seconds": self._behind_seconds() if lag else 0.0}
        return {"sink": self._writer.stats, "worker": {**self._fold_stats, **behind}}

    def fold(self, folder: Path, rules: Path | None) -> None:
        writer, stopping = self._writer, self._background.stopping
        with closing(LocalProcessor(folder, rules)) as processor:
            # The store's last position falls when repeats collapse or agents are erased.
            writer.start_after(max(self._store.last_position(), processor.position))
            self._folded, self._inherited = processor.position, writer.stored
            self._background.start("writer", lambda: writer.run(stopping))
            while not stopping.is_set():
                if self._folded >= writer.stored:
                    writer.news.wait(TICK_SECONDS)
                    writer.news.clear()
                self._fold_next(processor)
                now = now_us()
                self._tick(processor, now, caught_up=self._folded >= writer.stored)
            processor.save(everything=True)

    def _behind_seconds(self) -> float:
        return max(0, now_us() - self._folded_until_us) / 1e6

    def _fold_next(self, processor: LocalProcessor) -> None:
        """Process the next batch in memory, or else some of what lies before it in the store."""
        # In this order, no batch can come between the two.
        stored, fresh = self._writer.stored, self._writer.fresh
        end = fresh[0][0][0].position - 1 if fresh else stored
        if self._folded < end:
            found: list[Entry] = []
            self._background.persist(
                lambda: found.extend(self._store.read_after(self._folded, CATCH_UP_RECORDS))
            )
            if not (entries := [entry for entry in found if entry.position <= end]):
                self._folded = end
        else:
            entries = fresh.popleft()[0] if fresh else []
        for entry in entries:
            self._folded_until_us = entry.arrival_us
            processor.process(entry.record, entry.position, entry.arrival_us)
            self._folded = entry.position
            if processor.urgent or time.monotonic() - self._ticked_at > TICK_SECONDS:
                self._tick(processor, now_us(), caught_up=False)
                if self._background.stopping.is_set():
                    return

    def _tick(self, processor: LocalProcessor, now: int, caught_up: bool) -> None:
        erasures = [self._erasures.get() for _ in range(self._erasures.qsize())]
        for agent_id in (agent_id for erasure in erasures for agent_id in erasure.agent_ids):
            processor.erase(agent_id)
        if caught_up:
            self._folded_until_us = now
        processor.tick(now, caught_up)
        # Alerts become durable before the fold's position does. A crash in between raises them again.
        if alerts := processor.take_alerts():
            self._dispatcher.submit(alerts)
            self._background.persist(lambda: self._store.insert_alerts(alerts))
        if processor.urgent or time.monotonic() - self._saved_at > SAVE_SECONDS:
            processor.save()
            self._saved_at = time.monotonic()
        for erasure in erasures:
            self._dispatcher.forget(erasure.agent_ids)
            erasure.done.set_result(None)
        self._fold_stats, self._ticked_at = processor.stats(), time.monotonic()


def _wait(done: Future[None], too_late: str) -> None:
    try:
        done.result(WAIT_SECONDS_MAX)
    except TimeoutError:
        raise Unavailable(too_late) from None


@contextmanager
def embedded_pipeline(
    settings: Settings, store: Store, dispatcher: Dispatcher, failed: threading.Event
) -> Iterator[EmbeddedPipeline]:
    with Background(failed) as background:
        pipeline = EmbeddedPipeline(store, dispatcher, background)
        background.start("fold", lambda: pipeline.fold(settings.data / "fold", settings.rules))
        yield pipeline
