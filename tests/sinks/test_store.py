"""The store, on chDB and on a ClickHouse server."""

from dataclasses import replace

import pytest

from statelog_history.reader import Reader
from statelog_schemas.errors import SetupError
from statelog_schemas.record import RecordCause, Ref, encode_record, receive_record
from statelog_schemas.record.framing import confluent_framed
from statelog_sinks.clickhouse import migrate
from statelog_sinks.clickhouse.packing import pack
from statelog_sinks.clickhouse.rows import RECORD_HASH_SQL, Entry
from tests.support.audited import counting
from tests.support.chains import START_US, Chain, stray
from tests.support.receivers import make_alert
from tests.support.stores import put, reopened


def counts(store, *views):
    return [store.engine.rows(f"SELECT count() FROM {view}")[0][0] for view in views]


def received(message, position):
    record, plain_message = receive_record(message)
    record.principal = "é"
    return Entry(record, 3, position, START_US, pack(record, plain_message))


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


def test_records_of_each_shape_are_stored_from_their_own_messages(store):
    chain = Chain("shapes", {"s": "é" * 9000}, clock={"other": 2**40}, cause=RecordCause("user_input"))
    chain.add({"s": ""}, cause=None, imported=True, parents=[Ref("other", 3)], ext={"k": "v"})
    chain.add({"s": "b"}, cause=None, time_unknown=True, resources={"r": "/s"})
    chain.add({"s": "c"}, cause=RecordCause(), kind="end")
    messages = [*chain.messages[:2], *(confluent_framed(each, 7) for each in chain.messages[2:])]
    store.insert([received(message, 2**40 + place) for place, message in enumerate(messages)])
    assert [(each.record, each.record.principal, *each[1:4]) for each in Reader(store).entries()] == [
        (record, "é", 3, 2**40 + place, START_US) for place, record in enumerate(chain.records)
    ]
    assert store.engine.rows(f"SELECT countIf(hash = {RECORD_HASH_SQL}) FROM records") == [[4]]


def test_the_longest_numbers_are_stored(chdb_store):
    chain = Chain("far", {}, clock={"low": -(2**63), "high": 2**63 - 1})
    record = stray(chain, 2**63 - 1, parents=[Ref("other", 2**63 - 1)])
    chdb_store.insert([received(encode_record(record), 0)])
    assert [each.record for each in Reader(chdb_store).entries(branches=True)] == [record]


@pytest.mark.parametrize(
    ("plain", "odd"),
    [
        (b"\x02\x08team\x06red\0", b"\x04\x08team\x08blue\x08team\x06red\0"),
        (b"\x02\x08team\x06red\0", b"\x01\x12\x08team\x06red\0"),
        (b"\x01\0\0\x0aodd!!", b"\x02\0\0\x0aodd!!"),
    ],
    ids=["a key twice", "a block with its size", "true as 2"],
)
def test_sql_shows_what_was_hashed_however_the_avro_spells_it(chdb_store, plain, odd):
    chain = Chain("odd", {}, tags={"team": "red"}, imported=True, intent="odd!!").add({"n": 1})
    assert plain in chain.messages[0]
    chdb_store.insert([received(chain.messages[0].replace(plain, odd), 0), received(chain.messages[1], 1)])
    query = f"SELECT tags['team'], imported, hash = {RECORD_HASH_SQL} FROM main_line"
    assert chdb_store.engine.rows(query) == [["red", True, 1]] * 2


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
