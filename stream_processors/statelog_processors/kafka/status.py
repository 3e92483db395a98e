"""What a worker shows of itself to other threads."""

import time
from collections import Counter

# A worker that has not been in touch with its group for this long is not ready.
SILENCE_SECONDS_MAX = 15
# Nor is one whose rules have been behind for this long on end.
BEHIND_SECONDS_MAX = 15


class WorkerStatus:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.gauges = {
            "agents_in_memory": 0.0,
            "partitions": 0.0,
            "lag": 0.0,
            "delay_seconds": 0.0,
            "rules_rejected": 0.0,
            "rules_paused": 0.0,
        }
        self.running = False
        self._progressed = self._level = time.monotonic()

    def note_level(self, is_level: bool) -> None:
        """Say whether the rules have seen all but the last few seconds of the log."""
        if is_level:
            self._level = time.monotonic()

    def progress(self) -> None:
        self._progressed = time.monotonic()

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._progressed

    @property
    def ready(self) -> bool:
        """Its tables are recovered, it has just read its partitions and committed, and it keeps up."""
        keeps_up = time.monotonic() - self._level < BEHIND_SECONDS_MAX
        return self.running and keeps_up and self.silent_seconds < SILENCE_SECONDS_MAX

    def stats(self) -> dict[str, float]:
        names = ("records", "duplicates", "dead_letters", "alerts", "rule_errors", "rule_timeouts")
        return {**{name: self.counts[name] for name in names}, **self.gauges}
