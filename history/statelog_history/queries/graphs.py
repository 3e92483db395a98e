"""The graph that `why`, `impact` and `around` answer with.

Its nodes are records, and an edge says that one led to another: by a message, a spawn, a fork or a
merge, or as the next shown record of the same agent. A node is read without the record's clock, anchor
and values. Those can be as large as the fleet, and would make a graph cost the square of its size.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from statelog_history.queries import bulk
from statelog_history.queries.describe import attribution, named
from statelog_history.reader import NOT_OFF_LINE, PAGE_BYTES, RECORD_BYTES_SQL, Reader, hash_problem
from statelog_schemas.api.causality import Graph, GraphNode
from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.errors import BrokenChain
from statelog_schemas.record import Record, RecordCause, Ref
from statelog_schemas.record.calls import CALLS
from statelog_schemas.record.clocks import RECEIVED
from statelog_sinks.clickhouse.rows import ENTRY_SQL, entry_of

PATHS_SHOWN = 10

# SQL for the parents of a record that are in other agents, and for the records that have any.
SOURCES = "arrayFilter(parent -> parent.1 != agent_id, parents)"
FROM_ANOTHER = "arrayExists(other -> other != agent_id, parents.agent_id)"

_NODE_SQL = f"""agent_id, version, agent_type, toUnixTimestamp64Micro(time), time_unknown, kind, intent,
    trace_id, span_id, writer, has_cause, [cause_kind, cause_name, cause_id, cause_input, cause_error],
    arraySlice(ops.path, 1, {PATHS_SHOWN}), {SOURCES}, mapContains(ext, '{RECEIVED}'), ext['{CALLS}']"""
_WANTED = f"(agent_id, version) IN (SELECT item.1, item.2 FROM {bulk.rows('wanted', 'Tuple(String, Int64)')})"
_EDGE_KINDS = {"init": "spawn", "fork": "fork", "merge": "merge"}


class ShownRecord(NamedTuple):
    place: Ref
    time_us: int
    # The records of other agents that it took in, and the kind of the edges from them.
    sources: list[Ref]
    edge_kind: str
    shown: GraphNode


def nodes_at(reader: Reader, places: Iterable[Ref]) -> list[ShownRecord]:
    """Those that are stored. One that was erased, or has expired or not arrived, is left out."""
    if not (wanted := sorted({tuple(place) for place in places})):
        return []
    return nodes_where(reader, f"{_WANTED} ORDER BY agent_id, version", bulk.packed(wanted=wanted))


def damage_at(reader: Reader, places: Iterable[Ref]) -> Iterator[BrokenChain]:
    """The error of each of these records that fails its hash. This reads them whole, a page at a time."""
    source = f"records WHERE {_WANTED} AND _wrong_hash = '' AND {NOT_OFF_LINE.format(agents='1')}"
    sizes = reader.engine.rows(
        f"SELECT agent_id, version, max({RECORD_BYTES_SQL}) FROM {source} GROUP BY ALL ORDER BY 1, 2",
        bulk.packed(wanted=map(tuple, places)),
    )
    pages = defaultdict[int, list[list[Any]]](list)
    for row, total in zip(sizes, accumulate(row[2] for row in sizes), strict=True):
        pages[total // PAGE_BYTES].append(row[:2])
    for page in pages.values():
        for row in reader.engine.rows(f"SELECT {ENTRY_SQL} FROM {source}", bulk.packed(wanted=page)):
            check_cancelled()
            if problem := hash_problem(entry_of(row).record):
                yield problem


def nodes_where(reader: Reader, clauses: str, given: Mapping[str, Any]) -> list[ShownRecord]:
    """`clauses` is the SQL that follows WHERE."""
    return [
        _node(row) for row in reader.engine.rows(f"SELECT {_NODE_SQL} FROM main_line WHERE {clauses}", given)
    ]


def graph_of(nodes: Iterable[ShownRecord], truncated: bool) -> Graph:
    found = {node.place: node for node in nodes}
    edges = [(one, other, "next") for one, other in pairwise(sorted(found)) if one.agent_id == other.agent_id]
    edges += [(source, place, node.edge_kind) for place, node in found.items() for source in node.sources]
    return {
        "nodes": [found[place].shown for place in _causally_sorted(found, edges)],
        "edges": [{"from": named(one), "to": named(other), "kind": kind} for one, other, kind in edges],
        "truncated": truncated,
    }


def _node(row: list[Any]) -> ShownRecord:
    names = ("agent_id", "version", "agent_type", "time_us", "time_unknown", "kind", "intent")
    fields = dict(zip((*names, "trace_id", "span_id", "writer"), row[:-6], strict=True))
    has_cause, cause, paths, sources, received, calls = row[-6:]
    record = Record(**fields, cause=RecordCause(*cause) if has_cause else None)
    record.ext = {CALLS: calls} if calls else {}
    return ShownRecord(
        Ref(record.agent_id, record.version),
        record.time_us,
        [Ref(*source) for source in sources],
        "message" if received else _EDGE_KINDS.get(record.kind, "message"),
        {"agent_id": record.agent_id, "agent_type": record.agent_type, **attribution(record), "paths": paths},
    )


def _causally_sorted(found: dict[Ref, ShownRecord], edges: list[tuple[Ref, Ref, str]]) -> list[Ref]:
    """By time, but never ahead of a record that led to it. Parents that claim a circle go by time alone."""
    times = {place: node.time_us for place, node in found.items()}
    following, unsettled = defaultdict[Ref, list[Ref]](list), Counter[Ref]()
    for one, other, _ in edges:
        if one in found:
            following[one].append(other)
            unsettled[other] += 1
    settled = [place for place in found if not unsettled[place]]
    while settled:
        for other in following[one := settled.pop()]:
            times[other] = max(times[other], times[one] + 1)
            unsettled[other] -= 1
            if not unsettled[other]:
                settled.append(other)
    return sorted(found, key=lambda place: (times[place], place))
