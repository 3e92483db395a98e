"""The local journal: every record is here before its change takes effect, and until it is delivered.

Any number of processes may share one folder. Each agent has one owner among them, and one of them
ships at a time, which keeps every agent's records in order.
"""

import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from statelog._delivery import tables
from statelog._delivery.database import Database, retried
from statelog._delivery.locks import FileLock
from statelog._delivery.tables import DELIVERED, SENT
from statelog.errors import AgentBusy
from statelog_schemas.record import Record

# The end of the name of an owner whose agents have leases.
_LEASED = "-leased.lock"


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
    database_kind = Database

    def __init__(self, folder: Path, bytes_max: int, fsync: bool = False) -> None:
        self.folder = folder
        self.database = self.database_kind(folder, bytes_max, fsync, self._renew_owners)
        self._shipping = FileLock(folder / "shipping.lock")
        # By whether it stands for the agents that have a lease.
        self._owners: dict[bool, FileLock] = {}
        self.release_dead_owners()

    def append(self, record: Record, message: bytes, generation: int, beyond_limit: bool = False) -> None:
        """The record survives the death of this process from then on."""
        self.database.insert_record(_columns(record, message), generation, beyond_limit)

    @retried
    def adopt(self, records: Sequence[Record], messages: Sequence[bytes], kept_until: int = -1) -> None:
        """Put records from the server in the place of an agent's delivered ones after `kept_until`."""
        agent_id = records[0].agent_id
        with self.database.transaction() as connection:
            connection.execute(
                "DELETE FROM records WHERE agent_id = ? AND version > ?", (agent_id, kept_until)
            )
            if kept_until < records[0].version - 1:
                # A later checkpoint of the same name may lie among the versions that we lack.
                connection.execute("UPDATE records SET checkpoint = NULL WHERE agent_id = ?", (agent_id,))
            connection.executemany(tables.ADOPT, map(_columns, records, messages))

    @retried
    def keep_delivered(self, record: Record, message: bytes) -> None:
        """Add a record that the server has taken under a lease, unless the agent has passed on since."""
        with self.database.transaction() as connection:
            if self._owns(connection, record.agent_id):
                later = "DELETE FROM records WHERE agent_id = ? AND version >= ?"
                connection.execute(later, (record.agent_id, record.version))
                connection.execute(tables.ADOPT, _columns(record, message))

    def close(self) -> None:
        with self.database.lock:
            try:
                for owner in self._owners.values():
                    with self.database.transaction() as connection:
                        self._dismiss(connection, owner)
            finally:
                self.drop_locks()
                self.database.close()

    def drop_locks(self) -> None:
        """Also for the child of a fork, which holds none of its parent's locks."""
        self._shipping.release()
        while self._owners:
            self._owners.popitem()[1].release()

    # One writer for each agent. An owner is a lock file, held for as long as its Log is open.

    @retried
    def claim(self, agent_id: str, has_lease: bool = False) -> bool:
        """Become the agent's writer. Returns whether records of it were once evicted from here.

        One who has the agent's lease takes it from an earlier holder, whose writes the server now refuses.
        """
        self.database.renewed()
        with self.database.transaction() as connection:
            if has_lease not in self._owners:
                name = f"owner-{os.getpid()}-{os.urandom(6).hex()}{_LEASED if has_lease else '.lock'}"
                self._owners[has_lease] = FileLock(self.folder / name)
                self._owners[has_lease].acquire()
            ours = self._owners[has_lease].path.name
            found = connection.execute("SELECT owner, evicted FROM agents WHERE agent_id = ?", (agent_id,))
            owner, evicted = found.fetchone() or (None, False)
            gives_way = has_lease and str(owner).endswith(_LEASED)
            if owner and owner != ours and not gives_way and self._is_alive(connection, owner):
                raise AgentBusy(
                    f"Agent {agent_id!r} is open in process {owner.split('-')[1]}, on the same journal. "
                    "An agent has one writer: close it there first.",
                    agent_id=agent_id,
                )
            connection.execute("REPLACE INTO agents VALUES (?, ?, ?)", (agent_id, ours, evicted))
        return bool(evicted)

    @retried
    def release(self, agent_id: str) -> None:
        with self.database.transaction() as connection:
            if self._owns(connection, agent_id):
                _disown(connection, "agent_id = ?", agent_id)

    @retried
    def release_dead_owners(self) -> None:
        with self.database.transaction() as connection:
            for path in self.folder.glob("owner-*.lock"):
                self._is_alive(connection, path.name)

    def _renew_owners(self) -> None:
        for owner in self._owners.values():
            owner.renew()

    def _owns(self, connection: sqlite3.Connection, agent_id: str) -> bool:
        found = connection.execute("SELECT owner FROM agents WHERE agent_id = ?", (agent_id,)).fetchall()
        return any(found == [(owner.path.name,)] for owner in self._owners.values())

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

    def between(self, agent_id: str, first: int, last: int, bytes_max: int) -> dict[int, bytes]:
        """By version, the records that follow each other from `first` towards `last`, which may be lower."""
        step, found = 1 if first <= last else -1, dict[int, bytes]()
        query = (
            "SELECT version, length(message) FROM records WHERE agent_id = ? AND version BETWEEN ? AND ? "
            f"ORDER BY version {'ASC' if step > 0 else 'DESC'}"
        )
        reached = first - step
        for version, size in self.database.rows(query, agent_id, *sorted((first, last))):
            if version != reached + step or bytes_max <= 0:
                break
            reached, bytes_max = version, bytes_max - size
        if reached != first - step:
            query = "SELECT version, message FROM records WHERE agent_id = ? AND version BETWEEN ? AND ?"
            found.update(self.database.rows(query, agent_id, *sorted((first, reached))))
        return found

    def versions(self, agent_id: str, condition: str = "1") -> list[int]:
        query = f"SELECT version FROM records WHERE agent_id = ? AND {condition} ORDER BY version"
        return [version for (version,) in self.database.rows(query, agent_id)]

    def last_version(self, agent_id: str, before: int = 2**63 - 1) -> int:
        """-1 if there is none."""
        return -1 if (version := self._latest(agent_id, "version < ?", before)) is None else version

    def version_named(self, agent_id: str, checkpoint: str) -> int | None:
        return self._latest(agent_id, "checkpoint = ?", checkpoint)

    def holds_all(self, agent_id: str) -> bool:
        query = "SELECT count() = max(version) + 1 FROM records WHERE agent_id = ?"
        return bool(self.database.rows(query, agent_id)[0][0])

    def has_undelivered(self, agent_id: str) -> bool:
        return self._latest(agent_id, f"NOT {DELIVERED}") is not None

    def has_unsent(self, agent_id: str) -> bool:
        """Unlike has_undelivered(), this leaves out the records that the server has had, and lost."""
        return self._latest(agent_id, f"NOT {SENT}") is not None

    def has_delivered(self) -> bool:
        query = "SELECT 1 FROM records WHERE seq <= (SELECT delivered FROM progress) LIMIT 1"
        return bool(self.database.rows(query))

    def latest_delivered(self, agent_id: str | None) -> list[tuple[str, int]]:
        """The last delivered version of one agent, or of each."""
        which, given = ("1", ()) if agent_id is None else ("agent_id = ?", (agent_id,))
        query = f"SELECT agent_id, max(version) FROM records WHERE {which} AND {DELIVERED} GROUP BY agent_id"
        return self.database.rows(query, *given)

    def _latest(self, agent_id: str, condition: str, *parameters: object) -> int | None:
        query = (
            f"SELECT version FROM records WHERE agent_id = ? AND {condition} ORDER BY version DESC LIMIT 1"
        )
        return next((version for (version,) in self.database.rows(query, agent_id, *parameters)), None)

    # One process ships at a time.

    def begin_shipping(self) -> bool:
        """Without a folder to hold the lock, it goes ahead: two shippers only send some records twice."""
        with self.database.reading():
            return self.database.problem is not None or self._shipping.acquire()

    def end_shipping(self) -> None:
        with self.database.lock:
            self._shipping.release()


def _columns(record: Record, message: bytes) -> tuple[object, ...]:
    name = record.intent if record.kind == "checkpoint" else None
    anchored = 0 if record.anchor is None else 1
    return record.agent_id, record.version, record.time_us, record.kind, anchored, name, message


def _disown(connection: sqlite3.Connection, condition: str, *parameters: str) -> None:
    connection.execute(f"DELETE FROM agents WHERE {condition} AND NOT evicted", parameters)
    connection.execute(f"UPDATE agents SET owner = NULL WHERE {condition}", parameters)
