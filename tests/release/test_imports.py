"""Importing a file again adds nothing only if it makes the very records that the first release made.

States and changes always do. The other formats are read more richly now, except where the server has what the
first release made of the file.
"""

import json
import random
from pathlib import Path

import pytest

import statelog
from tests.server.importing import samples
from tests.server.importing.reading import lines as as_lines
from tests.server.test_import import imported
from tests.support import shared
from tests.support.release import TODAY

IMPORTED = Path(__file__).with_name("imported.py")

pytestmark = pytest.mark.timeout(900)


def lists():
    chance, numbers = random.Random(1), list(range(1500))
    yield [{"id": number} for number in numbers]
    yield [{"id": number if number % 2 else -number} for number in numbers]
    yield [{"id": number} for number in numbers[::3]]
    yield [{"id": number} for number in chance.sample(numbers, 1000)]
    for kinds in (3, 40, 400):
        items = [[chance.randrange(kinds)] for _ in range(600)]
        for _ in range(3):
            items = [item for old in items for item in chance.choices([[old], [], [old, [0]]], [8, 1, 1])[0]]
            yield items


def test_large_lists_and_times_that_go_back(release, tmp_path):
    years = [2020, 2200, 2021, 2019]
    lines = (
        json.dumps({"agent": "a", "state": {"items": items}, "time": f"{years[place % 4]}-01-01T00:00:00Z"})
        for place, items in enumerate(lists())
    )
    (file := tmp_path / "lists.jsonl").write_text("\n".join(lines))
    then = release.run(IMPORTED, file)
    assert then[str(file)][0] == 13
    assert TODAY.run(IMPORTED, file) == then


def test_recorded_runs(release, tmp_path):
    runs = shared.recorded_runs()
    with (file := tmp_path / "runs.jsonl").open("w") as lines:
        for number, run in enumerate(list(runs.runs())[::10]):
            for state in (runs.initial_state(run), *(step.state for step in runs.steps(run))):
                print(json.dumps({"agent": f"run-{number}", "state": state}), file=lines)
    then = release.run(IMPORTED, file)
    assert then[str(file)][0] > 500
    assert TODAY.run(IMPORTED, file) == then


def import_as(release, server, *arguments):
    return json.loads(release.cli("import", *arguments, "--url", server.url, "--json").stdout)


def test_what_the_first_release_imported_is_not_added_again(release, server, tmp_path):
    (folder := tmp_path / "files").mkdir()
    for name, items in samples.GROWING.items():
        (folder / f"{name}.jsonl").write_bytes(as_lines(items))
    for name, document in samples.DOCUMENTS.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    changes = [{"state": {"n": 0}}, {"state": {"n": 1}, "cause": {"kind": "tool_call", "output": 1}}]
    (folder / "changes.jsonl").write_bytes(as_lines(changes))
    stored = import_as(release, server, folder)["agents"]
    # The first release stored nothing of the AG-UI events, so their agents are new.
    heads = f"SELECT agent_id, hash FROM agents WHERE agent_id IN {tuple(stored)} ORDER BY agent_id"
    history = statelog.History(server.url)
    before = history.sql(heads)
    again = json.loads(server.cli("import", folder, "--json").stdout)
    assert set(again["agents"]) - set(stored) == {"t", "t/sub"}
    assert (history.sql(heads), len(before)) == (before, 11)
    assert not any("another history" in problem for problem in again["problems"])
    assert history.sql("SELECT count() AS n FROM branches") == [{"n": 0}]

    # A transcript goes on as it began, beside a new one. Events that were taken for states do not.
    chats = [{"id": "old", "messages": samples.CHAT[:4]}]
    (file := tmp_path / "chats.jsonl").write_bytes(as_lines(chats))
    first = import_as(release, server, file)
    file.write_bytes(as_lines([{"id": name, "messages": samples.CHAT} for name in ("new", "old")]))
    assert imported(server, file)["known"] == first["added"]
    assert history.state("old")["messages"] == history.state("new")["messages"] == samples.CHAT
    assert history.sql("SELECT DISTINCT agent_id FROM runs WHERE agent_id IN ('old', 'new')") == [
        {"agent_id": "new"}
    ]
    assert imported(server, file)["added"] == 0
    (file := folder / "codex.jsonl").write_bytes(as_lines([*samples.CODEX, samples.says("user", "More.")]))
    grown = imported(server, file, status=1)
    assert (grown["added"], "--prefix" in grown["problems"][0]) == (0, True)
    assert imported(server, file, "--prefix", "again/")["agents"] == ["again/t"]


def test_public_files_that_the_first_release_imported(release, server):
    folders = [
        shared.data(name) for name in ("originals/swe-agent", "originals/tau-bench", "ag-ui", "imports/tau2")
    ]
    first = import_as(release, server, *folders)
    again = imported(server, *folders, status=1)
    assert (again["added"], again["known"], again["problems"]) == (0, first["added"], first["problems"])
