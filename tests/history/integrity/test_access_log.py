"""The access log and the records' principals against someone who can write to ClickHouse."""

import sqlite3
from contextlib import closing

import pytest

from statelog_history.access import table
from statelog_history.access.chain import AccessRow
from statelog_history.access.redaction import Redactor, WordFinder, words_asked, words_of
from statelog_history.auditor import Auditor
from statelog_schemas.errors import Unavailable
from statelog_schemas.proofs.seals import NO_ANNEX, Seal
from statelog_schemas.times import now_us
from statelog_server.auth import access_log
from statelog_server.auth.access_log import AccessLog, Visit
from statelog_sinks.clickhouse.store import Entry
from tests.support.audited import audited, counting
from tests.support.chains import Chain
from tests.support.stores import put, tamper


class Logged:
    """An auditor and an access log, with rows dated 1, 2 and so on."""

    def __init__(self, store, folder):
        self.store, self.folder, self.time_us, self.now = store, folder, 0, 0.0
        self.auditor = Auditor(store, folder / "keys", folder / "seals")
        self.restart()

    def restart(self):
        path = self.folder / "access.sqlite"
        self.log = AccessLog(path, self.store.engine, self.auditor.access, lambda: self.now)

    def visit(self, target="a", detail="{}", status=200, key=None):
        self.time_us += 1
        return Visit(
            AccessRow(self.time_us, "ana", "", "read", "GET /v1/state", status, 1, target, detail), key=key
        )

    def write(self, count):
        for _ in range(count):
            self.log.write(self.visit())
        self.log.move()

    def rows(self):
        engine = self.store.engine
        return [row for chain in table.last_serials(engine) for row in table.rows_of(engine, chain)]

    def problems(self, kept=NO_ANNEX):
        return [each.message for each in self.auditor.verify_annexed(None, kept)[0]]


@pytest.fixture
def logged(chdb_store, tmp_path):
    made = Logged(chdb_store, tmp_path)
    made.write(5)
    made.auditor.seal()
    return made


def test_verify_names_each_edited_deleted_or_cut_row(logged):
    logged.write(25)
    logged.auditor.seal()
    assert logged.problems() == []
    edits = ["principal = 'lee'", "address = '::1'", "action = 'query'", "route = ''", "status = 403"]
    edits += [
        "requests = 2",
        "target = '[erased]'",
        "detail = ''",
        "time_us = 9223372036854775807",
        "hash = ''",
    ]
    changes = [f"UPDATE {edit} WHERE serial = {serial}" for serial, edit in enumerate(edits, 6)]
    tamper(logged.store, f"ALTER TABLE access_log {', '.join(changes)}")
    tamper(logged.store, "ALTER TABLE access_log DELETE WHERE serial IN (1, 2, 20, 29, 30)")
    table.insert(logged.store.engine, [logged.rows()[-4].revised("[erased]", "{}")])
    assert [(each.partition(" of ")[0], each.split()[-1]) for each in logged.problems()] == [
        ("Rows 1 to 2", "deleted."),
        *((f"Row {serial}", "edited.") for serial in range(6, 16)),
        ("Row 20", "deleted."),
        ("Row 25", "edited."),
        ("Rows 29 to 30", "off."),
    ]


def test_a_chain_that_is_hashed_anew_or_dropped_differs_from_the_seal(logged):
    forged = []
    for row in logged.rows():
        forged.append(
            row._replace(principal="lee").linked(row.chain, row.serial, forged[-1].hash if forged else "")
        )
    logged.store.engine.command("TRUNCATE TABLE access_log")
    assert "Rows 1 to 5" in logged.problems()[0]
    table.insert(logged.store.engine, forged)
    logged.auditor.seal()
    [problem] = logged.problems()
    assert "is not the row that was sealed" in problem


def test_a_kept_seal_catches_an_annex_that_was_made_anew(logged):
    kept = logged.auditor.seal()
    assert (kept.size, kept.annex.size) == (0, 1)
    logged.write(1)
    logged.auditor.seal()
    assert logged.problems(kept.annex) == []
    assert "your seal" in logged.problems(kept.annex._replace(hash=bytes(32)))[0]
    with closing(sqlite3.connect(logged.folder / "seals" / "tree.db")) as db, db:
        db.execute("DELETE FROM annex WHERE position = 0")
    assert len(logged.problems(kept.annex)) == 2


def test_retention_and_erasure_on_each_engine(store, tmp_path):
    logged = Logged(store, tmp_path)
    put(store, Chain("kim", {"mail": "zqxwv@example.com"}))
    logged.write(3)
    logged.restart()
    logged.write(2)
    logged.log.write(logged.visit("kim", '{"search":"zqxwv"}'))
    kept = logged.auditor.seal()
    logged.auditor.expire_access(5)
    assert [row.time_us for row in logged.rows()] == [5, 6]
    logged.auditor.erase(["kim"], {}, lambda _: None)
    copies = store.engine.rows("SELECT target, detail FROM access_log WHERE time_us = 6")
    assert copies == [[logged.auditor.access.stand_in("kim"), '{"search":"[erased]"}']]
    assert logged.problems(kept.annex) == []
    logged.auditor.expire_access(100)
    logged.write(1)
    assert ([row.serial for row in logged.rows()], logged.problems(kept.annex)) == ([4], [])


def test_neither_retention_nor_an_erasure_hides_damage_until_it_is_written_off(logged):
    put(logged.store, Chain("kim", {}))
    tamper(logged.store, """ALTER TABLE access_log UPDATE detail = '{"search":"kim"}' WHERE serial = 2""")
    logged.auditor.access.erase(["kim"])
    logged.auditor.expire_access(100)
    assert len(logged.rows()) == 5
    assert "kim" not in logged.rows()[1].detail
    assert [each[:5] for each in logged.problems()] == ["Row 2"]
    assert logged.auditor.write_off_access("root") == 1
    problems, [notice] = logged.auditor.verify_annexed(None, NO_ANNEX)
    assert (problems, "root wrote off" in notice.message) == ([], True)
    tamper(logged.store, "ALTER TABLE access_log DELETE WHERE serial = 4")
    assert [each[:5] for each in logged.problems()] == ["Row 4"]


def test_a_crash_keeps_a_change_that_was_begun_and_doubles_no_row(logged, monkeypatch):
    logged.log.begin(logged.visit(status=0))
    logged.log.write(logged.visit())
    insert = table.insert

    def lose_the_answer(engine, rows):
        insert(engine, rows)
        if rows:
            raise Unavailable("The answer got lost.")

    with monkeypatch.context() as patched:
        patched.setattr(table, "insert", lose_the_answer)
        logged.log.tick()
    logged.restart()
    logged.log.move()
    query = "SELECT outcome FROM access WHERE toUnixTimestamp64Micro(time) > 5 ORDER BY time"
    assert (logged.store.engine.rows(query), logged.problems()) == ([["interrupted"], ["ok"]], [])


def test_repeats_get_one_more_row_when_their_time_is_up(logged):
    logged.log.write(logged.visit(key="poll"))
    assert all(logged.log.is_repeat(logged.visit(key="poll")) for _ in range(7))
    assert not logged.log.is_repeat(logged.visit(key="other"))
    logged.now += access_log.REPEAT_SECONDS
    logged.log.tick()
    assert [row.requests for row in logged.rows()[5:]] == [1, 7]
    assert not logged.log.is_repeat(logged.visit(key="poll"))


def test_rows_wait_in_memory_while_the_file_cannot_be_written_and_then_requests_fail(logged, monkeypatch):
    monkeypatch.setattr(access_log, "UNWRITTEN_MAX", 2)
    logged.log._db.execute("PRAGMA query_only = ON")
    for _ in range(2):
        logged.log.write(logged.visit())
    with pytest.raises(Unavailable, match="cannot be logged"):
        logged.log.write(logged.visit())
    logged.log.move()
    assert (len(logged.rows()), logged.problems()) == (7, [])


@pytest.mark.parametrize(
    ("held", "asked", "left"),
    [
        ("kim@example.com", "new LIKE '%kim@example.com%'", "new LIKE '%[erased]@[erased].[erased]%'"),
        ("Dear\nKim", "KIM, kimono", "[erased], kimono"),
        ('{"name": "M\\u00fcller"}', "müller", "[erased]"),
        ("Smithson", "smith or smi", "[erased] or smi"),
        ("请联系李明先生", "李明", "[erased]"),
        ("Select a loan from the list", "SELECT count() FROM mutations", "SELECT count() FROM mutations"),
        ("an erased agent", "[erased] [agent 0123456789abcdef]", "[erased] [agent 0123456789abcdef]"),
    ],
)
def test_the_words_that_an_agent_held_go(held, asked, left):
    finder = WordFinder(words_asked(asked, "{}"))
    finder.look_in(words_of(Chain("x9", {"text": held}).records[0]))
    assert Redactor(finder.found, lambda _: None).text(asked) == left


def test_seals_fix_who_delivered_each_record(chdb_store, tmp_path):
    chain, old = counting("a", 5), counting("old", 1)
    for record, name in zip(chain.records, ["one", "one", "two", "one", "two", "two"], strict=True):
        record.principal = name
    with audited(chdb_store, tmp_path) as log:
        put(chdb_store, chain, old)
        kept = log.seal()
        assert Seal.open(kept.text, log.public_key()).annex.size
        (again := chain.records[2]).principal = "three"
        put(chdb_store, [again])
        log.seal()
        assert log.problems(seal=kept) == []

        tamper(chdb_store, "ALTER TABLE records DELETE WHERE agent_id = 'a' AND version = 2")
        chdb_store.insert([Entry(again, -1, 10**9, now_us())])
        result = log.verify()
        assert (result.problems, [(it.kind, it.version) for it in result.notices]) == ([], [("principal", 2)])

        tamper(
            chdb_store, "ALTER TABLE records UPDATE _principal = 'one' WHERE version = 5 OR agent_id = 'old'"
        )
        log.seal()
        assert log.problems() == [("principal", "a", 5), ("principal", "old", 0)]
        assert "sealed as delivered by 'two', and now names 'one'" in log.verify("a").problems[0].message
