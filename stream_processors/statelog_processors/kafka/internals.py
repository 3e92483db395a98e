"""Every use of private parts of Faust 0.15.3 and aiokafka 0.14. Check each when either pin moves."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

from aiokafka import TopicPartition, codec
from aiokafka.errors import BrokerResponseError, CommitFailedError, IllegalStateError

from statelog_infra.assembler import Bookmark
from statelog_processors.kafka.cluster import Delivered, Headers, NotOwner, Place
from statelog_schemas.errors import SetupError

T = TypeVar("T")
Fetch = dict[TopicPartition, list[Any]]

FETCH_WAIT_MS = 100
# The level that librdkafka uses. aiokafka has no setting for it, and its own 9 takes ten times as long.
LZ4_LEVEL = 0


class Internals:
    """Also the worker's Cluster."""

    def __init__(self, app: Any, limits: Mapping[str, int]) -> None:
        self._app, self.limits = app, limits
        codec.lz4_encode.__defaults__ = (LZ4_LEVEL,)
        # Held from the start of a fetch until its records are dealt with. Take it to seek.
        self.fetching = asyncio.Lock()
        # The partitions that Faust has asked for since this was last cleared.
        self.polled: set[TopicPartition] = set()

    @property
    def consumer(self) -> Any:
        """Faust's AIOKafkaConsumer. Its coroutines must go through call()."""
        return self._app.consumer._thread._consumer

    async def call(self, coroutine: Coroutine[Any, Any, T]) -> T:
        loop = self._app.consumer._thread.thread_loop
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))

    async def send(
        self,
        topic: str,
        key: bytes | None,
        value: bytes | None,
        partition: int | None = None,
        headers: Headers | None = None,
    ) -> Awaitable[Delivered]:
        sent: Awaitable[Delivered] = await self._app.producer.send(
            topic, key, value, partition, None, headers
        )
        return sent

    async def commit(self, offsets: Mapping[Place, Bookmark]) -> None:
        wanted = {TopicPartition(*place): (mark.offset, mark.metadata) for place, mark in offsets.items()}
        try:
            await self.call(self.consumer.commit(wanted))
        except (CommitFailedError, IllegalStateError) as error:
            raise NotOwner from error
        except BrokerResponseError as error:
            raise SetupError(
                f"Kafka refused the offsets of the group {self._app.conf.id}: {error}"
            ) from error

    async def committed(self, places: Sequence[Place]) -> dict[Place, Bookmark | None]:
        # The public call leaves out the metadata.
        wanted = [TopicPartition(*place) for place in places]
        found = await self.call(self.consumer._coordinator.fetch_committed_offsets(wanted))
        return {place: Bookmark.committed(*found[place]) if place in found else None for place in places}

    async def bounds(self, places: Sequence[Place]) -> dict[Place, tuple[int, int]]:
        wanted = [TopicPartition(*place) for place in places]
        starts = await self.call(self.consumer.beginning_offsets(wanted))
        ends = await self.call(self.consumer.end_offsets(wanted))
        return {place: (starts[place], ends[place]) for place in places}

    def intercept(self, handle: Callable[[Awaitable[Fetch]], Awaitable[Fetch]]) -> None:
        """Let `handle` await each whole fetch, and give Faust only what that returns.

        Faust spends four asyncio tasks on each record, which costs several times what the fold does.
        """
        self._fetch = self._app.consumer._getmany

        async def getmany(active_partitions: set[TopicPartition], timeout: float) -> Fetch:
            async with self.fetching:
                self.polled |= active_partitions
                return await handle(self.fetch(active_partitions))

        self._app.consumer._getmany = getmany

    def recover_with(self, recover: Callable[[], Awaitable[None]]) -> None:
        """Let `recover` read the changelogs of each assignment, before Faust resumes the sources.

        If a rebalance interrupts Faust's own reading, it reports success, and may go on from the wrong place.
        """
        recovery = self._app.tables.recovery
        resume = recovery.on_recovery_completed

        async def completed(generation: int) -> None:
            if generation == self._app.consumer_generation_id:
                # A cancelled fetch would go on in the consumer's thread, and take records from the next.
                await asyncio.shield(recover())
            await resume(generation)

        async def stay() -> None:
            """Faust would now seek to the committed offsets, and so past the parts that `recover` wants."""
            self._app.consumer._read_offset.clear()

        self._app.consumer.perform_seek = stay
        recovery.need_recovery = lambda: False
        recovery.on_recovery_completed = completed

    async def fetch(self, partitions: set[TopicPartition]) -> Fetch:
        """For whoever holds `fetching`. During a rebalance it waits for the next assignment."""
        # Faust fixes this at 1.5 s, for which other requests on the connection then wait.
        self.consumer._fetcher._fetch_max_wait_ms = FETCH_WAIT_MS
        fetched: Fetch = await self._fetch(partitions, FETCH_WAIT_MS / 1000)
        return fetched

    def progress(self, partition: TopicPartition) -> tuple[int | None, int | None]:
        """The next offset to be handed out and the log's end, where known, without a request."""
        subscription = self.consumer._subscription.subscription
        assignment = subscription.assignment if subscription else None
        state = assignment.state_value(partition) if assignment else None
        return (state._position, state.highwater) if state else (None, None)

    @property
    def crash(self) -> BaseException | None:
        """Faust leaves the process alive after a crash of its app or of its consumer's thread."""
        app = self._app
        crashed = (each for each in (app, app.consumer, app.consumer._thread) if each.crashed)
        return next((each._crash_reason or RuntimeError("no reason was given") for each in crashed), None)
