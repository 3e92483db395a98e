"""Checking an export of a range of versions, and working out what it shows beyond that range.

Such an export holds consecutive records of the main line, and the last of them has a leaf. Each record holds
the hash of the one before it, so that leaf fixes them all. The *opening state*, which is the state before the
range, is never taken on trust. It is replayed from an anchor before the range, or else worked out backwards
from the first anchor after that, since each op holds the value that it replaced.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain as chained
from itertools import islice

from statelog_schemas.errors import BrokenChain, InvalidInput
from statelog_schemas.proofs.audit import Problem
from statelog_schemas.proofs.seals import Leaf, LeafKind, LeafRole, pins_of
from statelog_schemas.record import Record, chain
from statelog_schemas.record.main_line import Pin
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import apply_ops, invert
from statelog_schemas.wording import first_few

LISTED_MAX = 100
PATH_LENGTH_MAX = 200
_NAMED_MAX = 8


@dataclass(frozen=True)
class OpeningField:
    """A field at the top of the opening state. `changed` says whether the range changes anything in it."""

    path: str
    bytes: int
    changed: bool


@dataclass(frozen=True)
class Disclosure:
    """What an export shows beyond the versions from `first` to `last`."""

    first: int
    last: int
    # The file holds all records from the one version to the other.
    held_from: int
    held_to: int
    # The size of the opening state as JSON, and its largest fields. There is none before version 0.
    opening_bytes: int
    opening_field_count: int
    opening_fields: list[OpeningField]
    # Agents that are named in an anchor's clock, or by a record outside the range.
    other_agents: list[str]
    leaves_outside: int

    def sentences(self) -> list[str]:
        said = []
        if self.first:
            said.append(
                f"The whole state at version {self.first - 1} ({_bytes(self.opening_bytes)}), "
                "which earlier versions wrote."
            )
        for changed, words in ((False, "never changes"), (True, "changes")):
            if fields := [each for each in self.opening_fields if each.changed is changed and each.path]:
                named = first_few([f"{each.path} ({_bytes(each.bytes)})" for each in fields], _NAMED_MAX)
                said.append(f"Fields of that state which the range {words}: {named}.")
        if (unlisted := self.opening_field_count - len(self.opening_fields)) > 0:
            said.append(f"Smaller fields of that state: {unlisted:,} more.")
        if self.held_from < self.first:
            said.append(
                f"{_versions(self.held_from, self.first - 1)} in full, causes and replaced values included, "
                "from which the opening state is replayed."
            )
        if self.held_to > self.last:
            said.append(
                f"{_versions(self.last + 1, self.held_to)} in full, to tie the range to the auditor's seal. "
                "An export that is made without that seal leaves later versions out."
            )
        if self.other_agents:
            named = first_few(self.other_agents, _NAMED_MAX)
            said.append(f"The ids of other agents, in clocks and parents: {named}.")
        if self.leaves_outside:
            said.append(
                "The number, hash and time of sealing of other versions, "
                f"in the agent's leaves ({self.leaves_outside:,})."
            )
        return said


def vouched_for(leaves: Sequence[Leaf]) -> list[Pin]:
    """The records that a seal with these leaves holds. Those of release 0.1 may be on a branch."""
    unstated = (leaf for leaf in leaves if (leaf.kind, leaf.role) == (LeafKind.HEAD, LeafRole.UNSTATED))
    return pins_of(leaves) or [Pin(leaf.version, leaf.hash.hex()) for leaf in unstated]


class RangeAudit:
    """Checks on construction. `leaves` are oldest first, and the auditor's seal has `earlier` of them."""

    def __init__(
        self,
        agent_id: str,
        first: int,
        last: int,
        leaves: Sequence[Leaf],
        records: Iterable[Record],
        earlier: int = 0,
    ) -> None:
        self.agent_id, self.first, self.last = agent_id, first, last
        self.problems: list[Problem] = []
        # These three are set once the records have held up.
        self.opening_state: Json = None
        self.disclosure: Disclosure | None = None
        self.earlier_version: int | None = None
        self._held = range(0)
        # For each version that has a leaf, the hash of the record here.
        self._hashes = dict.fromkeys((leaf.version for leaf in leaves), "")
        self._changed: set[str] = set()
        self._others: set[str] = set()

        try:
            self._replay(self._noted(records))
        except BrokenChain as broken:
            self._problem(broken.problem, str(broken), broken.version)
            return
        self._check_leaves(leaves)
        if earlier and not self.problems:
            self._check_earlier(leaves[:earlier])
        self.disclosure = self._disclosure(leaves)

    def _noted(self, records: Iterable[Record]) -> Iterator[Record]:
        for record in records:
            if chain.checked(record).agent_id != self.agent_id:
                message = f"Version {record.version} of agent {self.agent_id!r} does not belong here."
                raise BrokenChain(message, agent_id=self.agent_id, version=record.version, problem="link")
            self._held = range(self._held.start if self._held else record.version, record.version + 1)
            if record.version in self._hashes:
                self._hashes[record.version] = record.hash.hex()
            if self.first <= record.version <= self.last:
                self._changed.update("/".join(op.path.split("/", 2)[:2]) for op in record.ops)
            else:
                self._others.update(record.clock, (parent.agent_id for parent in record.parents))
            self._others.update(record.anchor.clock if record.anchor else ())
            yield record

    def _replay(self, records: Iterator[Record]) -> None:
        start = next(records, None)
        if start is None or start.version > self.first:
            raise chain.missing(self.agent_id, self.first)
        records = chained([start], records)
        if start.version < self.first:
            opening = chain.replay(islice(records, self.first - start.version))
        elif start.version == 0:
            opening = chain.Head()
        else:
            opening, read = self._backwards(records)
            records = chained(read, records)
        if (reached := chain.replay(records, opening).version) < self.last:
            raise chain.missing(self.agent_id, reached + 1)
        self.opening_state = opening.state

    def _backwards(self, records: Iterator[Record]) -> tuple[chain.Head, list[Record]]:
        """The head before the first record, and the records that had to be read for it."""
        read = []
        for record in records:
            read.append(record)
            if record.anchor:
                break
        state, anchor = chain.start(read[-1]).state, read[-1].anchor
        assert anchor is not None
        try:
            state = apply_ops(state, (op for record in reversed(read) for op in invert(record.ops)))
        except InvalidInput as error:
            message = (
                f"The records of agent {self.agent_id!r} do not lead to version {read[-1].version}. {error}"
            )
            raise BrokenChain(
                message, agent_id=self.agent_id, version=read[-1].version, problem="op"
            ) from None
        base = chain.Base(anchor.previous_version, anchor.previous_hash)
        return chain.Head(self.first - 1, read[0].prev_hash, state=state, base=base), read

    def _check_leaves(self, leaves: Sequence[Leaf]) -> None:
        pins, end = pins_of(leaves), self._held[-1]
        if wrong := self._contradicted(pins):
            message = f"Version {min(wrong)} of agent {self.agent_id!r} is not the record that was sealed."
            self._problem("seal", message, min(wrong))
        elif all(pin.version != end for pin in pins):
            message = f"No leaf holds version {end} of agent {self.agent_id!r}, the last of these records."
            self._problem("seal", message, end)

    def _check_earlier(self, leaves: Sequence[Leaf]) -> None:
        """A leaf that was added for this export says nothing of what the auditor's seal held."""
        vouched = vouched_for(leaves)
        tied = max((pin.version for pin in vouched if self._hashes[pin.version] == pin.hash), default=-1)
        reach = min(self.last, max((pin.version for pin in vouched), default=-1))
        if wrong := self._contradicted(pins_of(leaves) if tied >= reach else vouched):
            message = (
                f"Version {min(wrong)} of agent {self.agent_id!r} is not the record that your seal holds."
            )
            self._problem("displaced", message, min(wrong))
        elif reach >= self.first and tied < reach:
            message = (
                f"Your seal covers these versions of agent {self.agent_id!r}, but the export lacks the later "
                "records that would tie them to it. Ask for an export that is made with your seal."
            )
            self._problem("seal", message, max(self.first, tied + 1))
        elif reach >= self.first:
            self.earlier_version = reach

    def _contradicted(self, pins: Sequence[Pin]) -> list[int]:
        return [pin.version for pin in pins if self._hashes[pin.version] not in ("", pin.hash)]

    def _disclosure(self, leaves: Sequence[Leaf]) -> Disclosure:
        state, changed = self.opening_state, self._changed
        values = {"": state} if self.first else {}
        if type(state) is dict:
            values = {pointer.join([key]): value for key, value in state.items()}
        fields = [
            OpeningField(
                path[:PATH_LENGTH_MAX], _size(value), bool({path, ""} & changed if path else changed)
            )
            for path, value in values.items()
        ]
        return Disclosure(
            first=self.first,
            last=self.last,
            held_from=self._held[0],
            held_to=self._held[-1],
            opening_bytes=_size(state) if self.first else 0,
            opening_field_count=len(fields),
            opening_fields=sorted(fields, key=lambda each: (-each.bytes, each.path, each.changed))[
                :LISTED_MAX
            ],
            other_agents=[
                name[:PATH_LENGTH_MAX] for name in sorted(self._others - {self.agent_id})[:LISTED_MAX]
            ],
            leaves_outside=sum(not self.first <= leaf.version <= self.last for leaf in leaves),
        )

    def _problem(self, kind: str, message: str, version: int) -> None:
        self.problems.append(Problem(kind, message, self.agent_id, version))


def _size(value: Json) -> int:
    return len(jsontext.canonical(value))


def _bytes(count: int) -> str:
    return "1 byte" if count == 1 else f"{count:,} bytes"


def _versions(first: int, last: int) -> str:
    return f"Version {first}" if first == last else f"Versions {first} to {last}"
