"""Ways to name one moment in an agent's history."""

from dataclasses import dataclass
from datetime import datetime

from statelog_schemas.errors import InvalidInput


@dataclass(frozen=True)
class Point:
    """At most one field is set. With none, it is the latest version."""

    version: int | None = None
    # Inclusive. Text is read by times.parse_time().
    at: str | datetime | None = None
    # The latest checkpoint of this name.
    checkpoint: str | None = None
    # The version before the one at which the alert with this id began.
    before_alert: str | None = None
    # The version before the first record with this cause id.
    before_cause: str | None = None
    # The version before the first change to the value at this path.
    before_change: str | None = None

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value is not None]
        if len(given) > 1:
            raise InvalidInput(f"Name one moment, not both {given[0]} and {given[1]}.")
        if self.version is not None and not 0 <= self.version < 2**63:
            raise InvalidInput(f"{self.version} is not a version. Versions count up from 0.")


LATEST = Point()
