"""What the default rules say of runs on the real frameworks, whose models are scripts.

Each run is logged live to a real server. What its framework saves of it is then imported, and judged again.
"""

import asyncio
import itertools
import json
import operator
import os
from typing import Annotated, NamedTuple, TypedDict

import pytest

import statelog
import statelog.adapter
from statelog_schemas.record.calls import calls_of
from tests.support.frameworks import FRAMEWORKS, Fail, Say, Script, Use, driver
from tests.support.frameworks.script import lookup, note
from tests.support.programs import eventually

DONE = Say("Done.")
ORDER, OTHER_ORDER, NOTE = (
    ("lookup", {"order": "7"}),
    ("lookup", {"order": "8"}),
    ("note", {"text": "Asked."}),
)
LAST_NOTE = "note", {"text": "Asked again."}


class FieldCase(NamedTuple):
    replies: list
    alerts: set
    turns: int = 1


def rounds(*calls, times=4, **options):
    return [*(Use(call, **options) for _ in range(times) for call in calls), DONE]


CASES = {
    "a cycle of two": FieldCase(rounds(ORDER, NOTE), {"Loop"}),
    "a cycle of three": FieldCase(rounds(ORDER, NOTE, OTHER_ORDER), {"Loop"}),
    "a cycle of four": FieldCase(rounds(ORDER, NOTE, OTHER_ORDER, LAST_NOTE), {"Loop"}),
    "one id for every call": FieldCase(rounds(ORDER, call_id="call_0"), {"Loop"}),
    "a batch": FieldCase(
        [*(Use(*calls) for calls in list(itertools.permutations([ORDER, OTHER_ORDER, NOTE]))[:4]), DONE],
        {"Loop"},
    ),
    "a failing tool": FieldCase(
        rounds(*(("charge", {"card": f"card-{n}"}) for n in range(5)), times=1), {"RepeatedFailure"}
    ),
    "a doubling state": FieldCase(rounds(("expand", {}), times=8), {"RunawayGrowth"}),
    "polling": FieldCase(rounds(("status", {"job": "7"}), NOTE, times=6), set()),
    "separate turns": FieldCase(4 * [Use(ORDER), DONE], set(), turns=4),
    "edits and tests": FieldCase(rounds(NOTE, ("run_tests", {}), times=6), set()),
}
LIVE_ONLY = {"a failed run": FieldCase([Fail("429 Too Many Requests")], {"RunFailed"})}


def new_tools():
    requests, percents, failures, sizes = (itertools.count(first) for first in (4711, 1, -9, 0))

    def charge(card: str) -> str:
        """Charge a card."""
        raise ConnectionError(f"The gateway refused {card} (request {next(requests)}).")

    def status(job: str) -> str:
        """Say how far a job is."""
        return f"{next(percents)}% done"

    def run_tests() -> str:
        """Run the tests."""
        return f"{-next(failures)} tests failed"

    def expand() -> str:
        """Return twice as much as before."""
        return os.urandom(1000 * 2 ** next(sizes)).hex()

    return lookup, note, charge, status, run_tests, expand


def saved_by(framework, agent):
    """The conversation as the framework's own functions give it."""
    if framework == "langgraph":
        from langchain_core.messages import convert_to_openai_messages

        return json.dumps(convert_to_openai_messages(agent.graph.get_state(agent.config).values["messages"]))
    if framework == "openai_agents":
        return json.dumps(asyncio.run(agent.session.get_items()))
    if framework == "pydantic_ai":
        return agent.saved.decode()
    session = asyncio.run(agent.sessions.get_session(app_name="shop", user_id="u", session_id=agent.agent_id))
    return session.model_dump_json(by_alias=True, exclude_none=True)


class Judged:
    """A Log, and the alerts on what went through it."""

    def __init__(self, server, log, folder):
        self.server, self.log, self.folder, self.marks = server, log, folder, itertools.count()

    def save(self, name, text):
        (self.folder / f"{name}.json").write_text(text)

    def alerts(self):
        """Imports what was saved, and returns all alerts once the rules have seen everything."""
        if files := list(self.folder.glob("*.*")):
            imported = self.server.cli("import", *files, "--prefix", "imported ")
            for file in files:
                file.unlink()
            assert imported.returncode == 0, imported.stderr
        assert self.log.flush(120)
        # Records are judged in order, so this one's alert comes after all the others.
        last = self.log.agent(f"last {next(self.marks)}", initial={})
        statelog.adapter.write(last, details=statelog.adapter.Details(unlogged="This is the end."))
        history = statelog.History(self.server.url)
        eventually(lambda: history.alerts(last.id))
        self.server.settle()
        return history.alerts()

    def on(self, alerts, name):
        """The rules that fired on an agent. Those on speed and size say nothing of these cases."""
        assert statelog.History(self.server.url).state(name) is not None
        return {each.rule for each in alerts if each.agent_id == name} - {"Spike", "LargeDelta"}


@pytest.fixture(scope="module")
def judged(module_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("judged")
    with statelog.Log(module_server.url, journal=folder / "journal", crash_records=False) as log:
        yield Judged(module_server, log, folder)


@pytest.fixture(scope="module", params=FRAMEWORKS)
def played(request, judged):
    """The framework, and the alerts after it has played every case."""
    framework = request.param
    for name, case in (CASES | LIVE_ONLY).items():
        agent_id = f"{framework} {name}"
        agent = driver(framework, judged.log, agent_id, case.replies, tools=new_tools())
        for _ in range(case.turns):
            if case.alerts == {"RunFailed"}:
                with pytest.raises(Exception, match="429"):
                    agent.say("Where is order 7?")
            else:
                agent.say("Where is order 7?")
        if name in CASES:
            judged.save(agent_id, saved_by(framework, agent))
    return framework, judged.alerts()


@pytest.mark.parametrize("name", CASES | LIVE_ONLY)
def test_live(judged, played, name):
    framework, alerts = played
    assert judged.on(alerts, f"{framework} {name}") == (CASES | LIVE_ONLY)[name].alerts


@pytest.mark.parametrize("name", CASES)
def test_imported(judged, played, name):
    framework, alerts = played
    # This framework's session keeps one item for each call id, so its transcript has a single call.
    is_lost = (framework, name) == ("openai_agents", "one id for every call")
    assert judged.on(alerts, f"imported {framework} {name}") == (set() if is_lost else CASES[name].alerts)


def test_a_loop_fires_on_the_record_that_completes_its_third_round(judged, played):
    framework, alerts = played
    name = f"{framework} a cycle of two"
    [alert] = [each for each in alerts if each.agent_id == name and each.rule == "Loop"]
    records = statelog.History(judged.server.url).records(name)
    results = [each.version for each in records if any(call.stage == "ended" for call in calls_of(each))]
    assert alert.version == results[5]
    assert alert.summary.startswith("The calls to lookup and note were made in turn 3 times")


def run_graph(judged, name, schema, nodes, given, steps):
    """Runs the nodes in a ring until LangGraph's limit, and returns the states that it saved."""
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.errors import GraphRecursionError
    from langgraph.graph import START, StateGraph

    from statelog.integrations.langgraph import logged

    builder, names = StateGraph(schema), list(nodes)
    for node, function in nodes.items():
        builder.add_node(node, function)
    for edge in itertools.pairwise([START, *names, names[0]]):
        builder.add_edge(*edge)
    graph = logged(builder.compile(checkpointer=InMemorySaver()), judged.log)
    config = {"configurable": {"thread_id": name}, "recursion_limit": steps}
    with pytest.raises(GraphRecursionError):
        graph.invoke(given, config)
    return [each.values for each in graph.get_state_history(config)][::-1]


def test_graphs_whose_nodes_cycle_or_double_the_state(judged):
    from langchain_core.messages import convert_to_openai_messages
    from langgraph.graph import MessagesState

    from tests.support.frameworks.langgraph import ScriptedChat

    class Plan(TypedDict):
        next: str
        notes: Annotated[list, operator.add]

    def speaker(texts):
        chat = ScriptedChat(script=Script(map(Say, texts)))
        return lambda state: {"messages": [chat.invoke(state["messages"])]}

    for name, drafts in (
        ("same", itertools.repeat("A draft.")),
        ("better", map("Draft {}.".format, range(9))),
    ):
        nodes = {"write": speaker(drafts), "review": speaker(itertools.repeat("Try again."))}
        states = run_graph(judged, name, MessagesState, nodes, {"messages": ["Write."]}, 10)
        judged.save(name, json.dumps(convert_to_openai_messages(states[-1]["messages"])))
    nodes = {"plan": lambda _: {"next": "act"}, "act": lambda _: {"next": "plan"}}
    run_graph(judged, "routing", Plan, nodes, {"next": "plan"}, 10)
    # A node that returns the whole list, where a reducer adds what it returns.
    states = run_graph(judged, "reducer", Plan, {"keep": lambda state: state}, {"notes": [100 * "x"]}, 10)
    judged.save("reducer", "".join(json.dumps(each) + "\n" for each in states))

    alerts = judged.alerts()
    expected = {"same": {"Loop"}, "better": set(), "routing": {"Loop"}, "reducer": {"RunawayGrowth"}}
    assert {name: judged.on(alerts, name) - {"RunFailed"} for name in expected} == expected
    del expected["routing"]
    assert {name: judged.on(alerts, f"imported {name}") for name in expected} == expected
    [loop] = [each for each in alerts if (each.agent_id, each.rule) == ("same", "Loop")]
    assert loop.summary == "write and review ran in turn 3 times with the same results."


@pytest.mark.parametrize(("name", "depth", "breadth"), [("deep", 7, 1), ("wide", 2, 7), ("modest", 2, 3)])
def test_sub_agents_that_spawn_sub_agents(judged, name, depth, breadth):
    """The framework's transcripts leave sub-agents out, so its OpenTelemetry spans are imported."""
    from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SimpleSpanProcessor
    from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
    from pydantic_ai import Agent, InstrumentationSettings
    from pydantic_ai.capabilities import Instrumentation

    from statelog.integrations.pydantic_ai import StatelogCapability
    from tests.support.frameworks.pydantic_ai import model_for

    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    capabilities = [
        StatelogCapability(judged.log),
        Instrumentation(InstrumentationSettings(tracer_provider=provider)),
    ]

    async def work(level, **options):
        async def delegate(part: int) -> str:
            return await work(level + 1)

        asks = [Use(*(("delegate", {"part": part}) for part in range(breadth)))] if level < depth else []
        model = model_for(Script([*asks, DONE]))
        agent = Agent(model, name="worker", tools=[delegate], capabilities=capabilities)
        return (await agent.run("Do it.", **options)).output

    asyncio.run(work(0, conversation_id=name))
    (judged.folder / f"{name}.pb").write_bytes(encode_spans(spans.get_finished_spans()).SerializeToString())
    alerts, expected = judged.alerts(), set() if name == "modest" else {"RunawaySpawning"}
    assert judged.on(alerts, name) == judged.on(alerts, f"imported {name}") == expected
