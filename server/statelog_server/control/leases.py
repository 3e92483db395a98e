"""Who holds each agent's lease.

A lease that has run out still belongs to its holder until somebody else takes it. It cannot be taken while a
write under it is on its way into the log, so the next holder sees every write that was let through.

Terms run on the monotonic clock. After a restart each begins anew, since nobody could renew meanwhile.
"""

import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from statelog_schemas.errors import Conflict, SetupError, Unavailable

SWEEP_SECONDS = 600.0
# A lease that has run out this long ago is removed.
FORGOTTEN_AFTER_SECONDS = 3600.0
# What to wait for a write that is under way.
_WRITE_SECONDS = 0.02

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS leases (agent_id TEXT PRIMARY KEY, holder TEXT, seconds REAL) WITHOUT ROWID;
"""


@dataclass(slots=True)
class _Grant:
    holder: str
    seconds: float
    ends_at: float = 0.0

    def renew(self) -> None:
        self.ends_at = time.monotonic() + self.seconds


class LeaseTable:
    """Thread-safe. Only seconds_until_free() and renew() never wait for the disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # The first guards the memory. The second is held through a change of holder, and its write.
        self._lock, self._changing = threading.Lock(), threading.Lock()
        self._writing = Counter[str]()
        try:
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._db.executescript(_SCHEMA)
            self._grants = {
                agent_id: _Grant(*rest) for agent_id, *rest in self._db.execute("SELECT * FROM leases")
            }
        except sqlite3.DatabaseError as error:
            raise SetupError(
                f"{path} cannot be used ({error}). Free some space. If it is damaged, delete it: "
                "the holders of leases are then told that they have lost them."
            ) from None
        for grant in self._grants.values():
            grant.renew()

    def seconds_until_free(self, agent_id: str, holder: str = "") -> float:
        """0 if this holder could take the lease now."""
        with self._lock:
            return self._seconds_until_free(agent_id, holder)

    def take(self, agent_id: str, holder: str, seconds: float) -> bool:
        """Taking it again renews it."""
        with self._changing:
            with self._lock:
                if self._seconds_until_free(agent_id, holder):
                    return False
                self._grants[agent_id] = grant = _Grant(holder, seconds)
                grant.renew()
            try:
                self._execute("REPLACE INTO leases VALUES (?, ?, ?)", agent_id, holder, seconds)
            except Unavailable:
                grant.ends_at = 0
                raise
        return True

    def renew(self, agent_id: str, holder: str) -> bool:
        with self._lock:
            return self._renew(agent_id, holder)

    def release(self, agent_id: str, holder: str) -> None:
        with self._changing:
            if (grant := self._grants.get(agent_id)) and grant.holder == holder:
                self._remove([agent_id])

    @contextmanager
    def fenced(self, agent_id: str, holder: str) -> Iterator[bool]:
        """Yields whether this holder has the lease. If so, it keeps it until the block ends."""
        with self._lock:
            if holds := self._renew(agent_id, holder):
                self._writing[agent_id] += 1
        try:
            yield holds
        finally:
            if holds:
                self._end_write(agent_id)

    @contextmanager
    def unleased(self, agent_id: str) -> Iterator[None]:
        """For a write without a lease. Raises Conflict if one runs, and takes away one that has run out."""
        while True:
            with self._lock:
                if (grant := self._grants.get(agent_id)) is None:
                    self._writing[agent_id] += 1
                    break
            with self._changing:
                if not self._remove([agent_id], ended_before=time.monotonic()) and agent_id in self._grants:
                    raise Conflict(
                        f"Agent {agent_id!r} is open as exclusive elsewhere. Try again once it is closed.",
                        leased=True,
                        retry_seconds=round(max(0, grant.ends_at - time.monotonic()), 1),
                    )
        try:
            yield
        finally:
            self._end_write(agent_id)

    def sweep(self) -> None:
        with self._changing:
            self._remove(list(self._grants), ended_before=time.monotonic() - FORGOTTEN_AFTER_SECONDS)

    def forget(self, agent_ids: Iterable[str]) -> None:
        """For erased agents: leave their ids nowhere in the file."""
        with self._changing:
            self._remove(agent_ids)
            self._execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._changing:
            self._db.close()

    def _seconds_until_free(self, agent_id: str, holder: str) -> float:
        grant = self._grants.get(agent_id)
        if grant and grant.holder == holder:
            return 0
        left = grant.ends_at - time.monotonic() if grant else 0
        return max(left, _WRITE_SECONDS if self._writing[agent_id] else 0)

    def _renew(self, agent_id: str, holder: str) -> bool:
        if (grant := self._grants.get(agent_id)) is None or grant.holder != holder:
            return False
        grant.renew()
        return True

    def _end_write(self, agent_id: str) -> None:
        with self._lock:
            self._writing[agent_id] -= 1
            if not self._writing[agent_id]:
                del self._writing[agent_id]

    def _remove(self, agent_ids: Iterable[str], ended_before: float | None = None) -> bool:
        """Remove leases, or only those that ended before a moment and have no write. False if none went."""
        with self._lock:
            going = [
                agent_id
                for agent_id in agent_ids
                if (grant := self._grants.get(agent_id))
                and (ended_before is None or (grant.ends_at < ended_before and not self._writing[agent_id]))
            ]
            for agent_id in going:
                del self._grants[agent_id]
        for agent_id in going:
            self._execute("DELETE FROM leases WHERE agent_id = ?", agent_id)
        return bool(going)

    def _execute(self, statement: str, *values: object) -> None:
        try:
            self._db.execute(statement, values)
        except sqlite3.Error as error:
            raise Unavailable(f"{self._path} cannot be written: {error}.") from None
