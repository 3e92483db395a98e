"""Importing a file again adds nothing only if it makes the very records that the first release made."""

import json
import random
from pathlib import Path

import pytest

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
