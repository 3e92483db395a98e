"""Keeps what was erased, or cut by retention, from being stored again.

Sinks share nothing but ClickHouse, so the tombstones and the key that hashes their ids are there.
Each batch asks for new tombstones, which reads no rows when there are none.
"""

import hashlib
import secrets
import threading
from collections.abc import Mapping, Sequence
from typing import Protocol

from statelog_schemas.messages.alerts import Alert
from statelog_sinks.clickhouse.engine import Engine
from statelog_sinks.clickhouse.rows import Entry

ERASED = 2**63 - 1


class _HasEngine(Protocol):
    @property
    def engine(self) -> Engine: ...


def digest(key: bytes, agent_id: str) -> bytes:
    return hashlib.sha256(key + agent_id.encode()).digest()


def digest_sql(key: bytes, column: str = "agent_id") -> str:
    return f"SHA256(concat(unhex('{key.hex()}'), {column}))"


class Tombstones:
    """Thread-safe. One process writes tombstones, and any number read them."""

    def __init__(self, store: _HasEngine) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._first_kept: dict[bytes, int] = {}
        self._serial = 0
        # Used for the first tombstones, unless the table already has a key.
        self.key = secrets.token_bytes(32)

    def filter_entries(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        if not entries or not self.refresh():
            return entries
        first = {agent_id: self.first_kept(agent_id) for agent_id in {e.record.agent_id for e in entries}}
        return [e for e in entries if ERASED != first[e.record.agent_id] <= e.record.version]

    def filter_alerts(self, alerts: Sequence[Alert]) -> Sequence[Alert]:
        """Drop the alerts on an erased agent, and those that name one."""
        if not alerts or not self.refresh():
            return alerts
        return [
            a for a in alerts if all(self.first_kept(name) != ERASED for name in (a.agent_id, *a.related))
        ]

    def first_kept(self, agent_id: str) -> int:
        """The lowest version that may be stored, or ERASED, as of the last refresh."""
        return self._first_kept.get(digest(self.key, agent_id), 0)

    def refresh(self) -> bool:
        """Read new tombstones, and return whether there are any at all."""
        with self._lock:
            query = "SELECT hex(digest), first_kept, hex(key), serial FROM tombstones WHERE serial > %(seen)s"
            for text, first_kept, key, serial in self._store.engine.rows(query, {"seen": self._serial}):
                known = self._first_kept.get(hashed := bytes.fromhex(text), 0)
                self._first_kept[hashed] = max(known, first_kept)
                self.key, self._serial = bytes.fromhex(key), max(self._serial, serial)
            return bool(self._first_kept)

    def add(self, key: bytes, first_kept: Mapping[str, int]) -> None:
        """Store tombstones, by their digests in hexadecimal. Storing one twice changes nothing."""
        self.refresh()
        self._store.engine.command(
            "INSERT INTO tombstones SELECT unhex(hashed), lowest, unhex(%(key)s), %(serial)s "
            "FROM system.one ARRAY JOIN %(digests)s AS hashed, %(versions)s AS lowest",
            {
                "key": key.hex(),
                "serial": self._serial + 1,
                "digests": list(first_kept),
                "versions": list(first_kept.values()),
            },
        )
        self.refresh()
