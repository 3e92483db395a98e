"""Taking turns at an agent.

A turn only spares blocks from conflicts. What keeps changes from being lost is the check at the end of
a block, which finds any commit since its start. So whoever might deadlock goes ahead without a turn.
"""

import sys
import threading
import time
from typing import Any

# A block in an event loop may be awaiting the very thread that waits for it.
LOOP_WAIT_SECONDS = 1.0
# Two threads may each be inside one agent's block and want the other's.
THREAD_WAIT_SECONDS = 60.0
ASYNC_POLL_SECONDS = 0.002


class Turn:
    """Held by a thread, so the tasks of one event loop pass it freely. `async with` makes those queue."""

    __slots__ = ("_in_loop", "_lock", "_queue", "_queue_loop")

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._in_loop = False
        self._queue: Any = None
        self._queue_loop: Any = None

    def take(self) -> bool:
        """Wait for the turn. Returns whether it was taken, and so must be released."""
        waited = 0.0
        while not self._lock.acquire(timeout=LOOP_WAIT_SECONDS):
            waited += LOOP_WAIT_SECONDS
            if self._in_loop or waited >= THREAD_WAIT_SECONDS:
                return False
        asyncio = sys.modules.get("asyncio.events")
        self._in_loop = asyncio is not None and asyncio._get_running_loop() is not None
        return True

    def release(self) -> None:
        self._lock.release()

    def queue(self) -> Any:
        """The asyncio.Lock at which the running loop's tasks line up."""
        import asyncio

        loop = asyncio.get_running_loop()
        line = self._queue
        if self._queue_loop is not loop:
            self._queue = line = asyncio.Lock()
            self._queue_loop = loop
        return line

    async def take_async(self) -> bool:
        import asyncio

        started = time.monotonic()
        while not self._lock.acquire(blocking=False):
            if time.monotonic() - started > THREAD_WAIT_SECONDS:
                return False
            await asyncio.sleep(ASYNC_POLL_SECONDS)
        self._in_loop = True
        return True
