"""Writes the access log. The durable steps are, in order:

1. A row goes into a SQLite file before its request is answered. That of a change goes there before the
   change is made, and gets its status afterwards.
2. Every few seconds, or when someone reads the log, the finished rows get their places in this run's chain.
3. They are inserted into ClickHouse, and leave the file. After a crash they are inserted again, and collapse.

A repeat of a recent request is only counted, in memory. One more row gives the count when the time is up.
"""

import logging
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import orjson

from statelog_history.access import table
from statelog_history.access.audit import AccessAudit
from statelog_history.access.chain import AccessRow
from statelog_schemas.errors import SetupError, StatelogError, Unavailable
from statelog_sinks.clickhouse.engine import Engine

logger = logging.getLogger(__name__)

MOVE_SECONDS = 5.0
REPEAT_SECONDS = 600.0
REPEATS_KEPT_MAX = 20_000
# While the file cannot be written, as on a full disk, this many rows wait in memory. Then requests fail.
UNWRITTEN_MAX = 1_000
_MOVE_ROWS = 500

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA journal_size_limit = 4194304;
-- `row` is an AccessRow as a JSON array.
CREATE TABLE IF NOT EXISTS rows (number INTEGER PRIMARY KEY AUTOINCREMENT, is_finished INTEGER, row BLOB);
UPDATE rows SET is_finished = 1;
"""


class Visit(NamedTuple):
    """A request as it is to be logged. With `is_name`, its target is a token's name or an agent's id."""

    row: AccessRow
    is_name: bool = False
    # Requests with the same key are repeats of one another. None never is one.
    key: Hashable = None


@dataclass(slots=True)
class _Repeats:
    until: float
    latest: Visit | None = None
    count: int = 0


class AccessLog:
    """Thread-safe. Only is_repeat() is quick enough for the event loop."""

    def __init__(
        self, path: Path, engine: Engine, audit: AccessAudit, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._path, self._engine, self._audit, self._clock = path, engine, audit, clock
        self._writing, self._moving, self._counting = threading.RLock(), threading.Lock(), threading.Lock()
        # Oldest first.
        self._recent: dict[Hashable, _Repeats] = {}
        self._unwritten: list[AccessRow] = []
        # A chain of its own for each run, so that no restored copy of this folder can fork one.
        self._last = AccessRow(0, "", "", "", "", 0, 0, "", "", chain=secrets.token_hex(6))
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            raise SetupError(
                f"{path} cannot be used ({error}). Free some space. If it is damaged, move it away, "
                "which loses the last seconds of the access log."
            ) from None
        audit.drain = self.drain

    @property
    def recent_count(self) -> int:
        return len(self._recent)

    def is_repeat(self, visit: Visit) -> bool:
        """If it is, it has been counted."""
        with self._counting:
            if (repeats := self._recent.get(visit.key)) is None:
                return False
            repeats.latest, repeats.count = visit, repeats.count + 1
            return True

    def begin(self, visit: Visit) -> int | None:
        """For a change that is about to be made. Pass the result to write()."""
        return self._put(visit, None, is_finished=False)

    def write(self, visit: Visit, begun: int | None = None) -> None:
        """Raises Unavailable if the request cannot be logged, and so must not be answered."""
        self._put(visit, begun, is_finished=True)
        if visit.key is not None:
            with self._counting:
                self._recent.setdefault(visit.key, _Repeats(self._clock() + REPEAT_SECONDS))

    def tick(self) -> None:
        self._write_counts(self._clock())
        self._audit.redactor()  # That drops the words of an erasure once their time is up.
        with suppress(Unavailable):  # The pipeline reports an outage, and the rows wait.
            self.move()

    def move(self) -> None:
        """Return once each request that was answered has its row in ClickHouse, or has been counted."""
        with self._moving:
            self._move_unwritten()
            while batch := self._linked_batch():
                table.insert(self._engine, list(batch.values()))
                with self._using() as db:
                    db.executemany("DELETE FROM rows WHERE number = ?", zip(batch))

    def drain(self) -> None:
        """As move(), and it leaves no copy in the file."""
        self.move()
        with suppress(Unavailable), self._using() as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        """What is left in the file moves at the next start."""
        with suppress(StatelogError):
            self._write_counts(float("inf"))
        with self._writing:
            self._db.close()

    def _put(self, visit: Visit, number: int | None, *, is_finished: bool) -> int | None:
        # Under the lock, so that an erasure either finds this row or has made its words known.
        with self._writing:
            row, redactor = visit.row, self._audit.redactor()
            target = redactor.target(row.target, is_name=visit.is_name)
            row = row._replace(target=target, detail=redactor.detail(row.detail))
            try:
                with self._using() as db:
                    values = number, is_finished, orjson.dumps(tuple(row))
                    return db.execute("INSERT OR REPLACE INTO rows VALUES (?, ?, ?)", values).lastrowid
            except Unavailable as error:
                if len(self._unwritten) >= UNWRITTEN_MAX:
                    raise Unavailable(f"The request cannot be logged, so it is refused. {error}") from None
                if not self._unwritten:
                    logger.warning("The access log waits in memory. %s", error)
                if is_finished:
                    self._unwritten.append(row)
                return None

    def _write_counts(self, now: float) -> None:
        with self._counting:
            surplus = len(self._recent) - REPEATS_KEPT_MAX
            due = [
                key
                for at, (key, each) in enumerate(self._recent.items())
                if each.until <= now or at < surplus
            ]
            ended = [self._recent.pop(key) for key in due]
        for each in ended:
            if each.latest:
                counted = each.latest._replace(row=each.latest.row._replace(requests=each.count))
                self._put(counted, None, is_finished=True)

    def _link(self, row: AccessRow, after: AccessRow) -> AccessRow:
        return row.linked(after.chain, after.serial + 1, after.hash)

    def _linked_batch(self) -> dict[int, AccessRow]:
        """A row's place is on disk before its insert, so that a second try inserts the very same row."""
        batch, last = {}, self._last
        with self._using() as db:
            query = f"SELECT number, row FROM rows WHERE is_finished ORDER BY number LIMIT {_MOVE_ROWS}"
            for number, text in db.execute(query).fetchall():
                if not (row := AccessRow._make(orjson.loads(text))).hash:
                    row = last = self._link(row, last)
                    db.execute("UPDATE rows SET row = ? WHERE number = ?", (orjson.dumps(tuple(row)), number))
                batch[number] = row
        self._last = last
        return batch

    def _move_unwritten(self) -> None:
        with self._writing:
            for at, row in enumerate(self._unwritten):
                if not row.hash:
                    self._unwritten[at] = self._last = self._link(row, self._last)
            rows = list(self._unwritten)
        table.insert(self._engine, rows)
        with self._writing:
            del self._unwritten[: len(rows)]

    @contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        """One transaction."""
        with self._writing:
            try:
                with self._db:
                    yield self._db
            except (sqlite3.Error, OSError) as error:
                raise Unavailable(f"{self._path} cannot be written: {error}.") from None
