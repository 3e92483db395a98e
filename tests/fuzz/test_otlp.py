"""Whatever an OTLP request holds, it gives records or one of our errors, in bounded time and memory."""

import gzip
import json
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.masking import Masker
from statelog_server.ingest.otlp import spans_in_json, spans_in_protobuf, wire
from statelog_server.ingest.otlp.rounds import SECRETS
from tests.fuzz.test_bombs import CPU_SECONDS_MAX, MEMORY_BYTES_MAX, unpacking_to_gigabytes
from tests.fuzz.test_fuzz import damaged
from tests.server.otlp.test_conventions import FORMS
from tests.support.spans import Live, agent, chat, export, span, told, tool

INTERRUPT = {"exception.type": "GraphInterrupt", "exception.message": "(Interrupt(value={'a': 1}, id='i'),)"}
DECISION = {"gen_ai.tool.call.id": "c1", "pydantic_ai.approval.approved": False}
KINDS = [
    *FORMS.values(),
    ({}, []),
    (chat(tokens=None, conversation="b"), []),
    (agent(conversation="a") | {"final_result": {"calls": [], "approvals": [{"tool_call_id": "c1"}]}}, []),
    (agent("helper"), [("pydantic_ai.approval.decision", DECISION)]),
    (tool("weather", {"city": "Oslo"}, {"type": "tool", "data": {"tool_call_id": "c1"}}), []),
    (tool("transfer_to_agent", {"agent_name": "helper"}), []),
    (tool(conversation="a"), [("exception", INTERRUPT)]),
    ({"openinference.span.kind": "CHAIN", "input.value": {"resume": True, "goto": []}}, []),
]
NAMES = sorted({name for attributes, _ in KINDS for name in attributes} | {"output.value", "llm.prompts"})
KEYS = """role parts content contents type text tool tool_call tool_calls tool_call_response id name arguments
message function function_call data calls approvals tool_call_id resume goto api_key $sl:masked $sl:tuple 0"""
WORDS = st.sampled_from(KEYS.split())
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=12,
)
IDS = st.sampled_from("abcdef")


@st.composite
def spans(draw, odd_values):
    attributes, events = draw(st.sampled_from(KINDS))
    attributes = attributes | draw(st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=odd_values))
    start, end = draw(st.integers(0, 5)), draw(st.integers(0, 9))
    options = {"trace": draw(st.sampled_from("tu")), "error": draw(st.sampled_from([None, None, "Broken."]))}
    return span(draw(IDS), draw(st.none() | IDS), start, end, attributes, events=events, **options)


@settings(max_examples=120)
@given(st.lists(st.tuples(spans(odd_values=3), st.sampled_from([0, 60, 4000])), max_size=8))
def test_any_values_in_any_tree_of_spans_are_logged(sent):
    live = Live()
    for each, pause in sent:
        live.send(spans_in_json(export(each))[0].masked(Masker(SECRETS))).wait(pause)

    distinct = len({(each["traceId"], each["spanId"]) for each, _ in sent})
    for result in (live.wait(4000), told(export(*(each for each, _ in sent)))):
        assert len(result.calls("llm_call")) <= distinct
    assert live.buffer.due(2**62) == []


def in_protobuf():
    [given] = spans_in_json(export(span("chat", "run", 0, 1, chat())))
    attributes = [{"key": "gen_ai.request.model", "value": {"string_value": "gpt-4o"}}]
    one = {"trace_id": bytes.fromhex(given.trace_id), "span_id": b"12345678", "start_time_unix_nano": 10**18}
    batch = {"scope_spans": [{"spans": [one | {"attributes": attributes}]}]}
    return ExportTraceServiceRequest(resource_spans=[batch]).SerializeToString()


PIECES = st.binary(max_size=3) | st.sampled_from([b"null", b"[]", b"{}", b'"', b"1e999", b"\\ud800", b"-"])


@settings(max_examples=120)
@given(
    damaged([in_protobuf()], PIECES),
    damaged([json.dumps(export(span("chat", "run", 0, 1, chat("Hi.")))).encode()], PIECES),
    damaged([gzip.compress(in_protobuf(), mtime=0)], PIECES),
)
def test_a_damaged_request_is_read_or_refused(protobuf, text, packed):
    for read in (
        lambda: spans_in_protobuf(protobuf),
        lambda: spans_in_json(wire.json_document(text)),
        lambda: spans_in_protobuf(wire.unpacked(packed)),
    ):
        found = []
        with suppress(InvalidInput):
            found = read()
        assert len(told(found).calls("llm_call")) <= len(found)


READER = f"""
import resource, sys
from pathlib import Path
from statelog import StatelogError
from statelog_server.ingest.otlp import changes_for, spans_in_json, spans_in_protobuf, wire

resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_BYTES_MAX}, {MEMORY_BYTES_MAX}))
resource.setrlimit(resource.RLIMIT_CPU, ({CPU_SECONDS_MAX}, {CPU_SECONDS_MAX}))
body = Path(sys.argv[2]).read_bytes()
try:
    spans = {{
        "gzip": lambda: wire.unpacked(body),
        "json": lambda: spans_in_json(wire.json_document(body)),
        "protobuf": lambda: spans_in_protobuf(body),
    }}[sys.argv[1]]()
    print(sum(1 for _ in changes_for(spans)), "changes")
except StatelogError as error:
    print(error)
"""


def field(number, content):
    length, size = bytearray(), len(content)
    while size > 127:
        length.append(size & 127 | 128)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + content


def as_json(*given):
    return json.dumps(export(*given)).encode()


def with_prompt(text):
    return as_json(span("chat", None, 0, 1, chat() | {"gen_ai.input.messages": text}))


@pytest.mark.parametrize(
    ("reader", "content", "words"),
    [
        ("gzip", lambda: unpacking_to_gigabytes(b"\0"), "over the limit"),
        ("json", lambda: b"[" * 10**6, "Not JSON"),
        ("json", lambda: b'{"resourceSpans": [' + b"{}," * 20_000_000 + b"{}]}", "smaller batches"),
        ("json", lambda: with_prompt("[" + "[]," * 15_000_000 + "[]]"), "3 changes"),
        ("json", lambda: with_prompt(json.dumps(["a"] * 150_000)), "3 changes"),
        (
            "json",
            lambda: as_json(*(span(f"{n}", f"{n + 1}", 0, 1, agent(f"{n}")) for n in range(500))),
            "changes",
        ),
        (
            "json",
            lambda: as_json(*(span(f"{n}", None, 0, 1, chat(conversation=f"{n}")) for n in range(5000))),
            "changes",
        ),
        ("protobuf", lambda: field(1, field(2, b"\x12\x00" * 30_000_000)), "smaller batches"),
        ("protobuf", lambda: field(1, field(2, b"\x12\x00" * 400_000)), "no trace id"),
    ],
)
def test_a_bomb_is_refused_or_cut_down(tmp_path, reader, content, words):
    (tmp_path / "bomb").write_bytes(content())
    done = subprocess.run(
        [sys.executable, "-c", READER, reader, tmp_path / "bomb"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert words in done.stdout
