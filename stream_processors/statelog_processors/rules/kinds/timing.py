"""Rules on when records come, and on crashes, failed runs and holes in the log."""

from dataclasses import dataclass, field

from statelog_processors.core.alerting import HOUR_US, NEVER, SECOND_US, shorten
from statelog_processors.core.rule import AgentStep, Rule, digest, touches
from statelog_processors.rules.source import Source
from statelog_processors.rules.steady_clock import SteadyClock
from statelog_schemas.record.marks import RUN, RUN_ERROR, RUN_STATUS, UNLOGGED
from statelog_schemas.state import pointer


def seconds(duration_us: float) -> str:
    return f"{duration_us / SECOND_US:,.3f}".rstrip("0").rstrip(".") + " s"


class Rate(Rule):
    kind = "rate"
    # A higher limit keeps the time of only every n-th record, and so may fire up to n records late.
    TIMES_MAX = 256

    @dataclass(slots=True)
    class Memory(SteadyClock):
        times: list[int] = field(default_factory=list)
        count: int = 0

    def __init__(self, settings: Source) -> None:
        fields = settings.fields("above", "per", optional=["path"])
        self.above = fields["above"].count()
        self.per_us = fields["per"].duration_us()
        self.path = fields["path"].path() if "path" in fields else None
        self.stride = max(1, -(-self.above // self.TIMES_MAX))
        self.span = -(-self.above // self.stride)

    def on_record(self, step: AgentStep, memory: Memory) -> None:
        record = step.record
        if record.time_unknown or not memory.advance(step):
            return
        if self.path is not None and not touches(record, [self.path]):
            return
        memory.count += 1
        if (memory.count - 1) % self.stride:
            return
        times = memory.times
        times.append(memory.steady_us)
        while len(times) > self.span + 1 or times[0] <= memory.steady_us - self.per_us:
            del times[0]
        if len(times) <= self.span:
            step.ease()
            return
        path = pointer.join(self.path or ())
        what = f"changes of {path}" if path else "records"
        step.violate(
            f"More than {self.above:,} {what} in {seconds(self.per_us)}.",
            {"above": self.above, "per_seconds": self.per_us / SECOND_US},
            path=path,
            lasts_us=self.per_us,
        )


class Stall(Rule):
    kind = "stall"
    timed = True
    # After an outage of ours, agents get this long to ship what they wrote during it.
    RECONNECT_US = 30 * SECOND_US

    def __init__(self, settings: Source) -> None:
        after = settings.fields("after")["after"] if settings.is_mapping else settings
        self.after_us = after.duration_us()

    def on_record(self, step: AgentStep, memory: None) -> None:
        step.clear()

    def due_us(self, step: AgentStep, memory: None) -> int:
        agent = step.agent
        found = step.alerts.get((self.identity.key, ""))
        if agent.ended or agent.idle or agent.imported or agent.heard_us == NEVER:
            return NEVER
        if agent.held_writer is not None:  # It was told to be silent.
            return NEVER
        if found is not None and found.end_arrival_us == NEVER:
            return NEVER
        reconnected_us = step.listening_since_us + min(self.after_us, self.RECONNECT_US)
        return max(agent.heard_us + self.after_us, reconnected_us)

    def on_timer(self, step: AgentStep, memory: None) -> None:
        if self.due_us(step, memory) <= step.now_us:
            step.violate(
                f"The agent has not ended, and has logged nothing for {seconds(self.after_us)}.",
                {"after_seconds": self.after_us / SECOND_US},
            )


class Crash(Rule):
    kind = "crash"
    skips_plain_mutations = True

    def on_record(self, step: AgentStep, memory: None) -> None:
        record = step.record
        if record.kind == "crash":
            error = record.cause.error if record.cause else ""
            step.clear()
            summary = (
                f"The agent crashed: {error.strip().splitlines()[-1]}"
                if error.strip()
                else "The agent crashed."
            )
            step.violate(summary, {"error": error}, lasts_us=HOUR_US)
        elif step.alerts and record.kind != "end":
            step.clear()


class FailedRun(Rule):
    kind = "failed_run"

    @dataclass(slots=True)
    class Memory:
        # A digest of the run that failed last, since a later record may say so again.
        run: str = ""

    def on_record(self, step: AgentStep, memory: Memory) -> None:
        ext = step.record.ext
        if not (status := ext.get(RUN_STATUS)):
            return
        if status != "failed":
            memory.run = ""
            if status == "succeeded":
                step.clear()
        elif (run := digest(ext.get(RUN))) != memory.run:
            memory.run = run
            if step.record.kind == "crash":
                return  # That has an alert of its own.
            error = ext.get(RUN_ERROR, "").strip()
            step.violate(
                f"A run failed: {_gist(error)}" if error else "A run failed.",
                {"run": ext.get(RUN, ""), "error": error},
                lasts_us=HOUR_US,
            )


def _gist(error: str) -> str:
    """A traceback ends with its point, while an exception's own text begins with it."""
    return error.splitlines()[-1 if error.startswith("Traceback") else 0]


class Unlogged(Rule):
    """An adapter says that it could not log something."""

    kind = "unlogged"

    def on_record(self, step: AgentStep, memory: None) -> None:
        if reason := step.record.ext.get(UNLOGGED):
            step.violate(
                f"Not all that the agent did was logged. {shorten(reason)}",
                {"reason": reason},
                lasts_us=HOUR_US,
            )


class ClockSkew(Rule):
    """A clock that is ahead shows at once. One that is behind looks like a backlog, but does not shrink."""

    kind = "clock_skew"
    STEADY_US = 60 * SECOND_US
    STEADY_RECORDS = 5
    JITTER_US = 5 * SECOND_US

    @dataclass(slots=True)
    class Memory:
        lag_us: int = 0
        since_us: int = 0
        records: int = 0

    def __init__(self, settings: Source) -> None:
        fields = settings.fields(optional=["above"])
        self.above_us = fields["above"].duration_us() if fields else 60 * SECOND_US

    def on_record(self, step: AgentStep, memory: Memory) -> None:
        record = step.record
        lag_us = step.now_us - record.time_us
        if -self.above_us <= lag_us <= self.above_us or record.imported or record.time_unknown:
            memory.records = 0
            if step.alerts:
                step.clear()
            return
        if lag_us < 0:
            memory.records = 0
        else:
            if not memory.records:
                step.clear()  # It is no longer ahead, if it was.
            if not memory.records or abs(lag_us - memory.lag_us) > self.JITTER_US:
                memory.lag_us, memory.since_us, memory.records = lag_us, step.now_us, 0
            memory.records += 1
            if memory.records < self.STEADY_RECORDS or step.now_us - memory.since_us < self.STEADY_US:
                return
        step.violate(
            f"The agent's clock is {abs(lag_us) // SECOND_US:,} s {'behind' if lag_us > 0 else 'ahead'}.",
            {"ahead_seconds": round(-lag_us / SECOND_US)},
        )
