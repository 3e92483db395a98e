import json
import threading

import pytest

from statelog_history.sql.cookbook import recipes
from statelog_history.sql.gate import Gate, Limits
from statelog_history.sql.spreadsheet import to_csv
from statelog_schemas.errors import InvalidInput, LimitExceeded
from tests.support.audited import counting
from tests.support.loans import loans
from tests.support.receivers import make_alert
from tests.support.stores import put

REFUSED = [
    "INSERT INTO records (agent_id) VALUES ('x')",
    "DROP TABLE records",
    "ALTER TABLE records DELETE WHERE 1",
    "SELECT file('{file}')",
    "SELECT arrayMap(x -> FILE(x), ['{file}'])",
    "SELECT * FROM file('{file}', LineAsString)",
    "SELECT * FROM `{file}`",
    "SELECT 1 WHERE 'a' IN file('{file}', LineAsString)",
    "SELECT 1 INTO OUTFILE '{file}' TRUNCATE",
    "SELECT * FROM numbers(3)",
    "SELECT * FROM system.settings",
    "SELECT * FROM tombstones",
    "WITH t AS (SELECT * FROM system.tables) SELECT * FROM t",
    "SELECT * FROM top_mutators(since = (SELECT now() FROM system.one), until = now())",
    "SELECT 1; DROP TABLE records",
    "EXPLAIN AST SELECT 1; DROP TABLE records",
    "SELECT 1 SETTINGS readonly = 0",
    "SELECT * FROM (SELECT 1 SETTINGS max_execution_time = 0)",
    "SET max_threads = 64",
    "SELECT " + "(" * 5000 + "1" + ")" * 5000,
]


def rows(gate, sql):
    return json.loads(gate.run(sql, "JSONCompact"))["data"]


def test_the_gate_refuses_all_but_reading_our_views(store, tmp_path):
    (tmp_path / "private.txt").write_text("kept")
    put(store, counting("a", 1))
    gate = Gate(store)
    for sql in REFUSED:
        with pytest.raises(InvalidInput):
            gate.run(sql.format(file=tmp_path / "private.txt"), "JSONCompact")
    assert (tmp_path / "private.txt").read_text() == "kept"
    assert rows(gate, "\ufeff-- How many?\r\nSELECT count() FROM mutations;\r\n") == [[2]]


# The first cell of each row that a recipe must give.
ANSWERS = {
    "field-history": [0, 1, 3, 4],
    "ever-held": ["loan-17"],
    "fleet-at-a-time": ['"approved"', '"new"'],
    "time-in-status": ['"new"', '"new"', '"review"'],
    "skipped-review": ["loan-18"],
    "large-jumps": ["loan-17"],
    "one-call": ["loan-17", "loan-17"],
    "one-trace": 2,
    "one-customer": 7,
    "unexplained": 2,
    "failing-tools": ["payout"],
    "taken-back": ["loan-17"],
    "behind-alerts": ["TooFast", "TooFast"],
    "busiest": ["loan-17", "loan-18", "loan-19"],
    "gone-quiet": ["loan-19", "loan-18"],
    "second-writers": ["loan-18"],
    "gaps": ["loan-19"],
}


def test_each_recipe_answers_its_question_through_the_gate_and_without_it(store):
    chains = loans()
    for _ in range(2):
        put(store, *chains)
    store.insert_alerts([make_alert(version=1)])
    gate = Gate(store)
    assert [recipe["name"] for recipe in recipes()] == list(ANSWERS)
    for name, _, sql in map(dict.values, recipes()):
        found, wanted = rows(gate, sql), ANSWERS[name]
        assert (len(found) if type(wanted) is int else [row[0] for row in found]) == wanted, name
        assert len(store.engine.rows(sql)) == len(found)


def test_a_runaway_query_is_stopped_and_ingestion_goes_on(store):
    put(store, counting("a", 999))
    gate, errors = Gate(store, Limits(seconds=2)), []

    def run():
        sql = "SELECT sum(sipHash64(a.time, b.time, c.time, d.time)) FROM {0} a, {0} b, {0} c, {0} d"
        with pytest.raises(LimitExceeded) as stopped:
            gate.run(sql.format("activity"), "JSONCompact")
        errors.append(str(stopped.value))

    (runaway := threading.Thread(target=run)).start()
    inserted = 0
    while runaway.is_alive():
        put(store, counting(f"b{inserted}", 1))
        inserted += 1
    assert "more than 2 s" in errors[0]
    assert rows(gate, "SELECT count() FROM agents") == [[inserted + 1]]


def test_csv_keeps_text_from_becoming_a_formula(chdb_store):
    result = Gate(chdb_store).run("SELECT '=1+1' AS a, -5 AS b, 'x,\"y' AS c", "JSONCompact")
    assert to_csv(result).decode("utf-8-sig").splitlines()[1] == '\'=1+1,-5,"x,""y"'
