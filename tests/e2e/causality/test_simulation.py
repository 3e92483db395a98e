import json
import random

import pytest

import statelog
from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_processors.rules.loader import load_rules
from statelog_schemas.record import chain, clocks
from statelog_schemas.record.clocks import Stamp
from statelog_schemas.state.jsontext import state_hash
from statelog_schemas.times import from_us
from tests.e2e.causality.simulation import simulate
from tests.support import journals


def sides(values):
    return frozenset((side["agent_id"], side["version"]) for side in values)


@pytest.mark.parametrize("seed", range(20))
def test_clocks_alerts_and_replicas_agree_with_the_plain_graph(tmp_path, seed):
    run = simulate(tmp_path, seed)
    logs = {name: journals.records(tmp_path, name) for name in run.names}
    copies = []
    for name, own in logs.items():
        head = chain.Head()
        for record in own:
            head = chain.advance(head, record)
            stamp = Stamp(name, head.version, head.clock)
            assert {event for event in run.times if stamp.has_seen(*event)} == run.past((name, head.version))
        copies.append(head.state["copy"])
    assert len({state_hash(copy) for copy in copies[:3]}) == 1
    assert copies[0]["stock"] == {"bolts": 100 - run.picked}

    # Each agent's records come in order, and otherwise in any: shuffled, or one whole agent after another.
    chance, seen = random.Random(seed), []
    turns = [name for name, own in logs.items() for _ in own]
    for order in (chance.sample(turns, len(turns)), turns, turns[::-1]):
        stages, pending = Stages(load_rules(None), NoTable()), {name: iter(own) for name, own in logs.items()}
        for position, name in enumerate(order):
            stages.agents.process(record := next(pending[name]), position, record.time_us)
            if chance.random() < 0.3:
                stages.hand_over()
        alerts = {alert.id: alert for alert in stages.take_alerts()}
        assert {(alert.rule, alert.status) for alert in alerts.values()} == {("Conflict", "resolved")}
        found = [json.loads(alert.values) for alert in alerts.values()]
        assert {sides((each["first"], each["second"])) for each in found} == run.first_conflicts()
        seen.append(sorted(alerts))
    assert seen[0] == seen[1] == seen[2]


@pytest.mark.parametrize("seed", [100])
def test_the_servers_answers_agree_with_the_plain_graph(module_server, tmp_path, seed):
    run, chance = simulate(tmp_path, seed), random.Random(seed)
    module_server.send([message for name in run.names for message in journals.messages(tmp_path, name)])
    history, events = statelog.History(module_server.url), sorted(run.times)
    assert {sides(pair) for pair in history.conflicts(run.resource)} == run.conflicts()
    for _ in range(25):
        one, other = chance.choice(events), chance.choice(events)
        assert history.happened_before(one, other) == (one != other and one in run.past(other))
    for event in chance.sample(events, 6):
        reached = {name: version for name, version in reversed(events) if event in run.past((name, version))}
        assert dict(history.impact(*event).ends) == reached
        assert {(step.agent_id, step.version) for step in history.why(*event).steps} <= run.past(event)
        by_time = {each for each in events if run.times[each] <= run.times[event]}
        pinned = {each for each in by_time if each[0] != event[0]} | run.past(event)
        for at, allowed in ((from_us(run.times[event]), by_time), (event, pinned)):
            found = history.snapshot(type=run.resource, at=at)
            assert (found.versions, {(each.sent, each.received) for each in found.in_flight}) == run.cut(
                allowed
            )


def test_clocks_that_are_passed_on_by_reference_give_the_same_answers(module_server, tmp_path, monkeypatch):
    monkeypatch.setattr(clocks, "PASSED_ENTRIES_MAX", 1)
    chance, names = random.Random(7), [f"by-reference-{number}" for number in range(6)]
    with statelog.Log(module_server.url, journal=tmp_path) as log:
        agents = [log.agent(name, initial={}) for name in names]
        pasts = {(name, 0): {(name, 0)} for name in names}
        for _ in range(25):
            sender, receiver = chance.sample(agents, 2)
            receiver.receive(sender.send())
            sent, received = ((each.id, each.version) for each in (sender, receiver))
            pasts[sent] = pasts[sender.id, sender.version - 1] | {sent}
            pasts[received] = pasts[receiver.id, receiver.version - 1] | pasts[sent] | {received}
    history, events = statelog.History(module_server.url), sorted(pasts)
    for event in chance.sample(events, 6):
        reached = {name: version for name, version in reversed(events) if event in pasts[name, version]}
        assert dict(history.impact(*event).ends) == reached
        for other in chance.sample(events, 4):
            assert history.happened_before(other, event) == (other != event and other in pasts[event])
        cut = history.snapshot(names, at=event).versions
        assert all(version <= cut[name] for each in cut.items() for name, version in pasts[each])
        assert cut[event[0]] == event[1]
