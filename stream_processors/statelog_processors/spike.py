"""Finds bursts in a series of counts, with no threshold to choose."""

import math
from dataclasses import astuple, dataclass
from typing import Self

WARM_UP_BUCKETS = 30
PEAK_DECAY = 0.9995
MARGIN = 1.1
NOISE_SIGMAS = 5.0


@dataclass(slots=True)
class SpikeDetector:
    """Takes one count for each bucket of time, and tells when a burst starts."""

    buckets: int = 0
    mean: float = 0.0
    peak: float = 0.0

    @property
    def threshold(self) -> float:
        """The count above which the open bucket starts an alert. Infinite while none can start."""
        if self.buckets < WARM_UP_BUCKETS:
            return math.inf
        return max(self.peak * MARGIN, (math.sqrt(self.mean + 0.375) + NOISE_SIGMAS / 2) ** 2)

    def observe(self, count: float) -> bool:
        """Take a closed bucket's count. True when an alert starts."""
        starts = count > self.threshold
        self.buckets += 1
        self.mean += (count - self.mean) / min(self.buckets, 200)
        self.peak = max(count, self.peak * PEAK_DECAY)
        return starts

    def observe_empty(self, buckets: int) -> None:
        """Take any number of empty buckets in bounded time."""
        early = min(buckets, max(0, 200 - self.buckets))
        for _ in range(early):
            self.observe(0)
        self.buckets += buckets - early
        self.mean *= (1 - 1 / 200) ** (buckets - early)
        self.peak *= PEAK_DECAY ** (buckets - early)

    def dump(self) -> list[float]:
        return [float(value) for value in astuple(self)]

    @classmethod
    def load(cls, values: list[float]) -> Self:
        buckets, mean, peak = values
        return cls(int(buckets), mean, peak)
