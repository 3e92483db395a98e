"""Choosing the records for an export of a range of versions, and sealing the last of them.

A hash can be tied to a later one only by showing all records between them. So to keep later versions out of
the file, the range's last record gets a leaf of its own. But an auditor's earlier seal cannot hold a new
leaf. For such a seal the export goes on to the next record that it does hold.
"""

import threading
from collections.abc import Iterator
from dataclasses import asdict

from statelog_history.integrity.keys import Keys
from statelog_history.integrity.scan import among, stored_records
from statelog_history.integrity.tree import Tree
from statelog_history.reader import Reader
from statelog_schemas.errors import BrokenChain, InvalidInput, Unavailable, UnknownVersion
from statelog_schemas.proofs.audit import AgentAudit, PlacedRecord, Problem
from statelog_schemas.proofs.exports import Header, write_export
from statelog_schemas.proofs.ranges import RangeAudit, vouched_for
from statelog_schemas.proofs.seals import Leaf, LeafKind, LeafRole, pins_of
from statelog_schemas.record.main_line import Pin
from statelog_schemas.times import now_us


class RangeExporter:
    """The caller seals first, and keeps removals out. `growing` is held by whoever adds leaves."""

    def __init__(self, reader: Reader, keys: Keys, tree: Tree, growing: threading.Lock) -> None:
        self._reader, self._keys, self._tree, self._growing = reader, keys, tree, growing

    def export(
        self, agent_id: str, first: int | None, last: int | None, earlier_size: int
    ) -> Iterator[bytes]:
        """All is checked and sealed on return. Only the records are still to be read."""
        subject = self._keys.subject(agent_id)
        with self._tree.reading() as tree:
            leaves = tree.decoded_leaves_of(subject)
            kept = leaves[: len(tree.leaves_of(subject, earlier_size))]
        first, last, latest = _bounds(agent_id, leaves, first, last)
        ties = [pin.version for pin in vouched_for(kept) if pin.version >= last]
        end = min(min(ties, default=last), latest)
        self._seal(subject, leaves, self._sound_record(agent_id, leaves, end))

        size = (seal := self._tree.seal).size
        with self._tree.reading() as tree:
            proven = tree.proven_leaves(subject, size)
            consistency = tree.consistency_proof(earlier_size, size) if earlier_size else []
        start = self._start(agent_id, first, end)
        leaves = [Leaf.decode(each.leaf) for each in proven]
        audit = RangeAudit(agent_id, first, last, leaves, self._reader.records(agent_id, start, end))
        if audit.problems or not audit.disclosure:
            raise _refusal(audit.problems[0])
        salt, discloses = self._keys.salt(agent_id), asdict(audit.disclosure)
        header = Header(agent_id, salt, seal.text, earlier_size, consistency, discloses)
        # Places in the log would tell how busy other agents were, and one line needs none.
        records = (PlacedRecord((0, 0), each) for each in self._reader.records(agent_id, start, end))
        return write_export(header, proven, records)

    def _sound_record(self, agent_id: str, leaves: list[Leaf], version: int) -> Pin:
        """The main line's record, once all of the agent has been verified. No edited row may get a leaf."""
        claims: list[str] = []

        def records() -> Iterator[PlacedRecord]:
            for placed in stored_records(self._reader.engine, among([agent_id])):
                if placed.record.version == version:
                    claims.append(placed.record.hash.hex())
                yield placed

        audit = AgentAudit(agent_id, leaves, records())
        for problem in audit.problems:
            if problem.kind not in ("divergence", "stray") or (problem.version or 0) <= version:
                raise _refusal(problem)
        return Pin(version, next(each for each in claims if each not in audit.line.branch_start))

    def _seal(self, subject: bytes, checked: list[Leaf], record: Pin) -> None:
        with self._growing:
            with self._tree.reading() as tree:
                leaves = tree.decoded_leaves_of(subject)
            if any(leaf.role is LeafRole.ORDERED for leaf in leaves[len(checked) :]):
                raise Unavailable("An admin has just chosen this agent's main line. Export it again.")
            if record not in pins_of(leaves):
                hashed = bytes.fromhex(record.hash)
                self._tree.append(
                    [Leaf(LeafKind.HEAD, subject, record.version, hashed, now_us(), LeafRole.MAIN)], {}
                )

    def _start(self, agent_id: str, first: int, end: int) -> int:
        """Records before the range are needed only if the file would have no anchor without them."""
        anchor = self._reader.last_version(agent_id, "has_anchor AND version <= %(end)s", end=end)
        return first if anchor is None else min(first, anchor)


def _bounds(agent_id: str, leaves: list[Leaf], first: int | None, last: int | None) -> tuple[int, int, int]:
    """The range with both its ends, and the agent's latest sealed version."""
    if first is not None and last is not None and first > last:
        raise InvalidInput(f"The range's first version, {first}, comes after its last, {last}.")
    lowest = max((leaf.version for leaf in leaves if leaf.kind is LeafKind.CUT), default=0)
    latest = max(pin.version for pin in vouched_for(leaves))
    first, last = lowest if first is None else first, latest if last is None else last
    for version in (first, last):
        if not lowest <= version <= latest:
            why = "has expired" if version < lowest else "is not stored yet"
            message = f"Version {version} of agent {agent_id!r} {why}. It has versions {lowest} to {latest}."
            raise UnknownVersion(message, agent_id=agent_id, version=version)
    return first, last, latest


def _refusal(problem: Problem) -> BrokenChain:
    kind = problem.kind if problem.kind in ("gap", "hash", "op", "anchor") else "link"
    message = f"Only an agent that verifies is exported in part. {problem.message}"
    return BrokenChain(message, agent_id=problem.agent_id, version=problem.version, problem=kind)
