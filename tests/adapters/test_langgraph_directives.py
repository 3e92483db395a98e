"""Rolling a graph back, and stopping or refusing it however its nodes are written."""

import asyncio
import operator as operators
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph import channels
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode, tools_condition
from langgraph.types import Command, RetryPolicy, interrupt

import statelog
from statelog.integrations.langgraph import LoggedSaver, logged
from statelog.integrations.langgraph.callbacks import Turnstile
from statelog.integrations.langgraph.watcher import Watcher
from tests.adapters.orders import BIG, SMALL, WIRE, in_background, server_with_rules
from tests.support.frameworks import Say, Script, Use, driver
from tests.support.frameworks.langgraph import ScriptedChat, builder_for
from tests.support.programs import eventually


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    with server_with_rules(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture
def config(agent_id):
    return {"configurable": {"thread_id": agent_id}}


@pytest.fixture(params=["sync", "async"])
def invoke(request, config):
    if request.param == "sync":
        return lambda graph, given, **options: graph.invoke(given, config, **options)
    return lambda graph, given, **options: asyncio.run(graph.ainvoke(given, config, **options))


@pytest.fixture
def version_of(history, log, agent_id):
    def first(intent):
        log.flush()
        where = f"agent_id = '{agent_id}' AND intent = '{intent}'"
        return history.sql(f"SELECT min(version) AS first FROM mutations WHERE {where}")[0]["first"]

    return first


class Steps(TypedDict):
    steps: Annotated[list, operators.add]


def in_a_row(*names, state=Steps, **work):
    """Each node adds its name and a serial number, after doing the `work` of its name."""
    builder, ran = StateGraph(state), []

    def node(name):
        def run(_):
            ran.append(name)
            work.get(name, lambda: None)()
            return {"steps": [f"{name}{ran.count(name)}"]}

        return run

    return builder.add_sequence([(name, node(name)) for name in names]).add_edge(START, names[0])


def once(function, *arguments):
    due = [True]
    return lambda: due and due.pop() and function(*arguments)


def with_delta_channel():
    if not hasattr(channels, "DeltaChannel"):
        pytest.skip("This LangGraph has none.")
    added = channels.DeltaChannel(lambda old, news: [*old, *(each for new in news for each in new)])
    return TypedDict("DeltaSteps", {"steps": Annotated[list, added]})


def check_rolled_back(operator, version, release):
    history, agent_id = operator.history, operator.agent_id
    operator.check_all_is_closed()
    [row] = history.sql(f"SELECT version FROM mutations WHERE agent_id = '{agent_id}' AND kind = 'rollback'")
    assert operator.select("id", "calls", f"agent_id = family AND version = {row['version']}") == [
        (release["id"],)
    ]
    assert history.state(agent_id, version=row["version"]) == history.state(agent_id, version=version)
    assert history.sql(f"SELECT version FROM branches WHERE agent_id = '{agent_id}'") == []


@pytest.mark.parametrize("state", [lambda: Steps, with_delta_channel], ids=["reducer", "delta"])
def test_a_paused_call_goes_on_from_the_old_checkpoint(state, invoke, log, operator, version_of, no_warnings):
    builder = in_a_row("a", "b", "c", "d", state=state(), c=once(operator.order, "pause"))
    graph = logged(builder.compile(checkpointer=InMemorySaver()), log, exclusive=True)
    running = in_background(invoke, graph, {"steps": []})
    operator.wait_until_paused()
    with pytest.raises(statelog.AgentBusy):
        statelog.adapter.take_lease(log, operator.agent_id, statelog.Lease(wait_seconds=0))

    release = operator.order("release", rollback_to=(version := version_of("a")))

    final = {"steps": ["a1", "b2", "c2", "d1"]}
    assert running.result(30) == final
    assert graph.get_state({"configurable": {"thread_id": operator.agent_id}}).values == final
    assert operator.select("status", "runs") == [("succeeded",)]
    assert operator.history.state(operator.agent_id) == final
    check_rolled_back(operator, version, release)


@pytest.mark.parametrize("state", [lambda: Steps, with_delta_channel], ids=["reducer", "delta"])
@pytest.mark.parametrize(
    ("given", "steps"), [(None, ["a1", "b2", "c1"]), ({"steps": ["new"]}, ["a1", "new", "a2", "b2", "c1"])]
)
def test_a_stopped_thread_goes_back_at_its_next_run_on_any_machine(
    state, given, steps, invoke, log, operator, version_of, tmp_path
):
    builder = in_a_row("a", "b", "c", state=state(), b=once(operator.order, "stop"))
    graph = builder.compile(checkpointer=InMemorySaver())
    with pytest.raises(statelog.Stopped):
        invoke(logged(graph, log), {"steps": []})

    release = operator.order("release", rollback_to=(version := version_of("a")))

    with statelog.Log(operator.history.url, journal=tmp_path / "elsewhere") as other:
        assert invoke(logged(graph, other), given) == {"steps": steps}
    assert invoke(logged(graph, log), None) == {"steps": steps}
    check_rolled_back(operator, version, release)


@pytest.mark.parametrize("style", ["sync", "stream"])
def test_a_tools_start_has_the_checkpoint_before_it(style, log, agent_id, bank, operator, version_of):
    def replies():
        yield from (WIRE, Use(("wire", {"amount": 6})))
        operator.order("pause")
        yield from (Use(("wire", {"amount": 7})), Say("Done."))

    agent = driver("langgraph", log, agent_id, replies(), tools=bank.tools, style=style)
    running = in_background(agent.say, "Pay.")
    operator.wait_until_paused()
    release = operator.order("release", rollback_to=(version := version_of("tool_started")))

    assert (running.result(30), bank.wired) == ("Done.", [5, 6, 5])
    assert [*agent.script.results.values()] == ["Sent 5."]
    check_rolled_back(operator, version, release)


@pytest.mark.parametrize("remembers", [None, True])
def test_subgraphs_go_back_with_their_thread(remembers, invoke, log, operator, version_of):
    helper = in_a_row("x", "y", x=once(operator.order, "pause")).compile(checkpointer=remembers)
    builder = in_a_row("a").add_edge("a", "helper")
    builder.add_node("helper", lambda _: helper.invoke({"steps": ["in"]}))
    running = in_background(invoke, logged(builder.compile(checkpointer=InMemorySaver()), log), {"steps": []})
    operator.wait_until_paused()
    release = operator.order("release", rollback_to=(version := version_of("a")))

    assert running.result(30) == {"steps": ["a1", "in", "x2", "y1"]}
    assert operator.select("status", "runs") == [("succeeded",), ("stopped",), ("succeeded",)]
    check_rolled_back(operator, version, release)


@pytest.mark.parametrize("remembers", [None, True])
def test_an_idle_thread_takes_its_subgraphs_back(remembers, log, config, operator, history, agent_id):
    last_version = f"SELECT max(version) FROM mutations WHERE agent_id = '{agent_id}'"
    helper = in_a_row("x").compile(checkpointer=remembers)
    builder = StateGraph(Steps).add_edge(START, "helper")
    builder.add_node("helper", lambda _: {"steps": [" ".join(helper.invoke({"steps": []})["steps"])]})
    graph = logged(builder.compile(checkpointer=InMemorySaver()), log)
    graph.invoke({"steps": []}, config)
    log.flush()
    [(version,)] = [row.values() for row in history.sql(last_version)]
    graph.invoke({"steps": []}, config)
    operator.order("pause")
    release = operator.order("release", rollback_to=version)

    assert graph.invoke({"steps": []}, config) == {"steps": ["x1", "x1 x3" if remembers else "x3"]}
    check_rolled_back(operator, version, release)


def test_parallel_nodes_go_back_together_in_a_real_checkpointer(log, config, operator, version_of, tmp_path):
    async def last_event():
        async with sqlite.AsyncSqliteSaver.from_conn_string(str(tmp_path / "checkpoints")) as saver:
            graph = logged(builder.compile(checkpointer=saver), log)
            return [each async for each in graph.astream_events({"steps": []}, config)][-1]

    def slow(_):
        assert is_paused.wait(30)
        ScriptedChat(script=script).invoke("Go.")
        return {"steps": ["slow"]}

    sqlite = pytest.importorskip("langgraph.checkpoint.sqlite.aio", exc_type=ImportError)
    script, is_paused = Script([Say("Only once.")]), threading.Event()
    builder = in_a_row("a", "b", b=once(lambda: (operator.order("pause"), is_paused.set())))
    builder.add_node(slow).add_edge("a", "slow")
    running = in_background(last_event)
    operator.wait_until_paused()
    release = operator.order("release", rollback_to=(version := version_of("a")))

    assert running.result(30)["data"]["output"] == {"steps": ["a1", "b2", "slow"]}
    check_rolled_back(operator, version, release)


@pytest.mark.parametrize("style", ["sync", "async"])
@pytest.mark.parametrize(("action", "back_to", "counts"), [("pause", 0, [2, 3]), ("stop", None, [1, 2])])
def test_an_entrypoint_is_guarded_before_each_task(style, action, back_to, counts, log, config, operator):
    @task
    def count():
        ran.append(order())
        return len(ran)

    def flow(_):
        return [count().result(), count().result()]

    async def aflow(_):
        return [await count(), await count()]

    ran, order = [], once(operator.order, action)
    graph = logged(entrypoint(checkpointer=InMemorySaver())(flow if style == "sync" else aflow), log)
    run = graph.invoke if style == "sync" else graph.ainvoke
    running = in_background(run, "Go.", config)
    if action == "stop":
        assert isinstance(running.exception(30), statelog.Stopped)
    else:
        operator.wait_until_paused()
    assert len(ran) == 1

    operator.order("release", rollback_to=back_to)
    assert (in_background(run, None, config) if action == "stop" else running).result(30) == counts


def test_an_answer_is_not_taken_for_one_to_a_question_after_the_rollback(invoke, log, operator, version_of):
    builder = in_a_row("a", "b", "c", c=lambda: interrupt("May I?"))
    graph = logged(builder.compile(checkpointer=InMemorySaver()), log)
    invoke(graph, {"steps": []})
    operator.order("pause")
    operator.order("release", rollback_to=version_of("a"))

    result = invoke(graph, Command(resume=True))
    assert (result["steps"], len(result["__interrupt__"])) == (["a1", "b2"], 1)


def test_a_new_message_after_a_rollback_leaves_no_call_without_a_result(
    log, agent_id, bank, operator, version_of
):
    agent = driver("langgraph", log, agent_id, [WIRE, Say("Paid."), Say("Hello.")], tools=bank.tools)
    agent.say("Pay.")
    operator.order("pause")
    operator.order("release", rollback_to=version_of("model"))

    assert (agent.say("Hello."), bank.wired) == ("Hello.", [5])
    assert "has no result" in str(agent.script.results)


def test_a_checkpoint_that_is_gone_is_refused_and_the_run_stays_where_it_is(
    invoke, log, operator, version_of
):
    builder = in_a_row("a", "b", "c", b=once(operator.order, "pause"))
    graph = logged(builder.compile(checkpointer=InMemorySaver()), log)
    running = in_background(lambda: invoke(graph, {"steps": []}, durability="exit"))
    operator.wait_until_paused()

    with pytest.raises(statelog.StatelogError, match="does not have the checkpoint of version"):
        operator.history.release(operator.agent_id, rollback_to=version_of("a"), wait=20)
    assert not running.done()
    operator.order("release")
    assert running.result(30) == {"steps": ["a1", "b1", "c1"]}


@pytest.mark.parametrize("way", ["no checkpointer", "Wrap the graph"])
def test_what_cannot_go_back_says_so_and_is_paused_all_the_same(way, invoke, log, operator):
    builder = in_a_row("a", "b", a=once(operator.order, "pause"))
    saved = builder.compile(checkpointer=LoggedSaver(InMemorySaver(), log))
    graph = logged(builder.compile(), log) if way == "no checkpointer" else saved
    running = in_background(invoke, graph, {"steps": []})
    operator.wait_until_paused()
    assert operator.history.state(operator.agent_id) == {"steps": ["a1"]}

    with pytest.raises(statelog.StatelogError, match=way):
        operator.history.release(operator.agent_id, rollback_to=0, wait=20)
    operator.order("release")
    assert running.result(30) == {"steps": ["a1", "b1"]}


@pytest.mark.parametrize("way", ["logged", "saver"])
def test_a_stopped_subgraph_goes_on_where_it_was(way, invoke, log, operator):
    helper = in_a_row("x", "y", x=once(operator.order, "stop")).compile()
    builder = StateGraph(Steps).add_node("helper", helper).add_edge(START, "helper")
    saver = InMemorySaver() if way == "logged" else LoggedSaver(InMemorySaver(), log)
    graph = builder.compile(checkpointer=saver)
    graph = logged(graph, log) if way == "logged" else graph
    with pytest.raises(statelog.Stopped):
        invoke(graph, {"steps": []})
    operator.order("release")

    assert invoke(graph, None) == {"steps": ["x1", "y1"]}
    assert operator.select("status", "runs") == [("stopped",)] * 2 + [("succeeded",)] * 2
    operator.check_all_is_closed()


@pytest.mark.parametrize("first", [Turnstile, Watcher])
def test_a_subgraph_obeys_in_either_order_of_the_handlers(first, monkeypatch, log, operator, config):
    for kind in (Turnstile, Watcher):  # LangChain merges handlers through a set.
        monkeypatch.setattr(kind, "__hash__", lambda self: 0 if type(self) is first else 1)
    helper = in_a_row("x", "y", x=once(operator.order, "stop")).compile()
    builder = StateGraph(Steps).add_node("helper", helper).add_edge(START, "helper")
    with pytest.raises(statelog.Stopped):
        asyncio.run(logged(builder.compile(), log).ainvoke({"steps": []}, config))


def test_no_retry_fallback_or_handler_takes_a_stop(invoke, log, operator, caplog):
    chat = ScriptedChat(script=Script([Say("Never.")])).with_retry()
    chat = chat.with_fallbacks([RunnableLambda(lambda _: seen.append("fallback"))])

    def stubborn(state):
        seen.append("node")
        operator.order("stop")
        try:
            chat.invoke("Go.")
        except Exception:
            seen.append("handler")

    seen, builder = [], StateGraph(Steps).add_edge(START, "stubborn").add_edge(START, "other")
    builder.add_node("stubborn", stubborn, retry_policy=RetryPolicy(retry_on=Exception))
    builder.add_node("other", lambda _: None)
    with pytest.raises(statelog.Stopped):
        invoke(logged(builder.compile(checkpointer=InMemorySaver()), log), {"steps": []})
    assert (seen, caplog.text) == (["node"], "")


def test_a_stream_that_is_left_while_it_is_paused_ends(log, config, operator):
    def node(state, writer):
        operator.order("pause")
        writer("About to ask.")
        ScriptedChat(script=Script(asked.append(each) for each in "x")).invoke("Go.")

    asked, builder = [], StateGraph(Steps).add_node(node).add_edge(START, "node")
    chunks = logged(builder.compile(), log).stream({"steps": []}, config, stream_mode="custom")
    next(chunks)
    operator.wait_until_paused()
    in_background(chunks.close).result(30)
    assert (asked, operator.select("status", "runs")) == ([], [("stopped",)])


def test_a_paused_thread_does_not_go_on_once_its_run_is_cancelled(log, config, bank, operator):
    def node(state):
        operator.order("pause")
        try:
            tool(bank.tools[0]).invoke({"amount": 5})
        finally:
            has_ended.set()

    async def cancel_when_paused():
        running = asyncio.create_task(logged(builder.compile(), log).ainvoke({"steps": []}, config))
        await asyncio.to_thread(operator.wait_until_paused)
        running.cancel()
        await asyncio.wait([running])

    has_ended, builder = threading.Event(), StateGraph(Steps).add_node(node).add_edge(START, "node")
    in_background(cancel_when_paused).result(30)
    assert (has_ended.is_set(), bank.wired) == (True, [])


@pytest.mark.parametrize("node", ["raising", "whole calls", "arguments alone", "async with state"])
def test_a_refusal_reaches_the_model_whatever_runs_the_tool(node, log, config, bank, operator):
    wire = tool(bank.tools[0])

    @tool("wire")
    async def async_wire(amount: int, state: Annotated[dict, InjectedState]) -> str:
        """Send money."""
        return bank.tools[0](amount)

    def own(state):
        calls = state["messages"][-1].tool_calls
        if node == "whole calls":
            return {"messages": [*map(wire.invoke, calls)]}
        return {"messages": [ToolMessage(wire.invoke(it["args"]), tool_call_id=it["id"]) for it in calls]}

    ready_made = {"raising": wire, "async with state": async_wire}.get(node)
    chat = ScriptedChat(script=Script([Use(BIG, SMALL), Say("Done.")]))
    builder = StateGraph(MessagesState).add_edge(START, "model").add_edge("tools", "model")
    builder.add_node("model", lambda state: {"messages": [chat.invoke(state["messages"])]})
    builder.add_node("tools", ToolNode([ready_made], handle_tool_errors=False) if ready_made else own)
    graph = logged(builder.add_conditional_edges("model", tools_condition).compile(), log, guarded="wire")
    asyncio.run(graph.ainvoke({"messages": ["Pay."]}, config))

    assert (bank.wired, "That is too much." in str(chat.script.results)) == ([5], True)
    calls = operator.select("input, error != ''", "calls", "kind = 'tool_call'")
    assert sorted(calls) == [('{"amount":5}', 0), ('{"amount":900}', 1)]


def test_a_node_that_calls_a_tool_by_itself_gets_denied(log, config, bank):
    builder = in_a_row("a", a=lambda: tool(bank.tools[0]).run({"amount": 900}))
    with pytest.raises(statelog.Denied) as raised:
        logged(builder.compile(), log, guarded=True).invoke({"steps": []}, config)
    assert (raised.value.rules, bank.wired) == (["BigTransfer"], [])


@pytest.mark.parametrize("way", ["pool", "pool in a pool", "event loop", "graph in a pool"])
def test_a_tool_is_guarded_in_a_plain_thread_pool(way, log, config, bank, operator):
    def pay():
        if way == "graph in a pool":
            helper = builder_for(Script([Use(BIG), Say("No.")]), bank.tools).compile()
            helper.invoke({"messages": ["Pay."]})
            return
        with pytest.raises(statelog.Denied):
            pool.submit(wire.invoke, BIG[1]).result() if way == "pool in a pool" else wire.invoke(BIG[1])

    async def node(_):
        await asyncio.get_running_loop().run_in_executor(None, pay)

    wire, builder = tool(bank.tools[0]), StateGraph(Steps).add_edge(START, "a")
    with ThreadPoolExecutor(2) as pool:
        builder.add_node("a", node if way == "event loop" else lambda _: pool.submit(pay).result() and None)
        asyncio.run(logged(builder.compile(), log, guarded="wire").ainvoke({"steps": []}, config))
        assert bank.wired == []
        # The pool's threads keep nothing of the run.
        assert pool.submit(wire.invoke, BIG[1]).result() == "Sent 900."
    assert operator.select("name, error != ''", "calls", "kind = 'tool_call'") == [("wire", True)]
    operator.check_all_is_closed()


def test_a_thread_of_the_nodes_own_needs_its_config_and_is_warned_of(log, config, bank, caplog):
    def node(_, config):
        with pytest.raises(statelog.Denied):
            in_background(wire.invoke, BIG[1], config).result(30)
        for _ in range(2):
            in_background(wire.invoke, SMALL[1]).result(30)

    wire, builder = tool(bank.tools[0]), StateGraph(Steps).add_node(node).add_edge(START, "node")
    logged(builder.compile(), log, guarded="wire").invoke({"steps": []}, config)
    [warning] = [each.getMessage() for each in caplog.records if each.name == "statelog"]
    assert (bank.wired, "'wire' was called outside any logged run" in warning) == ([5, 5], True)


@pytest.mark.parametrize("remembers", [None, True])
def test_a_thread_goes_back_while_its_subgraph_is_paused(remembers, log, config, operator, version_of):
    def pause_the_subgraph():
        [(child,)] = eventually(lambda: operator.select("agent_id", "runs", "agent_id != family"))
        operator.order("pause", child)
        paused.append(child)

    paused, helper = [], in_a_row("x", "y", x=once(pause_the_subgraph)).compile(checkpointer=remembers)
    builder = in_a_row("a").add_edge("a", "helper")
    builder.add_node("helper", lambda _: helper.invoke({"steps": ["in"]}))
    graph = logged(builder.compile(checkpointer=InMemorySaver()), log)
    running = in_background(graph.invoke, {"steps": []}, config)
    eventually(lambda: paused and operator.obeyed(paused[0]), 30)

    [note] = operator.history.release(operator.agent_id, rollback_to=version_of("a"), wait=30)["notes"]
    assert paused[0] in note
    operator.history.release(paused[0])
    assert running.result(30) == {"steps": ["a1", "in", "x2", "y1"]}


def test_a_logged_subgraph_keeps_its_guarded_tools(log, config, bank):
    inner = logged(builder_for(Script([Use(BIG), Say("No.")]), bank.tools).compile(), log, guarded="wire")
    builder = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
    result = logged(builder.compile(), log).invoke({"messages": ["Pay."]}, config)
    assert (result["messages"][2].status, bank.wired) == ("error", [])
