"""Spans in OTLP's JSON, and the route's buffer and rounds without a server or a real clock."""

import hashlib
import json

import urllib3

from statelog_schemas.record import chain, decode_record
from statelog_schemas.record.calls import calls_of
from statelog_schemas.record.marks import run_of
from statelog_server.ingest.changes import Tip, extended
from statelog_server.ingest.otlp import changes_for, spans_in_json
from statelog_server.ingest.otlp.buffer import SpanBuffer
from statelog_server.ingest.otlp.rounds import SECRETS, Round

START_SECONDS = 1_750_000_000
WAIT_SECONDS = 6


def hex_id(name, digits=16):
    return hashlib.sha256(name.encode()).hexdigest()[:digits]


def any_value(value):
    if type(value) in (dict, list):
        value = json.dumps(value)
    name = {str: "stringValue", int: "intValue", bool: "boolValue", float: "doubleValue"}[type(value)]
    return {name: str(value) if type(value) is int else value}


def pairs(attributes):
    return [{"key": key, "value": any_value(value)} for key, value in attributes.items() if value is not None]


def span(name, parent, start, end, attributes=None, *, trace="trace", error=None, events=(), **members):
    """Its id follows from its name. Times are in seconds."""
    return {
        "traceId": hex_id(trace, 32),
        "spanId": hex_id(name),
        "parentSpanId": parent and hex_id(parent),
        "name": name,
        "startTimeUnixNano": str(START_SECONDS * 10**9 + int(start * 10**9)),
        "endTimeUnixNano": str(START_SECONDS * 10**9 + int(end * 10**9)),
        "attributes": pairs(attributes or {}),
        "events": [{"name": event, "attributes": pairs(facts)} for event, facts in events],
        "status": {"code": 2, "message": error} if error else {},
        **members,
    }


def agent(name="shop", conversation=None):
    return {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": name,
        "gen_ai.conversation.id": conversation,
    }


def chat(asked=None, said=None, conversation=None, tokens=100):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "gpt-4o",
        "gen_ai.conversation.id": conversation,
        "gen_ai.usage.input_tokens": tokens,
        "gen_ai.input.messages": asked and [{"role": "user", "parts": [{"type": "text", "content": asked}]}],
        "gen_ai.output.messages": said
        and [{"role": "assistant", "parts": [{"type": "text", "content": said}]}],
    }


def tool(name="lookup", arguments=None, result=None, conversation=None):
    return {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.arguments": arguments,
        "gen_ai.tool.call.result": result,
        "gen_ai.conversation.id": conversation,
    }


def export(*spans, scope=""):
    return {"resourceSpans": [{"scopeSpans": [{"scope": {"name": scope}, "spans": list(spans)}]}]}


def post(server, body, content_type="application/json", **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Content-Type": content_type} | {
        name.replace("_", "-"): text for name, text in headers.items()
    }
    return urllib3.request(
        "POST", f"{server.url}/v1/traces", body=body, headers=headers, retries=False, timeout=60
    )


class Told:
    """Records, and what they say."""

    def __init__(self):
        self.records, self.tips = [], {}

    def calls(self, kind=None):
        """Each call once, as its mentions add up."""
        found = {}
        for record in self.records:
            for place, call in enumerate(calls_of(record)):
                key = record.agent_id, call.key or (record.version, place)
                first = found.setdefault(key, call)
                has_tokens = first.usage and first.usage.input_tokens is not None
                found[key] = first._replace(
                    input=first.input or call.input,
                    output=first.output or call.output,
                    usage=first.usage if has_tokens else call.usage,
                )
        return [call for call in found.values() if kind in (None, call.kind)]

    def tokens(self):
        return [call.usage.input_tokens for call in self.calls("llm_call")]

    def statuses(self):
        marks = [run for record in self.records if (run := run_of(record.ext)) and run.status]
        return list({run.id: run.status for run in marks}.values())

    def state(self, agent_id=None):
        return self.tips[agent_id or self.records[0].agent_id].head.state


def told(spans):
    """As an import tells a complete set."""
    result = Told()
    for change in changes_for(spans_in_json(spans) if type(spans) is dict else spans):
        tip = result.tips[change.agent_id] = extended(
            result.tips.get(change.agent_id, Tip()), change, SECRETS, "w"
        )
        result.records.append(tip.record)
    return result


class Live(Told):
    """As the route tells spans that come a few at a time."""

    def __init__(self, path=":memory:", **options):
        super().__init__()
        self.buffer, self.now_us, self.messages = SpanBuffer(path, **options), 1, []

    def send(self, *spans):
        """A dict is a span in OTLP's JSON."""
        read = [spans_in_json(export(each))[0] if type(each) is dict else each for each in spans]
        self.buffer.add(read, self.now_us)
        return self.wait(0.001)

    def wait(self, seconds=WAIT_SECONDS):
        self.now_us += int(seconds * 1e6)
        while due := self.buffer.due(self.now_us):
            traces, making = self.buffer.traces(due), Round(lambda name: self.tips.get(name, Tip()), "w")
            making.log(traces, self.buffer.span, self.now_us, WAIT_SECONDS * 10**6)
            self.buffer.settle(traces, [])
            self.messages += making.messages
            for record in map(decode_record, making.messages):
                before = self.tips.get(record.agent_id)
                head = chain.advance(before.head, record) if before else chain.start(record)
                self.tips[record.agent_id] = Tip(head, record)
                self.records.append(record)
        return self
