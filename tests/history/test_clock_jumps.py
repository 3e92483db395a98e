"""Reads by time, for an agent whose clock was wrong for a while."""

from dataclasses import replace

import pytest

from statelog_history.queries.backtest import records_by_time
from statelog_history.queries.group_snapshot import snapshot
from statelog_history.reader import Reader
from statelog_processors.core.backtest import backtest
from statelog_processors.rules.loader import parse_rules
from statelog_schemas.errors import UnknownVersion
from statelog_schemas.times import now_us
from statelog_sinks.clickhouse.store import Entry
from tests.support.audited import counting

MINUTE, HOUR, YEAR = 60 * 10**6, 3600 * 10**6, 365 * 86400 * 10**6


def versions_by_minute(store, errors):
    """Version n is made and stored in minute 10 n of the day before, by a clock that is off by errors[n]."""
    start = now_us() - 24 * HOUR
    chain = counting("a", 0, start_us=start)
    for version, error in enumerate(errors[1:], 1):
        chain.head = replace(chain.head, time_us=0)
        chain.add({"n": version}, time_us=start + 10 * version * MINUTE + error)
    store.insert([Entry(each, -1, n, start + 10 * n * MINUTE) for n, each in enumerate(chain.records)])
    with pytest.raises(UnknownVersion, match="before the first"):
        Reader(store).version_at("a", start - MINUTE)
    times = [start + (10 * version + 5) * MINUTE for version in range(len(errors))]
    found = [Reader(store).version_at("a", time_us) for time_us in (*times, now_us())]
    assert [snapshot(Reader(store), ["a"], each)["agents"][0]["version"] for each in times] == found[:-1]
    return found


@pytest.mark.parametrize(
    "errors",
    [[0, 0, YEAR, 0, 0], [0, 0, YEAR, YEAR, YEAR], [0, 2 * HOUR, 0, 0, 0], [0, 0, 0, 0, 0]],
    ids=["a year ahead once", "a year ahead from then on", "ahead by a time that has passed", "right"],
)
def test_a_clock_that_was_ahead_spoils_no_read_by_time(chdb_store, errors):
    assert versions_by_minute(chdb_store, errors) == [0, 1, 2, 3, 4, 4]


def test_a_backdated_record_counts_from_the_one_before_it(chdb_store):
    assert versions_by_minute(chdb_store, [0, 0, 0, -YEAR, 0]) == [0, 1, 3, 3, 4, 4]


def test_a_backtest_goes_on_through_a_record_from_a_year_ahead(chdb_store):
    versions_by_minute(chdb_store, [0, 0, YEAR, 0, 0])
    rules = parse_rules(b'rules: [{alert: Large, invariant: "state.n < 3"}]')
    alerts = backtest(rules, records_by_time(Reader(chdb_store), until_us=now_us()), now_us())
    assert [(each.version, each.started_us < now_us()) for each in alerts if each.rule == "Large"] == [
        (3, True)
    ]
