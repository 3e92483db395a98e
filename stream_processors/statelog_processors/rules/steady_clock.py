"""An agent's time with the jumps of its clock taken out, for rules that count within a window.

Windows use the agent's own clock, so that a backlog gives the same alerts as live traffic. But that clock
can jump a year either way, for a few records or for good. Say records are dated 10:00:01, then 10:00:02
and 10:00:03 of next year, then 10:00:04. The second has jumped, so it is placed by its arrival. The third
is placed a second after it. The fourth has come back, and stands at its own time.
"""

from dataclasses import dataclass

from statelog_processors.core.alerting import CLOCK_JUMP_US, PAUSE_US_MAX
from statelog_processors.core.rule import AgentStep


@dataclass(slots=True)
class SteadyClock:
    """The base of a rule's Memory."""

    # The latest record's own time and its arrival.
    clock_us: int = 0
    arrival_us: int = 0
    # What to add to the agent's time to undo its jumps.
    offset_us: int = 0

    @property
    def steady_us(self) -> int:
        return self.clock_us + self.offset_us

    def advance(self, step: AgentStep) -> bool:
        """Move `steady_us` on to the step's record. False if the clock has just jumped.

        The time since the last record is then a guess, and in a backlog far too short. So that record
        should count for nothing.
        """
        record, now_us = step.record, step.now_us
        if not self.clock_us:
            self.clock_us, self.arrival_us = (step.before or record).time_us, now_us
        passed_us, waited_us = record.time_us - self.clock_us, now_us - self.arrival_us
        self.clock_us, self.arrival_us = record.time_us, now_us
        if -CLOCK_JUMP_US <= passed_us <= CLOCK_JUMP_US:
            return True
        waited_us = max(0, waited_us)
        if passed_us > 0 and (passed_us <= waited_us + CLOCK_JUMP_US or record.imported):
            return True
        # If this is small, the clock has come back from an earlier jump.
        beyond_us = passed_us - self.offset_us
        if -CLOCK_JUMP_US <= beyond_us <= min(abs(self.offset_us) // 2, PAUSE_US_MAX):
            if beyond_us >= 0:
                self.offset_us = 0
                return True
        elif 0 < passed_us <= PAUSE_US_MAX and record.time_us <= now_us + CLOCK_JUMP_US:
            return True
        self.offset_us += waited_us - passed_us
        return False
