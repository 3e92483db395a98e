"""The journal's SQLite file: its tables, its connection and its errors."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from statelog.errors import Closed, JournalError, JournalFull

FILE_NAME = "journal.db"
FORMAT = 1
PAGE_BYTES = 4096
BUSY_TIMEOUT_SECONDS = 30
_PAGES_UNLIMITED = 2**30

# Every record with a seq up to progress.delivered has been delivered, unless it is in `rejected`.
# Records fetched from the server have a negative seq. `agents` says which Log has an agent open,
# and remembers that an agent existed when no server could tell.
_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS records (
    seq INTEGER PRIMARY KEY, agent_id TEXT NOT NULL, version INTEGER NOT NULL, time_us INTEGER NOT NULL,
    kind TEXT NOT NULL, anchored INTEGER NOT NULL, checkpoint TEXT, message BLOB NOT NULL,
    UNIQUE (agent_id, version)
);
CREATE TABLE IF NOT EXISTS rejected (seq INTEGER PRIMARY KEY, reason TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS agents (
    agent_id TEXT PRIMARY KEY, owner TEXT, evicted INTEGER NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS progress (delivered INTEGER NOT NULL);
INSERT INTO progress SELECT 0 WHERE NOT EXISTS (SELECT 1 FROM progress);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Database:
    """One connection, shared by a process's threads under `lock`, and opened again after a fork."""

    def __init__(self, folder: Path, bytes_max: int, fsync: bool) -> None:
        self.folder = folder
        self.bytes_max = bytes_max
        self.lock = threading.RLock()
        self._fsync = fsync
        self._connection: sqlite3.Connection | None = None
        self._closed = False

    def insert(self, statement: str, parameters: tuple[Any, ...]) -> int:
        """Insert one row, within the size limit, and return its id."""
        with self.lock:
            try:
                return (self._connection or self._connect()).execute(statement, parameters).lastrowid or 0
            except (sqlite3.Error, OSError) as error:
                raise self._explained(error) from error

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self.lock:
            try:
                yield self._connection or self._connect()
            except (sqlite3.Error, OSError) as error:
                raise self._explained(error) from error

    def rows(self, query: str, *parameters: Any) -> list[Any]:
        with self.reading() as connection:
            return connection.execute(query, parameters).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """For bookkeeping, which the size limit must not stop, as it is what makes room."""
        with self.reading() as connection:
            connection.execute(f"PRAGMA max_page_count = {_PAGES_UNLIMITED}")
            try:
                with connection:
                    connection.execute("BEGIN IMMEDIATE")
                    yield connection
            finally:
                self._limit(connection)

    def used_bytes(self) -> int:
        [(pages,)] = self.rows(
            "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"
        )
        return int(pages) * PAGE_BYTES

    def disconnect(self) -> None:
        with self.lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self.disconnect()

    def _connect(self) -> sqlite3.Connection:
        if self._closed:
            raise Closed("The Log is closed.")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        connection = sqlite3.connect(
            self.folder / FILE_NAME, BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        self._connection = connection
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        [found] = connection.execute("PRAGMA user_version").fetchone()
        if found > FORMAT:
            raise JournalError(f"The journal in {self.folder} is from a later release of statelog.")
        connection.execute(f"PRAGMA synchronous = {'FULL' if self._fsync else 'NORMAL'}")
        connection.execute(f"PRAGMA journal_size_limit = {1024 * PAGE_BYTES}")
        deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
        while not found:
            try:
                connection.execute(f"PRAGMA page_size = {PAGE_BYTES}")
                connection.executescript(
                    f"PRAGMA auto_vacuum=INCREMENTAL; PRAGMA journal_mode=WAL; {_TABLES}"
                )
                break
            except sqlite3.OperationalError as error:
                # SQLite does not wait when two processes switch a new file to WAL at once.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        self._limit(connection)

    def _limit(self, connection: sqlite3.Connection) -> None:
        connection.execute(f"PRAGMA max_page_count = {min(self.bytes_max // PAGE_BYTES, _PAGES_UNLIMITED)}")

    def _explained(self, error: Exception) -> JournalError:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            return JournalFull(
                f"The journal in {self.folder} is full: it has reached journal_bytes_max "
                f"({self.bytes_max:,}), or its disk has no room. Let it ship, or give it more room."
            )
        return JournalError(f"The journal in {self.folder} cannot be used: {error}.")
