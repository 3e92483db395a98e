"""Which of an agent's records are its main line: the one history that reads return. No I/O.

Three things decide, and each overrules the next:

1. Seals. A record that was sealed on the main line stays there, with all its ancestors.
2. Resolves. A record of kind "resolve" chooses itself and its ancestors. The latest one wins.
3. Order. At each version the line takes the first record, by log position, that follows from the one
   it took before.

After missing versions no link can be checked. The line then goes on with the next records, unless they
are strays: see is_stray().
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# No outage loses more versions of one agent than this, so a record that far ahead is a stray.
GAP_VERSIONS_MAX = 1_000_000


class Link(NamedTuple):
    """What matters of a record. Hashes are hexadecimal."""

    version: int
    hash: str
    prev_hash: str
    resolves: bool = False
    time_us: int = 0
    writer: str = ""


class Pin(NamedTuple):
    """A record that a seal holds on the main line."""

    version: int
    hash: str


class Fork(NamedTuple):
    """A version at which records that are off the main line begin."""

    version: int
    # That of the second record to claim the version, if there are two.
    time_us: int
    # The first resolve on the main line that was logged after all of them.
    resolved_by: Link | None
    # "divergence": several records claim the version. "link": its one record does not follow from the
    # version before. "stray": they come after missing versions, and are no part of the line.
    kind: Literal["divergence", "link", "stray"] = "divergence"


@dataclass
class MainLine:
    # Both in order of version. The line may have gaps.
    on: list[Link] = field(default_factory=list)
    off: list[Link] = field(default_factory=list)
    forks: list[Fork] = field(default_factory=list)
    # By hash, for each record that is off the line: the version at which its branch begins.
    branch_start: dict[str, int] = field(default_factory=dict)
    # Resolves that had no effect, because they would have displaced sealed records.
    refused: list[Link] = field(default_factory=list)

    @property
    def tip(self) -> Link | None:
        return self.on[-1] if self.on else None

    def branch_tips(self) -> list[Link]:
        """The records off the line that no other follows."""
        followed = {link.prev_hash for link in self.off}
        return [link for link in self.off if link.hash not in followed]


def is_stray(missing_versions: int, alone: bool, by_known_writer: bool, overtaken: bool) -> bool:
    """Whether linked records that come after missing versions are to be set aside.

    `alone` says that there is just one, and `by_known_writer` that its writer has written on the line.
    `overtaken` says that another writer extended the line after the last of them had arrived.
    """
    return missing_versions > GAP_VERSIONS_MAX or (alone and not by_known_writer) or overtaken


def main_line(links: Iterable[Link], pins: Sequence[Pin] = (), writers: Collection[str] = ()) -> MainLine:
    """`links` are one agent's records with a true hash, in log order. Repeats are ignored.

    `pins` are oldest first. A caller that leaves out an undisputed start of the line names its `writers`.
    """
    records = _Records(links)
    sealed: dict[int, str] = {}
    for pin in reversed(pins):
        records.choose(pin.version, pin.hash, sealed)
    line = records.line(sealed, sealed, writers)
    strays = {fork.version for fork in line.forks if fork.kind == "stray"}
    chosen, refused = dict(sealed), []
    for link in reversed(records.by_hash.values()):
        if not link.resolves or line.branch_start.get(link.hash) in strays:
            continue
        if not records.choose(link.version, link.hash, chosen, whole=True) and records.contradicts(
            link, sealed
        ):
            refused.append(link)
    if len(chosen) > len(sealed):
        line = records.line(chosen, sealed, writers)
    line.refused = refused[::-1]
    return line


class _Records:
    def __init__(self, links: Iterable[Link]) -> None:
        self.by_hash = {link.hash: link for link in links}
        self._order = {digest: place for place, digest in enumerate(self.by_hash)}
        self._claims: dict[int, list[Link]] = defaultdict(list)
        for link in self.by_hash.values():
            self._claims[link.version].append(link)
        # By hash, for each record that others follow: the log position of the last of those to arrive.
        self._last_follower: dict[str, int] = {}
        for link in sorted(self.by_hash.values(), reverse=True):
            arrived = max(self._order[link.hash], self._last_follower.get(link.hash, -1))
            self._last_follower[link.prev_hash] = max(arrived, self._last_follower.get(link.prev_hash, -1))

    def choose(self, version: int, digest: str, chosen: dict[int, str], whole: bool = False) -> bool:
        """Add a record and its ancestors to `chosen`, unless one of their versions is another's there.

        With `whole`, also refuse a record whose ancestors break off where other records are stored.
        """
        ancestry, met = self._ancestry(version, digest, chosen)
        if not met:
            return False
        if whole and ancestry and not self._is_stored(lowest := min(ancestry), ancestry[lowest]):
            if lowest in self._claims:
                return False
            del ancestry[lowest]
        chosen.update(ancestry)
        return True

    def contradicts(self, link: Link, chosen: dict[int, str]) -> bool:
        return not self._ancestry(link.version, link.hash, chosen)[1]

    def line(self, chosen: dict[int, str], sealed: dict[int, str], writers: Collection[str]) -> MainLine:
        line, known = MainLine(), set(writers)
        starts: list[tuple[list[Link], bool, bool]] = []
        for version in sorted(self._claims):
            rivals, tip = self._claims[version], line.tip
            fitting = [link for link in rivals if link.prev_hash not in line.branch_start]
            after_gap = tip is not None and tip.version < version - 1
            beginning = list(fitting)
            if tip is not None and not after_gap and version not in chosen:
                fitting = [link for link in fitting if link.prev_hash == tip.hash]
            elif tip is not None and after_gap and version not in sealed:
                fitting = [link for link in fitting if not self._is_stray(link, tip, known)]
            if version in chosen:
                among = rivals if version in sealed else fitting
                fitting = [link for link in among if link.hash == chosen[version]]
            if fitting:
                line.on.append(fitting[0])
                known.add(fitting[0].writer)
            for link in rivals:
                if link is not line.tip:
                    line.off.append(link)
                    line.branch_start[link.hash] = line.branch_start.get(link.prev_hash, version)
            if any(link is not line.tip for link in beginning):
                starts.append((beginning, bool(fitting), after_gap))
        resolves = sorted(
            (link for link in line.on if link.resolves), key=lambda link: self._order[link.hash]
        )
        line.forks = [self._fork(*start, resolves) for start in starts]
        return line

    def _fork(self, claims: list[Link], has_winner: bool, after_gap: bool, resolves: list[Link]) -> Fork:
        complete = max(self._order[link.hash] for link in claims)
        resolver = next((link for link in resolves if self._order[link.hash] >= complete), None)
        fork = Fork(claims[0].version, claims[:2][-1].time_us, resolver)
        if after_gap and not has_winner:
            return fork._replace(kind="stray")
        return fork if has_winner or len(claims) > 1 else fork._replace(kind="link")

    def _is_stray(self, link: Link, tip: Link, known_writers: set[str]) -> bool:
        last_arrival = max(self._order[link.hash], self._last_follower.get(link.hash, -1))
        return is_stray(
            missing_versions=link.version - tip.version - 1,
            alone=link.hash not in self._last_follower,
            by_known_writer=link.writer in known_writers,
            overtaken=self._order[tip.hash] > last_arrival and tip.writer != link.writer,
        )

    def _ancestry(self, version: int, digest: str, chosen: dict[int, str]) -> tuple[dict[int, str], bool]:
        """The hashes back to a version in `chosen` or to one not stored, and whether they fit `chosen`."""
        ancestry = {}
        while version >= 0 and version not in chosen:
            ancestry[version] = digest
            if not self._is_stored(version, digest):
                return ancestry, True
            version, digest = version - 1, self.by_hash[digest].prev_hash
        return ancestry, chosen.get(version, digest) == digest

    def _is_stored(self, version: int, digest: str) -> bool:
        return digest in self.by_hash and self.by_hash[digest].version == version
