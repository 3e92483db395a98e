"""Removing what the tombstones cover from ClickHouse's tables, and then from its disk.

ClickHouse keeps the text of each DELETE in a file, so these name agents only through the tombstones.
"""

import time
from pathlib import Path

from statelog_schemas.errors import Conflict, SetupError, Unavailable
from statelog_sinks.clickhouse.derived import DERIVED
from statelog_sinks.clickhouse.engine import Engine, QueryFailed
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import ERASED, EXPIRED_ID_RULE, digest_sql

DISK_SECONDS_MAX = 900.0
POLL_SECONDS = 0.25
ROUNDS_MAX = 5

_SYNC = "SETTINGS mutations_sync = 2, allow_nondeterministic_mutations = 1"

# Every table that holds anything of an agent is in one of these two lists, and has the column `agent_id`.
# An erasure clears them all, and so does retention when it removes an agent whole. A retention cut clears
# only the first, by the column `version`. `records` comes first, so that nothing is derived from it again.
TABLES_BY_VERSION = [
    "records",
    *(table.name for table in DERIVED),
    "branch_growth",
    "replayed_states",
    "word_index",
]
TABLES_BY_AGENT = [
    "divergences",
    "sealed_heads",
    "owners",
    "alert_log",
    "acknowledgement_log",
    "silence_log",
    "directive_log",
    "directive_hearings",
    "outcome_log",
]

# The access log is redacted before the others are cleared, and its old files go with theirs.
_TABLES = [*TABLES_BY_VERSION, *TABLES_BY_AGENT, "access_log"]
_OURS = f"database = currentDatabase() AND table IN {_TABLES}"


def _conditions(database: str, key: bytes) -> dict[str, str]:
    """For each table, the rows to remove."""
    tombstones = f"`{database}`.tombstones"
    closed = f"(SELECT digest FROM {tombstones} WHERE first_kept = {ERASED})"
    erased = f"(SELECT digest FROM {tombstones} WHERE first_kept = {ERASED} AND expired_us = 0)"
    # ClickHouse 26.3 takes only a whole subquery for a constant here, and not a member of its result.
    cuts = f"(SELECT digest, first_kept FROM {tombstones} FINAL WHERE first_kept != {ERASED} ORDER BY digest)"
    digests, versions = (f"(SELECT groupArray({each}) FROM {cuts})" for each in ("hex(digest)", "first_kept"))
    is_closed, is_erased = (f"{digest_sql(key)} IN {each}" for each in (closed, erased))
    is_cut = f"version < transform(hex({digest_sql(key)}), {digests}, {versions}, toInt64({-ERASED}))"
    names_erased = f"arrayExists(other -> {digest_sql(key, 'other')} IN {erased}, related)"
    # The alert that an expired id is used again outlives the agent, and so does its acknowledgement.
    reuses = f"(SELECT id FROM `{database}`.alert_log WHERE rule = '{EXPIRED_ID_RULE}')"
    return {
        **dict.fromkeys(TABLES_BY_VERSION, f"{is_closed} OR {is_cut}"),
        **dict.fromkeys(TABLES_BY_AGENT, is_closed),
        "alert_log": f"{is_erased} OR {names_erased} OR ({is_closed} AND rule != '{EXPIRED_ID_RULE}')",
        "acknowledgement_log": f"{is_erased} OR ({is_closed} AND alert_id NOT IN {reuses})",
    }


def purge(store: Store, key: bytes, *, scrub: bool) -> None:
    """Safe to repeat. With `scrub`, it returns only when the old files are gone too."""
    engine = store.engine
    conditions = _conditions(store.database, key)
    # An insert that began before the tombstones were stored ends here.
    with store.write_lock:
        pass
    for _ in range(ROUNDS_MAX):
        for table, condition in conditions.items():
            engine.command(f"ALTER TABLE {table} DELETE WHERE {condition} {_SYNC}")
        if scrub:
            _drop_detached_parts(engine)
            _wait_for_old_parts(engine)
        # A sink in another process may have had such an insert under way.
        conditions = {
            table: condition
            for table, condition in conditions.items()
            if engine.rows(f"SELECT 1 FROM {table} WHERE {condition} LIMIT 1")
        }
        if not conditions:
            return
    raise Unavailable(f"Removed rows keep coming back to {', '.join(conditions)}. Is an old sink running?")


def refuse_parts_set_aside(engine: Engine) -> None:
    """Parts that an operator detached may hold anyone's records, so they are not ours to drop."""
    if parts := engine.rows(f"SELECT table, name FROM system.detached_parts WHERE {_OURS} AND reason = ''"):
        raise Conflict(
            f"Part {parts[0][1]} of the table {parts[0][0]} is detached, where no erasure reaches. "
            "Attach or drop the detached parts, then erase again."
        )


def clear_query_logs(store: Store) -> bool:
    """Delete a server's record of the queries on our database, since they quote ids and values.

    Returns False if the server would not let us.
    """
    if isinstance(store.location, Path):
        return True
    engine = store.engine
    ours = f"current_database = '{store.database}' OR has(databases, '{store.database}')"
    try:
        engine.command("SYSTEM FLUSH LOGS")
        found = engine.rows(
            "SELECT name FROM system.tables WHERE database = 'system' AND engine LIKE '%MergeTree' "
            "AND match(name, '^(query_log|query_thread_log|text_log)(_[0-9]+)?$')"
        )
        query_logs = [name for (name,) in found if name.startswith("query_log")]
        queries = " UNION ALL ".join(
            f"SELECT query_id FROM system.{name} WHERE {ours}" for name in query_logs
        )
        for name in [name for (name,) in found if query_logs and name not in query_logs]:
            engine.command(f"ALTER TABLE system.{name} DELETE WHERE query_id IN ({queries}) {_SYNC}")
        for name in query_logs:
            engine.command(f"ALTER TABLE system.{name} DELETE WHERE {ours} {_SYNC}")
    except (SetupError, QueryFailed):
        return False
    return True


def _drop_detached_parts(engine: Engine) -> None:
    """Drop what ClickHouse itself set aside as broken or superseded. No query reads those parts."""
    for table, name in engine.rows(
        f"SELECT table, name FROM system.detached_parts WHERE {_OURS} AND coalesce(reason, '?') != ''"
    ):
        engine.command(
            f"ALTER TABLE {table} DROP DETACHED PART %(name)s SETTINGS allow_drop_detached = 1",
            {"name": name},
        )


def _wait_for_old_parts(engine: Engine) -> None:
    def inactive() -> set[tuple[str, str]]:
        # Naming _state makes ClickHouse also list the parts that it is in the middle of deleting.
        rows = engine.rows(f"SELECT table, name FROM system.parts WHERE {_OURS} AND _state != 'Active'")
        return {(table, name) for table, name in rows}

    deadline = time.monotonic() + DISK_SECONDS_MAX
    waiting = inactive()
    may_hurry = True
    while waiting:
        if time.monotonic() > deadline:
            raise Unavailable(
                "ClickHouse has not yet deleted its old files. A long query may be holding them."
            )
        try:
            # Left alone, its cleanup runs only every few minutes. Starting it again wakes it.
            for table in {table for table, _ in waiting if may_hurry}:
                engine.command(f"SYSTEM START CLEANUP {table}")
        except (SetupError, QueryFailed):
            may_hurry = False
        time.sleep(POLL_SECONDS)
        waiting &= inactive()
