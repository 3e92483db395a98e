"""What `logged()` and LoggedSaver make of the ways in which a graph's run can go."""

import asyncio
import base64
import hashlib
import json
import operator
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph import channels
from langgraph.cache.memory import InMemoryCache
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_store, get_stream_writer
from langgraph.errors import GraphRecursionError
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, tools_condition
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, interrupt

import statelog
from statelog.integrations.langgraph import LoggedSaver, logged
from tests.adapters.scenarios import (
    ASKING_HELPER,
    LOOKUP,
    PAYOUT,
    RESEARCH,
    SCENARIOS,
)
from tests.support.frameworks import Say, Script, Use, driver
from tests.support.frameworks.langgraph import USAGE, ScriptedChat, builder_for
from tests.support.frameworks.script import MODEL, TOOLS
from tests.support.programs import eventually

needs_delta = pytest.mark.skipif(not hasattr(channels, "DeltaChannel"), reason="This LangGraph has none.")
WAYS = {
    "logged": lambda builder, saver, log: logged(builder.compile(checkpointer=saver), log),
    "saver": lambda builder, saver, log: builder.compile(checkpointer=LoggedSaver(saver, log)),
    "both": lambda builder, saver, log: logged(builder.compile(checkpointer=LoggedSaver(saver, log)), log),
}


@pytest.fixture(params=WAYS)
def build(request, log):
    saver = InMemorySaver()
    return lambda builder: WAYS[request.param](builder, saver, log)


@pytest.fixture
def config(agent_id):
    return {"configurable": {"thread_id": agent_id}}


@pytest.fixture(params=["sync", "async"])
def invoke(request, config):
    def call(graph, given, **more):
        if request.param == "sync":
            return graph.invoke(given, config | more)
        return asyncio.run(graph.ainvoke(given, config | more))

    return call


@pytest.fixture
def rows(history, agent_id):
    def select(columns, view, where="1", order="version"):
        order = "started" if view == "runs" else order
        found = history.sql(
            f"SELECT {columns} FROM {view} WHERE family = '{agent_id}' AND {where} ORDER BY {order}"
        )
        return [tuple(row.values()) for row in found]

    return select


def single(node, schema=MessagesState):
    return StateGraph(schema).add_node("node", node).add_edge(START, "node")


@pytest.mark.parametrize("name", ["plain", "parallel tools", "failing tool", "approval", "sub-agent"])
@pytest.mark.parametrize("style", ["sync", "stream"])
def test_a_checkpointer_alone_gives_the_same_rows(name, style, log, history, agent_id, no_warnings):
    scenario = SCENARIOS[name]
    agent = driver("langgraph", None, agent_id, scenario.replies, helper=scenario.helper, style=style)
    agent.graph = WAYS["saver"](agent.builder, agent.saver, log)
    scenario.play(agent)
    scenario.check(history, agent_id)


def test_a_node_that_raises_and_the_recursion_limit_are_failed_runs(build, invoke, rows, log):
    with pytest.raises(ZeroDivisionError):
        invoke(build(single(lambda _: 1 / 0)), {"messages": ["Hello"]})
    with pytest.raises(GraphRecursionError):
        invoke(build(single(lambda _: {}).add_edge("node", "node")), {"messages": ["Hi"]}, recursion_limit=3)

    (first, division), (second, limit) = rows("status, error", "runs")
    assert (first, second) == ("failed", "failed")
    assert division.startswith("ZeroDivisionError: division by zero")
    assert limit.startswith("GraphRecursionError: Recursion limit of 3 reached")
    assert log.status().open_agents == 0


def test_each_question_is_logged_with_its_own_answer(build, invoke, rows):
    builder = StateGraph(MessagesState)
    builder.add_node("a", lambda _: {"messages": [interrupt("Pay?"), interrupt("Sure?")]}).add_edge(
        START, "a"
    )
    builder.add_node("b", lambda _: {"messages": [interrupt("Ship?")]}).add_edge(START, "b")
    graph = build(builder)
    asked = {each.value: each.id for each in invoke(graph, {"messages": ["Go"]})["__interrupt__"]}
    invoke(graph, Command(resume={asked["Ship?"]: "ship"}))
    [last] = invoke(graph, Command(resume={asked["Pay?"]: "pay"}))["__interrupt__"]
    assert rows("status", "runs") == [("waiting",)]
    invoke(graph, Command(resume={last.id: "sure"}))

    answers = [('"Pay?"', '"pay"'), ('"Ship?"', '"ship"'), ('"Sure?"', '"sure"')]
    assert rows("input, output", "calls", "kind = 'approval'", "input") == answers
    assert rows("status", "runs") == [("succeeded",)]


def test_a_question_that_is_passed_over_ends_its_run(build, invoke, rows):
    graph = build(
        single(lambda state: {"messages": [interrupt("Pay?")]} if len(state["messages"]) < 2 else {})
    )
    invoke(graph, {"messages": ["Pay."]})
    invoke(graph, {"messages": ["Never mind."]})
    assert rows("status", "runs") == [("stopped",), ("succeeded",)]
    assert rows("pending, error != ''", "calls", "kind = 'approval'") == [(False, 1)]


def test_a_breakpoint_is_a_wait(build, config, rows):
    graph = build(single(lambda _: {"messages": ["Done"]}))
    graph.invoke({"messages": ["Go"]}, config, interrupt_before=["node"])
    assert rows("status", "runs") == [("waiting",)]
    graph.update_state(config, {"messages": ["Edited"]})
    graph.invoke(None, config)
    assert rows("status", "runs") == [("succeeded",)]
    assert rows("name, input, output", "calls", "kind = 'approval'") == [
        ("breakpoint", '{"next":["node"]}', "true")
    ]


def test_a_sub_agent_that_asks_a_person_goes_on_as_the_same_agent(build, history, agent_id):
    agent = driver("langgraph", None, agent_id, ASKING_HELPER.replies, helper=ASKING_HELPER.helper)
    agent.graph = build(agent.builder)
    ASKING_HELPER.play(agent)
    ASKING_HELPER.check(history, agent_id)


def test_a_supervisor_and_its_sub_agents_count_each_token_once_and_end(
    build, invoke, rows, history, agent_id, log
):
    @tool
    def transfer(to: str, state: Annotated[dict, InjectedState], call_id: Annotated[str, InjectedToolCallId]):
        """Hand over."""
        messages = [*state["messages"], ToolMessage("Handed over.", name="transfer", tool_call_id=call_id)]
        return Command(goto=to, graph=Command.PARENT, update={"messages": messages})

    chat = ScriptedChat(
        script=Script([Use(("transfer", {"to": "a"})), Use(("transfer", {"to": "b"})), Say("Done.")])
    )
    boss = StateGraph(MessagesState).add_node("tools", ToolNode([transfer])).add_edge(START, "model")
    boss.add_node("model", lambda state: {"messages": [chat.invoke(state["messages"])]})
    boss.add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    team = (
        StateGraph(MessagesState)
        .add_node("boss", boss.compile(), destinations=("a", "b"))
        .add_edge(START, "boss")
    )
    for name in "ab":
        team.add_node(name, builder_for(Script([LOOKUP, Say("Found.")]), TOOLS).compile()).add_edge(
            name, "boss"
        )

    invoke(build(team), {"messages": ["Go"]})

    assert rows("count(), sum(input_tokens)", "calls", "kind = 'llm_call'", "1") == [(7, 700)]
    tools = [("lookup", "", False)] * 2 + [("transfer", "", False)] * 2
    assert rows("name, error, pending", "calls", "kind = 'tool_call'", "name") == tools
    assert rows("name", "calls", "kind = 'handoff'") == [("a",), ("b",)]
    assert rows("status", "runs") == [("succeeded",)] * 6
    assert (
        history.sql(f"SELECT ended FROM agents WHERE agent_id LIKE '{agent_id}/%'") == [{"ended": True}] * 5
    )
    assert log.status().open_agents == 0


def test_a_subgraph_fails_by_itself_if_its_node_catches_the_error(build, invoke, rows):
    inner = single(lambda _: 1 / 0).compile()

    def careful(state):
        with pytest.raises(ZeroDivisionError):
            inner.invoke(state)

    invoke(build(single(careful)), {"messages": ["Go"]})
    assert sorted(rows("agent_id = family, status", "runs")) == [(0, "failed"), (1, "succeeded")]


def test_messages_that_a_node_makes_itself_count_and_those_of_an_input_do_not(build, invoke, rows):
    def said():
        return AIMessage("Hi", usage_metadata=USAGE, response_metadata={"model_name": MODEL})

    def trimming(state):
        return {"messages": [RemoveMessage(state["messages"][0].id), said()]}

    graph = build(single(trimming))
    invoke(graph, {"messages": ["Earlier", said(), "Now"]})
    invoke(graph, {"messages": ["Again"]})
    calls = [("user_input", '"Now"'), ("llm_call", ""), ("user_input", '"Again"'), ("llm_call", "")]
    assert rows("kind, input", "calls") == calls


@pytest.mark.parametrize("way", ["logged", "saver"])
def test_photos_past_the_limit_leave_a_digest_and_logging_goes_on(way, log, config, history, agent_id):
    graph = WAYS[way](single(lambda _: {"messages": [AIMessage("Nice.")]}), InMemorySaver(), log)
    photos = [base64.b64encode(os.urandom(4_500_000)).decode() for _ in range(4)]
    for photo in photos:
        graph.invoke({"messages": [HumanMessage([{"type": "image", "base64": photo}])]}, config)
    graph.invoke({"messages": ["Thanks."]}, config)
    assert log.flush()
    history.sync()

    messages = history.state(agent_id)["messages"]
    kept = [each["content"][0]["base64"] for each in messages[:8:2]]
    assert (len(messages), kept[:2]) == (10, photos[:2])
    digests = [(hashlib.sha256(each.encode()).hexdigest(), 6_000_000) for each in photos[2:]]
    assert [(each["sha256"], each["bytes"]) for each in kept[2:]] == digests
    marked = f"SELECT version FROM mutations WHERE agent_id = '{agent_id}' AND ext['statelog.unlogged'] != ''"
    assert len(history.sql(marked)) == 2


def test_an_operators_rollback_after_a_failed_run_is_no_divergence(
    build, invoke, history, agent_id, tmp_path
):
    graph = build(single(lambda state: {"messages": [str(1 / (len(state["messages"]) - 1))]}))
    with pytest.raises(ZeroDivisionError):
        invoke(graph, {"messages": ["Fail"]})
    with statelog.Log(history.url, journal=tmp_path / "operator") as operators:
        operators.agent(agent_id).rollback(0)
    invoke(graph, {"messages": ["Again"]})

    assert history.sql(f"SELECT version FROM branches WHERE agent_id = '{agent_id}'") == []
    assert [each["content"] for each in history.state(agent_id)["messages"]] == ["Fail", "Again", "1.0"]


def counting():
    class Counted(TypedDict):
        notes: Annotated[
            list, channels.DeltaChannel(lambda old, new: [*old, *chain(*new)], snapshot_frequency=4)
        ]

    builder = single(lambda state: {"notes": [len(state["notes"])]}, Counted)
    return builder.add_conditional_edges(
        "node", lambda state: "node" if len(state["notes"]) < 6 else "__end__"
    )


class Impatient(LoggedSaver):
    """In Python 3.11 wait_for() runs its coroutine in a new task, as this does in any version."""

    async def aget_tuple(self, config):
        return await asyncio.wait_for(asyncio.create_task(super().aget_tuple(config)), 30)

    async def aput(self, *arguments):
        return await asyncio.wait_for(asyncio.create_task(super().aput(*arguments)), 30)


@needs_delta
def test_a_subclass_that_uses_other_tasks_logs_the_true_state_or_says_that_it_cannot(
    log, config, history, agent_id
):
    graph = counting().compile(checkpointer=Impatient(InMemorySaver(), log))
    asyncio.run(graph.ainvoke({"notes": ["a"]}, config))
    history.sync()
    assert history.state(agent_id) == {"notes": ["a", 1, 2, 3, 4, 5]}

    asyncio.run(graph.aupdate_state(config, {"notes": ["b"]}))
    history.sync()
    if history.state(agent_id) != {"notes": ["a", 1, 2, 3, 4, 5, "b"]}:
        assert history.state(agent_id) == {"notes": "<not logged>"}
        alerts = f"SELECT summary FROM alerts WHERE agent_id = '{agent_id}'"
        assert "cannot see the value of notes" in eventually(lambda: history.sql(alerts))[0]["summary"]


@needs_delta
@pytest.mark.parametrize("durability", ["async", "exit"])
def test_each_step_of_a_delta_channel_is_logged_and_so_are_edits_and_forks(
    durability, log, config, history, agent_id
):
    graph = logged(counting().compile(checkpointer=InMemorySaver()), log)
    graph.invoke({"notes": ["a"]}, config, durability=durability)
    first = graph.get_state(config).config
    graph.update_state(config, {"notes": ["edited"]})
    graph.invoke({"notes": ["b"]}, first, durability=durability)
    history.sync()

    story = [(each.kind, each.intent) for each in history.log(agent_id)]
    assert story[6:9] == [("mutate", "run_succeeded"), ("mutate", "update_state"), ("rollback", "branched")]
    assert [len(history.state(agent_id, version=each)["notes"]) for each in range(9)] == [
        1,
        2,
        3,
        4,
        5,
        6,
        6,
        7,
        6,
    ]
    assert history.state(agent_id) == graph.get_state(config).values


def test_a_logged_graph_behaves_as_the_plain_one(log, config):
    def node(state):
        get_stream_writer()("working")
        return {"messages": [AIMessage(get_store().get(("a",), "b").value["text"], id="1")]}

    (store := InMemoryStore()).put(("a",), "b", {"text": "Stored"})
    builder = single(single(node).compile())
    seen = []
    for wrap in (lambda graph: graph, lambda graph: logged(graph, log).with_config(tags=["t"]).copy()):
        graph = wrap(builder.compile(checkpointer=InMemorySaver(), store=store))
        given = {"messages": [HumanMessage("Hi", id="0")]}
        modes = ["values", "updates", "custom"]
        seen.append([each[1:] for each in graph.stream(given, config, stream_mode=modes, subgraphs=True)])
        seen.append(list(graph.stream(given, config, stream_mode=modes)))
        seen.append(graph.get_state(config).metadata)
        with pytest.raises(ValueError, match="thread_id"):
            graph.invoke(given)
    assert seen[:3] == seen[3:]


@pytest.mark.parametrize("subgraphs", [False, True])
def test_subgraphs_are_seen_however_the_graph_is_streamed(subgraphs, log, history, agent_id):
    async def stream(given):
        return [each async for each in agent.graph.astream(given, agent.config, subgraphs=subgraphs)]

    agent = driver("langgraph", log, agent_id, [RESEARCH, Say("Paid.")], helper=[PAYOUT, Say("Done.")])
    for given in ({"messages": ["Pay."]}, Command(resume=True)):
        asyncio.run(stream(given))
    ASKING_HELPER.check(history, agent_id)


def test_a_graph_without_a_checkpointer_or_messages_is_logged_too(log, history, agent_id):
    class Sum(TypedDict):
        parts: Annotated[list, operator.add]

    builder = (
        single(lambda _: {"parts": [2]}, Sum)
        .add_node("last", lambda _: {"parts": [3]})
        .add_edge("node", "last")
    )
    logged(builder.compile(), log, type=agent_id).invoke({"parts": [1]})
    log.flush()

    [row] = history.sql(f"SELECT agent_id, state, ended FROM states WHERE agent_type = '{agent_id}'")
    assert (json.loads(row["state"]), row["ended"]) == ({"parts": [1, 2, 3]}, True)
    assert [each.intent for each in history.log(row["agent_id"])] == [
        "input",
        "node",
        "last",
        "run_succeeded",
    ]
    assert history.sql(f"SELECT input FROM calls WHERE agent_type = '{agent_id}'") == [
        {"input": '{"parts":[1]}'}
    ]


def test_the_functional_api(log, config, rows, no_warnings):
    chat = ScriptedChat(script=Script([Say("A draft.")]))

    @task
    def draft(topic):
        return chat.invoke(topic)

    @entrypoint(checkpointer=InMemorySaver())
    def essay(topic):
        return {"messages": [draft(topic).result()], "approved": interrupt("Good?")}

    graph = logged(essay, log)
    graph.invoke("Cats", config)
    assert graph.invoke(Command(resume=True), config)["approved"]
    assert rows("kind", "calls", order="kind") == [("approval",), ("llm_call",), ("user_input",)]
    assert rows("status", "runs") == [("succeeded",)]


def test_a_draft_that_is_sent_after_an_approval_is_one_call(build, config, rows):
    class Drafting(MessagesState):
        draft: AIMessage

    chat = ScriptedChat(script=Script([Say("Dear customer")]))
    builder = single(lambda _: {"draft": chat.invoke("Write.")}, Drafting).add_node(
        "ask", lambda _: interrupt("Send?") and {}
    )
    builder.add_node("send", lambda state: {"messages": [state["draft"]]}).add_edge("node", "ask").add_edge(
        "ask", "send"
    )
    graph = build(builder)
    graph.invoke({"messages": ["Write."]}, config)
    graph.invoke(Command(resume=True), config)
    assert rows("input_tokens", "calls", "kind = 'llm_call'") == [(100,)]


def test_a_cached_node_and_a_canned_answer_are_no_calls(log, history, agent_id):
    chat, always = ScriptedChat(script=Script([Say("Hello")])), CachePolicy(key_func=lambda _: "same")
    builder = StateGraph(MessagesState).add_edge(START, "node")
    builder.add_node("node", lambda _: {"messages": [chat.invoke("Hi")]}, cache_policy=always)
    builder.add_node("sign", lambda state: {"messages": [AIMessage("Bye")] * (len(state["messages"]) == 2)})
    graph = logged(
        builder.add_edge("node", "sign").compile(InMemorySaver(), cache=InMemoryCache()), log, type=agent_id
    )
    for number in (1, 2):
        graph.invoke({"messages": ["Hi"] * number}, {"configurable": {"thread_id": f"{agent_id}-{number}"}})
    found = history.sql(
        f"SELECT input_tokens FROM calls WHERE agent_type = '{agent_id}' AND kind = 'llm_call'"
    )
    assert found == [{"input_tokens": 100}]


def test_a_stream_that_is_left_is_a_stopped_run(build, config, rows, log):
    stream = build(single(lambda _: {}).add_edge("node", "node")).stream({"messages": ["Go"]}, config)
    next(stream)
    stream.close()
    assert (rows("status", "runs"), log.status().open_agents) == ([("stopped",)], 0)


def test_a_logged_graph_inside_another_on_a_thread_of_its_own_counts_once(log, config, rows, agent_id):
    inner = logged(
        builder_for(Script([LOOKUP, Say("Found.")]), TOOLS).compile(checkpointer=InMemorySaver()), log
    )
    own = {"configurable": {"thread_id": f"{agent_id}-inner"}}
    outer = single(lambda state: {"messages": [inner.invoke(state, own)["messages"][-1].content]})
    logged(outer.compile(checkpointer=InMemorySaver()), log).invoke({"messages": ["Go"]}, config)

    found = rows("agent_id = family, kind", "calls", order="time")
    assert found == [(1, "user_input"), (0, "llm_call"), (0, "tool_call"), (0, "llm_call")]


def test_exclusive_runs_take_turns(module_server, config, history, agent_id):
    saver, builder = (
        InMemorySaver(),
        single(lambda state: {"messages": [AIMessage(str(len(state["messages"])))]}),
    )

    def turn(number):
        with statelog.Log(module_server.url, journal=None) as log:
            graph = logged(builder.compile(checkpointer=saver), log, exclusive=True)
            given = {"messages": ["Hi"]}
            asyncio.run(graph.ainvoke(given, config)) if number % 2 else graph.invoke(given, config)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(turn, range(6)))
    history.sync()
    assert [each["content"] for each in history.state(agent_id)["messages"][1::2]] == [
        "1",
        "3",
        "5",
        "7",
        "9",
        "11",
    ]
    assert history.sql(f"SELECT version FROM branches WHERE agent_id = '{agent_id}'") == []
