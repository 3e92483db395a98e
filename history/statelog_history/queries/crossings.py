"""Graphs for a team: they show where a walk leaves the team, and name nothing that lies beyond."""

from typing import TypeVar

from statelog_history.reader import Reader
from statelog_schemas.api.causality import Graph, TeamCrossing
from statelog_sinks.clickhouse.limited import LimitedStore

CROSSINGS_MAX = 1000

GraphT = TypeVar("GraphT", bound=Graph)


def within_team(reader: Reader, graph: GraphT, followed: dict[str, int] | None = None) -> GraphT:
    """Put crossings in the place of the edges from other teams' agents, or from agents that are not stored.

    `followed` has the first version of each agent that a forward walk has reached.
    """
    if not isinstance(store := reader.store, LimitedStore):
        return graph
    own = store.own_among({edge["from"]["agent_id"] for edge in graph["edges"]})
    entered = {
        (e["to"]["agent_id"], e["to"]["version"]) for e in graph["edges"] if e["from"]["agent_id"] not in own
    }
    left = store.taken_in_outside(followed) if followed else []
    graph["edges"] = [edge for edge in graph["edges"] if edge["from"]["agent_id"] in own]
    graph["outside"] = [
        *(TeamCrossing(agent_id=name, version=at, direction="from") for name, at in sorted(entered)),
        *(TeamCrossing(agent_id=name, version=at, direction="to") for name, at in left[:CROSSINGS_MAX]),
    ]
    graph["truncated"] |= len(left) > CROSSINGS_MAX
    return graph
