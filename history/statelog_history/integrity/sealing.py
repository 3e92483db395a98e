"""Finding the heads that are new since the last seal."""

from collections.abc import Iterator
from typing import NamedTuple

from statelog_history.integrity.keys import Keys
from statelog_history.integrity.tree import TreeReader
from statelog_schemas.proofs.seals import Leaf, LeafKind
from statelog_sinks.clickhouse.divergences import stored_lines
from statelog_sinks.clickhouse.engine import Engine

# For each partition, the highest position and arrival time that have been looked at. A new row
# passes one of them even if positions start over, as they do in a topic that was made anew.
Marks = dict[str, list[int]]


class NewRecords(NamedTuple):
    """What arrived for one agent."""

    agent_id: str
    lowest: int
    version: int
    hash: str
    branched: bool


def changes_since(engine: Engine, marks: Marks) -> tuple[list[NewRecords], Marks]:
    new = " OR ".join(
        [f"_partition NOT IN {[int(partition) for partition in marks]}" if marks else "1"]
        + [
            f"(_partition = {int(partition)} AND (_position > {position} "
            f"OR _arrival > fromUnixTimestamp64Micro(toInt64({arrival_us}), 'UTC')))"
            for partition, (position, arrival_us) in marks.items()
        ]
    )
    # Marks first: a row that lands between the two queries is looked at twice, rather than never.
    reached = engine.rows(
        "SELECT toString(_partition), max(_position), toUnixTimestamp64Micro(max(_arrival)) "
        f"FROM records WHERE {new} GROUP BY _partition"
    )
    if not reached:
        return [], marks
    rows = engine.rows(
        "SELECT agent_id, min(version), max(version), hex(argMax(hash, version)), "
        f"agent_id IN (SELECT agent_id FROM off_line) FROM records WHERE ({new}) AND _wrong_hash = '' "
        "GROUP BY agent_id ORDER BY agent_id"
    )
    moved = {partition: list(map(max, mark, marks.get(partition, mark))) for partition, *mark in reached}
    return [NewRecords._make(row) for row in rows], marks | moved


def head_leaves(
    engine: Engine, keys: Keys, tree: TreeReader, changes: list[NewRecords], time_us: int
) -> Iterator[Leaf]:
    """A leaf for each new head, and for the tip of each branch, so that none can vanish unnoticed."""
    branched = []
    for change in changes:
        subject = keys.subject(change.agent_id)
        latest = tree.latest_leaf(subject)
        if latest and latest.kind is LeafKind.ERASURE:
            continue
        if change.branched:
            branched.append(change.agent_id)
        elif latest is None or change.version > latest.version:
            yield Leaf(LeafKind.HEAD, subject, change.version, bytes.fromhex(change.hash), time_us)
    for agent_id, _, rows in stored_lines(engine, branched):
        subject = keys.subject(agent_id)
        sealed = {Leaf.decode(leaf).hash for leaf in tree.leaves_of(subject)}
        followed = {row[3] for row in rows}
        for version, tip in sorted(
            {(row[1], bytes.fromhex(row[2])) for row in rows if row[2] not in followed}
        ):
            if tip not in sealed:
                yield Leaf(LeafKind.HEAD, subject, version, tip, time_us)
