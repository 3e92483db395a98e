"""How far a consumer group is behind, in records and in time, from its offsets alone."""

from collections.abc import Mapping

SAMPLES_MAX = 1000


class GroupConsumerLag:
    """One thread calls observe() every few seconds. Any may read the figures."""

    def __init__(self) -> None:
        self.records = 0
        # For how long the oldest record that the group is not done with has been seen waiting.
        self.seconds = 0.0
        self._observed = False
        # When each look was taken that the group has not yet caught up with, and the partitions' ends then.
        self._samples: list[tuple[float, dict[int, int]]] = []

    def observe(self, progress: Mapping[int, tuple[int, int]], now: float) -> None:
        """`progress` has, for each partition, the offset up to which the group is done and the end."""
        self._samples.append((now, {number: end for number, (_, end) in progress.items()}))
        # A topic that was made anew ends before an earlier look said.
        self._samples = [
            (taken, ends)
            for taken, ends in self._samples
            if any(done < min(end, ends.get(number, 0)) for number, (done, end) in progress.items())
        ]
        if len(self._samples) > SAMPLES_MAX:
            del self._samples[1::2]
        self.records = sum(end - done for done, end in progress.values())
        self.seconds = now - self._samples[0][0] if self._samples else 0.0
        self._observed = True

    def stats(self) -> dict[str, float]:
        return {"lag": self.records, "behind_seconds": self.seconds} if self._observed else {}
