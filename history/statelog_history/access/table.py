"""Writing and reading the table `access_log`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from statelog_history.access.chain import AccessRow
from statelog_schemas.limits import MIB
from statelog_sinks.clickhouse.engine import Engine

PAGE_ROWS = 20_000
PAGE_BYTES = 16 * MIB

_COLUMNS = ", ".join(AccessRow._fields)
# A chain goes by its name in hexadecimal, because an edited one may not be UTF-8.
_OF_CHAIN = "chain = unhex(%(chain)s)"
_SYNC = "SETTINGS mutations_sync = 2, allow_nondeterministic_mutations = 1"


def insert(engine: Engine, rows: Sequence[AccessRow]) -> None:
    engine.insert("access_log", AccessRow._fields, [*map(tuple, rows)])


def last_serials(engine: Engine) -> dict[str, int]:
    """By each chain's name in hexadecimal."""
    rows = engine.rows("SELECT lower(hex(chain)), max(serial) FROM access_log GROUP BY chain")
    return {row[0]: row[1] for row in rows}


def rows_of(
    engine: Engine, chain: str, first: int | None = None, last: int | None = None
) -> Iterator[AccessRow]:
    """The rows as the view shows them, in order and in bounded memory."""
    given = {
        "chain": chain,
        "first": -(2**63) if first is None else first,
        "last": 2**63 - 1 if last is None else last,
    }
    within = f"FROM access_log FINAL WHERE {_OF_CHAIN} AND serial BETWEEN %(first)s AND %(last)s"
    while sizes := engine.rows(
        f"SELECT serial, length(detail) {within} ORDER BY chain, serial LIMIT {PAGE_ROWS}", given
    ):
        total, end = 0, 0
        for end, size in sizes:  # noqa: B007
            if (total := total + size) > PAGE_BYTES:
                break
        found = engine.rows(f"SELECT {_COLUMNS} {within} ORDER BY serial", given | {"last": end})
        yield from map(AccessRow._make, found)
        if end == sizes[-1][0] and len(sizes) < PAGE_ROWS:
            return
        given["first"] = end + 1


def old_ends(engine: Engine, before_us: int) -> dict[str, int]:
    """For each chain that begins before a time, the last serial up to which all its rows are before it."""
    rows = engine.rows(
        f"""SELECT lower(hex(chain)),
            ifNull(minIfOrNull(serial, time_us >= {before_us}) - 1, max(serial)) AS last
        FROM access_log GROUP BY chain HAVING last >= min(serial)"""
    )
    return {row[0]: row[1] for row in rows}


def delete_up_to(engine: Engine, ends: Mapping[str, int]) -> None:
    chains, serials = list(ends), list(ends.values())
    where = f"serial <= transform(lower(hex(chain)), {chains}, CAST({serials}, 'Array(Int64)'), toInt64(0))"
    if ends and engine.rows(f"SELECT 1 FROM access_log WHERE {where} LIMIT 1"):
        engine.command(f"ALTER TABLE access_log DELETE WHERE {where} {_SYNC}")


def delete_superseded(engine: Engine, database: str) -> None:
    """Remove the rows that have a higher revision. The statement quotes none of their text."""
    revised = f"FROM `{database}`.access_log WHERE revision > 0"
    # In a mutation, ClickHouse 26.3 takes the numbers in GROUP BY 1, 2 for constants.
    where = f"""(chain, serial) IN (SELECT chain, serial {revised}) AND (chain, serial, revision) NOT IN (
        SELECT chain, serial, max(revision) {revised} GROUP BY chain, serial)"""
    if engine.rows(f"SELECT 1 FROM access_log WHERE {where} LIMIT 1"):
        engine.command(f"ALTER TABLE access_log DELETE WHERE {where} {_SYNC}")


def newest(engine: Engine, conditions: Mapping[str, Any], limit: int, offset: int) -> list[dict[str, Any]]:
    """Rows of the view. Each condition is SQL with one %(value)s, and is left out if its value is None."""
    used = [(sql, value) for sql, value in conditions.items() if value is not None]
    where = " AND ".join(sql.replace("%(value)s", f"%(v{at})s") for at, (sql, _) in enumerate(used)) or "1"
    return engine.dicts(
        f"SELECT * FROM access WHERE {where} ORDER BY time DESC, serial DESC LIMIT {limit} OFFSET {offset}",
        {f"v{at}": value for at, (_, value) in enumerate(used)},
    )
