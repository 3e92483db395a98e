import asyncio
import copy
import heapq
import json
import random
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

import statelog
from tests.support.journals import messages, records, replayed
from tests.support.strategies import exact


def test_a_failed_block_changes_nothing(log):
    agent = log.agent("a", initial={"items": [{"n": 1}]})
    with pytest.raises(KeyError), agent.mutate() as state:
        state["items"][0]["n"] = 2
        state["absent"]
    assert (agent.state, agent.version) == ({"items": [{"n": 1}]}, 0)


def test_nothing_changes_the_state_unseen(log):
    agent, given = log.agent("a", initial={"items": [{"n": 1}], "seen": {1}}), {"deep": [1]}
    with agent.mutate() as state:
        kept, state["given"] = state["items"][0], given
    kept["n"] = 2
    given["deep"].append(2)
    for write in (lambda s: s.update(x=1), lambda s: s["items"][0].pop("n"), lambda s: s["seen"].add(2)):
        with pytest.raises(statelog.ReadOnlyState):
            write(agent.state)
    assert agent.state == replayed(log, "a")[-1] == {"items": [{"n": 1}], "seen": {1}, "given": {"deep": [1]}}


EDITS = [
    lambda s: s["list"].append({"n": len(s["list"])}),
    lambda s: s["list"].insert(0, {"n": -1}),
    lambda s: s["list"] and s["list"].pop(0),
    lambda s: s["list"].reverse(),
    lambda s: s["list"].sort(key=lambda item: item["n"]),
    lambda s: [item.update(n=item["n"] + 1) for item in s["list"]],
    lambda s: [item.update(n=0) for item in s["list"][1:3]],
    lambda s: s["list"].__delitem__(slice(0, None, 2)),
    lambda s: s.update(list=s["list"] + [{"n": 7}]),
    lambda s: s["map"].setdefault("k", []).append(1),
    lambda s: s["map"].pop("k", None),
    lambda s: s["map"] and s["map"].popitem(),
    lambda s: [value.append(True) for value in s["map"].values()],
    lambda s: {**s["map"]}.get("k", []).append(2.0),
    lambda s: s["map"].update({1: [], "a/b": [None]}),
    lambda s: s["map"].clear(),
    lambda s: s["set"].add(len(s["set"])),
    lambda s: s["set"].discard(1),
    lambda s: heapq.heappush(s["heap"], [len(s["list"]), "x"]),
    lambda s: s["heap"] and heapq.heappop(s["heap"]).append("taken"),
    lambda s: s["pair"][1].append(1),
]


@given(st.lists(st.lists(st.sampled_from(EDITS), max_size=4), max_size=8))
def test_a_draft_behaves_as_plain_containers_do(tmp_path_factory, blocks):
    model = {"list": [{"n": 2}, {"n": 1}], "map": {"k": []}, "set": {1}, "heap": [], "pair": (0, [])}
    with statelog.Log(journal=tmp_path_factory.mktemp("journal"), crash_records=False) as log:
        agent, held = log.agent("a", initial=model), [copy.deepcopy(model)]
        for edits in blocks:
            with agent.mutate(cause=statelog.Cause("test")) as state:
                for edit in edits:
                    edit(state)
                    edit(model)
            held.append(copy.deepcopy(model))
            assert agent.state == model
        assert exact(replayed(log, "a")) == exact(held)


def test_an_unchanged_state_is_not_logged_unless_it_names_a_cause(log):
    state = {"documents": [{"text": "x" * 1000, "n": n} for n in range(125)]}
    agent = log.agent("a", initial=state)
    for _ in range(39):
        agent.record(copy.deepcopy(state))
    assert len(messages(log, "a")) == 1
    assert agent.record(state, cause=statelog.Cause("tool_call", "search")) == 1


@pytest.mark.parametrize("empty", [[], ""])
def test_appending_grows_the_log_linearly(log, empty):
    agent, chance = log.agent("a", initial={"notes": empty}), random.Random(1)
    for _ in range(1000):
        text = chance.randbytes(2500).hex()
        with agent.mutate() as state:
            state["notes"] += [text] if empty == [] else text
    sizes = [len(message) for message in messages(log, "a")]
    assert sum(sizes) < 3.5 * 1000 * 5000
    assert sum(sizes[:500]) < 3.5 * 500 * 5000


def test_a_sliding_window_is_two_ops(log):
    agent = log.agent("a", initial={"messages": [{"text": f"message {n}"} for n in range(500)]})
    with agent.mutate() as state:
        state["messages"] = [*state["messages"][1:], {"text": "new"}]
    assert [op.op for op in records(log, "a")[1].ops] == ["remove", "add"]


def test_an_object_changed_in_place_and_recorded_again_is_logged(log):
    state = {"plan": {"steps": ["a"]}}
    agent = log.agent("a", initial=state)
    for step in "bc":
        state["plan"]["steps"].append(step)
        agent.record(state)
    assert ["".join(each["plan"]["steps"]) for each in replayed(log, "a")] == ["a", "ab", "abc"]


def test_eight_threads_append_to_one_agent(log):
    agent = log.agent("a", initial={"items": [], "count": 0})

    def work(name):
        for number in range(100):
            with agent.mutate() as state:
                state["items"].append([name, number])
                state["count"] += 1

    threads = [threading.Thread(target=work, args=[name]) for name in range(8)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert agent.state["count"] == len(agent.state["items"]) == 800
    assert replayed(log, "a")[-1] == agent.state


def test_tasks_that_await_inside_their_blocks_lose_nothing(tmp_path):
    async def main():
        async with statelog.Log(journal=tmp_path) as log:
            agent = await log.aagent("a", initial={"count": 0})

            async def add():
                async with agent.mutate() as state:
                    count = state["count"]
                    await asyncio.sleep(0)
                    state["count"] = count + 1

            await asyncio.gather(*(add() for _ in range(50)))
            return agent.state, await log.aflush(0)

    assert asyncio.run(main()) == ({"count": 50}, False)


def test_a_change_made_under_an_open_block_is_merged_or_refused(log):
    agent = log.agent("a", initial={"x": 0, "y": 0})
    with agent.mutate() as state:
        state["x"] = 1
        agent.record({"x": 0, "y": 1})
    with pytest.raises(statelog.Conflict) as refusal, agent.mutate() as state:
        state["x"] = 2
        agent.record({"x": 3, "y": 1})
    assert refusal.value.path == "/x"
    assert agent.state == {"x": 3, "y": 1}


def test_the_validate_hook_refuses_a_mutation(log):
    agent = log.agent("a", initial={"balance": 5}, validate=lambda state: state["balance"] >= 0)
    with pytest.raises(statelog.InvalidState), agent.mutate() as state:
        state["balance"] -= 9
    assert (agent.state, agent.version) == ({"balance": 5}, 0)


def test_input_past_a_limit_is_refused_and_changes_nothing(log):
    agent, looped = log.agent("a", initial={}), []
    looped.append(looped)
    for value in ("x" * 17_000_000, json.loads("[" * 101 + "]" * 101), looped):
        with pytest.raises(statelog.LimitExceeded):
            agent.record({"value": value})
    assert (agent.state, agent.version) == ({}, 0)


def test_the_current_span_is_attached(log):
    from opentelemetry.sdk.trace import TracerProvider

    agent = log.agent("a", initial={})
    with TracerProvider().get_tracer("test").start_as_current_span("step") as span:
        agent.record({"n": 1})
    first, second = records(log, "a")
    context = span.get_span_context()
    assert (int(second.trace_id, 16), int(second.span_id, 16)) == (context.trace_id, context.span_id)
    assert first.trace_id == ""
