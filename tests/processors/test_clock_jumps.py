"""An agent's clock jumps for a few records and comes back. Every kind that uses time is right afterwards."""

from unittest.mock import patch

import pytest

from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_processors.rules.loader import parse_rules
from statelog_schemas.record import Ref
from tests.support.chains import START_US, Chain

SECOND_US = 1_000_000
YEAR = 365 * 86_400


@pytest.fixture(params=[(YEAR, 1), (YEAR, 3), (-YEAR, 1), (-YEAR, 3), (7200, 3), (-7200, 1)], ids=str)
def jump(request):
    """By how many seconds the clock is wrong, and for how many records."""
    return request.param


@pytest.fixture(params=[False, True], ids=["live", "backlog"])
def backlog(request):
    return request.param


class Agent:
    """Writes records at true times, in seconds. From version `at`, a few are dated by a wrong clock."""

    def __init__(self, name, initial, jump=(0, 0), at=0, **common):
        self.seconds, self.wrong = jump[0], range(at, at + jump[1])
        self.chain = Chain(name, initial, start_us=self._dated(0, 0), **common)
        self.written = [(START_US, self.chain.records[0])]

    def _dated(self, second, version):
        return START_US + round((second + self.seconds * (version in self.wrong)) * SECOND_US)

    def write(self, second, state=None, **fields):
        version = len(self.written)
        time_us = self._dated(second, version)
        with patch("statelog_schemas.record.chain.now_us", lambda: time_us):
            self.chain.add_logged({"n": version} if state is None else state, time_us=time_us, **fields)
        assert self.chain.records[-1].time_us == time_us
        self.written.append((START_US + round(second * SECOND_US), self.chain.records[-1]))
        return version

    def steady(self, start, end, per_second):
        return [self.write(start + n / per_second) for n in range(round((end - start) * per_second))]


def alerts(rule, *agents, backlog=False, shared_clock=False):
    """Every change of an alert. With `shared_clock`, arrivals are dated by the agents' wrong clock too."""
    stages = Stages(parse_rules(f"rules: [{rule}]".encode()), NoTable())
    written = sorted((each for agent in agents for each in agent.written), key=lambda each: each[0])
    for position, (true_us, record) in enumerate(written):
        arrival_us = record.time_us if shared_clock else written[-1][0] if backlog else true_us
        stages.run_until(arrival_us - 1)
        stages.agents.process(record, position, arrival_us)
    stages.run_until(written[-1][0] + 5 * SECOND_US)
    return stages.take_alerts()


def fired(rule, *agents, **how):
    found = alerts(rule, *agents, **how)
    return [
        (each.agent_id, each.version)
        for each in found
        if each.status == "firing" and each.rule != "ClockSkew"
    ]


def test_rate(jump, backlog):
    rule, agent = "{alert: Fast, rate: {above: 3, per: 5s}}", Agent("a", {}, jump, at=5)
    agent.steady(2, 40, per_second=0.5)
    assert fired(rule, agent, backlog=backlog) == []
    agent = Agent("a", {}, jump, at=5)
    agent.steady(10, 10 * (5 + jump[1]), per_second=0.1)
    burst = agent.steady(100, 101, per_second=5)
    assert fired(rule, agent, backlog=backlog) in ([("a", burst[3])], [("a", burst[4])])


def test_a_rate_is_still_counted_while_the_clock_stays_wrong(jump):
    agent = Agent("a", {}, (jump[0], 1000), at=3)
    agent.steady(2, 40, per_second=0.5)
    burst = agent.steady(50, 51, per_second=5)
    assert fired("{alert: Fast, rate: {above: 3, per: 5s}}", agent) == [("a", burst[3])]


def test_growth(jump, backlog):
    rule, agent = "{alert: Grows, growth: {above: 650, per: 5s}}", Agent("a", {"text": ""}, jump, at=10)
    for second in range(1, 30):
        agent.write(second, {"text": "x" * 100 * second})
    assert fired(rule, agent, backlog=backlog) == []
    leap = agent.write(30, {"text": "x" * 3500})
    assert fired(rule, agent, backlog=backlog) == [("a", leap)]


def test_flip_flop(jump, backlog):
    rule, agent = "{alert: Flips, flip_flop: {path: /on, within: 25s}}", Agent("a", {"on": 0}, jump, at=5)
    for flip in range(1, 13):
        agent.write(10 * flip, {"on": flip % 2})
    assert fired(rule, agent, backlog=backlog) == []
    quick = agent.write(121, {"on": 1})
    assert fired(rule, agent, backlog=backlog) == [("a", quick)]


def test_an_agent_keeps_its_baseline_for_spikes(jump, backlog):
    rule, agent = "{alert: Spike, spike: {}}", Agent("a", {}, jump, at=800)
    agent.steady(1, 33, per_second=20)
    agent.steady(34, 45, per_second=20)  # After a lull it is judged by its own past.
    assert fired(rule, agent, backlog=backlog) == []
    burst = agent.steady(45, 46, per_second=200)
    [(_, version)] = fired(rule, agent, backlog=backlog)
    assert version in burst


@pytest.mark.parametrize("at", [0, 40])
def test_its_type_keeps_its_baseline_for_surges(jump, at):
    rule = "{alert: Spike, spike: {}}"
    agents = [Agent("jumps", {}, jump, at), *(Agent(f"a{n}", {}) for n in range(9))]
    for agent in agents:
        agent.steady(3, 45, per_second=1)
    assert fired(rule, *agents) == []
    for agent in agents:
        agent.steady(45, 46, per_second=10)
    assert fired(rule, *agents) == [("", 0)]


def test_baselines_are_kept_when_the_server_shares_the_wrong_clock():
    rule, busy = "{alert: Spike, spike: {}}", Agent("busy", {}, (YEAR, 100), at=761, agent_type="alone")
    others = [Agent(f"a{n}", {}, (YEAR, 5), at=40) for n in range(9)]
    busy.steady(1, 33, per_second=20)
    busy.steady(34, 50, per_second=20)
    for agent in others:
        agent.steady(1, 50, per_second=1)
    assert fired(rule, busy, *others, shared_clock=True) == []
    for agent in (busy, *others):
        agent.steady(50, 51, per_second=100 if agent is busy else 14)
    assert {name for name, _ in fired(rule, busy, *others, shared_clock=True)} == {"busy", ""}


def test_clock_skew_lasts_only_while_the_clock_is_ahead(jump, backlog):
    agent = Agent("a", {}, jump, at=5)
    agent.steady(10, 300, per_second=0.1)
    statuses = [(each.rule, each.status) for each in alerts("", agent, backlog=backlog)]
    assert statuses == ([("ClockSkew", "firing"), ("ClockSkew", "resolved")] if jump[0] > 0 else [])


def test_stall(jump):
    rule, agent = "{alert: Stalled, stall: 3s}", Agent("a", {}, jump, at=5)
    last = agent.steady(1, 10, per_second=1)[-1]
    assert fired(rule, agent) == [("a", last)]


def test_deadlock(jump):
    one, other = Agent("one", {}, jump, at=1), Agent("other", {})
    one.write(1, {"locks": {"held": "x", "waiting": "y"}})
    other.write(2, {"locks": {"held": "y", "waiting": "x"}})
    one.write(10, {"locks": {"held": "x"}})
    found = [each for each in alerts("", one, other) if each.rule == "Deadlock"]
    assert [each.status for each in found] == ["firing", "resolved"]
    assert {found[0].agent_id, *found[0].related} == {"one", "other"}


@pytest.mark.parametrize("progress", [False, True])
def test_ping_pong(jump, progress):
    agents = {"one": Agent("one", {}, jump, at=7), "other": Agent("other", {})}
    for turn in range(12):
        sender, receiver = ("one", "other") if turn % 2 else ("other", "one")
        state = {"turn": turn} if progress else {}
        sent = agents[sender].write(1 + turn, state, kind="send")
        agents[receiver].write(1.5 + turn, state, kind="receive", parents=[Ref(sender, sent)])
    assert len(fired("{alert: PingPong, ping_pong: {}}", *agents.values())) == (0 if progress else 1)


@pytest.mark.parametrize("heard", [False, True])
def test_conflict(jump, heard):
    one, other = Agent("one", {"doc": {}}, jump, at=2), Agent("other", {"doc": {}})
    for agent in (one, other):
        agent.write(1, {"doc": {}}, resources={"doc": "/doc"})
    written = one.write(2, {"doc": {"title": "A"}})
    if heard:
        other.write(3, {"doc": {}}, kind="receive", parents=[Ref("one", written)], clock={"one": written})
    other.write(4, {"doc": {"title": "B"}})
    assert len(fired("", one, other)) == (0 if heard else 1)
