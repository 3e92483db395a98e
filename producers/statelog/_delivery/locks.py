"""Locks between processes, which end with their holder, however it ends.

They are SQLite's own locks on an empty file. Those work on every system, hold between two Logs in one
process, and are not inherited through fork().
"""

import sqlite3
from pathlib import Path


class FileLock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._holder: sqlite3.Connection | None = None

    def acquire(self) -> bool:
        """Take the lock if it is free, without waiting."""
        if self._holder is None:
            holder = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
            try:
                holder.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
            except sqlite3.OperationalError as error:
                holder.close()
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                return False
            self._holder = holder
        return True

    def release(self) -> None:
        if self._holder is not None:
            self._holder.close()
            self._holder = None
