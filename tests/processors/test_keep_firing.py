"""`keep_firing_for`: an alert outlasts its condition by that long."""

import pytest

from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_processors.local import LocalProcessor
from statelog_processors.rules.loader import parse_rules
from tests.support.chains import START_US, Chain

SECOND_US = 1_000_000
RISK = "invariant: state.risk <= 1"


def risks(by_second):
    chain = Chain("a", {"risk": 0})
    for second, risk in by_second.items():
        chain.add({"risk": risk}, time_us=START_US + second * SECOND_US)
    return chain.records


def statuses(settings, records, backlog=False):
    """Each change of status as (second, status, version at which the alert began)."""
    stages = Stages(parse_rules(f"rules: [{{alert: Tested, {settings}}}]".encode()), NoTable())
    seen = []
    for position, record in enumerate(records):
        arrival_us = records[-1].time_us if backlog else record.time_us
        stages.run_until(arrival_us - 1)
        stages.agents.process(record, position, arrival_us)
    stages.run_until(START_US + 3600 * SECOND_US)
    for alert in stages.take_alerts():
        if alert.rule == "Tested":
            seen.append(((alert.updated_us - START_US) // SECOND_US, alert.status, alert.version))
    return seen


@pytest.mark.parametrize(
    ("more", "history", "expected"),
    [
        ("", {1: 2, 5: 0}, [(1, "firing", 1), (5, "resolved", 1)]),
        ("keep_firing_for: 30s", {1: 2, 5: 0}, [(1, "firing", 1), (35, "resolved", 1)]),
        ("keep_firing_for: 30s", {1: 2}, [(1, "firing", 1)]),
        # Later good records do not put the end off.
        ("keep_firing_for: 30s", {1: 2, 5: 0, 20: 1, 30: 0}, [(1, "firing", 1), (35, "resolved", 1)]),
        # A relapse belongs to the same alert, and the time counts from the last recovery.
        ("keep_firing_for: 30s", {1: 2, 5: 0, 20: 2, 60: 0}, [(1, "firing", 1), (90, "resolved", 1)]),
        (
            "keep_firing_for: 30s",
            {1: 2, 5: 0, 40: 2},
            [(1, "firing", 1), (35, "resolved", 1), (40, "firing", 3)],
        ),
        # An alert that never fired is not kept.
        ("for: 10s, keep_firing_for: 30s", {1: 2, 5: 0}, [(1, "pending", 1), (5, "resolved", 1)]),
        (
            "for: 10s, keep_firing_for: 30s",
            {1: 2, 15: 0},
            [(1, "pending", 1), (11, "firing", 1), (45, "resolved", 1)],
        ),
    ],
)
def test_an_alert_resolves_that_long_after_its_condition_ends(more, history, expected):
    assert statuses(f"{RISK}, {more}", risks(history)) == expected


def test_it_is_added_to_the_window_of_a_rate():
    records, rate = risks({1: 1, 2: 2}), "rate: {above: 2, per: 10s}"
    assert statuses(rate, records) == [(2, "firing", 2), (12, "resolved", 2)]
    assert statuses(f"{rate}, keep_firing_for: 30s", records) == [(2, "firing", 2), (42, "resolved", 2)]


def test_a_backlog_gives_the_same_alerts_as_live_traffic():
    records, settings = risks({1: 2, 5: 0, 20: 2, 25: 0, 70: 2}), f"{RISK}, keep_firing_for: 30s"
    for backlog in (False, True):
        seen = [each[1:] for each in statuses(settings, records, backlog)]
        assert seen == [("firing", 1), ("resolved", 1), ("firing", 5)]


def test_the_time_that_is_left_survives_a_restart(tmp_path):
    rules = tmp_path / "rules.yml"
    rules.write_text(f"rules: [{{alert: Tested, {RISK}, keep_firing_for: 30s}}]")
    first = LocalProcessor(tmp_path, rules)
    for position, record in enumerate(risks({1: 2, 5: 0})):
        first.process(record, position, record.time_us)
    [fired] = first.take_alerts()
    first.save(everything=True)
    first.close()

    second = LocalProcessor(tmp_path, rules)
    second.tick(START_US + 34 * SECOND_US, caught_up=True)
    assert second.take_alerts() == []
    second.tick(START_US + 35 * SECOND_US, caught_up=True)
    assert [(alert.id, alert.status) for alert in second.take_alerts()] == [(fired.id, "resolved")]
    second.close()
