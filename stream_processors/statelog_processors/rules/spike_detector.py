"""Finds bursts in a series of counts, with no threshold to choose.

A bucket is a burst when it beats the series' own record, and by more than chance explains. Records are
kept for single buckets and for a short moving average, which shows a rise that is lower but lasts. Agents
work in bursts by nature, so a mean and a deviation would raise alerts all day where a record does not.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import ClassVar, Self

from statelog_schemas.errors import InvalidInput


@dataclass(slots=True)
class SpikeDetector:
    """Takes one count for each bucket of time, in constant time and space."""

    # Spans are in buckets. `python -m benchmarks.spike` shows how much the first four matter.
    HALF_LIFE: ClassVar[int] = 8000  # of a record
    MARGIN: ClassVar[float] = 1.15  # by which a record must be beaten
    RISE_MAX: ClassVar[float] = 2.0  # how far above its limit a short burst can lift a record
    SMOOTHING_SPAN: ClassVar[int] = 4
    MEAN_SPAN: ClassVar[int] = 200
    NOISE_SIGMAS: ClassVar[float] = 5.0
    WARM_UP: ClassVar[int] = 30
    QUIET: ClassVar[int] = 30  # without a burst, before another alert can start
    NEW_NORMAL: ClassVar[int] = 60  # after which a burst that goes on sets the records in full

    buckets: int = 0
    quiet_from: int = 0
    capped_until: int = 0
    mean: float = 0.0
    smoothed: float = 0.0
    peak: float = 0.0
    smoothed_peak: float = 0.0
    peak_cap: float = 0.0
    smoothed_peak_cap: float = 0.0

    @property
    def alerting(self) -> bool:
        """Whether a burst is so recent that another would belong to the same alert."""
        return self.buckets < self.quiet_from

    @property
    def threshold(self) -> float:
        """The count above which the open bucket starts an alert. Infinite in warm-up and while alerting."""
        return math.inf if self.alerting else self.burst_count

    @property
    def burst_count(self) -> float:
        """The count above which the open bucket is a burst, whether or not it would start an alert."""
        if self.buckets < self.WARM_UP:
            return math.inf
        limit, smoothed_limit = self._limits()
        return min(limit, self.smoothed + (smoothed_limit - self.smoothed) * self.SMOOTHING_SPAN)

    def observe(self, count: float) -> bool:
        """Take a closed bucket's count. True when an alert starts."""
        if not 0 <= count < math.inf:
            raise InvalidInput(f"A bucket's count must be a finite number of at least 0, not {count!r}.")
        burst = count > self.burst_count
        starts = burst and not self.alerting
        if starts:
            # Without a cap, one huge burst would hide every smaller one for thousands of buckets.
            self.peak_cap, self.smoothed_peak_cap = (limit * self.RISE_MAX for limit in self._limits())
            self.capped_until = self.buckets + 1 + self.NEW_NORMAL
        if burst:
            self.quiet_from = self.buckets + 1 + self.QUIET
        self._learn(count)
        return starts

    def observe_empty(self, buckets: int) -> None:
        """Take any number of empty buckets in bounded time."""
        # The moving average falls geometrically, and below its record everything only decays.
        while buckets > 0 and self.smoothed > self.smoothed_peak:
            self.observe(0)
            buckets -= 1
        if buckets <= 0:
            return
        young = min(buckets, max(0, self.MEAN_SPAN - self.buckets))
        self.mean *= self.buckets / (self.buckets + young) * (1 - 1 / self.MEAN_SPAN) ** (buckets - young)
        self.smoothed *= (1 - 1 / self.SMOOTHING_SPAN) ** buckets
        decay = 0.5 ** (buckets / self.HALF_LIFE)
        self.peak *= decay
        self.smoothed_peak *= decay
        self.buckets += buckets

    def dump(self) -> list[float]:
        return [float(getattr(self, field.name)) for field in fields(self)]

    @classmethod
    def load(cls, values: Sequence[float]) -> Self:
        buckets, quiet_from, capped_until, *levels = values
        return cls(int(buckets), int(quiet_from), int(capped_until), *levels)

    def _limits(self) -> tuple[float, float]:
        """The highest ordinary values of one bucket and of the moving average."""
        # The moving average varies as little as a plain average of this many buckets.
        averaged = 2 * self.SMOOTHING_SPAN - 1
        return (
            max(self.peak * self.MARGIN, self._chance_limit(self.mean)),
            max(self.smoothed_peak * self.MARGIN, self._chance_limit(self.mean * averaged) / averaged),
        )

    def _chance_limit(self, expected: float) -> float:
        # The root of a Poisson count plus 3/8 has a deviation of about 1/2 (Anscombe's transform).
        return (math.sqrt(expected + 3 / 8) + self.NOISE_SIGMAS / 2) ** 2

    def _learn(self, count: float) -> None:
        capped = self.buckets < self.capped_until
        self.buckets += 1
        self.mean += (count - self.mean) / min(self.buckets, self.MEAN_SPAN)
        self.smoothed += (count - self.smoothed) / self.SMOOTHING_SPAN
        high = min(count, self.peak_cap) if capped else count
        smoothed_high = min(self.smoothed, self.smoothed_peak_cap) if capped else self.smoothed
        decay = 0.5 ** (1 / self.HALF_LIFE)
        self.peak = max(high, self.peak * decay)
        self.smoothed_peak = max(smoothed_high, self.smoothed_peak * decay)
