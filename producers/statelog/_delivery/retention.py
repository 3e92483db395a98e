"""Which delivered records the journal keeps, so that resuming and undo need no network.

A record that is not delivered is never removed. An agent that is open, or has such records, always
keeps its latest anchor and all that follows it. What is kept also refills a server that was restored.
"""

import sqlite3
import time
from collections.abc import Collection, Sequence

from statelog._delivery.database import retried
from statelog._delivery.journal import Journal, JournalRow
from statelog._delivery.tables import DELIVERED
from statelog_schemas.limits import MIB

HISTORY_BYTES_MAX = 64 * MIB
# The share of that for agents that have ended. They are kept only in case the server is restored.
ENDED_SHARE = 1 / 8
SHRINK_INTERVAL_SECONDS = 10
FREE_PAGES_MAX = 256

_IDLE = (
    "SELECT agent_id, sum(length(message)) FROM records WHERE {} "
    "AND agent_id NOT IN (SELECT agent_id FROM agents WHERE owner IS NOT NULL) "
    f"GROUP BY agent_id HAVING min({DELIVERED}) ORDER BY max(seq)"
)


class Retention:
    def __init__(self, journal: Journal, history_versions: int, has_server: bool) -> None:
        self._journal = journal
        self._database = journal.database
        self._history_versions = history_versions
        self._has_server = has_server
        self._bytes_max = min(HISTORY_BYTES_MAX, self._database.bytes_max // 2)
        self._shrunk_at = float("-inf")

    def after_delivery(self, rows: Sequence[JournalRow]) -> None:
        anchors = {row.agent_id: row.version for row in rows if row.anchored and row.version}
        ended = [row.agent_id for row in rows if row.kind == "end"] if self._has_server else []
        if not anchors and not ended:
            return
        with self._database.transaction() as connection:
            for agent_id, version in anchors.items():
                _trim(connection, agent_id, version - self._history_versions, "checkpoint IS NULL")
            for agent_id in ended:
                connection.execute(
                    "INSERT INTO ended SELECT NULL, ?1, total(length(message)) "
                    "FROM records WHERE agent_id = ?1",
                    (agent_id,),
                )
            if ended:
                self._evict_ended(connection, self._bytes_max * ENDED_SHARE if self._history_versions else 0)

    @retried
    def drop_erased(self, agents: Collection[str]) -> None:
        """Remove what was sent of erased agents, open or not."""
        if not agents:
            return
        with self._database.transaction() as connection:
            for agent_id in agents:
                sent = "FROM records WHERE agent_id = ? AND seq <= (SELECT delivered FROM progress)"
                for table in ("rejected", "resend"):
                    connection.execute(f"DELETE FROM {table} WHERE seq IN (SELECT seq {sent})", (agent_id,))
                connection.execute(f"DELETE {sent}", (agent_id,))
                connection.execute("DELETE FROM ended WHERE agent_id = ?", (agent_id,))

    def when_caught_up(self) -> None:
        due = time.monotonic() > self._shrunk_at + SHRINK_INTERVAL_SECONDS
        if due and self._database.used_bytes() > self._bytes_max:
            self.shrink()
        with self._database.reading() as connection:
            if connection.execute("PRAGMA freelist_count").fetchone()[0] > FREE_PAGES_MAX:
                connection.executescript("PRAGMA incremental_vacuum")

    @retried
    def shrink(self, bytes_needed: int = 0) -> None:
        """Drop all history before each agent's latest anchor, and then the agents idle for longest."""
        self._shrunk_at = time.monotonic()
        self._journal.release_dead_owners()
        with self._database.transaction() as connection:
            for (agent_id,) in connection.execute("SELECT DISTINCT agent_id FROM records").fetchall():
                _trim(connection, agent_id, 2**62, "1")
            excess = self._database.used_bytes() + bytes_needed - self._bytes_max * 3 // 4
            for agent_id, size in connection.execute(_IDLE.format("1")).fetchall():
                if excess <= 0:
                    break
                self._evict(connection, agent_id)
                excess -= size

    def _evict_ended(self, connection: sqlite3.Connection, bytes_kept: float) -> None:
        [(size,)] = connection.execute("SELECT total(bytes) FROM ended").fetchall()
        oldest = "SELECT place, agent_id, bytes FROM ended ORDER BY place LIMIT 1"
        while size > bytes_kept:
            [(place, agent_id, freed)] = connection.execute(oldest).fetchall()
            connection.execute("DELETE FROM ended WHERE place = ?", (place,))
            if connection.execute(_IDLE.format("agent_id = ?"), (agent_id,)).fetchall():
                self._evict(connection, agent_id)
            size -= freed

    def _evict(self, connection: sqlite3.Connection, agent_id: str) -> None:
        connection.execute("DELETE FROM records WHERE agent_id = ?", (agent_id,))
        if not self._has_server:
            connection.execute("REPLACE INTO agents VALUES (?, NULL, 1)", (agent_id,))


def _trim(connection: sqlite3.Connection, agent_id: str, keep_from: int, condition: str) -> None:
    connection.execute(
        f"DELETE FROM records WHERE agent_id = ?1 AND {DELIVERED} AND {condition} AND version < ("
        f"SELECT version FROM records WHERE agent_id = ?1 AND version <= ?2 AND anchored AND {DELIVERED} "
        "ORDER BY version DESC LIMIT 1)",
        (agent_id, keep_from),
    )
