"""Checking all of one agent's records, branches included, against each other and against its leaves.

The server's verification and an auditor's offline check of an export both run this.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from statelog_schemas.errors import BrokenChain
from statelog_schemas.proofs.seals import Leaf, LeafKind
from statelog_schemas.record import ZERO_HASH, Record, chain, record_hash

# A run without branches is replayed in one go, which copies each changed container only once.
_RUN_RECORDS_MAX = 256
_RUN_TEXT_MAX = 4 * 1024 * 1024


@dataclass(frozen=True)
class Problem:
    """One thing that does not hold. `agent_id` is empty, and `version` None, where none can be named.

    `kind` is "hash", "link", "gap", "op", "anchor", "divergence", "derived", "seal", "removed"
    or "erased".
    """

    kind: str
    message: str
    agent_id: str = ""
    version: int | None = None


@dataclass
class Verification:
    """What a verification found. It is true when there are no problems."""

    agents: int = 0
    records: int = 0
    # Records newer than the seal. Only their hash chain vouches for them.
    unsealed_records: int = 0
    erased_agents: int = 0
    cut_agents: int = 0
    resolved_divergences: int = 0
    seal_size: int = 0
    # False if the key came from the party being checked, which proves less.
    key_given: bool = False
    problems: list[Problem] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


class PlacedRecord(NamedTuple):
    """A record with its place in the log. A smaller `order` came earlier."""

    order: tuple[int, int]
    record: Record


class AgentAudit:
    """Checks one agent on construction. `records` are distinct, and in order of version.

    After the first break in the chain, the records that follow are only counted.
    """

    def __init__(self, agent_id: str, leaves: Sequence[Leaf], records: Iterable[PlacedRecord]) -> None:
        self.agent_id = agent_id
        self.problems: list[Problem] = []
        self.records = 0
        self.resolved_divergences = 0
        self.unsealed_records = 0
        cuts = [leaf for leaf in leaves if leaf.kind is LeafKind.CUT]
        self.cut = max(cuts, key=lambda leaf: leaf.version, default=None)
        self.first_version = self.cut.version if self.cut else 0
        self.last_version = self.first_version - 1

        self._unseen = {(leaf.version, leaf.hash) for leaf in leaves if leaf.version >= self.first_version}
        # By hash, for the records of the latest version: the state, and the distance from a sealed record.
        self._heads = {ZERO_HASH: chain.Head()}
        self._unsealed: dict[bytes, int] = {}
        self._forks: list[tuple[int, tuple[int, int]]] = []
        self._resolved_at: tuple[int, int] | None = None
        self._run: list[Record] = []
        self._run_text = 0

        counted = self._counted(records)
        if any(leaf.kind is LeafKind.ERASURE for leaf in leaves):
            if sum(1 for _ in counted):
                self._problem("erased", f"Agent {agent_id!r} was erased, but has records.", None)
            return
        try:
            for _, group in groupby(counted, key=lambda logged: logged.record.version):
                self._take(list(group))
            self._replay_run()
        except BrokenChain as broken:
            self._problem(broken.problem, str(broken), broken.version)
            for _ in counted:
                pass
        else:
            self._check_forks()
            self._check_leaves()

    def _counted(self, records: Iterable[PlacedRecord]) -> Iterator[PlacedRecord]:
        for logged in records:
            self.records += 1
            yield logged

    def _take(self, group: list[PlacedRecord]) -> None:
        records = [logged.record for logged in group]
        first = records[0]
        if first.version != self.last_version + 1 or any(r.agent_id != self.agent_id for r in records):
            self._replay_run()
            raise self._out_of_place(first)
        self._note_branches(group)
        self._note_seals(records)
        self.last_version = first.version
        if self.cut and first.version == self.cut.version:
            self._heads = {record.hash: chain.start(record) for record in records}
        elif len(records) == 1 and len(self._heads) == 1:
            self._run.append(first)
            self._run_text += sum(len(op.old) + len(op.new) for op in first.ops)
            if len(self._run) >= _RUN_RECORDS_MAX or self._run_text > _RUN_TEXT_MAX or first.anchor:
                self._replay_run()
        else:
            self._replay_run()
            # A record that follows none of the heads is held against any, which names its fault.
            other = next(iter(self._heads.values()))
            self._heads = {r.hash: chain.advance(self._heads.get(r.prev_hash, other), r) for r in records}

    def _replay_run(self) -> None:
        if self._run:
            head = chain.replay(self._run, *self._heads.values())
            self._heads, self._run, self._run_text = {head.hash: head}, [], 0

    def _out_of_place(self, record: Record) -> BrokenChain:
        expected = self.last_version + 1
        if record.version > expected:
            message = f"Version {expected} of agent {self.agent_id!r} is missing."
            return BrokenChain(message, version=expected, problem="gap")
        what = "does not belong here"
        if record_hash(record) != record.hash:
            what = "does not match its hash"
        elif record.version < self.first_version:
            what = f"is stored, though the versions before {self.first_version} were cut"
        message = f"Version {record.version} of agent {self.agent_id!r} {what}."
        return BrokenChain(message, version=record.version, problem="link")

    def _note_branches(self, group: list[PlacedRecord]) -> None:
        for order, record in group:
            if record.kind == "resolve":
                self._resolved_at = max(order, self._resolved_at or order)
        if len(group) > 1:
            siblings = defaultdict(list)
            for order, record in group:
                siblings[record.prev_hash].append(order)
            version = group[0].record.version
            self._forks += [(version, max(orders)) for orders in siblings.values() if len(orders) > 1]

    def _note_seals(self, records: list[Record]) -> None:
        before, self._unsealed = self._unsealed, {}
        for record in records:
            # Branches share their unsealed past, and it counts once.
            distance = before.pop(record.prev_hash, 0) + 1
            self.unsealed_records += 1
            if (record.version, record.hash) in self._unseen:
                self._unseen.remove((record.version, record.hash))
                self.unsealed_records -= distance
            else:
                self._unsealed[record.hash] = distance

    def _check_forks(self) -> None:
        # A resolve settles only what its writer could have known of: the forks logged before it.
        unresolved = [v for v, order in self._forks if self._resolved_at is None or order > self._resolved_at]
        self.resolved_divergences = len(self._forks) - len(unresolved)
        if unresolved:
            self._problem(
                "divergence",
                f"Different records claim version {unresolved[0]} of agent {self.agent_id!r}, "
                "and no resolve has chosen between them.",
                unresolved[0],
            )

    def _check_leaves(self) -> None:
        if not self._unseen:
            return
        version, _ = min(self._unseen)
        if version > self.last_version:
            missing = self.last_version + 1
            what = (
                f"was sealed up to version {max(self._unseen)[0]}, but version {missing} and later are gone"
            )
            self._problem("seal", f"Agent {self.agent_id!r} {what}.", missing)
        else:
            message = f"Version {version} of agent {self.agent_id!r} is not the record that was sealed."
            self._problem("seal", message, version)

    def _problem(self, kind: str, message: str, version: int | None) -> None:
        self.problems.append(Problem(kind, message, self.agent_id, version))
