"""Locks between processes, which end with their holder, however it ends.

They are SQLite's own locks on an empty file. Those work on every system, hold between two Logs in one
process, and are not inherited through fork().
"""

import sqlite3
from pathlib import Path


def inode_of(path: Path) -> int | None:
    """What tells a file from another that has taken its name, or None if there is no file."""
    try:
        return path.stat().st_ino
    except (FileNotFoundError, NotADirectoryError):
        return None


class FileLock:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._holder: sqlite3.Connection | None = None
        self._inode: int | None = None

    def acquire(self, wait_seconds: float = 0) -> bool:
        if self._holder is None:
            holder = sqlite3.connect(self.path, wait_seconds, isolation_level=None, check_same_thread=False)
            try:
                holder.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
            except sqlite3.OperationalError as error:
                holder.close()
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                return False
            self._holder, self._inode = holder, inode_of(self.path)
        return True

    def renew(self) -> None:
        """Take the lock again if its file was deleted."""
        if inode_of(self.path) != self._inode:
            self.release()
            self.acquire(wait_seconds=1)

    def release(self) -> None:
        if self._holder is not None:
            self._holder.close()
            self._holder = None
