"""Embedded mode: store a batch with fsync, answer, then fold it.

The store is the only queue that lasts. The fold saves its position with its entries, and after a
restart reads on from there, so a crash at any point repeats work and loses none.
"""

import queue
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from statelog_processors.local import LocalProcessor
from statelog_schemas.api.lag import Lag
from statelog_schemas.errors import StatelogError, Unavailable
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.record import Record
from statelog_schemas.times import now_us
from statelog_server.runtime.background import Background
from statelog_server.runtime.pipeline import Stats, erase_records
from statelog_server.runtime.settings import Settings
from statelog_sinks.clickhouse.store import Entry, Store
from statelog_sinks.notify import Dispatcher

PARTITION = -1
TICK_SECONDS = 0.1
SAVE_SECONDS = 5.0
CATCH_UP_RECORDS = 2_000
# A full queue makes the writer wait, and with it the agents' shippers.
FOLD_BATCHES_MAX = 8
WAIT_SECONDS_MAX = 120.0


@dataclass
class _Request:
    records: Sequence[Record]
    done: Future[None] = field(default_factory=Future)


@dataclass
class _StoredBatch:
    entries: list[Entry]
    alerts: list[Alert]


class EmbeddedPipeline:
    def __init__(self, store: Store, dispatcher: Dispatcher, background: Background) -> None:
        self._store = store
        self._dispatcher = dispatcher
        self._background = background
        self._requests: queue.SimpleQueue[_Request] = queue.SimpleQueue()
        self._to_fold: queue.Queue[_StoredBatch | _Request] = queue.Queue(FOLD_BATCHES_MAX)
        self._position = self._folded = -1
        self._caught_up = threading.Event()
        self._store_problem: str | None = None
        self._sink_stats = {"records": 0.0, "delay_seconds": 0.0}
        self._fold_stats: Mapping[str, float] = {}

    def ingest(self, records: Sequence[Record], messages: Sequence[bytes]) -> None:
        self._requests.put(request := _Request(records))
        self._wait(request)

    def wait_stored(self, timeout_seconds: float) -> None:
        """A record is stored before it is acknowledged, so there is never anything to wait for."""

    def store_lag(self) -> Lag:
        return Lag(0)

    def forget(self, tombstones: Mapping[str, str]) -> None:
        self._hand_to_fold(request := _Request(erase_records(tombstones)))
        self._wait(request)

    def problems(self) -> list[str]:
        starting = [] if self._caught_up.is_set() else ["The rules are catching up with the stored log."]
        return starting + ([self._store_problem] if self._store_problem else [])

    def stats(self) -> Stats:
        return {
            "sink": self._sink_stats,
            "worker": {**self._fold_stats, "lag": self._position - self._folded},
        }

    def _write(self) -> None:
        """Store all waiting requests in one insert, since its cost hardly depends on its size."""
        while not self._background.stopping.is_set():
            try:
                requests = [self._requests.get(timeout=TICK_SECONDS)]
            except queue.Empty:
                continue
            while not self._requests.empty():
                requests.append(self._requests.get())
            try:
                self._insert([record for request in requests for record in request.records])
            except StatelogError as error:
                self._store_problem = f"The store refused the last write: {error}"
            else:
                self._store_problem = None
            for request in requests:
                if self._store_problem:
                    request.done.set_exception(Unavailable(self._store_problem))
                else:
                    request.done.set_result(None)

    def fold(self, folder: Path, rules: Path | None) -> None:
        with closing(LocalProcessor(folder, rules)) as processor:
            # The store's last position falls when repeats collapse or agents are erased.
            self._position = end = max(self._store.last_position(), processor.position)
            self._background.start("writer", self._write)
            self._catch_up(processor, end)
            saved = time.monotonic()
            while not self._background.stopping.is_set():
                try:
                    work = self._to_fold.get(timeout=TICK_SECONDS)
                except queue.Empty:
                    work = _StoredBatch([], [])
                if isinstance(work, _Request):
                    self._erase(processor, work)
                else:
                    self._process(processor, work, caught_up=self._to_fold.empty())
                if time.monotonic() - saved > SAVE_SECONDS:
                    processor.save()
                    saved = time.monotonic()
            processor.save(everything=True)

    def _insert(self, records: list[Record]) -> None:
        arrival_us, first = now_us(), self._position + 1
        # A failed insert may still have landed, so its positions are never given out again.
        self._position += len(records)
        entries = [Entry(record, PARTITION, at, arrival_us) for at, record in enumerate(records, first)]
        self._hand_to_fold(_StoredBatch(entries, self._store.insert(entries)))
        self._sink_stats["records"] += len(records)
        self._sink_stats = self._sink_stats | entries[0].delays(now_us())

    def _catch_up(self, processor: LocalProcessor, end: int) -> None:
        # Whatever lies beyond `end` reaches the fold through its queue.
        position = processor.position
        while position < end and not self._background.stopping.is_set():
            stored = self._store.read_after(position, CATCH_UP_RECORDS)
            entries = [entry for entry in stored if entry.position <= end]
            self._process(processor, _StoredBatch(entries, []), caught_up=False)
            processor.save()
            position = entries[-1].position if entries else end
        self._folded = end
        self._caught_up.set()

    def _process(self, processor: LocalProcessor, batch: _StoredBatch, caught_up: bool) -> None:
        for entry in batch.entries:
            processor.process(entry.record, entry.position, entry.arrival_us)
        if batch.entries:
            self._folded = batch.entries[-1].position
        processor.tick(now_us(), caught_up)
        # Alerts become durable before the fold's position does. A crash in between raises them again.
        if alerts := batch.alerts + processor.take_alerts():
            self._dispatcher.submit(alerts)
            self._background.persist(lambda: self._store.insert_alerts(alerts))
        self._fold_stats = processor.stats()

    def _erase(self, processor: LocalProcessor, request: _Request) -> None:
        for record in request.records:
            processor.process(record, self._folded, record.time_us)
        self._process(processor, _StoredBatch([], []), caught_up=False)
        processor.save()
        self._dispatcher.forget([record.agent_id for record in request.records])
        request.done.set_result(None)

    def _hand_to_fold(self, work: _StoredBatch | _Request) -> None:
        while not self._background.stopping.is_set():
            try:
                return self._to_fold.put(work, timeout=TICK_SECONDS)
            except queue.Full:
                continue
        return None

    def _wait(self, request: _Request) -> None:
        try:
            request.done.result(WAIT_SECONDS_MAX)
        except TimeoutError:
            raise Unavailable("The pipeline is too far behind. Try again.") from None


@contextmanager
def embedded_pipeline(
    settings: Settings, store: Store, dispatcher: Dispatcher, failed: threading.Event
) -> Iterator[EmbeddedPipeline]:
    with Background(failed) as background:
        pipeline = EmbeddedPipeline(store, dispatcher, background)
        background.start("fold", lambda: pipeline.fold(settings.data / "fold", settings.rules))
        yield pipeline
