"""The slow half of the spike rule: a whole type's records in each interval, judged by a RateDetector.

Records count in the interval of their own time, so a backlog gives the same counts as live traffic. A timer
closes each interval, which is how a type that has fallen silent is seen at all.

A low count may also mean that the records have not reached us. So an interval is in doubt if our timer or
our workers were held up during it, or if enough late records came to make up for it. A low count that is in
doubt is neither judged nor learned.
"""

from dataclasses import dataclass, field, fields
from typing import Any, Self

from statelog_processors.core.alerting import CLOCK_JUMP_US, NEVER, SECOND_US
from statelog_processors.core.rule import GroupStep
from statelog_processors.rules.daily_peaks import DAY_US
from statelog_processors.rules.kinds.timing import seconds
from statelog_processors.rules.rate_detector import RateDetector, RateFinding

RISE, DROP = "rise", "drop"
# The rule's other alerts have an agent's id as their detail, so these are spelled as no id would be.
_DETAILS = {RISE: "\nrise", DROP: "\ndrop"}
# The detector also finds changes that are real but small. An alert needs this factor from the expected count,
FACTOR_MIN = 2
# and this one from the edge of what the type has done before.
EDGE_FACTOR_MIN = 1.25
# A rise needs this many records more than expected, so that a short run is never one.
EXTRA_RECORDS_MIN = 100
# An alert ends after this many ordinary intervals in a row.
CALM_INTERVALS = 3
# An alert on a change that lasts ends after this many intervals: a day, by default.
ALERT_INTERVALS_MAX = 288
# A type that is silent for this many intervals, eight days by default, is forgotten and needs no timer.
SILENT_INTERVALS_MAX = 8 * 288
# After a longer hold-up, the intervals before these last ones are passed over.
OPEN_INTERVALS_MAX = 8 * 288


@dataclass(slots=True)
class IntervalCounts:
    records: int = 0
    # Records of closed intervals that arrived during this one.
    late: int = 0
    # Records in bursts, which the fast half of the rule has judged already.
    in_bursts: int = 0


@dataclass(slots=True)
class RateMemory:
    # None until the type is heard from. Its `bucket` is the number of the oldest open interval.
    detector: RateDetector | None = None
    open: dict[int, IntervalCounts] = field(default_factory=dict)
    silent: int = 0
    due_us: int = NEVER
    # Intervals that begin before this time are in doubt.
    doubt_until_us: int = 0
    # The open alert: RISE or DROP, the interval at which it began, and the count that was expected there.
    change: str = ""
    change_interval: int = 0
    change_expected: float = 0.0
    # For how many intervals in a row the rate has been back.
    calm: int = 0

    def dump(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self)} | {
            "detector": self.detector and self.detector.dump(),
            "open": [[number, it.records, it.late, it.in_bursts] for number, it in self.open.items()],
        }

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {
            "detector": saved["detector"] and RateDetector.load(saved["detector"]),
            "open": {int(number): IntervalCounts(*counts) for number, *counts in saved["open"]},
        }
        return cls(**saved | parts)


class TypeRate:
    """The type's rule passes on its records and timers. All that is remembered is in a RateMemory."""

    def __init__(self, interval_us: int, at_least: int, drops: bool) -> None:
        self.interval_us, self.at_least, self.drops = interval_us, at_least, drops
        # How long an interval stays open for records on their way, and how often the timer checks in.
        self.settle_us = max(interval_us // 5, 2 * SECOND_US)
        # A timer or a fact that is later than this was held up. With the time between two timers it makes
        # half an interval, so an outage too short to be noticed is also too short to halve a count.
        self.held_up_us = self.settle_us * 3 // 2

    def count(self, step: GroupStep, memory: RateMemory, time_us: int, arrival_us: int) -> None:
        """Count one record."""
        interval_us, detector = self.interval_us, memory.detector
        if detector is None or detector.bucket * interval_us > step.now_us + interval_us + CLOCK_JUMP_US:
            detector = self._begin(step, memory, arrival_us)
        if step.now_us - arrival_us > self.held_up_us:
            memory.doubt_until_us = step.now_us + self.settle_us
        number = time_us // interval_us
        if late := number < detector.bucket:
            number = max(arrival_us // interval_us, detector.bucket)
        if (counts := memory.open.get(number)) is None:
            counts = memory.open[number] = IntervalCounts()
            if len(memory.open) > OPEN_INTERVALS_MAX:
                del memory.open[min(memory.open)]
        if late:
            counts.late += 1
        else:
            counts.records += 1

    def note_burst(self, memory: RateMemory, time_us: int, records: int) -> None:
        """Say that these records, counted already, need no second alert."""
        if (counts := memory.open.get(time_us // self.interval_us)) is not None:
            counts.in_bursts += records

    def on_timer(self, step: GroupStep, memory: RateMemory) -> None:
        now_us, detector = step.now_us, memory.detector
        if detector is not None and now_us >= memory.due_us:
            if now_us - memory.due_us > self.held_up_us:
                # Producers need a while to notice that we are back, and to ship their journals.
                memory.doubt_until_us = now_us + self.interval_us
            first_open = (now_us - self.settle_us) // self.interval_us
            detector.skip(max(0, first_open - OPEN_INTERVALS_MAX - detector.bucket))
            while detector.bucket < first_open:
                self._close(step, memory, detector)
            memory.open = {number: each for number, each in memory.open.items() if number >= first_open}
            if memory.silent >= SILENT_INTERVALS_MAX and not memory.open:
                memory.detector, memory.due_us, memory.change = None, NEVER, ""
            else:
                self._set_timer(memory, detector, now_us)
        self._clear_past(step, memory)

    def _clear_past(self, step: GroupStep, memory: RateMemory) -> None:
        for change, detail in _DETAILS.items():
            if change != memory.change:
                step.clear(detail)

    def _begin(self, step: GroupStep, memory: RateMemory, time_us: int) -> RateDetector:
        """Start with the next whole interval: for a new type, or when our clock has come back from a jump."""
        first = time_us // self.interval_us + 1
        detector = memory.detector = memory.detector or RateDetector(DAY_US / self.interval_us)
        detector.bucket, detector.quiet_from, detector.capped_until = first, 0, 0
        memory.open, memory.silent, memory.doubt_until_us, memory.change = {}, 0, 0, ""
        self._set_timer(memory, detector, step.now_us)
        return detector

    def _set_timer(self, memory: RateMemory, detector: RateDetector, now_us: int) -> None:
        memory.due_us = (detector.bucket + 1) * self.interval_us + self.settle_us
        if memory.silent < ALERT_INTERVALS_MAX:
            # Checking in between two closings is what shows a hold-up that begins and ends between them.
            memory.due_us = min(memory.due_us, (now_us // self.settle_us + 1) * self.settle_us)

    def _close(self, step: GroupStep, memory: RateMemory, detector: RateDetector) -> None:
        number, expected, usual = detector.bucket, detector.expected, detector.usual_at_this_time
        counts = memory.open.pop(number, None) or IntervalCounts()
        count, heard = counts.records, counts.records + counts.late
        made_up_for = counts.late > count and heard * FACTOR_MIN >= max(expected, memory.change_expected)
        in_doubt = made_up_for or number * self.interval_us < memory.doubt_until_us
        if made_up_for and memory.change == DROP:
            memory.change = ""  # The records were only on their way.
        if in_doubt and (count < max(expected, memory.change_expected) or not detector.learned):
            detector.skip()
        else:
            memory.silent = 0 if heard else memory.silent + 1
            # A type that works only now and then has no rate. Its runs are compared with its largest.
            largest = max(detector.highs.by_slot.values(), default=0) if expected < 1 else 0
            detector.observe(count)
            finding = detector.finding
            change = self._change(finding, counts, largest) if finding else ""
            if finding and change and change != memory.change:
                memory.change, memory.change_interval, memory.change_expected = change, number, expected
                self._alert(step, change, number, count, finding)
            memory.calm = memory.calm + 1 if not change and self._is_back(memory, count, usual) else 0
            too_old = not change and number - memory.change_interval >= ALERT_INTERVALS_MAX
            if memory.calm >= CALM_INTERVALS or too_old:
                memory.change = ""
        if not memory.change:
            memory.change_expected = 0.0
        self._clear_past(step, memory)

    def _is_back(self, memory: RateMemory, count: int, usual: float | None) -> bool:
        """Whether a count is nearer to the rate before the open alert than to what would raise it."""
        before = [memory.change_expected] if usual is None else [memory.change_expected, usual]
        if memory.change == RISE:
            return count <= max(before) * (1 + FACTOR_MIN) / 2
        return count > 0 and count >= min(before) * (1 + 1 / FACTOR_MIN) / 2

    def _change(self, finding: RateFinding, counts: IntervalCounts, largest: float) -> str:
        """RISE or DROP if a finding is worth an alert, and otherwise nothing."""
        # An average lags, so the change must also show in this interval's own count.
        if finding.rose:
            count = counts.records - counts.in_bursts
            seen = min(finding.seen, count)
            large = seen >= max(FACTOR_MIN * finding.expected, EDGE_FACTOR_MIN * finding.edge)
            many = (seen - finding.expected) * finding.span >= max(EXTRA_RECORDS_MIN, self.at_least)
            return RISE if large and many and count >= FACTOR_MIN * largest else ""
        seen = max(finding.seen, counts.records)
        large = seen <= min(finding.expected / FACTOR_MIN, finding.edge / EDGE_FACTOR_MIN)
        return DROP if large and finding.expected >= 1 and self.drops else ""

    def _alert(self, step: GroupStep, change: str, number: int, count: int, finding: RateFinding) -> None:
        minutes, rest_us = divmod(self.interval_us, 60 * SECOND_US)
        interval = seconds(self.interval_us) if rest_us else f"{minutes:,} min"
        wrote = {0: "no records", 1: "1 record"}.get(count, f"{count:,} records")
        expected = {0: "none were", 1: "about 1 was"}.get(
            usual := round(finding.expected), f"about {usual:,} were"
        )
        step.violate(
            f"The rate of this type has {'risen' if finding.rose else 'dropped'}: its agents wrote {wrote} "
            f"in {interval}, where {expected} expected.",
            {
                "count": count,
                "expected": round(finding.expected, 1),
                "interval_seconds": self.interval_us / SECOND_US,
                "change": change,
                "against": "the type's past",
            },
            detail=_DETAILS[change],
            started_us=number * self.interval_us,
            occasion=f"{step.group}@{change}@{number}",
        )
