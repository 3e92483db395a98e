"""Who held a value and for how long, against looking at every version."""

import random
from itertools import groupby, pairwise

import pytest

from statelog_history.queries import fields
from statelog_history.queries.fleet import FleetRange
from statelog_history.reader import Reader
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.pointer import MISSING
from statelog_schemas.times import format_us
from tests.support.chains import START_US, Chain
from tests.support.stores import put, tamper

SECOND = 1_000_000
LONG = "a status that is long enough for a longer one to be logged as an append " * 4
VALUES = ("new", "busy", "it's", 1, None, LONG, LONG + "more")


def wandering(name, chance):
    """Sets `status` alone or through its parent, drops it, appends to it, and shifts a list."""
    start_us = START_US + chance.randrange(100) * SECOND
    values = VALUES[: chance.choice((2, 5, 5, 7))]
    agent = Chain(name, {"job": {"status": "new"}, "list": ["new"], "n": 0}, start_us=start_us)
    for number in range(1, chance.randrange(1, 60)):
        state, roll, value = {**agent.states[-1], "n": number}, chance.random(), chance.choice(values)
        if roll < 0.25:
            state["job"] = {"status": value}
        elif roll < 0.3:
            state["job"] = chance.choice(({}, "none"))
        elif roll < 0.4:
            state["list"] = [value, *state["list"][: chance.randrange(3)]]
        time_us = agent.head.time_us + chance.choice((0, 1, 1, 9)) * SECOND
        agent.add(state, time_us=time_us, anchor_reason="size" * (number % 7 == 0))
    return agent


def stretches(agent, path):
    """Each value with its first record, and the value and record that follow it."""
    values = (pointer.lookup(state, pointer.parse(path)) for state in agent.states)
    runs = [next(run) for _, run in groupby(zip(values, agent.records, strict=True), lambda each: each[0])]
    return [(*this, *then) for this, then in pairwise([*runs, (MISSING, None)]) if this[0] is not MISSING]


def text(value):
    return None if value is MISSING else jsontext.dumps(value)


@pytest.mark.parametrize("path", ["/job/status", "/list/0"])
def test_any_range_gives_what_every_version_shows(store, path):
    chance, reader = random.Random(path), Reader(store)
    agents = [wandering(f"a{number:02}", chance) for number in range(30)]
    put(store, *agents)
    put(store, agents[0], agents[1].branch(0).add({"job": {"status": "busy"}, "list": ["busy"]}))
    for first, last, value, limit in (
        (0, 999, "busy", 99), (60, 61, "new", 99), (70, 90, LONG, 99), (120, 120, "busy", 3), (90, 130, 1, 2),
        (900, 901, None, 99),
    ):  # fmt: skip
        scope = FleetRange(START_US + first * SECOND, START_US + last * SECOND)
        held, seconds = {}, {}
        for agent in agents:
            for its_value, began, following, ended in stretches(agent, path):
                lasted = not ended or ended.time_us > scope.since_us or began.time_us >= scope.since_us
                if its_value == value and began.time_us <= scope.until_us and lasted:
                    held.setdefault(began.agent_id, (began.version, ended and format_us(ended.time_us)))
                if ended and scope.since_us <= began.time_us <= scope.until_us:
                    key = text(its_value), text(following)
                    seconds.setdefault(key, []).append((ended.time_us - began.time_us) / SECOND)
        found = fields.held(reader, path, value, scope, limit)
        rows = [(row["agent_id"], (row["version"], row["until"])) for row in found["rows"]]
        assert (rows, found["more"]) == (list(held.items())[:limit], len(held) > limit)
        assert {
            (row["value"], row["next_value"]): (row["count"], row["max_seconds"])
            for row in fields.durations(reader, path, scope)["transitions"]
        } == {key: (len(each), max(each)) for key, each in seconds.items()}


def test_a_value_from_before_a_cut_is_still_held(chdb_store):
    agent = Chain("a", {"status": "new", "n": 0})
    for number in range(1, 9):
        agent.add(
            {"status": "new" if number < 8 else "done", "n": number}, anchor_reason="size" * (number > 2)
        )
    put(chdb_store, agent)
    tamper(chdb_store, "ALTER TABLE records DELETE WHERE version < 3")
    for first, last in ((0, 9), (5, 6), (5, 9), (0, 4)):
        scope = FleetRange(START_US + first * SECOND, START_US + last * SECOND)
        [row] = fields.held(Reader(chdb_store), "/status", "new", scope, 10)["rows"]
        assert (row["version"], row["until"]) == (3, format_us(START_US + 8 * SECOND))


def test_the_history_before_the_range_is_not_read(chdb_store, monkeypatch):
    agent, read, raw = Chain("a", {"status": "0"}), [], chdb_store.engine.raw
    for number in range(1, 20_000):
        agent.add_logged({"status": str(number % 3)})
    put(chdb_store, agent)

    def counted(*arguments):
        read.append(jsontext.loads(result := raw(*arguments))["statistics"]["rows_read"])
        return result

    monkeypatch.setattr(chdb_store.engine, "raw", counted)
    scope, reader = FleetRange(START_US + 10_000 * SECOND, START_US + 10_029 * SECOND), Reader(chdb_store)
    assert [row["count"] for row in fields.durations(reader, "/status", scope)["statuses"]] == [10] * 3
    assert [row["version"] for row in fields.held(reader, "/status", "0", scope, 10)["rows"]] == [10_002]
    assert 0 < sum(read) < 5000
