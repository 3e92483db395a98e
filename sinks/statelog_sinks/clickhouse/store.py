"""The log in ClickHouse: opening it, and writing records and alerts."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Self

from statelog_schemas.messages.alerts import Alert
from statelog_sinks.clickhouse.derived import DERIVED
from statelog_sinks.clickhouse.divergences import Divergences
from statelog_sinks.clickhouse.engine import SETTINGS, Engine, ServerEngine, Settings
from statelog_sinks.clickhouse.migrate import create_database, migrate
from statelog_sinks.clickhouse.packing import insert_packed, pack
from statelog_sinks.clickhouse.price_table import PriceTable
from statelog_sinks.clickhouse.rows import ENTRY_SQL, Entry, entry_of
from statelog_sinks.clickhouse.tombstones import ERASED, Tombstones

__all__ = ["ALERT_COLUMNS", "Entry", "Store"]

ALERT_COLUMNS = [field.name for field in fields(Alert)]
OUTCOME_COLUMNS = ["agent_id", "action", "outcome", "outcome_note", "directive"]
# More records than one request can hold.
_LAST_BATCH_RECORDS = 700_000
_LAST_BATCH_SECONDS = 30


class Store:
    """Thread-safe. `engine` runs any SQL in the store's database, with the writer's rights."""

    def __init__(self, location: Path | str, database: str, reader_url: str | None, engine: Engine) -> None:
        self.location = location
        self.database = database
        self.engine = engine
        # Held through each insert. Whoever deletes rows takes it to keep this process from writing.
        self.write_lock = threading.RLock()
        self.prices = PriceTable(engine)
        self._reader_url = reader_url
        self._divergences = Divergences(engine)
        self._tombstones = Tombstones(self)
        self._readers: list[Engine] = []

    @classmethod
    def open(
        cls,
        location: Path | str,
        *,
        database: str = "statelog",
        reader_url: str | None = None,
        replicated: bool = False,
    ) -> Self:
        """Open a chDB folder or a ClickHouse URL, and bring its tables up to date.

        `reader_url` is the same server with a user who may only SELECT, for the SQL that clients send.
        """
        if "://" not in str(location):
            location = Path(location)
        statement = create_database(database, replicated)
        server = _connect(location, None, SETTINGS)
        try:
            # A user with rights on one database alone cannot create it, even if it exists.
            if not server.rows(f"EXISTS DATABASE `{database}`")[0][0]:
                server.command(statement)
            engine = _connect(location, database, SETTINGS)
        finally:
            server.close()
        try:
            migrate(engine, replicated)
        except BaseException:
            engine.close()
            raise
        return cls(location, database, reader_url, engine)

    def open_reader(self, settings: Settings) -> Engine:
        """Another engine, as the SELECT-only user if there is one. It closes with the store."""
        reader = _connect(self._reader_url or self.location, self.database, settings)
        self._readers.append(reader)
        return reader

    def close(self) -> None:
        for engine in (*self._readers, self.engine):
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def insert(self, entries: Sequence[Entry]) -> list[Alert]:
        """Store records durably, and return alerts for the divergences that they make or resolve.

        There is also one for each expired id that is used again.
        The alerts are not stored. After an error or a crash, insert the same entries again.
        """
        with self.write_lock:
            self._divergences.note_positions(entries)
            rows = [
                (entry, entry.packed or pack(entry.record))
                for entry in self._tombstones.filter_entries(entries)
                if entry.record.kind != "erase"
            ]
            sound = [entry for entry, packed in rows if not packed.wrong_hash]
            try:
                self.prices.note(entry.record for entry in sound)
                insert_packed(self.engine, rows)
                divergences = self._divergences.update(sound) if sound else []
                return divergences + self._tombstones.reuse_alerts(entries)
            except BaseException:
                self._divergences.forget()
                raise

    def settle(self, agents: list[str]) -> None:
        """Work out anew which of these agents' records are off the main line, as after a seal."""
        with self.write_lock:
            self.insert_alerts(self._divergences.settle(agents))

    def insert_alerts(self, alerts: Sequence[Alert]) -> None:
        with self.write_lock:
            alerts = list(self._tombstones.filter_alerts(alerts))
            if acted := [alert for alert in alerts if alert.outcome]:
                rows = [[alert.id, *(getattr(alert, name) for name in OUTCOME_COLUMNS)] for alert in acted]
                self.engine.insert("outcome_log", ["alert_id", *OUTCOME_COLUMNS], rows)
            rows = [[getattr(alert, name) for name in ALERT_COLUMNS] for alert in alerts]
            self.engine.insert("alert_log", ALERT_COLUMNS, rows)

    def is_erased(self, agent_id: str) -> bool:
        return self.first_kept([agent_id]).get(agent_id) == ERASED

    def has_expired(self, agent_id: str, before_us: int = ERASED) -> bool:
        """Whether retention has removed the agent whole, by the tombstones that were last read.

        With `before_us`, all its records must also have been older than that.
        """
        return 0 < self._tombstones.expired_us(agent_id) < before_us

    def first_kept(self, agents: Collection[str], *, refresh: bool = True) -> dict[str, int]:
        """For those of the agents that were cut or erased, the lowest version that may be stored, or ERASED.

        Without `refresh` it makes no query, and goes by the tombstones that were last read.
        """
        if agents and refresh and self._tombstones.refresh():
            self._tombstones.confirm([name for name in agents if self._tombstones.first_kept(name)])
        return {agent_id: first for agent_id in agents if (first := self._tombstones.first_kept(agent_id))}

    def obey_only(self, is_true: Callable[[str, int], bool]) -> None:
        """Drop records only for the tombstones that pass this test of an agent and its first_kept()."""
        self._tombstones.is_true = is_true

    def refresh_tombstones(self) -> None:
        self._tombstones.refresh()

    def last_position(self) -> int:
        """The highest stored position of embedded mode, or -1.

        It can fall, when a repeat collapses into its first copy or an agent is erased.
        """
        return int(
            self.engine.rows("SELECT max(if(_partition = -1, _position + 1, 0)) - 1 FROM records")[0][0]
        )

    def read_after(self, position: int, limit: int) -> list[Entry]:
        """The next entries of embedded mode, in order. A repeat may be among them, or may have collapsed."""
        after = "FROM records WHERE _partition = -1 AND _position > %(position)s"
        bounds = {"position": position, "limit": limit}
        # Finding the last position first keeps the wide columns of all later rows from being read.
        bounds["last"] = self.engine.rows(
            f"SELECT max(_position) FROM (SELECT _position {after} ORDER BY _position LIMIT %(limit)s)",
            bounds,
        )[0][0]
        found = self.engine.rows(
            f"SELECT {ENTRY_SQL} {after} AND _position <= %(last)s ORDER BY _position", bounds
        )
        return [entry_of(row) for row in found]

    def repair(self, *, full: bool = False) -> None:
        """Finish an insert that a crash cut off between `records` and the tables derived from it.

        In Kafka mode the redelivery does that. With `full`, refill them from the whole log.
        """
        with self.write_lock:
            where = "1" if full else self._last_batch()
            if full:
                self.engine.command("TRUNCATE TABLE replayed_states")
                self.engine.command("TRUNCATE TABLE word_index")
            for table in DERIVED:
                self.engine.command(table.refill(where))
            claims = f"SELECT agent_id, agent_type, tags, team, seniority FROM owner_claims WHERE {where}"
            self.engine.command(f"INSERT INTO owners {claims}")
            starts = self.engine.rows(
                f"SELECT agent_id, min(version) FROM records WHERE {where} GROUP BY agent_id"
            )
            self._divergences.forget()
            self.insert_alerts(self._divergences.check({row[0]: row[1] for row in starts})[1])

    def _last_batch(self) -> str:
        recent = f"_partition = -1 AND _position > {self.last_position() - _LAST_BATCH_RECORDS}"
        [[arrival_us]] = self.engine.rows(
            f"SELECT toUnixTimestamp64Micro(argMax(_arrival, _position)) FROM records WHERE {recent}"
        )
        return (
            f"{recent} AND toUnixTimestamp64Micro(_arrival) >= {arrival_us - _LAST_BATCH_SECONDS * 1_000_000}"
        )


def _connect(location: Path | str, database: str | None, settings: Settings) -> Engine:
    if isinstance(location, str):
        return ServerEngine(location, database, settings)
    # Loading chDB takes time and memory that a sink on a ClickHouse server has no use for.
    from statelog_sinks.clickhouse.embedded import EmbeddedEngine

    return EmbeddedEngine(location, database, settings)
