"""Which agents and runs spans make, however they arrive."""

import itertools
import json

import pytest

from statelog_schemas.errors import Unavailable
from statelog_schemas.record.marks import Family
from statelog_server.ingest.otlp import spans_in_json
from statelog_server.ingest.otlp.transcript import MESSAGES_BYTES_MAX
from tests.support.spans import Live, agent, chat, export, hex_id, span, told, tool

HOUR = 3600
LOGGED = {"statelog.agent_id": "own", "statelog.version": 3}


def arrivals(spans):
    """All at once; and in every order, both quickly and with long pauses."""
    yield told(export(*spans))
    for order, pause in itertools.product(itertools.permutations(spans), (0, 60)):
        live = Live()
        for each in order:
            live.send(each).wait(pause)
        yield live.send(*spans).wait()


def test_a_model_call_in_nested_spans_counts_once_with_the_tokens_of_either():
    for outer, inner in ((100, 100), (100, None), (None, 100)):
        spans = [
            span("client", "framework", 2, 3, chat(tokens=inner)),
            span("framework", "run", 1, 4, chat("Hi.", "Hello.", tokens=outer)),
            span("run", None, 0, 5, agent()),
        ]
        for result in arrivals(spans):
            assert (result.tokens(), result.statuses(), len(result.tips)) == ([100], ["succeeded"], 1)


def test_attempts_inside_one_span_are_calls_of_their_own():
    result = told(
        export(
            span("first", "outer", 1, 2, chat(tokens=None), error="429"),
            span("second", "outer", 2, 3, chat()),
            span("outer", None, 0, 4, chat()),
        )
    )
    assert [call.error for call in result.calls("llm_call")] == ["429", ""]
    assert (result.tokens(), result.statuses()) == ([None, 100], ["succeeded"])


def test_a_model_that_a_tool_asks_is_counted_and_stays_out_of_the_messages():
    spans = [
        span("main", "run", 1, 2, chat("Hi.", "Hello.")),
        span("aside", "tool", 3, 4, chat("Sum this up.", "Short.", tokens=7)),
        span("tool", "run", 2, 5, tool()),
        span("run", None, 0, 6, agent()),
    ]
    for result in arrivals(spans):
        assert (sorted(result.tokens()), len(result.calls("tool_call"))) == ([7, 100], 1)
    assert [each["content"] for each in told(export(*spans)).state()["messages"]] == ["Hi.", "Hello."]


def test_other_spans_only_link_and_may_name_the_conversation():
    spans = [
        span("request", None, 0, 9, {"http.route": "/chat", "session.id": "s"}),
        span("outer", "request", 1, 8, agent("boss")),
        span("queue", "outer", 2, 7),
        span("inner", "queue", 3, 6, agent("helper", "its own")),
        span("chat", "inner", 4, 5, chat()),
    ]
    result = told(export(*spans))
    [child] = [record for record in result.records if record.parents]
    assert (child.agent_type, child.parents, Family.of("", child.ext)) == ("helper", [("s", 0)], ("s", 1))
    assert [tip.record.kind for tip in result.tips.values()] == ["mutate", "end"]
    assert told(export(spans[0], spans[2])).records == []


def test_without_a_conversation_a_trace_is_an_agent():
    spans = [
        span("a", "request", 1, 2, chat()),
        span("b", "request", 3, 4, tool()),
        span("request", None, 0, 5),
    ]
    for result in arrivals(spans):
        assert (list(result.tips), result.statuses()) == ([hex_id("trace", 32)], ["succeeded"])


def test_agents_side_by_side_under_one_request_keep_their_own_conversations():
    spans = [
        span("a chat", "a", 1, 2, chat(conversation="A")),
        span("b chat", "b", 1, 3, chat(conversation="B")),
        span("a", "request", 0, 4, agent(conversation="A")),
        span("b", "request", 0, 5, agent(conversation="B"), error="Broken."),
    ]
    for result in arrivals(spans):
        assert (sorted(result.tips), sorted(result.statuses())) == (["A", "B"], ["failed", "succeeded"])


def test_a_hand_over_stays_in_the_agent():
    spans = [
        span("transfer", "first", 1, 2, tool("transfer_to_agent", {"agent_name": "billing"})),
        span("chat", "second", 3, 4, chat() | {"gen_ai.agent.name": "billing"}),
        span("second", "first", 2, 5, agent("billing")),
        span("first", None, 0, 6, agent()),
    ]
    slow = Live()
    for each in spans:
        slow.send(each).wait()
    for result in (told(export(*spans)), slow):
        assert [call.name for call in result.calls("handoff")] == ["billing"]
        assert (len(result.tips), result.statuses()) == (1, ["succeeded"])


def test_a_span_under_another_services_span_does_not_wait():
    assert Live().send(span("run", "elsewhere", 0, 1, agent(), flags=0x301)).statuses() == ["succeeded"]


def test_a_root_that_never_comes_holds_nothing_back_and_may_still_come():
    live = Live().send(span("chat", "run", 1, 2, chat(conversation="c")))
    assert live.records == []
    assert (live.wait().tokens(), live.statuses()) == ([100], ["running"])
    assert live.wait(HOUR).statuses() == ["stopped"]
    assert live.send(span("run", None, 0, 2 * HOUR, agent(conversation="c"))).statuses() == ["succeeded"]


def test_a_cancelled_run_is_stopped():
    events = [("exception", {"exception.type": "asyncio.exceptions.CancelledError"})]
    assert told(export(span("run", None, 0, 1, agent(), error="x", events=events))).statuses() == ["stopped"]


def test_a_turn_that_comes_late_repeats_no_message():
    history = [
        {"role": role, "content": text} for role, text in (("user", "1"), ("assistant", "2"), ("user", "3"))
    ]
    second = span("b", None, 5, 6, chat(None, "4", "c") | {"gen_ai.input.messages": history}, trace="later")
    live = Live().send(second).send(span("a", None, 0, 1, chat("1", "2", "c")))
    assert [each["content"] for each in live.state()["messages"]] == ["1", "2", "3", "4"]
    assert [json.loads(call.input) for call in live.calls("user_input")] == ["3", "1"]


def test_what_the_sdk_has_noted_itself_on_is_passed_over():
    calls = [span("chat", "run", 1, 2, chat()), span("tool", "run", 2, 3, tool() | LOGGED)]
    assert told(export(*calls, span("run", None, 0, 4, agent() | LOGGED))).records == []
    result = told(export(*calls, span("run", None, 0, 4, agent())))
    assert [call.kind for call in result.calls()] == ["user_input", "llm_call"]
    for result in arrivals([span("chat", "run", 1, 2, chat() | LOGGED), span("run", None, 0, 4, agent())]):
        assert result.tokens() == []
    assert Live().send(span("chat", "run", 1, 2, chat() | LOGGED), calls[1]).wait().records == []


def test_the_tokens_of_an_agent_count_only_if_it_runs_elsewhere():
    summed = agent() | {"gen_ai.usage.input_tokens": 500, "gen_ai.request.model": "gpt-4o"}
    assert told(export(span("run", None, 0, 4, summed, kind=3))).tokens() == [500]
    assert told(export(span("run", None, 0, 4, summed, kind=3), span("c", "run", 1, 2, chat()))).tokens() == [
        100
    ]
    assert told(export(span("run", None, 0, 4, summed, kind=1))).tokens() == []


def test_a_long_conversation_keeps_its_latest_messages():
    turns = [span("c", None, n, n + 1, chat(f"{n}", "x" * 300_000, "c"), trace=f"{n}") for n in range(40)]
    messages = told(export(*turns)).state()["messages"]
    assert len(json.dumps(messages)) < MESSAGES_BYTES_MAX
    assert messages[-2]["content"] == "39"
    assert messages[-1]["content"].endswith("x [cut: 50,000 more characters]")


def test_the_buffer_forgets_quiet_traces_and_refuses_spans_only_while_too_many_wait(tmp_path):
    def waiting(n):
        return span("chat", "run", 0, 1, chat("x" * 200_000), trace=f"{n}")

    live = Live(tmp_path / "spans.sqlite", bytes_max=500_000).send(*map(waiting, range(3)))
    live.buffer.prune(live.now_us)
    with pytest.raises(Unavailable, match="Too many spans"):
        live.send(waiting(3))
    assert len(live.wait().send(waiting(3)).wait(HOUR).tokens()) == 4

    for hours, remembered in ((22, 4), (2, 0)):
        live.buffer.prune(live.wait(hours * HOUR).now_us)
        assert len(live.buffer.traces_of(live.tips)) == remembered


def test_a_full_buffer_drops_the_quietest_traces(tmp_path):
    live = Live(tmp_path / "spans.sqlite", bytes_max=300_000)
    for n in range(8):
        live.send(*spans_in_json(export(*(span("get", None, 0, 1, trace=f"{n} {m}") for m in range(200)))))
        live.buffer.prune(live.now_us)
    assert live.buffer.traces_of([hex_id("0 0", 32), hex_id("7 199", 32)]) == [hex_id("7 199", 32)]


def test_a_long_run_whose_model_spans_outlast_their_tools_as_in_google_adk():
    def of(name, attributes):
        return attributes | {"gen_ai.agent.name": name}

    live = Live()
    for batch in (
        [
            span("a", "main", 2, 3, of("main", tool())),
            span("b", "main", 1, 4, of("main", chat(conversation="c"))),
        ],
        [
            span("c", "main", 6, 7, of("main", tool("transfer_to_agent"))),
            span("d", "main", 5, 8, of("main", chat(conversation="c"))),
            span("main", "root", 0, 9, agent("main", "c")),
        ],
        [span("e", "other", 10, 11, of("other", chat(conversation="c")))],
    ):
        live.send(*batch).wait()
    assert (list(live.tips), live.tokens(), live.statuses()) == (["c"], [100] * 3, ["running"])
    assert [call.kind for call in live.calls()][1:5] == ["llm_call", "tool_call", "llm_call", "handoff"]
    workflow = {"gen_ai.operation.name": "invoke_workflow", "gen_ai.conversation.id": "c"}
    live.send(span("other", "root", 9, 12, agent("other", "c")), span("root", None, 0, 13, workflow))
    assert (list(live.tips), live.statuses()) == (["c"], ["succeeded"])
