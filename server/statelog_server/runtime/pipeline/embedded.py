"""Embedded mode: the store writer takes records durably, and a thread runs the rules on them.

Each batch is left in memory for the rules while there is room, and they read from the store whatever they do
not find there. That costs more, so a large write waits a moment for room, unless they are already behind.
The fold saves its position with its entries, and after a restart reads on from that, so a crash at any point
repeats work and loses none.

An agent may be waiting for the rules. So they give directives and verdicts at once, and leave the slow work
of storing and notifying alerts to another thread. They wait for that only before they save their position.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from statelog_processors.local import LocalProcessor
from statelog_schemas.api.lag import Lag
from statelog_schemas.errors import Unavailable
from statelog_schemas.limits import MIB
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.record import Record
from statelog_schemas.times import now_us
from statelog_server.control.verdicts import ActOn, VerdictBoard, VerdictKey
from statelog_server.runtime.background import Background
from statelog_server.runtime.pipeline import OnTaken, Stats
from statelog_server.runtime.pipeline.store_writer import (
    INSERT_SECONDS_MAX,
    WAIT_SECONDS_MAX,
    StoreWriter,
    TakenBatch,
)
from statelog_server.runtime.settings import Settings
from statelog_sinks.clickhouse.store import Entry, Store
from statelog_sinks.notify import Dispatcher

TICK_SECONDS = 0.1
# A save writes the whole state of each changed agent, so a backlog is saved less often.
SAVE_SECONDS, BACKLOG_SAVE_SECONDS = 5.0, 30.0
# The rules read this many records from the store at once, or more where the last ones were small.
CATCH_UP_RECORDS, CATCH_UP_RECORDS_MAX, CATCH_UP_BYTES = 2_000, 20_000, 4 * MIB
# Of the records that wait in memory for the rules, counted as they were sent, and a little for each batch.
FRESH_BYTES_MAX, BATCH_BYTES = 32 * MIB, 1024
# A write of this many records waits up to this long for the rules to make room.
BULK_RECORDS, ROOM_SECONDS = 100, 2.0
BEHIND_SECONDS_MAX = 15.0
# With this many batches of alerts not yet stored, the rules wait.
ALERT_BATCHES_MAX = 1000
# For this long after a start, a verdict that is asked for may have been given before it.
RECALL_SECONDS, RECALLS_MAX = 300.0, 10_000


@dataclass
class _ForgetRequest:
    agent_ids: list[str]
    done: Future[None] = field(default_factory=Future)


class EmbeddedPipeline:
    reads_lag = False

    def __init__(
        self,
        data: Path,
        store: Store,
        dispatcher: Dispatcher,
        background: Background,
        on_taken: OnTaken,
        act_on: ActOn,
        verdicts: VerdictBoard,
    ) -> None:
        self._act_on, self._verdicts = act_on, verdicts
        self._started_at = time.monotonic()
        self._recalls: deque[VerdictKey] = deque(maxlen=RECALLS_MAX)
        # The batches of alerts that are not yet stored. The first may be under way.
        self._alerts: deque[list[Alert]] = deque()
        self._alerts_changed = threading.Condition()
        self._is_folding = self._is_storing_alerts = True
        self._store = store
        self._dispatcher = dispatcher
        self._background = background
        self._on_taken = on_taken
        self.writer = StoreWriter(data / "intake.sqlite", store, dispatcher, self._note_taken)
        # The batches that the rules have not taken, and the bytes of all that were put there and taken out.
        self._fresh: deque[TakenBatch] = deque()
        self._fresh_in = self._fresh_out = 0
        self._room = threading.Condition()
        # The last position for which there was no room.
        self._left_out = -1
        self._catch_up_records = CATCH_UP_RECORDS
        self._news = threading.Event()
        self._erasures: queue.SimpleQueue[_ForgetRequest] = queue.SimpleQueue()
        # The rules are told of all records up to the first position, and have seen all up to the second.
        self._offered = self._folded = -1
        # They have seen all that arrived before this time.
        self._folded_until_us = now_us()
        # The last position that was taken before this start.
        self._inherited = -1
        self._saved_at = self._ticked_at = time.monotonic()
        self._fold_stats: Mapping[str, float] = {}

    def start(self, processor: LocalProcessor) -> None:
        self.writer.start_after(processor.position)
        self._folded, self._inherited, self._offered = (
            processor.position,
            self.writer.taken,
            self.writer.taken,
        )
        self._background.start("writer", lambda: self.writer.run(self._background.stopping))
        if self._inherited >= 0:
            self._verdicts.on_miss = self._recall
        self._background.start("storing of alerts", self._store_alerts)
        self._background.start("fold", lambda: self._fold(processor))

    def ingest(self, records: Sequence[Record], messages: Sequence[bytes]) -> None:
        if len(records) >= BULK_RECORDS:
            with self._room:
                self._room.wait_for(self._is_writable, ROOM_SECONDS)
        self.writer.write(records, messages)

    def wait_stored(self, timeout_seconds: float, agent_id: str | None = None) -> None:
        # A caller that will not wait has always been told that all is stored.
        self.writer.flush(max(timeout_seconds, INSERT_SECONDS_MAX), agent_id)

    def store_lag(self) -> Lag:
        return Lag(0)

    def forget(self, tombstones: Mapping[str, str]) -> None:
        """This goes ahead of any records that wait for the rules, which then drop those of these agents."""
        self._erasures.put(erasure := _ForgetRequest(list(tombstones)))
        self._news.set()
        self.writer.scrub()
        try:
            erasure.done.result(WAIT_SECONDS_MAX)
        except TimeoutError:
            raise Unavailable(
                "The rules are stuck, and have not forgotten the agents yet. Try again."
            ) from None

    def publish(self, alerts: Sequence[Alert]) -> None:
        alerts = self._act_on(alerts)
        self._dispatcher.submit(alerts)
        self._store.insert_alerts(alerts)

    def takes_records(self) -> bool:
        writer = self.writer
        # A refusal must run out, since only a write that a load balancer lets through can end it.
        refusing = writer.refusal is not None and time.monotonic() - writer.refused_at < INSERT_SECONDS_MAX
        return not (refusing or writer.outage or writer.stuck)

    def problems(self) -> list[str]:
        writer, problems = self.writer, []
        if self._folded < self._inherited:
            problems.append("The rules are catching up with the stored log.")
        elif (seconds := self._behind_seconds()) > BEHIND_SECONDS_MAX:
            problems.append(
                f"The rules are {seconds:.0f} s and {writer.taken - self._folded:,} records behind."
            )
        if writer.stuck:
            problems.append(f"The store has not finished a write in {INSERT_SECONDS_MAX:.0f} s.")
        return problems + [each for each in (writer.refusal, writer.outage) if each]

    def stats(self) -> Stats:
        lag = max(0, self.writer.taken - self._folded)
        behind = {"lag": lag, "behind_seconds": self._behind_seconds() if lag else 0.0}
        return {"sink": self.writer.stats, "worker": {**self._fold_stats, **behind}}

    def _is_writable(self) -> bool:
        # The rest of the room is for the writes that pass here at the same time, and for small ones.
        return self._fresh_in - self._fresh_out < FRESH_BYTES_MAX // 4 or self._folded < self._left_out

    def _note_taken(self, batch: TakenBatch) -> None:
        self._on_taken([entry.record for entry in batch.entries])
        if self._fresh_in - self._fresh_out < FRESH_BYTES_MAX:
            self._fresh.append(batch)
            self._fresh_in += batch.size_bytes + BATCH_BYTES
        else:
            self._left_out = batch.entries[-1].position
            fitting = CATCH_UP_BYTES * len(batch.entries) // batch.size_bytes
            self._catch_up_records = min(max(CATCH_UP_RECORDS, fitting), CATCH_UP_RECORDS_MAX)
        self._offered = batch.entries[-1].position
        self._news.set()

    def _fold(self, processor: LocalProcessor) -> None:
        try:
            while not self._background.stopping.is_set():
                if self._folded >= self._offered:
                    self._news.wait(TICK_SECONDS)
                    self._news.clear()
                self._fold_next(processor)
                now = now_us()
                self._tick(processor, now, caught_up=self._folded >= self._offered)
            self._await_alerts(0)
            processor.save(everything=True)
        finally:
            with self._alerts_changed:
                self._is_folding = False
                self._alerts_changed.notify_all()
            processor.close()

    def _recall(self, key: VerdictKey) -> None:
        if time.monotonic() - self._started_at < RECALL_SECONDS:
            self._recalls.append(key)
            self._news.set()

    def _answer(self, processor: LocalProcessor) -> None:
        """Give the directives, then the verdicts, and then hand the alerts on."""
        alerts = processor.take_alerts()
        verdicts = processor.take_verdicts(alerts)
        alerts = self._act_on(alerts)
        if verdicts:
            alerts += [each for each in self._verdicts.post(verdicts) if each not in alerts]
        if alerts:
            self._await_alerts(ALERT_BATCHES_MAX)
            with self._alerts_changed:
                self._alerts.append(alerts)
                self._alerts_changed.notify_all()

    def _await_alerts(self, batches: int) -> None:
        """Return once no more than this many batches of alerts are still to be stored."""
        with self._alerts_changed:
            self._alerts_changed.wait_for(lambda: len(self._alerts) <= batches or not self._is_storing_alerts)
            if not self._is_storing_alerts:
                raise Unavailable("The alerts could not be stored.")

    def _store_alerts(self) -> None:
        changed = self._alerts_changed
        try:
            while True:
                with changed:
                    changed.wait_for(lambda: self._alerts or not self._is_folding)
                    if not (batches := list(self._alerts)):
                        return
                alerts = [alert for batch in batches for alert in batch]
                self._dispatcher.submit(alerts)
                self._background.persist(partial(self._store.insert_alerts, alerts))
                with changed:
                    for _ in batches:
                        self._alerts.popleft()
                    changed.notify_all()
        finally:
            with changed:
                self._is_storing_alerts = False
                changed.notify_all()

    def _behind_seconds(self) -> float:
        return max(0, now_us() - self._folded_until_us) / 1e6

    def _fold_next(self, processor: LocalProcessor) -> None:
        """Process the next batch in memory, or else some of what lies before it in the store."""
        # In this order, no batch can come between the two.
        offered, fresh = self._offered, self._fresh
        end = fresh[0].entries[0].position - 1 if fresh else offered
        entries: list[Entry] = []
        if self._folded < end:
            self._background.persist(lambda: entries.extend(self._read_stored(end)))
            if not entries:
                self._folded = end
        elif fresh:
            entries, size_bytes = fresh.popleft()
            with self._room:
                self._fresh_out += size_bytes + BATCH_BYTES
                self._room.notify_all()
        for entry in entries:
            self._folded_until_us = entry.arrival_us
            processor.process(entry.record, entry.position, entry.arrival_us)
            self._folded = entry.position
            if processor.is_awaited:
                self._answer(processor)
            if processor.urgent or time.monotonic() - self._ticked_at > TICK_SECONDS:
                self._tick(processor, now_us(), caught_up=False)
                if self._background.stopping.is_set():
                    return

    def _read_stored(self, end: int) -> list[Entry]:
        self.writer.flush()
        return [
            each
            for each in self._store.read_after(self._folded, self._catch_up_records)
            if each.position <= end
        ]

    def _tick(self, processor: LocalProcessor, now: int, caught_up: bool) -> None:
        erasures = [self._erasures.get() for _ in range(self._erasures.qsize())]
        for agent_id in (agent_id for erasure in erasures for agent_id in erasure.agent_ids):
            processor.erase(agent_id)
        if caught_up:
            self._folded_until_us = now
        processor.tick(now, caught_up)
        while self._recalls:
            processor.repeat_verdict(*self._recalls.popleft())
        self._answer(processor)
        # Alerts become durable before the fold's position does. A crash in between raises them again.
        # A save that is merely due waits for a moment at which none is under way, but not for ever.
        unsaved_seconds = time.monotonic() - self._saved_at
        due_seconds = (SAVE_SECONDS if caught_up else BACKLOG_SAVE_SECONDS) * (2 if self._alerts else 1)
        if erasures or processor.urgent or unsaved_seconds > due_seconds:
            self._await_alerts(0)
            processor.save()
            self._saved_at = time.monotonic()
        for erasure in erasures:
            self._dispatcher.forget(erasure.agent_ids)
            erasure.done.set_result(None)
        self._fold_stats, self._ticked_at = processor.stats(), time.monotonic()


@contextmanager
def embedded_pipeline(
    settings: Settings,
    store: Store,
    dispatcher: Dispatcher,
    failed: threading.Event,
    on_taken: OnTaken,
    act_on: ActOn,
    verdicts: VerdictBoard,
) -> Iterator[EmbeddedPipeline]:
    background = Background(failed)
    pipeline = EmbeddedPipeline(settings.data, store, dispatcher, background, on_taken, act_on, verdicts)
    with closing(pipeline.writer), background:
        pipeline.start(LocalProcessor(settings.data / "fold", settings.rules, settings.prices))
        yield pipeline
