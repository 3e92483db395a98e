"""What the rules hold on one line of an agent's history: the main line, or a branch that lost."""

from dataclasses import dataclass, field
from typing import Any

from statelog_processors.core.alerting import CLOCK_JUMP_US, NEVER, PAUSE_US_MAX, OpenAlerts
from statelog_processors.core.rule import Rule, RuleSet
from statelog_schemas.record import Record

# Shared, since each new empty set takes 216 bytes.
NO_RULES: frozenset[str] = frozenset()


@dataclass(slots=True)
class SavedMemories:
    """Memories as their rules saved them, by rule key. A memory's version is listed unless it is 1."""

    values: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True)
class Watch:
    # From the line's latest record.
    agent_type: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    alerts: OpenAlerts = field(default_factory=dict)
    # The rules in whose scope the line is, the set that they were chosen from, and each one's memory.
    rules: list[Rule] = field(default_factory=list)
    chosen_from: RuleSet | None = None
    memories: dict[str, Any] = field(default_factory=dict)
    # Set instead of `memories` after a load or a copy, until the rules are chosen.
    saved: SavedMemories | None = None
    # The keys of the rules that must run on the next record, whatever it touches.
    unchecked: frozenset[str] = NO_RULES
    # The keys of the rules that were paused when the latest record came, and that record.
    owed: frozenset[str] = NO_RULES
    owed_record: Record | None = None
    # When the latest record arrived.
    moved_us: int = 0
    # The latest time on the agent's clock that was believed, and when it arrived.
    believed_us: int = 0
    believed_arrival_us: int = 0

    def time_of(self, record: Record, arrival_us: int) -> int:
        """The time of the line's next record, or an estimate from its arrival if its clock has jumped."""
        if self.believed_us - CLOCK_JUMP_US <= record.time_us <= arrival_us + CLOCK_JUMP_US:
            if self.alerts and record.time_us - self.believed_us > PAUSE_US_MAX and not record.imported:
                # The earlier time was the wrong one, and so are the deadlines that were set by it.
                for found in self.alerts.values():
                    found.fire_time_us = found.end_time_us = NEVER
            self.believed_us, self.believed_arrival_us = record.time_us, arrival_us
            return record.time_us
        if not self.believed_us:
            return arrival_us
        return self.believed_us + max(0, arrival_us - self.believed_arrival_us)
