"""Importing a file again after it has grown adds only its new part, wherever it was cut."""

import pytest

from tests.server.importing import samples
from tests.server.importing.reading import Imported, lines
from tests.support import shared


def summary(found):
    """A reply that was cut in two keeps its first text, and gets a further row for its other tokens."""
    agents = sorted(found.tips)
    calls = [row for name in agents for row in found.story(name) if row[0] != "llm_call"]
    return calls, found.tokens(), [(found.runs(name), found.state(name)) for name in agents]


def check_each_cut(beginnings):
    whole = Imported(beginnings[-1])
    bit_by_bit = Imported()
    for beginning in beginnings:
        bit_by_bit.add(beginning)
        in_two = Imported(beginning)
        in_two.add(beginnings[-1])
        assert summary(in_two) == summary(whole)
        assert in_two.add(beginnings[-1]) == in_two.add(beginning) == 0
    assert summary(bit_by_bit) == summary(whole)
    assert bit_by_bit.add(beginnings[-1]) == 0


@pytest.mark.parametrize("save", [lines, list])
@pytest.mark.parametrize("name", samples.GROWING)
def test_a_file_of_events(name, save):
    items = samples.GROWING[name]
    check_each_cut([save(items[:end]) for end in range(1, len(items) + 1)])


@pytest.mark.parametrize(
    ("name", "key"), [("mini-swe-agent", "messages"), ("atif", "steps"), ("adk", "events")]
)
def test_a_document_that_is_saved_after_each_step(name, key):
    whole = samples.DOCUMENTS[name]
    unfinished = (
        {**whole, "info": {}, "subagent_trajectories": []} if name != "adk" else {**whole, "state": {}}
    )
    unfinished = {field: unfinished[field] for field in whole}
    first = 3 if name == "mini-swe-agent" else 1
    check_each_cut([*({**unfinished, key: whole[key][:end]} for end in range(first, len(whole[key]))), whole])


def test_a_line_that_is_half_written():
    content = lines(samples.CODEX)
    found = Imported(content[: len(content) // 2])
    assert "Not JSON" in found.problems[0]
    found.add(content)
    assert found.story() == Imported(content).story()


def test_a_recorded_claude_code_session():
    recorded = shared.data("imports/claude-code/viewer-session.jsonl").read_bytes().splitlines(keepends=True)
    check_each_cut([b"".join(recorded[:end]) for end in (*range(3, len(recorded), 7), len(recorded))])
