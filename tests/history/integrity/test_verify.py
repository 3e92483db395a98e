import pytest

from statelog_history.integrity import scan, verify
from statelog_history.reader import Reader
from statelog_schemas.errors import BrokenChain, UnknownAgent
from statelog_schemas.record import RecordCause, Ref
from tests.support.audited import counting
from tests.support.chains import Chain
from tests.support.stores import put, tamper


def full(agent_id):
    """Version 2 uses every field of a record."""
    chain = counting(agent_id, 1, tags={"customer": "c"})
    chain.add(
        {"n": 2},
        intent="scored",
        cause=RecordCause("tool_call", "check", "call_1", "{}", "failed"),
        trace_id="ab",
        span_id="cd",
        ext={"x": "y"},
        clock={"other": 3},
        parents=[Ref("other", 3)],
        resources={"doc": "/n"},
    )
    return chain.add({"n": 3})


def edited(column, kind):
    """SQL for another value of the same type."""
    edits = {
        "Bool": f"NOT {column}",
        "FixedString": f"SHA256({column})",
        "DateTime64": f"addMicroseconds({column}, 1)",
        "Map(String, String)": f"mapConcat({column}, map('added', 'x'))",
        "Map(String, Int64)": f"mapConcat({column}, map('added', toInt64(1)))",
        "Array": f"arrayResize({column}, length({column}) + 1)",
        "UInt": f"{column} + 1",
        "Int": f"{column} + 1",
    }
    return next((sql for start, sql in edits.items() if kind.startswith(start)), f"{column} || 'x'")


def columns_of(store, table):
    return store.engine.rows(
        "SELECT name, type FROM system.columns WHERE database = currentDatabase() AND table = %(table)s "
        "AND NOT startsWith(name, '_')",
        {"table": table},
    )


def replace_rows(store, table, edits):
    """Swap rows for edited copies, which works for the columns of the sorting key too."""
    engine = store.engine
    engine.command(f"CREATE TABLE forged AS {table}")
    selects = (f"SELECT * REPLACE ({edit}) FROM (SELECT * FROM {table} WHERE {row})" for row, edit in edits)
    for select in selects:
        engine.command(f"INSERT INTO forged {select}")
    tamper(store, f"ALTER TABLE {table} DELETE WHERE {' OR '.join(f'({row})' for row, _ in edits)}")
    engine.command(f"ALTER TABLE {table} ATTACH PARTITION tuple() FROM forged")
    engine.command("DROP TABLE forged SYNC")


def test_an_intact_log_verifies(either_log):
    a, b = full("a"), counting("b/ü'%s\\\0", 5, anchors=[3])
    put(either_log.store, a, b, a.records[1:])
    before = either_log.verify()
    assert (before.ok, before.agents, before.records, before.unsealed_records) == (True, 2, 10, 10)

    seal = either_log.seal()
    put(either_log.store, a.add({"n": 4}))
    after = either_log.verify(seal=seal, key=either_log.public_key())
    assert (after.ok, after.records, after.unsealed_records, after.seal_size) == (True, 11, 1, 2)
    assert either_log.verify("b/ü'%s\\\0", seal=seal).records == 6
    with pytest.raises(UnknownAgent, match="nobody"):
        either_log.verify("nobody")


@pytest.mark.parametrize("version", [1, 2], ids=["fields-unused", "fields-used"])
def test_an_edit_of_any_field_is_named_by_agent_and_version(log, version):
    columns = columns_of(log.store, "records")
    assert len(columns) >= 35
    put(log.store, full("untouched"), *(full(f"edit-{name}") for name, _ in columns))
    row = "agent_id = 'edit-{}' AND version = {}"
    replace_rows(
        log.store, "records", [(row.format(n, version), f"{edited(n, t)} AS {n}") for n, t in columns]
    )

    named = {(agent, at) for _, agent, at in log.problems()}
    assert {(f"edit-{name}", version) for name, _ in columns} <= named
    assert all(agent != "untouched" for agent, _ in named)


@pytest.mark.parametrize(("table", "version"), [("timeline", 2), ("heads", 3)])
def test_an_edit_of_any_column_of_a_derived_table_is_caught(log, table, version):
    columns = columns_of(log.store, table)
    put(log.store, full("untouched"), *(full(f"edit-{name}") for name, _ in columns))
    row = "agent_id = 'edit-{}' AND version = {}"
    replace_rows(log.store, table, [(row.format(n, version), f"{edited(n, t)} AS {n}") for n, t in columns])

    problems = log.problems()
    assert {("derived", f"edit-{name}", version) for name, _ in columns} <= set(problems)
    assert all(agent != "untouched" for _, agent, _ in problems)


def test_rows_missing_from_or_added_to_derived_tables_are_caught(either_log):
    store = either_log.store
    put(store, *(counting(name, 4) for name in "abcd"))
    tamper(store, "ALTER TABLE timeline DELETE WHERE agent_id = 'a' AND version = 2")
    tamper(store, "ALTER TABLE heads DELETE WHERE agent_id = 'b'")
    store.engine.command("INSERT INTO timeline (agent_id, version) VALUES ('ghost', 7)")
    # This would hide a record from every view.
    store.engine.command(
        "INSERT INTO divergences (agent_id, revision, off_line) "
        "SELECT agent_id, 1, [(version, reinterpretAsUInt64(hash))] "
        "FROM records WHERE agent_id = 'c' AND version = 4"
    )
    expected = [("a", 2), ("b", 4), ("c", 4), ("ghost", 7)]
    assert sorted(either_log.problems()) == [("derived", *place) for place in expected]
    assert either_log.problems("a") == [("derived", "a", 2)]
    assert either_log.verify("d").ok


def test_what_only_sql_would_see_is_caught(log):
    put(log.store, full("twice"), full("hidden"), full("bytes"))
    replace_rows(
        log.store,
        "records",
        [
            ("agent_id = 'twice' AND version = 1", "mapConcat(map('customer', 'forged'), tags) AS tags"),
            ("agent_id = 'hidden' AND version = 3", "'00' AS _wrong_hash"),
            ("agent_id = 'bytes' AND version = 0", "'bytes\\xFF' AS agent_id"),
        ],
    )
    assert {("hash", "twice", 1), ("hash", "hidden", 3), ("gap", "bytes", 0)} <= set(log.problems())


def test_swapped_removed_and_inserted_rows_are_caught(either_log):
    store = either_log.store
    put(store, *(counting(name, 5) for name in ("swapped", "removed", "first", "copied", "inserted")))
    replace_rows(store, "records", [("agent_id = 'swapped' AND version IN (2, 3)", "5 - version AS version")])
    tamper(store, "ALTER TABLE records DELETE WHERE (agent_id, version) IN (('removed', 3), ('first', 0))")
    store.engine.command(
        "INSERT INTO records SELECT * REPLACE (6 AS version) FROM "
        "(SELECT * FROM records WHERE agent_id = 'copied' AND version = 5)"
    )
    put(store, counting("inserted", 5).branch(1).add({"n": -1}))
    assert either_log.problems() == [
        ("hash", "copied", 6),
        ("gap", "first", 0),
        ("divergence", "inserted", 2),
        ("gap", "removed", 3),
        ("hash", "swapped", 2),
    ]


def test_a_read_across_a_deleted_or_edited_row_names_the_version(log):
    put(log.store, counting("deleted", 5), counting("edited", 5))
    tamper(log.store, "ALTER TABLE records DELETE WHERE agent_id = 'deleted' AND version = 3")
    tamper(
        log.store,
        "ALTER TABLE records UPDATE ops = [('replace', '/n', '2', '9')] "
        "WHERE agent_id = 'edited' AND version = 3",
    )
    for agent_id in ("deleted", "edited"):
        assert Reader(log.store).head(agent_id, 2).state == {"n": 2}
        with pytest.raises(BrokenChain, match=f"Version 3 of agent '{agent_id}'"):
            Reader(log.store).head(agent_id, 5)
    assert log.problems() == [("gap", "deleted", 3), ("hash", "edited", 3)]


def test_an_anchor_that_differs_from_the_replay_is_caught(log):
    chain = counting("a", 2)
    chain.add({"n": 99}, ops=[], anchor_reason="checkpoint")
    put(log.store, chain)
    assert log.problems() == [("anchor", "a", 3)]


def test_a_divergence_fails_until_a_resolve_follows_it(log):
    first = counting("a", 4)
    second = first.branch(2).add({"n": 30})
    put(log.store, first.records[:3])
    seal = log.seal()
    put(log.store, first, second)
    assert log.problems() == [("divergence", "a", 3)]

    # A writer may do this, since the versions that leave the main line were not sealed.
    put(log.store, second.add({"n": 30}, kind="resolve").add({"n": 31}))
    result = log.verify(seal=seal)
    assert (result.problems, result.resolved_divergences) == ([], 1)
    assert Reader(log.store).head("a").state == {"n": 31}

    put(log.store, first.branch(0, writer="w3").add({"n": 10}))
    assert log.problems() == [("divergence", "a", 1)]


def test_a_losing_branch_cannot_vanish_once_sealed(log):
    first = counting("a", 4)
    put(log.store, first, first.branch(1).add({"n": 20}))
    log.seal()
    for table in ("records", "timeline"):
        tamper(log.store, f"ALTER TABLE {table} DELETE WHERE version = 2 AND agent_id = 'a'")
    put(log.store, first)
    assert log.problems() == [("seal", "a", 2)]


def test_verification_streams_in_pages_and_reports_progress(log, monkeypatch):
    monkeypatch.setattr(verify, "PAGE_RECORDS", 20)
    monkeypatch.setattr(scan, "CHUNK_ROWS", 16)
    monkeypatch.setattr(scan, "CHUNK_BYTES", 2000)
    big = Chain("big", {"text": "x" * 5000}).add({"text": "y" * 5000})
    long = counting("long", 50, anchors=[20])
    put(log.store, big, long, *(counting(f"agent-{n}", 3) for n in range(20)))
    put(log.store, long)
    log.seal()
    steps = []
    result = log.verify(progress=lambda *step: steps.append(step))
    assert (result.problems, result.agents, result.records) == ([], 22, 133)
    agents = [(done, total) for name, done, total in steps if name == "Agents"]
    assert len(agents) > 3
    assert agents == sorted(agents)
    assert agents[-1] == (22, 22)
