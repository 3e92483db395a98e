"""Threads that a service cannot do without: when one fails, the service stops."""

import logging
import threading
from collections.abc import Callable
from typing import Self

from statelog_schemas.errors import StatelogError, Unavailable

logger = logging.getLogger(__name__)

# Longer than a supervised worker is given to stop.
STOP_TIMEOUT_SECONDS = 40.0
RETRY_SECONDS = 1.0


class Background:
    """Leaving the `with` block sets `stopping` and waits for the threads. `failed` is set if one raised."""

    def __init__(self, failed: threading.Event) -> None:
        self.failed = failed
        self.stopping = threading.Event()
        self._threads: list[threading.Thread] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping.set()
        for thread in self._threads:
            thread.join(STOP_TIMEOUT_SECONDS)

    def start(self, name: str, work: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except Exception as error:
                if not (self.stopping.is_set() and isinstance(error, Unavailable)):
                    expected = isinstance(error, StatelogError | OSError)
                    logger.critical("The %s stopped: %s", name, error, exc_info=not expected)
                    self.failed.set()

        thread = threading.Thread(target=run, name=name, daemon=True)
        self._threads.append(thread)
        thread.start()

    def every(self, seconds: float, name: str, work: Callable[[], object]) -> None:
        """Repeat a chore. A round that fails for a known reason is logged, and the next one tries again."""

        def repeat() -> None:
            while not self.stopping.wait(seconds):
                try:
                    work()
                except StatelogError as error:
                    logger.warning("The %s is put off: %s", name, error)

        self.start(name, repeat)

    def persist(self, work: Callable[[], object]) -> None:
        """Do the work, waiting out any outage unless the service is stopping."""
        warned = False
        while True:
            try:
                work()
                return
            except Unavailable as outage:
                if self.stopping.wait(RETRY_SECONDS):
                    raise
                if not warned:
                    logger.warning("Waiting: %s", outage)
                warned = True
