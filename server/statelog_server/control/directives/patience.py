"""Waiting for the store only so long. An order must not hang on a ClickHouse that does not answer."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from statelog_schemas.errors import Unavailable

T = TypeVar("T")


class Patience:
    """Thread-safe. Work that is overdue goes on in its thread, and until it ends no more is begun."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._overdue: Future[object] | None = None

    def attempt(self, work: Callable[[], T]) -> T:
        """Return or raise what the work does, or raise Unavailable."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        if self._overdue is None or self._overdue.done():
            # A pool's threads would keep the process from ending.
            threading.Thread(target=run, name="directives", daemon=True).start()
            try:
                return result.result(self._seconds)
            except TimeoutError:
                self._overdue = result  # type: ignore[assignment]
        raise Unavailable(f"The store has not answered within {self._seconds:g} s.")


class Freshness:
    """Brings the store up to date before a read. The pipeline, which starts later, fills this in."""

    def __init__(self) -> None:
        # As Services.make_readable(). It costs little, and with Kafka it does nothing.
        self.make_readable: Callable[[str | None], object] = lambda agent_id: None
        # As Pipeline.wait_stored().
        self.wait_stored: Callable[[float], object] = lambda seconds: None

    def await_delivered(self, seconds: float) -> None:
        """Give the records that are on their way through Kafka this long to be stored."""
        with suppress(Unavailable):
            self.wait_stored(seconds)
