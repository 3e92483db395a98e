"""The requests that wait for a lease. They wait in the event loop, and so hold no thread."""

import asyncio
from bisect import insort
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field


@dataclass(eq=False)
class Waiter:
    line: list["Waiter"]
    since: float
    _called: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def is_first(self) -> bool:
        return self.line[0] is self

    def call(self) -> None:
        self._called.set()

    async def sleep(self, seconds: float) -> None:
        """For this long, or until it is called."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._called.wait(), seconds)
        self._called.clear()


class WaitingLines:
    """One line for each agent, in which the longest wait comes first. For the event loop's thread alone."""

    def __init__(self) -> None:
        self._lines: dict[str, list[Waiter]] = {}

    @contextmanager
    def join(self, agent_id: str, since: float) -> Iterator[Waiter]:
        line = self._lines.setdefault(agent_id, [])
        insort(line, waiter := Waiter(line, since), key=lambda each: each.since)
        try:
            yield waiter
        finally:
            line.remove(waiter)
            if not line:
                del self._lines[agent_id]
            self.call_first(agent_id)

    def call_first(self, agent_id: str) -> None:
        if line := self._lines.get(agent_id):
            line[0].call()
