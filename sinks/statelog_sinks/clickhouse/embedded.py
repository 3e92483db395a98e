"""ClickHouse inside this process, through chDB.

A process holds one engine, on one folder, with any number of connections. chDB is called directly
because clickhouse-connect passes each insert to it through a named file in the system's temp folder.
"""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import chdb

from statelog_schemas.errors import SetupError, Unavailable
from statelog_schemas.limits import MIB
from statelog_sinks.clickhouse.engine import SETTINGS, Engine, Settings, bind, failure, insert_target

# When a write fails halfway, chDB keeps the cut part and reports nothing. So inserts stop well before
# the disk is full.
FREE_BYTES_MIN = 32 * MIB

_WRITE_BUFFER_BYTES = 120 * 1024
_IN_MEMORY = ":memory:"
_lock = threading.RLock()
_engines: list["EmbeddedEngine"] = []


class EmbeddedEngine(Engine):
    def __init__(self, folder: Path | None, database: str | None, settings: Settings = SETTINGS) -> None:
        self.folder = folder and folder.resolve()
        if "?" in str(self.folder):
            raise SetupError(f"chDB cannot use {self.folder}, because the path holds a question mark.")
        self._setup = [_set(settings)]
        if database:
            self._setup.append(f"USE `{database}`")
        self._changed = threading.Condition()
        self._idle: list[Any] = []
        self._busy = 0
        self._closed = False
        with _lock:
            for other in _engines[:]:
                if other.folder is None and folder is not None:
                    other.close()
                elif other.folder != self.folder:
                    raise SetupError(f"This process has {other.folder} open, and chDB holds only one folder.")
            self._idle.append(self._connect())
            _engines.append(self)

    def raw(self, sql: str, output_format: str | None = None) -> bytes:
        with self._connection() as connection:
            return bytes(connection.query(sql, output_format or "TabSeparated").bytes())

    def raw_under(self, settings: Settings, sql: str, output_format: str | None = None) -> bytes:
        with self._connection() as connection:
            connection.query(_set(settings))
            return bytes(connection.query(sql, output_format or "TabSeparated").bytes())

    def insert_formatted(
        self, table: str, columns: Sequence[str], input_format: str, pieces: Sequence[bytes]
    ) -> None:
        # send_insert() reports success on a full disk, and rows inside the statement cost twice as much.
        # The file has no name, so a crash leaves no rows behind for an erasure to miss.
        room = f"SETTINGS min_free_disk_bytes_to_perform_insert = {FREE_BYTES_MIN}"
        try:
            with tempfile.TemporaryFile(dir=self.folder, buffering=_WRITE_BUFFER_BYTES) as file:
                file.writelines(pieces)
                file.seek(0)
                source = f"FROM INFILE '/dev/fd/{file.fileno()}'"
                self.raw(f"INSERT INTO {insert_target(table, columns)} {source} {room} FORMAT {input_format}")
        except OSError as error:
            raise Unavailable(
                f"ClickHouse cannot write to {self.folder}: {error.strerror}.", reason=""
            ) from None

    def close(self) -> None:
        """Waits for the statements that are running."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._busy)
        with _lock:
            while self._idle:
                self._idle.pop().close()
            if self in _engines:
                _engines.remove(self)

    def _connect(self) -> Any:
        try:
            connection = chdb.connect(str(self.folder or _IN_MEMORY))
        except RuntimeError as error:
            if "lock file" in str(error).lower():
                raise SetupError(
                    f"Another process is using {self.folder}. Stop it, or choose another data folder."
                ) from None
            raise SetupError(f"chDB cannot open {self.folder}: {error}") from None
        try:
            for statement in self._setup:
                connection.query(statement)
        except RuntimeError as error:
            connection.close()
            raise failure(str(error)) from None
        return connection

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        with self._changed:
            if self._closed:
                raise Unavailable("The store is closed.", reason="")
            self._busy += 1
            connection = self._idle.pop() if self._idle else None
        try:
            connection = connection or self._connect()
            yield connection
        except RuntimeError as error:
            raise failure(str(error)) from None
        finally:
            with self._changed:
                if connection:
                    self._idle.append(connection)
                self._busy -= 1
                self._changed.notify_all()


def _set(settings: Settings) -> str:
    return f"SET {', '.join(bind(f'{name} = %(v)s', {'v': v}) for name, v in settings.items())}"


def ask_locally(sql: str) -> Any:
    """The one value of a query that needs no tables, from whichever engine this process has."""
    with _lock:
        engine = _engines[0] if _engines else EmbeddedEngine(None, None)
        return engine.rows(sql)[0][0]
