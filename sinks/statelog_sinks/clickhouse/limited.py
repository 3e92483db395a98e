"""The store as one team sees it: the same tables and views, without any other team's rows.

Each query carries ClickHouse's setting `additional_table_filters`, which holds for a table wherever it is
read: under a view, in a subquery or in a join. So code that reads the store needs to know nothing of teams.

A new table shows no rows to a team until it has a line in filters().

The filters say which rows a query returns. They do not keep its expressions from running on the others, and
an error may quote the value that it failed on. SQL that a client wrote must go through the gate, which sees
to that.
"""

import threading
from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import Any

from statelog_schemas.teams import SHOWN_TO_TEAMS, Team
from statelog_sinks.clickhouse.engine import SETTINGS, Engine, Settings, bind
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import ERASED, EXPIRED_ID_RULE

TEAMS_REMEMBERED = 1000

EVERY_ROW, NO_ROW = "1", "0"

_LIMITED_SETTINGS: Settings = {
    # This cache remembers which granules a condition found empty, and must not learn that from one team.
    "use_query_condition_cache": 0,
    # The counts of rows and bytes read include those that the filters dropped.
    "output_format_write_statistics": 0,
}


def covered_sql(team: Team) -> str:
    """Team.covers() for the columns `agent_type` and `tags`."""
    parts = [bind("has(%(types)s, agent_type)", {"types": list(team.types)})] if team.types else []
    has_tag = "(mapContains(tags, %(name)s) AND has(%(values)s, tags[%(name)s]))"
    parts += [bind(has_tag, {"name": name, "values": list(values)}) for name, values in team.tags]
    return " AND ".join(parts) or EVERY_ROW


def filters(team: Team, database: str) -> dict[str, str]:
    """For each table, the SQL condition for the rows that a team sees."""
    covered = covered_sql(team)
    agents = f"(SELECT agent_id FROM `{database}`.owners FINAL WHERE {covered})"
    of_own_agent = f"agent_id IN {agents}"
    written_by_team = bind("team = %(key)s", {"key": team.key})
    # An alert on a whole type or tag has no agent, and one on an expired id has an agent without an owner.
    # One on a family is put on its root, but tells of the members, which may be in another team.
    # A query can quote any agent, so the alerts of an sql rule are shown only if its author says so.
    alerts = f"""multiIf(
            agent_id = '' OR rule = '{EXPIRED_ID_RULE}', {written_by_team} OR ({covered}),
            kind IN ('budget', 'spawning'), {written_by_team} OR ({covered} AND {of_own_agent}),
            {of_own_agent})
        AND arrayAll(other -> other IN {agents}, related)
        AND (kind != 'sql' OR labels['{SHOWN_TO_TEAMS}'] = 'true')"""
    of_own_alert = f"alert_id IN (SELECT id FROM `{database}`.alert_log WHERE {alerts})"
    # A wide directive of another author is shown only if it names the team's own type or tag.
    pairs = [f"{name}={value}" for name, values in team.tags for value in values]
    names_team = bind(
        "has(if(target_kind = 'type', %(types)s, %(tags)s), target)",
        {"types": ["", *team.types], "tags": ["", *pairs]},
    )
    directives = f"{written_by_team} OR (team = '' AND if(agent_id = '', {names_team}, {of_own_agent}))"
    return {
        "owners": covered,
        "records": of_own_agent,
        "timeline": of_own_agent,
        "heads": of_own_agent,
        "divergences": of_own_agent,
        "branch_growth": of_own_agent,
        "sealed_heads": of_own_agent,
        "replayed_states": of_own_agent,
        "word_index": of_own_agent,
        "alert_log": alerts,
        "acknowledgement_log": of_own_alert,
        "outcome_log": of_own_alert,
        "silence_log": f"if(agent_id = '', {covered}, {of_own_agent})",
        # No client's SQL can name this table. The view `calls` takes the prices of its own calls from it.
        "prices": EVERY_ROW,
        "tombstones": NO_ROW,
        "migrations": NO_ROW,
        "grant_log": NO_ROW,
        "vouching_keys": NO_ROW,
        "access_log": NO_ROW,
        "directive_log": directives,
        "directive_hearings": NO_ROW,
    }


class TeamStores:
    """Gives each team its view of one store. Thread-safe. Making a view costs no query."""

    def __init__(self, whole: Store) -> None:
        self.whole = whole
        self._lock = threading.Lock()
        self._engines: dict[tuple[Any, ...], Engine] = {}
        self._limited = lru_cache(TEAMS_REMEMBERED)(lambda team: LimitedStore(self, team))

    def of(self, team: Team) -> Store:
        return self._limited(team) if team.is_limited else self.whole

    def shared_engine(self, settings: Settings) -> Engine:
        """Only limited queries run on it, since their filters stay on a connection of chDB."""
        with self._lock:
            if (key := tuple(settings.items())) not in self._engines:
                self._engines[key] = self.whole.open_reader({**settings, **_LIMITED_SETTINGS})
            return self._engines[key]


class LimitedStore(Store):
    """Its `engine` and its readers see one team's rows. What they insert is not checked."""

    def __init__(self, stores: TeamStores, team: Team) -> None:
        vars(self).update(vars(stores.whole))
        self.team, self._stores = team, stores
        self._limited_readers: dict[tuple[Any, ...], Engine] = {}
        self.engine = self.open_reader(SETTINGS)

    def open_reader(self, settings: Settings) -> Engine:
        reader = _LimitedEngine(self._stores, self.team, settings)
        return self._limited_readers.setdefault(tuple(settings.items()), reader)

    def close(self) -> None:
        """The connections belong to the whole store."""

    def first_kept(self, agents: Collection[str], *, refresh: bool = True) -> dict[str, int]:
        """An erased agent has no owner any more, so that is told of any id."""
        found = self._stores.whole.first_kept(agents, refresh=refresh)
        own = self.own_among([name for name, first in found.items() if first != ERASED])
        return {name: first for name, first in found.items() if first == ERASED or name in own}

    def own_among(self, agents: Collection[str]) -> set[str]:
        query = "SELECT agent_id FROM owners FINAL WHERE agent_id IN %(agents)s"
        return {name for (name,) in self.engine.rows(query, {"agents": list(agents)})} if agents else set()

    def taken_in_outside(self, firsts: dict[str, int]) -> list[tuple[str, int]]:
        """The team's records, from these versions on, that other teams' records have as parents."""
        own = sorted(self.own_among(firsts))
        covered = covered_sql(self.team).replace("%", "%%")
        query = f"""SELECT DISTINCT parent.1, parent.2 FROM main_line ARRAY JOIN parents AS parent
            WHERE parent.1 IN %(agents)s
                AND parent.2 >= transform(parent.1, %(agents)s, CAST(%(firsts)s, 'Array(Int64)'), toInt64(0))
                AND parent IN (SELECT (agent_id, version) FROM records WHERE agent_id IN %(agents)s)
                AND agent_id NOT IN (SELECT agent_id FROM owners FINAL WHERE {covered})
            ORDER BY 1, 2"""
        given = {"agents": own, "firsts": [firsts[name] for name in own]}
        return [(row[0], row[1]) for row in self._stores.whole.engine.rows(query, given)] if own else []


class _LimitedEngine(Engine):
    def __init__(self, stores: TeamStores, team: Team, settings: Settings) -> None:
        self._stores, self._team, self._settings = stores, team, settings

    def raw(self, sql: str, output_format: str | None = None) -> bytes:
        return self.raw_under({}, sql, output_format)

    def raw_under(self, settings: Settings, sql: str, output_format: str | None = None) -> bytes:
        engine = self._stores.shared_engine(self._settings)
        return engine.raw_under({**settings, "additional_table_filters": self._filters}, sql, output_format)

    def insert_formatted(
        self, table: str, columns: Sequence[str], input_format: str, pieces: Sequence[bytes]
    ) -> None:
        self._stores.whole.engine.insert_formatted(table, columns, input_format, pieces)

    def close(self) -> None:
        """The connections belong to the whole store."""

    @cached_property
    def _filters(self) -> str:
        whole = self._stores.whole
        declared = filters(self._team, whole.database)
        pairs = (
            bind("%(table)s: %(rows)s", {"table": f"{whole.database}.{name}", "rows": rows})
            for name in stored_tables(whole.engine)
            if (rows := declared.get(name, NO_ROW)) != EVERY_ROW
        )
        return f"{{{', '.join(pairs)}}}"


def stored_tables(engine: Engine) -> list[str]:
    query = "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine NOT LIKE '%View'"
    return [name for (name,) in engine.rows(query)]
