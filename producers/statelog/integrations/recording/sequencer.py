"""Doing things in order, without holding up the caller for the slow ones."""

import asyncio
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import cache, partial

# In an outage, each run that begins holds one for some seconds.
THREADS_MAX = 256


@cache
def _pool() -> ThreadPoolExecutor:
    """Python waits for its jobs at exit, before it closes any Log."""
    return ThreadPoolExecutor(THREADS_MAX, "statelog-adapter")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def is_in_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


def _refuses_disk() -> bool:
    """`langgraph dev` uses this package to raise at any use of a disk in an event loop.

    Elsewhere a write stays in the loop, as in the plain SDK: passing it to a thread costs more than it takes.
    """
    return "blockbuster" in sys.modules and is_in_event_loop()


class Sequencer:
    """A quick job runs at once in the caller's thread, unless others wait. The rest run in a pool."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[Callable[[], object]] = deque()
        self._is_busy = False

    def do(self, job: Callable[[], object], is_slow: bool = False) -> None:
        """The job must not raise."""
        is_slow = is_slow or _refuses_disk()
        with self._lock:
            was_busy, self._is_busy = self._is_busy, True
            if was_busy or is_slow:
                self._waiting.append(partial(copy_context().run, job))
        if was_busy:
            return
        try:
            if not is_slow:
                job()
        finally:
            with self._lock:
                self._is_busy = has_more = bool(self._waiting)
            if has_more:
                self._start()

    def settle(self, timeout_seconds: float = math.inf) -> None:
        """Wait for all jobs so far."""
        if self._is_busy:
            wait([self._when_done()], None if timeout_seconds == math.inf else timeout_seconds)

    async def asettle(self) -> None:
        if self._is_busy:
            await asyncio.wrap_future(self._when_done())

    def _when_done(self) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        self.do(partial(done.set_result, None))
        return done

    def _start(self) -> None:
        try:
            _pool().submit(self._work)
        except RuntimeError:  # The interpreter is exiting.
            self._work()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._is_busy = False
                    return
                job = self._waiting.popleft()
            job()
