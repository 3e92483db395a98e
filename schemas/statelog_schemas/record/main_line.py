"""Which of an agent's records are its main line. No I/O.

At each version the main line takes the first record, by log position, that follows from the one it
took before. A record of kind "resolve" overrules that for itself and its ancestors. After a missing
version nothing is known of the link, so any record will do that does not descend from a loser.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple


class Link(NamedTuple):
    """What matters of a record. Hashes are hexadecimal."""

    version: int
    hash: str
    prev_hash: str
    resolves: bool = False
    time_us: int = 0


class Fork(NamedTuple):
    """A version at which a losing branch leaves the main line."""

    version: int
    # That of the second record to claim the version.
    time_us: int
    resolved_by: Link | None


@dataclass
class MainLine:
    tip: Link | None = None
    off: list[Link] = field(default_factory=list)
    forks: list[Fork] = field(default_factory=list)


def main_line(links: Iterable[Link]) -> MainLine:
    """`links` are one agent's records with a true hash, in log order. Repeats are ignored."""
    distinct = {link.hash: link for link in links}
    pins = _pins(distinct)
    claims: dict[int, list[Link]] = defaultdict(list)
    for link in distinct.values():
        claims[link.version].append(link)

    line = MainLine()
    lost: set[str] = set()
    for version in sorted(claims):
        rivals = claims[version]
        pinned, resolver = pins.get(version, (None, None))
        if pinned is not None:
            fitting = [link for link in rivals if link.hash == pinned]
        elif line.tip is not None and line.tip.version == version - 1:
            fitting = [link for link in rivals if link.prev_hash == line.tip.hash]
        else:
            fitting = [link for link in rivals if link.prev_hash not in lost]
        if fitting:
            line.tip = fitting[0]
        losers = [link for link in rivals if link is not line.tip]
        if len(rivals) > 1 and sum(link.prev_hash not in lost for link in rivals) > 1:
            line.forks.append(Fork(version, rivals[1].time_us, resolver))
        line.off += losers
        lost.update(link.hash for link in losers)
    return line


def _pins(links: dict[str, Link]) -> dict[int, tuple[str, Link]]:
    """For each version that a resolve decides, the chosen hash and that resolve. A later resolve wins."""
    pins: dict[int, tuple[str, Link]] = {}
    for resolve in reversed([link for link in links.values() if link.resolves]):
        chosen = {}
        version, wanted = resolve.version, resolve.hash
        while version >= 0 and version not in pins:
            chosen[version] = (wanted, resolve)
            if (link := links.get(wanted)) is None or link.version != version:
                break
            version, wanted = version - 1, link.prev_hash
        if version not in pins or pins[version][0] == wanted:
            pins.update(chosen)
    return pins
