"""Reading every stored row of `records`, branches and tampered rows too, in bounded memory."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from statelog_schemas.limits import MIB
from statelog_schemas.proofs.audit import PlacedRecord
from statelog_sinks.clickhouse.engine import Engine, bind
from statelog_sinks.clickhouse.rows import ENTRY_SQL, RECORD_HASH_SQL, entry_of

CHUNK_ROWS = 10_000
CHUNK_BYTES = 16 * MIB

# SQL can hold what a record cannot, such as a map with one key twice, so it checks the hash as well.
UNSOUND_SQL = f"(_wrong_hash != '' OR {RECORD_HASH_SQL} != hash)"


def among(agents: Sequence[str]) -> str:
    return bind("agent_id IN %(agents)s", {"agents": list(agents)})


def stored_records(engine: Engine, where: str) -> Iterator[PlacedRecord]:
    """The rows that match, by agent and version. Exact copies come once, at their first place in the log."""
    # Places are in hexadecimal, because an edited id may not be UTF-8.
    after = "1"
    while True:
        sizes = engine.rows(
            "SELECT hex(agent_id), version, byteSize(ops, anchor_state, cause_input, cause_error) "
            f"FROM records WHERE ({where}) AND {after} ORDER BY agent_id, version LIMIT {CHUNK_ROWS}"
        )
        if not sizes:
            return
        last = _last_that_fits(sizes)
        agent, version = f"unhex('{sizes[last][0]}')", sizes[last][1]
        rows = engine.rows(
            f"SELECT {ENTRY_SQL}, {UNSOUND_SQL} FROM records WHERE ({where}) AND {after} "
            f"AND (agent_id < {agent} OR (agent_id = {agent} AND version <= {version})) "
            "ORDER BY agent_id, version, hash, _rank DESC"
        )
        yield from _distinct(rows)
        if last == len(sizes) - 1 < CHUNK_ROWS - 1:
            return
        after = f"(agent_id > {agent} OR (agent_id = {agent} AND version > {version}))"


def by_agent(engine: Engine, where: str) -> Iterator[tuple[str, Iterator[PlacedRecord]]]:
    return groupby(stored_records(engine, where), key=lambda logged: logged.record.agent_id)


def _last_that_fits(sizes: list[list[Any]]) -> int:
    total = 0
    for index, (_, _, size) in enumerate(sizes):
        if (total := total + size) > CHUNK_BYTES:
            return index
    return len(sizes) - 1


def _distinct(rows: list[list[Any]]) -> Iterator[PlacedRecord]:
    previous = None
    for row in rows:
        record, partition, position, *_ = entry_of(row)
        if row[-1]:
            record.ext["statelog.unsound"] = "true"
        if previous is None or record.hash != previous.hash or record != previous:
            yield PlacedRecord((partition, position), record)
        previous = record
