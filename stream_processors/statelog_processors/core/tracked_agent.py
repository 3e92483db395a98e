"""All that is known of one agent. agent_format.py has its form in the snapshot table."""

from dataclasses import dataclass, field
from typing import NamedTuple

from statelog_processors.core.alerting import NEVER, OpenAlerts
from statelog_processors.core.fold import Fold
from statelog_processors.core.watch import Watch
from statelog_schemas.messages.rulings import Denial


class GivenVerdict(NamedTuple):
    # Of the record: its version, the start of its hash, and its arrival.
    version: int
    mark: str
    arrival_us: int
    denials: list[Denial]


@dataclass(slots=True)
class TrackedAgent:
    key: str
    fold: Fold = field(default_factory=Fold)
    # What the rules hold on the main line, and by a segment's name on each other line that may go on.
    watch: Watch = field(default_factory=Watch)
    side_watches: dict[str, Watch] = field(default_factory=dict)
    # These five are of the latest record that moved a state, be it on the main line or on a branch.
    agent_type: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    ended: bool = False
    imported: bool = False
    moved_us: int = 0
    # Its latest run has ended, or waits for a person.
    idle: bool = False
    # While it obeys a pause or a stop: the writer that has logged that.
    held_writer: str | None = None
    # The key of the team whose limited token last wrote to it, if any has.
    team: str = ""
    # Of the last record read, and how many were read.
    position: int = -1
    arrival_us: int = 0
    revision: int = 0
    # Since when versions have been missing, or NEVER.
    gap_since_us: int = NEVER
    # [rule key, group] for each group that may hold this agent's id.
    groups: list[list[str]] = field(default_factory=list)
    # By the key of each rule that ran out of time on this agent: when it may be tried again, and its limit.
    cut_off: dict[str, tuple[int, float]] = field(default_factory=dict)
    # The latest verdicts, by proposal.
    verdicts: dict[str, GivenVerdict] = field(default_factory=dict)
    # While its records come late: by how much, and since when that has stayed the same.
    lag: list[int] = field(default_factory=list)

    @property
    def alerts(self) -> OpenAlerts:
        """Those of the main line, and those on the agent as a whole."""
        return self.watch.alerts

    @property
    def watches(self) -> list[Watch]:
        return [self.watch, *self.side_watches.values()]

    @property
    def size_bytes(self) -> int:
        return self.fold.size_bytes

    @property
    def heard_us(self) -> int:
        fold = self.fold
        if fold.head.version < 0:
            return NEVER
        # While records wait for a state to apply to, they still show that the agent is alive.
        waiting = fold.top > fold.head.version or any(each.held for each in fold.others)
        return self.arrival_us if waiting else self.moved_us
