"""A shared resource in the stored log: its replicas, and every conflict between them."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from typing import cast

from statelog_history.reader import Reader
from statelog_schemas.api.causality import ConflictingWrite, ConflictPair
from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.merge import resources
from statelog_schemas.merge.resources import Write
from statelog_schemas.state.pointer import Tokens
from statelog_sinks.clickhouse.limited import LimitedStore


def replicas(reader: Reader, resource: str) -> list[str]:
    """For a team, all that it sees. For anybody else, those that no limited token writes."""
    by_team = _replicas_by_team(reader, resource)
    if isinstance(reader.store, LimitedStore):
        return sorted(name for names in by_team.values() for name in names)
    return by_team.get("", [])


def _replicas_by_team(reader: Reader, resource: str) -> dict[str, list[str]]:
    """As in the rules, an agent counts with the team whose limited token last wrote to it."""
    rows = reader.engine.rows(
        """SELECT team, arraySort(groupArray(agent_id)) FROM (
            SELECT agent_id, argMaxIf(_team, (_arrival, _position), _team != '') AS team FROM records
            WHERE agent_id IN (SELECT agent_id FROM records WHERE mapContains(anchor_resources, %(name)s))
            GROUP BY agent_id
        ) GROUP BY team ORDER BY team""",
        {"name": resource},
    )
    return {row[0]: row[1] for row in rows}


def conflicts(reader: Reader, resource: str) -> Iterator[ConflictPair]:
    """Each pair of writes to overlapping paths of which neither saw the other, within each team."""
    for agents in _replicas_by_team(reader, resource).values():
        yield from _conflicts_among(reader, agents, resource)


def _conflicts_among(reader: Reader, agents: list[str], resource: str) -> Iterator[ConflictPair]:
    for ours, theirs in combinations(map(_ReplicaWrites, _writes(reader, agents, resource)), 2):
        for one in ours.writes:
            check_cancelled()
            for other in theirs.rivals_of(one):
                if changes := resources.overlap(one, other):
                    yield {
                        "first": cast(ConflictingWrite, resources.shown(one, changes[0])),
                        "second": cast(ConflictingWrite, resources.shown(other, changes[1])),
                    }


class _ReplicaWrites:
    """One replica's writes in order, and for each path the numbers of those at it and below it."""

    def __init__(self, writes: list[Write]) -> None:
        self.writes = writes
        self._at: dict[Tokens, list[int]] = defaultdict(list)
        self._below: dict[Tokens, list[int]] = defaultdict(list)
        for number, write in enumerate(writes):
            for path, *_ in write.changes:
                self._at[path].append(number)
                for length in range(len(path)):
                    self._below[path[:length]].append(number)

    def rivals_of(self, one: Write) -> list[Write]:
        """Those that overlap another replica's write, had not been seen by it, and had not seen it."""
        writes, stamp = self.writes, one.stamp
        seen = stamp.clock.get(writes[0].stamp.agent_id, -1)
        first = bisect_right(writes, seen, key=lambda write: write.stamp.version)
        end = bisect_left(
            writes, True, first, key=lambda write: write.stamp.has_seen(stamp.agent_id, stamp.version)
        )
        found: set[int] = set()
        for path, *_ in one.changes if first < end else ():
            above = (self._at.get(path[:length], []) for length in range(len(path) + 1))
            for numbers in (*above, self._below.get(path, [])):
                found.update(numbers[bisect_left(numbers, first) : bisect_left(numbers, end)])
        return [writes[number] for number in sorted(found)]


def _writes(reader: Reader, agents: list[str], resource: str) -> Iterator[list[Write]]:
    for agent_id, steps in reader.walk_many(agents):
        own, before = [], None
        for record, head in steps:
            if not resources.merges(record, resource):
                own.append(resources.write_of(agent_id, resource, before, head))
            before = head
        if writes := [write for write in own if write and not write.declares]:
            yield writes
