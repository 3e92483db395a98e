"""Rules on the size of a change and of a state."""

from dataclasses import dataclass, field

from statelog_processors.core.alerting import LINGER_US
from statelog_processors.core.rule import AgentStep, Rule
from statelog_processors.rules.kinds.timing import seconds
from statelog_processors.rules.source import Source
from statelog_processors.rules.steady_clock import SteadyClock
from statelog_schemas.state import jsontext


class LargeDelta(Rule):
    kind = "large_delta"
    HISTORY_MIN = 10
    HISTORY_MAX = 100

    @dataclass(slots=True)
    class Memory:
        count: int = 0
        mean: float = 0.0

    def __init__(self, settings: Source) -> None:
        fields = settings.fields(optional=["above", "factor", "at_least"])
        if "above" in fields and len(fields) > 1:
            raise settings.mistake('give either "above", or "factor" and "at_least"')
        self.above = fields["above"].size_bytes() if "above" in fields else None
        self.factor = fields["factor"].number(1) if "factor" in fields else 20
        self.at_least = fields["at_least"].size_bytes() if "at_least" in fields else 64 * 1024

    def after_release(self, memory: Memory) -> Memory:
        return memory  # What is usual for the agent is still so.

    def on_record(self, step: AgentStep, memory: Memory) -> None:
        record = step.record
        if not record.ops:
            return
        size = 0
        for _, _, old, new in record.ops:
            text = old + new
            size += len(text) if text.isascii() else len(text.encode())
        usual = memory.mean
        if self.above is not None:
            large = size > self.above
        elif record.kind != "mutate":
            return  # A rollback or a migration is as large as what it takes back or converts.
        else:
            large = size >= self.at_least and memory.count >= self.HISTORY_MIN and size > self.factor * usual
            if memory.count < self.HISTORY_MAX:
                memory.count += 1
            memory.mean += (size - usual) / memory.count
        if large:
            limit = f"{round(usual):,} are usual" if self.above is None else f"the limit is {self.above:,}"
            step.violate(
                f"One change has {size:,} bytes; {limit}.",
                {"bytes": size} | ({"usual": round(usual)} if self.above is None else {"above": self.above}),
                path=max(record.ops, key=lambda op: len(op.old) + len(op.new)).path[:1000],
                lasts_us=LINGER_US,
            )
        elif step.alerts:
            step.clear()


class Growth(Rule):
    kind = "growth"
    SLOTS = 20

    @dataclass(slots=True)
    class Memory(SteadyClock):
        # [time, smallest size] for each slot of the window.
        lows: list[list[int]] = field(default_factory=list)

    def __init__(self, settings: Source) -> None:
        fields = settings.fields("above", optional=["per"])
        self.above = fields["above"].size_bytes()
        self.per_us = fields["per"].duration_us() if "per" in fields else 0

    def on_record(self, step: AgentStep, memory: Memory) -> None:
        size = step.head.state_bytes
        if self.per_us and step.record.time_unknown:
            return
        if self.per_us and not memory.advance(step):
            for slot in memory.lows:
                slot[1] += max(0, size - (step.before or step.head).state_bytes)
            return
        low = self._low(step, memory) if self.per_us else 0
        if size - low > self.above and not step.is_open():
            size = jsontext.size(step.head.state)  # The running figure errs on the high side.
        if size - low <= self.above:
            (step.ease if self.per_us else step.clear)()
        elif self.per_us:
            step.violate(
                f"The state grew by {size - low:,} bytes within {seconds(self.per_us)}, to {size:,}.",
                {"bytes": size, "grown": size - low, "above": self.above},
                lasts_us=self.per_us,
            )
        else:
            step.violate(
                f"The state has {size:,} bytes; the limit is {self.above:,}.",
                {"bytes": size, "above": self.above},
                offence=size // max(1, self.above),
            )

    def _low(self, step: AgentStep, memory: Memory) -> int:
        """The smallest size that the state had in the window."""
        size = min(step.head.state_bytes, (step.before or step.head).state_bytes)
        lows, time_us = memory.lows, memory.steady_us
        if lows and time_us - lows[-1][0] <= self.per_us // self.SLOTS:
            lows[-1][1] = min(lows[-1][1], size)
        else:
            lows.append([time_us, size])
        while lows[0][0] <= time_us - self.per_us:
            del lows[0]
        return min(low for _, low in lows)
