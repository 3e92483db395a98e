"""Keeps what was erased, or removed by retention, from being stored again.

An agent that retention removed whole has *expired*. Its id is closed like an erased one, but is no secret:
alerts may still name it, and one does if the id is used again.

Sinks share nothing but ClickHouse, so the tombstones and the key that hashes their ids are there.
Each batch asks for new tombstones, which reads no rows when there are none.
"""

import hashlib
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from statelog_schemas.messages.alerts import Alert, alert_id
from statelog_schemas.record import Record
from statelog_sinks.clickhouse.engine import Engine
from statelog_sinks.clickhouse.rows import Entry

ERASED = 2**63 - 1
EXPIRED_ID_RULE = "ExpiredId"


class _HasEngine(Protocol):
    @property
    def engine(self) -> Engine: ...


def digest(key: bytes, agent_id: str) -> bytes:
    return hashlib.sha256(key + agent_id.encode()).digest()


def digest_sql(key: bytes, column: str = "agent_id") -> str:
    return f"SHA256(concat(unhex('{key.hex()}'), {column}))"


def expired_id_alert(agent_id: str, agent_type: str, tags: dict[str, str], time_us: int) -> Alert:
    """There is one for an id, however many records are dropped."""
    return Alert(
        id=alert_id(EXPIRED_ID_RULE, agent_id, 0),
        rule=EXPIRED_ID_RULE,
        kind="expired_id",
        status="firing",
        agent_id=agent_id,
        agent_type=agent_type,
        version=0,
        summary="Retention has removed this agent, and something writes to its id again. "
        "Those records are not stored. Go on under a new id.",
        started_us=time_us,
        updated_us=time_us,
        labels={"severity": "critical"},
        tags=tags,
    )


class Tombstones:
    """Thread-safe. One process writes tombstones, and any number read them."""

    def __init__(self, store: _HasEngine) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._first_kept: dict[bytes, int] = {}
        # For expired agents, the time of the newest record that they had.
        self._expired_us: dict[bytes, int] = {}
        self._serial = 0
        # Used for the first tombstones, unless the table already has a key.
        self.key = secrets.token_bytes(32)
        # Only the server has the seals that tell a false tombstone from a true one.
        self.is_true: Callable[[str, int], bool] = lambda agent_id, first_kept: True

    def filter_entries(self, entries: Sequence[Entry]) -> Sequence[Entry]:
        if not entries or not self.refresh():
            return entries
        first = self._dropping([entry.record for entry in entries])
        return [e for e in entries if ERASED != first.get(e.record.agent_id, 0) <= e.record.version]

    def reuse_alerts(self, entries: Sequence[Entry]) -> list[Alert]:
        """An alert for each expired agent that has a record here which is newer than all that it had."""
        found: dict[str, Alert] = {}
        for entry in entries if self._expired_us else ():
            record, name = entry.record, entry.record.agent_id
            if record.kind != "erase" and name not in found and 0 < self.expired_us(name) < record.time_us:
                found[name] = expired_id_alert(name, record.agent_type, record.tags, entry.arrival_us)
        return list(found.values())

    def _dropping(self, records: Sequence[Record]) -> dict[str, int]:
        """The agents of which some of these records would be dropped, each with its first_kept()."""
        lowest: dict[str, int] = {}
        for record in records:
            lowest[record.agent_id] = min(record.version, lowest.get(record.agent_id, ERASED - 1))
        covered = [agent_id for agent_id, version in lowest.items() if version < self.first_kept(agent_id)]
        self.confirm(covered)
        confirmed = {name: first for name in covered if lowest[name] < (first := self.first_kept(name))}
        return {name: first for name, first in confirmed.items() if self.is_true(name, first)}

    def confirm(self, agents: Sequence[str]) -> None:
        """Read all tombstones anew if one of these agents' has left the table, as a false one should."""
        known = {digest(self.key, agent_id).hex().upper(): self.first_kept(agent_id) for agent_id in agents}
        query = """SELECT hex(digest), max(first_kept) FROM tombstones
            WHERE digest IN (SELECT unhex(arrayJoin(%(digests)s))) GROUP BY digest"""
        if known and known != dict(map(tuple, self._store.engine.rows(query, {"digests": list(known)}))):
            self.refresh(anew=True)

    def filter_alerts(self, alerts: Sequence[Alert]) -> Sequence[Alert]:
        """Drop the alerts on an erased or expired agent, and those that name an erased one."""
        if not alerts or not self.refresh():
            return alerts
        return [alert for alert in alerts if not self._drops(alert)]

    def _drops(self, alert: Alert) -> bool:
        if self.expired_us(alert.agent_id) and alert.rule != EXPIRED_ID_RULE:
            return True
        names = alert.agent_id, *alert.related
        return any(self.first_kept(name) == ERASED and not self.expired_us(name) for name in names)

    def expired_us(self, agent_id: str) -> int:
        """The time of an expired agent's newest record, as of the last refresh. For other agents it is 0."""
        return self._expired_us.get(digest(self.key, agent_id), 0) if self._expired_us else 0

    def first_kept(self, agent_id: str) -> int:
        """The lowest version that may be stored, or ERASED, as of the last refresh."""
        return self._first_kept.get(digest(self.key, agent_id), 0)

    def refresh(self, anew: bool = False) -> bool:
        """Read new tombstones, and return whether there are any at all."""
        with self._lock:
            known, expired, seen = ({}, {}, 0) if anew else (self._first_kept, self._expired_us, self._serial)
            query = """SELECT hex(digest), first_kept, expired_us, hex(key), serial FROM tombstones
                WHERE serial > %(seen)s ORDER BY serial"""
            for text, first_kept, expired_us, key, serial in self._store.engine.rows(query, {"seen": seen}):
                hashed = bytes.fromhex(text)
                if first_kept == ERASED and expired_us:
                    expired[hashed] = expired_us
                elif first_kept == ERASED:
                    expired.pop(hashed, None)
                known[hashed], self.key, seen = (
                    max(known.get(hashed, 0), first_kept),
                    bytes.fromhex(key),
                    serial,
                )
            self._first_kept, self._expired_us, self._serial = known, expired, seen
            return bool(self._first_kept)

    def add(
        self, key: bytes, first_kept: Mapping[str, int], expired_us: Mapping[str, int] | None = None
    ) -> None:
        """Store tombstones, by their digests in hexadecimal. Storing one twice changes nothing."""
        self.refresh(anew=True)
        self._store.engine.command(
            "INSERT INTO tombstones (digest, first_kept, expired_us, key, serial) "
            "SELECT unhex(hashed), lowest, newest, unhex(%(key)s), %(serial)s FROM system.one "
            "ARRAY JOIN %(digests)s AS hashed, %(versions)s AS lowest, %(times)s AS newest",
            {
                "key": key.hex(),
                "serial": self._serial + 1,
                "digests": list(first_kept),
                "versions": list(first_kept.values()),
                "times": [(expired_us or {}).get(hashed, 0) for hashed in first_kept],
            },
        )
        self.refresh()
