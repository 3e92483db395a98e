import asyncio
import gc
import operator
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, TypedDict

import anyio
import pytest
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Send, interrupt

import statelog
from statelog import adapter
from statelog.integrations.langgraph import LoggedSaver
from statelog_schemas.state import values
from tests.support.disk import files_holding
from tests.support.journals import records, replayed
from tests.support.programs import free_port

THREAD = {"configurable": {"thread_id": "t", "api_key": "sk-config-0001"}}


@pytest.fixture
def log(tmp_path, caplog):
    with statelog.Log(journal=tmp_path / "journal", crash_records=False) as opened:
        yield opened
    assert [record.getMessage() for record in caplog.get_records("call") if record.name == "statelog"] == []


@pytest.fixture(params=["sync", "async"])
def run(request):
    """Calls a graph's method, or its awaitable form."""

    def call(graph, method, *arguments, **keywords):
        if request.param == "sync":
            return getattr(graph, method)(*arguments, **keywords)
        return asyncio.run(getattr(graph, f"a{method}")(*arguments, **keywords))

    return call


def assert_mirrors(log, graph, config=THREAD, agent_id="t"):
    """Each checkpoint's state is that of its record. One before an input may have none of its own."""
    logged = {
        record.ext["checkpoint"]: state
        for record, state in zip(records(log, agent_id), replayed(log, agent_id), strict=True)
        if "checkpoint" in record.ext
    }
    steps = list(graph.get_state_history(config))
    for step in steps:
        own = step.config["configurable"]["checkpoint_id"]
        if own not in logged and step.metadata["source"] == "input":
            own = step.parent_config["configurable"]["checkpoint_id"]
        assert logged[own] == values.decode(values.encode(step.values)), step.metadata
    assert replayed(log, agent_id)[-1] == values.decode(values.encode(steps[0].values))


def intents(log, agent_id="t"):
    return [record.intent for record in records(log, agent_id)]


@pytest.mark.parametrize("inner", ["memory", "sqlite"])
def test_the_conformance_suite(log, inner):
    @checkpointer_test(name="LoggedSaver")
    async def made():
        async with AsyncSqliteSaver.from_conn_string(":memory:") as sqlite:
            yield LoggedSaver(sqlite if inner == "sqlite" else InMemorySaver(), log)

    report = asyncio.run(validate(made))
    assert report.passed_all_base()
    assert report.passed_all()
    base = ("put", "put_writes", "get_tuple", "list", "delete_thread")
    assert sum(report.results[name].tests_passed for name in base) == 58


@tool
def search(query: str, api_key: str) -> str:
    """Look something up."""
    return f"No results for {query}."


def chat(saver):
    def model(state):
        if state["messages"][-1].type == "tool":
            return {"messages": [AIMessage("Nothing was found.")]}
        arguments = {"query": "fees", "api_key": "sk-tool-0002"}
        return {
            "messages": [AIMessage("", tool_calls=[{"name": "search", "args": arguments, "id": "call_1"}])]
        }

    builder = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([search]))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge(
        "tools", "model"
    )
    return builder.compile(checkpointer=saver)


def test_each_step_is_a_small_delta_with_its_node_and_its_call(tmp_path, run):
    with statelog.Log(journal=tmp_path, default_secrets=False) as log:
        graph = chat(LoggedSaver(InMemorySaver(), log, tags=lambda config: {"customer": "c-9"}))
        for question in ("What are the fees?", "And now?"):
            run(graph, "invoke", {"messages": [HumanMessage(question)]}, THREAD)
        assert_mirrors(log, graph)
        assert intents(log) == ["input", *2 * ["input", "model", "tools", "model"]]
        step = records(log, "t")[3]
        assert [(op.op, op.path) for op in step.ops] == [("add", "/messages/2")]
        assert '"content":"No results for fees."' in step.ops[0].new
        assert (step.cause[:3], step.tags) == (("tool_call", "search", "call_1"), {"customer": "c-9"})


def test_no_secret_of_a_config_or_a_call_is_logged(log):
    chat(LoggedSaver(InMemorySaver(), log)).invoke({"messages": [HumanMessage("Hello")]}, THREAD)
    assert files_holding(log._delivery.journal.folder, "Hello")
    assert files_holding(log._delivery.journal.folder, "sk-config-0001", "sk-tool-0002") == []


def extend(items, batches):
    return [*items, *(item for batch in batches for item in batch)]


class Work(TypedDict, total=False):
    items: Annotated[list, operator.add]
    notes: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]
    answer: Any


def note(name):
    return lambda state: {"items": [name], "notes": [name]}


def workflow(saver):
    """Two nodes side by side, a join, work sent to one node twice, and a question for a person."""
    builder = StateGraph(Work)
    for name in ("left", "right", "join", "sent"):
        builder.add_node(name, note(name))
    builder.add_node("ask", lambda state: {"answer": interrupt("Go on?")})
    builder.add_edge(START, "left").add_edge(START, "right").add_edge(["left", "right"], "join")
    builder.add_conditional_edges("join", lambda _: [Send("sent", {}), Send("sent", {})]).add_edge(
        "sent", "ask"
    )
    return builder.compile(checkpointer=saver)


def test_parallel_nodes_interrupts_updates_and_forks_on_a_delta_channel(log, run):
    inner = InMemorySaver()
    graph, plain = workflow(LoggedSaver(inner, log)), workflow(InMemorySaver())
    for given in ({"items": ["start"]}, Command(resume="yes")):
        assert run(graph, "invoke", given, THREAD)["notes"] == plain.invoke(given, THREAD)["notes"]
    assert intents(log) == ["input", "input", "left, right", "join", "sent", "run_waiting", "ask"]
    run(graph, "update_state", THREAD, {"notes": ["edited"]})

    restarted = workflow(LoggedSaver(inner, log))
    old = next(step.config for step in graph.get_state_history(THREAD) if step.next == ("join",))
    run(restarted, "invoke", None, run(restarted, "update_state", old, {"notes": ["other way"]}, "right"))
    assert_mirrors(log, graph)
    assert intents(log)[7:10] == ["update_state", "branched", "update_state"]
    assert (records(log, "t")[8].kind, records(log, "t")[8].parents) == ("rollback", [("t", 2)])
    run(restarted, "invoke", None, old)
    assert_mirrors(log, graph)


def test_a_subgraph_is_an_agent_of_its_own_and_a_deleted_thread_ends(log, run):
    inner = StateGraph(Work).add_node("deep", note("deep")).add_edge(START, "deep").compile()
    saver = LoggedSaver(InMemorySaver(), log)
    graph = StateGraph(Work).add_node("sub", inner).add_edge(START, "sub").compile(checkpointer=saver)
    run(graph, "invoke", {"items": ["start"]}, THREAD, durability="sync")
    [namespace] = {each.config["configurable"]["checkpoint_ns"] for each in saver.list(None)} - {""}
    assert_mirrors(log, graph)
    assert_mirrors(
        log, graph, {"configurable": {"thread_id": "t", "checkpoint_ns": namespace}}, f"t/{namespace}"
    )
    assert records(log, f"t/{namespace}")[0].parents == [("t", 1)]
    run(saver, "delete_thread", "t")
    assert list(saver.list(None)) == []
    assert [record.kind for record in records(log, "t")] == ["init", "mutate", "mutate", "end"]


def test_processes_take_turns_at_one_thread(log, tmp_path):
    with (
        SqliteSaver.from_conn_string(":memory:") as inner,
        statelog.Log(journal=tmp_path / "journal") as other,
    ):
        graphs = [workflow(LoggedSaver(inner, each).with_allowlist([("a", "b")])) for each in (log, other)]
        for graph, given in zip(2 * graphs, 2 * [{"items": []}, Command(resume=1)], strict=True):
            graph.invoke(given, THREAD, durability="sync")
        assert_mirrors(log, graphs[0])


def test_a_value_without_a_logged_form_leaves_a_stand_in(log):
    builder = StateGraph(Work).add_node("odd", lambda _: {"answer": {"file": Path("a/b"), "n": 1}})
    builder.add_edge(START, "odd").compile(checkpointer=LoggedSaver(InMemorySaver(), log)).invoke({}, THREAD)
    assert replayed(log, "t")[-1]["answer"] == {"file": "a/b", "n": 1}


def test_no_outage_fails_the_graph(tmp_path, caplog, run):
    options = {"journal_bytes_max": 65_536, "close_timeout_seconds": 0}
    with statelog.Log(f"http://127.0.0.1:{free_port()}", journal=tmp_path, **options) as log:
        graph = chat(LoggedSaver(InMemorySaver(), log))
        run(graph, "invoke", {"messages": [HumanMessage("Hello")]}, THREAD)
        assert len(replayed(log, "t")[-1]["messages"]) == 4
        assert len(run(graph, "invoke", {"messages": [HumanMessage("x" * 100_000)]}, THREAD)["messages"]) == 8
    assert (
        len(run(graph, "invoke", {"messages": [HumanMessage("The log is closed.")]}, THREAD)["messages"])
        == 12
    )
    assert "is full" in caplog.text


def counting_graph(saver, log, node=None, **options):
    def count(state):
        time.sleep(0.01)
        return {"messages": [AIMessage(str(len(state["messages"])))]}

    inner = StateGraph(MessagesState).add_node("count", node or count).add_edge(START, "count").compile()
    builder = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
    return builder.compile(checkpointer=LoggedSaver(saver, log, **options))


def test_overlapping_runs_of_an_exclusive_thread_take_turns(module_server, run, request):
    saver, thread = InMemorySaver(), {"configurable": {"thread_id": request.node.name}}
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        logs = [stack.enter_context(statelog.Log(module_server.url, journal=None)) for _ in range(2)]
        graphs = [counting_graph(saver, log, exclusive=statelog.Lease(wait_seconds=30)) for log in logs]
        with pytest.raises(Exception, match="no input"):
            run(graphs[0], "invoke", None, thread)
        list(pool.map(lambda n: run(graphs[n % 2], "invoke", {"messages": [f"hi {n}"]}, thread), range(8)))
        run(graphs[0], "update_state", thread, {"messages": ["edited"]})
        run(graphs[1], "invoke", {"messages": ["last"]}, thread)
    history = statelog.History(module_server.url)
    logged = [each["content"] for each in history.state(request.node.name)["messages"]]
    assert logged == [each.content for each in graphs[0].get_state(thread).values["messages"]]
    assert logged[1:16:2] == [str(n) for n in range(1, 16, 2)]
    assert history.sql("SELECT count() AS n FROM branches") == [{"n": 0}]


def test_a_run_that_has_lost_its_turn_fails_and_saves_nothing(module_server, run, request):
    def stall(state):
        log._delivery._leases._held.clear()
        adapter.take_lease(other, request.node.name)
        return {"messages": ["too late"]}

    thread = {"configurable": {"thread_id": request.node.name}}
    with (
        statelog.Log(module_server.url, journal=None) as log,
        statelog.Log(module_server.url, journal=None) as other,
    ):
        graph = counting_graph(InMemorySaver(), log, stall, exclusive=statelog.Lease(0.5))
        with pytest.raises(statelog.LeaseLost):
            run(graph, "invoke", {"messages": ["hi"]}, thread, durability="sync")
        assert [each.content for each in graph.get_state(thread).values["messages"]] == ["hi"]


def test_a_run_that_a_web_framework_cancels_gives_its_turn_back(module_server):
    async def main():
        async def cancel(state):
            scope.cancel()
            await asyncio.sleep(60)

        with anyio.CancelScope() as scope:
            await counting_graph(saver, log, cancel, exclusive=True).ainvoke({"messages": ["hi"]}, thread)
        patient = counting_graph(saver, log, exclusive=statelog.Lease(wait_seconds=20))
        return await patient.ainvoke({"messages": ["again"]}, thread)

    saver, thread = InMemorySaver(), {"configurable": {"thread_id": "cancelled"}}
    gc.disable()
    try:
        with statelog.Log(module_server.url, journal=None) as log:
            assert asyncio.run(main())["messages"][-2].content == "again"
    finally:
        gc.enable()
