"""Puts the parts of large messages together again, for one reader of one partition.

An *attempt* is one sending of a message in parts. A sender that fails begins a new attempt, so some never
complete. Whether one does is decided by the log alone, by its order and its times, so all readers agree.
A whole message has the offset and the time of the part that completed it.

Parts wait in a temporary SQLite file, so any number of them costs a few megabytes of memory.
"""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from statelog_schemas.errors import SetupError, UnreadableRecord
from statelog_schemas.limits import MESSAGE_BYTES_MAX
from statelog_schemas.messages.parts import LIFETIME_MS_MAX, decode_part

SAMPLE_BYTES = 4096
_NEVER = 2**62

_SCHEMA = """
CREATE TABLE attempts (
    id INTEGER PRIMARY KEY, attempt BLOB, digest BLOB, count INTEGER,
    first INTEGER, time_ms INTEGER, due_ms INTEGER, key BLOB, sample BLOB,
    arrived INTEGER DEFAULT 0, bytes INTEGER DEFAULT 0,
    -- The offset at which it completed or was given up.
    last INTEGER,
    -- 1 once there is nothing more to say about it.
    settled INTEGER DEFAULT 0,
    UNIQUE (digest, attempt, count)
);
CREATE INDEX by_due ON attempts (settled, due_ms);
CREATE INDEX by_last ON attempts (last, first);
CREATE INDEX open_by_due ON attempts (due_ms) WHERE last IS NULL;
CREATE TABLE parts (id INTEGER, place INTEGER, data BLOB, PRIMARY KEY (id, place));
"""


class Bookmark(NamedTuple):
    """How far a group is done with a partition. Parts that it still needs begin at `parts_from`.

    The second number is committed as the offset's metadata. An offset that was held back for an attempt
    would look like lag for as long as a dead sender's attempt lives.
    """

    offset: int
    parts_from: int

    @classmethod
    def committed(cls, offset: int, metadata: str | None = None) -> Self:
        name, _, number = (metadata or "").partition("=")
        return cls(offset, min(offset, int(number)) if name == "parts" and number.isdecimal() else offset)

    @property
    def metadata(self) -> str:
        return f"parts={self.parts_from}" if self.parts_from < self.offset else ""


class BrokenMessage(NamedTuple):
    """A message whose parts do not add up, known by the first of them that arrived."""

    offset: int
    time_ms: int
    reason: str
    key: bytes
    sample: bytes


class Assembler:
    """Give it each part from a bookmark's `parts_from` on. It returns what completes from `done_until` on.

    On a compacted topic parts can be of any age, and `expires` is False.
    """

    def __init__(self, done_until: int = 0, *, expires: bool = True) -> None:
        self._done_until, self._expires = done_until, expires
        self._db: sqlite3.Connection | None = None
        self._broken: list[BrokenMessage] = []

    def add(self, offset: int, time_ms: int, key: bytes | None, message: bytes) -> bytes | None:
        """Take a part, and return the whole message if this one completes it."""
        key, sample = (key or b"")[:SAMPLE_BYTES], message[:SAMPLE_BYTES]
        try:
            part = decode_part(message)
        except UnreadableRecord as error:
            if offset >= self._done_until:
                self._broken.append(
                    BrokenMessage(offset, time_ms, f"A part is damaged. {error}", key, sample)
                )
            return None
        self.advance(offset, time_ms)
        due_ms = time_ms + min(part.lifetime_ms, LIFETIME_MS_MAX) if self._expires else _NEVER
        # After a rewind we meet the tails of attempts that were dealt with before.
        is_tail = offset < self._done_until and part.index > 0
        with self._file() as db:
            db.execute(
                "INSERT OR IGNORE INTO attempts (attempt, digest, count, first, time_ms, due_ms, key, sample,"
                " settled) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                (part.attempt, part.digest, part.count, offset, time_ms, due_ms, key, sample, is_tail),
            )
            number, arrived, size, last = db.execute(
                "SELECT id, arrived, bytes, last FROM attempts WHERE (digest, attempt, count) = (?, ?, ?)",
                (part.digest, part.attempt, part.count),
            ).fetchone()
            insert = "INSERT OR IGNORE INTO parts VALUES (?, ?, ?)"
            if last is not None or not db.execute(insert, (number, part.index, part.data)).rowcount:
                return None
            arrived, size = arrived + 1, size + len(part.data)
            db.execute("UPDATE attempts SET arrived = ?, bytes = ? WHERE id = ?", (arrived, size, number))
            if size > MESSAGE_BYTES_MAX:
                self._end(db, number, offset, f"The parts make more than {MESSAGE_BYTES_MAX:,} bytes.")
            elif arrived == part.count:
                return self._complete(db, number, offset, part.digest)
        return None

    def advance(self, offset: int, time_ms: int) -> None:
        """Say that the log has a message of this time at this offset, which ends the attempts due before."""
        if self._db is None:
            return
        with self._file() as db:
            query = "SELECT id, arrived, count FROM attempts WHERE last IS NULL AND due_ms < ?"
            for number, arrived, count in db.execute(query, (time_ms,)).fetchall():
                self._end(db, number, offset, _incomplete(arrived, count))

    def report_overdue(self, time_ms: int) -> None:
        """On a quiet partition: report the attempts due before this time, which is only our estimate.

        They are kept all the same, since the log alone may end them.
        """
        if self._db is None:
            return
        with self._file() as db:
            query = "SELECT id, arrived, count FROM attempts WHERE settled = 0 AND due_ms < ?"
            for number, arrived, count in db.execute(query, (time_ms,)).fetchall():
                self._report(db, number, _incomplete(arrived, count))

    def take_broken(self) -> list[BrokenMessage]:
        broken, self._broken = self._broken, []
        return broken

    def bookmark(self, offset: int, time_ms: int) -> Bookmark:
        """For a reader that is done with all before `offset`, and has read the log up to `time_ms`."""
        if self._db is None:
            return Bookmark(offset, offset)
        with self._file() as db:
            # One that has ended is known until it is due, so that a repeated part begins no new attempt.
            db.execute("DELETE FROM attempts WHERE last < ? AND due_ms < ?", (offset, time_ms))
            query = "SELECT min(first) FROM attempts WHERE last IS NULL OR last >= ?"
            [first] = db.execute(query, (offset,)).fetchone()
            is_empty = not db.execute("SELECT 1 FROM attempts LIMIT 1").fetchone()
        if is_empty:
            self.close()
        return Bookmark(offset, offset if first is None else min(first, offset))

    def close(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    def _complete(self, db: sqlite3.Connection, number: int, offset: int, digest: bytes) -> bytes | None:
        pieces = db.execute("SELECT data FROM parts WHERE id = ? ORDER BY place", (number,))
        whole = b"".join(data for (data,) in pieces)
        if hashlib.sha256(whole).digest() != digest:
            self._end(db, number, offset, "The parts of a message do not match its digest.")
            return None
        # Earlier attempts at this message have lost nothing.
        db.execute("UPDATE attempts SET settled = 1 WHERE digest = ?", (digest,))
        self._end(db, number, offset, "")
        return whole if offset >= self._done_until else None

    def _end(self, db: sqlite3.Connection, number: int, offset: int, problem: str) -> None:
        if offset >= self._done_until:
            self._report(db, number, problem)
        db.execute("UPDATE attempts SET last = ?, settled = 1, sample = NULL WHERE id = ?", (offset, number))
        db.execute("DELETE FROM parts WHERE id = ?", (number,))

    def _report(self, db: sqlite3.Connection, number: int, reason: str) -> None:
        query = "SELECT first, time_ms, key, sample FROM attempts WHERE id = ? AND settled = 0"
        if found := db.execute(query, (number,)).fetchone():
            self._broken.append(BrokenMessage(found[0], found[1], reason, found[2], found[3]))
            db.execute("UPDATE attempts SET settled = 1 WHERE id = ?", (number,))

    @contextmanager
    def _file(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._db is None:
                # With an empty name, SQLite makes a file that nobody else can open and that ends with us.
                self._db = sqlite3.connect("", isolation_level=None, check_same_thread=False)
                self._db.executescript(f"PRAGMA journal_mode = OFF; {_SCHEMA}")
            yield self._db
        except sqlite3.OperationalError as error:
            raise SetupError(
                f"The parts of a large message cannot be kept in a temporary file ({error}): "
                "free some space, or set TMPDIR to a folder that has some."
            ) from error


def _incomplete(arrived: int, count: int) -> str:
    return f"Only {arrived:,} of a message's {count:,} parts arrived in time."
