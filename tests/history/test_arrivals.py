"""A read takes several queries, and records go on arriving between them."""

from contextlib import suppress

import pytest

from statelog_history.reader import Reader
from statelog_schemas.errors import NotFound
from tests.support.chains import Chain
from tests.support.stores import put, reopened


@pytest.mark.parametrize("version", [0, 1])
def test_a_record_that_arrives_during_a_read_is_not_taken_for_a_lost_one(version, chdb_store, monkeypatch):
    raw, arriving, states = chdb_store.engine.raw, [], []

    def raw_then_arrival(*arguments):
        result = raw(*arguments)
        if arriving and (records := arriving.pop()):
            put(writer, records)
        return result

    monkeypatch.setattr(chdb_store.engine, "raw", raw_then_arrival)
    with reopened(chdb_store) as writer:
        for queries_before in range(6):
            records = Chain(f"a{queries_before}", {"n": 0}).add({"n": 1}).records
            if version:
                put(writer, records[:version])
            arriving[:] = [records[version:], *[None] * queries_before]
            with suppress(NotFound):
                states.append(Reader(chdb_store).head(records[0].agent_id, version).state)
    assert len(states) > 1
    assert all(state == {"n": version} for state in states)
