"""The same scenarios with no code of ours in the agent, only its instrumentation and a real exporter."""

import json
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import statelog
from statelog_schemas.record.marks import FAMILY
from statelog_server.ingest.otlp import spans_in_protobuf
from tests.adapters import fallbacks
from tests.adapters.scenarios import ANSWERED, INPUT, LOOKUP, PAYOUT, SCENARIOS, Scenario, used
from tests.support.frameworks import Say, driver
from tests.support.frameworks.script import SYSTEM_PROMPT
from tests.support.server import Server
from tests.support.spans import Live, told

ALL = SCENARIOS | {
    f"{name} stream": replace(SCENARIOS[name], style="stream")
    for name in ("failing model", "approval", "sub-agent")
}
ALL["rejection"] = Scenario(
    [PAYOUT, Say("I may not.")],
    ["Pay 900.", False],
    [INPUT, ANSWERED, ("approval", "", ""), used("payout", "e"), ANSWERED],
)


@pytest.fixture(params=["pydantic_ai", "langgraph"])
def framework(request):
    """The first writes OpenTelemetry's GenAI conventions, and the second OpenInference."""
    return request.param


@contextmanager
def traced(framework, processor):
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(processor)
    with ExitStack() as stack:
        stack.callback(provider.shutdown)
        if framework == "pydantic_ai":
            from pydantic_ai import Agent, InstrumentationSettings

            Agent.instrument_all(InstrumentationSettings(tracer_provider=provider))
            stack.callback(Agent.instrument_all, False)
        else:
            if framework == "langgraph":
                from openinference.instrumentation.langchain import LangChainInstrumentor as Instrumentor
            else:
                from openinference.instrumentation.openai_agents import (
                    OpenAIAgentsInstrumentor as Instrumentor,
                )
            Instrumentor().instrument(tracer_provider=provider)
            stack.callback(Instrumentor().uninstrument)
        yield provider


def exporter(server):
    return OTLPSpanExporter(f"{server.url}/v1/traces", compression=Compression.Gzip, timeout=120)


def driver_for(framework, agent_id, scenario, log=None):
    return driver(framework, log, agent_id, scenario.replies, helper=scenario.helper, style=scenario.style)


def spans_of(framework, scenario):
    """In the order in which they ended."""
    agent = driver_for(framework, "conversation", scenario)
    with traced(framework, SimpleSpanProcessor(kept := InMemorySpanExporter())):
        scenario.play(agent)
        return [
            spans_in_protobuf(encode_spans([each]).SerializeToString())[0]
            for each in kept.get_finished_spans()
        ]


@pytest.mark.parametrize("name", ALL)
def test_the_same_sql_gives_exact_rows(framework, name, module_server, history, agent_id):
    with traced(framework, BatchSpanProcessor(exporter(module_server))) as provider:
        ALL[name].play(driver_for(framework, agent_id, ALL[name]), between=provider.force_flush)

    ALL[name].check(history, agent_id)


def test_calls_have_their_inputs_outputs_times_and_spans(framework, module_server, history, agent_id):
    with traced(framework, SimpleSpanProcessor(exporter(module_server))):
        driver(framework, None, agent_id, [LOOKUP, Say("It has shipped.")]).say("Where is order 7?")

    asked, first, tool, last = history.sql(
        f"SELECT * FROM calls WHERE agent_id = '{agent_id}' ORDER BY version"
    )
    assert json.loads(asked["input"]) == "Where is order 7?"
    assert (json.loads(first["input"]), last["input"]) == ({"system": SYSTEM_PROMPT}, "")
    assert (json.loads(tool["input"]), json.loads(tool["output"])) == ({"order": "7"}, "Order 7 has shipped.")
    assert json.loads(last["output"]) == "It has shipped."
    assert all(each["seconds"] > 0 and each["trace_id"] == asked["trace_id"] for each in (first, tool, last))
    assert len({each["span_id"] for each in (asked, first, tool, last)}) == 4
    request = {"id": tool["id"], "name": "lookup", "arguments": {"order": "7"}}
    assert history.state(agent_id)["messages"] == [
        {"role": "user", "content": "Where is order 7?"},
        {"role": "assistant", "tool_calls": [request]},
        {"role": "tool", "tool_call_id": tool["id"], "content": "Order 7 has shipped."},
        {"role": "assistant", "content": "It has shipped."},
    ]


def test_a_run_waits_for_a_person(framework, module_server, history, agent_id):
    approval = f"SELECT input, output, pending FROM calls WHERE agent_id = '{agent_id}' AND kind = 'approval'"
    with traced(framework, SimpleSpanProcessor(exporter(module_server))):
        (agent := driver_for(framework, agent_id, ALL["approval"])).say("Pay 900.")
        assert history.sql(approval) == [{"input": '{"amount":900}', "output": "", "pending": True}]
        assert history.sql(f"SELECT status FROM runs WHERE agent_id = '{agent_id}'") == [
            {"status": "waiting"}
        ]
        agent.answer(True)

    assert history.sql(approval) == [{"input": '{"amount":900}', "output": "true", "pending": False}]


def test_an_outage_loses_no_call(tmp_path):
    server, scenario = Server(tmp_path), ALL["sub-agent"]
    batches = []
    for framework in ("pydantic_ai", "langgraph"):
        with traced(framework, SimpleSpanProcessor(kept := InMemorySpanExporter())):
            scenario.play(driver_for(framework, framework, scenario))
            batches += kept.get_finished_spans()
    with ThreadPoolExecutor() as threads:
        # The exporter tries again until the server is there.
        sending = threads.submit(exporter(server).export, batches)
        with server:
            assert sending.result().name == "SUCCESS"
            server.settle()
            for framework in ("pydantic_ai", "langgraph"):
                scenario.check(statelog.History(server.url), framework)


def test_work_that_an_adapter_has_logged_is_not_counted_again(
    framework, module_server, history, agent_id, tmp_path
):
    scenario = ALL["sub-agent"]
    with (
        traced(framework, BatchSpanProcessor(exporter(module_server), schedule_delay_millis=600_000)),
        statelog.Log(module_server.url, journal=tmp_path, note_on_spans=True) as log,
    ):
        before = history.sql("SELECT count() AS n FROM calls")[0]["n"]
        scenario.play(driver_for(framework, agent_id, scenario, log))

    [own] = history.sql(
        f"""SELECT count() AS n, countIf(tags['source'] = 'otlp') AS more FROM calls
        WHERE family = '{agent_id}'"""
    )
    assert own["n"] >= len(scenario.calls)
    assert (own["more"], history.sql("SELECT count() AS n FROM calls")[0]["n"]) == (0, before + own["n"])


def summary(result):
    calls = [
        (call.kind, call.kind == "approval" or call.name, call.error, call.usage and call.usage.input_tokens)
        for call in result.calls()
    ]
    agents = {(record.agent_id, record.ext.get(FAMILY, record.agent_id)) for record in result.records}
    return Counter(calls), sorted(result.statuses()), [family for _, family in agents]


@pytest.mark.parametrize("framework", ["pydantic_ai", "langgraph", "openai_agents"])
@pytest.mark.parametrize("name", ["plain", "parallel tools", "failing model", "approval", "sub-agent"])
def test_slow_or_shuffled_spans_give_what_the_whole_traces_give(framework, name):
    from openinference.instrumentation import using_session

    with using_session("conversation"):
        spans = spans_of(framework, ALL[name])
    expected = summary(told(spans))
    assert sum(expected[0].values()) >= 3

    slow = Live()
    for each in spans:
        slow.send(each).wait()
    # The scripted model of the OpenAI Agents SDK records no messages, by which a slow sub-agent is known.
    if (framework, name) == ("openai_agents", "sub-agent"):
        assert (summary(slow)[0], set(slow.statuses())) == (expected[0], {"succeeded"})
    else:
        assert summary(slow) == expected
        assert slow.state()["messages"] == told(spans).state()["messages"]

    for seed in range(8):
        shuffled = Live()
        for trace_id in dict.fromkeys(each.trace_id for each in spans):
            own = [each for each in spans if each.trace_id == trace_id]
            for each in random.Random(seed).sample(own * 2, 2 * len(own)):
                shuffled.send(each)
        assert summary(shuffled.wait()) == expected, seed


def test_fallback_models_each_count_with_their_own_tokens(module_server, history, agent_id):
    exporter = OTLPSpanExporter(f"{module_server.url}/v1/traces")
    with traced("pydantic_ai", SimpleSpanProcessor(exporter)):
        fallbacks.play([], agent_id)
    fallbacks.check(history, agent_id)
