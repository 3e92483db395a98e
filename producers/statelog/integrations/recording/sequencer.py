"""Doing things in order, without holding up the caller for the slow ones."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial


class Sequencer:
    """A quick job runs at once in the caller's thread, unless others wait. The rest run on a thread of ours.

    That thread lives only while there is work. Python waits for it at exit, before it closes any Log.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[Callable[[], object]] = deque()
        self._is_busy = False

    def do(self, job: Callable[[], object], is_slow: bool = False) -> None:
        """The job must not raise."""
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

    def settle(self) -> None:
        """Wait for all jobs so far."""
        if self._is_busy:
            self._when_done().result()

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
            threading.Thread(target=self._work, name="statelog-adapter", daemon=False).start()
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
