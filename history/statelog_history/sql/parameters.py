"""Puts the values of a query's parameters, written {name:Type}, into its parsed tree. No I/O.

A value becomes one node of the tree, so it can never be read as SQL. The allow list then sees the query as
it will run.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import date
from typing import Any

from statelog_history.sql.allow_list import Node, SqlRefused, children
from statelog_schemas.errors import LimitExceeded
from statelog_schemas.times import from_us, parse_time
from statelog_sinks.clickhouse.engine import bind

# For all the values together. One that the query uses twice counts twice.
VALUES_BYTES_MAX = 64 * 1024
_TIME_TYPE = re.compile(r"(?:\w+\()*DateTime")
_CALENDAR_TYPE = re.compile(r"(?:\w+\()*(DateTime64|DateTime|Date32|Date)\b")
_DAY = re.compile(r"\d{4}-\d\d-\d\d")
# The first and last whole day of each type. Beyond them ClickHouse silently gives another day.
_DAYS = {
    "Date": (date(1970, 1, 1), date(2149, 6, 6)),
    "Date32": (date(1900, 1, 1), date(2299, 12, 31)),
    "DateTime": (date(1970, 1, 1), date(2106, 2, 6)),
    "DateTime64": (date(1900, 1, 1), date(2299, 12, 31)),
}


def put_in(tree: Node, values: Mapping[str, Any], now_us: int, parse: Callable[[str], Node]) -> bool:
    """Returns whether the tree had any parameter. `parse` is parseQueryToJSON()."""
    places = list(_places(tree))
    expressions, size = [], 0
    for place in places:
        name, kind = place["name"], place["param_type"]
        if kind == "Identifier":
            raise SqlRefused(f"The parameter {name} must stand for a value, not for a table or a column.")
        if name not in values:
            raise SqlRefused(f"The parameter {name} has no value.")
        expressions.append(_expression(name, kind, values[name], now_us))
        if (size := size + len(expressions[-1].encode())) > VALUES_BYTES_MAX:
            raise LimitExceeded(f"A query's parameters may have {VALUES_BYTES_MAX:,} bytes in all.")
    if places:
        [select] = children(parse(f"SELECT {', '.join(expressions)}")["list_of_selects"])
        for place, value in zip(places, children(select["select"]), strict=True):
            alias = {"alias": place["alias"]} if "alias" in place else {}
            place.clear()
            place.update(value, **alias)
    return bool(places)


def _places(node: Node) -> Iterator[Node]:
    if node["type"] == "QueryParameter":
        yield node
    for child in children(node):
        yield from _places(child)


def _expression(name: str, kind: str, value: Any, now_us: int) -> str:
    """Text and times get the forms by which a team's fence knows that it can use an index."""
    if kind == "String" and isinstance(value, str):
        return bind("%(value)s", {"value": value})
    if calendar := _CALENDAR_TYPE.match(kind):
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str):
                _check_day(name, calendar[1], item, now_us)
    is_time = bool(_TIME_TYPE.match(kind))
    literal = _literal(name, value, now_us if is_time else None)
    if kind == "Array(String)" and isinstance(value, list) and {type(item) for item in value} == {str}:
        return literal
    if kind == "DateTime" and isinstance(value, str):
        return f"toDateTime({literal})"
    if kind.replace(" ", "") in ("DateTime64(6)", "DateTime64(6,'UTC')") and isinstance(value, str):
        return literal
    return f"accurateCast({literal}, {bind('%(kind)s', {'kind': kind})})"


def _check_day(name: str, kind: str, text: str, now_us: int) -> None:
    if _TIME_TYPE.match(kind):
        day = from_us(parse_time(text, now_us)).date()
    elif written := _DAY.match(text):
        try:
            day = date.fromisoformat(written[0])
        except ValueError:
            raise SqlRefused(f"The parameter {name} is no date: {written[0]}.") from None
    else:
        return
    first, last = _DAYS[kind]
    if not first <= day <= last:
        raise SqlRefused(f"The parameter {name} does not fit a {kind}, which goes from {first} to {last}.")


def _literal(name: str, value: Any, now_us: int | None) -> str:
    """With `now_us`, text is read as a time."""
    if isinstance(value, list):
        if any(isinstance(item, list) for item in value):
            raise SqlRefused(f"The parameter {name} may not hold a list in a list.")
        return f"[{', '.join(_literal(name, item, now_us) for item in value)}]"
    if isinstance(value, str) and now_us is not None:
        return f"toDateTime64('{from_us(parse_time(value, now_us)):%Y-%m-%d %H:%M:%S.%f}', 6, 'UTC')"
    if isinstance(value, dict) or (isinstance(value, float) and not math.isfinite(value)):
        raise SqlRefused(
            f"The parameter {name} must be text, a number, true, false, null or a list of those."
        )
    return bind("%(value)s", {"value": value})
