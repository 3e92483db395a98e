"""Comparing runs on a real server: programs of the plain SDK, imports, the command, and the limits."""

import json
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from typer.testing import CliRunner

import statelog
from statelog import Cause
from statelog_history.reader import Reader
from statelog_schemas.api import comparing
from statelog_schemas.errors import (
    BrokenChain,
    InvalidInput,
    LimitExceeded,
    NotFound,
    UnknownAgent,
    UnknownVersion,
)
from statelog_schemas.prices import Prices
from statelog_schemas.record import RecordCause
from statelog_server.cli.comparing import app
from statelog_server.comparing.reading import compare
from tests.support import shared
from tests.support.chains import Chain
from tests.support.stores import put, tamper

SCORE = ("score", {"name": "Kim"}, 0.2)
LOAN = [("fetch", {"name": "Kim"}, "found"), SCORE, ("decide", None, "approved")]


def work(agent, steps):
    """A step is a tool, its input, and its output or exception. A list of them is made side by side."""

    def cause(name, given, outcome):
        if isinstance(outcome, Exception):
            return Cause("tool_call", name, uuid.uuid4().hex, input=given, error=str(outcome))
        output = {"value": outcome, "receipt": str(uuid.uuid4()), "at": datetime.now(UTC)}
        return Cause("tool_call", name, uuid.uuid4().hex, input=given, output=output)

    for step in steps:
        calls = step if isinstance(step, list) else [step]
        with agent.mutate(cause=[cause(*call) for call in calls]) as state:
            state.update({name: str(outcome) for name, _, outcome in calls}, seen=datetime.now(UTC))


@pytest.fixture(scope="module")
def history(module_server, tmp_path_factory):
    with statelog.Log(module_server.url, journal=tmp_path_factory.mktemp("compare") / "journal") as log:
        for name, steps in {
            "good": LOAN,
            "again": LOAN,
            "input": [LOAN[0], ("score", {"name": "Kym"}, 0.2), LOAN[2]],
            "output": [
                LOAN[0],
                ("score", {"name": "Kim"}, Decimal("0.9")),
                ("decide", None, "refused\x1b[2J"),
            ],
            "error": [LOAN[0], ("score", {"name": "Kim"}, TimeoutError("Timed out.")), LOAN[2]],
            "name": [LOAN[0], ("guess", *SCORE[1:]), LOAN[2]],
            "extra": [LOAN[0], ("browse", None, "ads"), *LOAN[1:]],
            "short": LOAN[:2],
            "together": [[SCORE, LOAN[0]], LOAN[2]],
        }.items():
            work(log.agent(name, initial={}), steps)
        late = log.agent("late", initial={})
        late.record({"warm": True})
        work(late, [LOAN[0], ("score", {"name": "Kim"}, 0.9)])

        chat = log.agent("chat", initial={"messages": [{"role": "system", "content": "Be brief."}]})
        for answer in ("Yes.", "Yes.", "No."):
            with chat.run(cause=Cause("user_input", input="Open?")):
                with chat.mutate(cause=Cause("llm_call", "gpt-4o")) as state:
                    state["messages"].append({"role": "assistant", "content": answer})
                work(chat, [SCORE])
    return statelog.History(module_server.url)


@pytest.mark.parametrize(
    ("other", "parted_at", "reason", "differing"),
    [
        ("again", None, None, 0),
        ("together", None, None, 0),
        ("input", (2, 2), "input", 1),
        ("output", (2, 2), "output", 2),
        ("error", (2, 2), "error", 1),
        ("name", (2, 2), "name", 1),
        ("extra", (2, 2), "only_b", 1),
        ("short", (3, 2), "b_ended", 1),
        ("late", (2, 3), "output", 2),
    ],
)
def test_where_two_programs_part(history, other, parted_at, reason, differing):
    found = history.compare("good", other)
    assert (found.parted_at, found.reason) == (parted_at, reason)
    assert sum(row["status"] != "same" for row in found.rows) == differing
    assert history.compare(other, "good").parted_at == (parted_at and parted_at[::-1])


def test_how_the_states_differed_then_and_at_the_end(history):
    found = history.compare("good", "output")
    assert [(it["path"], it["old"], it["new"]) for it in found.changes] == [("/score", "0.2", "0.9")]
    assert {change["path"] for change in found.end_changes} == {"/score", "/decide"}
    assert found.parted_row["a"]["name"] == "score"
    assert history.compare("good", "again").end_changes == []
    exactly = history.compare("good", "again", exact=True)
    assert (exactly.parted_at, [change["path"] for change in exactly.changes]) == ((1, 1), ["/seen"])


def test_two_runs_of_one_agent(history):
    [third] = history.sql(
        "SELECT run_id, first_version FROM runs WHERE agent_id = 'chat' ORDER BY 2 DESC LIMIT 1"
    )
    assert history.compare("chat", "chat", run_a=1, run_b=2).parted_at is None
    for latest in (3, -1, third["run_id"], f"{third['first_version']}.."):
        found = history.compare("chat", "chat", run_a=1, run_b=latest)
        assert (found.parted_at, found.reason) == ((2, third["first_version"] + 1), "output")
    assert [row["a"]["kind"] for row in found.rows] == ["user_input", "system", "llm_call", "tool_call"]
    assert history.compare("chat", "chat", run_a=1, run_b=3, tools_only=True).parted_at is None


@pytest.mark.parametrize(
    ("other", "run", "error", "words"),
    [
        ("nobody", None, UnknownAgent, "nobody"),
        ("chat", 4, NotFound, "numbered 1 to 3"),
        ("good", 1, NotFound, "no runs"),
        ("good", "3..1", InvalidInput, "end before"),
        ("good", "1..99", UnknownVersion, "latest is 3"),
    ],
)
def test_a_bad_choice_is_named(history, other, run, error, words):
    with pytest.raises(error, match=words):
        history.compare("good", other, run_b=run)


def test_the_command(history, module_server):
    def printed(*arguments):
        result = CliRunner().invoke(app, [*arguments, "--url", module_server.url], catch_exceptions=False)
        return result.stdout

    text = printed("good", "output")
    assert (
        'They part at version 2 of A and version 2 of B. The tool call "score" gave different output.' in text
    )
    assert "  /score\n    A  0.2\n    B  0.9\n" in text
    assert r"refused\u001b[2J" in text
    assert "made the same calls" in printed("chat", "chat", "--run-a", "1", "--run-b", "-2")
    assert json.loads(printed("good", "short", "--json"))["parted_at"] == [3, 2]


def test_real_transcripts_part_where_one_result_was_edited(history, module_server, tmp_path):
    """The copy also has other ids for its calls."""
    run = next(shared.recorded_runs().runs(source="tau-bench"))
    messages = [step["message"] for step in run["steps"]]
    copy = json.loads(json.dumps(messages).replace('"call_', '"call_7'))
    edited = json.loads(json.dumps(copy))
    second = [each for each in edited if each["role"] == "tool"][1]
    second["content"] = "Nothing was found."
    for name, transcript in (("real", messages), ("copy", copy), ("edited", edited)):
        (tmp_path / f"{name}.json").write_text(json.dumps({"id": name, "messages": transcript}))
    module_server.cli("import", *sorted(tmp_path.glob("*.json")))
    assert history.compare("real", "copy").parted_at is None
    found = history.compare("real", "edited")
    [change] = [each for each in found.changes if each["path"] != "/id"]
    assert (found.reason, change["new"]) == ("output", second["content"])
    assert [row["b"]["output"] for row in found.rows if row["status"] != "same"] == [second["content"]]


def compared(store, **fields):
    return compare(Reader(store), comparing.GetCompare(agents=["a", "a"], **fields), Prices())


def polling(count):
    log = Chain("a", {"n": 0})
    for number in range(1, count + 1):
        log.add({"n": number}, cause=RecordCause("tool_call", "poll", input=json.dumps("x" * 100)))
    return log


@pytest.mark.parametrize(("limit", "most"), [("CALLS", 9), ("VERSIONS", 9), ("BYTES", 1000)])
def test_a_run_past_a_limit_is_refused_and_a_part_of_it_is_not(chdb_store, monkeypatch, limit, most):
    monkeypatch.setattr(comparing, f"COMPARED_{limit}_MAX", most)
    put(chdb_store, polling(10))
    with pytest.raises(LimitExceeded, match="Choose one of its runs"):
        compared(chdb_store)
    assert compared(chdb_store, run_a="1..5", run_b="6..")["parted_at"] is None


def test_a_forged_record_is_an_error(store):
    put(store, polling(5))
    assert compared(store, run_b="..3")["parted_at"] == [4, 3]
    tamper(store, "ALTER TABLE records UPDATE cause_name = 'x' WHERE version = 3")
    with pytest.raises(BrokenChain):
        compared(store)
