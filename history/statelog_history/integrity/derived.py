"""Checking the tables that are derived from `records`, by working them out again."""

import hashlib
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from statelog_history.integrity.scan import among
from statelog_history.queries.states import sound_heads
from statelog_history.reader import Reader
from statelog_schemas.proofs.audit import Problem
from statelog_schemas.record import Ref
from statelog_schemas.state import jsontext
from statelog_sinks.clickhouse.derived import DERIVED, DerivedTable
from statelog_sinks.clickhouse.engine import Engine
from statelog_sinks.clickhouse.lines import SealedHeads, hash_prefix, stored_lines
from statelog_sinks.clickhouse.store import Store

AGENTS_PER_QUERY = 2_000
# How long another process may take between its insert into `records` and those that follow from it.
SINK_SECONDS = 2.0

# An agent, a version, and whether the table lacks a row there (1) or has a wrong one (-1).
Difference = tuple[str, int, int]


def check_derived(store: Store, agent_id: str | None, sealed: SealedHeads) -> list[Problem]:
    engine = store.engine
    where = "1" if agent_id is None else among([agent_id])
    problems = []
    for table in DERIVED:
        suspects = _suspects(engine, table, where)
        problems += _lasting(store, table.name, suspects, partial(_row_differences, engine, table))
    return problems + _check_states(store, where) + check_main_lines(store, agent_id, sealed)


def _check_states(store: Store, where: str) -> list[Problem]:
    """Each state that the view `states` would show must be the one that the records give."""
    rows = store.engine.rows(
        f"SELECT agent_id, version, hex(SHA256(assumeNotNull(state))) FROM states WHERE {where} "
        "AND state IS NOT NULL ORDER BY agent_id"
    )
    shown = {name: bytes.fromhex(digest) for name, _, digest in rows}
    message = "The table replayed_states does not match the records at version {} of agent {!r}."
    return [
        Problem("derived", message.format(head.version, name), name, head.version)
        for name, head in sound_heads(Reader(store), [Ref(*row[:2]) for row in rows])
        if hashlib.sha256(jsontext.dumps(head.state).encode()).digest() != shown[name]
    ]


def check_main_lines(store: Store, agent_id: str | None, sealed: SealedHeads) -> list[Problem]:
    """Whether reads take the main line that the records and the seals give. `sealed` has the tree's pins."""
    where = "1" if agent_id is None else among([agent_id])
    branched = store.engine.rows(
        f"SELECT agent_id FROM divergences WHERE {where} UNION DISTINCT SELECT agent_id FROM records "
        f"WHERE {where} GROUP BY agent_id, version HAVING min(hash) != max(hash) "
        "SETTINGS optimize_aggregation_in_order = 1"
    )
    suspects = [agent for (agent,) in branched]
    return _lasting(store, "divergences", suspects, partial(line_differences, store.engine, sealed))


def _lasting(
    store: Store, table: str, suspects: list[str], differences: Callable[[list[str]], set[Difference]]
) -> list[Problem]:
    """An insert in progress makes tables differ for a moment, so only what is seen twice counts."""

    def find(agents: list[str]) -> set[Difference]:
        starts = range(0, len(agents), AGENTS_PER_QUERY)
        return {found for at in starts for found in differences(agents[at : at + AGENTS_PER_QUERY])}

    if not (seen := find(suspects)):
        return []
    if not isinstance(store.location, Path):
        time.sleep(SINK_SECONDS)
    with store.write_lock:
        pass
    first_bad: dict[str, int] = {}
    for agent, version, _ in sorted(seen & find(list({agent for agent, _, _ in seen}))):
        first_bad.setdefault(agent, version)
    message = "The table {} does not match the records at version {} of agent {!r}."
    return [Problem("derived", message.format(table, v, agent), agent, v) for agent, v in first_bad.items()]


def _both_sides(table: DerivedTable, where: str) -> str:
    """A fingerprint of each row that the table should hold (side 1) and that it does hold (side -1)."""
    # A fresh salt keeps anyone from preparing wrong rows whose fingerprints add up right.
    fingerprint = (
        f"sipHash64(toUInt64({secrets.randbits(64)}), formatRow('RowBinary', {', '.join(table.columns)}))"
    )
    sides = {1: f"{table.select(where)} {table.collapse}", -1: table.stored(where)}
    return " UNION ALL ".join(
        f"SELECT agent_id, version, {fingerprint} AS print, {side} AS side FROM ({rows})"
        for side, rows in sides.items()
    )


def _suspects(engine: Engine, table: DerivedTable, where: str) -> list[str]:
    """One pass that needs memory for each agent, not for each row."""
    rows = engine.rows(
        f"SELECT agent_id FROM ({_both_sides(table, where)}) GROUP BY agent_id "
        "HAVING sum(toInt128(print) * side) != 0 SETTINGS final = 1"
    )
    return [agent for (agent,) in rows]


def _row_differences(engine: Engine, table: DerivedTable, agents: list[str]) -> set[Difference]:
    # JSON shows an id that was edited into bad UTF-8 with replacement characters.
    where = f"({among(agents)} OR NOT isValidUTF8(agent_id))"
    rows = engine.rows(
        "SELECT agent_id, min(version), surplus FROM (SELECT agent_id, version, sign(sum(side)) AS surplus "
        f"FROM ({_both_sides(table, where)}) GROUP BY agent_id, version, print HAVING surplus != 0) "
        "GROUP BY agent_id, surplus SETTINGS final = 1"
    )
    return {(agent, version, side) for agent, version, side in rows}


def line_differences(engine: Engine, sealed: SealedHeads | None, agents: list[str]) -> set[Difference]:
    """Where the view `off_line` disagrees with the main lines, as stored_lines() works them out."""
    expected, present = set(), set()
    for found in stored_lines(engine, agents, sealed):
        expected |= {(found.agent_id, link.version, hash_prefix(link.hash)) for link in found.line.off}
        present |= {(found.agent_id, link.version, hash_prefix(link.hash)) for link in found.line.on}
    if not (present := present | expected):
        return set()
    # Retention leaves entries for records that are gone, and they hide nothing.
    stored = present & {(a, v, h) for a, v, h in engine.rows(f"SELECT * FROM off_line WHERE {among(agents)}")}
    return {(entry[0], entry[1], 1 if entry in expected else -1) for entry in expected ^ stored}
