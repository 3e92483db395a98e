"""A segment: records of one agent with consecutive versions, each linked to the one before.

Most agents have one segment, from version 0 on. A gap or a second writer adds another. `rank()` says which
of them make up the main line, by the rules of `statelog_schemas.record.main_line`, which the store applies
to single records. A worker cannot keep every record's hash, so it applies them to segments.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from statelog_schemas.record import Record
from statelog_schemas.record.chain import Head
from statelog_schemas.record.main_line import is_stray

# A mark is the start of a record's hash, and stands for the record.
MARK_BYTES = 8
MARKS_MAX = 32
WRITERS_MAX = 32

# On the main line; on a branch that lost to it; or after missing versions, and not to be believed.
Standing = Literal["main", "lost", "stray"]


def mark(digest: bytes) -> bytes:
    return digest[:MARK_BYTES]


@dataclass(slots=True, eq=False)
class Segment:
    # What the rules keep their memory of this segment under.
    name: str
    first: int
    last: int
    # The mark of the record that `first` follows, and those of the versions up to `last`. Empty if unknown.
    follows: bytes = b""
    marks: bytes = b""
    # (first version, writer), oldest first. The writer is None for versions of which nothing is known.
    writers: list[tuple[int, str | None]] = field(default_factory=list)
    # The latest state that could be worked out, and the later records, which wait for one to apply to.
    head: Head | None = None
    held: list[Record] = field(default_factory=list)
    # The record at `head` is an end or a crash.
    ended: bool = False
    standing: Standing = "main"
    # The turn and the version of its latest resolve, unless a later one has overruled that.
    resolve: tuple[int, int] | None = None
    # It has lost for good, unless a resolve picks it.
    defeated: bool = False
    # A divergence was reported for it, and whether a resolve has dealt with that since.
    reported: bool = False
    settled: bool = False
    # Turns count an agent's records as they arrive. These are the turns of its first version, of its last
    # version, and of whichever record came latest.
    first_turn: int = 0
    last_turn: int = 0
    turn: int = 0

    @property
    def writer(self) -> str | None:
        return self.writers[-1][1] if self.writers else None

    @property
    def has_state(self) -> bool:
        return self.head is not None or any(record.anchor for record in self.held)

    def add(self, record: Record) -> None:
        self.last = record.version
        self.marks = self.marks[MARK_BYTES * (1 - MARKS_MAX) :] + record.hash[:MARK_BYTES]
        if not self.writers or self.writers[-1][1] != record.writer:
            self.writers = [*self.writers[1 - WRITERS_MAX :], (record.version, record.writer)]

    def leads_to(self, version: int, follows: bytes) -> bool:
        """Whether a record with this version, which follows that mark, comes right after the last."""
        return version == self.last + 1 and (not follows or self.marks[-MARK_BYTES:] in (follows, b""))

    def mark_at(self, version: int) -> bytes:
        """Empty if the version is too old, or not in this segment."""
        start = len(self.marks) - MARK_BYTES * (self.last - version + 1)
        return self.marks[start : start + MARK_BYTES] if start >= 0 else b""

    def has(self, record: Record) -> bool:
        """Whether the record was seen here before. For an old version, only its writer can tell."""
        if not self.first <= record.version <= self.last:
            return False
        if known := self.mark_at(record.version):
            return known == mark(record.hash)
        writers = (writer for first, writer in reversed(self.writers) if first <= record.version)
        return next(writers, None) in (None, record.writer)

    def take_prefix(self, earlier: "Segment") -> None:
        """Begin where `earlier` does, whose versions below `first` lead up to this segment."""
        writers = [each for each in earlier.writers if each[0] < self.first]
        if earlier.last + 1 < self.first:
            writers.append((earlier.last + 1, None))
        elif earlier.mark_at(self.first - 1) == self.follows and self.mark_at(self.first):
            kept = len(earlier.marks) - MARK_BYTES * (earlier.last + 1 - self.first)
            own = self.marks[MARK_BYTES * (self.first - self.last - 1) :]
            self.marks = (earlier.marks[:kept] + own)[-MARK_BYTES * MARKS_MAX :]
        self.writers = (writers + self.writers)[-WRITERS_MAX:]
        self.first, self.follows, self.first_turn = earlier.first, earlier.follows, earlier.first_turn


def rank(segments: list[Segment]) -> list[Segment]:
    """Set each segment's standing, and return those of the main line in order."""
    for each in segments:
        # A resolve chooses its ancestors too.
        while each.resolve and (parent := parent_of(each, segments)) and parent.standing != "main":
            each.take_prefix(parent)
    line: list[Segment] = []
    lost = [each for each in segments if each.defeated and not each.resolve]
    for each in lost:
        each.standing = "lost"
    for each in sorted(
        (each for each in segments if each not in lost),
        key=lambda it: (
            it.first,
            it.defeated or (it.resolve is not None and it.standing != "main"),
            it.first_turn,
        ),
    ):
        if line and each.first <= line[-1].last + 1 and not line[-1].leads_to(each.first, each.follows):
            if _overrules(each, line[-1], segments):
                loser = line.pop()
                each.take_prefix(loser)
                loser.standing, loser.resolve = "lost", None
                loser.defeated = loser.reported = loser.settled = True
                lost.append(loser)
                each.standing, each.defeated = "main", False
            else:
                # Only a resolve can undo a loss against the line from version 0. A segment whose own start
                # is missing may yet turn out to come after a gap.
                rooted = [other for other in (line[-1], *lost) if other.first == 0 or other.defeated]
                each.standing = "lost"
                each.defeated |= line[-1].first == 0 and _attached(each, rooted)
        elif not each.resolve and (parent := parent_of(each, lost)):
            each.standing, each.defeated = "lost", parent.defeated
        else:
            each.standing = "stray" if _is_stray(line, each) else "main"
        if each.standing != "stray":
            (line if each.standing == "main" else lost).append(each)
    return line


def _overrules(rival: Segment, holder: Segment, segments: list[Segment]) -> bool:
    """Whether a resolve in `rival` takes the main line from `holder`."""
    if rival.resolve is None:
        return False
    if holder.resolve and holder.resolve[0] > rival.resolve[0] and holder.resolve[1] >= rival.first:
        rival.resolve = None
        return False
    # It has no effect while its ancestors break off at a version that other records have.
    return _attached(rival, segments) and (parent_of(rival, [holder]) is None or _attached(holder, segments))


def _attached(segment: Segment, segments: list[Segment]) -> bool:
    version = segment.first - 1
    marks = [each.mark_at(version) for each in segments if each.first <= version <= each.last]
    return not marks or segment.follows in marks or b"" in marks


def parent_of(segment: Segment, segments: Iterable[Segment]) -> Segment | None:
    """The segment that this one branches off, if it did so recently enough to tell."""
    version = segment.first - 1
    earlier = (each for each in segments if each.first <= version)
    return next((each for each in earlier if each.mark_at(version) == segment.follows != b""), None)


def _is_stray(line: list[Segment], segment: Segment) -> bool:
    if not line or line[-1].last in (-1, segment.first - 1):
        return False
    tip, writer = line[-1], segment.writers[0][1] if segment.writers else None
    return is_stray(
        missing_versions=segment.first - tip.last - 1,
        alone=segment.first == segment.last,
        by_known_writer=any(writer == known for each in line for _, known in each.writers),
        overtaken=tip.last_turn > segment.turn and tip.writer != writer,
    )
