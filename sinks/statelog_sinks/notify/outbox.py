"""What each receiver is still owed, and which alerts have been announced, in SQLite.

A delivery leaves the outbox only after its receiver has accepted it. A crash in between repeats the
message, under the same id. An alert's resolution never overtakes its firing.

A silence holds back a firing that has not been sent. If the alert resolves meanwhile, both are dropped.
"""

import json
import sqlite3
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from statelog_schemas.errors import Unavailable
from statelog_schemas.messages.alerts import Alert
from statelog_sinks.notify.receiver import Pace

# Longer than Kafka keeps an alert by default, so that reading the whole topic again pages nobody.
MEMORY_SECONDS = 30 * 86_400

SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS receivers (key TEXT PRIMARY KEY, kind TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS alerts (
    id TEXT PRIMARY KEY,
    started_us INTEGER NOT NULL,
    fired INTEGER NOT NULL DEFAULT 0,
    erased INTEGER NOT NULL DEFAULT 0,
    closed_at REAL,                     -- when it was resolved or erased
    resolvable_at REAL NOT NULL DEFAULT 0,
    body TEXT                           -- only while it fires
);
CREATE TABLE IF NOT EXISTS deliveries (
    position INTEGER PRIMARY KEY,
    receiver TEXT NOT NULL,
    alert_id TEXT NOT NULL,
    rule TEXT NOT NULL,
    status TEXT NOT NULL,
    message_id TEXT,                    -- set from the first attempt on
    due_at REAL NOT NULL DEFAULT 0,
    body TEXT NOT NULL,
    UNIQUE (receiver, alert_id, status)
);
CREATE INDEX IF NOT EXISTS deliveries_by_message ON deliveries (receiver, message_id, rule, status);
"""

# The `due_at` of a delivery that a silence holds back. Otherwise only a begun message has one.
HELD = -1

# The deliveries that may go into a new message.
READY = f"""
FROM deliveries AS d
WHERE receiver = :receiver AND message_id IS NULL AND due_at != {HELD} AND (status = 'firing' OR (
    NOT EXISTS (
        SELECT 1 FROM deliveries WHERE receiver = :receiver AND alert_id = d.alert_id AND status = 'firing'
    )
    AND NOT (:holds AND EXISTS (SELECT 1 FROM alerts WHERE id = d.alert_id AND resolvable_at > :now))
))
"""

Group = tuple[str, str]
IsSilenced = Callable[[Alert], bool]


@dataclass(frozen=True)
class Message:
    """Alerts of one rule and one status, for one receiver. It keeps its id and alerts over retries."""

    receiver: str
    id: str
    alerts: list[Alert]

    @property
    def group(self) -> Group:
        return self.alerts[0].rule, self.alerts[0].status


class Outbox:
    """Safe to use from several threads. It opens its file on first use, and again after close()."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def register(self, kinds: Mapping[str, str]) -> None:
        """Note the receivers, by key. A new one inherits the debt to a vanished one of its kind.

        So correcting a URL, or replacing a revoked one, loses nothing.
        """
        with self._transaction() as db:
            known = dict(db.execute("SELECT key, kind FROM receivers ORDER BY rowid").fetchall())
            for key, kind in kinds.items():
                if key in known:
                    continue
                db.execute("INSERT INTO receivers VALUES (?, ?)", (key, kind))
                if gone := next((old for old in known if known[old] == kind and old not in kinds), None):
                    db.execute(
                        "UPDATE deliveries SET receiver = ?, due_at = min(due_at, 0) WHERE receiver = ?",
                        (key, gone),
                    )
                    db.execute("DELETE FROM receivers WHERE key = ?", (gone,))
                    del known[gone]

    def add(
        self, alerts: Iterable[Alert], receivers: Collection[str], is_silenced: IsSilenced = lambda _: False
    ) -> None:
        """Owe each receiver whatever is news among these firing and resolved alerts."""
        with self._transaction() as db:
            for alert in alerts:
                for news in _note(db, alert):
                    due_at = HELD if news.status == "firing" and is_silenced(news) else 0
                    db.executemany(
                        "INSERT OR IGNORE INTO deliveries (receiver, alert_id, rule, status, body, due_at) "
                        "VALUES (?, ?, ?, ?, ?, ?)",
                        [(key, news.id, news.rule, news.status, _dump(news), due_at) for key in receivers],
                    )
                    if news.status == "resolved":
                        _drop_unheard(db, news.id, receivers)

    def hold(self, is_silenced: IsSilenced) -> None:
        """Hold back the firings that are silenced now, and let the others go."""
        with self._transaction() as db:
            waiting = db.execute(
                "SELECT position, receiver, due_at, body FROM deliveries "
                "WHERE status = 'firing' AND message_id IS NULL"
            )
            for position, receiver, due_at, body in waiting.fetchall():
                if (is_held := is_silenced(alert := _load(body))) != (due_at == HELD):
                    db.execute(
                        "UPDATE deliveries SET due_at = ? WHERE position = ?",
                        (HELD if is_held else 0, position),
                    )
                    _drop_unheard(db, alert.id, [receiver])

    def next_message(self, receiver: str, pace: Pace, resting: Collection[Group]) -> Message | None:
        """The message to try again, or else a new one from the oldest group that is not resting."""
        names = {"receiver": receiver, "now": time.time(), "holds": pace.firing_seconds_min > 0}
        with self._transaction() as db:
            begun = db.execute(
                "SELECT message_id FROM deliveries WHERE receiver = :receiver AND message_id IS NOT NULL "
                "AND due_at <= :now ORDER BY due_at, position LIMIT 1",
                names,
            ).fetchone()
            if begun:
                return _message(db, receiver, begun[0])
            groups = db.execute(
                f"SELECT rule, status {READY} GROUP BY 1, 2 ORDER BY status, min(position)", names
            )
            group = next((group for group in groups.fetchall() if group not in resting), None)
            if group is None:
                return None
            candidates = db.execute(
                f"SELECT position, length(body) {READY} AND rule = :rule AND status = :status "
                "ORDER BY position LIMIT :limit",
                {**names, "rule": group[0], "status": group[1], "limit": pace.batch_alerts_max},
            ).fetchall()
            message_id, size = f"msg_{uuid.uuid4().hex}", 0
            for position, length in candidates:
                if size and size + length > pace.batch_bytes_max:
                    break
                size += length
                db.execute("UPDATE deliveries SET message_id = ? WHERE position = ?", (message_id, position))
            return _message(db, receiver, message_id)

    def finish(self, message: Message, firing_seconds_min: float) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM deliveries WHERE receiver = ? AND message_id = ?", _key(message))
            if firing_seconds_min and message.alerts[0].status == "firing":
                resolvable_at = time.time() + firing_seconds_min
                rows = [(resolvable_at, alert.id) for alert in message.alerts]
                db.executemany("UPDATE alerts SET resolvable_at = ? WHERE id = ?", rows)

    def postpone(self, message: Message, seconds: float) -> None:
        """Let other messages pass this one."""
        with self._transaction() as db:
            db.execute(
                "UPDATE deliveries SET due_at = ? WHERE receiver = ? AND message_id = ?",
                (time.time() + seconds, *_key(message)),
            )

    def dissolve(self, message: Message) -> None:
        """Free a message's alerts to go into other messages."""
        with self._transaction() as db:
            db.execute(
                "UPDATE deliveries SET message_id = NULL WHERE receiver = ? AND message_id = ?", _key(message)
            )

    def firing(self, receiver: str, after_id: str, limit: int) -> list[Alert]:
        """A page of the alerts that have not resolved and are not held back, in the order of their ids."""
        query = f"""
            SELECT body FROM alerts WHERE id > ? AND body IS NOT NULL AND NOT EXISTS (
                SELECT 1 FROM deliveries WHERE receiver = ? AND alert_id = alerts.id AND due_at = {HELD})
            ORDER BY id LIMIT ?
        """
        with self._transaction() as db:
            return [_load(body) for (body,) in db.execute(query, (after_id, receiver, limit))]

    def waiting(self, receiver: str) -> int:
        """Those that are held back do not count, since the receiver is not behind with them."""
        query = f"SELECT count() FROM deliveries WHERE receiver = ? AND due_at != {HELD}"
        with self._transaction() as db:
            return int(db.execute(query, (receiver,)).fetchone()[0])

    def expire(self) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM alerts WHERE closed_at < ?", (time.time() - MEMORY_SECONDS,))

    def forget(self, agent_ids: Collection[str]) -> None:
        with self._lock:
            with self._transaction() as db:
                bodies = db.execute(
                    "SELECT body FROM alerts WHERE body IS NOT NULL UNION ALL SELECT body FROM deliveries"
                )
                alerts = (_load(body) for (body,) in bodies)
                ids = {
                    each.id
                    for each in alerts
                    if any(name in agent_ids for name in (each.agent_id, *each.related))
                }
                db.execute(
                    "DELETE FROM deliveries WHERE alert_id IN (SELECT value FROM json_each(?))",
                    (json.dumps([*ids]),),
                )
                db.executemany(
                    "UPDATE alerts SET erased = 1, fired = 1, body = NULL, closed_at = ? WHERE id = ?",
                    [(time.time(), alert_id) for alert_id in ids],
                )
            with self._transaction() as db:
                # secure_delete misses the stale copies that rebalancing leaves in a page's unused space.
                db.execute("VACUUM")
                if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    raise Unavailable(f"Another program is reading {self.path}: close it and erase again.")

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                if self._connection is None:
                    self.path.parent.mkdir(parents=True, exist_ok=True)
                    connection = sqlite3.connect(self.path, check_same_thread=False)
                    connection.executescript(SCHEMA)
                    self._connection = connection
                with self._connection:
                    yield self._connection
            except (sqlite3.Error, OSError) as error:
                raise Unavailable(f"The alert outbox {self.path} cannot be used: {error}.") from error


def _note(db: sqlite3.Connection, alert: Alert) -> list[Alert]:
    """Remember this status of the alert, and return what receivers should hear because of it."""
    # After an erasure, a new agent may take the old id and so raise an alert with the old alert's id.
    db.execute("DELETE FROM alerts WHERE id = ? AND erased AND started_us != ?", (alert.id, alert.started_us))
    db.execute("INSERT OR IGNORE INTO alerts (id, started_us) VALUES (?, ?)", (alert.id, alert.started_us))
    fired, closed_at, body = db.execute(
        "SELECT fired, closed_at, body FROM alerts WHERE id = ?", (alert.id,)
    ).fetchone()
    if alert.status == "resolved":
        if closed_at is None:
            db.execute("UPDATE alerts SET closed_at = ?, body = NULL WHERE id = ?", (time.time(), alert.id))
        # Alertmanager knows an alert by its labels, which a reload of the rules may have changed since.
        if not body:
            return []
        firing = _load(body)
        # The rules, which resolve an alert, never learn what came of its action.
        done = {name: getattr(firing, name) for name in ("outcome", "outcome_note", "directive")}
        return [replace(alert, labels=firing.labels, **({} if alert.directive else done))]
    if fired and not (body and alert.directive and not (firing := _load(body)).directive):
        return []
    if fired:
        # Receivers may have heard that nothing was done, as at a rule's limit. Now the agent is held.
        alert = replace(alert, labels=firing.labels)
        db.execute("DELETE FROM deliveries WHERE alert_id = ? AND message_id IS NULL", (alert.id,))
    db.execute(
        "UPDATE alerts SET fired = 1, body = ? WHERE id = ?", (None if closed_at else _dump(alert), alert.id)
    )
    return [alert, replace(alert, status="resolved")] if closed_at else [alert]


def _drop_unheard(db: sqlite3.Connection, alert_id: str, receivers: Iterable[str]) -> None:
    """Of an alert that has resolved while its firing is held back, nobody need hear."""
    both = "FROM deliveries WHERE receiver = ?1 AND alert_id = ?2"
    db.executemany(
        f"DELETE {both} AND (SELECT count() = 2 AND min(due_at) = {HELD} {both})",
        [(receiver, alert_id) for receiver in receivers],
    )


def _message(db: sqlite3.Connection, receiver: str, message_id: str) -> Message:
    query = "SELECT body FROM deliveries WHERE receiver = ? AND message_id = ? ORDER BY position"
    return Message(
        receiver, message_id, [_load(body) for (body,) in db.execute(query, (receiver, message_id))]
    )


def _key(message: Message) -> tuple[str, str]:
    return message.receiver, message.id


def _dump(alert: Alert) -> str:
    return json.dumps(vars(alert))


def _load(body: str) -> Alert:
    return Alert(**json.loads(body))
