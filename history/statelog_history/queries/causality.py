"""The order of records across agents, and the paths that lead to and from one.

Each answer is a graph. Its nodes are records, and an edge says that one led to another: by a message,
a spawn, a fork or a merge, or as the next shown record of the same agent.
"""

from collections import deque
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from statelog_history.queries.browse import time_sql
from statelog_history.queries.describe import attribution, named
from statelog_history.reader import MAIN, Reader
from statelog_schemas.api.causality import (
    Graph,
    GraphAnswer,
    GraphConflict,
    ImpactAnswer,
    ReachedAgent,
    WhyAnswer,
)
from statelog_schemas.record import Record, Ref
from statelog_schemas.record.clocks import RECEIVED, Stamp
from statelog_schemas.state import jsontext
from statelog_sinks.clickhouse.rows import ENTRY_SQL, entry_of

# The kinds of cause that come from outside the fleet.
INPUT_KINDS = ("user_input", "user", "input")
# Of an agent's records that only have a cause, so many before each point of interest are shown.
CAUSES_SHOWN = 5
PATHS_SHOWN = 10

FROM_ANOTHER = "arrayExists(other -> other != agent_id, parents.agent_id)"


def stamp_of(reader: Reader, point: Ref) -> Stamp:
    return Stamp(*point, reader.head(*point).clock)


def happened_before(reader: Reader, earlier: Ref, later: Ref) -> bool:
    reader.record(*earlier)
    return stamp_of(reader, later).has_seen(*earlier) and earlier != later


def why(reader: Reader, point: Ref, limit: int) -> WhyAnswer:
    """Back through each agent as far as its last input, and on through every message that it received."""
    found = {point: reader.record(*point)}
    pending, explored, origins, truncated = deque([point]), set[Ref](), set[Ref](), False
    while pending:
        agent_id, version = at = pending.popleft()
        if at in explored:
            continue
        explored.add(at)
        floor = reader.last_version(
            agent_id, "version <= %(last)s AND cause_kind IN %(kinds)s", last=version, kinds=INPUT_KINDS
        )
        within = f"version BETWEEN {floor or 0} AND {version}"
        room = max(0, limit - len(found))
        links = _own(reader, agent_id, f"{within} AND {FROM_ANOTHER}", room + 1)
        truncated |= len(links) > room
        causes = _own(reader, agent_id, f"{within} AND has_cause", min(room, CAUSES_SHOWN))
        ends = _own(reader, agent_id, f"version IN ({floor or 0}, {version})", 2)
        for record in (*links[:room], *causes, *ends):
            place = _ref(record)
            pending.extend(_others(record) if place not in explored or place == at else ())
            found[place] = record
            if record.version == floor or (record.version == 0 and not _others(record)):
                origins.add(place)
    inputs = {place for place in origins if (cause := found[place].cause) and cause.kind in INPUT_KINDS}
    return {
        **_graph(found.values(), truncated),
        "origins": [named(each) for each in sorted(inputs or origins)],
    }


def impact(reader: Reader, point: Ref, limit: int) -> ImpactAnswer:
    """For each agent that has seen the record, the first version that did, and how it came to."""
    source = reader.record(*point)
    rows = reader.engine.rows(
        f"""SELECT agent_id, min(version) FROM main_line
        WHERE mapContains(clock, %(agent)s) AND clock[%(agent)s] >= {point.version}
        GROUP BY agent_id ORDER BY min(time), agent_id LIMIT {limit + 1}""",
        {"agent": point.agent_id},
    )
    reached = dict([point, *map(tuple, rows[:limit])])
    first = records_at(reader, map(Ref._make, rows[:limit]))
    carriers = [
        ref for each in first for ref in _others(each) if ref.version >= reached.get(ref.agent_id, 2**63)
    ]
    graph = _graph([source, *first, *records_at(reader, carriers)], len(rows) > limit)
    return {**graph, "reached": _afterwards(reader, reached)}


def around(reader: Reader, point: Ref | None, since_us: int, limit: int) -> GraphAnswer:
    """The latest links and conflicts of the fleet, or those of the agents that a record has to do with."""
    agents, records, where = None, [], f"time >= {time_sql(since_us)}"
    if point is not None:
        near = [*why(reader, point, limit)["nodes"], *impact(reader, point, limit)["nodes"]]
        records = records_at(reader, (Ref(node["agent_id"], node["version"]) for node in near))
        agents = sorted({record.agent_id for record in records})
        where = "(agent_id = %(agent)s OR has(parents.agent_id, %(agent)s))"
    links = _select(
        reader, f"{FROM_ANOTHER} AND {where}", "time DESC", limit + 1, agent=point and point.agent_id
    )
    conflicts = _conflicts(reader, agents, since_us if point is None else 0, limit)
    places = [Ref(**side) for each in conflicts for side in (each["first"], each["second"])]
    places += [ref for record in links[:limit] for ref in _others(record)]
    graph = _graph([*records, *links[:limit], *records_at(reader, places)], len(links) > limit)
    return {**graph, "conflicts": conflicts}


def records_at(reader: Reader, places: Iterable[Ref]) -> list[Record]:
    """Those that are stored. One that was erased, or has expired or not arrived, is left out."""
    wanted = sorted({tuple(place) for place in places})
    if not wanted:
        return []
    return _select(
        reader, "(agent_id, version) IN %(wanted)s", "agent_id, version", len(wanted), wanted=wanted
    )


def _conflicts(reader: Reader, agents: list[str] | None, since_us: int, limit: int) -> list[GraphConflict]:
    rows = reader.engine.dicts(
        f"""SELECT id, status, path, summary, `values` FROM alerts
        WHERE kind = 'conflict' AND started >= {time_sql(since_us)}
            AND {"1" if agents is None else "hasAny(arrayPushBack(related, agent_id), %(agents)s)"}
        ORDER BY started DESC LIMIT {limit}""",
        {"agents": agents},
    )
    found: list[Any] = []
    for row in rows:
        sides = jsontext.loads(row.pop("values"))
        # An alert shows a very long value as cut text.
        if type(sides["first"]) is type(sides["second"]) is dict:
            found.append(
                row
                | {
                    side: named(Ref(sides[side]["agent_id"], sides[side]["version"]))
                    for side in ("first", "second")
                }
            )
    return found


def _afterwards(reader: Reader, reached: dict[str, int]) -> list[ReachedAgent]:
    rows: list[Any] = reader.engine.dicts(
        f"""SELECT agent_id, any(agent_type) AS type, min(version) AS first_version,
            max(version) AS last_version,
            arraySlice(arraySort(groupUniqArrayArray(ops.path)), 1, {PATHS_SHOWN}) AS paths
        FROM main_line WHERE agent_id IN %(agents)s
            AND version >= transform(agent_id, %(agents)s, CAST(%(starts)s, 'Array(Int64)'), toInt64(0))
        GROUP BY agent_id ORDER BY min(time), agent_id""",
        {"agents": list(reached), "starts": list(reached.values())},
    )
    return rows


def _own(reader: Reader, agent_id: str, where: str, limit: int) -> list[Record]:
    rows = reader.engine.rows(
        f"SELECT {ENTRY_SQL} FROM records WHERE {MAIN} AND {where} "
        f"ORDER BY version DESC LIMIT 1 BY version LIMIT {limit}",
        {"agent": agent_id},
    )
    return [entry_of(row).record for row in rows]


def _select(reader: Reader, where: str, order: str, limit: int, **given: Any) -> list[Record]:
    query = f"SELECT {ENTRY_SQL} FROM main_line WHERE {where} ORDER BY {order} LIMIT {limit}"
    return [entry_of(row).record for row in reader.engine.rows(query, given)]


def _ref(record: Record) -> Ref:
    return Ref(record.agent_id, record.version)


def _others(record: Record) -> list[Ref]:
    return [parent for parent in record.parents if parent.agent_id != record.agent_id]


def _graph(records: Iterable[Record], truncated: bool) -> Graph:
    found = {_ref(record): record for record in records}
    edges = [(one, other, "next") for one, other in pairwise(sorted(found)) if one.agent_id == other.agent_id]
    for place, record in found.items():
        kind = {"init": "spawn", "fork": "fork", "merge": "merge"}.get(record.kind, "message")
        edges += [(each, place, "message" if RECEIVED in record.ext else kind) for each in _others(record)]
    return {
        "nodes": [
            {
                "agent_id": record.agent_id,
                "agent_type": record.agent_type,
                **attribution(record),
                "paths": [op.path for op in record.ops[:PATHS_SHOWN]],
            }
            for record in _causally_sorted(found, edges)
        ],
        "edges": [{"from": named(one), "to": named(other), "kind": kind} for one, other, kind in edges],
        "truncated": truncated,
    }


def _causally_sorted(found: dict[Ref, Record], edges: list[tuple[Ref, Ref, str]]) -> list[Record]:
    """By time, but never ahead of a record that led to it."""
    times = {place: record.time_us for place, record in found.items()}
    known = [(one, other) for one, other, _ in edges if one in found]
    for _ in found:
        late = [(one, other) for one, other in known if times[other] <= times[one]]
        if not late:
            break
        for one, other in late:
            times[other] = max(times[other], times[one] + 1)
    return [found[place] for place in sorted(found, key=lambda place: (times[place], place))]
