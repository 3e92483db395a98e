"""The default spike rule on a whole type, over hours and days: drops, rises, habits, outages and restarts."""

import json
from pathlib import Path

import numpy
import pytest

from benchmarks.rate_traffic import DAY as INTERVALS_PER_DAY
from benchmarks.rate_traffic import SHAPES, rule_alerts, traffic
from statelog_processors.core.alerting import NEVER
from statelog_processors.core.backtest import backtest
from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_processors.local import LocalProcessor
from statelog_processors.rules.loader import load_rules, parse_rules
from statelog_processors.rules.scripts import run_scripts
from statelog_processors.rules.source import RulesError
from tests.support.chains import Chain

SECOND = 1_000_000
MINUTE, HOUR, DAY = 60 * SECOND, 3600 * SECOND, 86_400 * SECOND
MIDNIGHT = 19_700 * DAY


def agent(name, times):
    """Records at these times since MIDNIGHT."""
    first, *rest = times
    chain = Chain(name, {}, start_us=MIDNIGHT + first)
    for number, time_us in enumerate(rest):
        chain.add_logged({"n": number}, time_us=MIDNIGHT + time_us)
    return chain.records


def in_order(*agents):
    return sorted((record for records in agents for record in records), key=lambda record: record.time_us)


def steady(until, start=0, every=15 * SECOND):
    return list(range(start, until, every))


def spike_rule(settings):
    return parse_rules(f"rules: [{{alert: Spike, spike: {settings}}}]".encode())


def replayed(*agents, until=0, rules=None):
    return backtest(rules or load_rules(None), in_order(*agents), until and MIDNIGHT + until)


def live(folder, records, until, *, down=(0, 0), arrival=None, restart_every=NEVER):
    """Every change of an alert in embedded mode. No timer runs and nothing is read while it is `down`."""
    arrivals = [
        (arrival(each.time_us - MIDNIGHT) if arrival else each.time_us - MIDNIGHT) for each in records
    ]
    log = sorted(((at, each) for at, each in zip(arrivals, records, strict=True)), key=lambda each: each[0])
    folder.mkdir(exist_ok=True)
    processor, alerts = LocalProcessor(folder, None), []
    position = 0
    for now in range(30 * SECOND, until, 30 * SECOND):
        if down[0] <= now < down[1]:
            continue
        while position < len(log) and log[position][0] <= now:
            processor.process(log[position][1], position, MIDNIGHT + log[position][0])
            position += 1
        processor.tick(MIDNIGHT + now, caught_up=True)
        alerts += processor.take_alerts()
        if now % restart_every == 0:
            processor.save(everything=True)
            processor.close()
            processor = LocalProcessor(folder, None)
    processor.close()
    return [each for each in alerts if each.kind != "clock_skew"]


def test_the_scripted_histories_pass():
    results = run_scripts(Path(__file__).with_name("rates_test.yml"))
    assert [result.problems for result in results] == [[]] * 4


@pytest.mark.parametrize(
    ("after", "wrote"), [([], "no records"), (steady(9 * HOUR, 3 * HOUR, 5 * MINUTE), "1 record")]
)
def test_a_fall_to_nothing_or_nearly_nothing_is_one_alert_that_stays(after, wrote):
    [alert] = replayed(agent("a", steady(3 * HOUR) + after), until=9 * HOUR)
    assert (alert.rule, alert.agent_id, alert.agent_type, alert.status) == ("Spike", "", "test", "firing")
    assert alert.summary == (
        f"The rate of this type has dropped: its agents wrote {wrote} in 5 min, where about 20 were expected."
    )
    assert alert.started_us <= MIDNIGHT + 3 * HOUR + 5 * MINUTE
    assert json.loads(alert.values)["expected"] == 20


def test_a_second_outage_is_a_second_alert():
    times = steady(3 * HOUR) + steady(5 * HOUR, 4 * HOUR) + steady(7 * HOUR, 6 * HOUR)
    alerts = replayed(agent("a", times))
    assert [(each.started_us - MIDNIGHT, each.status) for each in alerts] == [
        (3 * HOUR, "resolved"),
        (5 * HOUR, "resolved"),
    ]


def test_a_lasting_rise_that_no_second_shows_is_one_alert():
    [alert] = replayed(agent("a", steady(3 * HOUR) + steady(4 * HOUR, 3 * HOUR, 2 * SECOND)))
    assert alert.summary == (
        "The rate of this type has risen: "
        "its agents wrote 150 records in 5 min, where about 20 were expected."
    )


def test_one_agents_burst_is_not_also_an_alert_on_its_type():
    alerts = replayed(agent("a", steady(3 * HOUR) + steady(3 * HOUR + 10 * SECOND, 3 * HOUR, 10_000)),
                      agent("b", steady(4 * HOUR)), agent("c", steady(4 * HOUR, 3 * HOUR)))  # fmt: skip
    assert [each.agent_id for each in alerts] == ["a"]


def crowd(night, at):
    return [agent(f"crowd-{night}-{n}", steady(at + 3 * SECOND, at, SECOND // 4)) for n in range(20)]


def young_agent(night, at):
    return [agent(f"job-{night}", steady(at + 2 * SECOND, at, 8_000))]


def slow_job(night, at):
    return [agent(f"job-{night}", steady(at + 10 * MINUTE, at, 2 * SECOND))]


@pytest.mark.parametrize("job", [crowd, young_agent, slow_job, "an agent that lives on"])
def test_a_nightly_job_alerts_twice_and_then_only_at_another_hour(job):
    # It starts up to 20 minutes late. On the last day it also runs at three in the afternoon.
    starts = [night * DAY + 3 * HOUR + night * 7 % 20 * MINUTE for night in range(5)] + [4 * DAY + 15 * HOUR]
    usual = [agent(f"usual-{n}", steady(5 * DAY, 4 * n * MINUTE, 20 * MINUTE)) for n in range(5)]
    if callable(job):
        jobs = [each for night, at in enumerate(starts) for each in job(night, at)]
    else:
        jobs = [agent("job", [0, *(time for at in starts for time in steady(at + 2 * SECOND, at, 8_000))])]
    hours = {(each.started_us - MIDNIGHT) // HOUR for each in replayed(*usual, *jobs)}
    assert hours == {3, 24 + 3, 4 * 24 + 15}


def test_a_type_that_only_ever_runs_at_night_is_left_alone_once_that_is_known():
    nights = [agent(f"job-{n}", steady(n * DAY + 3 * HOUR, n * DAY, MINUTE // 2)) for n in range(6)]
    days = [(each.started_us - MIDNIGHT) // DAY for each in replayed(*nights, until=6 * DAY)]
    assert days and max(days) < 2


def test_a_silent_noon_alerts_though_every_night_and_weekend_is_silent():
    counts = [100 * SHAPES["office hours"](at) for at in range(15 * INTERVALS_PER_DAY)]
    noon = 14 * INTERVALS_PER_DAY + 144  # On a Monday.
    counts[noon : noon + 6] = [0] * 6
    late = [each.started_us // (5 * MINUTE) for each in rule_alerts(counts) if each.started_us > 7 * DAY]
    assert late == [noon]


@pytest.mark.parametrize("rate", [5, 5000])
@pytest.mark.parametrize("shape", SHAPES)
def test_ordinary_traffic_is_quiet_after_its_first_week(shape, rate):
    alerts = rule_alerts(traffic(shape, rate, 16, numpy.random.default_rng(3)))
    assert [each.summary for each in alerts if each.started_us > 8 * DAY] == []


OUTAGE = 3 * HOUR + 70 * SECOND


@pytest.mark.parametrize("minutes", [2, 3, 4, 7, 60])
@pytest.mark.parametrize("records_are", ["in the log", "shipped late", "lost"])
def test_our_own_outage_is_no_drop_and_hides_no_later_one(tmp_path, minutes, records_are):
    end = OUTAGE + minutes * MINUTE
    times = [
        at for at in steady(5 * HOUR, every=10 * SECOND) if records_are != "lost" or not OUTAGE <= at < end
    ]

    def arrival(at):
        return end + MINUTE if records_are == "shipped late" and OUTAGE <= at < end + MINUTE else at

    alerts = live(tmp_path, agent("a", times), 5 * HOUR + 10 * MINUTE, down=(OUTAGE, end), arrival=arrival)
    assert [(each.started_us - MIDNIGHT, each.status) for each in alerts] == [(5 * HOUR, "firing")]


def test_a_type_that_died_during_our_outage_is_reported_after_it(tmp_path):
    [alert] = live(tmp_path, agent("a", steady(OUTAGE)), 5 * HOUR, down=(OUTAGE, 4 * HOUR))
    assert 4 * HOUR < alert.started_us - MIDNIGHT < 4 * HOUR + 15 * MINUTE


def test_producers_that_work_off_a_backlog_for_an_hour_are_no_drop(tmp_path):
    def arrival(at):
        return 4 * HOUR + (at - 3 * HOUR) // 2 if 3 * HOUR <= at < 5 * HOUR else at

    records = agent("a", steady(6 * HOUR))
    assert live(tmp_path, records, 6 * HOUR, down=(3 * HOUR, 4 * HOUR), arrival=arrival) == []


def test_a_drop_ends_once_its_records_turn_out_to_have_been_on_their_way(tmp_path):
    def arrival(at):
        return 4 * HOUR if 3 * HOUR <= at < 4 * HOUR else at

    alerts = live(tmp_path, agent("a", steady(5 * HOUR)), 4 * HOUR + 7 * MINUTE, arrival=arrival)
    assert [each.status for each in alerts] == ["firing", "resolved"]


def test_another_worker_that_falls_behind_is_no_drop():
    stages, summaries = Stages(load_rules(None), NoTable()), []
    for position, record in enumerate(agent("a", steady(5 * HOUR, every=10 * SECOND))):
        stages.agents.process(record, position, record.time_us)
        # For an hour it gets through a quarter of what arrives, and then it catches up.
        slow = record.time_us - MIDNIGHT - 3 * HOUR
        at = min(slow * 4, HOUR + slow // 10) if 0 < slow < HOUR * 10 // 9 else slow
        summaries += [(MIDNIGHT + 3 * HOUR + at, each) for each in stages.agents.take_summaries()]
    for now_us, summary in summaries:
        stages.run_until(now_us)
        stages.groups.process(summary, NEVER, now_us)
    assert stages.take_alerts() == []


def test_restarts_change_no_alert(tmp_path):
    times = steady(3 * HOUR) + steady(5 * HOUR, 4 * HOUR) + steady(5 * HOUR + 20 * MINUTE, 5 * HOUR, SECOND)
    records = agent("a", times + steady(6 * HOUR, 5 * HOUR + 20 * MINUTE))
    unbroken = live(tmp_path / "unbroken", records, 6 * HOUR)
    assert [each.status for each in unbroken] == ["firing", "resolved"] * 2
    assert live(tmp_path / "restarted", records, 6 * HOUR, restart_every=7 * MINUTE) == unbroken


def saved_types(stages):
    keys = [key for key, group in stages.groups.live.items() if group.name == "test"]
    return {key: stages.groups.encode(stages.groups.live[key]).value for key in keys}


@pytest.mark.parametrize("damage", [None, {"detector": "x"}, 7], ids=["first release", "damaged", "no map"])
def test_an_old_or_damaged_memory_stops_nothing(damage):
    rules, records = spike_rule("{}"), agent("a", steady(4 * HOUR))
    earlier = Stages(rules, NoTable())
    for position, record in enumerate(records[:100]):
        earlier.agents.process(record, position, record.time_us)
    earlier.run_until(records[99].time_us)
    [(key, value)] = saved_types(earlier).items()
    stages = Stages(rules, NoTable())
    group = stages.groups.live[key] = stages.groups.decode(value)
    for name in ("rate", "past_bursts", "past_surges"):
        del group.memory[name]
    if damage is not None:
        group.memory["rate"] = damage
    stages.agents = earlier.agents
    for position, record in enumerate(records[100:], 100):
        stages.run_until(record.time_us)
        stages.agents.process(record, position, record.time_us)
    stages.run_until(MIDNIGHT + 5 * HOUR)
    fired = [each.rule for each in stages.take_alerts() if each.status == "firing"]
    assert fired == ["RuleFailed"] * (damage is not None) + ["Spike"]


def test_a_type_that_is_gone_needs_no_timer_and_little_memory():
    stages = Stages(load_rules(None), NoTable())
    for position, record in enumerate(agent("a", steady(3 * HOUR))):
        stages.run_until(record.time_us)
        stages.agents.process(record, position, record.time_us)
    stages.run_until(MIDNIGHT + 7 * DAY)
    assert [each.status for each in stages.take_alerts()] == ["firing", "resolved"]
    assert max(map(len, saved_types(stages).values())) < 8000
    stages.run_until(MIDNIGHT + 9 * DAY)
    assert stages.groups.next_timer_us() == NEVER
    assert max(map(len, saved_types(stages).values())) < 1000


@pytest.mark.parametrize("jump", [365 * DAY, -365 * DAY])
def test_a_jump_of_the_servers_clock_is_no_drop_and_a_later_drop_is_seen(jump):
    stages = Stages(spike_rule("{}"), NoTable())
    wrong = range(3 * HOUR, 3 * HOUR + MINUTE)
    for position, record in enumerate(agent("a", steady(4 * HOUR))):
        now_us = record.time_us + jump * (record.time_us - MIDNIGHT in wrong)
        stages.agents.process(record, position, now_us)
        stages.tick(now_us)
    for now in range(4 * HOUR, 5 * HOUR, MINUTE):
        stages.tick(MIDNIGHT + now)
    alerts = [each for each in stages.take_alerts() if each.kind == "spike"]
    assert [each.started_us - MIDNIGHT for each in alerts] == [4 * HOUR]


def test_drops_can_be_switched_off_and_the_interval_set():
    assert replayed(agent("a", steady(3 * HOUR)), until=4 * HOUR, rules=spike_rule("{drops: false}")) == []
    quick = agent("a", steady(5 * MINUTE, every=SECOND // 2))
    [alert] = replayed(quick, until=6 * MINUTE, rules=spike_rule("{interval: 10s}"))
    assert "no records in 10 s, where about 20 were expected" in alert.summary


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("{interval: 1s}", "at least 10 s"),
        ("{interval: 90s, bucket: 1m}", "whole number of buckets of 60 s"),
        ("{drops: never}", "expected one of: true, false"),
    ],
)
def test_a_wrong_setting_is_refused(settings, message):
    with pytest.raises(RulesError, match=message):
        spike_rule(settings)
