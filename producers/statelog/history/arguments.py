"""Python's values as a request spells them."""

from collections.abc import Mapping
from datetime import datetime

# Text is ISO 8601, "now", or as in "10m ago". A time without a zone is UTC.
Time = datetime | str


def time_text(time: Time | None) -> str | None:
    return time.isoformat() if isinstance(time, datetime) else time


def tag_pairs(tags: Mapping[str, str] | None) -> list[str]:
    return [f"{name}={value}" for name, value in (tags or {}).items()]
