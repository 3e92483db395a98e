"""When a rule's action may be taken. The rules only ask for a pause or a stop, and the server gives it.

An alert gets one directive at most. So after a release only a new alert can hold the agent again, and a
release marks each open alert: the next offence then ends that alert, and opens another.
"""

from dataclasses import dataclass
from typing import Any, Literal

from statelog_schemas.messages.alerts import RuleAction
from statelog_schemas.messages.rulings import TargetKind
from statelog_schemas.record import Record

_SECOND_US = 1_000_000
# A record that took longer than this to reach the rules is part of a backlog or a replay.
BACKLOG_US = 300 * _SECOND_US
# A clock that is behind looks like a backlog, but its lag stays within the first for as long as the second.
LAG_JITTER_US, LAG_STEADY_US = 5 * _SECOND_US, 10 * _SECOND_US
# An open alert that is broken again asks again after this long, in case its order was not carried out.
ASK_AGAIN_US = 30 * _SECOND_US

# Why an alert orders nothing.
IMPORTED = "Imported records order nothing."
BACKLOG = "The record reached the rules more than 5 minutes late, and a backlog orders nothing."
OBEYING = "The record only carries out a directive."
NO_TARGET = "The alert names no single agent."


@dataclass(frozen=True, slots=True)
class ActionSetting:
    """What a rule does beside alerting. It may hold `limit` targets within `limit_us`, or any number if 0."""

    name: RuleAction = ""
    limit: int = 0
    limit_us: int = 0
    target_kind: TargetKind = "agent"

    @property
    def holds(self) -> bool:
        return self.name in ("pause", "stop")

    def spelled(self) -> str:
        if not self.holds:
            return self.name
        limit = f"at most {self.limit:,} in {self.limit_us / _SECOND_US:,g} s" if self.limit else "no limit"
        return f"{self.name} the {self.target_kind} ({limit})"

    def fields(self) -> dict[str, Any]:
        """Those of an alert."""
        return {"action": self.name, "action_limit": self.limit, "action_limit_us": self.limit_us}


def directive_in(record: Record) -> Literal["", "release", "other"]:
    """Whether the record says that its agent obeys a directive. A release that it refused frees nobody."""
    if record.cause is None or record.cause.kind != "directive":
        return ""
    return "release" if record.cause.name == "release" and not record.cause.error else "other"


def follow_lag(lag: list[int], time_us: int, arrival_us: int) -> bool:
    """Whether a record is part of a backlog. `lag` keeps an agent's long lag, and since when it has held."""
    if (lag_us := arrival_us - time_us) <= BACKLOG_US:
        lag.clear()
        return False
    if not lag or abs(lag_us - lag[0]) > LAG_JITTER_US:
        lag[:] = lag_us, arrival_us
    return arrival_us - lag[1] < LAG_STEADY_US
