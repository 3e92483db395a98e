"""Each way of writing a span gives the same call."""

import base64
import json

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from statelog_schemas.errors import InvalidInput
from statelog_server.ingest.otlp import spans_in_json, spans_in_protobuf, wire
from tests.support.shared import data
from tests.support.spans import chat, export, span, told

SYSTEM, ASKED, ARGUMENTS = "Be brief.", "Weather?", '{"city": "Oslo"}'
REQUEST = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
OPENAI_PROMPT = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": ASKED}]
OLD = {
    "gen_ai.system": "openai",
    "gen_ai.request.model": "gpt-4o",
    "gen_ai.usage.prompt_tokens": 90,
    "gen_ai.usage.completion_tokens": "7",
}
NEW = {
    "gen_ai.operation.name": "chat",
    "gen_ai.provider.name": "openai",
    "gen_ai.request.model": "an alias",
    "gen_ai.response.model": "gpt-4o",
    "gen_ai.usage.input_tokens": 90,
    "gen_ai.usage.output_tokens": 7,
}
CONTENT = {
    "gen_ai.system_instructions": [{"type": "text", "content": SYSTEM}],
    "gen_ai.input.messages": [{"role": "user", "parts": [{"type": "text", "content": ASKED}]}],
    "gen_ai.output.messages": [
        {
            "role": "assistant",
            "parts": [{"type": "tool_call", "id": "c1", "name": "weather", "arguments": {"city": "Oslo"}}],
        }
    ],
}
EVENTS = [
    ("gen_ai.system.message", {"content": SYSTEM}),
    ("gen_ai.user.message", {"content": ASKED}),
    ("gen_ai.choice", {"message": {"tool_calls": [REQUEST]}}),
]
FORMS = {
    "attributes": (NEW | CONTENT, []),
    "one event": (NEW, [("gen_ai.client.inference.operation.details", CONTENT)]),
    "an event for each message": (OLD, EVENTS),
    "events with their content as JSON": (
        OLD,
        [(name, {"gen_ai.event.content": body}) for name, body in EVENTS],
    ),
    "events in an attribute": (OLD | {"events": [{"event.name": name, **body} for name, body in EVENTS]}, []),
    "content events": (
        OLD,
        [
            ("gen_ai.content.prompt", {"gen_ai.prompt": OPENAI_PROMPT}),
            (
                "gen_ai.content.completion",
                {"gen_ai.completion": [{"role": "assistant", "tool_calls": [REQUEST]}]},
            ),
        ],
    ),
    "numbered attributes": (
        OLD
        | {f"gen_ai.prompt.{n}.{key}": each[key] for n, each in enumerate(OPENAI_PROMPT) for key in each}
        | {"gen_ai.completion.0.tool_calls.0.id": "c1", "llm.request.type": "chat"}
        | {f"gen_ai.completion.0.tool_calls.0.{key}": value for key, value in REQUEST["function"].items()},
        [],
    ),
    "OpenInference": (
        {"openinference.span.kind": "LLM", "llm.model_name": "gpt-4o", "llm.provider": "openai"}
        | {"llm.token_count.prompt": 90, "llm.token_count.completion": 7}
        | {"llm.input_messages.0.message.role": "system", "llm.input_messages.0.message.content": SYSTEM}
        | {
            "llm.input_messages.10.message.role": "user",
            "llm.input_messages.10.message.contents.0.message_content.type": "text",
            "llm.input_messages.10.message.contents.0.message_content.text": ASKED,
            "llm.output_messages.0.message.tool_calls.0.tool_call.id": "c1",
            "llm.output_messages.0.message.tool_calls.0.tool_call.function.name": "weather",
            "llm.output_messages.0.message.tool_calls.0.tool_call.function.arguments": ARGUMENTS,
        },
        [],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_model_call(form):
    attributes, events = FORMS[form]
    result = told(export(span("chat", None, 0, 2, attributes, events=events)))

    asked, call = result.calls()
    assert (json.loads(asked.input), call.name, json.loads(call.input)) == (
        ASKED,
        "gpt-4o",
        {"system": SYSTEM},
    )
    assert call.usage.known() == {"input_tokens": 90, "output_tokens": 7, "seconds": 2, "provider": "openai"}
    assert result.state()["messages"] == [
        {"role": "user", "content": ASKED},
        {"role": "assistant", "tool_calls": [{"id": "c1", "name": "weather", "arguments": {"city": "Oslo"}}]},
    ]


@pytest.mark.parametrize(("given", "counted"), [(1000, 1000), (100, 1000)])
def test_input_tokens_include_the_cached_ones(given, counted):
    cached = {"gen_ai.usage.cache_read.input_tokens": 800, "gen_ai.usage.cache_creation.input_tokens": 100}
    assert told(export(span("chat", None, 0, 1, chat(tokens=given) | cached))).tokens() == [counted]


def test_protobuf_and_each_spelling_of_json_read_alike():
    structured = {"kvlistValue": {"values": [{"key": "role", "value": {"stringValue": "user"}}]}}
    structured["kvlistValue"]["values"].append({"key": "content", "value": {"stringValue": ASKED}})
    given = span("chat", "run", 0, 1, NEW, error="429", kind=3, flags=0x301)
    given["attributes"].append(
        {"key": "gen_ai.input.messages", "value": {"arrayValue": {"values": [structured]}}}
    )
    ids = ("traceId", "spanId", "parentSpanId")
    in_base64 = given | {name: base64.b64encode(bytes.fromhex(given[name])).decode() for name in ids}
    message = json_format.ParseDict(export(in_base64), ExportTraceServiceRequest())
    loose = (
        given
        | {name: given[name].upper() for name in ids}
        | {"endTimeUnixNano": int(given["endTimeUnixNano"])}
    )

    [expected] = spans_in_protobuf(message.SerializeToString())
    assert (expected.prompt, expected.error) == ([{"role": "user", "content": ASKED}], "429")
    for document in (
        export(given),
        export(loose | {"unknown": 1}),
        json_format.MessageToDict(message),
        json_format.MessageToDict(message, preserving_proto_field_name=True),
        wire.json_document(b"\xef\xbb\xbf" + json.dumps(export(given)).encode()),
    ):
        assert spans_in_json(document) == [expected]


def test_a_text_that_was_cut_inside_an_emoji_is_kept():
    body = json.dumps(export(span("chat", None, 0, 1, OLD | {"gen_ai.prompt": "Hi \ud83d"}))).encode()
    assert told(wire.json_document(body)).state()["messages"] == [{"role": "user", "content": "Hi ?"}]


def test_a_file_with_an_unusable_span_is_refused():
    with pytest.raises(InvalidInput, match="'chat' has no times"):
        spans_in_json(export(span("chat", None, 0, 1, OLD) | {"startTimeUnixNano": "soon"}))


def test_a_recorded_trace():
    documents = json.loads(data("imports/otlp/rag-earnings.json").read_text())
    spans = [each for document in documents for each in spans_in_json(document)]
    result = told(spans)

    assert [(call.kind, call.name) for call in result.calls()] == [
        ("user_input", ""),
        ("llm_call", "gpt-3.5-turbo"),
    ]
    assert (result.tokens(), result.statuses()) == ([629], ["succeeded"])
    assert told([*reversed(spans), *spans]).records == result.records
