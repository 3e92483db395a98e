import gzip
import io
import json
from datetime import UTC, datetime

import pytest

import statelog
from statelog_schemas.record.calls import causes_of
from statelog_schemas.record.masking import DEFAULT_SECRETS, Secrets
from statelog_schemas.state import values
from statelog_server.ingest.importing.importer import Builder, Options
from tests.support import shared

CHANGES = """\
{"agent": "a", "state": {"n": 0}, "time": "2026-03-01T09:00:00Z", "type": "loan"}
{"agent": "b", "state": {"big": 1180591620717411303424}}
{"agent": "a", "patch": [{"op": "replace", "path": "/n", "value": 1}], "time": 1772355660, "intent": "add"}
"""
CALL = {"id": "c1", "type": "function", "function": {"name": "search", "arguments": '{"q": "fees"}'}}
OPENAI = [
    {"role": "user", "content": "Fees?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "Error: down"},
]
ANTHROPIC = [
    {"role": "user", "content": "Fees?"},
    {
        "role": "assistant",
        "content": [{"type": "tool_use", "id": "c1", "name": "search", "input": {"q": "fees"}}],
    },
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Error: down", "is_error": True}],
    },
]


def built(content):
    tips, problems = [], []
    source = io.BytesIO(content if type(content) is bytes else content.encode())
    Builder(Options(Secrets(DEFAULT_SECRETS)), tips.append, problems.append).read(source, "file", "stem")
    return tips, problems


def imported(server, *arguments, status=0, **keywords):
    done = server.cli("import", *arguments, "--json", **keywords)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def test_changes_keep_their_times_however_the_file_was_saved():
    tips, problems = built(CHANGES)
    assert problems == []
    found = [(tip.record.agent_id, values.decode(tip.head.state), tip.record.time_unknown) for tip in tips]
    assert found == [
        ("a", {"n": 0}, False), ("b", {"big": 2**70}, True), ("a", {"n": 1}, False),
    ]  # fmt: skip
    assert tips[2].record.time_us - tips[0].record.time_us == 60_000_000
    for saved in (
        "\ufeff\r\n" + CHANGES.replace("\n", "\r\n\r\n"),
        CHANGES.replace("2026-03-01T09:00:00Z", "2026-03-01 10:00:00+01:00").replace(
            "1772355660", "1772355660000"
        ),
        gzip.compress(CHANGES.encode()),
        json.dumps([json.loads(line) for line in CHANGES.splitlines()], indent=2),
    ):
        assert built(saved) == (tips, [])


def test_bare_states_and_bare_patches():
    assert [tip.head.state for tip in built('{"n": 1}\n{"n": 1}\n{"n": 2}')[0]] == [{"n": 1}, {"n": 2}]
    patch = '[{"op": "add", "path": "/%s", "value": 1}]\n'
    assert built(patch % "a" + patch % "b")[0][-1].head.state == {"a": 1, "b": 1}


@pytest.mark.parametrize("messages", [OPENAI, ANTHROPIC])
@pytest.mark.parametrize("shape", ["list", "request", "lines"])
def test_a_transcript_has_a_record_for_each_message(messages, shape):
    text = "\n".join(map(json.dumps, messages))
    if shape != "lines":
        text = json.dumps(messages if shape == "list" else {"messages": messages}, indent=1)
    tips, problems = built(text)
    assert (tips[-1].head.state, problems) == ({"messages": messages}, [])
    assert [[call[:5] for call in causes_of(tip.record)] for tip in tips[1:]] == [
        [("user_input", "", "", '"Fees?"', "")],
        [("llm_call", "", "", "", ""), ("tool_call", "search", "c1", '{"q":"fees"}', "")],
        [("tool_call", "search", "c1", '{"q":"fees"}', "Error: down")],
    ]


@pytest.mark.parametrize(
    ("content", "problem", "records"),
    [
        ('{"agent": "a", "state\n' + CHANGES, "file:1: Not JSON", 3),
        (CHANGES + '\n{"agent": "a", "patch": [{"op": "remove", "path": "/x"}]}', "file:5: Operation 0", 3),
        (CHANGES.replace("2026-03-01T09:00:00Z", "01/03/2026"), "file:1: '01/03/2026'", 1),
        ('{\n "messages": [\n  oops\n ]\n}', "file:3: Not JSON", 0),
        ('{\n "unknown": 1\n}', "--format states", 0),
        (CHANGES.encode("utf-16"), "not UTF-8", 0),
        (gzip.compress(CHANGES.encode())[:-20], "cut short", 0),
        ("", "empty", 0),
    ],
)
def test_a_problem_is_reported_with_its_place(content, problem, records):
    tips, problems = built(content)
    assert problem in problems[0]
    assert len(tips) == records


def test_importing_again_adds_only_what_is_new(module_server, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "day.jsonl.gz").write_bytes(gzip.compress(CHANGES.encode()))
    (tmp_path / "runs" / "notes.txt").write_text("Not a run.")
    assert imported(module_server, tmp_path / "runs")["added"] == 3
    grown = CHANGES + '{"agent": "b", "state": {}}\nbroken\n'
    again = imported(module_server, "-", input=grown, status=1)
    assert (again["added"], again["known"], again["problems"][0][:27]) == (
        1,
        3,
        "standard input:5: Not JSON,",
    )
    other = imported(module_server, "-", input=CHANGES.replace('{"big"', '{"other"'), status=1)
    assert (other["added"], "'b' is stored with another history" in other["problems"][0]) == (0, True)
    history = statelog.History(module_server.url)
    assert history.state("a", at=datetime(2026, 3, 1, 9, 0, 30, tzinfo=UTC)) == {"n": 0}
    assert history.sql("SELECT count() AS n FROM branches") == [{"n": 0}]


def test_the_public_files_import_as_they_are(module_server, tmp_path):
    folders = [shared.data(f"originals/{name}") for name in ("swe-agent", "tau-bench")]
    first, second = (imported(module_server, *folders) for _ in range(2))
    assert (len(first["agents"]), second["added"], second["known"]) == (5, 0, first["added"])
    history, (swe, *_, tau) = statelog.History(module_server.url), first["agents"]
    assert any(
        change.cause and change.cause.name == "open" for change in history.blame(swe, "/env/open_file")
    )
    assert (
        history.state(tau)["messages"]
        == json.loads(sorted(folders[1].glob("*.json"))[-1].read_text())["traj"]
    )
    assert history.blame(tau, "/reward")[0].kind == "end"
    (tmp_path / "rules.yml").write_text(
        "rules: [{alert: Moved, immutable: /env/open_file}, {alert: Fast, rate: {above: 2, per: 1s}}]"
    )
    tried = json.loads(module_server.cli("rules", "backtest", tmp_path / "rules.yml", "--json").stdout)
    assert {(alert["rule"], alert["notify"]) for alert in tried} == {("Moved", False)}

    events = imported(module_server, shared.data("ag-ui"), status=1)
    [problem] = events["problems"]
    assert "state-events.json: item 5: Operation 0" in problem
    assert history.state("thread_03")["items"] == ["item1"]
    assert history.state("state-events")["counter"] == 42
