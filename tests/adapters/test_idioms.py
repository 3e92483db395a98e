"""What is particular to the OpenAI Agents SDK, to pydantic-ai and to Google ADK."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field

import agents
import pydantic_ai
import pytest
from google.adk.agents import ParallelAgent
from google.adk.tools import LongRunningFunctionTool, ToolContext
from google.genai import types
from pydantic_ai.messages import ModelMessagesTypeAdapter

from statelog.integrations.openai_agents import instrument
from statelog.integrations.pydantic_ai import StatelogCapability
from tests.adapters import fallbacks
from tests.adapters.scenarios import ASKING_HELPER, LOOKUP, PAYOUT, SCENARIOS
from tests.support.frameworks import Fail, Say, Script, Use, driver, google_adk, openai_agents
from tests.support.frameworks import pydantic_ai as scripted_pydantic
from tests.support.frameworks.script import TOOLS, refund
from tests.support.programs import eventually

pytestmark = pytest.mark.usefixtures("no_warnings")
BUY = Use(("buy", {"item": "tea"}))


@dataclass
class Shop:
    cart: list = field(default_factory=list)
    api_key: str = "sk-shop-0001"
    lock: object = field(default_factory=threading.Lock)
    itself: object = None


LOGGED_SHOP = {"cart": ["tea"], "api_key": {"$sl:masked": True}, "lock": "<lock>", "itself": "<Shop>"}


def shop():
    made = Shop()
    made.itself = made
    return made


def calls(history, agent_id, columns="kind, name", where="1"):
    found = history.sql(
        f"SELECT {columns} FROM calls WHERE family = '{agent_id}' AND {where} ORDER BY time, kind"
    )
    return [tuple(row.values()) for row in found]


def statuses(history, agent_id):
    return [
        row["status"]
        for row in history.sql(f"SELECT status FROM runs WHERE family = '{agent_id}' ORDER BY started")
    ]


def state_of(history, agent_id):
    return json.loads(history.sql(f"SELECT state FROM states WHERE agent_id = '{agent_id}'")[0]["state"])


@pytest.fixture
def run_openai(log, agent_id):
    instrument(log, type=agent_id)
    yield lambda agent, given="Go", **options: asyncio.run(
        agents.Runner.run(agent, given, **{"session": agents.SQLiteSession(agent_id)} | options)
    )
    agents.run.set_default_agent_runner(None)


def test_openai_a_hand_over_stays_in_one_agent_with_its_context(run_openai, history, agent_id):
    def buy(context: agents.RunContextWrapper[Shop], item: str) -> str:
        """Buy."""
        context.context.cart.append(item)
        return "Bought."

    class Counting(agents.RunHooks):
        async def on_handoff(self, context, from_agent, to_agent):
            heard.append(to_agent.name)

    heard, seller = [], openai_agents.agent_for("seller", Script([BUY, Say("Done.")]), [buy])
    triage = openai_agents.agent_for(
        "triage", Script([Use(("transfer_to_seller", {}))]), [], handoffs=[seller]
    )
    run_openai(triage, context=shop(), hooks=Counting())

    assert calls(history, agent_id, where="kind NOT IN ('llm_call', 'user_input')") == [
        ("handoff", "seller"),
        ("tool_call", "buy"),
    ]
    state = state_of(history, agent_id)
    assert (heard, state["agent"], state["context"]) == (["seller"], "seller", LOGGED_SHOP)


def test_openai_the_users_own_ways_with_errors_stay(run_openai, history, agent_id):
    def agent(**options):
        made = openai_agents.agent_for("shop", Script([Use(("refund", {"order": "7"})), Say("No.")]), [])
        return made.clone(tools=[agents.function_tool(refund, **options)])

    result = run_openai(agent(), run_config=agents.RunConfig(tool_error_formatter=lambda _: "Try later."))
    assert result.new_items[1].output == "Try later."
    result = run_openai(agent(failure_error_function=lambda context, error: "Ask a person."))
    assert result.new_items[1].output == "Ask a person."
    with pytest.raises(agents.UserError):
        run_openai(agent(failure_error_function=None))

    errors = [error for (error,) in calls(history, agent_id, "error", "kind = 'tool_call'")]
    assert ["Order 7 is too old." in each for each in errors] == [True] * 3
    assert statuses(history, agent_id) == ["succeeded", "succeeded", "failed"]


def test_openai_a_run_without_a_session_is_one_agent_across_an_approval(run_openai, history, agent_id, log):
    agent = openai_agents.agent_for("shop", Script([PAYOUT, Say("Paid.")]), TOOLS)
    state = run_openai(agent, session=None).to_state()
    state.approve(*state.get_interruptions())
    run_openai(agent, state, session=None)
    log.flush()

    [row] = history.sql(f"SELECT agent_id, ended FROM agents WHERE agent_type = '{agent_id}'")
    assert row["ended"]
    SCENARIOS["approval"].check(history, row["agent_id"])


@pytest.mark.parametrize("style", ["async", "stream"])
def test_openai_a_sub_agent_that_asks_a_person_goes_on_as_the_same_agent(style, log, history, agent_id):
    scenario = ASKING_HELPER
    scenario.play(
        driver("openai_agents", log, agent_id, scenario.replies, helper=scenario.helper, style=style)
    )
    scenario.check(history, agent_id)


def test_openai_a_stream_that_runs_out_of_turns_fails_and_a_cancelled_one_stops(
    run_openai, history, agent_id, log
):
    async def stream(cancels):
        agent = openai_agents.agent_for("shop", Script([LOOKUP] * 9), TOOLS)
        result = agents.Runner.run_streamed(agent, "Go", max_turns=3, session=agents.SQLiteSession(agent_id))
        async for event in result.stream_events():
            if cancels and event.type == "run_item_stream_event":
                result.cancel()

    with pytest.raises(agents.MaxTurnsExceeded):
        asyncio.run(stream(False))
    asyncio.run(stream(True))
    eventually(lambda: statuses(history, agent_id) == ["failed", "stopped"], timeout=20)


def test_openai_a_tool_that_times_out_has_failed(run_openai, history, agent_id):
    async def lookup(order: str) -> str:
        """Say where an order is."""
        await asyncio.sleep(60)

    for options in ({}, {"timeout_error_function": lambda context, error: "Try later."}):
        agent = openai_agents.agent_for("shop", Script([LOOKUP, Say("No.")]), [])
        run_openai(agent.clone(tools=[agents.function_tool(lookup, timeout=0.01, **options)]))
    assert ["timed out" in each for (each,) in calls(history, agent_id, "error", "kind = 'tool_call'")] == [
        True
    ] * 2


def pydantic_agent(log, replies, *tools, **options):
    model = scripted_pydantic.model_for(Script(replies))
    return pydantic_ai.Agent(model, tools=tools, capabilities=[StatelogCapability(log)], **options)


def test_pydantic_the_log_has_the_deps_and_messages_that_load_again(log, history, agent_id):
    def buy(ctx: pydantic_ai.RunContext[Shop], item: str) -> dict:
        """Buy."""
        ctx.deps.cart.append(item)
        return {"bought": item}

    agent = pydantic_agent(log, [Use(("buy", {"wrong": 1})), BUY, Say("Done.")], buy, deps_type=Shop)
    photo = pydantic_ai.BinaryContent(b"\xff\xd8", media_type="image/jpeg")
    result = agent.run_sync(["Buy this.", photo], deps=shop(), conversation_id=agent_id)

    state = state_of(history, agent_id)
    assert state["deps"] == LOGGED_SHOP
    assert state["messages"] == json.loads(result.all_messages_json())
    assert len(ModelMessagesTypeAdapter.validate_json(json.dumps(state["messages"]))) == 6
    tools = calls(history, agent_id, "input, output, error != ''", "kind = 'tool_call'")
    assert tools == [('{"wrong":1}', "", 1), ('{"item":"tea"}', '{"bought":"tea"}', 0)]


def test_pydantic_a_structured_answer_is_no_tool_call_and_ends_its_run(log, history, agent_id):
    @dataclass
    class Verdict:
        fine: bool

    agent = pydantic_agent(log, [Use(("final_result", {"fine": True}))] * 2, output_type=Verdict)
    first = agent.run_sync("Judge.", conversation_id=agent_id)
    agent.run_sync("Again.", message_history=first.all_messages())
    assert [kind for kind, _ in calls(history, agent_id)] == ["user_input", "llm_call"] * 2
    assert statuses(history, agent_id) == ["succeeded"] * 2


def test_pydantic_a_call_that_is_answered_from_outside_is_one_call(log, history, agent_id):
    def buy(item: str):
        """Buy."""
        raise pydantic_ai.CallDeferred

    agent = pydantic_agent(log, [BUY, Say("Done.")], buy, output_type=[str, pydantic_ai.DeferredToolRequests])
    first = agent.run_sync("Buy.", conversation_id=agent_id)
    assert statuses(history, agent_id) == ["waiting"]
    results = pydantic_ai.DeferredToolResults(calls={first.output.calls[0].tool_call_id: "Bought."})
    agent.run_sync(message_history=first.all_messages(), deferred_tool_results=results)

    assert calls(history, agent_id, "input, output", "kind = 'tool_call'") == [
        ('{"item":"tea"}', '"Bought."')
    ]
    assert statuses(history, agent_id) == ["succeeded"]


def test_pydantic_fallback_models_each_count_with_their_own_tokens(log, history, agent_id):
    fallbacks.play([StatelogCapability(log)], agent_id)
    fallbacks.check(history, agent_id)


def test_pydantic_a_validators_agent_is_a_child(log, history, agent_id):
    agent, judge = pydantic_agent(log, [Say("Draft.")]), pydantic_agent(log, [Say("Fine.")], name="judge")

    @agent.output_validator
    async def judged(output):
        await judge.run(output)
        return output

    agent.run_sync("Write.", conversation_id=agent_id)
    assert calls(history, agent_id, "agent_type", "agent_id != family") == [("judge",)]


def test_a_failed_run_keeps_its_messages(framework, log, history, agent_id):
    with pytest.raises(Exception, match="429"):
        driver(framework, log, agent_id, [LOOKUP, Fail("429")]).say("Where?")
    assert len(state_of(history, agent_id)["messages"]) == 3


def test_a_tool_that_returns_nothing_has_a_known_result(framework, log, history, agent_id):
    def lookup(order: str) -> None:
        """Say nothing."""

    driver(framework, log, agent_id, [LOOKUP, Say("Done.")], tools=[lookup]).say("Where?")
    assert "null" in calls(history, agent_id, "output", "kind = 'tool_call'")[0][0]


def test_sub_agents_side_by_side_are_siblings(framework, log, history, agent_id):
    asking = Use(*[("research", {"request": str(number)}) for number in range(6)])
    driver(framework, log, agent_id, [asking, Say("Done.")], helper=[Say("Found.")] * 6).say("Go")
    children = "SELECT ext['statelog.depth'] AS depth FROM mutations WHERE version = 0"
    children += f" AND agent_id LIKE '{agent_id}/%'"
    assert history.sql(children) == [{"depth": "1"}] * 6


def test_an_agent_of_one_framework_in_a_tool_of_another_is_its_child(framework, log, history, agent_id):
    def consult(question: str) -> str:
        """Ask a helper."""
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(copy_context().run, asyncio.run, helper.run(question)).result().output

    helper = pydantic_agent(log, [Say("Found.")], name="helper")
    driver(
        framework, log, agent_id, [Use(("consult", {"question": "?"})), Say("Done.")], tools=[consult]
    ).say("Go")
    assert calls(history, agent_id, "agent_type", "agent_id != family") == [("helper",)]


def adk_driver(log, agent_id, agent):
    made = driver("google_adk", None, agent_id, [])
    made.agent = agent
    made.use(log)
    return made


def test_adk_a_transfer_stays_in_one_agent_with_the_sessions_state(log, history, agent_id):
    def buy(item: str, tool_context: ToolContext) -> dict:
        """Buy."""
        tool_context.state.update({"cart": [item], "temp:scratch": 1})
        return {"bought": item}

    seller = google_adk.agent_for("seller", Script([BUY, Say("Done.")]), [buy])
    transfer = Script([Use(("transfer_to_agent", {"agent_name": "seller"}))])
    adk_driver(log, agent_id, google_adk.agent_for("triage", transfer, [], sub_agents=[seller])).say("Buy.")

    others = calls(history, agent_id, where="kind NOT IN ('llm_call', 'user_input')")
    assert others == [("handoff", "seller"), ("tool_call", "buy")]
    state = state_of(history, agent_id)
    assert (state["state"], state["messages"][-1]["author"]) == ({"cart": ["tea"]}, "seller")


def test_adk_agents_side_by_side_and_a_model_that_a_callback_stands_in_for(log, history, agent_id):
    def canned(callback_context, llm_request):
        return google_adk.LlmResponse(content=types.ModelContent("From the cache."))

    team = [google_adk.agent_for(name, Script([LOOKUP, Say("Found.")]), TOOLS) for name in ("a", "b")]
    team.append(google_adk.agent_for("c", Script([]), [], before_model_callback=canned))
    adk_driver(log, agent_id, ParallelAgent(name="team", sub_agents=team)).say("Go")

    assert sorted(kind for kind, _ in calls(history, agent_id)) == [
        *["llm_call"] * 4,
        *["tool_call"] * 2,
        "user_input",
    ]
    assert statuses(history, agent_id) == ["succeeded"]


def test_adk_a_caller_may_stop_reading_at_the_final_answer(log, history, agent_id):
    async def ask():
        async for event in agent.runner.run_async(**agent.options_for("Where?", None)):
            if event.is_final_response():
                return

    agent = driver("google_adk", log, agent_id, [LOOKUP, Say("Done.")])
    asyncio.run(ask())
    log.flush()
    assert statuses(history, agent_id) == ["succeeded"]


def test_adk_a_long_running_tool_is_one_call(log, history, agent_id):
    def buy(item: str) -> None:
        """Buy."""

    agent = google_adk.agent_for(
        "shop", Script([Use(*BUY.calls, call_id="b"), Say("Done.")]), [], LongRunningFunctionTool(buy)
    )
    runner = adk_driver(log, agent_id, agent).runner
    answer = types.Part(
        function_response=types.FunctionResponse(id="b", name="buy", response={"bought": True})
    )
    for part, status in ((types.Part(text="Buy."), "waiting"), (answer, "succeeded")):
        list(
            runner.run(user_id="u", session_id=agent_id, new_message=types.Content(role="user", parts=[part]))
        )
        assert statuses(history, agent_id) == [status]
    assert calls(history, agent_id, "input, output", "kind = 'tool_call'") == [
        ('{"item":"tea"}', '{"bought":true}')
    ]
