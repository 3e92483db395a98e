"""Works out one agent's states from records that come twice, late, damaged or from several writers.

The fold sorts records into segments (see segment.py), and keeps a state for each that it can. A state moves
only by a record that links to it, or by an anchor. The *head* is the latest state on the main line, and is
what the snapshot shows. A losing branch has a state of its own, since its writer is still acting.

Say w1 has written versions 0 to 5, an operator writes 6, and w1 then writes its own 6 and 7. The operator's
record extends the first segment. Those of w1 make a second, which has lost, and goes on from version 5.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from statelog_processors.core.rewinding import HANDOVER_BYTES_MAX, HANDOVERS_MAX, Handover, RecentOps
from statelog_processors.core.segment import MARK_BYTES, Segment, mark, parent_of, rank
from statelog_schemas.errors import BrokenChain
from statelog_schemas.limits import STATE_BYTES_MAX
from statelog_schemas.record import Record, chain
from statelog_schemas.record.chain import Head

REMEMBERED_MAX = 32
# Past these, waiting records are dropped, and their segment gets a state again at its next anchor.
HELD_RECORDS_MAX = 1000
HELD_BYTES_MAX = 8 * 1024 * 1024
# The states beside the head. Past these, that of the segment which has been quiet longest is dropped.
SIDE_STATES_MAX = 8
SIDE_BYTES_MAX = STATE_BYTES_MAX


class Applied(NamedTuple):
    """A record moved the state of a segment. `before` is None when the state jumped to an anchor."""

    record: Record
    before: Head | None
    segment: Segment


class Diverged(NamedTuple):
    version: int


class Damaged(NamedTuple):
    version: int
    error: BrokenChain


class Repeated(NamedTuple):
    version: int


class HandedOver(NamedTuple):
    """The head's writer is about to be followed by another. If it writes on, its segment gets this name."""

    name: str


class Switched(NamedTuple):
    """The head now belongs to another segment than the one with this name."""

    former: str


Outcome = Applied | Diverged | Damaged | Repeated | HandedOver | Switched


def _unborn() -> Segment:
    return Segment("", 0, -1, marks=bytes(MARK_BYTES), head=Head())


@dataclass(slots=True)
class Fold:
    # The segment that has the head, and all the others.
    main: Segment = field(default_factory=_unborn)
    others: list[Segment] = field(default_factory=list)
    recent_ops: RecentOps = field(default_factory=RecentOps)
    handovers: list[Handover] = field(default_factory=list)
    # The versions that came damaged, which are reported as that and not as missing.
    damaged: list[int] = field(default_factory=list)
    # Versions up to this one no longer count as missing.
    excused: int = -1
    # The first and last of each range of missing versions, and the last version of the main line.
    missing: list[tuple[int, int]] = field(default_factory=list)
    top: int = -1
    # Counts the records that were added to a segment.
    turn: int = 0

    @property
    def head(self) -> Head:
        assert self.main.head is not None
        return self.main.head

    @property
    def size_bytes(self) -> int:
        size = self.head.state_bytes + sum(each.head.state_bytes for each in self.handovers if each.head)
        size += sum(each.head.state_bytes for each in self.others if each.head)
        return size + sum(weight(record) for each in (self.main, *self.others) for record in each.held)

    def followed(self) -> set[str]:
        """The names under which records may yet be applied, beside that of `main`."""
        return {each.name for each in self.others if each.head} | {each.name for each in self.handovers}

    def accept(self, record: Record) -> Iterator[Outcome]:
        """Take a record. While an Applied is being handled, its segment's head is the one after it."""
        main, head, version = self.main, self.head, record.version
        follows_head = record.prev_hash == head.hash and version == head.version + 1 == main.last + 1
        try:
            if not follows_head or record.kind == "resolve":
                after = None
                (chain.start if _is_resolve(record) else chain.checked)(record)
            else:
                after = _advanced(head, record)
        except BrokenChain as error:
            if head.version < version <= self.top + 1 and version not in self.damaged:
                self.damaged = [*self.damaged[1 - REMEMBERED_MAX :], version]
                self.find_missing()
            yield Damaged(version, error)
            return
        if after is None:
            yield from self._place(record)
            return
        if record.writer != main.writer:
            yield from self._hand_over()
        main.add(record)
        main.turn = main.last_turn = self.turn = self.turn + 1
        self._move(main, record, after)
        yield Applied(record, head, main)
        if self.missing or self.damaged or (self.others and self._awaited(version)):
            yield from self._settle(main, record)
        elif version > self.top:
            self.top = version

    def excuse_holes(self) -> None:
        """Stop counting the versions below the head as missing."""
        self.excused = self.head.version
        self.find_missing()

    def _awaited(self, version: int) -> bool:
        """Whether the head's move to this version may change the standing of another segment."""
        return any(
            not each.reported if each.standing == "lost" else each.first >= version for each in self.others
        )

    def _place(self, record: Record) -> Iterator[Outcome]:
        """Add a sound record that does not simply follow the head to its segment, or begin one."""
        version, follows, known = record.version, mark(record.prev_hash), (self.main, *self.others)
        if any(each.has(record) for each in known):
            yield Repeated(version)
            return
        segment = next((each for each in known if each.leads_to(version, follows)), None)
        self.turn += 1
        if segment is None:
            segment = Segment(mark(record.hash).hex(), version, version, follows, first_turn=self.turn)
            segment.standing = "stray"  # Until it is ranked.
            self.others.append(segment)
        segment.add(record)
        segment.held.append(record)
        segment.last_turn = self.turn
        ancestor: Segment | None = segment
        while ancestor is not None:
            ancestor.turn, ancestor = self.turn, parent_of(ancestor, known)
        if _is_resolve(record):
            segment.resolve = self.turn, version
        elif segment.settled:
            segment.settled = False
            yield Diverged(version)
        yield from self._settle(segment, record)

    def _settle(self, extended: Segment, record: Record) -> Iterator[Outcome]:
        """After a segment has got a record: rank all segments anew, and move the states that can move."""
        while later := next((each for each in (self.main, *self.others) if _continues(extended, each)), None):
            yield from self._join(extended, later)
        segments = [self.main, *self.others]
        line = rank(segments)
        for each in segments:
            if each.standing == "lost" and not each.reported:
                yield from self._report_loss(each, record)
        leader = next((each for each in reversed(line) if each.has_state), self.main)
        yield from self._lead_with(leader)
        for each in segments:
            if each.standing != "stray":
                yield from self._apply_held(each)
        self._shed(line)
        self.find_missing()

    def _join(self, earlier: Segment, later: Segment) -> Iterator[Outcome]:
        """A gap has filled, so `earlier` takes in the segment after it."""
        if earlier.head is not None:
            yield from self._apply_held(earlier)
        if later.head is not None and (earlier is self.main or later is self.main):
            yield from self._lead_with(later)
        if later.head is not None:
            earlier.name, earlier.head, earlier.ended, earlier.held = later.name, later.head, later.ended, []
        later.take_prefix(earlier)
        earlier.last_turn = later.last_turn
        earlier.last, earlier.marks, earlier.writers = later.last, later.marks, later.writers
        earlier.held += later.held
        earlier.resolve = max(earlier.resolve or (), later.resolve or ()) or None
        earlier.reported = earlier.standing == "lost" and (earlier.reported or later.reported)
        if later is self.main:
            self.main, later = earlier, earlier
        self.others.remove(later)

    def _report_loss(self, loser: Segment, record: Record) -> Iterator[Outcome]:
        claimed = any(
            each.first <= loser.first <= each.last for each in (self.main, *self.others) if each is not loser
        )
        if not claimed and record.version < loser.first and loser.head is None:
            return  # A stray that the main line has reached. It diverges once the line takes its version.
        loser.reported = True
        if loser.head is None and loser.held and loser.held[0].version == loser.first:
            self._find_start(loser, loser.held[0])
        if any(
            each is not loser and each.reported and not each.settled and each.writer == loser.writer
            for each in self.others
            if each.standing == "lost" and each.last < loser.first
        ):
            return  # The same branch, after a gap in it.
        if claimed:
            yield Diverged(loser.first)
        else:
            yield Damaged(loser.first, chain.unlinked(replace(record, version=loser.first)))

    def _find_start(self, loser: Segment, first: Record) -> None:
        """Give a new branch the state that it left the main line from, if that can still be had."""
        if handover := next((each for each in self.handovers if each.hash == first.prev_hash), None):
            loser.head = handover.head
            if handover.writer == first.writer:
                loser.name = handover.name
                self.handovers.remove(handover)
        if loser.head is None and self.main.mark_at(loser.first - 1) == loser.follows:
            loser.head = self.recent_ops.rewind(self.head, loser.first - 1, first.prev_hash)

    def _lead_with(self, leader: Segment) -> Iterator[Outcome]:
        if leader is self.main:
            return
        while leader.head is None:
            # An anchor may turn out to be damaged, so the head stays where it is until one is read.
            anchored = next((each for each in leader.held if each.anchor), None)
            if anchored is None:
                return
            try:
                chain.start(anchored)
                break
            except BrokenChain as error:
                leader.held.remove(anchored)
                yield Damaged(anchored.version, error)
        former, self.main, self.recent_ops = self.main, leader, RecentOps()
        self.others = [former, *(each for each in self.others if each is not leader)]
        self.excused = min(self.excused, leader.last)
        yield Switched(former.name)

    def _apply_held(self, segment: Segment) -> Iterator[Outcome]:
        """Apply what follows the segment's state. Where nothing does, jump to the next anchor."""
        held = segment.held
        while held:
            head = segment.head
            if head is None or held[0].version != head.version + 1:
                if (start := next((at for at, each in enumerate(held) if each.anchor), None)) is None:
                    return
                head = None
                del held[:start]
            record = held.pop(0)
            try:
                after = (
                    chain.start(record) if head is None or _is_resolve(record) else _advanced(head, record)
                )
            except BrokenChain as error:
                yield Damaged(record.version, error)
                continue
            if segment is self.main and head is None:
                self.recent_ops = RecentOps()
            if segment is self.main and _is_resolve(record):
                for each in self.others:
                    each.settled = each.standing == "lost"
            if segment is self.main and head is not None:
                yield from self._hand_over(record)
            self._move(segment, record, after)
            yield Applied(record, head, segment)

    def _hand_over(self, held: Record | None = None) -> Iterator[HandedOver]:
        """Called before the head moves: by another writer's record, or else by one that was held."""
        main, head = self.main, self.head
        writer = next((name for first, name in reversed(main.writers) if first <= head.version), None)
        if head.version >= 0 and not main.ended and (held is None or held.writer != writer):
            kept = head if head.state_bytes <= HANDOVER_BYTES_MAX else None
            handover = Handover(f"{mark(head.hash).hex()}+", writer, head.hash, kept)
            self.handovers = [*self.handovers[1 - HANDOVERS_MAX :], handover]
            yield HandedOver(handover.name)

    def _move(self, segment: Segment, record: Record, head: Head) -> None:
        segment.head, segment.ended = head, record.kind in ("end", "crash")
        if segment is self.main:
            self.recent_ops.add(record.ops, 0 if segment.ended else head.state_bytes)

    def _shed(self, line: list[Segment]) -> None:
        """Keep within the bounds on segments, states and held records."""
        while len(self.others) > REMEMBERED_MAX:
            if len(line) > REMEMBERED_MAX // 2 and line[1] is not self.main is not line[2]:
                line[2].take_prefix(line[1])  # The hole between the two is forgotten.
                dropped = line.pop(1)
            elif off := [each for each in self.others if each.standing != "main"]:
                dropped = min(off, key=lambda each: (each.head is not None, each.turn))
            else:
                line[-1].take_prefix(dropped := next(each for each in line[-2::-1] if each is not self.main))
                line.remove(dropped)
            self.others.remove(dropped)
        by_worth = sorted(self.others, key=lambda each: (each.standing != "stray", each.turn), reverse=True)
        states = state_bytes = 0
        for each in by_worth:
            if each.head is not None and each.head.version >= 0:
                states, state_bytes = states + 1, state_bytes + each.head.state_bytes
                if states > SIDE_STATES_MAX or state_bytes > SIDE_BYTES_MAX:
                    each.head = None
        records = held_bytes = 0
        for each in sorted((self.main, *by_worth), key=lambda each: each.standing != "main"):
            for place, record in enumerate(each.held):
                if records >= HELD_RECORDS_MAX or held_bytes + (size := weight(record)) > HELD_BYTES_MAX:
                    del each.held[place:]
                    break
                records, held_bytes = records + 1, held_bytes + size

    def find_missing(self) -> None:
        self.damaged = [version for version in self.damaged if version > self.head.version - REMEMBERED_MAX]
        arrived = [(each.first, each.last) for each in (self.main, *self.others) if each.standing == "main"]
        self.top, self.missing = -1, []
        for first, last in sorted(arrived + [(version, version) for version in self.damaged]):
            if first - 1 > max(self.top, self.excused):
                self.missing.append((self.top + 1, first - 1))
            self.top = max(self.top, last)


def weight(record: Record) -> int:
    """About how many bytes a record takes."""
    size = 200 + len(record.intent) + (len(record.anchor.state) if record.anchor else 0)
    if record.cause or record.ext or record.tags:
        size += sum(map(len, (*(record.cause or ()), *record.ext.values(), *record.tags.values())))
    for _, path, old, new in record.ops:
        size += len(path) + len(old) + len(new)
    return size


def _is_resolve(record: Record) -> bool:
    return record.kind == "resolve" and record.anchor is not None


def _continues(earlier: Segment, later: Segment) -> bool:
    return earlier is not later and bool(later.follows) and earlier.leads_to(later.first, later.follows)


def _advanced(head: Head, record: Record) -> Head:
    if record.anchor is not None and head.base.version < 0 <= head.version:
        # This head was rebuilt, and does not know the anchor before it.
        known = replace(head.base, version=record.anchor.previous_version, hash=record.anchor.previous_hash)
        head = replace(head, base=known)
    return chain.advance(head, record)
