"""Each format gives the calls, runs and tokens that its file tells of."""

import pytest

from statelog_schemas.record.marks import Family
from tests.server.importing import samples
from tests.server.importing.reading import Imported, lines
from tests.server.importing.samples import claude, codex, function, piece, printed, says, shell, text, tokens

ALL = samples.GROWING | samples.DOCUMENTS


def read(content):
    found = Imported(content)
    assert found.problems == []
    return found


@pytest.mark.parametrize("name", ALL)
def test_the_format_is_told_however_the_file_was_saved(name):
    found = read(ALL[name])
    assert found.outcome.format == name.split()[0]
    as_lines = lines(ALL[name] if name in samples.GROWING else [ALL[name]])
    assert read(b"\xef\xbb\xbf" + as_lines.replace(b"\n", b"\r\n\r\n")).records() == found.records()


def test_claude_code():
    found, model = read(samples.CLAUDE_CODE), "claude-sonnet-4-5"
    assert found.story("s") == [
        ("user_input", "", "Fix it.", None),
        ("llm_call", model, None, "Looking."),
        ("tool_call", "Read", {"path": "x"}, "! No such file"),
        ("tool_call", "Task", {"prompt": "Find x."}, "In src."),
        ("llm_call", model, None, "Fixed."),
        ("user_input", "", "Again.", None),
        ("user_input", "", "Once more.", None),
        ("llm_call", "", None, "! API Error: 529"),
    ]
    assert (found.tokens("s"), found.tokens("s/6")) == ((200, 33), (100, 7))
    assert [call.seconds for call in found.calls("tool_call")] == [1, 3]
    assert found.runs("s") == ["succeeded", "stopped", "failed"]
    first, *_, last = found.records("s/6")
    [(parent, version)] = first.parents
    assert (found.records(parent)[version].cause.name, last.kind) == ("Task", "end")
    assert Family.of("s/6", last.ext) == ("s", 1)


def test_a_claude_code_sub_agent_in_a_file_of_its_own_joins_the_family():
    marks = {"isSidechain": True, "agentId": "a1"}
    file = [
        claude("1", None, 1, "user", "Go.", **marks),
        claude("2", "1", 2, "assistant", text("Ok."), **marks),
    ]
    first = Imported(lines(file), prefix="p/").records("p/s/a1")[0]
    assert (first.parents, Family.of("", first.ext)) == ([("p/s", 0)], ("p/s", 1))


def test_claude_code_lines_that_are_repeated_or_forked_are_not_counted_again():
    forked = claude("0", None, 0, "assistant", text("Old."), piece("m0", 9), forkedFrom={"sessionId": "o"})
    own = claude("1", "0", 1, "assistant", text("New."), piece("m1", 2))
    found = read(lines([forked, own, own]))
    assert (found.tokens(), len(found.state("s")["messages"])) == ((100, 2), 2)


def test_codex():
    found = read(samples.CODEX)
    assert found.story("t") == [
        ("user_input", "", "Test it.", None),
        ("llm_call", "gpt-5", {"system": "Code."}, None),
        ("tool_call", "sh", {"cmd": "ls"}, "x.c\n"),
        ("tool_call", "sh", {"cmd": "make"}, "! Exit code 2\nNo rule"),
        ("llm_call", "gpt-5", None, "It fails."),
        ("user_input", "", "Fix it.", None),
    ]
    assert [(call.input_tokens, call.cache_read_tokens) for call in found.calls("llm_call")] == [
        (100, 50),
        (200, 100),
    ]
    assert found.runs() == ["succeeded", "stopped"]


@pytest.mark.parametrize("place", [0, 1, 2])
def test_codex_tokens_go_to_their_reply_wherever_the_release_writes_them(place):
    first, second = [shell("a", "ls"), printed("a", "x")], [says("assistant", "Done.")]
    first.insert(place, tokens(100, 100))
    second.insert(place, tokens(200, 300))
    found = read(lines([codex("session_meta", id="t"), says("user", "Go."), *first, *second]))
    assert [call.input_tokens for call in found.calls("llm_call")] == [100, 200]
    assert found.runs() == ["succeeded"]


def test_the_earliest_codex_files_have_bare_items():
    header = {"id": "t", "timestamp": samples.at(0), "instructions": None}
    items = [each["payload"] for each in (says("user", "Go."), shell("a", "ls"), printed("a", "x"))]
    found = read(lines([header, {"record_type": "state"}, *items]))
    assert found.story("t")[-1] == ("tool_call", "sh", {"cmd": "ls"}, "x")


@pytest.mark.parametrize("told_by", ["ordinal", "turn id", "time"])
def test_a_codex_sub_agent_does_not_count_the_history_that_it_was_given(told_by):
    old, own, new = (f"019fc8b{digit}-0000-7000-8000-000000000000" for digit in "123")
    spawn = {"subagent": {"thread_spawn": {"parent_thread_id": "p", "depth": 2}}}
    meta = codex("session_meta", id=own, session_id="root", forked_from_id="p", source=spawn)
    turns = [old, new] if told_by == "turn id" else ["", ""]
    second = 5 if told_by == "time" else 0
    file = [meta, codex("session_meta", id="p"), codex("event_msg", type="task_started", turn_id=turns[0])]
    file += [says("user", "Old."), says("assistant", "Old."), tokens(100, 100)]
    file += [codex("event_msg", second, type="task_started", turn_id=turns[1]), says("user", "New.", second)]
    file += [says("assistant", "New.", second), tokens(200, 300, second)]
    if told_by == "ordinal":
        meta["payload"]["subagent_history_start_ordinal"] = 6
        file = [{**line, "ordinal": number} for number, line in enumerate(file)]
    found = read(lines(file))
    assert (found.tokens(), len(found.calls()), len(found.state(own)["messages"])) == ((200, 20), 2, 4)
    first = found.records(own)[0]
    assert (first.parents, Family.of(own, first.ext)) == ([("p", 0)], ("root", 2))


def test_openhands():
    found = read(samples.OPENHANDS)
    assert found.story("stem") == [
        ("user_input", "", "Build it.", None),
        ("llm_call", "m", {"system": "Code."}, "Looking."),
        ("tool_call", "execute_bash", {"command": "ls"}, "x.c"),
        ("tool_call", "execute_bash", {"command": "make"}, "! Exit code 2\nNo rule"),
        ("llm_call", "m", None, None),
        ("tool_call", "browse", {"task": "Docs"}, "Use cc."),
        ("llm_call", "m", None, "Shall I?"),
    ]
    assert (found.tokens("stem"), found.tokens("stem/Browser-6")) == ((250, 25), (100, 10))
    assert found.runs() == ["succeeded", "succeeded"]
    assert "stem/i" in read(lines([{"instance_id": "i", "history": samples.OPENHANDS}])).tips


def test_the_openhands_sdk():
    found = read(samples.OPENHANDS_SDK)
    assert found.story() == [
        ("user_input", "", "Build it.", None),
        ("llm_call", "", {"system": "Code."}, None),
        ("tool_call", "terminal", {"command": "ls"}, "x.c"),
        ("tool_call", "terminal", {"command": "rm x"}, "! No."),
        ("llm_call", "", None, "Done."),
    ]
    assert found.runs() == ["succeeded"]


def test_mini_swe_agent():
    found = read(samples.MINI_SWE_AGENT)
    assert found.story() == [
        ("user_input", "", "Fix it.", None),
        ("llm_call", "m", {"system": "Code."}, "Building."),
        ("tool_call", "bash", {"command": "make"}, "! Exit code 2\nNo rule"),
        ("llm_call", "m", None, "! Call a tool."),
        ("llm_call", "m", None, "Submitting."),
        ("tool_call", "bash", {"command": "submit"}, "diff"),
    ]
    assert (found.tokens(), sum(call.cost_usd or 0 for call in found.calls())) == ((300, 30), 0.75)
    assert (found.runs(), found.records()[-1].kind) == (["succeeded"], "end")


def test_atif():
    found = read(samples.ATIF)
    assert found.story("main") == [
        ("user_input", "", "Fix it.", None),
        ("llm_call", "m", None, "Asking."),
        ("tool_call", "ls", {}, "! Denied"),
        ("tool_call", "delegate", {"task": "Find x."}, "In src."),
    ]
    assert (found.tokens("main"), found.tokens("main/sub")) == ((100, 10), (100, 10))
    assert (found.runs(), found.records("main/sub")[-1].kind) == (["succeeded"] * 2, "end")


def test_totals_count_where_a_file_has_nothing_finer():
    atif = samples.trajectory(
        "t", {"source": "agent", "message": "Hi."}, final_metrics={"total_prompt_tokens": 9}
    )
    info = {"exit_status": "exit_cost", "model_stats": {"tokens_sent": 9}}
    swe_agent = {"history": [], "trajectory": [{"action": "ls", "observation": "x"}], "info": info}
    chat = {"messages": [{"role": "assistant", "content": "Hi."}], "usage": {"prompt_tokens": 9}}
    for file, status in ((atif, "succeeded"), (swe_agent, "stopped"), (chat, "succeeded")):
        found = read(file)
        assert ([call.input_tokens for call in found.calls("llm_call")], found.runs()) == ([9], [status])


def test_ag_ui():
    found = read(samples.AG_UI)
    assert found.story("t") == [
        ("user_input", "", "Pay.", None),
        ("tool_call", "look", {"at": 1}, "Seen"),
        ("tool_call", "pay", {"sum": 5}, "Paid"),
        ("approval", "confirm", "5?", True),
        ("llm_call", "m", None, "Done."),
    ]
    assert (found.tips["t"][0].head.state, found.state("t")) == ({"paid": 0}, {"paid": 5})
    assert next(record for record in found.records("t") if record.ops).cause.name == "pay"
    assert (found.runs("t"), found.tokens()) == (["succeeded", "failed"], (100, 10))
    assert found.records("t")[-1].ext["statelog.run_error"] == "429: Too many requests"
    assert (found.story("t/sub"), found.runs("t/sub")) == ([("llm_call", "", None, "Fine.")], ["succeeded"])
    assert read(samples.AG_UI[:9]).runs("t") == ["waiting"]


def test_responses_items():
    found = read(samples.RESPONSES)
    assert found.story() == [
        ("user_input", "", "News?", None),
        ("llm_call", "", None, None),
        ("tool_call", "web_search", {"query": "news"}, None),
        ("tool_call", "wire", {}, "! Refused"),
        ("tool_call", "sql", "SELECT 1", "1"),
        ("llm_call", "gpt-5", None, "None."),
    ]
    assert (found.tokens(), found.runs()) == ((100, 10), ["succeeded"])
    assert not any(call.pending for call in found.calls())


def test_a_tool_that_is_only_named_like_a_hand_over_stays_a_tool():
    call = {"type": "function_call", "call_id": "a", "name": "transfer_to_savings", "arguments": "{}"}
    answered = read([call, {"type": "function_call_output", "call_id": "a", "output": "Moved"}])
    assert answered.story()[1:] == [("tool_call", "transfer_to_savings", {}, "Moved")]
    assert [call.pending for call in read([call]).calls("tool_call")] == [True]


def test_an_older_pydantic_ai_history_that_is_saved_whole_after_each_run():
    found = read(lines([samples.PYDANTIC_AI[:2], samples.PYDANTIC_AI]))
    assert found.story()[2:] == [("tool_call", "roll", {}, "! Sides?"), ("llm_call", "m", None, "No.")]
    assert found.tokens() == (100, 10)


def test_adk_calls_without_ids_and_a_model_that_fails():
    found = read(samples.ADK)
    assert found.story()[2:] == [
        ("tool_call", "go", {"toCity": 1}, {"ok": 1}),
        ("llm_call", "", None, "! SAFETY"),
    ]
    assert (found.runs(), found.state("s")["state"]) == (["failed"], {"a/b": 1})


def test_calls_that_share_an_id_stay_apart():
    found = read(samples.CHAT)
    assert [(call.input["city"], call.output) for call in found.calls("tool_call")] == [
        ("Oslo", "Snow"),
        ("Rome", "Sun"),
    ]
    assert found.runs() == ["succeeded", "running"]


def test_a_log_of_requests_counts_each_message_once():
    found = read(lines({"conversation_id": "c", "messages": samples.CHAT[:end]} for end in (2, 5, 8)))
    assert found.story() == read(samples.CHAT).story()


GIVEN = {"q": "fees"}
ANSWER = {"role": "tool", "tool_call_id": "c", "content": "2%"}


def blocks(call, result, content="2%"):
    called = {"type": call, "id": "c", "name": "search", "input": GIVEN}
    return [
        {"role": "assistant", "content": [called, {"type": result, "tool_use_id": "c", "content": content}]}
    ]


def listed(call, answer=ANSWER):
    return [{"role": "assistant", "tool_calls": [call]}, answer]


@pytest.mark.parametrize(
    ("messages", "given", "output"),
    [
        (listed({"id": "c", "type": "custom", "custom": {"name": "search", "input": "fees"}}), "fees", "2%"),
        (listed({"id": "c", "name": "search", "arguments": GIVEN}), GIVEN, "2%"),
        (listed({"id": "c", "name": "search", "arguments": '{"q": "fees"}'}), GIVEN, "2%"),
        (listed({"id": "c", "name": "search", "args": GIVEN}), GIVEN, "2%"),
        (
            listed({"function": {"name": "search", "arguments": GIVEN}}, {"role": "tool", "content": "2%"}),
            GIVEN,
            "2%",
        ),
        (
            listed(
                function("c", "search", **GIVEN), {"role": "tool", "id": "c", "error": True, "content": "No"}
            ),
            GIVEN,
            "! No",
        ),
        (
            [
                {
                    "role": "assistant",
                    "content": None,
                    "function_call": function("", "search", **GIVEN)["function"],
                },
                {"role": "function", "name": "search", "content": "2%"},
            ],
            GIVEN,
            "2%",
        ),
        (blocks("mcp_tool_use", "mcp_tool_result", text("2%")), GIVEN, "2%"),
        (blocks("server_tool_use", "web_search_tool_result", [{"url": "u"}]), GIVEN, [{"url": "u"}]),
        (
            blocks(
                "server_tool_use",
                "web_fetch_tool_result",
                {"type": "web_fetch_tool_result_error", "error_code": "unavailable"},
            ),
            GIVEN,
            "! unavailable",
        ),
    ],
)
def test_each_way_of_writing_a_tool_call(messages, given, output):
    assert [row for row in read(messages).story() if row[0] == "tool_call"] == [
        ("tool_call", "search", given, output)
    ]


def test_a_change_may_give_the_output_and_usage_of_its_call():
    cause = {"kind": "llm_call", "name": "m", "output": "Hi.", "usage": {"input_tokens": 9}}
    found = read(lines([{"state": {}, "cause": cause}]))
    assert (found.story(), found.tokens()) == ([("llm_call", "m", None, "Hi.")], (9, 0))
    [problem] = Imported(lines([{"state": {}, "cause": {**cause, "usage": {"tokens": 9}}}])).problems
    assert "not 'tokens'" in problem


def test_a_session_that_outgrows_a_state_keeps_its_latest_messages_there():
    messages = [{"role": "user", "content": f"{number} " + "x" * 2**20} for number in range(18)]
    found = read(lines(messages))
    kept = found.state("stem")["messages"]
    assert (kept == messages[-len(kept) :], 5 < len(kept) < 13, len(found.calls())) == (True, True, 18)


def test_secrets_in_a_later_message_are_masked():
    login = {"role": "assistant", "content": samples.use("a", "login", password="hunter2")}
    found = read([*samples.CHAT, login, {"role": "user", "content": samples.result("a", "Welcome")}])
    assert found.story()[-1][1::2] == ("login", "Welcome")
    assert "hunter2" not in repr(found.records())
