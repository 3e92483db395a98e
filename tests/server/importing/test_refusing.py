"""Events are never taken for states, and states are not taken for events."""

import pytest

from statelog_server.ingest.importing.formats import Format
from tests.server.importing.reading import Imported, lines

HELLO = {"role": "user", "content": "Hi."}
UNKNOWN = {
    "wrapped messages": [{"type": "session", "id": "s"}, {"type": "message", "message": HELLO}],
    "LangChain": [{"type": "human", "data": {"content": "Hi."}}],
    "ShareGPT": [{"conversations": [{"from": "human", "value": "Hi."}]}],
    "Gemini": [{"role": "user", "parts": [{"text": "Hi."}]}],
    "completions": [{"object": "chat.completion", "choices": [{"message": HELLO}]}],
    "calls": [{"ts": 1772355600, "tool": "search", "args": {}}],
    "calls with a state": [{"agent": "a", "state": "busy", "tool": "search", "args": {}}],
    "named events": [{"event": "on_chain_start", "data": {}}],
    "typed events": [{"type": "thread.started"}, {"type": "turn.failed"}],
    "events of several kinds": [{"type": "click", "x": 1}, {"type": "scroll", "by": 2}],
    "spans": [{"name": "chat", "span_id": "1"}],
    "messages after many states": [*({"n": number} for number in range(200)), {"n": 0, "history": [HELLO]}],
    "Bedrock": [HELLO, {"role": "assistant", "content": [{"toolUse": {"name": "search", "input": {}}}]}],
    "Vercel": [HELLO, {"role": "assistant", "content": [{"type": "tool-call", "toolName": "search"}]}],
    "a call without a name": [HELLO, {"role": "assistant", "tool_calls": [{"id": "c", "what": "search"}]}],
    "an item of a new kind": [HELLO, {"type": "teleport_call", "call_id": "c"}],
}


@pytest.mark.parametrize("save", [lines, list])
@pytest.mark.parametrize("name", UNKNOWN)
def test_a_shape_that_is_not_known_is_refused_whole(name, save):
    found = Imported(save(UNKNOWN[name]))
    [problem] = found.problems
    assert ("--format" in problem, found.tips, found.outcome.format) == (True, {}, None)


@pytest.mark.parametrize("name", UNKNOWN)
def test_the_user_may_insist_on_states(name):
    found = Imported(lines(UNKNOWN[name]), format=Format.states)
    assert (found.problems, found.state("stem")) == ([], UNKNOWN[name][-1])


@pytest.mark.parametrize(
    "states",
    [
        [{"type": "loan", "time": 1772355600, "step": 1}, {"type": "loan", "time": 1772355601, "risk": 0.2}],
        [{"role": "admin", "name": "a"}, {"role": "user", "name": "a"}],
        [{"tool_calls": 3, "messages": [], "tools": ["search"]}],
        [{"action": "left", "x": 1}, {"action": "right", "x": 2}],
        [{"messages": ["Saved."], "events": 4, "source": "user"}],
    ],
)
def test_plain_states_import_by_themselves(states):
    found = Imported(lines(states))
    assert (found.problems, found.outcome.format, found.state("stem")) == ([], "states", states[-1])
