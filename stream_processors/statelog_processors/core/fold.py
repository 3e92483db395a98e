"""Follows one agent's main line through records that come twice, late, damaged or from two writers.

The head moves only by a record that links to it, or by an anchor: past a gap, past damage, or on
a resolve. A record of a losing branch never moves it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from statelog_schemas.errors import BrokenChain
from statelog_schemas.record import Record, chain, record_hash
from statelog_schemas.record.chain import Head

MARK_BYTES = 8
RECENT_VERSIONS = 16
REMEMBERED_MAX = 32
# Past these, records behind a gap are dropped, and the line heals at the next anchor.
HELD_RECORDS_MAX = 1000
HELD_BYTES_MAX = 8 * 1024 * 1024


class Applied(NamedTuple):
    """The head moved. `before` is None when it jumped to an anchor."""

    record: Record
    before: Head | None


class Diverged(NamedTuple):
    record: Record


class Damaged(NamedTuple):
    record: Record
    error: BrokenChain


class Repeated(NamedTuple):
    record: Record


Outcome = Applied | Diverged | Damaged | Repeated


@dataclass(slots=True)
class Branch:
    """A line that lost, from its first version to the last one seen."""

    writer: str
    first: int
    last: int
    tip: str
    # A resolve has dealt with it, so one more record on it is a new divergence.
    settled: bool = False


@dataclass(slots=True)
class Fold:
    head: Head = field(default_factory=Head)
    # The highest version that seems to be on the main line.
    top: int = -1
    # The start of the hash of each of the last versions, up to the head.
    recent: bytes = b""
    # [first version, writer], oldest first. The writer is None for versions that were jumped over.
    writers: list[tuple[int, str | None]] = field(default_factory=list)
    # [first, last] of each run of versions below `top` that has not arrived.
    missing: list[tuple[int, int]] = field(default_factory=list)
    held: dict[int, Record] = field(default_factory=dict)
    held_bytes: int = 0
    branches: list[Branch] = field(default_factory=list)
    resolves: list[str] = field(default_factory=list)

    def accept(self, record: Record) -> Iterator[Outcome]:
        """Take a record. While an Applied is being handled, `head` is the one after its record."""
        if (outcome := self._place(record)) is not None:
            yield outcome
        while self.held and (waiting := self.held.pop(self.head.version + 1, None)):
            self.held_bytes -= weight(waiting)
            if (outcome := self._place(waiting)) is not None:
                yield outcome

    def _place(self, record: Record) -> Outcome | None:
        head = self.head
        try:
            if record.kind == "resolve" and record.anchor is not None:
                return self._resolve(record)
            if record.version == head.version + 1 and record.prev_hash == head.hash:
                self._move(record, chain.advance(head, record))
                return Applied(record, head)
            if record_hash(record) != record.hash:
                chain.start(record)  # Raises, with the words that every reader uses for a wrong hash.
            return self._place_out_of_turn(record)
        except BrokenChain as error:
            if record.version <= self.top + 1:
                self._note(record.version)
            return Damaged(record, error)

    def _place_out_of_turn(self, record: Record) -> Outcome | None:
        version, head = record.version, self.head
        known = self._mark_at(version)
        if known == record.hash[:MARK_BYTES]:
            return Repeated(record)
        if (branch := self._branch_of(record)) is not None:
            return self._extend(branch, record)
        if known or (version <= head.version and self._writer_at(version) not in (None, record.writer)):
            _remember(self.branches, Branch(record.writer, version, version, _mark(record.hash)))
            return Diverged(record)
        if version <= head.version:
            return None if self._note(version) else Repeated(record)
        if version == head.version + 1:
            chain.advance(head, record)  # Raises: it does not link.
        if record.anchor is not None:
            self._jump(record)
            return Applied(record, None)
        self._note(version)
        if len(self.held) < HELD_RECORDS_MAX and self.held_bytes + weight(record) <= HELD_BYTES_MAX:
            self.hold(record)
        return None

    def hold(self, record: Record) -> None:
        self.held[record.version] = record
        self.held_bytes += weight(record)

    def _move(self, record: Record, head: Head) -> None:
        self.head = head
        self.recent = self.recent[MARK_BYTES * (1 - RECENT_VERSIONS) :] + record.hash[:MARK_BYTES]
        if not self.writers or self.writers[-1][1] != record.writer:
            _remember(self.writers, (record.version, record.writer))
        self._note(record.version)

    def _jump(self, record: Record) -> None:
        head = chain.start(record)
        _remember(self.writers, (self.head.version + 1, None))
        self.recent = b""
        self.held = {version: each for version, each in self.held.items() if version > record.version}
        self.held_bytes = sum(map(weight, self.held.values()))
        self._move(record, head)

    def _resolve(self, record: Record) -> Outcome:
        head, before = chain.start(record), self.head
        if _mark(record.hash) in self.resolves:
            return Repeated(record)
        _remember(self.resolves, _mark(record.hash))
        if record.prev_hash != before.hash:
            if self.writers:
                loser = self.writers[-1][1] or ""
                _remember(self.branches, Branch(loser, 0, before.version, _mark(before.hash)))
            self.branches = [each for each in self.branches if each.tip != _mark(record.prev_hash)]
            self.recent, self.writers, self.missing, self.held, self.held_bytes = b"", [], [], {}, 0
            self.top = record.version
        for branch in self.branches:
            branch.settled = True
        self._move(record, head)
        return Applied(record, before if record.prev_hash == before.hash else None)

    def _branch_of(self, record: Record) -> Branch | None:
        main_writer = self.writers[-1][1] if self.writers else None
        for branch in self.branches:
            if branch.tip == _mark(record.prev_hash):
                return branch
            if (
                branch.writer == record.writer
                and record.version >= branch.first
                # A copied process writes both lines under one name. Only hashes tell its new records apart.
                and (record.writer != main_writer or record.version <= branch.last)
            ):
                return branch
        return None

    def _extend(self, branch: Branch, record: Record) -> Outcome | None:
        if record.version <= branch.last:
            return Repeated(record)
        branch.writer, branch.last, branch.tip = record.writer, record.version, _mark(record.hash)
        was_settled, branch.settled = branch.settled, False
        return Diverged(record) if was_settled else None

    def _mark_at(self, version: int) -> bytes:
        """The start of the main line's hash at a version, or nothing if it is not known."""
        if version > self.head.version:
            return self.held[version].hash[:MARK_BYTES] if version in self.held else b""
        start = len(self.recent) - MARK_BYTES * (self.head.version - version + 1)
        return self.recent[start : start + MARK_BYTES] if start >= 0 else b""

    def _writer_at(self, version: int) -> str | None:
        return next((writer for first, writer in reversed(self.writers) if first <= version), None)

    def _note(self, version: int) -> bool:
        """Count a version as arrived. True if it had not been."""
        if version > self.top:
            if version > self.top + 1 and len(self.missing) < HELD_RECORDS_MAX:
                self.missing.append((self.top + 1, version - 1))
            self.top = version
            return True
        for index, (first, last) in enumerate(self.missing):
            if first <= version <= last:
                rest = [(first, version - 1), (version + 1, last)]
                self.missing[index : index + 1] = [run for run in rest if run[0] <= run[1]]
                del self.missing[HELD_RECORDS_MAX:]
                return True
        return False


def weight(record: Record) -> int:
    """About how many bytes a record without an anchor takes."""
    texts = (record.intent, *(record.cause or ()), *record.ext.values(), *record.tags.values())
    return 200 + sum(map(len, texts)) + sum(len(op.path) + len(op.old) + len(op.new) for op in record.ops)


def _mark(digest: bytes) -> str:
    return digest[:MARK_BYTES].hex()


def _remember(items: list, item: object) -> None:  # type: ignore[type-arg]
    items.append(item)
    del items[:-REMEMBERED_MAX]
