"""The connection to the journal's SQLite file, which notices when that file is damaged or no longer there.

It then starts a new file, with all that can be salvaged, and `generation` rises. A seq means something
only within one generation.
"""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from statelog._delivery import salvage, tables
from statelog._delivery.locks import FileLock
from statelog._delivery.tables import FILE_NAME, FORMAT
from statelog.errors import Closed, JournalError, JournalFull

PAGE_BYTES = 4096
BUSY_TIMEOUT_SECONDS = 30
# After a new file could not be started, reads go on with the old one for this long.
RENEWAL_RETRY_SECONDS = 1.0
_PAGES_UNLIMITED = 2**30

ArgumentsT = ParamSpec("ArgumentsT")
ResultT = TypeVar("ResultT")

logger = logging.getLogger("statelog")


class JournalChanged(JournalError):
    """The file was found damaged or replaced. The call has done nothing, and may work when tried again."""


def retried(function: Callable[ArgumentsT, ResultT]) -> Callable[ArgumentsT, ResultT]:
    """For a function that uses reading() or transaction(): run it once more on the salvaged journal."""

    @wraps(function)
    def call(*arguments: ArgumentsT.args, **keywords: ArgumentsT.kwargs) -> ResultT:
        try:
            return function(*arguments, **keywords)
        except JournalChanged:
            return function(*arguments, **keywords)

    return call


class Database:
    """One connection, shared by a process's threads under `lock`, and opened again after a fork.

    `on_renewal` is called whenever a new file is about to take the place of the old.
    """

    def __init__(
        self, folder: Path, bytes_max: int, fsync: bool, on_renewal: Callable[[], object] = lambda: None
    ) -> None:
        self.folder = folder
        self.bytes_max = bytes_max
        self.lock = threading.RLock()
        self.generation = 0
        # Why the file, which is damaged or gone, could not be replaced. Until it is, inserts are refused.
        self.problem: JournalError | None = None
        # The losses that this process found while salvaging.
        self.loss_ids: list[int] = []
        self._fsync, self._on_renewal = fsync, on_renewal
        self._path = str(folder / FILE_NAME)
        self._connection: sqlite3.Connection | None = None
        self._files, self._file_id = salvage.Files(None, None), ""
        self._damage, self._retry_at = "", 0.0
        self._closed = False

    def insert_record(self, columns: tuple[Any, ...], generation: int, beyond_limit: bool = False) -> None:
        """Raises JournalChanged unless the record went into the file of that generation, at its path."""
        with self.lock:
            if (connection := self._connection) is None or self._damage or self.problem:
                connection = self.renewed()
            if generation != self.generation:
                raise JournalChanged(f"The journal in {self.folder} keeps being replaced.")
            try:
                if beyond_limit:
                    with _unlimited(connection, self.bytes_max):
                        seq = connection.execute(tables.APPEND, columns).lastrowid
                else:
                    seq = connection.execute(tables.APPEND, columns).lastrowid
            except sqlite3.Error as error:
                raise self._explained(error) from error
            # SQLite goes on writing to a deleted file. Looking afterwards leaves no moment uncovered.
            if self._is_in_place():
                return
            with suppress(sqlite3.Error):
                connection.execute("DELETE FROM records WHERE seq = ?", (seq,))
            self.renewed()
            raise JournalChanged(f"The journal in {self.folder} keeps being replaced.")

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self.lock:
            try:
                yield self._current()
            except (sqlite3.Error, OSError) as error:
                raise self._explained(error) from error

    @retried
    def rows(self, query: str, *parameters: Any) -> list[Any]:
        with self.reading() as connection:
            return connection.execute(query, parameters).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """For bookkeeping, which the size limit must not stop, as it is what makes room."""
        with self.reading() as connection, _unlimited(connection, self.bytes_max), connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def used_bytes(self) -> int:
        [(pages,)] = self.rows(
            "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"
        )
        return int(pages) * PAGE_BYTES

    def damaged(self, how: str) -> JournalChanged:
        """The error to raise for damage that SQLite cannot see. The next call salvages the file."""
        self._damage = how
        return JournalChanged(f"The journal in {self.folder} is damaged: {how}.")

    def renewed(self) -> sqlite3.Connection:
        """A connection to a sound file at the journal's path, whatever it takes. Raises JournalError."""
        with self.lock:
            try:
                if self._connection is None or self._damage or salvage.files_in(self.folder) != self._files:
                    self._connect()
            except (sqlite3.Error, OSError) as error:
                self.problem, self._retry_at = (
                    self._explained(error),
                    time.monotonic() + RENEWAL_RETRY_SECONDS,
                )
                raise self.problem from error
            assert self._connection is not None
            self.problem = None
            return self._connection

    def renew_if_possible(self) -> None:
        if time.monotonic() >= self._retry_at:
            with suppress(JournalError):
                self.renewed()

    def disconnect(self) -> None:
        with self.lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def close(self) -> None:
        with self.lock:
            self._closed = True
            self.disconnect()

    def _is_in_place(self) -> bool:
        try:
            return os.stat(self._path).st_ino == self._files.main
        except OSError:
            return False

    def _current(self) -> sqlite3.Connection:
        """A read does not bring a deleted folder back: its owner may be done with it."""
        if self._connection is None:
            return self.renewed()
        if not self._connection.in_transaction:
            there = salvage.files_in(self.folder)
            if self._damage or (there.main is not None and there != self._files):
                self.renew_if_possible()
        return self._connection

    def _connect(self) -> None:
        if self._closed:
            raise Closed("The Log is closed.")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with _opening_lock(self.folder):
            old = self._connection
            if old is not None:
                salvage.set_aside(self.folder, self._files)
            self._on_renewal()
            new, file_id = self._opened_or_started_anew()
            try:
                files, saving = salvage.files_in(self.folder), salvage.Salvage(self.folder, new)
                if files.main is None:
                    raise FileNotFoundError("its file was deleted as it was opened")
                if old is not None:
                    saving.from_connection(old, self._file_id, self._files)
                saving.from_files_set_aside()
                limit_size(new, self.bytes_max)
            except BaseException:
                new.close()
                raise
            # SQLite sees that the old file has moved, and leaves the new one's write-ahead log alone.
            self.disconnect()
        is_another = old is not None or self._file_id not in ("", file_id)
        if is_another or saving.kept:
            logger.warning(
                "The journal in %s was %s. It goes on with all that could be saved.%s",
                self.folder,
                f"damaged ({self._damage})" if self._damage else "deleted, damaged or replaced",
                "".join(f" The old file is kept in {each}." for each in saving.kept),
            )
        self.generation += is_another
        self.loss_ids += saving.loss_ids
        self._connection, self._files, self._file_id, self._damage = new, files, file_id, ""

    def _opened_or_started_anew(self) -> tuple[sqlite3.Connection, str]:
        try:
            return self._opened()
        except sqlite3.DatabaseError as error:
            if not _is_damage(error):
                raise
            self._damage = str(error)
        salvage.set_aside(self.folder, salvage.files_in(self.folder))
        return self._opened()

    def _opened(self) -> tuple[sqlite3.Connection, str]:
        """A connection, and the id of its file."""
        connection = sqlite3.connect(
            self._path, BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            if connection.execute("PRAGMA user_version").fetchone()[0] > FORMAT:
                raise JournalError(f"The journal in {self.folder} is from a later release of statelog.")
            connection.execute(f"PRAGMA synchronous = {'FULL' if self._fsync else 'NORMAL'}")
            connection.execute(f"PRAGMA journal_size_limit = {1024 * PAGE_BYTES}")
            if not connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'facts'").fetchall():
                _create_tables(connection)
            return connection, tables.fact(connection, "id") or ""
        except BaseException:
            connection.close()
            raise

    def _explained(self, error: Exception) -> JournalError:
        if _is_damage(error):
            return self.damaged(str(error))
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL:
            return JournalFull(
                f"The journal in {self.folder} is full: it has reached journal_bytes_max "
                f"({self.bytes_max:,}), or its disk has no room. Let it ship, or give it more room."
            )
        return JournalError(f"The journal in {self.folder} cannot be used: {error}.")


def _is_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def _create_tables(connection: sqlite3.Connection) -> None:
    deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute(f"PRAGMA page_size = {PAGE_BYTES}")
            connection.executescript(
                f"PRAGMA auto_vacuum=INCREMENTAL; PRAGMA journal_mode=WAL; {tables.CREATE}"
            )
            return
        except sqlite3.OperationalError as error:
            # SQLite does not wait when a process of release 0.1 switches the same new file to WAL.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


@contextmanager
def _opening_lock(folder: Path) -> Iterator[None]:
    """Keeps other processes from opening the journal while it is half salvaged."""
    lock = FileLock(folder / "opening.lock")
    if not lock.acquire(BUSY_TIMEOUT_SECONDS):
        raise JournalError(f"The journal in {folder} is being salvaged by another process. Try again.")
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _unlimited(connection: sqlite3.Connection, bytes_max: int) -> Iterator[None]:
    limit_size(connection, _PAGES_UNLIMITED * PAGE_BYTES)
    try:
        yield
    finally:
        limit_size(connection, bytes_max)


def limit_size(connection: sqlite3.Connection, bytes_max: int) -> None:
    connection.execute(f"PRAGMA max_page_count = {min(bytes_max // PAGE_BYTES, _PAGES_UNLIMITED)}")
