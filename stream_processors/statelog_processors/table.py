"""The SQLite file that holds the entries which are not in memory. Larger values are compressed."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import cramjam

from statelog_processors.core.alerting import NEVER
from statelog_processors.core.stage import TableRow
from statelog_schemas.errors import SetupError

COMPRESSED_BYTES_MIN = 2048
_ZSTD_LEVEL, _ZSTD_MAGIC = 1, b"\x28\xb5\x2f\xfd"
# In release 0.1.0 it was 0: no value was compressed, and the file never shrank.
_FILE_VERSION = 1

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
-- A power cut may undo the last saves, position and all. The log then brings them back.
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
PRAGMA journal_size_limit = 4194304;
CREATE TABLE IF NOT EXISTS entries (
    part INTEGER, space INTEGER, key TEXT, revision INTEGER, due_us INTEGER, rules INTEGER, value BLOB,
    PRIMARY KEY (part, space, key)
);
CREATE TABLE IF NOT EXISTS progress (id INTEGER PRIMARY KEY CHECK (id = 0), position INTEGER);
"""
_PUT = """
INSERT INTO entries (part, space, key, value, revision, due_us, rules) VALUES (?, ?, ?, ?, ?, ?, ?)
ON CONFLICT DO UPDATE SET
    value = excluded.value, revision = excluded.revision, due_us = excluded.due_us, rules = excluded.rules
"""
_KEY = "part = ? AND space = ? AND key = ?"


class TableFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explained():
            path.parent.mkdir(parents=True, exist_ok=True)
            # One thread uses it at a time, though not always the one that opened it.
            self.db = sqlite3.connect(path, check_same_thread=False)
            self.db.executescript(_SCHEMA)
            if self.db.execute("PRAGMA user_version").fetchone()[0] < _FILE_VERSION:
                self._shrink()

    def partition(self, number: int) -> "PartitionTable":
        return PartitionTable(self.db, number)

    @property
    def position(self) -> int:
        return int(next(self.db.execute("SELECT position FROM progress"), (-1,))[0])

    def write(self, partition: int, rows: Iterable[TableRow], position: int | None = None) -> None:
        """All in one transaction."""
        with self._explained(), self.db:
            for row in rows:
                if row.value is None:
                    self.db.execute(f"DELETE FROM entries WHERE {_KEY}", (partition, row.space, row.key))
                else:
                    self.db.execute(_PUT, (partition, *row._replace(value=_packed(row.value))))
            if position is not None:
                self.db.execute("INSERT OR REPLACE INTO progress VALUES (0, ?)", (position,))

    def drop_partition(self, partition: int) -> None:
        with self._explained(), self.db:
            self.db.execute("DELETE FROM entries WHERE part = ?", (partition,))
        self.scrub()

    def scrub(self) -> None:
        """Empty the write-ahead log, which holds earlier copies of deleted rows."""
        with self._explained():
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self.db.close()

    def _shrink(self) -> None:
        """Without room to do this the file stays as it is, which works as well."""
        self.db.create_function("packed", 1, _packed)
        with suppress(sqlite3.OperationalError):
            with self.db:
                self.db.execute("UPDATE entries SET value = packed(value)")
            self.db.executescript(f"VACUUM; PRAGMA user_version = {_FILE_VERSION};")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.DatabaseError, OSError) as error:
            raise SetupError(
                f"Cannot write {self._path} ({error}): free some space, or if the file is damaged, "
                "delete it and it will be rebuilt from the log."
            ) from error


class PartitionTable(NamedTuple):
    db: sqlite3.Connection
    number: int

    def get(self, space: int, key: str) -> bytes | None:
        row = self.row(space, key)
        return row.value if row else None

    def row(self, space: int, key: str) -> TableRow | None:
        query = f"SELECT value, revision, due_us, rules FROM entries WHERE {_KEY}"
        found = self.db.execute(query, (self.number, space, key)).fetchone()
        return TableRow(space, key, _unpacked(found[0]), *found[1:]) if found else None

    def keys(self, space: int, prefix: str = "") -> list[str]:
        query = "SELECT key FROM entries WHERE part = ? AND space = ? AND substr(key, 1, ?) = ?"
        return [key for (key,) in self.db.execute(query, (self.number, space, len(prefix), prefix))]

    def revision(self, space: int, key: str) -> int:
        query = f"SELECT revision FROM entries WHERE {_KEY}"
        return int((self.db.execute(query, (self.number, space, key)).fetchone() or (-1,))[0])

    def timers(self, space: int, rules: int) -> Iterable[tuple[str, int]]:
        query = """
            SELECT key, CASE WHEN rules IN (0, :rules) THEN due_us ELSE 0 END AS due FROM entries
            WHERE part = :part AND space = :space AND due < :never
        """
        return self.db.execute(query, {"part": self.number, "space": space, "rules": rules, "never": NEVER})


def _packed(value: bytes) -> bytes:
    if len(value) < COMPRESSED_BYTES_MIN or value.startswith(_ZSTD_MAGIC):
        return value
    return bytes(cramjam.zstd.compress(value, level=_ZSTD_LEVEL))


def _unpacked(value: bytes) -> bytes:
    """A damaged value is returned as it is, for its stage to find unreadable."""
    if value.startswith(_ZSTD_MAGIC):
        with suppress(cramjam.DecompressionError):
            return bytes(cramjam.zstd.decompress(value))
    return value
