"""Remembers what happened at each time of day in the past week, so that a habit can be told from news."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Self

DAY_US = 86_400_000_000
# A slot is half an hour. Slots are numbered on from day to day.
SLOTS_PER_DAY = 48
DAYS = 7
# A week, and the neighbours of its two ends.
SLOTS_MAX = DAYS * SLOTS_PER_DAY + 2


def slot_at(time_us: int) -> int:
    return time_us * SLOTS_PER_DAY // DAY_US


@dataclass(slots=True)
class DailyPeaks:
    """The highest value noted in each slot of the last week. To remember the lowest, note negated values."""

    by_slot: dict[int, float] = field(default_factory=dict)

    def note(self, slot: int, value: float) -> None:
        if (known := self.by_slot.get(slot)) is None:
            # Later slots go too, if they are over a day ahead: they came from a clock that was wrong.
            kept = range(slot - SLOTS_MAX + 1, slot + SLOTS_PER_DAY)
            self.by_slot = {at: peak for at, peak in self.by_slot.items() if at in kept}
        if known is None or value > known:
            self.by_slot[slot] = value

    def by_day(self, slot: int, reach: int = 1) -> dict[int, float]:
        """The peak within `reach` slots of this time of day, by days ago. Days with no note are left out."""
        peaks: dict[int, float] = {}
        for days_ago in range(1, DAYS + 1):
            then = slot - days_ago * SLOTS_PER_DAY
            if near := [
                self.by_slot[at] for at in range(then - reach, then + reach + 1) if at in self.by_slot
            ]:
                peaks[days_ago] = max(near)
        return peaks

    def dump(self) -> list[float]:
        """Each slot's distance from the one before it, and then its peak."""
        flat: list[float] = []
        before = 0
        for slot, peak in sorted(self.by_slot.items()):
            flat += slot - before, peak
            before = slot
        return flat

    @classmethod
    def load(cls, flat: Sequence[float]) -> Self:
        # Adding 0 refuses what is no number.
        return cls(dict(zip(accumulate(map(int, flat[::2])), (peak + 0 for peak in flat[1::2]), strict=True)))


def habit(peaks_by_day: dict[int, float]) -> float | None:
    """The highest value that was reached on two of the days, or on this weekday last week."""
    repeated = sorted(peaks_by_day.values())[-2:-1]
    if DAYS in peaks_by_day:
        repeated.append(peaks_by_day[DAYS])
    return max(repeated, default=None)
