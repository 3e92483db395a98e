"""Times and durations as people type them. A time without a zone is UTC."""

import re
import time
from datetime import UTC, datetime, timedelta

from statelog_schemas.errors import InvalidInput

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_UNITS = {
    name: microseconds
    for names, microseconds in (
        ("ms millisecond milliseconds", 1_000),
        ("s sec secs second seconds", 1_000_000),
        ("m min mins minute minutes", 60_000_000),
        ("h hr hrs hour hours", 3_600_000_000),
        ("d day days", 86_400_000_000),
        ("w week weeks", 604_800_000_000),
    )
    for name in names.split()
}
_TERM = r"([0-9]{1,12}(?:\.[0-9]{1,9})?) ?([a-z]+) ?"
_MINUTES_OR_MONTHS = re.compile(r"[0-9] ?m(?![a-z])", re.IGNORECASE)
_SLASHED_DATE = re.compile(r"^([0-9]{4})/([0-9]{2})/")
_SPACED_ZONE = re.compile(r" ?(UTC|GMT|Z)$| (?=[+-][0-9:]+$)")


def now_us() -> int:
    return time.time_ns() // 1000


def to_us(moment: datetime) -> int:
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND


def from_us(time_us: int) -> datetime:
    return _EPOCH + time_us * _MICROSECOND


def format_us(time_us: int) -> str:
    return from_us(time_us).isoformat(timespec="microseconds").replace("+00:00", "Z")


def parse_duration(text: str) -> int:
    """Microseconds in a duration such as "10s", "1h30m" or "2 days"."""
    spelled = text.strip().lower()
    terms = re.findall(_TERM, spelled) if re.fullmatch(f"(?:{_TERM})+", spelled) else []
    if not terms or any(unit not in _UNITS for _, unit in terms):
        raise InvalidInput(
            f"{text[:80]!r} is not a duration. Write a number and a unit, as in 10s, 5m or 1h30m."
        )
    return round(sum(float(number) * _UNITS[unit] for number, unit in terms))


def may_mean_months(period: str) -> bool:
    """People write 6m for a period of six months, and as a duration it is six minutes."""
    return bool(_MINUTES_OR_MONTHS.search(period))


def refuse_unclear_period(period: str, what: str) -> None:
    if may_mean_months(period):
        raise InvalidInput(f"In {what}, m could be minutes or months. Write 30min, or 180d for six months.")


def parse_time(moment: str | datetime, now_us: int) -> int:
    """UTC microseconds for an ISO 8601 time, "now", or a relative time such as "10m ago"."""
    if isinstance(moment, datetime):
        return to_us(moment)
    text = moment.strip().upper()
    if text == "NOW":
        return now_us
    if text.endswith(" AGO"):
        return max(0, now_us - parse_duration(text.removesuffix(" AGO").lower()))
    try:
        return to_us(datetime.fromisoformat(_SPACED_ZONE.sub("", _SLASHED_DATE.sub(r"\1-\2-", text))))
    except (ValueError, OverflowError):
        raise InvalidInput(
            f"{moment[:80]!r} is not a time that can be read in only one way. "
            'Write the year first, as in 2026-03-01T09:30:00Z, or say "10m ago".'
        ) from None
