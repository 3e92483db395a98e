"""This server's own copy of all directives, in SQLite.

An order is durable here before anybody hears of it, and is copied to ClickHouse afterwards. So an outage of
ClickHouse neither holds an order up nor loses it.
"""

import sqlite3
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from statelog_schemas.errors import SetupError, Unavailable
from statelog_schemas.messages.alerts import Alert, decode_alert, encode_alert
from statelog_schemas.messages.directives import Directive, Target
from statelog_schemas.teams import Team

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS directives (
    id TEXT PRIMARY KEY, agent_id TEXT, rule TEXT, time_us INTEGER, outcome TEXT, body BLOB,
    -- Whether ClickHouse has it as it is here, and whether it can no longer matter to any agent.
    is_stored INTEGER, is_spent INTEGER DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_rule ON directives (rule, time_us);
CREATE INDEX IF NOT EXISTS by_agent ON directives (agent_id);
CREATE INDEX IF NOT EXISTS unstored ON directives (is_stored) WHERE NOT is_stored;
CREATE TABLE IF NOT EXISTS endings (ended TEXT, release TEXT, PRIMARY KEY (ended, release)) WITHOUT ROWID;
-- The alerts that say a rule has reached its limit, until they resolve.
CREATE TABLE IF NOT EXISTS limit_alerts (scope TEXT PRIMARY KEY, until_us INTEGER, alert BLOB) WITHOUT ROWID;
"""
_AMONG = "IN (SELECT value FROM json_each(?))"
_PLAIN = (
    *("id", "action", "time_us", "author", "reason", "rule", "alert"),
    *("agent_type", "tags", "rollback_to", "outcome"),
)
COLUMNS = (*_PLAIN, "target_kind", "target", "team", "agent_id", "ends", "exempts_from")


def row_of(directive: Directive) -> dict[str, Any]:
    """A directive as the table `directive_log` holds it, in the order of COLUMNS."""
    return {name: getattr(directive, name) for name in _PLAIN} | {
        "target_kind": directive.target.kind,
        "target": directive.target.name,
        "team": directive.team.key,
        "agent_id": directive.agent_id,
        "ends": directive.ends,
        "exempts_from": directive.exempts_from,
    }


def directive_of(row: Mapping[str, Any]) -> Directive:
    return Directive(
        **{name: row[name] for name in _PLAIN},
        target=Target(row["target_kind"], row["target"]),
        team=Team.from_key(row["team"]),
        ends=tuple(row["ends"]),
        exempts_from=tuple(row["exempts_from"]),
    )


class DirectiveBook:
    """Thread-safe. A change is on the disk when its method returns. Unavailable means that it is not."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.RLock()
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            raise SetupError(
                f"{path} cannot be used ({error}). Free some space. If it is damaged, delete it: the server "
                "then reads the directives from ClickHouse, and lacks only those given while that was away."
            ) from None

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def put(self, directives: Sequence[Directive], *, is_stored: bool) -> None:
        rows = [
            (it.id, it.agent_id, it.rule, it.time_us, it.outcome, orjson.dumps(row_of(it)), is_stored)
            for it in directives
        ]
        with self._transaction() as db:
            db.executemany("REPLACE INTO directives VALUES (?, ?, ?, ?, ?, ?, ?, 0)", rows)
            endings = [(ended, each.id) for each in directives for ended in each.ends]
            db.executemany("REPLACE INTO endings VALUES (?, ?)", endings)

    def get(self, ids: Collection[str]) -> dict[str, Directive]:
        return {each.id: each for each in self._read(f"id {_AMONG}", _listed(ids))}

    def everything(self) -> list[Directive]:
        return self._read("outcome != 'erased'")

    def unspent(self) -> list[Directive]:
        return self._read("NOT is_spent AND outcome != 'erased'")

    def unstored(self) -> list[Directive]:
        return self._read("NOT is_stored")

    def naming(self, agent_ids: Collection[str]) -> list[Directive]:
        return self._read(f"agent_id {_AMONG}", _listed(agent_ids))

    def on_tags(self) -> list[Directive]:
        return [each for each in self._read("agent_id = '' AND outcome = ''") if each.target.kind == "tag"]

    def by_rule(self, rule: str, since_us: int) -> list[Directive]:
        return self._read("rule = ? AND time_us > ? ORDER BY time_us", rule, since_us)

    def outcomes(self, ids: Collection[str] | None = None) -> dict[str, str]:
        """For each directive, or each of these that is here, the outcome of its rollback."""
        where, given = ("1", []) if ids is None else (f"id {_AMONG}", [_listed(ids)])
        with self._transaction() as db:
            return dict(db.execute(f"SELECT id, outcome FROM directives WHERE {where}", given))

    def ended_by(self, ids: Collection[str]) -> dict[str, str]:
        """For each of these directives that a firm release has ended, the id of the first such release."""
        where, given = f"id IN (SELECT release FROM endings WHERE ended {_AMONG})", _listed(ids)
        releases = self._read(f"{where} ORDER BY time_us DESC", given)
        return {ended: each.id for each in releases if each.is_firm_release for ended in each.ends}

    def agent_ids(self) -> list[str]:
        with self._transaction() as db:
            return [name for (name,) in db.execute("SELECT DISTINCT agent_id FROM directives") if name]

    def note_stored(self, directives: Sequence[Directive]) -> None:
        with self._transaction() as db:
            db.executemany(
                "UPDATE directives SET is_stored = 1 WHERE id = ? AND outcome = ?",
                [(each.id, each.outcome) for each in directives],
            )

    def note_unstored(self, ids: Collection[str]) -> None:
        with self._transaction() as db:
            db.execute(f"UPDATE directives SET is_stored = 0 WHERE id {_AMONG}", [_listed(ids)])

    def note_spent(self, ids: Collection[str]) -> None:
        with self._transaction() as db:
            db.execute(f"UPDATE directives SET is_spent = 1 WHERE id {_AMONG}", [_listed(ids)])

    def erase(self, ids: Collection[str]) -> None:
        """Remove directives. No trace stays in the file of them, or of any that were replaced."""
        with self._lock:
            with self._transaction() as db:
                db.execute(f"DELETE FROM directives WHERE id {_AMONG}", [_listed(ids)])
                db.execute(f"DELETE FROM endings WHERE release {_AMONG}", [_listed(ids)])
            with self._transaction() as db:
                # secure_delete misses the stale copies that rebalancing leaves in a page's unused space.
                db.execute("VACUUM")
                if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    raise Unavailable(f"Another program is reading {self._path}: close it and erase again.")

    def limit_alerts(self) -> dict[str, tuple[int, Alert]]:
        """For each rule and team that is at its limit: when that ends, and the alert."""
        with self._transaction() as db:
            rows = db.execute("SELECT * FROM limit_alerts").fetchall()
        return {scope: (until_us, decode_alert(alert)) for scope, until_us, alert in rows}

    def open_limit_alert(self, scope: str, until_us: int, alert: Alert) -> None:
        with self._transaction() as db:
            db.execute("REPLACE INTO limit_alerts VALUES (?, ?, ?)", (scope, until_us, encode_alert(alert)))

    def close_limit_alert(self, scope: str, until_us: int) -> None:
        with self._transaction() as db:
            db.execute("DELETE FROM limit_alerts WHERE scope = ? AND until_us = ?", (scope, until_us))

    def _read(self, where: str, *given: object) -> list[Directive]:
        with self._transaction() as db:
            rows = db.execute(f"SELECT body FROM directives WHERE {where}", given).fetchall()
        return [directive_of(orjson.loads(body)) for (body,) in rows]

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise Unavailable(f"The server cannot use {self._path.name}: {error}.") from None


def _listed(texts: Collection[str]) -> str:
    return orjson.dumps([*texts]).decode()
