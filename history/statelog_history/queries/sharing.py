"""A shared resource in the stored log: its replicas, and every conflict between them."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import combinations
from typing import cast

from statelog_history.reader import Reader
from statelog_schemas.api.causality import ConflictingWrite, ConflictPair
from statelog_schemas.merge import resources
from statelog_schemas.merge.resources import Write


def replicas(reader: Reader, resource: str) -> list[str]:
    rows = reader.engine.rows(
        "SELECT DISTINCT agent_id FROM records WHERE mapContains(anchor_resources, %(name)s) ORDER BY 1",
        {"name": resource},
    )
    return [agent_id for (agent_id,) in rows]


def conflicts(reader: Reader, resource: str) -> Iterator[ConflictPair]:
    """Each pair of writes to overlapping paths of which neither saw the other."""
    for ours, theirs in combinations(_writes(reader, resource), 2):
        for one in ours:
            seen = one.stamp.clock.get(theirs[0].stamp.agent_id, -1)
            for other in theirs[bisect_right(theirs, seen, key=lambda write: write.stamp.version) :]:
                if not resources.concurrent(one.stamp, other.stamp):
                    break
                if changes := resources.overlap(one, other):
                    yield {
                        "first": cast(ConflictingWrite, resources.shown(one, changes[0])),
                        "second": cast(ConflictingWrite, resources.shown(other, changes[1])),
                    }


def _writes(reader: Reader, resource: str) -> Iterator[list[Write]]:
    for agent_id, steps in reader.walk_many(replicas(reader, resource)):
        own, before = [], None
        for record, head in steps:
            if not resources.merges(record, resource):
                own.append(resources.write_of(agent_id, resource, before, head))
            before = head
        if writes := [write for write in own if write and not write.declares]:
            yield writes
