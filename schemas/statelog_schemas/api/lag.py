"""How far the store is behind what has been delivered, as the headers of each read's answer say it."""

from collections.abc import Mapping
from typing import NamedTuple

RECORDS_HEADER = "Statelog-Lag-Records"
AGE_HEADER = "Statelog-Lag-Age"

_UNKNOWN = "unknown"


class Lag(NamedTuple):
    """So many records were delivered and not yet stored, `age_seconds` before the read began.

    `records` is None if the server cannot tell, as while Kafka does not answer.
    """

    records: int | None
    age_seconds: float = 0.0

    def headers(self) -> dict[str, str]:
        records = _UNKNOWN if self.records is None else str(self.records)
        return {RECORDS_HEADER: records, AGE_HEADER: f"{self.age_seconds:.1f}"}

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> "Lag | None":
        """None for an answer that does not say."""
        try:
            records = headers[RECORDS_HEADER]
            return cls(None if records == _UNKNOWN else int(records), float(headers[AGE_HEADER]))
        except (KeyError, ValueError):
            return None
