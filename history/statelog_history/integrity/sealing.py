"""Sealing: adding a leaf for each agent that has changed, and telling the sinks what is now fixed.

The durable steps are, in order:

1. The pins go into the table `sealed_heads`. From here on, no sink lets a writer displace those records.
2. An agent whose main line a writer moved just before that is put back.
3. The leaves are signed. A crash before this leaves records pinned that the next seal takes in.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from statelog_history.integrity.derived import line_differences
from statelog_history.integrity.keys import Keys
from statelog_history.integrity.tree import Tree
from statelog_schemas.proofs.seals import Leaf, LeafKind, LeafRole, Seal, pins_of
from statelog_schemas.record import Record
from statelog_schemas.record.main_line import Pin
from statelog_schemas.times import now_us
from statelog_sinks.clickhouse.engine import Engine
from statelog_sinks.clickhouse.lines import (
    TANGLED_SQL,
    SealedHead,
    StoredLine,
    stored_lines,
    survey,
    write_sealed_heads,
)
from statelog_sinks.clickhouse.store import Store

# For each partition, the highest position and arrival time that have been looked at. A new row
# passes one of them even if positions start over, as they do in a topic that was made anew.
Marks = dict[str, list[int]]


# The tree's notes. Release 0.1 kept its marks under another name, so its agents are all sealed once more.
MARKS, _FIRST_RELEASE_MARKS = "progress", "marks"
# By subject in hexadecimal: the resolves that an admin has ordered, until they are sealed.
_ORDERS = "orders"


class NewRecords(NamedTuple):
    """An agent for which records have arrived, and the lowest version among them."""

    agent_id: str
    lowest: int


class Sealer:
    """The caller runs seal() and order() one at a time, and never beside anything else that adds leaves."""

    def __init__(self, store: Store, keys: Keys, tree: Tree) -> None:
        self._store, self._keys, self._tree = store, keys, tree

    @property
    def upgrade_due(self) -> bool:
        """Whether the leaves are all from release 0.1, which pinned nothing."""
        return self._tree.note(_FIRST_RELEASE_MARKS) is not None and self._tree.note(MARKS) is None

    def sealed_heads(self, agents: Sequence[str]) -> dict[str, SealedHead]:
        """What the table `sealed_heads` should say of these agents, by the tree."""
        orders, found = self._tree.note(_ORDERS) or {}, {}
        with self._tree.reading() as tree:
            for agent_id in agents:
                subject = self._keys.subject(agent_id)
                ordered = [Pin(*pin) for pin in orders.get(subject.hex(), ())]
                found[agent_id] = SealedHead(pins_of(tree.decoded_leaves_of(subject)), ordered)
        return found

    def order(self, resolve: Record) -> None:
        """Let this resolve displace sealed records. Call it before the record is sent, and seal() after."""
        orders, agent_id = self._tree.note(_ORDERS) or {}, resolve.agent_id
        orders.setdefault(self._keys.subject(agent_id).hex(), []).append(
            (resolve.version, resolve.hash.hex())
        )
        self._tree.append([], {_ORDERS: orders})
        write_sealed_heads(self._store.engine, self.sealed_heads([agent_id]))

    def seal(self) -> tuple[Seal, list[NewRecords]]:
        """Returns the seal, and what had arrived since the one before."""
        engine = self._store.engine
        arrivals, marks = changes_since(engine, self._tree.note(MARKS) or {})
        if not arrivals:
            return self._tree.append([], {MARKS: marks}) if self.upgrade_due else self._tree.seal, []
        orders = self._tree.note(_ORDERS) or {}
        leaves, heads, tangled = self._new_leaves(arrivals, orders)
        write_sealed_heads(engine, heads)
        marked = {agent_id for (agent_id,) in engine.rows(TANGLED_SQL)}
        moved = line_differences(engine, None, sorted(marked & heads.keys()))
        self._store.settle(sorted({agent_id for agent_id, _, _ in moved} | (set(tangled) - marked)))
        return self._tree.append(leaves, {MARKS: marks, _ORDERS: orders}), arrivals

    def _new_leaves(
        self, arrivals: list[NewRecords], orders: dict[str, object]
    ) -> tuple[list[Leaf], dict[str, SealedHead], list[str]]:
        """Also returns the new pins, and the agents with branches or gaps. Drops finished orders."""
        engine, time_us = self._store.engine, now_us()
        subjects = {each.agent_id: self._keys.subject(each.agent_id) for each in arrivals}
        with self._tree.reading() as tree:
            latest = {agent_id: tree.latest_leaf(subject) for agent_id, subject in subjects.items()}
        # The records themselves tell whether they are one chain: a sink may not have got to saying so.
        starts = {
            agent_id: min(lowest - 1, leaf.version if leaf else -1)
            for agent_id, lowest in arrivals
            if not (leaf := latest[agent_id]) or leaf.kind is not LeafKind.ERASURE
        }
        tips, tangled = survey(engine, starts)
        leaves, heads = [], {}
        for agent_id, tip in sorted(tips.items()):
            leaf = latest[agent_id]
            if subjects[agent_id].hex() in orders:
                tangled.append(agent_id)
            elif (
                leaf is None
                or tip.version > leaf.version
                or leaf.role in (LeafRole.UNSTATED, LeafRole.BRANCH)
            ):
                leaves.append(_leaf(subjects[agent_id], tip, LeafRole.MAIN, time_us))
                heads[agent_id] = SealedHead([tip])
        for stored in stored_lines(engine, sorted(tangled), self.sealed_heads):
            subject = subjects[stored.agent_id]
            leaves += self._tangled_leaves(stored, subject, time_us)
            if stored.by_order:
                del orders[subject.hex()]
            ordered = [] if stored.by_order else self.sealed_heads([stored.agent_id])[stored.agent_id].ordered
            heads[stored.agent_id] = SealedHead(_pins_after_sealing(stored), ordered)
        return leaves, heads, tangled

    def _tangled_leaves(self, stored: StoredLine, subject: bytes, time_us: int) -> Iterator[Leaf]:
        """A leaf for the tip of each branch too, so that none can vanish unnoticed."""
        with self._tree.reading() as tree:
            sealed = {leaf.hash.hex() for leaf in tree.decoded_leaves_of(subject)}
        for link in stored.line.branch_tips():
            if link.hash not in sealed:
                yield _leaf(subject, Pin(*link[:2]), LeafRole.BRANCH, time_us)
        if stored.by_order:
            yield _leaf(subject, stored.pins[0], LeafRole.ORDERED, time_us)
        pinned = set(stored.pins)
        for end in _stretch_ends(stored):
            if end not in pinned:
                yield _leaf(subject, end, LeafRole.MAIN, time_us)


def _leaf(subject: bytes, record: Pin, role: LeafRole, time_us: int) -> Leaf:
    return Leaf(LeafKind.HEAD, subject, record.version, bytes.fromhex(record.hash), time_us, role)


def _stretch_ends(stored: StoredLine) -> list[Pin]:
    """The last record of the main line, and the last before each of its gaps."""
    versions = {link.version for link in stored.line.on}
    return [Pin(*link[:2]) for link in stored.line.on if link.version + 1 not in versions]


def _pins_after_sealing(stored: StoredLine) -> list[Pin]:
    """A pin holds its ancestors too, so an earlier pin is kept only if the line lacks its record."""
    implied = {link.hash for link in stored.line.on}
    return [*(pin for pin in stored.pins if pin.hash not in implied), *_stretch_ends(stored)]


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
        f"SELECT agent_id, min(version) FROM records WHERE ({new}) AND _wrong_hash = '' GROUP BY agent_id"
    )
    moved = {partition: list(map(max, mark, marks.get(partition, mark))) for partition, *mark in reached}
    return [NewRecords._make(row) for row in rows], marks | moved
