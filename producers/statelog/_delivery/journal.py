"""The local journal: every record is here before its change takes effect, and until it is delivered.

Any number of processes may share one folder. Each agent has one owner among them, and one of them
ships at a time, which keeps every agent's records in order.
"""

import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from statelog._delivery.database import Database
from statelog._delivery.locks import FileLock
from statelog.errors import AgentBusy
from statelog_schemas.record import Record

_INSERT = "INSERT INTO records VALUES ({}, ?, ?, ?, ?, ?, ?, ?)"
# SQLite would use a seq again once its row is trimmed, and AUTOINCREMENT writes a page more.
_LAST_SEQ = "max(coalesce((SELECT max(seq) FROM records), 0), (SELECT delivered FROM progress))"
_APPEND = _INSERT.format(f"{_LAST_SEQ} + 1")
_ADOPT = _INSERT.format("min(coalesce((SELECT min(seq) FROM records), 0), 0) - 1")
_ROW = "SELECT seq, agent_id, version, kind, anchored, message FROM records"
DELIVERED = "(seq <= (SELECT delivered FROM progress) AND seq NOT IN (SELECT seq FROM rejected))"


class JournalRow(NamedTuple):
    seq: int
    agent_id: str
    version: int
    kind: str
    anchored: bool
    message: bytes


class Rejection(NamedTuple):
    agent_id: str
    version: int
    reason: str


class Journal:
    def __init__(self, folder: Path, bytes_max: int, fsync: bool = False) -> None:
        self.folder = folder
        self.database = Database(folder, bytes_max, fsync)
        self._shipping = FileLock(folder / "shipping.lock")
        self._owner: FileLock | None = None
        self.release_dead_owners()

    def append(self, record: Record, message: bytes) -> int:
        """Returns the record's seq. It survives the death of this process from then on."""
        return self.database.insert(_APPEND, _columns(record, message))

    def adopt(self, records: Sequence[Record], messages: Sequence[bytes]) -> None:
        """Put records from the server in the place of an agent's delivered ones."""
        with self.database.transaction() as connection:
            connection.execute("DELETE FROM records WHERE agent_id = ?", (records[0].agent_id,))
            connection.executemany(_ADOPT, map(_columns, records, messages))

    def close(self) -> None:
        with self.database.lock:
            try:
                if self._owner is not None:
                    with self.database.transaction() as connection:
                        self._dismiss(connection, self._owner)
            finally:
                self.drop_locks()
                self.database.close()

    def drop_locks(self) -> None:
        """Also for the child of a fork, which holds none of its parent's locks."""
        self._shipping.release()
        if self._owner is not None:
            self._owner.release()
            self._owner = None

    # One writer for each agent. An owner is a lock file, held for as long as its Log is open.

    def claim(self, agent_id: str) -> bool:
        """Become the agent's writer. Returns whether records of it were once evicted from here."""
        with self.database.transaction() as connection:
            if self._owner is None:
                self._owner = FileLock(self.folder / f"owner-{os.getpid()}-{os.urandom(6).hex()}.lock")
                self._owner.acquire()
            found = connection.execute("SELECT owner, evicted FROM agents WHERE agent_id = ?", (agent_id,))
            owner, evicted = found.fetchone() or (None, False)
            if owner and self._is_alive(connection, owner) and owner != self._owner.path.name:
                raise AgentBusy(
                    f"Agent {agent_id!r} is open in process {owner.split('-')[1]}, on the same journal. "
                    "An agent has one writer: close it there first.",
                    agent_id=agent_id,
                )
            connection.execute(
                "REPLACE INTO agents VALUES (?, ?, ?)", (agent_id, self._owner.path.name, evicted)
            )
        return bool(evicted)

    def release(self, agent_id: str) -> None:
        with self.database.transaction() as connection:
            if self._owner is not None:
                _disown(connection, "agent_id = ? AND owner = ?", agent_id, self._owner.path.name)

    def release_dead_owners(self) -> None:
        with self.database.transaction() as connection:
            for path in self.folder.glob("owner-*.lock"):
                self._is_alive(connection, path.name)

    def _is_alive(self, connection: sqlite3.Connection, owner: str) -> bool:
        """Call inside a transaction, so that no other process takes this probe for the owner."""
        probe = FileLock(self.folder / owner)
        if not probe.acquire():
            return True
        self._dismiss(connection, probe)
        return False

    def _dismiss(self, connection: sqlite3.Connection, owner: FileLock) -> None:
        _disown(connection, "owner = ?", owner.path.name)
        owner.release()
        owner.path.unlink(missing_ok=True)

    # An agent's past, as far as it is still here.

    def from_anchor(self, agent_id: str, version: int = 2**62) -> list[bytes]:
        """The nearest anchored record and those after it, up to a version. Some may be missing."""
        rows = self.database.rows(
            "SELECT message FROM records WHERE agent_id = ?1 AND version <= ?2 AND version >= ("
            "SELECT version FROM records WHERE agent_id = ?1 AND version <= ?2 AND anchored "
            "ORDER BY version DESC LIMIT 1) ORDER BY version",
            agent_id,
            version,
        )
        return [message for (message,) in rows]

    def message(self, agent_id: str, version: int) -> bytes | None:
        query = "SELECT message FROM records WHERE agent_id = ? AND version = ?"
        return next((message for (message,) in self.database.rows(query, agent_id, version)), None)

    def version_at(self, agent_id: str, time_us: int) -> int | None:
        return self._latest(agent_id, "time_us <= ?", time_us)

    def version_named(self, agent_id: str, checkpoint: str) -> int | None:
        return self._latest(agent_id, "checkpoint = ?", checkpoint)

    def holds_all(self, agent_id: str) -> bool:
        query = "SELECT count() = max(version) + 1 FROM records WHERE agent_id = ?"
        return bool(self.database.rows(query, agent_id)[0][0])

    def has_undelivered(self, agent_id: str) -> bool:
        return self._latest(agent_id, f"NOT {DELIVERED}") is not None

    def _latest(self, agent_id: str, condition: str, *parameters: object) -> int | None:
        query = (
            f"SELECT version FROM records WHERE agent_id = ? AND {condition} ORDER BY version DESC LIMIT 1"
        )
        return next((version for (version,) in self.database.rows(query, agent_id, *parameters)), None)

    # Shipping.

    def begin_shipping(self) -> bool:
        with self.database.reading():
            return self._shipping.acquire()

    def end_shipping(self) -> None:
        with self.database.lock:
            self._shipping.release()

    def progress(self) -> tuple[int, int]:
        """The seq of the last record shipped, and of the last one written."""
        [(delivered, written)] = self.database.rows(f"SELECT delivered, {_LAST_SEQ} FROM progress")
        return delivered, written

    def next_batch(self, records_max: int, bytes_max: int) -> list[JournalRow]:
        """The oldest records not yet shipped. A record larger than `bytes_max` comes alone."""
        batch: list[JournalRow] = []
        with self.database.reading() as connection:
            query = f"{_ROW} WHERE seq > (SELECT delivered FROM progress) ORDER BY seq LIMIT ?"
            cursor = connection.execute(query, (records_max,))
            for row in map(JournalRow._make, cursor):
                bytes_max -= len(row.message)
                if batch and bytes_max < 0:
                    break
                batch.append(row)
            cursor.close()
        return batch

    def mark_shipped(self, rows: Sequence[JournalRow], rejection: str | None = None) -> None:
        first, last = rows[0].seq, rows[-1].seq
        with self.database.transaction() as connection:
            connection.execute("UPDATE progress SET delivered = max(delivered, ?)", (last,))
            connection.execute("DELETE FROM rejected WHERE seq BETWEEN ? AND ?", (first, last))
            if rejection is not None:
                connection.execute("INSERT INTO rejected VALUES (?, ?)", (first, rejection))

    def next_rejected(self, after_seq: int) -> list[JournalRow]:
        query = f"{_ROW} WHERE seq = (SELECT min(seq) FROM rejected WHERE seq > ?)"
        return [JournalRow._make(row) for row in self.database.rows(query, after_seq)]

    def rejections(self) -> list[Rejection]:
        query = "SELECT agent_id, version, reason FROM rejected CROSS JOIN records USING (seq) ORDER BY seq"
        return [Rejection._make(row) for row in self.database.rows(query)]


def _columns(record: Record, message: bytes) -> tuple[object, ...]:
    name = record.intent if record.kind == "checkpoint" else None
    anchored = 0 if record.anchor is None else 1
    return record.agent_id, record.version, record.time_us, record.kind, anchored, name, message


def _disown(connection: sqlite3.Connection, condition: str, *parameters: str) -> None:
    connection.execute(f"DELETE FROM agents WHERE {condition} AND NOT evicted", parameters)
    connection.execute(f"UPDATE agents SET owner = NULL WHERE {condition}", parameters)
