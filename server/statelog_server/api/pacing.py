"""Keeps reads that compute from taking the interpreter away from writes.

Python runs one thread at a time. A write gives up its turn at each step of I/O, and then queues behind
every thread that computes, for up to 5 ms each. So reads sleep instead of queueing: all of them
together use one thread's worth of time, and a part of that while something is being stored.
"""

import threading
import time
from collections.abc import Callable

SLICE_SECONDS = 0.001
# CPU time beyond this between two checks was most likely embedded ClickHouse's, which holds up no thread.
CHARGED_SECONDS_MAX = 0.01
SHARE_WHILE_STORING = 0.25


class Pacer:
    def __init__(self, storing: Callable[[], bool]) -> None:
        self._storing = storing
        self._lock = threading.Lock()
        # The moment by which reads will have earned all the time that they have used.
        self._earned_at = 0.0

    def for_one_read(self) -> Callable[[], None]:
        """A function for the read's thread to call often. It sleeps when reads are ahead of their share."""
        due, cpu_before = 0.0, None

        def pace() -> None:
            nonlocal due, cpu_before
            if (now := time.monotonic()) < due:
                return
            cpu = time.thread_time()
            if cpu_before is not None:
                # Even a sleep of no time hands the interpreter to a thread that waits for it.
                time.sleep(max(0, self._charge(cpu - cpu_before, now)))
            due, cpu_before = time.monotonic() + SLICE_SECONDS, cpu

        return pace

    def _charge(self, used_seconds: float, now: float) -> float:
        used = min(used_seconds, CHARGED_SECONDS_MAX)
        with self._lock:
            start = max(self._earned_at, now - used)
            self._earned_at = start + used / (SHARE_WHILE_STORING if self._storing() else 1)
            return self._earned_at - now
