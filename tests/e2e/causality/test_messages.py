import base64
import re
import zlib

import pytest

import statelog
from statelog_processors.core.backtest import backtest
from statelog_processors.rules.loader import load_rules
from statelog_schemas.record.clocks import decode_token
from tests.support.journals import records


@pytest.fixture
def log(tmp_path):
    with statelog.Log(journal=tmp_path, crash_records=False) as opened:
        yield opened


def alerts(log, *agents):
    every = sorted(
        (each for agent in agents for each in records(log, agent.id)), key=lambda each: each.time_us
    )
    found = backtest(load_rules(None), every, every[-1].time_us + 10_000_000)
    return [
        (alert.rule, alert.status, {alert.agent_id, *alert.related})
        for alert in found
        if alert.kind != "spike"
    ]


def test_a_malformed_token_is_a_clear_error(log):
    agent = log.agent("a", initial={})
    token = log.agent("b", initial={}).send()

    def packed(content):
        return "sl1." + base64.urlsafe_b64encode(zlib.compress(content)).decode()

    wrong = [None, {}, "", "hello", token[:-6], token[:9] + "é" + token[10:], packed(b'["b",-1,{},""]')]
    for each in (*wrong, packed(b'["b",1,{"c":"x"},""]'), packed(b" " * 10**8)):
        with pytest.raises(statelog.InvalidInput, match="token"):
            agent.receive(each)
    assert agent.receive(f" {token}\r\n") == 1


def test_clocks_cost_only_what_they_advance(log):
    lead = log.agent("lead", initial={"done": 0})
    children = [lead.spawn(f"child-{number}", initial={}) for number in range(1000)]
    for child in children:
        lead.receive(child.send())
        with lead.mutate() as state:
            state["done"] += 1
    token = lead.send()
    assert re.fullmatch(r"[\w.-]{1,4096}", token)
    assert max(len(record.clock) for record in records(log, "lead")) == 1
    assert children[0].parent == ("lead", 0)
    alone = log.agent("alone", initial={})
    alone.checkpoint()
    assert [(record.clock, record.anchor.clock) for record in records(log, "alone")] == 2 * [({}, {})]


@pytest.mark.parametrize("progress", ["none", "one side", "new tasks"])
def test_a_task_handed_back_and_forth_alerts_unless_there_is_progress(log, progress):
    pair = [log.agent(name, initial={"owner": "a", "drafts": 0}) for name in "ab"]
    for turn in range(40):
        giver, taker = pair[turn % 2], pair[1 - turn % 2]
        giver.record({**giver.state, "owner": taker.id})
        taker.receive(giver.send(task=str(turn) if progress == "new tasks" else "refund"))
        taker.record({"owner": taker.id, "drafts": turn if progress == "one side" and turn % 2 else 0})
    assert alerts(log, *pair) == ([("PingPong", "firing", {"a", "b"})] if progress == "none" else [])
    pair[0].end()
    assert [status for _, status, _ in alerts(log, *pair)] in ([], ["resolved"])


@pytest.mark.parametrize("closed", [True, False])
def test_a_cycle_of_waits_alerts_and_a_queue_does_not(log, closed):
    agents = [log.agent(name, initial={"locks": {"held": {f"lock-{name}"}}}) for name in "abcd"]
    for agent, wanted in zip(agents, "bcaa" if closed else "bcxa", strict=True):
        with agent.mutate() as state:
            state["locks"]["waiting"] = f"lock-{wanted}"
    assert alerts(log, *agents) == [("Deadlock", "firing", {"a", "b", "c"})] * closed
    agents[1].end()
    assert alerts(log, *agents) == []


def test_replicas_that_merge_differently_are_reported(log):
    agents = [log.agent(name, initial={"n": {"count": 0}}) for name in "ab"]
    one, other = agents[0].share("r", "/n", merge={"/count": "counter"}), agents[1].share("r", "/n")
    for count, agent in enumerate(agents, 1):
        agent.record({"n": {"count": count}})
    one.merge(other.deltas())
    other.merge(one.deltas())
    assert [agent.state["n"]["count"] for agent in agents] == [3, 2]
    assert ("ReplicaDrift", "firing", {"a", "b"}) in alerts(log, *agents)


def test_a_late_replica_joins_without_undoing_what_was_written(log):
    first = log.agent("a", initial={"copy": {"kept": 1, "gone": 1, "order": {"x": 0, "y": 0}}})
    strategies = {"/order": "last_writer_wins"}
    one = first.share("r", "/copy", merge=strategies)
    late = log.agent("b", initial={"copy": {"kept": 0, "gone": 1, "own": 1, "order": {"x": 0, "y": 0}}})
    first.record({"copy": {"kept": 1, "order": {"x": 1, "y": 0}}})
    other = late.share("r", "/copy", merge=strategies)
    with late.mutate() as state:
        state["copy"]["order"]["y"] = 1
    with pytest.raises(statelog.Conflict, match="since"):
        other.merge(one.deltas({"a": 1}))
    for wrong in ({}, {**one.deltas(), "deltas": {"a": 5}}):
        with pytest.raises(statelog.InvalidInput):
            other.merge(wrong)
    other.merge(one.deltas())
    assert late.state == {"copy": {"kept": 1, "own": 1, "order": {"x": 0, "y": 1}}}
    assert records(log, "b")[-1].parents == [("b", late.version - 1), ("a", first.version)]


def lead_with_helpers(log, count, name="lead", **options):
    lead = log.agent(name, initial={"stock": 0}, **options)
    for number in range(count):
        lead.receive(lead.spawn(f"{name}-{number}", initial={}).send())
    return lead


def test_a_lead_that_talks_with_many_helpers_stores_clock_entries_in_proportion(log):
    def entries(name, count):
        lead_with_helpers(log, count, name)
        own = [
            each for agent in (name, *(f"{name}-{n}" for n in range(count))) for each in records(log, agent)
        ]
        return sum(len(each.clock) + len(each.anchor.clock if each.anchor else ()) for each in own)

    assert entries("large", 1500) < 2 * entries("small", 150)


def test_a_clock_that_names_a_replica_is_passed_on_whole_also_after_a_resume(log):
    lead, replica = lead_with_helpers(log, 120), log.agent("replica", initial={"stock": 0})
    assert decode_token(lead.send())[0].clock == {}
    replica.share("inventory", "/stock")
    lead.receive(replica.send())
    for _ in range(2):
        lead.close()
        lead = log.agent("lead")
        child = lead.spawn(f"child-{lead.version}", initial={})
        assert [len(decode_token(each.send())[0].clock) for each in (lead, child)] == [121, 122]
        lead.checkpoint()
