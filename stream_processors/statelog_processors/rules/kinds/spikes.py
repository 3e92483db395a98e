"""The spike rule: an agent against its own past, a young agent against its type, and a type as a whole.

This module judges short buckets, a second by default. `type_rate` judges a type over longer intervals.
"""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from statelog_processors.core.alerting import CLOCK_JUMP_US, NEVER, PAUSE_US_MAX, SECOND_US, origin
from statelog_processors.core.rule import AgentStep, GroupRule, GroupStep, Rule
from statelog_processors.rules.daily_peaks import DailyPeaks, habit, slot_at
from statelog_processors.rules.kinds.timing import seconds
from statelog_processors.rules.kinds.type_rate import RateMemory, TypeRate
from statelog_processors.rules.source import Source
from statelog_processors.rules.spike_detector import SpikeDetector
from statelog_processors.rules.steady_clock import SteadyClock
from statelog_schemas.messages.summaries import Fact

# Until an agent has this many buckets behind it, it is compared with others.
YOUNG_BUCKETS = 30
# A young agent's burst is looked at from this many records on, so that a short run is never one.
BURST_RECORDS_MIN = 100
# An alert ends after this many buckets without a busy one.
CALM_BUCKETS = 10
TYPE_CHARACTERS_MAX = 500
INTERVAL_US, INTERVAL_US_MIN = 300 * SECOND_US, 10 * SECOND_US
# A burst that comes every day may be this many times its usual size.
HABIT_FACTOR = 2


def _observe_silence(detector: SpikeDetector, buckets: int, bucket_us: int) -> None:
    """A very long one may be a jump of a clock that the server shares, and must not wipe the baseline."""
    if buckets * bucket_us <= PAUSE_US_MAX:
        detector.observe_empty(buckets)


def _is_habit(bursts: DailyPeaks, time_us: int, count: int) -> bool:
    """Note a burst. True if bursts of about its size are known at this time of day."""
    slot = slot_at(time_us)
    bursts.note(slot, count)
    return count <= HABIT_FACTOR * (habit(bursts.by_day(slot)) or 0)


class _WithParts:
    Memory: Any
    # The fields of the memory that are not JSON values, and their classes, which have dump() and load().
    # What an earlier release saved lacks some, and those start anew.
    PARTS: ClassVar[dict[str, Any]]

    def save(self, memory: Any) -> Any:
        return replace(memory, **{name: getattr(memory, name).dump() for name in self.PARTS})

    def restore(self, saved: Any) -> Any:
        if saved is None:
            return self.Memory()
        parts = {name: part.load(saved[name]) for name, part in self.PARTS.items() if name in saved}
        return self.Memory(**saved | parts)


class Spike(_WithParts, Rule):
    kind = "spike"
    PARTS: ClassVar = {"detector": SpikeDetector, "past_bursts": DailyPeaks}

    @dataclass(slots=True)
    class Memory(SteadyClock):
        detector: SpikeDetector = field(default_factory=SpikeDetector)
        bucket: int = -1
        count: int = 0
        # The count above which the open bucket is a spike, once it has been asked for.
        limit: float | None = None
        # The records and buckets of the present run of busy buckets, before the open one.
        burst: int = 0
        burst_buckets: int = 0
        burst_peak: int = 0
        reported: bool = False
        past_bursts: DailyPeaks = field(default_factory=DailyPeaks)

    def __init__(self, settings: Source) -> None:
        fields = settings.fields(optional=["bucket", "at_least", "interval", "drops"])
        self.bucket_us = fields["bucket"].duration_us() if "bucket" in fields else SECOND_US
        self.at_least = fields["at_least"].count(1) if "at_least" in fields else 15
        # The type hears of buckets, so an interval is a whole number of them.
        interval_us = -(-INTERVAL_US // self.bucket_us) * self.bucket_us
        if "interval" in fields:
            interval_us = fields["interval"].duration_us()
            if interval_us % self.bucket_us or interval_us < INTERVAL_US_MIN:
                raise fields["interval"].mistake(
                    f"expected at least {seconds(INTERVAL_US_MIN)}, "
                    f"and a whole number of buckets of {seconds(self.bucket_us)}"
                )
        drops = "drops" not in fields or fields["drops"].choice(["true", "false"]) == "true"
        self.group_rule = TypeSpike(
            self.bucket_us, self.at_least, TypeRate(interval_us, self.at_least, drops)
        )

    def after_release(self, memory: Memory) -> Memory:
        """The agent's past stays, and the burst that is under way is counted anew."""
        memory.count = memory.burst = memory.burst_buckets = memory.burst_peak = 0
        memory.reported = False
        return memory

    def on_record(self, step: AgentStep, memory: Memory) -> None:
        record = step.record
        if record.time_unknown or not memory.advance(step):
            return
        bucket = memory.steady_us // self.bucket_us
        if bucket > memory.bucket:
            self._close(step, memory, bucket)
        count = memory.count = memory.count + 1
        burst = self._judge(step, memory) if count >= self.at_least else None
        # The type counts by true time, and hears nothing from a clock that is ahead or has jumped back.
        lag_us = step.now_us - record.time_us
        if (
            not record.imported
            and lag_us >= -CLOCK_JUMP_US
            and (memory.offset_us <= CLOCK_JUMP_US or lag_us <= CLOCK_JUMP_US)
        ):
            fact = (record.time_us // self.bucket_us, count, record.version == 0, burst)
            step.tell(record.agent_type[:TYPE_CHARACTERS_MAX], fact, names_agent=burst is not None)

    def _close(self, step: AgentStep, memory: Memory, bucket: int) -> None:
        empty = bucket - memory.bucket - 1
        if memory.bucket >= 0:
            memory.detector.observe(memory.count)
            if empty:
                _observe_silence(memory.detector, empty, self.bucket_us)
        if memory.count >= self.at_least and not empty:
            memory.burst += memory.count
            memory.burst_buckets += 1
            memory.burst_peak = max(memory.burst_peak, memory.count)
        else:
            memory.burst = memory.burst_buckets = memory.burst_peak = 0
            memory.reported = False
            if step.alerts:
                step.ease()
        memory.bucket, memory.count = bucket, 0
        # The detector takes a lasting burst for the new normal. Its alert keeps the limit that it broke.
        if not (step.alerts and step.is_open()):
            memory.limit = None

    def _judge(self, step: AgentStep, memory: Memory) -> dict[str, Any] | None:
        """Judge a busy bucket against the agent's past, or describe the burst for its type to judge."""
        count = memory.count
        if memory.reported or memory.detector.buckets < YOUNG_BUCKETS:
            if memory.burst + count < BURST_RECORDS_MIN:
                return None
            if memory.reported and count != self.at_least and count & (count - 1):
                return None
            memory.reported = True
            peak, buckets = max(count, memory.burst_peak), memory.burst_buckets + 1
            return {"peak": peak, "buckets": buckets, "time_us": step.time_us, "origin": origin(step.record)}
        if memory.limit is None:
            memory.limit = min(memory.detector.burst_count, NEVER)
        if count > memory.limit and not _is_habit(memory.past_bursts, step.time_us, count):
            step.violate(
                f"{count:,} records in {seconds(self.bucket_us)} is far above this agent's own past.",
                {"count": count, "threshold": round(memory.limit, 1), "against": "its past"},
                lasts_us=CALM_BUCKETS * self.bucket_us,
            )
        return None


class TypeSpike(_WithParts, GroupRule):
    # How long a bucket stays open for records that are still on their way.
    SETTLE_US = 2 * SECOND_US
    OPEN_BUCKETS_MAX = 3600
    BURSTS_MAX = 100
    PEERS_MIN = 4
    PEER_BUCKETS_MIN = 20
    PEER_FACTOR = 5
    SURGE_AGENTS_MIN = 3
    SURGE_FACTOR = 3
    PARTS: ClassVar = {
        "detector": SpikeDetector,
        "past_bursts": DailyPeaks,
        "past_surges": DailyPeaks,
        "rate": RateMemory,
    }

    @dataclass(slots=True)
    class Memory:
        detector: SpikeDetector = field(default_factory=SpikeDetector)
        # By bucket number, as text: [records, agents, the busiest agent's records, latest arrival].
        open: dict[str, list[int]] = field(default_factory=dict)
        closed: int = -1
        closed_at_us: int = 0
        # How many buckets with any records were closed, and their mean.
        busy: int = 0
        usual: float = 0.0
        limit: float | None = None
        agents: int = 0
        # At index k: how often one agent wrote at least 2**k records in a bucket.
        reached: list[int] = field(default_factory=lambda: [0] * 40)
        # Bursts of young agents that wait for the rest of the type to be heard from.
        bursts: dict[str, dict[str, Any]] = field(default_factory=dict)
        # When young agents had bursts, and when the whole type surged.
        past_bursts: DailyPeaks = field(default_factory=DailyPeaks)
        past_surges: DailyPeaks = field(default_factory=DailyPeaks)
        rate: RateMemory = field(default_factory=RateMemory)

    def __init__(self, bucket_us: int, at_least: int, rate: TypeRate) -> None:
        self.bucket_us, self.at_least, self.rate = bucket_us, at_least, rate

    def on_facts(self, step: GroupStep, memory: Memory, facts: list[Fact]) -> None:
        if memory.closed * self.bucket_us > step.now_us + 2 * CLOCK_JUMP_US:
            # The arrival clock has come back from a jump. No bucket would be open until it got there again.
            memory.open, memory.closed, memory.closed_at_us = {}, -1, 0
        for _, arrival_us, (bucket, count, is_first, burst) in facts:
            self.rate.count(step, memory.rate, bucket * self.bucket_us, arrival_us)
            memory.agents += is_first
            if not count & (count - 1):
                memory.reached[count.bit_length() - 1] += 1
            if burst is not None:
                self._note_burst(step, memory, burst, arrival_us)
            if bucket <= memory.closed:
                if arrival_us < memory.closed_at_us - self.SETTLE_US:
                    # Another worker is behind, so the closed buckets were short of its records.
                    # Judged by them, its catching up would look like a surge.
                    memory.busy = 0
            elif (counts := memory.open.get(str(bucket))) is None:
                memory.open[str(bucket)] = [1, int(count == 1), count, arrival_us]
            else:
                counts[0] += 1
                counts[1] += count == 1
                counts[2] = max(counts[2], count)
                counts[3] = max(counts[3], arrival_us)
        if memory.reached[0] > 1_000_000:
            memory.reached = [times // 2 for times in memory.reached]
        if len(memory.open) > self.OPEN_BUCKETS_MAX:
            for bucket in sorted(map(int, memory.open))[: -self.OPEN_BUCKETS_MAX // 2]:
                self._close(step, memory, bucket)

    def due_us(self, memory: Memory) -> int:
        bursts_us = min((burst["due_us"] for burst in memory.bursts.values()), default=NEVER)
        bucket_us = self._settled_us(memory, min(map(int, memory.open))) if memory.open else NEVER
        return min(bursts_us, bucket_us, memory.rate.due_us)

    def on_timer(self, step: GroupStep, memory: Memory) -> None:
        for agent_id, burst in list(memory.bursts.items()):
            if burst["due_us"] <= step.now_us:
                self._judge_burst(step, memory, memory.bursts.pop(agent_id))
        for bucket in sorted(map(int, memory.open)):
            if self._settled_us(memory, bucket) > step.now_us:
                break
            self._close(step, memory, bucket)
        self.rate.on_timer(step, memory.rate)

    def after_release(self, memory: Memory) -> Memory:
        return memory  # It is the whole type's.

    def forget(self, memory: Memory, agent_id: str) -> None:
        memory.bursts.pop(agent_id, None)

    def _settled_us(self, memory: Memory, bucket: int) -> int:
        return max((bucket + 1) * self.bucket_us, memory.open[str(bucket)][3]) + self.SETTLE_US

    def _note_burst(self, step: GroupStep, memory: Memory, burst: dict[str, Any], arrival_us: int) -> None:
        agent_id = burst["origin"]["agent_id"]
        if (first := memory.bursts.pop(agent_id, None)) is not None:
            burst |= {"origin": first["origin"], "time_us": first["time_us"]}
        if not self._judge_burst(step, memory, burst) and len(memory.bursts) < self.BURSTS_MAX:
            memory.bursts[agent_id] = burst | {"due_us": arrival_us + self.SETTLE_US}

    def _judge_burst(self, step: GroupStep, memory: Memory, burst: dict[str, Any]) -> bool:
        agent_id = burst["origin"]["agent_id"]
        # The burst's own buckets are among those counted, and must not vouch for it.
        others = [times - burst["buckets"] for times in memory.reached]
        usual = next((2**k for k, times in enumerate(others) if times <= others[0] / 20), NEVER)
        known = memory.agents > self.PEERS_MIN and others[0] >= self.PEER_BUCKETS_MIN
        if not step.is_open(agent_id) and not (known and burst["peak"] >= self.PEER_FACTOR * usual):
            return False
        if _is_habit(memory.past_bursts, burst["time_us"], burst["peak"]):
            return True
        step.violate(
            f"{burst['peak']:,} records in {seconds(self.bucket_us)}, "
            f"where agents of its type seldom reach {usual:,}.",
            {"count": burst["peak"], "usual": usual, "against": "its type"},
            detail=agent_id,
            lasts_us=CALM_BUCKETS * self.bucket_us,
            started_us=burst["time_us"],
            **burst["origin"],
        )
        return True

    def _close(self, step: GroupStep, memory: Memory, bucket: int) -> None:
        total, agents, busiest, _ = memory.open.pop(str(bucket))
        time_us = bucket * self.bucket_us
        if memory.busy:
            _observe_silence(memory.detector, bucket - memory.closed - 1, self.bucket_us)
        else:
            memory.detector = SpikeDetector()
        if memory.limit is None or not step.is_open():
            memory.limit = min(max(memory.detector.burst_count, self.SURGE_FACTOR * memory.usual), NEVER)
        if (
            memory.busy >= YOUNG_BUCKETS
            and total > max(memory.limit, self.at_least)
            and agents >= self.SURGE_AGENTS_MIN
            and busiest <= total / 2
            and not _is_habit(memory.past_surges, time_us, total)
        ):
            self.rate.note_burst(memory.rate, time_us, total)
            step.violate(
                f"Agents of this type wrote {total:,} records in {seconds(self.bucket_us)}; "
                f"{memory.usual:,.0f} are usual, and no single agent stands out.",
                {
                    "count": total,
                    "agents": agents,
                    "usual": round(memory.usual, 1),
                    "against": "the type's past",
                },
                lasts_us=CALM_BUCKETS * self.bucket_us + self.SETTLE_US,
                started_us=time_us,
                occasion=f"{step.group}@{bucket}",
            )
        else:
            step.ease()
            if busiest >= self.at_least and busiest > total / 2:
                self.rate.note_burst(memory.rate, time_us, busiest)  # That agent is judged by itself.
        memory.detector.observe(total)
        memory.busy += 1
        memory.usual += (total - memory.usual) / min(memory.busy, 200)
        memory.closed, memory.closed_at_us = bucket, step.now_us
