"""Lets whoever started a long read end it. A thread cannot be killed, so the read has to ask.

Code that may run long calls check_cancelled() between its steps, at least every few milliseconds.
Outside of cancellable(), that does nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class Cancelled(BaseException):
    """Nobody waits for this work any more. It is no Exception, so that no handler takes it for a fault."""


_check: ContextVar[Callable[[], None] | None] = ContextVar("check_cancelled", default=None)


def check_cancelled() -> None:
    """Raises Cancelled if the work should end. It may also pause, to let more urgent work go first."""
    if check := _check.get():
        check()


@contextmanager
def cancellable(check: Callable[[], None]) -> Iterator[None]:
    """Within this block, in this thread or task, check_cancelled() calls `check`."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)
