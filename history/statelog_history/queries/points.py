"""Ways to name one moment in an agent's history."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any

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

    @classmethod
    def parse(cls, text: str) -> "Point":
        """Read "7", "latest", a time, or a name and a value, as in "checkpoint:paid"."""
        name, _, value = text.partition(":")
        if (name := name.replace("-", "_")) in (
            "checkpoint",
            "before_alert",
            "before_cause",
            "before_change",
        ):
            named: dict[str, Any] = {name: value}
            return cls(**named)
        if number := re.fullmatch(r"v?(-?[0-9]{1,30})", text.strip()):
            return cls(version=int(number[1]))
        return cls() if text.strip().lower() == "latest" else cls(at=text)


LATEST = Point()
