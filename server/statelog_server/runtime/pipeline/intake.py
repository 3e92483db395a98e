"""Where embedded mode keeps records between their acknowledgement and their insert into ClickHouse.

A write here costs one fsync, and an insert costs several statements whatever its size.
"""

import shutil
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import orjson

from statelog_schemas.errors import SetupError, Unavailable
from statelog_schemas.record.framing import join_batch

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA journal_size_limit = 4194304;
-- `position` is that of the first record in `messages`, which is a batch as the API takes it.
CREATE TABLE IF NOT EXISTS batches (position INTEGER PRIMARY KEY, arrival_us INTEGER, messages BLOB);
"""
# Who delivered the messages, as JSON: a principal and its team, with a count, for each stretch of them.
_ADD_PRINCIPALS = "ALTER TABLE batches ADD COLUMN principals BLOB DEFAULT '[]'"


class IntakeBatch(NamedTuple):
    position: int
    arrival_us: int
    messages: bytes
    # One for each message, or none in a file from before they were kept.
    principals: list[tuple[str, str]]


class IntakeFile:
    """Thread-safe."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        try:
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._db.executescript(_SCHEMA)
            if "principals" not in (row[1] for row in self._db.execute("PRAGMA table_info(batches)")):
                self._db.execute(_ADD_PRINCIPALS)
            self.left_over = [
                IntakeBatch(
                    row[0],
                    row[1],
                    row[2],
                    [name for name, count in orjson.loads(row[3]) for _ in range(count)],
                )
                for row in self._db.execute("SELECT * FROM batches ORDER BY 1")
            ]
        except sqlite3.DatabaseError as error:
            raise SetupError(
                f"{path} cannot be used ({error}). Free some space. If it is damaged, move it away: "
                "it has only the last seconds' records, which agents' journals send again."
            ) from None

    def add(
        self,
        position: int,
        arrival_us: int,
        messages: Sequence[bytes],
        principals: Sequence[tuple[str, str]],
        spare_bytes: int,
    ) -> None:
        """The messages are on disk on return. They are refused unless `spare_bytes` are free beside them."""
        batch = join_batch(messages)
        stretches = orjson.dumps([(name, len(list(same))) for name, same in groupby(principals)])
        with self._writing() as db:
            # They pass through the write-ahead log.
            if (free := shutil.disk_usage(self._path.parent).free) < spare_bytes + 2 * len(batch):
                raise Unavailable(
                    f"No space left for more records in {self._path.parent}: {free:,} bytes are free."
                )
            db.execute("INSERT INTO batches VALUES (?, ?, ?, ?)", (position, arrival_us, batch, stretches))

    def drop_until(self, position: int) -> None:
        with self._writing() as db:
            db.execute("DELETE FROM batches WHERE position <= ?", (position,))

    def scrub(self) -> None:
        """Empty the write-ahead log, which holds earlier copies of dropped records."""
        with self._writing() as db:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                yield self._db
            except (sqlite3.Error, OSError) as error:
                raise Unavailable(f"{self._path} cannot be written: {error}.") from None
