"""Each framework's agent reads as the same conversation, through its adapter and through its spans."""

import asyncio
import base64

import pytest
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from tests.adapters.orders import BIG, SMALL, server_with_rules
from tests.adapters.scenarios import LOOKUP, PAYOUT, RESEARCH
from tests.adapters.test_over_otlp import exporter, traced
from tests.support.conversations import items_of, outline, png
from tests.support.frameworks import Fail, Say, Script, Use, driver
from tests.support.frameworks.script import INPUT_TOKENS, MODEL, SYSTEM_PROMPT

ASKS, STARTED, SUCCEEDED = ("assistant", ""), ("run", "started"), ("run", "succeeded")
REPLIES = [
    Use(("refund", {"order": "7"}), ("lookup", {"order": "8"})),
    Say("Only one has shipped."),
    PAYOUT,
    Say("Paid."),
    RESEARCH,
    Say("It has shipped."),
    Fail("429 Too Many Requests"),
]
EXPECTED = [
    *(STARTED, ("user", "My orders?"), ASKS, ("refund", "failed", "")),
    *(("lookup", "succeeded", "Order 8 has shipped."), ("assistant", "Only one has shipped."), SUCCEEDED),
    *(STARTED, ("user", "Pay 900."), ASKS, ("payout", "succeeded", "Paid 900."), ("approval", "approved")),
    *(("run", "waiting"), ("run", "resumed"), ("assistant", "Paid."), SUCCEEDED),
    *(STARTED, ("user", "And order 7?"), ASKS, ("research", "succeeded", "Shipped.")),
    *(("assistant", "It has shipped."), SUCCEEDED),
    *(STARTED, ("user", "Thanks."), ASKS, ("run", "failed")),
]


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    with server_with_rules(tmp_path_factory.mktemp("server")) as running:
        yield running


def play(chat, between=lambda: None):
    for turn in ("My orders?", "Pay 900.", True, "And order 7?"):
        chat.say(turn) if isinstance(turn, str) else chat.answer(turn)
        between()
    with pytest.raises(Exception, match="429"):
        chat.say("Thanks.")
    between()


def check(history, agent_id, expected=EXPECTED):
    history.sync()
    steps = history.conversation(agent_id)
    assert outline(steps) == expected
    [system] = [item for item in items_of(steps) if item.get("role") == "system"]
    assert system["text"].startswith(SYSTEM_PROMPT)
    *replies, failure = [item for item in items_of(steps) if item.get("role") == "assistant"]
    assert {(item["name"], item["usage"]["input_tokens"]) for item in replies} == {(MODEL, INPUT_TOKENS)}
    assert "429" in failure["error"]
    [row] = history.sql(f"SELECT sum(cost_usd) AS cost FROM calls WHERE agent_id = '{agent_id}'")
    for priced in (replies, items_of(steps, "run")):
        assert sum(it.get("usage", {}).get("cost_usd", 0) for it in priced) == pytest.approx(row["cost"])

    refund, lookup, _, research = items_of(steps, "tool_call")
    assert ("too old" in refund["error"], lookup["input"]) == (True, '{"order": "8"}')
    [child] = research["agents"]
    helper = history.conversation(child)
    assert helper[0]["sources"][0]["agent_id"] == agent_id
    assert ("lookup", "succeeded", "Order 7 has shipped.") in outline(helper)


def test_each_framework_gives_the_same_conversation(framework, log, history, agent_id):
    """Streaming is the harder case. The other tests here do not stream."""
    play(driver(framework, log, agent_id, REPLIES, helper=[LOOKUP, Say("Shipped.")], style="stream"))
    log.flush()
    check(history, agent_id)


@pytest.mark.parametrize("framework", ["pydantic_ai", "langgraph"])
def test_so_do_its_spans(framework, module_server, history, agent_id):
    with traced(framework, BatchSpanProcessor(exporter(module_server))) as provider:
        play(
            driver(framework, None, agent_id, REPLIES, helper=[LOOKUP, Say("Shipped.")]), provider.force_flush
        )
    # The span of pydantic-ai's failed model call has no messages, so that run's input has no text.
    lost = ("user", "Thanks.") if framework == "pydantic_ai" else None
    check(history, agent_id, [("user", "") if each == lost else each for each in EXPECTED])


def test_two_runs_of_a_framework_part_where_one_makes_a_further_call(framework, log, history, agent_id):
    both = [("refund", {"order": "7"}), ("lookup", {"order": "8"})]
    scripts = {
        "first": [Use(*both), Say("Shipped.")],
        "swapped": [Use(*reversed(both)), Say("Shipped.")],
        "further": [Use(*both), LOOKUP, Say("Shipped.")],
    }
    for name, replies in scripts.items():
        driver(framework, log, f"{agent_id}-{name}", replies).say("My orders?")
    log.flush()
    history.sync()
    assert history.compare(f"{agent_id}-first", f"{agent_id}-swapped").parted_at is None
    found = history.compare(f"{agent_id}-first", f"{agent_id}-further")
    assert [row["status"] for row in found.rows[-3:]] == ["only_b", "only_b", "same"]
    assert found.reason == "only_b"
    assert found.parted_at == (found.rows[-1]["a"]["version"], found.parted_row["b"]["version"])


def test_a_refusal_and_calls_that_share_one_id(framework, log, history, agent_id, bank):
    replies = [Use(BIG, call_id="one"), Use(SMALL, call_id="one"), Say("Less.")]
    if framework == "openai_agents":  # It refuses an id that comes again.
        replies = [Use(BIG), Use(SMALL), Say("Less.")]
    driver(framework, log, agent_id, replies, tools=bank.tools, guarded=["wire"]).say("Send it.")
    log.flush()
    history.sync()
    refused, sent = items_of(history.conversation(agent_id), "tool_call")
    assert (refused["status"], refused["input"]) == ("refused", '{"amount": 900}')
    assert "That is too much." in refused["error"]
    assert (sent["status"], sent["output"]) == ("succeeded", "Sent 5.")


def test_a_stop_and_a_rollback_are_part_of_the_conversation(log, history, agent_id, operator):
    chat = driver("langgraph", log, agent_id, [Say("One."), Say("Two."), Say("Three.")])
    chat.say("First.")
    chat.say("Second.")
    operator.order("stop")
    with pytest.raises(Exception, match="Checking"):
        chat.say("Stopped.")
    operator.order("release", rollback_to=1)
    chat.say("Third.")
    log.flush()
    history.sync()
    steps = history.conversation(agent_id)
    assert [item["name"] for item in items_of(steps, "directive")] == ["stop", "release"]
    assert all("Checking." in item["input"] for item in items_of(steps, "directive"))
    [back], [removal] = items_of(steps, "rollback"), items_of(steps, "removal")
    assert back["to_version"] == 1
    assert removal["old"].startswith("user: Second.\n\nassistant: Two.")
    assert outline(steps)[-3:] == [("user", "Third."), ("assistant", "Three."), SUCCEEDED]


def test_images_and_reasoning_as_each_framework_keeps_them(log, history):
    from google.genai import types
    from langchain_core.messages import AIMessage, HumanMessage
    from pydantic_ai import BinaryContent
    from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ThinkingPart, UserPromptPart

    from statelog.integrations import google_adk, pydantic_ai
    from statelog.integrations.recording.forms import logged_form
    from statelog_schemas.state import values

    picture = base64.b64decode(png())

    def adk_event(role, *parts):
        from google.adk.events import Event

        return google_adk._as_json(Event(author=role, content=types.Content(role=role, parts=parts)))

    shown = BinaryContent(picture, media_type="image/png")
    kept = {
        "langchain": [
            HumanMessage(
                [
                    {"type": "text", "text": "See?"},
                    {"type": "image", "base64": png(), "mime_type": "image/png"},
                ]
            ),
            AIMessage([{"type": "reasoning", "reasoning": "Blue."}, {"type": "text", "text": "Sky."}]),
        ],
        "pydantic-ai": [
            pydantic_ai._as_json(ModelRequest([UserPromptPart(["See?", shown])])),
            pydantic_ai._as_json(ModelResponse([ThinkingPart("Blue."), TextPart("Sky.")])),
        ],
        "adk": [
            adk_event(
                "user", types.Part(text="See?"), types.Part.from_bytes(data=picture, mime_type="image/png")
            ),
            adk_event("model", types.Part(text="Blue.", thought=True), types.Part(text="Sky.")),
        ],
    }
    for name, messages in kept.items():
        log.agent(f"pictures-{name}", initial={"messages": values.decode(logged_form(messages))})
        log.flush()
        history.sync()
        asked, answered = items_of(history.conversation(f"pictures-{name}", image_bytes_max=10**6))
        assert (asked["text"], asked["attachments"][0]["data"]) == ("See?", png()), name
        assert (answered["reasoning"], answered["text"]) == ("Blue.", "Sky."), name


def test_a_hand_over_is_one_item(log, history, agent_id):
    from agents import Runner, SQLiteSession

    from tests.support.frameworks.openai_agents import agent_for

    driver("openai_agents", log, agent_id, [])
    seller = agent_for("seller", Script([Say("Sold.")]), [])
    triage = agent_for("triage", Script([Use(("transfer_to_seller", {}))]), [], handoffs=[seller])
    asyncio.run(Runner.run(triage, "Buy.", session=SQLiteSession(agent_id)))
    log.flush()
    history.sync()
    steps = history.conversation(agent_id)
    assert outline(steps) == [
        *(STARTED, ("user", "Buy."), ASKS, ("handoff", "seller"), ("assistant", "Sold."), SUCCEEDED)
    ]
    assert {"op": "replace", "path": "/agent", "old": "triage", "new": "seller", "is_text": True} in [
        change for step in steps for change in step["changes"]
    ]
