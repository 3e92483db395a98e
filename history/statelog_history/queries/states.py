"""The states of many agents at once, and the cache of the latest ones behind the view `states`."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from statelog_history.queries import bulk
from statelog_history.reader import Reader
from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.errors import BrokenChain, NotFound
from statelog_schemas.limits import MIB
from statelog_schemas.record import Ref, chain
from statelog_schemas.state import jsontext
from statelog_sinks.clickhouse.rows import ENTRY_SQL, entry_of
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import ERASED

HEADS_PER_QUERY = 100
_INSERT_BYTES = 16 * MIB


def heads_at(reader: Reader, places: list[Ref]) -> Iterator[tuple[str, chain.Head | None]]:
    """As reader.head() for each place, with two queries for many. None where a plain replay fails."""
    upto = f"FROM main_line WHERE agent_id IN {bulk.AGENTS} AND version <= {bulk.version_of('versions')}"
    for start in range(0, len(places), HEADS_PER_QUERY):
        check_cancelled()
        some = dict(places[start : start + HEADS_PER_QUERY])
        given = bulk.packed(agents=some, versions=some.values())
        anchors = reader.engine.rows(f"SELECT agent_id, max(version) {upto} AND has_anchor GROUP BY 1", given)
        firsts = dict.fromkeys(some, 0) | dict(map(tuple, anchors))
        rows = reader.engine.rows(
            f"""SELECT {ENTRY_SQL} {upto} AND version >= {bulk.version_of("firsts")}
            ORDER BY agent_id, version""",
            given | bulk.packed(firsts=firsts.values()),
        )
        heads = {}
        for name, own in groupby((entry_of(row).record for row in rows), lambda record: record.agent_id):
            with suppress(BrokenChain):
                heads[name] = chain.replay(own)
        for name, version in some.items():
            yield name, heads[name] if name in heads and heads[name].version == version else None


def refresh_states(store: Store) -> None:
    """Replay each agent that has written since it was last replayed. One with a broken chain stays NULL."""
    stale = store.engine.rows(
        """SELECT agent_id, version FROM agents
        WHERE (agent_id, hash) NOT IN (SELECT agent_id, hash FROM replayed_states FINAL) ORDER BY agent_id"""
    )
    rows, size = [], 0
    for name, head in sound_heads(Reader(store), [Ref(*row) for row in stale]):
        rows.append((name, head.version, head.hash.hex(), text := jsontext.dumps(head.state)))
        if (size := size + len(text)) > _INSERT_BYTES:
            _keep(store, rows)
            rows, size = [], 0
    _keep(store, rows)


def sound_heads(reader: Reader, places: list[Ref]) -> Iterator[tuple[str, chain.Head]]:
    versions = dict(places)
    for name, head in heads_at(reader, places):
        with suppress(BrokenChain, NotFound):
            yield name, head or reader.head(name, versions[name])


def _keep(store: Store, rows: list[tuple[str, int, str, str]]) -> None:
    # An erasure holds this lock too, so no state comes back after it.
    with store.write_lock:
        first_kept = store.first_kept([name for name, *_ in rows])
        kept = [row for row in rows if first_kept.get(row[0]) != ERASED]
        store.engine.insert("replayed_states", ("agent_id", "version", "hash", "state"), kept)
