"""A machine's clock jumps. Later records are right again, and no call goes by a wrong time unnoticed."""

import time

import pytest

import statelog
from statelog_schemas.times import from_us
from tests.support.journals import records

YEAR = 365 * 86_400


class Clock:
    """`seconds` is the true time, from an hour ago on, and `error` is what the machine adds to it."""

    def __init__(self):
        self.start_us, self.seconds, self.error = time.time_ns() // 1000 - 3600 * 10**6, 0, 0

    def ns(self):
        return (self.start_us + round((self.seconds + self.error) * 1e6)) * 1000

    def at(self, seconds):
        return from_us(self.start_us + seconds * 10**6)

    def write(self, agent, seconds, state=None, error=0):
        self.seconds, self.error = seconds, error
        agent.record(state or {"at": seconds})
        self.error = 0

    def stamps(self, log, agent_id):
        return [(record.time_us - self.start_us) / 1e6 for record in records(log, agent_id)]


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    monkeypatch.setattr(time, "time_ns", made.ns)
    return made


def test_a_time_is_kept_from_going_back_only_for_a_minute(log, clock):
    agent = log.agent("a", initial={})
    for seconds, error in ((10, YEAR), (20, 0), (30, 60), (31, 0), (100, 0), (110, YEAR)):
        clock.write(agent, seconds, error=error)
    agent.close()
    clock.write(log.agent("a"), 120)
    assert clock.stamps(log, "a") == [0, YEAR + 10, 20, 90, 90, 100, YEAR + 110, 120]


@pytest.mark.parametrize("error", [YEAR, 500, -500, -YEAR])
def test_going_back_to_a_time_is_right_or_refused(log, clock, error):
    agent, moments = log.agent("a", initial={"at": 0}), range(100, 1600, 100)
    for seconds in moments:
        clock.write(agent, seconds, error=error if seconds == 700 else 0)
    clock.seconds, refused = 1600, []
    for seconds in (0, *moments):
        try:
            assert agent.fork(f"at {seconds}", at=clock.at(seconds + 50)).state == {"at": seconds}
        except statelog.UnknownVersion as doubt:
            assert "a clock was wrong" in str(doubt)
            refused.append(seconds)
    assert 0 < len(refused) <= (8 if error < 0 else 6)
    agent.rollback(at="1s ago")
    assert agent.state == {"at": 1500}


def test_after_the_clock_is_set_back_for_good_now_is_still_the_latest(log, clock):
    agent = log.agent("a", initial={"at": 0})
    clock.write(agent, 100)
    clock.error = -YEAR
    assert agent.fork("now", at="now").state == {"at": 100}
    with pytest.raises(statelog.UnknownVersion, match="dated in the future"):
        agent.rollback(at="1s ago")
    clock.write(agent, 200, error=-YEAR)
    clock.write(agent, 300, error=-YEAR)
    clock.seconds, clock.error = 310, -YEAR
    agent.rollback(at="60s ago")
    assert agent.state == {"at": 200}


def test_the_server_is_asked_where_the_journal_cannot_tell(module_server, tmp_path, monkeypatch):
    true_ns = time.time_ns
    with statelog.Log(module_server.url, journal=tmp_path, durability="delivered") as log:
        agent = log.agent("asked", initial={"n": 0})
        before = from_us(true_ns() // 1000)
        with monkeypatch.context() as patch:
            patch.setattr(time, "time_ns", lambda: true_ns() + YEAR * 10**9)
            agent.record({"n": 1})
        after = from_us(true_ns() // 1000)
        assert agent.fork("asked-ago", at="1ms ago").state == {"n": 1}
        agent.record({"n": 2})
        assert [agent.fork(f"asked {at}", at=at).state for at in (before, after)] == [{"n": 0}, {"n": 1}]


@pytest.mark.parametrize("error", [YEAR, -YEAR])
def test_anchors_by_interval_go_on(log, clock, error):
    agent = log.agent("a", initial={}, checkpoints=statelog.Checkpoints(interval=100))
    clock.write(agent, 10, error=error)
    for seconds in range(20, 260, 40):
        clock.write(agent, seconds)
    assert [record.version for record in records(log, "a") if record.anchor] == [0, 1, 2, 5]


@pytest.mark.parametrize("error", [YEAR, -YEAR])
@pytest.mark.parametrize("heard_by", ["its writer", "the second", "both"])
@pytest.mark.parametrize("last", [0, 1])
def test_the_last_writer_still_wins_after_a_write_under_a_wrong_clock(log, clock, error, heard_by, last):
    agents = [log.agent(name, initial={"board": {}}) for name in "abc"]
    replicas = [agent.share("board", "/board") for agent in agents]

    def write(place, seconds, error=0, **values):
        clock.write(agents[place], seconds, {"board": {**agents[place].state["board"], **values}}, error)

    write(0 if heard_by == "its writer" else 2, 100, error, odd=True)
    clock.seconds = 150
    for place in {"its writer": [], "the second": [1], "both": [0, 1]}[heard_by]:
        replicas[place].merge(replicas[2].deltas())
    for seconds in (200, 210, 220):
        write(1 - last, seconds, winner=f"earlier {seconds}")
    write(last, 300, winner="last")
    for one in replicas:
        for other in replicas:
            other.merge(one.deltas(other.seen))
    assert [agent.state["board"] for agent in agents] == [{"odd": True, "winner": "last"}] * 3
