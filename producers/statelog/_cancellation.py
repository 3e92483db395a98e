"""Running a blocking call for a coroutine, so that nothing is written once its task has been cancelled.

A thread cannot be stopped from outside. So the call says when it is about to write, with proceed(). If the
task was cancelled before that, the call ends there. If it is cancelled afterwards, the task waits for the
write before it passes the cancellation on. Waits for the network look at is_requested(), and end early.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import TypeVar

from statelog_schemas.errors import StatelogError

ResultT = TypeVar("ResultT")


class Abandoned(StatelogError):
    """Ends a call whose task was cancelled. The task itself sees CancelledError."""


class _ThreadCall:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_cancelled = self.has_proceeded = False
        self.clean_up: Callable[[], object] | None = None


_current: ContextVar[_ThreadCall | None] = ContextVar("statelog_thread_call", default=None)


def proceed(clean_up: Callable[[], object] | None = None) -> None:
    """Call before a write. Raises Abandoned. `clean_up` runs if the task never gets the call's result."""
    if (call := _current.get()) is not None:
        with call.lock:
            if call.is_cancelled:
                raise Abandoned("The task that made this call was cancelled.")
            call.has_proceeded, call.clean_up = True, call.clean_up or clean_up


def is_requested() -> bool:
    return (call := _current.get()) is not None and call.is_cancelled


async def in_thread(
    function: Callable[[], ResultT], *, must_finish: bool = False, waits_for_others: bool = False
) -> ResultT:
    """With `must_finish`, a cancellation only takes effect once the function has run to its end.

    A function that `waits_for_others` gets a thread of its own. In the loop's pool, enough of those would
    leave no thread for the calls that they wait for.
    """
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    call, context = _ThreadCall(), copy_context()
    context.run(_current.set, None if must_finish else call)
    pool = ThreadPoolExecutor(1, "statelog") if waits_for_others else None
    running = asyncio.get_running_loop().run_in_executor(pool, context.run, function)
    if pool:
        pool.shutdown(wait=False)
    try:
        # Unlike a plain await, wait() does not pass a cancellation on to what it waits for.
        await asyncio.wait([running])
    except asyncio.CancelledError:
        with call.lock:
            call.is_cancelled = True
        while (must_finish or call.has_proceeded) and not running.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([running])
        if not running.cancel() and (error := running.exception()) and must_finish:
            raise error from None
        if call.clean_up is not None:
            call.clean_up()
        raise
    return running.result()
