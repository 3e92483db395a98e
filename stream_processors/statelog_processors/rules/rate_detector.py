"""Finds spikes, drops and lasting shifts in a series of counts, and learns its daily rhythm.

A bucket is judged in two ways.

- Against the series' range. The count and two moving averages each have a range that they have kept to.
  One that leaves its range by a margin, and by more than chance explains, is unusual. The averages show a
  shift that is too small to see in one bucket.
- Against the same time of day in the past week. That finds a silent noon in a series whose nights are always
  silent. It also excuses a habit, such as a nightly job, which then stays out of the ranges: the same
  burst at another hour is still news.
"""

import math
from dataclasses import asdict, dataclass, field, fields
from statistics import median, median_low
from typing import Any, ClassVar, NamedTuple, Self

from statelog_processors.rules.daily_peaks import DAYS, SLOTS_PER_DAY, DailyPeaks, habit
from statelog_schemas.errors import InvalidInput

# Far above any real count, and low enough that no square of one overflows.
COUNT_MAX = 1e100


class RateFinding(NamedTuple):
    """What was unusual about a bucket."""

    rose: bool
    # The count, or its moving average over `span` buckets, and the edge of the known range that it passed.
    seen: float
    span: int
    edge: float
    expected: float


@dataclass(slots=True)
class _AverageRange:
    """A moving average, and the range that it has kept to."""

    span: int
    level: float = 0.0
    low: float = 0.0
    high: float = 0.0
    # How far the present anomaly may stretch the range.
    low_cap: float = 0.0
    high_cap: float = 0.0
    # The latest levels, which are not yet part of the range. An average moves in small steps, and would
    # never pass the margin if each step widened the range at once.
    waiting: list[float] = field(default_factory=list)


@dataclass(slots=True)
class RateDetector:
    """Takes one count for each bucket of time, in bounded time and space.

    `buckets_per_day` says how long a bucket is. The default is for five minutes. Levels that are not whole
    numbers, such as a load or a latency, may be given too.
    """

    # Times are in buckets. docs/watch/rates.md says how these were chosen.
    SPANS: ClassVar[tuple[int, ...]] = (1, 4, 16)
    # Margins are shares of the distance from the mean to a range's edge. An average gets a wider one,
    # because its range is learned late.
    MARGIN: ClassVar[float] = 0.15
    AVERAGE_MARGIN: ClassVar[float] = 0.25
    HALF_LIFE: ClassVar[int] = 12000  # of that distance
    STRETCH_MAX: ClassVar[float] = 1.5  # how far past its limit a short anomaly can move an edge
    NOISE_SIGMAS: ClassVar[float] = 5.0
    MEAN_SPAN: ClassVar[int] = 288
    RECENT: ClassVar[int] = 48  # of which the median is taken
    WARM_UP: ClassVar[int] = 24
    QUIET: ClassVar[int] = 40  # without a finding, before another alert can start
    NEW_NORMAL: ClassVar[int] = 60  # after which an anomaly that goes on sets the ranges in full
    HABIT_FACTOR: ClassVar[float] = 2.0  # by which a habit may vary
    RHYTHM_DAYS_MIN: ClassVar[int] = 3
    RHYTHM_RISE: ClassVar[float] = 2.0  # times the most that this time of day has seen
    RHYTHM_FALL: ClassVar[float] = 8.0  # times less than the least that it usually sees

    buckets_per_day: float = 288
    # The number of the next bucket, and how many have gone into the ranges.
    bucket: int = 0
    learned: int = 0
    quiet_from: int = 0
    capped_until: int = 0
    mean: float = 0.0
    # The mean distance from one count to the next, which measures noise and is blind to slow change.
    jitter: float = 0.0
    previous: float = 0.0
    # Whether every count so far was a whole number. Those are never trusted to be steadier than chance.
    whole: bool = True
    recent: list[float] = field(default_factory=list)
    ranges: list[_AverageRange] = field(default_factory=list)
    highs: DailyPeaks = field(default_factory=DailyPeaks)
    negated_lows: DailyPeaks = field(default_factory=DailyPeaks)
    # What was unusual about the latest bucket, whether or not it started an alert.
    finding: RateFinding | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        if not 0 < self.buckets_per_day < math.inf:
            raise InvalidInput(f"buckets_per_day must be a number above 0, not {self.buckets_per_day!r}.")

    @property
    def expected(self) -> float:
        """The usual count for the next bucket: that of its time of day, or else the recent median."""
        usual = self.usual_at_this_time
        return median(self.recent or [0]) if usual is None else usual

    @property
    def usual_at_this_time(self) -> float | None:
        """The usual count at the next bucket's time of day, or None until a few days have been seen."""
        highs, lows = self.highs.by_day(self._slot, 0), self.negated_lows.by_day(self._slot, 0)
        if len(highs) < self.RHYTHM_DAYS_MIN:
            return None
        return median((highs[day] - lows[day]) / 2 for day in highs)

    def observe(self, count: float) -> bool:
        """Take a closed bucket's count. True when an alert starts."""
        if not 0 <= count < math.inf:
            raise InvalidInput(f"A bucket's count must be a finite number of at least 0, not {count!r}.")
        count = count if type(count) is int and count < COUNT_MAX else float(min(count, COUNT_MAX))
        self.whole = self.whole and count % 1 == 0
        if not self.ranges:
            self.ranges = [_AverageRange(span, count, count, count) for span in self.SPANS]
        slot = self._slot
        highs, negated_lows = self.highs.by_day(slot), self.negated_lows.by_day(slot)
        self.finding, starts = None, False
        if not self._is_habit(count, highs, negated_lows):
            for each in self.ranges:
                each.level += (count - each.level) / min(each.span, self.learned + 1)
            if self.learned >= self.WARM_UP:
                self.finding = self._outside_ranges() or self._outside_rhythm(highs, negated_lows)
            if self.finding:
                if starts := self.bucket >= self.quiet_from:
                    self._cap_ranges()
                self.quiet_from = self.bucket + 1 + self.QUIET
            self._learn(count)
            self.recent = [*self.recent[1 - self.RECENT :], count]
        self.highs.note(slot, count)
        self.negated_lows.note(slot, -count)
        self.bucket += 1
        return starts

    def skip(self, buckets: int = 1) -> None:
        """Pass over buckets whose counts are unknown, so that later ones keep their time of day."""
        if buckets < 0:
            raise InvalidInput(f"The number of buckets to skip must be at least 0, not {buckets!r}.")
        self.bucket += buckets
        self.finding = None

    def dump(self) -> dict[str, Any]:
        """JSON values, from which load() makes a detector that goes on exactly as this one would."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare} | {
            "recent": [*self.recent],
            "ranges": [asdict(each) for each in self.ranges],
            "highs": self.highs.dump(),
            "negated_lows": self.negated_lows.dump(),
        }

    @classmethod
    def load(cls, saved: dict[str, Any]) -> Self:
        parts: dict[str, Any] = {
            "recent": [*saved["recent"]],
            "ranges": [_AverageRange(**each | {"waiting": [*each["waiting"]]}) for each in saved["ranges"]],
            "highs": DailyPeaks.load(saved["highs"]),
            "negated_lows": DailyPeaks.load(saved["negated_lows"]),
        }
        return cls(**saved | parts)

    @property
    def _slot(self) -> int:
        return int(self.bucket * SLOTS_PER_DAY // self.buckets_per_day)

    def _chance(self, level: float, span: int, dispersion: float = 0.0) -> tuple[float, float]:
        """How far an average may stray from a level by chance. `dispersion` is a variance over its mean."""
        # The root of a count has a deviation of half the root of its dispersion, whatever its level.
        # A moving average varies as little as a plain average of 2 * span - 1 buckets.
        reach = self.NOISE_SIGMAS / 2 * math.sqrt(max(dispersion, self.whole) / (2 * span - 1))
        root = math.sqrt(max(level, 0))
        return max(0, root - reach) ** 2, (root + reach) ** 2

    def _limits(self, known: _AverageRange) -> tuple[float, float]:
        """The lowest and highest ordinary values of an average."""
        mean, margin = self.mean, self.MARGIN if known.span == 1 else self.AVERAGE_MARGIN
        # For normal noise, the variance is pi / 4 times the square of the jitter.
        dispersion = math.pi / 4 * self.jitter**2 / mean if mean > 0 else 0.0
        least, most = self._chance(mean, known.span, dispersion)
        lower = min(known.low - margin * (mean - known.low), least)
        # Large bursts push that limit below zero, where they would hide even a fall to nothing.
        collapse = min(known.low / 2, self._chance(known.low, known.span)[0])
        upper = max(known.high + margin * (known.high - mean), most)
        # Rounding alone must not take a constant series out of its range.
        return max(lower, collapse) * (1 - 1e-9), upper * (1 + 1e-9)

    def _is_habit(self, count: float, highs: dict[int, float], negated_lows: dict[int, float]) -> bool:
        """Whether the count is far from the rest of the day, as it has been at this time before."""
        single, factor = self.ranges[0], self.HABIT_FACTOR
        if count > min(single.high, factor * self.mean):
            high = habit(highs)
            return high is not None and high > self._limits(single)[1] and count <= factor * high
        if count < single.low and (negated_low := habit(negated_lows)) is not None:
            low = -negated_low
            return low < self._limits(single)[0] and count >= min(low / factor, self._chance(low, 1)[0])
        return False

    def _outside_ranges(self) -> RateFinding | None:
        for each in self.ranges:
            lower, upper = self._limits(each)
            rose = each.level > upper
            # After a burst an average sinks back to the usual count, which is no drop.
            if rose or (each.level < lower and each.level < median(self.recent)):
                return RateFinding(
                    rose, each.level, each.span, each.high if rose else each.low, self.expected
                )
        return None

    def _outside_rhythm(self, highs: dict[int, float], negated_lows: dict[int, float]) -> RateFinding | None:
        if len(highs) < self.RHYTHM_DAYS_MIN:
            return None
        most = max(highs.values())
        # Last week's counts too, because a weekend is unlike most days.
        least = min(median_low(-low for low in negated_lows.values()), -negated_lows.get(DAYS, -math.inf))
        if not least:
            return None  # Work comes only now and then at this hour, so it has no rate to compare with.
        for each in self.ranges[:2]:
            level, span = each.level, each.span
            # A single busy bucket is common at any hour, so a rise must show in the average.
            if span > 1 and level > max(self.RHYTHM_RISE * most, self._chance(most, span)[1], self.mean):
                return RateFinding(True, level, span, most, self.expected)
            if level < min(least / self.RHYTHM_FALL, self._chance(least, span)[0], self.mean / 2):
                return RateFinding(False, level, span, least, self.expected)
        return None

    def _cap_ranges(self) -> None:
        """Without caps, one huge burst or one outage would hide the next for thousands of buckets."""
        self.capped_until = self.bucket + self.NEW_NORMAL
        for each in self.ranges:
            lower, upper = self._limits(each)
            each.high_cap = self.mean + (upper - self.mean) * self.STRETCH_MAX
            each.low_cap = max(
                self.mean - (self.mean - lower) * self.STRETCH_MAX, each.low / self.STRETCH_MAX
            )

    def _learn(self, count: float) -> None:
        capped = self.bucket < self.capped_until
        if capped:
            count = min(max(count, self.ranges[0].low_cap), self.ranges[0].high_cap)
        self.learned += 1
        span = min(self.learned, self.MEAN_SPAN)
        self.mean += (count - self.mean) / span
        if self.learned > 1:
            self.jitter += (abs(count - self.previous) - self.jitter) / span
        self.previous = count
        mean, decay = self.mean, 0.5 ** (1 / self.HALF_LIFE)
        for each in self.ranges:
            each.waiting.append(min(max(each.level, each.low_cap), each.high_cap) if capped else each.level)
            if self.learned <= each.span:
                # The first levels are averages of too few buckets, and vary too much to mark a range.
                each.low = each.high = each.waiting.pop()
            elif len(each.waiting) >= each.span:
                level = each.waiting.pop(0)
                each.low = min(level, mean + (each.low - mean) * decay)
                each.high = max(level, mean + (each.high - mean) * decay)
