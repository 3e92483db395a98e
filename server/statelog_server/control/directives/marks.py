"""The marks that listeners follow, and the requests that wait for them to change.

A cursor is a digest of all the marks. Servers that know the same directives therefore agree on it, and a
listener goes on from it at any of them, or after a restart.
"""

import asyncio
import hashlib
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from statelog_schemas.api.guarding import MarksAnswer, MarkState
from statelog_schemas.messages.directives import Directive
from statelog_schemas.teams import Team

# A listener that has missed more changes than this gets all the marks again.
CHANGES_KEPT = 4096


class Mark(NamedTuple):
    state: MarkState
    directives: Sequence[Directive]

    def seen_by(self, team: Team) -> MarkState | None:
        is_seen = not team.is_limited or any(each.may_concern(team) for each in self.directives)
        return self.state if is_seen else None


class MarkFeed:
    """Thread-safe. Requests wait in the event loop, and so hold no thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._marks: dict[str, Mark] = {}
        self._digest = 0
        # For each change: the cursor before it, and each mark that it touched, as it was.
        self._changes: deque[tuple[str, dict[str, Mark | None]]] = deque(maxlen=CHANGES_KEPT)
        self._waiting: tuple[asyncio.AbstractEventLoop, asyncio.Event] | None = None
        self.is_closed = False

    @property
    def cursor(self) -> str:
        return f"{self._digest:032x}"

    def update(self, marks: Mapping[str, Mark | None]) -> None:
        with self._lock:
            cursor, digest, before = self.cursor, self._digest, {}
            for name, mark in marks.items():
                old = self._marks.pop(name, None)
                if mark:
                    self._marks[name] = mark
                if change := _digest(name, old) ^ _digest(name, mark):
                    digest, before[name] = digest ^ change, old
            if before:
                self._digest = digest
                self._changes.append((cursor, before))
                self._wake()

    def forget_changes(self) -> None:
        """They hold directives that have since been erased."""
        with self._lock:
            self._changes.clear()

    def since(self, cursor: str, team: Team) -> MarksAnswer:
        with self._lock:
            if (before := self._before(cursor)) is None:
                states = {name: mark.seen_by(team) for name, mark in self._marks.items()}
                return {"cursor": self.cursor, "whole": True, "marks": {k: v for k, v in states.items() if v}}
            changed: dict[str, MarkState | None] = {}
            for name, old in before.items():
                state = mark.seen_by(team) if (mark := self._marks.get(name)) else None
                if state != (old.seen_by(team) if old else None):
                    changed[name] = state
            return {"cursor": self.cursor, "whole": False, "marks": changed}

    def knows(self, cursor: str) -> bool:
        with self._lock:
            return cursor == self.cursor or any(cursor == each for each, _ in reversed(self._changes))

    async def wait(self, cursor: str, seconds: float) -> None:
        """Return once the cursor is another, the time is up, or the server is stopping."""
        with self._lock:
            if cursor != self.cursor or self.is_closed:
                return
            if self._waiting is None:
                self._waiting = asyncio.get_running_loop(), asyncio.Event()
            changed = self._waiting[1]
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await changed.wait()

    def close(self) -> None:
        """End all waits, now and from now on."""
        with self._lock:
            self.is_closed = True
            self._wake()

    def _before(self, cursor: str) -> dict[str, Mark | None] | None:
        """The marks that have changed since a cursor, as they were then. None if it is unknown."""
        touched: dict[str, Mark | None] = {}
        if cursor == self.cursor:
            return touched
        for earlier, before in reversed(self._changes):
            touched |= before
            if earlier == cursor:
                return touched
        return None

    def _wake(self) -> None:
        if self._waiting:
            (loop, changed), self._waiting = self._waiting, None
            with suppress(RuntimeError):  # The loop has ended.
                loop.call_soon_threadsafe(changed.set)


def _digest(name: str, mark: Mark | None) -> int:
    return int.from_bytes(hashlib.sha256(f"{name} {mark.state['id']}".encode()).digest()[:16]) if mark else 0
