"""The server's standing retention: `--retention` and `--retention-policies` together."""

from dataclasses import dataclass
from pathlib import Path

from statelog_history.admin.policies import FOREVER, Policies, parse_policies
from statelog_processors.rules.source import read_file
from statelog_schemas.times import now_us

ROUND_SECONDS_MIN, ROUND_SECONDS_MAX = 1.0, 3600.0


@dataclass(frozen=True)
class StandingRetention:
    period_us: int | None = None
    file: Path | None = None

    def __bool__(self) -> bool:
        return bool(self.period_us or self.file)

    def policies(self) -> Policies:
        """The file is read each time, so that a new hold needs no restart.

        A mistake in it raises, and so removes nothing: the policies before it may lack that very hold.
        """
        now = now_us()
        named = parse_policies(read_file(self.file), str(self.file), now) if self.file else Policies()
        return named.with_default(max(0, now - self.period_us) if self.period_us else None)

    def round_seconds(self) -> float:
        """The time between two rounds: an hour, or the shortest period if that is less."""
        times = [each.before_us for each in self.policies().in_order if each.before_us != FOREVER]
        shortest = (now_us() - max(times, default=0)) / 1e6
        return min(max(ROUND_SECONDS_MIN, shortest), ROUND_SECONDS_MAX)
