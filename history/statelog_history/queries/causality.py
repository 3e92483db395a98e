"""The order of records across agents, and the graph of what one record led to, or has to do with."""

from typing import Any

from statelog_history.queries import bulk
from statelog_history.queries.browse import problem_json, time_sql
from statelog_history.queries.describe import named
from statelog_history.queries.graphs import (
    FROM_ANOTHER,
    PATHS_SHOWN,
    damage_at,
    graph_of,
    nodes_at,
    nodes_where,
)
from statelog_history.queries.reach import first_to_see, seen_by
from statelog_history.queries.why import why
from statelog_history.reader import Reader
from statelog_schemas.api.causality import (
    GraphAnswer,
    GraphConflict,
    GraphNode,
    ImpactAnswer,
    ReachedAgent,
)
from statelog_schemas.api.reading import ChainProblem
from statelog_schemas.errors import BrokenChain
from statelog_schemas.record import Ref
from statelog_schemas.state import jsontext


def happened_before(reader: Reader, earlier: Ref, later: Ref) -> bool:
    reader.record(*earlier)
    return seen_by(reader, later, earlier).get(earlier.agent_id, -1) >= earlier.version and earlier != later


def impact(reader: Reader, point: Ref, limit: int) -> ImpactAnswer:
    """For each agent that has seen the record, the first version that did, and how it came to."""
    reader.record(*point)
    _, *rows = first_to_see(reader, dict([point])).items()
    reached = dict([point, *rows[:limit]])
    first = nodes_at(reader, map(Ref._make, rows[:limit]))
    carriers = [
        ref for each in first for ref in each.sources if ref.version >= reached.get(ref.agent_id, 2**63)
    ]
    graph = graph_of([*nodes_at(reader, [point]), *first, *nodes_at(reader, carriers)], len(rows) > limit)
    return {**graph, "reached": _afterwards(reader, reached)}


def around(reader: Reader, point: Ref | None, since_us: int, limit: int) -> GraphAnswer:
    """The latest links and conflicts of the fleet, or those of the agents that a record has to do with."""
    agents, nodes, where = None, [], f"time >= {time_sql(since_us)}"
    truncated = False
    if point is not None:
        back, on = why(reader, point, limit), impact(reader, point, limit)
        near, truncated = [*back["nodes"], *on["nodes"]], back["truncated"] or on["truncated"]
        nodes = nodes_at(reader, (Ref(node["agent_id"], node["version"]) for node in near))
        agents = sorted({node.place.agent_id for node in nodes})
        where = "(agent_id = %(agent)s OR has(parents.agent_id, %(agent)s))"
    latest = f"{FROM_ANOTHER} AND {where} ORDER BY time DESC LIMIT {limit + 1}"
    links = nodes_where(reader, latest, {"agent": point and point.agent_id})
    conflicts = _conflicts(reader, agents, since_us if point is None else 0, limit)
    places = [Ref(**side) for each in conflicts for side in (each["first"], each["second"])]
    places += [ref for link in links[:limit] for ref in link.sources]
    graph = graph_of([*nodes, *links[:limit], *nodes_at(reader, places)], truncated or len(links) > limit)
    return {**graph, "conflicts": conflicts, "problems": _damage(reader, point, graph["nodes"])}


def _damage(reader: Reader, point: Ref | None, nodes: list[GraphNode]) -> list[ChainProblem]:
    """The shown records that fail their hashes, and what keeps the point's own state from being read."""
    found = list(damage_at(reader, (Ref(node["agent_id"], node["version"]) for node in nodes)))
    try:
        if point is not None:
            reader.head(*point)
    except BrokenChain as problem:
        found.insert(0, problem)
    return list({str(problem): problem_json(problem) for problem in found}.values())


def _conflicts(reader: Reader, agents: list[str] | None, since_us: int, limit: int) -> list[GraphConflict]:
    among = f"arrayExists(name -> name IN {bulk.AGENTS}, arrayPushBack(related, agent_id))"
    rows = reader.engine.dicts(
        f"""SELECT id, status, path, summary, `values` FROM alerts
        WHERE kind = 'conflict' AND started >= {time_sql(since_us)}
            AND {"1" if agents is None else among}
        ORDER BY started DESC LIMIT {limit}""",
        bulk.packed(agents=agents or ()),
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
        FROM main_line WHERE agent_id IN {bulk.AGENTS}
            AND version >= {bulk.version_of("starts")}
        GROUP BY agent_id ORDER BY min(time), agent_id""",
        bulk.packed(agents=reached, starts=reached.values()),
    )
    return rows
