"""The store's quick ways of placing a record give the main line that the whole history gives."""

import random

import pytest

from statelog_history.integrity.derived import line_differences
from statelog_sinks.clickhouse import divergences
from tests.support.audited import counting
from tests.support.chains import stray
from tests.support.stores import put, reopened


def next_records(lines, chance):
    """Mostly one more record on some line; at times a rival, a resolve, a stray, a loss or a repeat."""
    line, event = chance.choice(lines), chance.random()
    if event < 0.1:
        lines.append(line := line.branch(chance.randrange(len(line.records)), f"w{len(lines) + 1}"))
    elif event < 0.15:
        return [stray(line, len(line.records) + chance.choice([2, 5, 10**9]), chance.choice(["w1", "x"]))]
    elif event < 0.25:
        return [chance.choice(line.records)]
    elif event < 0.3:
        line.add({"n": "lost"})
    return line.add({"n": chance.random()}, kind="resolve" if event > 0.96 else "mutate").records[-1:]


@pytest.mark.parametrize("seed", range(3))
def test_batch_by_batch_the_table_says_what_the_whole_history_does(chdb_store, seed):
    chance = random.Random(seed)
    agents = {f"agent-{number}": [counting(f"agent-{number}", 1)] for number in range(12)}
    put(chdb_store, *(lines[0] for lines in agents.values()))
    for _ in range(25):
        batch = [next_records(lines, chance) for lines in agents.values() for _ in range(chance.randrange(3))]
        put(chdb_store, *batch)
        assert line_differences(chdb_store.engine, None, list(agents)) == set()
    assert chdb_store.engine.rows("SELECT count() > 0 FROM branch_growth") == [[1]]


def test_an_agent_that_has_diverged_writes_on_either_line_without_its_history_being_read(store, monkeypatch):
    main = counting("a", 50)
    branch = main.branch(40).add({"n": -1})
    put(store, main, branch)
    read, stored_lines = [], divergences.stored_lines
    monkeypatch.setattr(divergences, "stored_lines", lambda *given: read.append(1) or stored_lines(*given))
    put(store, branch.add({"n": -2}).records[-1:])
    for number in range(10):
        put(store, main.add({"n": -number}).records[-1:], branch.add({"n": 0.5}).add({"n": 1.5}).records[-2:])
    assert read == []
    assert store.engine.rows("SELECT (SELECT count() FROM mutations), (SELECT count() FROM branches)") == [
        [61, 22]
    ]

    # What another process has settled since makes the remembered tips worthless.
    with reopened(store) as server:
        server.settle(["a"])
    put(store, branch.add({"n": 2.5}).records[-1:])
    assert store.engine.rows("SELECT count() FROM branches") == [[23]]
