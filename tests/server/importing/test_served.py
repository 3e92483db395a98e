"""Imports into a real server, read back through the views `calls` and `runs`."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.json_format import MessageToDict
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import statelog
from tests.server.importing import samples
from tests.server.importing.reading import Imported, lines
from tests.server.test_import import imported
from tests.support import shared

WEATHER = [
    ("weather", {"city": "Oslo"}, "Sunny in Oslo", ""),
    ("weather", {"city": "Rome"}, "Sunny in Rome", ""),
]


def saved_by(framework):
    script = Path(__file__).with_name("frameworks.py")
    done = subprocess.run([sys.executable, "-P", script, framework], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


class Rows:
    """What SQL says of the agents whose ids start with a prefix."""

    def __init__(self, server, prefix):
        self.server, self.prefix, self.history = server, prefix, statelog.History(server.url)

    def load(self, content, **keywords):
        text = content.decode() if type(content) is bytes else json.dumps(content)
        return imported(self.server, "-", "--prefix", self.prefix, input=text, **keywords)

    def rows(self, columns, view, rest=""):
        query = f"SELECT {columns} FROM {view} WHERE startsWith(agent_id, '{self.prefix}') {rest}"
        return [tuple(row.values()) for row in self.history.sql(query)]

    def calls(self, kind):
        found = self.rows(
            "name, input, output, error", "calls", f"AND kind = '{kind}' ORDER BY version, input"
        )
        return [
            (name, json.loads(given or "null"), json.loads(output or "null"), error)
            for name, given, output, error in found
        ]

    def runs(self):
        return [status for (status,) in self.rows("status", "runs", "ORDER BY agent_id, first_version")]

    def tokens(self):
        return self.rows("count(), sum(input_tokens), sum(output_tokens)", "calls", "AND kind = 'llm_call'")[
            0
        ]


def test_what_the_openai_agents_sdk_saves(module_server):
    found = Rows(module_server, "openai/")
    assert found.load(saved_by("openai_agents"))["formats"] == {"standard input": "openai-responses"}
    *good, failed = found.calls("tool_call")
    assert (good, failed[0], failed[3][:17]) == (WEATHER, "broken", "An error occurred")
    assert found.calls("handoff") == [("billing", None, None, "")]
    assert (found.tokens(), found.runs()) == ((5, None, None), ["succeeded"] * 2)


def test_what_pydantic_ai_saves(module_server):
    found = Rows(module_server, "pydantic/")
    found.load(saved_by("pydantic_ai"))
    assert found.calls("tool_call") == [*WEATHER, ("broken", {}, None, "down")]
    assert [row[1:3] for row in found.calls("llm_call")] == [
        ({"system": "Help."}, "Looking."), (None, None), (None, "Both sunny."), (None, {"response": 12}),
    ]  # fmt: skip
    assert (found.tokens(), found.runs()) == ((4, 400, 40), ["succeeded"] * 2)


def test_an_adk_session_after_each_of_its_turns(module_server):
    found, (first, waiting, approved, in_snake_case) = Rows(module_server, "adk/"), saved_by("adk")
    found.load(first)
    found.load(waiting)
    assert found.runs() == ["succeeded", "waiting"]
    found.load(approved)
    assert found.load(approved)["added"] == 0
    assert found.calls("tool_call") == [
        *WEATHER,
        ("broken", {}, None, "down"),
        ("refund", {"amount": 12}, "Paid", ""),
    ]
    assert [(row[0], row[2]) for row in found.calls("approval")] == [("refund", {"confirmed": True})]
    assert found.calls("handoff") == [("billing", None, None, "")]
    assert (found.tokens(), found.runs()) == ((6, 600, 60), ["succeeded"] * 2)
    assert [found.history.state("adk/s", version, path="/state/balance") for version in (0, None)] == [50, 38]
    assert "hunter2" not in str(found.history.state("adk/s"))
    assert Imported(in_snake_case).story() == Imported(approved).story()


def test_a_session_that_grows_and_an_older_copy_of_it(module_server, tmp_path):
    found, added = Rows(module_server, "grown/"), 0
    for end in (4, 11, len(samples.CLAUDE_CODE)):
        done = found.load(lines(samples.CLAUDE_CODE[:end]))
        assert (done["known"], done["added"] > 0) == (added, True)
        added += done["added"]
    assert found.load(lines(samples.CLAUDE_CODE[:7]))["added"] == 0
    assert (found.tokens()[1:], found.runs()) == ((300, 40), ["succeeded", "stopped", "failed", "succeeded"])
    assert found.rows("DISTINCT family", "calls") == [(found.prefix + "s",)]
    assert found.rows("count()", "branches") == [(0,)]
    for end in (4, 11):
        (tmp_path / f"copy-{end:02}.jsonl").write_bytes(lines(samples.CLAUDE_CODE[:end]))
    assert imported(module_server, tmp_path, "--prefix", "it's\\/")["problems"] == []


def test_a_folder_of_openhands_events_is_one_conversation(module_server, tmp_path):
    (events := tmp_path / "talk" / "events").mkdir(parents=True)
    for number, event in enumerate(
        [*samples.OPENHANDS, samples.action(10, "message", source="user", content="Yes.")]
    ):
        (events / f"{number}.json").write_text(json.dumps(event, indent=2))
    (tmp_path / "agent-1.meta.json").write_text('{"agentType": "Explore"}')
    done = module_server.cli("import", tmp_path, "--prefix", "hands/")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "Read 1 file as openhands.")
    assert Rows(module_server, "hands/talk").runs() == ["succeeded", "running", "succeeded"]


def traced():
    """A run of an agent, as one request for each span, children first."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))

    def span(operation, **attributes):
        named = {f"gen_ai.{key.replace('__', '.')}": value for key, value in attributes.items()}
        return provider.get_tracer("test").start_as_current_span(
            operation, attributes={"gen_ai.operation.name": operation, **named}
        )

    with span("invoke_agent", agent__name="front", conversation__id="talk"):
        with span("chat", request__model="m", usage__input_tokens=100, usage__output_tokens=10):
            pass
        with span("execute_tool", tool__name="weather", tool__call__arguments='{"city": "Oslo"}'):
            pass
    return [encode_spans([each]) for each in exporter.get_finished_spans()]


def test_otlp_in_each_of_its_encodings(module_server, tmp_path):
    requests = traced()
    bodies = [request.SerializeToString() for request in requests]
    documents = [MessageToDict(request) for request in requests]
    whole = {"resourceSpans": [batch for each in documents for batch in each["resourceSpans"]]}
    files = {
        "one.json": ("\n" + json.dumps(whole, indent=1)).encode(),
        "lines.jsonl": lines([{"resourceLogs": []}, *documents]),
        "one.pb": b"".join(bodies),
        "framed.binpb.gz": gzip.compress(b"".join(len(body).to_bytes(4) + body for body in bodies)),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    done, found = imported(module_server, tmp_path, "--prefix", "otlp/"), Rows(module_server, "otlp/")
    assert (list(done["formats"].values()), done["known"]) == (["otlp"] * 4, 3 * done["added"])
    assert [row[:2] for row in found.calls("tool_call")] == [("weather", {"city": "Oslo"})]
    assert (found.tokens(), found.runs()) == ((1, 100, 10), ["succeeded"])
    assert "cut short" in Imported(gzip.decompress(files["framed.binpb.gz"])[:-5]).problems[0]


def test_a_trace_that_is_still_going_on_waits_for_a_later_import():
    documents = [MessageToDict(request) for request in traced()]
    found = Imported(lines(documents[:2]))
    assert (found.tips, found.problems, "a later import" in found.outcome.notes[0]) == ({}, [], True)
    found.add(lines(documents))
    assert found.add(lines([*documents, *map(MessageToDict, traced())])) > 0
    assert (found.tokens(), found.runs()) == ((200, 20), ["succeeded"] * 2)


@pytest.fixture(scope="module")
def recorded(module_server):
    return imported(module_server, shared.data("imports"), "--prefix", "public/", status=1)


def public(name):
    text = shared.data(f"imports/{name}").read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith("l") else json.loads(text)


def test_the_public_samples_are_read_or_refused(module_server, recorded):
    taken = {Path(name).parent.name: chosen for name, chosen in recorded["formats"].items()}
    assert {folder: chosen for folder, chosen in taken.items() if folder != chosen} == {
        "pi": None,
        "tau2": "chat",
    }
    [problem] = recorded["problems"]
    assert ("large-session" in problem, "--format" in problem) == (True, True)
    zipped = imported(module_server, shared.data("imports/inspect/websearch.eval"), status=1)
    assert (zipped["added"], "zip archive" in zipped["problems"][0]) == (0, True)


def test_the_public_samples_have_the_tokens_and_calls_of_their_files(module_server, recorded):
    def of(agent):
        return Rows(module_server, f"public/{agent}")

    session = public("claude-code/viewer-session.jsonl")
    replies = [line["message"] for line in session if line["type"] == "assistant"]
    usages = {reply["id"]: reply["usage"] for reply in replies}.values()
    prompts = sum(count for usage in usages for name, count in usage.items() if name.endswith("input_tokens"))
    found = of(session[0]["sessionId"])
    assert found.tokens() == (len(usages), prompts, sum(usage["output_tokens"] for usage in usages))
    uses = [block["id"] for reply in replies for block in reply["content"] if block["type"] == "tool_use"]
    assert sorted(found.rows("id", "calls", "AND kind = 'tool_call' AND NOT pending")) == sorted(zip(uses))

    stats = public("mini-swe-agent/astropy-12907.traj.json")["info"]["model_stats"]
    [(count, cost)] = of("mini").rows("count(), sum(cost_usd)", "calls", "AND kind = 'llm_call'")
    assert (count, cost, of("mini").runs()) == (
        stats["api_calls"],
        pytest.approx(stats["instance_cost"]),
        ["succeeded"],
    )

    atif = public("atif/terminus2-hello.json")
    totals = atif["final_metrics"]
    assert of(atif["session_id"]).tokens()[1:] == (
        totals["total_prompt_tokens"],
        totals["total_completion_tokens"],
    )

    # These two files hold the same run.
    tau2 = public("tau2/simulation.json")
    assert of(tau2["id"]).calls("tool_call") == of("openai-responses").calls("tool_call") != []
