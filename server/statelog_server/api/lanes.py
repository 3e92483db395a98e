"""Each route's handler runs in a lane, which has threads of its own. So no kind of work holds up another.

A read waits in its lane's queue for one of a few places. It is refused with a 503 if the queue is full
or the wait is long. It is cancelled once its client has left or its time is up: the answer goes out at
once, and the thread ends at its next check_cancelled(). The place is free only then, so abandoned reads
cannot pile up. Work that changes something is never refused, and never cancelled.
"""

import asyncio
import math
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import anyio.to_thread
from starlette.requests import Request

from statelog_schemas.api.health import LaneLoad
from statelog_schemas.cancellation import Cancelled, cancellable
from statelog_schemas.errors import LimitExceeded, Unavailable
from statelog_server.api.pacing import Pacer

T = TypeVar("T")

READ_SECONDS_DEFAULT = 300.0
QUEUE_SECONDS_MAX = 30.0


@dataclass(frozen=True)
class Lane:
    name: str
    at_once: int
    # How many reads may wait. None marks a lane of work that is always taken, and always finished.
    waiting_max: int | None = None
    # A read gets the server's time limit, or this if it is longer.
    seconds_min: float = 0
    # Whether reads slow down while this lane has work.
    stores: bool = False


RECORDS = Lane("records", 40, stores=True)
# The JSON route reads the agent's state first, so its requests last longer than those with records.
MUTATIONS = Lane("mutations", 40, stores=True)
# Spans are read in Python, and a large request takes much memory meanwhile.
TRACES = Lane("traces", 8, stores=True)
LEASES = Lane("leases", 4)
# Neither of these waits long for the store, so agents are paused and told of it while that is away.
ORDERS = Lane("orders", 8)
RULINGS = Lane("rulings", 16)
HEALTH = Lane("health", 4)
ADMINISTRATION = Lane("administration", 8)
# Requests that wait for the store to catch up. Each names its own time limit.
SYNCS = Lane("syncs", 32, waiting_max=1024, seconds_min=3600)
# What an agent reads in order to go on. A whole fleet may start at once.
RESUMES = Lane("resumes", 4, waiting_max=1024)
# Reads that cost about as much as their answer.
LOOKUPS = Lane("lookups", 4, waiting_max=256)
# Reads that may go through an agent's whole history, or the whole log.
SCANS = Lane("scans", 4, waiting_max=64)
SQL = Lane("sql", 2, waiting_max=64)
AUDITS = Lane("audits", 2, waiting_max=64, seconds_min=3600)

LANES = (
    RECORDS,
    MUTATIONS,
    TRACES,
    LEASES,
    ORDERS,
    RULINGS,
    HEALTH,
    ADMINISTRATION,
    SYNCS,
    RESUMES,
    LOOKUPS,
    SCANS,
    SQL,
    AUDITS,
)


class _Places:
    """The state of one lane."""

    def __init__(self, lane: Lane) -> None:
        self.free = asyncio.Semaphore(lane.at_once)
        self.running = self.waiting = self.refused = self.cancelled = 0

    async def take(self) -> None:
        await self.free.acquire()
        self.running += 1

    def give_back(self) -> None:
        self.running -= 1
        self.free.release()


class Lanes:
    """The lanes of one server. Only loads() may be called from outside the event loop."""

    def __init__(self, read_seconds: float) -> None:
        self._read_seconds = read_seconds
        self._places = {lane: _Places(lane) for lane in LANES}
        storing = [self._places[lane] for lane in LANES if lane.stores]
        self._pacer = Pacer(lambda: any(places.running for places in storing))
        # The places set the bounds. Without this, all lanes would share the framework's forty threads.
        self._threads = anyio.CapacityLimiter(math.inf)
        self._unfinished: set[asyncio.Task[Any]] = set()

    def loads(self) -> dict[str, LaneLoad]:
        return {
            lane.name: LaneLoad(
                running=p.running, waiting=p.waiting, refused=p.refused, cancelled=p.cancelled
            )
            for lane, p in self._places.items()
        }

    async def run(self, lane: Lane, connection: Request, work: Callable[[], T]) -> T:
        """Do the work in a thread. The request's body must have been read."""
        places = self._places[lane]
        if lane.waiting_max is None:
            await places.take()
            return await asyncio.shield(self._start(places, work))
        left = asyncio.create_task(_until_client_leaves(connection))
        try:
            await self._admit(lane, left)
            return await self._read(lane, left, work)
        finally:
            left.cancel()

    async def stream(self, lane: Lane, blocks: AsyncIterable[T]) -> AsyncIterator[T]:
        """A streamed answer holds a place while a block is made, and not while its client takes one."""
        places, remaining = self._places[lane], aiter(blocks)
        while True:
            await places.take()
            try:
                with cancellable(self._pacer.for_one_read()):
                    block = await anext(remaining, None)
            finally:
                places.give_back()
            if block is None:
                return
            yield block

    async def _admit(self, lane: Lane, left: asyncio.Task[None]) -> None:
        places = self._places[lane]
        if not places.free.locked():
            return await places.take()
        if places.waiting < (lane.waiting_max or 0):
            turn = asyncio.create_task(places.take())
            places.waiting += 1
            try:
                await asyncio.wait([turn, left], timeout=QUEUE_SECONDS_MAX, return_when="FIRST_COMPLETED")
            finally:
                places.waiting -= 1
                admitted = not turn.cancel()
            if admitted:
                return None
        if left.done():
            places.cancelled += 1
            raise Unavailable("The client has left.")
        places.refused += 1
        raise Unavailable(
            f"The server is busy with {lane.name}: {places.running} are running and {places.waiting:,} "
            "are waiting. Try again.",
            busy=True,
        )

    async def _read(self, lane: Lane, left: asyncio.Task[None], work: Callable[[], T]) -> T:
        places, pace, abandoned = self._places[lane], self._pacer.for_one_read(), False

        def check() -> None:
            if abandoned:
                raise Cancelled
            pace()

        seconds = max(self._read_seconds, lane.seconds_min)
        reading = self._start(places, partial(_checked, work, check))
        try:
            await asyncio.wait([reading, left], timeout=seconds, return_when="FIRST_COMPLETED")
        finally:
            abandoned = True
        if reading.done():
            return reading.result()
        places.cancelled += 1
        if left.done():
            raise Unavailable("The client has left.")
        raise LimitExceeded(
            f"The read ran for more than {seconds:g} s. Narrow it by version, time or type, "
            "or start the server with a longer --read-timeout.",
            reason="TIMEOUT_EXCEEDED",
        )

    def _start(self, places: _Places, work: Callable[[], T]) -> asyncio.Task[T]:
        """The place is given back when the thread ends, whether or not anybody still waits for it."""

        def ended(task: asyncio.Task[T]) -> None:
            places.give_back()
            self._unfinished.discard(task)
            if not task.cancelled():
                task.exception()  # Or asyncio would log that of an abandoned read as never retrieved.

        task = asyncio.create_task(anyio.to_thread.run_sync(work, limiter=self._threads))
        self._unfinished.add(task)
        task.add_done_callback(ended)
        return task


def _checked(work: Callable[[], T], check: Callable[[], None]) -> T:
    try:
        with cancellable(check):
            return work()
    except Cancelled:
        raise Unavailable("The read was cancelled.") from None


async def _until_client_leaves(connection: Request) -> None:
    while (await connection.receive())["type"] != "http.disconnect":
        pass
