from datetime import datetime

import pytest

from statelog_schemas.errors import InvalidInput
from statelog_schemas.times import format_us, parse_duration, parse_time, to_us

NOW = to_us(datetime(2026, 3, 1, 11, 0))


@pytest.mark.parametrize(
    "typed",
    [
        "2026-03-01T09:30:00Z",
        "2026-03-01 09:30",
        " 2026-03-01t09:30:00z ",
        "2026-03-01T10:30:00+01:00",
        "2026-03-01 04:30:00 -0500",
        "2026/03/01 09:30:00 UTC",
        "90m ago",
        "1h30m ago",
        "1.5 hours ago",
    ],
)
def test_spellings_of_one_moment(typed):
    assert format_us(parse_time(typed, NOW)) == "2026-03-01T09:30:00.000000Z"


@pytest.mark.parametrize("typed", ["01/03/2026", "yesterday-ish", "10 ago", "10 parsecs ago", ""])
def test_an_unclear_time_is_refused(typed):
    with pytest.raises(InvalidInput):
        parse_time(typed, NOW)


def test_a_duration_needs_a_unit():
    assert parse_duration("250ms") == 250_000
    with pytest.raises(InvalidInput, match="unit"):
        parse_duration("10")
