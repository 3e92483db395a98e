"""Rates and sums over a range of time, on each kind of ClickHouse."""

from statelog import Cause, Usage
from statelog_history.queries import fleet
from statelog_history.reader import Reader
from statelog_schemas.record.marks import RunMark
from statelog_schemas.times import format_us
from tests.history.test_calls import Script
from tests.support.chains import START_US, Chain
from tests.support.stores import put

SECOND_US = 10**6


def test_a_step_that_the_range_cuts_short_has_the_rate_of_its_part(store):
    steady = Chain("a", {"n": 0}, step_us=SECOND_US // 5)
    for number in range(1, 150):
        steady.add({"n": number})
    put(store, steady)
    scope = fleet.FleetRange(START_US + 6 * SECOND_US, START_US + 22 * SECOND_US - 1)
    rows = fleet.rate(Reader(store), scope, 10)["rows"]
    assert [(row["mutations"], round(row["per_second"], 3)) for row in rows] == [(20, 5), (50, 5), (10, 5)]
    assert fleet.rate(Reader(store), fleet.FleetRange(0, scope.until_us))["since"] == format_us(START_US)


def test_runs_are_summed_beside_calls_and_count_for_each_model_that_they_called(store):
    def run(script, name, status, *models):
        script.add(run=RunMark(name, "running"))
        for model in models:
            usage = Usage(10, 1, cost_usd=0.5 if model == "big" else None)
            script.add(cause=Cause("llm_call", model, usage=usage), run=RunMark(name))
        return script.add(run=RunMark(name, status))

    def sums(by, since_us=0, order="cost"):
        rows = fleet.usage(Reader(store), fleet.FleetRange(since_us, 2 * START_US), by, 9, order)
        return [(it["key"], it["llm_calls"], it["cost_usd"], it["runs"], it["failed_runs"]) for it in rows]

    busy = run(Script("a", tags={"team": "x", "zone": "eu"}), "1", "succeeded", "big", "big")
    put(store, run(busy, "2", "failed", "big", "own"), run(Script("b", tags={"team": "y"}), "1", "failed"))

    assert sums("fleet") == [("", 4, 1.5, 3, 2)]
    assert sums("model") == [("big", 3, 1.5, 2, 1), ("own", 1, None, 1, 1)]
    assert sums("tag") == [("team=x", 4, 1.5, 2, 1), ("zone=eu", 4, 1.5, 2, 1), ("team=y", 0, None, 1, 1)]
    assert sums("model", START_US + 7 * SECOND_US, "tokens") == [
        ("own", 1, None, 1, 1),
        ("big", 0, None, 1, 1),
    ]
