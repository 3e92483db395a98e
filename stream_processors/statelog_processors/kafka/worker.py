"""The Faust worker: feeds fetches to its partitions' stages, runs their timers, and checkpoints them."""

import asyncio
import logging
import os
import signal
import threading
import time
from collections.abc import Awaitable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from aiokafka import TopicPartition

from statelog_infra.topics import message_limits
from statelog_processors.core.alerting import NEVER, SECOND_US
from statelog_processors.core.guard import RuleGuard
from statelog_processors.core.stage import SNAPSHOTS
from statelog_processors.kafka.app import FETCH_RECORDS_MAX, build_app
from statelog_processors.kafka.changelog import Changelogs
from statelog_processors.kafka.checkpoint import Checkpointer
from statelog_processors.kafka.cluster import NotOwner
from statelog_processors.kafka.internals import Fetch, Internals
from statelog_processors.kafka.output import Output
from statelog_processors.kafka.partition import FEED_SECONDS_MAX, Partition
from statelog_processors.kafka.status import WorkerStatus
from statelog_processors.rules.loader import RulesFile
from statelog_processors.table import TableFile
from statelog_schemas.errors import SetupError, StatelogError
from statelog_schemas.garbage import collect_seldom
from statelog_schemas.prices import Prices
from statelog_schemas.times import now_us
from statelog_schemas.topics import KafkaSettings

__all__ = ["WorkerStatus", "run_worker"]

TICK_SECONDS = 0.1
CHECKPOINT_SECONDS_MIN, CHECKPOINT_SECONDS_MAX = 1.0, 8.0
# Checkpoints are spaced so that encoding takes about this share of the time.
CHECKPOINT_SHARE = 0.1
# A partition that is further behind, or a worker out of touch for longer, runs no timers.
BEHIND_US_MAX = 5 * SECOND_US
HANG_SECONDS = 120
VERDICT_TOPIC_SECONDS = 10
LAST_CHECKPOINT_SECONDS_MAX, FAUST_STOP_SECONDS_MAX = 30, 10

log = logging.getLogger(__name__)


def run_worker(
    settings: KafkaSettings,
    rules_path: Path | None,
    folder: Path,
    status: WorkerStatus,
    *,
    per_record: bool = False,
    limits: Mapping[str, int] | None = None,
    prices: Prices | None = None,
) -> int:
    """Run in the main thread until SIGTERM or SIGINT, and return an exit status. The topics must exist,
    and the caller must hold the folder.

    `per_record` takes records one by one from a Faust stream, which is slower, for comparison.
    `limits` is what message_limits() returns, for a caller that has asked already.
    """
    rules = RulesFile(rules_path, prices)
    limits = limits or message_limits(settings)
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("faust", "mode", "aiokafka"):
        logging.getLogger(name).setLevel(logging.DEBUG if log.isEnabledFor(logging.DEBUG) else logging.ERROR)
    # The changelog is the truth. A file from an earlier run may hold agents that were erased since.
    for leftover in folder.glob("table.sqlite*"):
        leftover.unlink()

    async def main() -> int:
        return await Worker(settings, limits, rules, file, folder, status, per_record).run()

    with closing(TableFile(folder / "table.sqlite")) as file:
        finished = threading.Event()
        status.progress()
        threading.Thread(target=_watch, args=(status, finished), name="watchdog", daemon=True).start()
        collect_seldom()
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        try:
            return loop.run_until_complete(main())
        finally:
            finished.set()
            status.running = False


def _watch(status: WorkerStatus, finished: threading.Event) -> None:
    while not finished.wait(1):
        if status.silent_seconds > HANG_SECONDS:
            log.error(
                "The worker has got nowhere for %d s and ends: check that Kafka is reachable.", HANG_SECONDS
            )
            os._exit(1)


class Worker:
    def __init__(
        self, settings: KafkaSettings, limits: Mapping[str, int], rules: RulesFile, file: TableFile,
        folder: Path, status: WorkerStatus, per_record: bool,
    ) -> None:  # fmt: skip
        self._rules, self._file, self._status, self._per_record = rules, file, status, per_record
        self._changelogs = Changelogs(file)
        self._app = build_app(settings, folder, self._changelogs, self._on_event)
        self._settings = settings
        self._kafka = Internals(self._app, limits)
        self._output = Output(self._kafka, settings)
        self._guard = RuleGuard(status.counts)
        self._checkpoints = Checkpointer(settings, self._kafka, self._output, file, self._changelogs)
        self._sources, self._changelog_topics = self._checkpoints.sources, self._checkpoints.changelog_topics
        # A new list for each assignment, and None between a revocation and the next.
        self._assigned: list[int] | None = None
        self._partitions: dict[int, Partition] = {}
        # The topic partitions of the fetch at hand whose messages are not all processed yet.
        self._unfed: set[TopicPartition] = set()
        self._checkpointing = asyncio.Lock()
        self._caught_up_us = NEVER
        self._stop = asyncio.Event()
        self._failure: BaseException | None = None

    async def run(self) -> int:
        app, loop = self._app, asyncio.get_running_loop()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop.set)
        app.on_partitions_revoked.connect(self._on_revoked)
        app.on_partitions_assigned.connect(self._on_assigned)
        app.finalize()
        self._kafka.intercept(self._on_fetch)
        self._kafka.recover_with(lambda: self._guarded(self._recover()))
        jobs = (app.start(), self._tick_forever(), self._checkpoint_forever(), self._await_verdict_topic())
        tasks = [asyncio.create_task(self._guarded(job)) for job in jobs]
        await self._stop.wait()
        try:
            await asyncio.wait_for(self._guarded(self._release()), LAST_CHECKPOINT_SECONDS_MAX)
        except TimeoutError:
            log.warning("The last checkpoint ran out of time. The next worker will redo its records.")
        self._report()
        for task in tasks:
            task.cancel()
        await asyncio.wait([asyncio.create_task(app.stop())], timeout=FAUST_STOP_SECONDS_MAX)
        if any(
            not each.daemon and type(each).__module__.startswith("mode") for each in threading.enumerate()
        ):
            # Faust's consumer thread would keep the process alive.
            threading.Timer(2, os._exit, [int(self._failure is not None)]).start()
        return int(self._failure is not None)

    async def _guarded(self, job: Any) -> None:
        """Faust swallows errors in several of its callbacks. Ours end the process."""
        try:
            await job
        except Exception as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._status.running = False
        self._stop.set()

    def _report(self) -> None:
        if isinstance(self._failure, StatelogError):
            log.error("%s", self._failure)
        elif self._failure is not None:
            log.error("The worker stops, and will go on from its last checkpoint.", exc_info=self._failure)

    async def _on_assigned(self, app: Any, assigned: Any, **_: Any) -> None:
        self._assigned = sorted(each.partition for each in assigned if each.topic == self._sources[SNAPSHOTS])
        for topic in (*self._sources, *self._changelog_topics):
            if sorted(each.partition for each in assigned if each.topic == topic) != self._assigned:
                self._fail(
                    SetupError(
                        f"The topics {topic} and {self._sources[SNAPSHOTS]} need equally many partitions."
                    )
                )
        self._changelogs.keep_only(set(self._assigned))

    async def _recover(self) -> None:
        if (assigned := self._assigned) is None:
            return
        with suppress(NotOwner):
            async with self._kafka.fetching:
                if self._status.running:
                    return
                await self._restore(assigned)
                # Not sooner: a fetch can wait for a rebalance, whose revocation waits for this lock.
                async with self._checkpointing:
                    await self._begin(assigned)

    def _check_owner(self, assigned: list[int]) -> None:
        if assigned is not self._assigned or self._stop.is_set():
            raise NotOwner

    async def _restore(self, assigned: list[int]) -> None:
        """Read each changelog from where our table stops to its end."""
        kafka, changelogs = self._kafka, self._changelogs
        spaces = {
            TopicPartition(topic, number): space
            for space, topic in enumerate(self._changelog_topics)
            for number in assigned
        }
        ends = await kafka.call(kafka.consumer.end_offsets(list(spaces))) if spaces else {}
        self._check_owner(assigned)
        for place, end in ends.items():
            if changelogs.read.get((place.partition, spaces[place]), 0) > end:
                changelogs.forget(place.partition)
        starts = {place: changelogs.read.get((place.partition, space), 0) for place, space in spaces.items()}
        await kafka.call(self._seek(starts))
        while behind := {place for place, end in ends.items() if (kafka.progress(place)[0] or 0) < end}:
            fetched = await kafka.fetch(behind)
            self._check_owner(assigned)
            for place, messages in fetched.items():
                changelogs.restore(place.partition, spaces[place], messages)
                self._status.progress()

    async def _begin(self, assigned: list[int]) -> None:
        self._check_owner(assigned)
        points = await self._checkpoints.starting_points(assigned) if assigned else {}
        places = {
            TopicPartition(topic, number): bookmark.parts_from
            for number, (offsets, _) in points.items()
            for topic, bookmark in zip(self._sources, offsets, strict=True)
        }
        await self._kafka.call(self._seek(places))
        self._check_owner(assigned)
        for number, (offsets, changelog_end) in points.items():
            self._changelogs.finish_restoring(number)
            table = self._file.partition(number)
            partition = Partition(number, offsets, self._rules.rules, table, self._guard)
            partition.changelog_end = changelog_end
            partition.agents.listen_from(now_us())
            self._partitions[number] = partition
        self._caught_up_us = NEVER
        self._status.progress()
        self._status.note_level(True)
        self._status.running = True
        log.info("The worker owns partitions %s.", ", ".join(map(str, assigned)) or "none")

    async def _seek(self, offsets: dict[TopicPartition, int]) -> None:
        consumer = self._kafka.consumer
        for place, offset in offsets.items():
            if place not in consumer.assignment():
                raise NotOwner
            consumer.seek(place, offset)

    async def _on_revoked(self, app: Any, revoked: Any, **_: Any) -> None:
        await self._guarded(self._release())

    async def _release(self) -> None:
        """Save what we may, and drop all live entries: whoever is next starts from the changelog."""
        self._assigned, self._status.running = None, False
        async with self._checkpointing:
            partitions, self._partitions = list(self._partitions.values()), {}
            if partitions and self._failure is None:
                with suppress(NotOwner):
                    await self._checkpoints.take(partitions, now_us(), everything=True)
            for partition in partitions:
                partition.close()
            self._changelogs.forget_contested()

    async def _on_fetch(self, fetch: Awaitable[Fetch]) -> Fetch:
        assigned = self._assigned
        fetched = await fetch
        if assigned is not self._assigned or not self._status.running:
            return {}  # Recovery seeks every partition after a rebalance.
        try:
            for_faust = await self._take(fetched)
            if fetched:
                await self._output.publish(list(self._partitions.values()), summaries=False)
        except Exception as error:
            self._fail(error)
            return {}
        return for_faust

    async def _take(self, fetched: Fetch) -> Fetch:
        assigned, for_faust = self._assigned, {}
        self._unfed = set(fetched)
        try:
            for place, messages in fetched.items():
                if place.topic in self._changelog_topics:
                    self._changelogs.watch(
                        place.partition, self._changelog_topics.index(place.topic), messages
                    )
                elif self._per_record:
                    for_faust[place] = messages
                else:
                    partition, started = self._partitions[place.partition], time.monotonic()
                    done = False
                    while not done:
                        done = partition.feed(self._sources.index(place.topic), messages)
                        if time.monotonic() - started > FEED_SECONDS_MAX:
                            await self._catch_breath()
                            if assigned is not self._assigned or not self._status.running:
                                return {}
                self._unfed.discard(place)
        finally:
            self._unfed = set()
        return for_faust

    async def _catch_breath(self) -> None:
        """In a slow fetch: let alerts out and save, so that a restart does not begin the fetch again."""
        await asyncio.sleep(0)
        async with self._checkpointing:
            if self._status.running:
                with suppress(NotOwner):
                    await self._checkpoints.take(list(self._partitions.values()), now_us())
                    self._status.progress()

    def _on_event(self, message: Any) -> None:
        if self._status.running and message.generation_id == self._app.consumer_generation_id:
            fields = {name: getattr(message, name) for name in ("topic", "offset", "key", "value", "headers")}
            one = SimpleNamespace(**fields, timestamp=round(message.timestamp * 1000))
            try:
                self._partitions[message.partition].feed(self._sources.index(message.topic), [one])
            except Exception as error:
                self._fail(error)

    async def _await_verdict_topic(self) -> None:
        """If it is missing, somebody may create it while we run."""
        while self._settings.verdicts.name not in self._kafka.limits:
            await asyncio.sleep(VERDICT_TOPIC_SECONDS)
            with suppress(StatelogError):
                self._kafka.limits = await asyncio.to_thread(message_limits, self._settings)

    async def _tick_forever(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if crash := self._kafka.crash:
                raise RuntimeError("Faust has crashed.") from crash
            partitions = list(self._partitions.values())
            if self._rules.reload(now_us()):
                for stage in (stage for partition in partitions for stage in partition.stages):
                    stage.use(self._rules.rules)
            if self._status.running:
                self._run_timers(partitions, now_us())
                await self._output.publish(partitions, summaries=True)

    def _run_timers(self, partitions: list[Partition], now: int) -> None:
        """Each stage's clock is the time up to which it has read, so a backlog looks like no silence."""
        in_touch = self._status.silent_seconds < self._checkpoint_seconds() + BEHIND_US_MAX / SECOND_US
        lag, slowest = 0, now
        for partition in partitions:
            for space, topic in enumerate(self._sources):
                position, end = self._kafka.progress(place := TopicPartition(topic, partition.number))
                fed_all = not self._per_record and place not in self._unfed
                read = (position or 0) if fed_all else partition.next_offsets[space]
                has_read_all = end is not None and read >= end
                clock = now if has_read_all else partition.arrivals_us[space]
                if has_read_all and in_touch:
                    partition.note_quiet(space)
                slowest = min(slowest, clock)
                if space == SNAPSHOTS:
                    lag += max(0, (end or 0) - read)
                    if not in_touch:
                        partition.agents.listen_from(now)
                    elif now - clock < BEHIND_US_MAX:
                        partition.agents.tick(min(clock, now))
        # Groups wait a moment longer, for the summaries of what was just read.
        caught_up = in_touch and now - slowest < BEHIND_US_MAX
        self._caught_up_us = min(self._caught_up_us, now) if caught_up else NEVER
        self._status.note_level(now - slowest < BEHIND_US_MAX)
        if now - self._caught_up_us > SECOND_US:
            for partition in partitions:
                partition.groups.tick(slowest)
        self._status.gauges.update(
            agents_in_memory=sum(len(partition.agents.live) for partition in partitions),
            partitions=len(partitions),
            lag=lag,
            delay_seconds=(now - slowest) / SECOND_US if slowest else 0,
            rules_rejected=int(bool(self._rules.error)),
            rules_paused=self._guard.paused_rules(),
        )

    def _checkpoint_seconds(self) -> float:
        if self._status.gauges.get("lag", 0) > FETCH_RECORDS_MAX:
            return CHECKPOINT_SECONDS_MAX  # The backlog will soon change the same agents again.
        wanted = self._checkpoints.encoding_seconds / CHECKPOINT_SHARE
        return min(max(wanted, CHECKPOINT_SECONDS_MIN), CHECKPOINT_SECONDS_MAX)

    async def _checkpoint_forever(self) -> None:
        last = time.monotonic()
        while True:
            await asyncio.sleep(TICK_SECONDS)
            urgent = any(stage.urgent for each in self._partitions.values() for stage in each.stages)
            if not urgent and time.monotonic() - last < self._checkpoint_seconds():
                continue
            async with self._checkpointing:
                if self._status.running:
                    # A refused commit is followed by a revocation.
                    with suppress(NotOwner):
                        await self._checkpoints.take(list(self._partitions.values()), now_us())
                        self._note_progress()
            last = time.monotonic()

    def _note_progress(self) -> None:
        """A commit alone shows nothing: it also succeeds while Faust has our partitions paused."""
        polled = self._kafka.polled
        if all((topic, number) in polled for topic in self._sources for number in self._partitions):
            polled.clear()
            self._status.progress()
