"""The journal of a Log that has no disk: the same tables in memory, which no other Log shares.

It still holds what a failed call has left to send, and recent history for undo.
"""

import sqlite3
from pathlib import Path

from statelog._delivery.database import Database, limit_size
from statelog._delivery.journal import Journal
from statelog.errors import Closed

_OWNER = "this Log"


class MemoryDatabase(Database):
    def renewed(self) -> sqlite3.Connection:
        with self.lock:
            if self._closed:
                raise Closed("The Log is closed.")
            if self._connection is None:
                self._path = ":memory:"
                self._connection, _ = self._opened()
                limit_size(self._connection, self.bytes_max)
            return self._connection

    def disconnect(self) -> None:
        """A connection without a file may pass through a fork. Each side then has its own copy."""
        if self._closed:
            super().disconnect()

    def _is_in_place(self) -> bool:
        return True

    def _current(self) -> sqlite3.Connection:
        return self.renewed()


class MemoryJournal(Journal):
    database_kind = MemoryDatabase

    def __init__(self, bytes_max: int) -> None:
        # Messages say "the journal in" and the folder.
        super().__init__(Path("memory"), bytes_max)

    def claim(self, agent_id: str, has_lease: bool = False) -> bool:
        with self.database.transaction() as connection:
            claim = "INSERT INTO agents VALUES (?1, ?2, 0) ON CONFLICT DO UPDATE SET owner = ?2"
            connection.execute(claim, (agent_id, _OWNER))
            return bool(
                connection.execute("SELECT evicted FROM agents WHERE agent_id = ?", (agent_id,)).fetchone()[0]
            )

    def release_dead_owners(self) -> None:
        pass

    def begin_shipping(self) -> bool:
        return True

    def _owns(self, connection: sqlite3.Connection, agent_id: str) -> bool:
        return True
