"""Keyed entries in memory over a table: loading, timers, checkpoints and eviction.

Each entry knows the last position that it has read, so entries may be saved at different times. The
log is read again from the first position that some unsaved entry needs, and the others skip theirs.
"""

import heapq
import logging
from collections import OrderedDict
from collections.abc import Iterable
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

from statelog_processors.core.alerting import NEVER, SECOND_US, Alerter
from statelog_processors.core.rule import RuleSet
from statelog_schemas.errors import InvalidInput
from statelog_schemas.messages.alerts import Alert

SNAPSHOTS, GROUPS = 0, 1

# A large state is written at most this fast, and so less often than at each checkpoint.
WRITE_BYTES_PER_SECOND = 100_000
WRITE_DELAY_US_MAX = 30 * SECOND_US
IDLE_US_MAX = 600 * SECOND_US
# Entries are counted by the size of their rows. Python's objects take a few times that.
MEMORY_BYTES_MAX = 256 * 1024 * 1024
TIMERS_PER_TICK_MAX = 2000

log = logging.getLogger(__name__)


class TableRow(NamedTuple):
    """An entry as it is stored. A row without a value deletes its key."""

    space: int
    key: str
    value: bytes | None
    revision: int = 0
    due_us: int = NEVER
    # The rule set that `due_us` was worked out under, or 0 if no rule could wake the entry.
    rules: int = 0


class Table(Protocol):
    def get(self, space: int, key: str) -> bytes | None: ...

    def revision(self, space: int, key: str) -> int: ...

    def keys(self, space: int, prefix: str = "") -> list[str]: ...

    def timers(self, space: int, rules: int) -> Iterable[tuple[str, int]]:
        """Keys with their due times. An entry last seen by other rules is due at once."""


class NoTable:
    """For a stage that is never saved."""

    def get(self, space: int, key: str) -> bytes | None:
        return None

    def revision(self, space: int, key: str) -> int:
        return -1

    def keys(self, space: int, prefix: str = "") -> list[str]:
        return []

    def timers(self, space: int, rules: int) -> Iterable[tuple[str, int]]:
        return ()


class Keyed(Protocol):
    key: str
    ended: bool

    @property
    def size_bytes(self) -> int: ...


E = TypeVar("E", bound=Keyed)


class Stage(Generic[E]):
    space: ClassVar[int]
    step: Alerter

    def __init__(self, rules: RuleSet, table: Table) -> None:
        self.table = table
        self.live: dict[str, E] = {}
        # A checkpoint is wanted at once: something happened that reading the log again would not repeat.
        self.urgent = False
        # Erased content is in the table until the next checkpoint, and in its write-ahead log after that.
        self.erasing = False
        # The revisions of rows that could not be read, from which their new entries must count on.
        self.unreadable: dict[str, int] = {}
        # For each unsaved entry: the first position that it would need again, and since when.
        self._dirty: dict[str, tuple[int, int]] = {}
        self._deleted: set[str] = set()
        self._due: dict[str, int] = {}
        self._timers: list[tuple[int, str]] = []
        # The entries in memory that have been saved, longest ago first, with that time and their size.
        self._saved: OrderedDict[str, tuple[int, int]] = OrderedDict()
        self._saved_bytes = 0
        self._finished: list[str] = []
        self.use(rules)

    def decode(self, value: bytes) -> E:
        raise NotImplementedError

    def encode(self, entry: E, /) -> TableRow:
        raise NotImplementedError

    def on_timer(self, entry: E, /, now_us: int) -> None:
        raise NotImplementedError

    def use(self, rules: RuleSet) -> None:
        """Put a set of rules in force. Entries meet it at their next record, or over the next ticks."""
        self.rules = rules
        for key in self.live:
            self.schedule(key, 0)
        for key, due_us in self.table.timers(self.space, rules.stamp):
            self.schedule(key, due_us)

    def take_alerts(self) -> list[Alert]:
        alerts, self.step.outbox = self.step.outbox, []
        return alerts

    def find(self, key: str) -> E | None:
        entry = self.live.get(key)
        if entry is None and key not in self._deleted and (value := self.table.get(self.space, key)):
            try:
                entry = self.live[key] = self.decode(value)
            except InvalidInput as error:
                log.warning("A saved entry is unreadable, and starts anew. %s", error)
                self.unreadable[key] = self.table.revision(self.space, key)
                return None
            self._rest(entry, len(value), self.step.now_us)
        return entry

    def touch(self, key: str, position: int, now_us: int) -> None:
        known = self._dirty.get(key)
        if known is None or position < known[0]:
            self._dirty[key] = position, now_us if known is None else min(now_us, known[1])

    def hurry(self, key: str) -> None:
        """Ask for a checkpoint now, which saves this entry however large it is."""
        self.urgent = True
        self._dirty[key] = self._dirty.get(key, (NEVER,))[0], 0

    def delete(self, key: str, position: int) -> None:
        self.live.pop(key, None)
        self._due.pop(key, None)
        self._deleted.add(key)
        self.touch(key, position, 0)

    def schedule(self, key: str, due_us: int) -> None:
        """Timers only move earlier. One that is too early finds nothing to do, and is set again."""
        if due_us < self._due.get(key, NEVER):
            self._due[key] = due_us
            heapq.heappush(self._timers, (due_us, key))

    def next_timer_us(self) -> int:
        return self._timers[0][0] if self._timers else NEVER

    def tick(self, now_us: int) -> None:
        """Run the timers that are due. Call it only once all that arrived before `now_us` has been read."""
        for _ in range(TIMERS_PER_TICK_MAX):
            if self.next_timer_us() > now_us:
                return
            due_us, key = heapq.heappop(self._timers)
            if self._due.get(key) != due_us:
                continue
            del self._due[key]
            if (entry := self.find(key)) is not None:
                sent = len(self.step.outbox)
                self.on_timer(entry, now_us)
                if len(self.step.outbox) > sent:
                    self.hurry(key)

    def plan(self, now_us: int, everything: bool = False) -> tuple[list[str], int]:
        """The keys to save now, and the first position that those left for later still need, or NEVER."""
        self.urgent = False
        keys, needed = [], NEVER
        for key, (position, since_us) in self._dirty.items():
            entry = self.live.get(key)
            if (
                entry is not None
                and entry.size_bytes > WRITE_BYTES_PER_SECOND
                and not (everything or entry.ended)
            ):
                delay_us = min(entry.size_bytes * SECOND_US // WRITE_BYTES_PER_SECOND, WRITE_DELAY_US_MAX)
                if 0 <= now_us - since_us < delay_us:
                    needed = min(needed, position)
                    continue
            keys.append(key)
        return keys, needed

    def take_rows(self, key: str, now_us: int) -> list[TableRow]:
        """The entry as it is now. The alerts and summaries taken after this call must be durable first."""
        del self._dirty[key]
        if (entry := self.live.get(key)) is None:
            return [TableRow(self.space, key, None)]
        row = self.encode(entry)
        self._rest(entry, len(row.value or b""), now_us)
        return [row._replace(due_us=self._due.get(key, NEVER))]

    def evict(self, now_us: int, bytes_max: int = MEMORY_BYTES_MAX) -> None:
        """Drop ended, idle and surplus entries. Call it only while all rows taken are in the table."""
        self._deleted.intersection_update(self._dirty)
        self.erasing &= bool(self._deleted)
        while self._finished:
            self._drop(self._finished.pop())
        while self._saved:
            key, (saved_us, _) = next(iter(self._saved.items()))
            if self._saved_bytes <= bytes_max and now_us - saved_us < IDLE_US_MAX:
                break
            self._drop(key)

    def _rest(self, entry: E, size: int, now_us: int) -> None:
        self._saved_bytes += size - self._saved.pop(entry.key, (0, 0))[1]
        self._saved[entry.key] = now_us, size
        if entry.ended:
            self._finished.append(entry.key)

    def _drop(self, key: str) -> None:
        self._saved_bytes -= self._saved.pop(key, (0, 0))[1]
        if key not in self._dirty:
            self.live.pop(key, None)
