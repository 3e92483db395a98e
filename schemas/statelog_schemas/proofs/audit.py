"""Checking all of one agent's records, branches included, against each other and against its leaves.

The server's verification and an auditor's offline check of an export both run this.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from statelog_schemas.errors import BrokenChain
from statelog_schemas.proofs.chain_walk import ChainWalk, PlacedRecord
from statelog_schemas.proofs.seals import Leaf, LeafKind, LeafRole, pins_of, removal_of
from statelog_schemas.record import Record
from statelog_schemas.record.main_line import MainLine
from statelog_schemas.times import format_us

__all__ = ["AgentAudit", "PlacedRecord", "Problem", "Verification", "not_in_seal", "notices_since"]


@dataclass(frozen=True)
class Problem:
    """One thing that does not hold. `agent_id` is empty, and `version` None, where none can be named.

    docs/audit/integrity.md lists the kinds.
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
    # What was done by the rules since the seal that was given: erasures, retention and admins' resolves.
    notices: list[Problem] = field(default_factory=list)
    # Agents that retention removed whole.
    expired_agents: int = 0

    @property
    def ok(self) -> bool:
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


_FORK_WORDS = {
    "divergence": "Different records claim version {} of agent {!r}, and no resolve has chosen between them.",
    "link": "Version {} of agent {!r} does not follow from the version before it.",
    "stray": "A stray record claims version {} of agent {!r}. It is set aside until a resolve.",
}


class AgentAudit:
    """Checks one agent on construction. `leaves` are oldest first, and `records` distinct and by version.

    The first `earlier` leaves are those under a seal that the auditor kept. After the first break in the
    chain, the records that follow are only counted.
    """

    def __init__(
        self, agent_id: str, leaves: Sequence[Leaf], records: Iterable[PlacedRecord], earlier: int = 0
    ) -> None:
        self.agent_id = agent_id
        self.problems: list[Problem] = []
        self.notices: list[Problem] = []
        self.records = self.unsealed_records = self.resolved_divergences = 0
        cuts = [leaf for leaf in leaves if leaf.kind is LeafKind.CUT]
        self.cut = max(cuts, key=lambda leaf: leaf.version, default=None)
        self.first_version = self.cut.version if self.cut else 0
        self.removal = removal_of(leaves)
        self.expired = self.removal is not None and self.removal.role is LeafRole.EXPIRED
        # Of the main line, once the chain has held up.
        self.last_version = self.first_version - 1
        self.line = MainLine()
        # The last version that the kept seal vouches for and that still reads as it did.
        self.earlier_version: int | None = None
        self._unseen = {(leaf.version, leaf.hash) for leaf in leaves if leaf.version >= self.first_version}
        # By hash, for the records of the latest version: the distance from a sealed record.
        self._unsealed: dict[bytes, int] = {}

        counted = self._counted(records)
        if earlier:
            self.notices = notices_since(agent_id, leaves[earlier:])
        if self.removal:
            if sum(1 for _ in counted):
                what = "was removed by retention" if self.expired else "was erased"
                self._problem("erased", f"Agent {agent_id!r} {what}, but has records.", None)
            return
        try:
            self._walk(counted, leaves)
        except BrokenChain as broken:
            self._problem(broken.problem, str(broken), broken.version)
            for _ in counted:
                pass
            return
        self._check_forks(leaves)
        if self._check_leaves() and self._check_pins(leaves, "a seal") and earlier:
            self._check_earlier(leaves[:earlier])

    def _counted(self, records: Iterable[PlacedRecord]) -> Iterator[PlacedRecord]:
        for placed in records:
            self.records += 1
            yield placed

    def _walk(self, records: Iterator[PlacedRecord], leaves: Sequence[Leaf]) -> None:
        walk = ChainWalk(self.agent_id, self.first_version)
        for _, group in groupby(records, key=lambda placed: placed.record.version):
            walk.take(claims := list(group))
            self._note_seals([placed.record for placed in claims])
        self.line = walk.finish(pins_of(leaves))
        if self.line.tip:
            self.last_version = self.line.tip.version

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

    def _check_forks(self, leaves: Sequence[Leaf]) -> None:
        unresolved = [fork for fork in self.line.forks if fork.resolved_by is None]
        if unresolved and self.cut:
            # Retention may have removed the resolve, but not its leaf, which follows those of the branches.
            ordered = [at for at, leaf in enumerate(leaves) if leaf.role is LeafRole.ORDERED]
            settled = {leaf.hash.hex() for leaf in leaves[: max(ordered, default=0)]}
            still_open = {
                self.line.branch_start[tip.hash] for tip in self.line.branch_tips() if tip.hash not in settled
            }
            unresolved = [fork for fork in unresolved if fork.version in still_open]
        self.resolved_divergences = len(self.line.forks) - len(unresolved)
        for fork in unresolved[:1]:
            self._problem(fork.kind, _FORK_WORDS[fork.kind].format(fork.version, self.agent_id), fork.version)

    def _check_leaves(self) -> bool:
        """Whether every sealed record is stored."""
        if not self._unseen:
            return True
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
        return False

    def _check_pins(self, leaves: Sequence[Leaf], whose: str) -> bool:
        """Whether all that these leaves hold on the main line is still there."""
        starts = self.line.branch_start
        return self._check_displaced(
            [starts[pin.hash] for pin in pins_of(leaves) if pin.hash in starts], whose
        )

    def _check_earlier(self, leaves: Sequence[Leaf]) -> None:
        starts = self.line.branch_start
        if any(leaf.role is not LeafRole.UNSTATED for leaf in leaves):
            last = max((pin.version for pin in pins_of(leaves)), default=-1)
            intact = self._check_pins(leaves, "your seal")
        else:
            # Release 0.1 sealed all branches alike. One without a sealed rival was the main line.
            last = max((leaf.version for leaf in leaves if leaf.hash.hex() not in starts), default=-1)
            lost = [starts[leaf.hash.hex()] for leaf in leaves if leaf.hash.hex() in starts]
            intact = self._check_displaced(lost if last < min(lost, default=0) else [], "your seal")
        if intact and last >= self.first_version:
            self.earlier_version = last

    def _check_displaced(self, starts: list[int], whose: str) -> bool:
        if starts:
            message = (
                f"From version {min(starts)} on, agent {self.agent_id!r} no longer reads as it did under "
                f"{whose}: another branch has become its main line. The sealed records are still stored."
            )
            self._problem("displaced", message, min(starts))
        return not starts

    def _problem(self, kind: str, message: str, version: int | None) -> None:
        self.problems.append(Problem(kind, message, self.agent_id, version))


def notices_since(agent_id: str, leaves: Sequence[Leaf]) -> list[Problem]:
    """Name what the key holder did to the agent, by its leaves after the kept seal."""
    last_cut = max((leaf.version for leaf in leaves if leaf.kind is LeafKind.CUT), default=None)
    notices = []
    for leaf in leaves:
        when = format_us(leaf.time_us)
        if leaf.role is LeafRole.EXPIRED:
            message = f"Retention removed agent {agent_id!r}, up to its last version {leaf.version}"
            notices.append(Problem("expiry", f"{message}, at {when}.", agent_id, leaf.version))
        elif leaf.kind is LeafKind.ERASURE:
            return [Problem("erasure", f"Agent {agent_id!r} was erased at {when}.", agent_id)]
        elif leaf.kind is LeafKind.CUT and leaf.version == last_cut:
            message = f"Retention removed the versions of agent {agent_id!r} before {leaf.version}"
            notices.append(Problem("cut", f"{message}, at {when}.", agent_id, leaf.version))
        elif leaf.role is LeafRole.ORDERED:
            message = f"An admin chose the main line of agent {agent_id!r} at {when}."
            notices.append(Problem("resolve", message, agent_id, leaf.version))
    return notices


def not_in_seal(agent_id: str) -> Problem:
    """What a check of one agent says if the auditor's seal has no leaf for it."""
    message = (
        f"Your seal does not hold agent {agent_id!r}, and so vouches for none of it. "
        "Either the agent began after the seal, or its history was replaced."
    )
    return Problem("unsealed", message, agent_id)
