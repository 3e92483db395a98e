"""POST /v1/traces on a real server."""

import gzip
import json
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)

import statelog
from statelog_schemas.limits import MESSAGE_BYTES_MAX
from statelog_schemas.record import decode_record
from statelog_server.ingest.otlp.buffer import SpanBuffer
from tests.support.programs import eventually
from tests.support.server import Server
from tests.support.spans import Live, agent, chat, export, hex_id, post, span, tool

PROTOBUF = "application/x-protobuf"
RULES = "rules: [{alert: Circling, loop: {repeats: 3}}]"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (folder / "rules.yml").write_text(RULES)
    with Server(folder, "--span-wait", "1s", "--rules", folder / "rules.yml") as running:
        yield running


def sql(server, query):
    server.settle()
    return [tuple(row.values()) for row in statelog.History(server.url).sql(query)]


def kinds(server, agent_id):
    return [
        kind
        for (kind,) in sql(server, f"SELECT kind FROM calls WHERE agent_id = '{agent_id}' ORDER BY version")
    ]


def turn(conversation, trace=None, asked="Hello.", at=0):
    trace = trace or conversation
    return [
        span("chat", "run", at + 1, at + 2, chat(asked, f"Said to {asked}", conversation), trace=trace),
        span("tool", "run", at + 2, at + 3, tool(conversation=conversation), trace=trace),
        span("run", None, at, at + 4, agent(conversation=conversation), trace=trace),
    ]


TURN = ["user_input", "llm_call", "tool_call"]


def on_disk(server):
    return b"".join(path.read_bytes() for path in server.data.glob("spans.sqlite*"))


@pytest.mark.parametrize(
    ("encoding", "pack"), [("identity", bytes), ("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_a_finished_trace_can_be_read_at_once_with_its_own_times_and_ids(server, encoding, pack):
    body = pack(json.dumps(export(*turn(encoding))).encode())
    answer = post(server, body, "application/json; charset=utf-8", Content_Encoding=encoding)

    assert (answer.status, answer.headers["Content-Type"], answer.json()) == (200, "application/json", {})
    assert statelog.History(server.url).state(encoding)["messages"][-1]["content"] == "Said to Hello."
    own = f"WHERE agent_id = '{encoding}'"
    assert sql(server, f"SELECT status, toString(started), seconds FROM runs {own}") == [
        ("succeeded", "2025-06-15 15:06:40.000000", 4)
    ]
    assert sql(
        server, f"SELECT trace_id, span_id, seconds, cost_usd > 0 FROM calls {own} AND kind = 'llm_call'"
    ) == [(hex_id(encoding, 32), hex_id("chat"), 1, True)]


def test_unusable_spans_are_a_partial_success_in_either_encoding(server):
    answer = post(server, export(*turn("partly"), span("lost", None, 0, 1) | {"traceId": "0" * 32}))
    assert answer.json() == {
        "partialSuccess": {
            "rejectedSpans": "1",
            "errorMessage": "The span 'lost' has no trace id of 16 bytes.",
        }
    }
    assert kinds(server, "partly") == TURN

    request = ExportTraceServiceRequest(resource_spans=[{"scope_spans": [{"spans": [{"name": "lost"}] * 2}]}])
    answer = post(server, request.SerializeToString(), PROTOBUF)
    assert (answer.status, answer.headers["Content-Type"]) == (200, PROTOBUF)
    assert ExportTraceServiceResponse.FromString(answer.data).partial_success.rejected_spans == 2
    assert (post(server, b"", PROTOBUF).status, post(server, b"", PROTOBUF).data) == (200, b"")


@pytest.mark.parametrize(
    ("body", "content_type", "headers", "status", "words"),
    [
        (b"{", "application/json", {}, 400, "Not JSON"),
        (b'{"resourceSpans": 1}', "application/json", {}, 400, '"resourceSpans" is a list'),
        (b"\xff\xff", PROTOBUF, {}, 400, "not an OTLP request"),
        (gzip.compress(b"abc")[:-6], PROTOBUF, {"Content_Encoding": "gzip"}, 400, "cannot be unpacked"),
        (b"", PROTOBUF, {"Content_Encoding": "br"}, 415, "gzip"),
        (b"{}", "text/plain", {}, 415, PROTOBUF),
        (b"", PROTOBUF, {"Origin": "https://other.example"}, 403, "other sites"),
        (
            b"",
            PROTOBUF,
            {"Content_Length": str(MESSAGE_BYTES_MAX + 1), "Connection": "close"},
            413,
            "over the limit",
        ),
    ],
)
def test_an_error_is_a_status_in_the_requests_encoding(server, body, content_type, headers, status, words):
    answer = post(server, body, content_type, **headers)
    message = Status.FromString(answer.data).message if content_type == PROTOBUF else answer.json()["message"]
    assert (answer.status, words in message) == (status, True)


def test_a_rule_fires_while_the_run_is_still_going(server):
    calls = [
        span(f"try {n}", "run", n, n + 1, tool("search", {"q": "x"}, "None.", "looping")) for n in range(5)
    ]
    post(server, export(*calls))

    assert eventually(lambda: sql(server, "SELECT rule FROM alerts WHERE agent_id = 'looping'")) == [
        ("Circling",)
    ]
    assert sql(server, "SELECT status FROM runs WHERE agent_id = 'looping'") == [("running",)]
    post(server, export(span("run", None, 0, 9, agent(conversation="looping"), error="Too many turns.")))
    assert sql(server, "SELECT status, error FROM runs WHERE agent_id = 'looping'") == [
        ("failed", "Too many turns.")
    ]


def test_requests_side_by_side_for_one_conversation_make_one_chain(server):
    bodies = [export(*turn("busy", f"busy {n}", f"Question {n}", 10 * n)) for n in range(20)]
    with ThreadPoolExecutor(8) as threads:
        assert {answer.status for answer in threads.map(lambda body: post(server, body), bodies * 2)} == {200}

    eventually(lambda: sorted(kinds(server, "busy")) == sorted(TURN * 20))
    assert sql(server, "SELECT count() FROM branches") == [(0,)]


def test_secrets_reach_neither_the_log_nor_the_buffer(server):
    arguments = {"url": "https://shop.example", "api_key": "hunter2-hunter2"}
    post(
        server,
        export(
            span(
                "a",
                "never",
                0,
                1,
                tool("fetch", arguments, conversation="secret"),
                error="Bad key hunter2-hunter2",
            ),
            span("b", "never", 1, 2, chat("My password: swordfish", "Noted.", "secret")),
        ),
    )
    waiting = on_disk(server)
    eventually(lambda: len(kinds(server, "secret")) == 3)

    logged = str(sql(server, "SELECT * FROM mutations WHERE agent_id = 'secret'")).encode()
    for content in (waiting, logged):
        assert (b"shop.example" in content, b"hunter2" in content, b"swordfish" in content) == (
            True,
            False,
            False,
        )


def test_an_erasure_clears_the_buffer_and_keeps_later_spans_out(server):
    sent = [
        span("run", None, 0, 4, agent(conversation="kim-chat"), trace="shared", error="Kim is unknown."),
        span("waits", "never", 5, 6, chat("Kim's address", "Elm Street", "kim-chat"), trace="shared"),
        span("other", "never", 5, 6, chat("Hello.", "Hi.", "bystander"), trace="shared"),
    ]
    post(server, export(*sent[:1]))
    post(server, export(*sent[1:]))
    assert b"Kim" in on_disk(server)

    statelog.History(server.url).erase("kim-chat")
    assert not any(word in on_disk(server) for word in (b"kim-chat", b"Kim", b"Elm"))
    assert kinds(server, "bystander") == TURN[:2]

    assert post(server, export(*sent, *turn("kim-chat", "later", "Kim again"))).json() == {}
    assert sql(server, "SELECT count() FROM mutations WHERE agent_id LIKE '%kim%'") == [(0,)]
    assert not any(word in on_disk(server) for word in (b"kim-chat", b"Kim", b"Elm"))


def test_another_writers_agent_is_left_alone(server, tmp_path):
    with statelog.Log(server.url, journal=tmp_path) as log:
        order = log.agent("order-1", initial={"status": "new"})
        log.flush()
        post(server, export(*turn("order-1")))
        order.record({"status": "paid"})

    assert (kinds(server, "order-1"), kinds(server, "otlp/order-1")) == ([], TURN)
    assert sql(server, "SELECT count() FROM branches") == [(0,)]


def test_a_trace_that_cannot_be_logged_raises_an_alert_and_holds_up_no_other(server):
    for name in ("taken", "otlp/taken"):
        server.http.request("POST", "/v1/mutations", json={"agent": name, "state": {}})
    post(server, export(*turn("taken"), *turn("free")))

    assert kinds(server, "free") == TURN
    query = f"SELECT summary FROM alerts WHERE kind = 'unlogged' AND agent_id = '{hex_id('taken', 32)}'"
    assert "3 spans could not be logged" in eventually(lambda: sql(server, query))[0][0]


def test_kill_9_after_the_answer_loses_nothing_and_doubles_nothing(tmp_path, mode):
    done, going = turn("done"), turn("going")
    with Server(
        tmp_path, "--span-wait", "1h", "--write-token", "w", "--admin-token", "a", token="a", **mode
    ) as server:
        refusal = post(server, b"", PROTOBUF)
        assert (refusal.status, Status.FromString(refusal.data).code) == (401, 16)
        assert post(server, export(*done, *going[:2]), Authorization="Bearer w").status == 200
        server.kill(children=True)
        # As if it had also died between making records and handing them over.
        buffer = SpanBuffer(server.data / "spans.sqlite")
        buffer.settle([], made := Live().send(*turn("made")).messages)
        buffer.close()
        server.start()
        later = turn("done", "second turn", "Thanks.", at=10)
        assert post(server, export(*done, *going[1:], *later), Authorization="Bearer w").status == 200

        history = statelog.History(server.url, token="a")
        query = "SELECT agent_id, count() AS n FROM calls GROUP BY 1 ORDER BY 1"
        eventually(
            lambda: (
                [tuple(row.values()) for row in history.sql(query)]
                == [("done", 6), ("going", 3), ("made", 3)]
            )
        )
        server.settle()
        assert history.sql("SELECT status, count() AS n FROM runs GROUP BY 1") == [
            {"status": "succeeded", "n": 4}
        ]
        assert list(history.records("made")) == list(map(decode_record, made))
        assert history.sql("SELECT * FROM branches") == []


def test_the_example(server):
    example = Path(__file__).parents[3] / "examples/otlp_agent.py"
    subprocess.run([sys.executable, example, server.url], check=True)
    assert kinds(server, "otlp-example") == [*TURN, "llm_call"]
