"""The fields that several formats share, read with a clear error."""

import json
from typing import Any, TypeVar

from statelog_schemas.errors import InvalidInput
from statelog_schemas.times import parse_time

T = TypeVar("T")

TIME_KEYS = ("time", "timestamp", "created_at", "created", "ts")
_NAMES: dict[Any, str] = {dict: "an object", list: "a list", str: "a string"}


def typed(holder: Any, key: str, kind: type[T]) -> T:
    """A field of some type. One that is absent or null is empty."""
    if type(holder) is not dict:
        raise InvalidInput("Expected an object.")
    if (value := holder.get(key)) is None:
        return kind()
    if not isinstance(value, kind):
        raise InvalidInput(f'"{key}" must be {_NAMES[kind]}.')
    return value


def name_of(holder: dict[str, Any], *keys: str) -> str:
    """The first of some fields that holds an id."""
    return next((str(holder[key]) for key in keys if type(holder.get(key)) in (str, int)), "")


def timed(holder: dict[str, Any], unit_us: int | None = None) -> dict[str, Any]:
    """The Record's fields for a time. A number is seconds, or milli-, micro- or nanoseconds by its size."""
    value = next((holder[key] for key in TIME_KEYS if holder.get(key) not in (None, "")), None)
    if value is None:
        return {}
    if type(value) is str and not value.strip().replace(".", "", 1).isdecimal():
        return {"time_us": parse_time(value, 0)}
    if type(value) not in (int, float, str) or not 0 <= (number := float(str(value))) < 1e19:
        raise InvalidInput(f"{str(value)[:40]!r} is not a time.")
    if unit_us is None and number < 1e8:
        raise InvalidInput(f"{value!r} is too small for a time since 1970. Write it in ISO 8601.")
    scale = unit_us or next(scale for scale in (1e6, 1e3, 1, 1e-3) if number * scale < 1e17)
    return {"time_us": round(number * scale)}


def embedded(text: Any) -> Any:
    """What a string of JSON holds, or else the value itself."""
    try:
        return json.loads(text) if type(text) is str else text
    except (ValueError, RecursionError):
        return text
