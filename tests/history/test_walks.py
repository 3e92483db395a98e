"""The reads that skip work give what the plain way gives."""

import copy
import random
from itertools import combinations, pairwise, product

import pytest

from statelog_history.queries import fields, sharing
from statelog_history.queries import why as walking
from statelog_history.queries.fleet import FleetRange
from statelog_history.reader import Reader
from statelog_schemas.limits import TIME_US_MAX
from statelog_schemas.merge import resources
from statelog_schemas.record import RecordCause, Ref, chain
from statelog_schemas.state import pointer
from tests.support import talk
from tests.support.chains import Chain
from tests.support.stores import put


def plain_why(records, point):
    """Every record that why() shows when no limit binds. `records` has a list for each agent."""
    shown, visited, pending = set(), set(), [point]
    while pending:
        if (place := pending.pop()) in visited:
            continue
        visited.add(place)
        own = records[place.agent_id][: place.version + 1]
        start = max((each.version for each in own if each.cause == talk.USER_INPUT), default=0)
        links = [each for each in own[start:] if each.parents]
        causes = [each for each in own[start:] if each.cause][-walking.CAUSES_SHOWN :]
        shown |= {Ref(each.agent_id, each.version) for each in (*links, *causes, own[start], own[-1])}
        pending += [parent for each in links for parent in each.parents]
    return shown


@pytest.mark.parametrize("rows_per_query", [1, walking.ROWS_PER_QUERY])
def test_why_shows_what_a_plain_walk_finds(rows_per_query, store, monkeypatch):
    monkeypatch.setattr(walking, "ROWS_PER_QUERY", rows_per_query)
    monkeypatch.setattr(walking, "ROWS_PER_AGENT_MIN", 3)
    chance = random.Random(rows_per_query)
    chains = [Chain(name, {}) for name in ("a", "it's", 'q"%s\\', "é\0", "e", "f")]
    for _ in range(200):
        one, other = chance.sample(chains, 2)
        if (roll := chance.random()) < 0.25:
            talk.tell(one, other)
        else:
            talk.step(one, cause=talk.USER_INPUT if roll > 0.95 else RecordCause("tool_call", "look"))
    put(store, *chains)
    records = {each.common["agent_id"]: each.records for each in chains}
    for name, own in records.items():
        point = Ref(name, chance.randrange(len(own) // 2, len(own)))
        graph = walking.why(Reader(store), point, 5000)
        order = [Ref(node["agent_id"], node["version"]) for node in graph["nodes"]]
        assert set(order) == plain_why(records, point)
        assert all(order.index(Ref(**e["from"])) < order.index(Ref(**e["to"])) for e in graph["edges"])


def test_why_keeps_to_its_limit_and_says_so(chdb_store):
    chains, end = talk.rally("r", 300)
    put(chdb_store, *chains)
    graph = walking.why(Reader(chdb_store), end, 20)
    assert graph["truncated"]
    assert 20 <= len(graph["nodes"]) <= 45
    assert graph["origins"] == [{"agent_id": "r-a", "version": 1}]


def edited(state, chance):
    state = copy.deepcopy(state)
    for _ in range(chance.randrange(1, 4)):
        group = state["groups"].setdefault(chance.choice("a0*"), [])
        place, roll = chance.randrange(len(group) + 1), chance.random()
        if roll < 0.45 or place == len(group):
            group.insert(place, {"id": chance.random(), "status": chance.randrange(3)})
        elif roll < 0.65:
            del group[place]
        elif roll < 0.95:
            group[place]["status"] = chance.randrange(3)
        else:
            state["groups"].popitem()
    return state


def test_durations_with_a_star_are_those_of_searching_every_version(chdb_store):
    chance, agent = random.Random(3), Chain("a", {"groups": {}})
    for _ in range(300):
        agent.add(edited(agent.states[-1], chance))
    put(chdb_store, agent)
    path, began, ended = "/groups/*/*/status", {}, []
    for version, state in enumerate(agent.states):
        values = dict(pointer.expand(state, pointer.parse(path)))
        for tokens in [each for each in began if values.get(each) != began[each][0]]:
            value, since = began.pop(tokens)
            ended.append((str(value), version - since))
        began = {tokens: (value, version) for tokens, value in values.items()} | began
    found = fields.durations(Reader(chdb_store), path, FleetRange(0, TIME_US_MAX))["statuses"]
    assert len(found) == 3
    for row in found:
        seconds = [each for value, each in ended if value == row["value"]]
        assert (row["count"], row["max_seconds"]) == (len(seconds), max(seconds))


def test_conflicts_are_those_of_comparing_every_pair(chdb_store):
    chance = random.Random(5)
    chains = [Chain(name, {"doc": {"x": 0, "y": 0}}) for name in "abc"]
    for each in chains:
        each.add_logged(each.head.state, resources={"doc": "/doc"})
    for number in range(1, 120):
        one, other = chance.sample(chains, 2)
        value = chance.choice([number, {"p": number, "q": 0}, {"p": 0, "q": number}])
        one.add_logged({"doc": one.head.state["doc"] | {chance.choice("xy"): value}})
        if chance.random() < 0.2:
            talk.tell(one, other)
    put(chdb_store, *chains)

    def writes(agent):
        heads = [chain.replay(agent.records[:end]) for end in range(2, len(agent.records) + 1)]
        steps = pairwise(heads)
        return [
            found for step in steps if (found := resources.write_of(agent.common["agent_id"], "doc", *step))
        ]

    expected = [
        (one.stamp[:2], other.stamp[:2])
        for pair in combinations(map(writes, chains), 2)
        for one, other in product(*pair)
        if resources.concurrent(one.stamp, other.stamp) and resources.overlap(one, other)
    ]
    found = sharing.conflicts(Reader(chdb_store), "doc")
    assert len(expected) > 100
    assert [
        tuple((side["agent_id"], side["version"]) for side in pair.values()) for pair in found
    ] == expected


def test_a_result_with_a_long_list_of_digits_is_read(store):
    """As the durations of many stretches of one second are. orjson alone refuses it."""
    assert store.engine.rows("SELECT groupArray(1) FROM numbers(40000)") == [[[1] * 40_000]]
