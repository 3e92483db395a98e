"""Small files in each format, written for these tests after the formats' own definitions."""

import json


def at(second):
    return f"2026-03-01T09:00:{second:02}Z"


def claude(uuid, parent, second, role, content, message=None, **line):
    said = {"role": role, "content": content, **(message or {})}
    fields = {"sessionId": "s", "uuid": uuid, "parentUuid": parent, "isSidechain": False}
    return {**fields, "type": role, "timestamp": at(second), "message": said, **line}


def piece(reply_id, output_tokens):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 80, "cache_creation_input_tokens": 15}
    return {"id": reply_id, "model": "claude-sonnet-4-5", "usage": {**usage, "output_tokens": output_tokens}}


def text(words):
    return [{"type": "text", "text": words}]


def use(call_id, name, **given):
    return [{"type": "tool_use", "id": call_id, "name": name, "input": given}]


def result(call_id, content, **more):
    return [{"type": "tool_result", "tool_use_id": call_id, "content": content, **more}]


CLAUDE_CODE = [
    {"type": "file-history-snapshot", "messageId": "1", "snapshot": {}},
    claude("0", None, 0, "user", "Caveat: local commands follow.", isMeta=True),
    claude("1", "0", 1, "user", "Fix it."),
    claude("2", "1", 2, "assistant", text("Looking."), piece("m1", 1)),
    claude("3", "2", 3, "assistant", use("a", "Read", path="x"), piece("m1", 1)),
    claude("4", "3", 4, "user", result("a", "No such file", is_error=True)),
    claude("5", "4", 5, "assistant", use("b", "Task", prompt="Find x."), piece("m1", 30)),
    claude("6", None, 6, "user", "Find x.", isSidechain=True),
    claude("7", "6", 7, "assistant", text("In src."), piece("m2", 7), isSidechain=True),
    claude("8", "5", 8, "user", result("b", text("In src.")), toolUseResult={"usage": {"output_tokens": 7}}),
    claude("9", "8", 9, "assistant", text("Fixed."), piece("m3", 3)),
    claude("10", "9", 20, "user", "<command-name>/cost</command-name>"),
    claude("11", "10", 21, "user", "Again."),
    claude("12", "11", 22, "user", text("[Request interrupted by user]")),
    claude("13", "12", 23, "user", "Once more."),
    claude(
        "14", "13", 24, "assistant", text("API Error: 529"), {"model": "<synthetic>"}, isApiErrorMessage=True
    ),
]


def codex(line, second=0, **payload):
    return {"timestamp": at(second), "type": line, "payload": payload}


def says(role, words, second=0):
    content = [{"type": "output_text" if role == "assistant" else "input_text", "text": words}]
    return codex("response_item", second, type="message", role=role, content=content)


def tokens(last, total, second=0):
    def usage(count):
        return {"input_tokens": count, "cached_input_tokens": count // 2, "output_tokens": count // 10}

    info = {"last_token_usage": usage(last), "total_token_usage": usage(total)}
    return codex("event_msg", second, type="token_count", info=info)


def shell(call_id, command, second=0):
    arguments = json.dumps({"cmd": command})
    return codex(
        "response_item", second, type="function_call", name="sh", call_id=call_id, arguments=arguments
    )


def printed(call_id, output, second=0):
    return codex("response_item", second, type="function_call_output", call_id=call_id, output=output)


CODEX = [
    codex("session_meta", id="t", model_provider="openai", base_instructions={"text": "Code."}),
    says("user", "<environment_context>\n<cwd>/x</cwd></environment_context>"),
    codex("event_msg", type="task_started", turn_id="turn-1"),
    codex("turn_context", model="gpt-5"),
    says("user", "Test it.", 1),
    codex("event_msg", 1, type="user_message", message="Test it."),
    codex("response_item", 2, type="reasoning", summary=[]),
    shell("a", "ls", 2),
    shell("b", "make", 2),
    tokens(100, 100, 2),
    printed("a", "Chunk ID: 1f\nWall time: 0.1 seconds\nProcess exited with code 0\nOutput:\nx.c\n", 3),
    printed("b", json.dumps({"output": "No rule", "metadata": {"exit_code": 2, "duration_seconds": 0.5}}), 4),
    tokens(100, 100, 4),
    says("assistant", "It fails.", 5),
    tokens(200, 300, 5),
    codex("event_msg", 6, type="task_complete", turn_id="turn-1"),
    codex("event_msg", 7, type="task_started", turn_id="turn-2"),
    codex("event_msg", 7, type="user_message", message="Fix it."),
    says("user", "Fix it.", 7),
    codex("event_msg", 8, type="turn_aborted", reason="interrupted"),
]


def function(call_id, name, **given):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(given)}}


def action(number, name, calls=None, call_id="", source="agent", **args):
    event = {"id": number, "timestamp": at(number), "source": source, "action": name, "args": args}
    if calls:
        usage = {"prompt_tokens": 100, "completion_tokens": 10}
        choices = [{"message": {"tool_calls": calls}}]
        response = {"id": calls[0]["id"], "model": "m", "usage": usage, "choices": choices}
        event["tool_call_metadata"] = {"tool_call_id": call_id, "model_response": response}
    return event


def observation(number, name, cause, content, **extras):
    event = {"id": number, "timestamp": at(number), "source": "agent", "observation": name}
    return {**event, "cause": cause, "content": content, "extras": extras}


BOTH = [function("a", "execute_bash", command="ls"), function("b", "execute_bash", command="make")]
OPENHANDS = [
    action(0, "system", content="Code."),
    action(1, "message", source="user", content="Build it."),
    action(2, "run", BOTH, "a", command="ls", thought="Looking."),
    observation(3, "run", 2, "x.c", metadata={"exit_code": 0}),
    action(4, "run", BOTH, "b", command="make"),
    observation(5, "run", 4, "No rule", metadata={"exit_code": 2}),
    action(6, "delegate", [function("c", "browse", task="Docs")], "c", agent="Browser"),
    action(7, "finish", [function("d", "finish")], "d", final_thought="Use cc."),
    observation(8, "delegate", None, "Use cc."),
    {
        **action(9, "message", content="Shall I?"),
        "llm_metrics": {"accumulated_token_usage": {"prompt_tokens": 350, "completion_tokens": 35}},
    },
]
for _number, _count in ((2, 1), (4, 1), (6, 2), (7, 3)):
    _totals = {"prompt_tokens": 100 * _count, "completion_tokens": 10 * _count}
    OPENHANDS[_number]["llm_metrics"] = {"accumulated_token_usage": _totals}


def sdk(number, kind, source="agent", **fields):
    return {"id": str(number), "timestamp": at(number), "source": source, "kind": kind, **fields}


def sdk_action(number, call_id, name, response, **given):
    call = {"id": call_id, "name": name, "arguments": json.dumps(given), "origin": "completion"}
    named = {"tool_name": name, "tool_call_id": call_id, "llm_response_id": response}
    return sdk(number, "ActionEvent", thought=[], action=given, tool_call=call, **named)


OPENHANDS_SDK = [
    sdk(0, "SystemPromptEvent", system_prompt=text("Code.")[0]),
    sdk(1, "MessageEvent", "user", llm_message={"role": "user", "content": text("Build it.")}),
    sdk_action(2, "a", "terminal", "r1", command="ls"),
    sdk_action(3, "b", "terminal", "r1", command="rm x"),
    sdk(4, "ObservationEvent", "environment", tool_call_id="a", observation={"content": text("x.c")}),
    sdk(5, "UserRejectObservation", "environment", tool_call_id="b", rejection_reason="No."),
    sdk_action(6, "c", "finish", "r2", message="Done."),
    sdk(7, "ObservationEvent", "environment", tool_name="finish", tool_call_id="c", observation={}),
]

RESPONSE = {"id": "r", "model": "m", "usage": {"prompt_tokens": 100, "completion_tokens": 10}}
MINI_SWE_AGENT = {
    "trajectory_format": "mini-swe-agent-1.1",
    "info": {"exit_status": "Submitted", "model_stats": {"instance_cost": 0.75}},
    "messages": [
        {"role": "system", "content": "Code."},
        {"role": "user", "content": "Fix it."},
        {
            "role": "assistant",
            "content": "Building.",
            "tool_calls": [function("a", "bash", command="make")],
            "extra": {"response": RESPONSE, "cost": 0.25, "timestamp": 1772355600.5},
        },
        {
            "role": "tool",
            "tool_call_id": "a",
            "content": "<returncode>2</returncode>",
            "extra": {"raw_output": "No rule", "returncode": 2, "timestamp": 1772355602.5},
        },
        {
            "role": "user",
            "content": "Call a tool.",
            "extra": {"interrupt_type": "FormatError", "response": RESPONSE, "cost": 0.25},
        },
        {
            "role": "assistant",
            "content": "Submitting.",
            "extra": {"actions": [{"command": "submit"}], "response": RESPONSE, "cost": 0.25},
        },
        {"role": "exit", "content": "diff", "extra": {"exit_status": "Submitted"}},
    ],
}


def trajectory(name, *steps, **more):
    return {
        "schema_version": "ATIF-v1.7",
        "trajectory_id": name,
        "agent": {"model_name": "m"},
        "steps": list(steps),
        **more,
    }


METRICS = {"prompt_tokens": 100, "completion_tokens": 10, "cached_tokens": 40}
ATIF = trajectory(
    "main",
    {"source": "agent", "message": "Earlier.", "metrics": METRICS, "is_copied_context": True},
    {"source": "user", "message": "Fix it.", "timestamp": at(1)},
    {
        "source": "agent",
        "message": "Asking.",
        "metrics": METRICS,
        "tool_calls": [
            {"tool_call_id": "a", "function_name": "ls", "arguments": {}},
            {"tool_call_id": "b", "function_name": "delegate", "arguments": {"task": "Find x."}},
        ],
        "observation": {
            "results": [
                {
                    "source_call_id": "b",
                    "content": "In src.",
                    "subagent_trajectory_ref": [{"trajectory_id": "sub"}],
                },
                {"source_call_id": "a", "content": "Denied", "extra": {"is_error": True}},
            ]
        },
    },
    subagent_trajectories=[trajectory("sub", {"source": "agent", "message": "In src.", "metrics": METRICS})],
    final_metrics={"total_prompt_tokens": 200, "total_completion_tokens": 20},
)


def event(kind, **fields):
    return {"type": kind, **fields}


ASKED = {"id": "u", "role": "user", "content": "Pay."}
AG_UI = [
    event("RUN_STARTED", threadId="t", runId="r1", input={"state": {"paid": 0}, "messages": [ASKED]}),
    event("TOOL_CALL_CHUNK", toolCallId="a", toolCallName="look", delta='{"at":'),
    event("TOOL_CALL_CHUNK", delta=" 1}"),
    event("TOOL_CALL_CHUNK", toolCallId="b", toolCallName="pay", delta='{"sum": 5}'),
    event("TOOL_CALL_RESULT", toolCallId="a", content="Seen"),
    event("SUBAGENT_STARTED", subagentRunId="sub", name="checker"),
    event("TEXT_MESSAGE_CHUNK", subagentRunId="sub", messageId="m0", delta="Fine."),
    event("SUBAGENT_FINISHED", subagentRunId="sub"),
    event(
        "RUN_FINISHED",
        outcome={"type": "interrupt", "interrupts": [{"id": "b", "reason": "confirm", "message": "5?"}]},
    ),
    event(
        "RUN_STARTED",
        threadId="t",
        runId="r2",
        input={"messages": [ASKED], "resume": [{"interruptId": "b", "payload": True}]},
    ),
    event("TOOL_CALL_RESULT", toolCallId="b", content="Paid"),
    event("STATE_DELTA", delta=[{"op": "replace", "path": "/paid", "value": 5}], timestamp=1772355600000),
    event("TEXT_MESSAGE_START", messageId="m1"),
    event("TEXT_MESSAGE_CONTENT", messageId="m1", delta="Done."),
    event("TEXT_MESSAGE_END", messageId="m1"),
    event(
        "MESSAGES_SNAPSHOT",
        messages=[
            ASKED,
            {"id": "x", "role": "assistant", "content": "Done.", "toolCalls": [function("b", "pay", sum=5)]},
        ],
    ),
    event("RUN_FINISHED", usage=[{"model": "m", "inputTokens": 100, "outputTokens": 10}]),
    event("RUN_STARTED", threadId="t", runId="r3"),
    event("RUN_ERROR", message="Too many requests", code="429"),
]

CHAT = [
    {"role": "system", "content": "Help."},
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "tool_calls": [function("0", "weather", city=city) for city in ("Oslo", "Rome")]},
    {"role": "tool", "tool_call_id": "0", "content": "Snow"},
    {"role": "tool", "tool_call_id": "0", "content": "Sun"},
    {"role": "assistant", "content": "Mixed."},
    {"role": "assistant", "content": "Anything else?"},
    {"role": "user", "content": "No."},
]

RESPONSES = [
    {"role": "user", "content": "News?"},
    {"type": "reasoning", "summary": []},
    {"type": "web_search_call", "id": "w", "status": "completed", "action": {"query": "news"}},
    {"type": "mcp_call", "id": "p", "name": "wire", "arguments": "{}", "error": "Refused"},
    {"type": "custom_tool_call", "call_id": "c", "name": "sql", "input": "SELECT 1"},
    {"type": "custom_tool_call_output", "call_id": "c", "output": "1"},
    {
        "object": "response",
        "id": "resp_1",
        "model": "gpt-5",
        "usage": {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 40}, "output_tokens": 10},
        "output": [
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "None."}]}
        ],
    },
]

PYDANTIC_AI = [
    {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": "Roll.", "timestamp": at(0)}]},
    {
        "kind": "response",
        "model_name": "m",
        "timestamp": at(1),
        "usage": {"request_tokens": 100, "response_tokens": 10},
        "parts": [{"part_kind": "tool-call", "tool_name": "roll", "args": "{}", "tool_call_id": "a"}],
    },
    {
        "kind": "request",
        "parts": [
            {
                "part_kind": "retry-prompt",
                "tool_name": "roll",
                "tool_call_id": "a",
                "content": "Sides?",
                "timestamp": at(2),
            }
        ],
    },
    {
        "kind": "response",
        "model_name": "m",
        "timestamp": at(3),
        "parts": [{"part_kind": "text", "content": "No."}],
    },
]

ADK = {
    "id": "s",
    "appName": "shop",
    "state": {"a/b": 1},
    "events": [
        {"author": "user", "invocationId": "i", "content": {"role": "user", "parts": [{"text": "Go."}]}},
        {
            "author": "a",
            "content": {"role": "model", "parts": [{"functionCall": {"name": "go", "args": {"toCity": 1}}}]},
        },
        {
            "author": "a",
            "content": {
                "role": "user",
                "parts": [{"functionResponse": {"name": "go", "response": {"ok": 1}}}],
            },
            "actions": {"stateDelta": {"a/b": 1}},
        },
        {
            "author": "a",
            "errorCode": "SAFETY",
            "usageMetadata": {"promptTokenCount": 100},
            "timestamp": 1772355600.5,
        },
    ],
}

# Those that a program adds lines to, as it goes.
GROWING = {
    "claude-code": CLAUDE_CODE,
    "codex": CODEX,
    "openhands": OPENHANDS,
    "openhands sdk": OPENHANDS_SDK,
    "ag-ui": AG_UI,
    "chat": CHAT,
    "openai-responses": RESPONSES,
    "pydantic-ai": PYDANTIC_AI,
}
DOCUMENTS = {"mini-swe-agent": MINI_SWE_AGENT, "atif": ATIF, "adk": ADK}
