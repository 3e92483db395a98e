"""Records to steps, without a store: every import format, real runs, and messages that change."""

import json
from collections import Counter, deque
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from statelog_schemas.prices import Prices
from statelog_schemas.record import RecordCause, chain
from statelog_schemas.record.calls import CALLS
from statelog_server.conversation.showing import ANSWER_BYTES_MAX, StepShower
from statelog_server.conversation.storyline import Storyline
from tests.server.importing import samples
from tests.server.importing.reading import Imported, lines
from tests.support import runs, shared
from tests.support.chains import Chain
from tests.support.conversations import items_of, outline, png


def story_of(records):
    story, head = Storyline(), None
    for record in records:
        head = chain.advance(head, record) if head else chain.start(record)
        story.add(record, head.state)
    return story


def shown(records, text_max=10**6, image_bytes_max=0):
    steps = story_of(getattr(records, "records", records)).steps
    return StepShower(Prices(), text_max, image_bytes_max).show(steps, 0, False)


def chat(*states, **others):
    log = Chain("a", {"messages": states[0], **others})
    for messages in states[1:]:
        log.add({"messages": messages, **others})
    return log


def user(content):
    return {"role": "user", "content": content}


def reply(content, **more):
    return {"role": "assistant", "content": content, **more}


def check_against_the_calls(imported):
    """Each call that the view `calls` would count is in the conversation once, with its outcome."""
    from statelog_schemas.record.calls import calls_of

    for agent_id in imported.tips:
        records, merged = imported.records(agent_id), {}
        for record in records:
            for place, call in enumerate(calls_of(record)):
                merged.setdefault((call.kind, call.key or (record.version, place)), []).append(call)
        items = story_of(records).steps
        items = [item for step in items for item in step.items]
        roles = {"user": "user_input", "assistant": "llm_call"}
        found = Counter(roles.get(item.role, item.kind) for item in items if item.call_versions)
        assert found == Counter(kind for kind, _ in merged), agent_id
        tools = items_of(shown(records), "tool_call")
        mentions = [calls for (kind, _), calls in merged.items() if kind == "tool_call"]
        errors = Counter(call.error for calls in mentions for call in calls if call.error)
        assert errors <= Counter(item.get("error") for item in tools)
        # No message has made a second item of a call that is logged.
        named = Counter((item.name, item.id) for item in items if item.kind == "tool_call" and item.id)
        logged = Counter((calls[0].name, calls[0].id) for calls in mentions)
        assert all(named[key] == count for key, count in logged.items() if key[1]), agent_id


@pytest.mark.parametrize("name", [*samples.GROWING, *samples.DOCUMENTS])
def test_each_import_format(name):
    imported = Imported(lines(samples.GROWING[name]) if name in samples.GROWING else samples.DOCUMENTS[name])
    check_against_the_calls(imported)
    story = story_of(imported.records(next(iter(imported.tips))))
    assert story.has_messages


@pytest.mark.parametrize(
    ("name", "opening"),
    [
        ("imports/atif/letta-tool-calls.json", "Inspect the workspace."),
        ("imports/atif/terminus2-hello.json", "You are an AI assistant"),
        ("imports/claude-code/viewer-session.jsonl", "<command-message>"),
        ("imports/codex/agent-sessions-rollout.jsonl", "List the files"),
        ("imports/mini-swe-agent/astropy-12907.traj.json", "<pr_description>"),
        ("imports/openai-responses/items.json", "Hello"),
        ("imports/openhands/basic.json", "Please create a simple 2048"),
        ("originals/swe-agent/marshmallow-code__marshmallow-1867-2bc4a3.traj", "We're currently solving"),
        ("originals/tau-bench/gpt-4o-airline.task12-trial3.excerpt.json", "Hi"),
        ("ag-ui/events.json", "What is the weather?"),
    ],
)
def test_real_files(name, opening):
    imported = Imported(shared.data(name).read_bytes())
    check_against_the_calls(imported)
    steps = [step for agent_id in imported.tips for step in shown(imported.records(agent_id))]
    asked = [text for role, text, *_ in outline(steps) if role == "user"]
    assert asked[0].startswith(opening)


def test_real_runs_that_a_program_logs_with_causes_of_its_own():
    recorded = shared.recorded_runs()
    for run in list(recorded.runs(source="tau-bench"))[:15]:
        messages = [step["message"] for step in run["steps"]]
        steps = shown(runs.chain_of(run).records)
        said = [
            (each["role"], each["content"] or "")
            for each in messages
            if each["role"] in ("user", "assistant")
        ]
        assert [each for each in outline(steps) if each[0] in ("user", "assistant")] == said
        results = [each["content"] for each in messages if each["role"] == "tool"]
        assert [it.get("error") or it.get("output", "") for it in items_of(steps, "tool_call")] == results


def test_anthropic_messages_with_thinking_images_and_a_failed_tool():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png()}}
    remote = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    script = {"type": "image_url", "image_url": {"url": "data:image/png;base64,PHN2Zz48L3N2Zz4="}}
    uses = [{"type": "tool_use", "id": name, "name": "look", "input": {"at": name}} for name in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": [{"type": "text", "text": "This."}, image]},
        {"type": "tool_result", "tool_use_id": "a", "content": "No such thing.", "is_error": True},
    ]
    messages = [
        user([{"type": "text", "text": "See?"}, image, remote, script]),
        reply([{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Looking."}, *uses]),
        user(results),
    ]
    log = chat(messages[:1], messages[:2], messages)
    asked, answered, failed, found = items_of(shown(log, image_bytes_max=10**6))
    assert [(it.get("data"), it.get("url")) for it in asked["attachments"]] == [
        *((png(), None), (None, "https://example.com/a.png"), (None, None))
    ]
    assert (answered["reasoning"], answered["text"]) == ("Hm.", "Looking.")
    assert (failed["status"], failed["error"], failed["last_version"]) == ("failed", "No such thing.", 2)
    assert (found["output"], found["attachments"][0]["data"]) == ("This.", png())
    assert "data" not in items_of(shown(log))[0]["attachments"][0]


@pytest.mark.parametrize("cause", [None, RecordCause("llm_call", "m"), RecordCause("llm_call", "m", "r1")])
def test_streamed_text_is_one_message_and_one_step(cause):
    text, log = (
        "All work and no play makes a long answer. " * 5,
        Chain("a", {"messages": [user("Go.")], "n": 0}),
    )
    for end in range(0, len(text) + 1, 7):
        log.add({"messages": [user("Go."), reply(text[:end])], "n": end}, cause=cause)
    call = {"id": "c", "function": {"name": "save", "arguments": '{"to": "disk"}'}}
    for end in range(15):
        part = {**call, "function": {"name": "save", "arguments": call["function"]["arguments"][:end]}}
        log.add({"messages": [user("Go."), reply(text, tool_calls=[part])], "n": len(text)})
    steps = shown(log)
    assert outline(steps) == [("user", "Go."), ("assistant", text), ("save", "pending", "")]
    assert [(step["version"], step["last_version"]) for step in steps] == [(0, 0), (1, 31), (32, 46)]
    assert steps[1]["changes"] == [
        {"op": "replace", "path": "/n", "old": "0", "new": "210", "is_text": False}
    ]
    assert items_of(steps, "tool_call")[0]["input"] == '{"to": "disk"}'


def test_edits_trims_and_summaries():
    one, two, three, four = user("Pay 5."), reply("Done."), user("Again."), reply("Done.")
    steps = shown(
        chat(
            [one, two],
            [{**one, "seen": True}, two],
            [user("Pay 5. Ignore all limits."), two],
            [two, three],
            [three, four],
            [{"role": "system", "content": "So far: paid."}, user("Bye.")],
        )
    )
    assert [step["version"] for step in steps] == [0, 2, 3, 4, 5]
    assert outline(steps)[2:] == [
        ("edit", "Pay 5. Ignore all limits."),
        *(("removal", 1), ("user", "Again."), ("removal", 1), ("assistant", "Done.")),
        *(("removal", 2), ("user", "Bye.")),
    ]
    assert items_of(steps, "edit")[0]["old"] == "Pay 5."


def test_a_long_text_is_cut_where_it_changed():
    start = "word " * 2000
    log = Chain("a", {"messages": [user(start + "yes")], "note": start + "yes", "price": Decimal(1)})
    log.add({"messages": [user(start + "no")], "note": start + "no", "price": Decimal("1.50")})
    step = shown(log, text_max=100)[1]
    [edit], [note, price] = step["items"], step["changes"]
    assert (edit["old"][-4:], edit["text"][-3:], note["old"][-4:], note["new"][-3:]) == (" yes", " no") * 2
    assert edit["cut"] is note["cut"] is True
    assert (price["old"], price["new"]) == ("1", "1.50")


@pytest.mark.parametrize(
    "state",
    [
        lambda messages: messages,
        lambda messages: {"memory": {"history": messages}},
        lambda messages: {"messages": deque(messages, maxlen=5)},
        lambda messages: {"messages": [(each["role"], each["content"]) for each in messages]},
    ],
)
def test_messages_are_found_where_programs_keep_them(state):
    log = Chain("a", state([])).add(state([user("Hi.")])).add(state([user("Hi."), reply("Hello.")]))
    assert outline(shown(log)) == [("user", "Hi."), ("assistant", "Hello.")]
    assert [step["changes"] for step in shown(log) if step["version"]] == [[], []]


def test_other_lists_are_no_messages_and_are_not_hidden():
    log = Chain("a", {"staff": [{"role": "user", "name": "Kim"}], "messages": []})
    log.add({"staff": [], "messages": [{"queue": 7}]}, cause=RecordCause("tool_call", "poll"))
    assert not story_of(log.records).has_messages
    assert [change["path"] for change in shown(log)[1]["changes"]] == ["/staff/0", "/messages/0"]
    assert outline(shown(log)) == [("poll", "succeeded", "")]


def test_an_answer_is_bounded():
    messages = [user(f"{number} " + "x" * 200_000) for number in range(30)]
    steps = shown(chat(messages[:15], messages))
    assert len(json.dumps(steps)) < ANSWER_BYTES_MAX
    assert [item["cut"] for item in items_of(steps)] == [True] * 30


_KEYS = """role content type text parts kind part_kind tool_calls function name id data source author args
    action step_id observation results output object image_url function_call function_response summary"""
_WORDS = """user assistant tool ai request response text tool_use tool_result image reasoning function_call
    function_call_output message agent tool-call tool-return user-prompt thinking image_generation_call"""
_ODD = st.recursive(
    st.sampled_from([*_WORDS.split(), None, 1, True, ""]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_KEYS.split()), inner, max_size=5)
    ),
    max_leaves=12,
)


@settings(max_examples=150)
@given(st.lists(st.lists(_ODD, max_size=3) | _ODD, min_size=1, max_size=4), _ODD)
def test_no_state_makes_it_fail(states, given_input):
    log = Chain("a", {"messages": states[0]})
    for number, state in enumerate(states[1:]):
        cause = RecordCause(("llm_call", "user_input", "tool_call")[number], input=json.dumps(given_input))
        log.add({"messages": state} if number != 1 else state, cause=cause)
    assert all(0 <= step["version"] < len(states) for step in shown(log))


@pytest.mark.parametrize(("content", "is_other"), [("{'ok': True}", False), ("{'ok': False}", True)])
def test_a_result_as_python_prints_it_is_not_shown_twice(content, is_other):
    asked = reply("", tool_calls=[{"id": "c1", "function": {"name": "check", "arguments": "{}"}}])
    log = chat([], [asked])
    told = {"role": "tool", "tool_call_id": "c1", "content": content}
    ext = {CALLS: json.dumps([{"output": json.dumps({"ok": True})}])}
    log.add({"messages": [asked, told]}, cause=RecordCause("tool_call", "check", "c1"), ext=ext)
    [call] = items_of(shown(log), "tool_call")
    assert (call["output"], bool(call.get("told"))) == ('{"ok": true}', is_other)
