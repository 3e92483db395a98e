"""The store, on chDB and on a ClickHouse server."""

from dataclasses import replace

import pytest

from statelog_history.reader import Reader
from statelog_schemas.errors import SetupError
from statelog_schemas.record import RecordCause
from statelog_sinks.clickhouse import migrate
from statelog_sinks.clickhouse.rows import RECORD_HASH_SQL
from tests.support.audited import counting
from tests.support.chains import Chain
from tests.support.receivers import make_alert
from tests.support.stores import put, reopened


def counts(store, *views):
    return [store.engine.rows(f"SELECT count() FROM {view}")[0][0] for view in views]


def test_a_record_comes_back_whole_and_sql_rebuilds_its_hash(store):
    odd = "'; DROP TABLE records -- \\ \0 é %(x)s {y:String} Python(os)\n\n"
    chain = Chain(odd, {"s": "x" * 80, odd: 1.0}, tags={odd: odd}, clock={"other": 3})
    chain.add({"s": "x" * 81}, intent=odd, cause=RecordCause("tool_call", odd, "1", '{"a":1}', odd))
    put(store, chain)
    assert list(Reader(store).records(odd)) == chain.records
    assert store.engine.rows(f"SELECT countIf(hash = {RECORD_HASH_SQL}) FROM records") == [[2]]
    changes = store.engine.rows("SELECT version, op, old, new FROM changes ORDER BY version, op, new")
    assert changes == [
        [0, "add", None, f'"{"x" * 80}"'], [0, "add", None, "1.0"],
        [1, "append", None, '"x"'], [1, "remove", "1.0", None],
    ]  # fmt: skip


def test_counts_are_exact_under_redelivery(store):
    chain, alert = counting("a", 5, anchors=[3]), make_alert()
    for part in (chain.records[:4], chain.records[2:], chain.records):
        assert put(store, part) == []
        store.insert_alerts([replace(alert, status="resolved"), alert])
    assert counts(store, "mutations", "activity", "changes", "agents", "snapshots", "branches") == [
        6,
        6,
        6,
        1,
        2,
        0,
    ]
    assert store.engine.rows("SELECT status FROM alerts") == [["resolved"]]


def test_a_rival_that_comes_long_after_is_kept_off_the_main_line(store):
    first = counting("a", 5)
    put(store, first)
    with reopened(store) as later:
        rival = first.branch(1)
        for n in range(9):
            rival.add({"n": -n})
        assert [(alert.rule, alert.version) for alert in put(later, rival)] == [("Divergence", 2)]
    assert counts(store, "mutations", "activity", "branches") == [6, 6, 9]
    assert store.engine.rows("SELECT version, diverged FROM agents") == [[5, True]]
    assert Reader(store).head("a").state == {"n": 5}


def test_a_forged_copy_never_replaces_the_true_record(store):
    chain = counting("a", 2)
    put(store, [replace(chain.records[1], intent="forged")], chain)
    store.engine.command("OPTIMIZE TABLE records FINAL")
    assert Reader(store).record("a", 1).intent == "counted"
    assert store.engine.rows("SELECT intent, reason FROM branches") == [["forged", "wrong hash"]]


def test_derived_tables_are_repaired_after_a_crash_between_them(store):
    put(store, counting("a", 3))
    for table in ("timeline", "heads"):
        store.engine.command(f"TRUNCATE TABLE {table}")
    store.repair()
    assert counts(store, "activity", "agents") == [4, 1]


def test_migrations_run_once_and_a_later_releases_database_is_refused(store):
    assert migrate.pending(store.engine) == []
    store.engine.insert("migrations", ["name"], [["9999_future"]])
    with pytest.raises(SetupError, match="Upgrade statelog"):
        reopened(store)


def test_the_replicated_statements_parse(chdb_store):
    statements = [each for step in migrate.migrations(replicated=True) for each in step.statements]
    tables = [each for each in statements if each.startswith("CREATE TABLE")]
    assert tables and all("ENGINE = Replicated" in each for each in tables)
    for statement in (migrate.create_database("statelog", True), *statements):
        assert chdb_store.engine.rows("SELECT formatQuery(%(sql)s) != ''", {"sql": statement}) == [[1]]
