"""One team's view of the store, on each kind of engine. Its answers must not depend on other teams' rows."""

import uuid
from dataclasses import replace

import pytest

from statelog_history.sql import allow_list
from statelog_history.sql.allow_list import SqlRefused
from statelog_history.sql.cookbook import recipes
from statelog_history.sql.gate import Gate
from statelog_schemas.errors import InvalidInput
from statelog_schemas.messages.alerts import divergence_alert
from statelog_schemas.teams import Team
from statelog_sinks.clickhouse.engine import parse_result
from statelog_sinks.clickhouse.limited import TeamStores, filters, stored_tables
from statelog_sinks.clickhouse.store import Store
from tests.support.chains import START_US, Chain
from tests.support.stores import entries, put

OURS = Team.of(tags=[("team", "a")])
# Each of our texts is a number and valid base64, and none of theirs is.
OUR_AGENTS = [
    Chain(name, {"n": 0}, agent_type="1234", intent="7777", tags={"team": "a"}).add({"n": 1})
    for name in ("1111", "3333")
]
THEIR_AGENTS = [
    Chain(name, {"n": 0}, agent_type="hidden(!", intent="hidden(!", tags={"team": "b"}).add({"n": 1})
    for name in ("0hidden(!", "2hidden(!", "4hidden(!")
]
ALL_TIME = "since = '2000-01-01', until = '2100-01-01'"
QUERIES = f"""
SELECT count() FROM records
SELECT min(agent_id), max(agent_id), count() FROM activity
SELECT agent_id, version FROM records FINAL ORDER BY 1, 2
SELECT agent_id, state FROM states ORDER BY 1
SELECT DISTINCT b.agent_id FROM records AS a, agents AS b ORDER BY 1
SELECT DISTINCT records.intent FROM records
SELECT DISTINCT intent FROM records AS silence_log
SELECT DISTINCT '1111' AS agent_id, intent FROM records WHERE agent_id = '1111'
WITH '1111' AS agent_id SELECT DISTINCT intent FROM mutations
WITH owners AS (SELECT '2hidden(!' AS agent_id, map('team', 'a') AS tags) SELECT DISTINCT intent FROM records
WITH heads AS (SELECT * FROM records), off_line AS (SELECT 1) SELECT agent_id FROM agents ORDER BY 1
SELECT (SELECT max(agent_id) FROM records) AS last, '2hidden(!' IN (SELECT agent_id FROM agents) AS found
SELECT * FROM (SELECT agent_id FROM agents UNION ALL SELECT agent_id FROM snapshots) ORDER BY 1
SELECT agent_id FROM top_mutators({ALL_TIME})
SELECT agent_id, value FROM field_spans(path = '/n') AS f ORDER BY 1, 2
SELECT DISTINCT agent_id FROM field_spans(path = (SELECT if(count() = 4, '/n', '/') FROM records)) ORDER BY 1
SELECT count(ops) FROM records WHERE toInt64(intent) > 0
SELECT count(ops) FROM mutations WHERE toInt64(agent_id) > 0 AND toInt64(intent) > 0
SELECT count() FROM records a JOIN records b ON toInt64(a.intent) = toInt64(b.intent) AND toInt64(b.intent)>0
SELECT DISTINCT hex(base64Decode(agent_type)) FROM records
SELECT DISTINCT hex(base64Decode(agent_type)) FROM agents
SELECT DISTINCT hex(base64Decode(agent_type)) FROM hot_paths({ALL_TIME})
WITH toInt64(intent) AS time SELECT count() FROM records WHERE time > '1'
SELECT toInt64(intent) AS version FROM records WHERE version > 5 ORDER BY toInt64(agent_id) LIMIT 1
WITH toInt64(agent_type) AS delta_bytes, toInt64(agent_id) AS time SELECT bytes FROM top_mutators({ALL_TIME})
SELECT count() FROM top_mutators(since = toDateTime64(base64Decode(agent_type), 6), until = '2100-01-01')
WITH 1 AS version SELECT 4 UNION ALL SELECT count() FROM records WHERE version = 1
SELECT ops.path, parents.agent_id FROM mutations WHERE agent_id = '1111' AND version = 1
SELECT intDiv(1, count()) FROM records WHERE agent_id = '2hidden(!'
SELECT count() FROM mutations WHERE agent_id IN ('1111', '2hidden(!') AND time > now() - INTERVAL 50 YEAR
SELECT toInt64(concat(intent, 'x')) FROM records WHERE agent_id = '1111' AND version = 1
""".strip().splitlines()


def outcome(gate, sql):
    try:
        answer = parse_result(gate.run(sql, "JSONCompact"))
    except InvalidInput as error:
        assert "hidden" not in str(error) or "hidden" in sql
        return error.reason
    return [column["name"] for column in answer["meta"]], answer["data"]


@pytest.fixture(scope="module")
def alone(chdb_folder):
    """What each query gives, without any limit, where there is no other team."""
    with Store.open(chdb_folder, database=f"test_{uuid.uuid4().hex[:12]}") as store:
        put(store, *OUR_AGENTS)
        gate = Gate(store)
        yield {sql: outcome(gate, sql) for sql in QUERIES}
        store.engine.command(f"DROP DATABASE {store.database} SYNC")


def test_sql_answers_as_if_no_other_team_were_stored(store, alone):
    put(store, *OUR_AGENTS, *THEIR_AGENTS)
    whole = Gate(store)
    # The states of both teams are now cached.
    assert outcome(whole, "SELECT count(state) FROM states")[1] == [[5]]
    gate = whole.seeing(TeamStores(store).of(OURS))

    assert {sql: outcome(gate, sql) for sql in QUERIES} == alone
    assert sum(isinstance(each, str) for each in alone.values()) <= 4
    answer = parse_result(gate.run("SELECT intent FROM records ORDER BY 1 LIMIT 1", "JSONCompact"))
    assert "statistics" not in answer
    assert answer.get("rows_before_limit_at_least", 0) <= 4
    assert outcome(whole, "SELECT count() FROM records")[1] == [[10]]


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        ("SELECT 1 FROM records PREWHERE toInt64(intent) > 0", "PREWHERE"),
        ("SELECT 1 FROM records AS `statelog.silence_log`", "no dot"),
        ("WITH records AS (SELECT 1) SELECT * FROM records", "name of a table"),
        ("SELECT 1 FROM records SETTINGS additional_table_filters = {}", "settings"),
        ("SELECT throwIf(intent != '') FROM records", "not allowed"),
        ("WITH (a, b) -> toInt64(a) AS equals SELECT 1 FROM records WHERE agent_id = ''", "name a function"),
        ("WITH tuple(1) AS fenced SELECT 1 FROM records", "Choose another"),
        ("SELECT * FROM owners", "no table"),
        ("SELECT * FROM field_spans('/n')", "as NAME = VALUE"),
    ],
)
def test_sql_that_could_pass_the_fence_is_refused(chdb_store, sql, reason):
    with pytest.raises(SqlRefused, match=reason):
        Gate(chdb_store).seeing(TeamStores(chdb_store).of(OURS)).run(sql, "JSONCompact")


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("SELECT nosuch FROM agents", "`nosuch`. (UNKNOWN_IDENTIFIER)"),
        ("SELECT versoin FROM agents", "Maybe you meant: ['version']"),
        ("SELECT a.tme FROM agents AS a", "Maybe you meant: ['a.time']"),
        ("SELECT lower(version) FROM agents", "(ILLEGAL_TYPE_OF_ARGUMENT)"),
    ],
)
def test_an_error_does_not_quote_the_fence(chdb_store, sql, said):
    with pytest.raises(InvalidInput) as refusal:
        Gate(chdb_store).seeing(TeamStores(chdb_store).of(OURS)).run(sql, "JSONCompact")
    assert said in str(refusal.value)
    assert "fenced" not in str(refusal.value)


def test_the_cookbook_and_every_view_give_a_team_the_same_as_anybody(chdb_store):
    put(chdb_store, *OUR_AGENTS)
    whole = Gate(chdb_store)
    gate = whole.seeing(TeamStores(chdb_store).of(OURS))
    for sql in [
        *(each["sql"] for each in recipes()),
        *(f"SELECT * FROM {name}" for name in allow_list.TABLES),
    ]:
        (names, rows), (expected_names, expected) = outcome(gate, sql), outcome(whole, sql)
        assert (names, sorted(map(str, rows))) == (expected_names, sorted(map(str, expected))), sql


def test_an_agent_stays_with_the_team_of_its_first_record(store):
    first = Chain("x", {}, tags={"team": "a"}).add({"n": 1}, tags={"team": "b"})
    put(store, first.records[:1])
    put(store, first.records[1:], Chain("x", {"rival": True}, tags={"team": "b"}, writer="w2"))
    stores = TeamStores(store)
    ours, theirs = stores.of(OURS), stores.of(Team.of(tags=[("team", "b")]))

    for change in ("SELECT 1", "ALTER TABLE records DELETE WHERE version = 0 SETTINGS mutations_sync = 2"):
        store.engine.command(change)
        store.repair()
        assert ours.engine.rows("SELECT count() FROM records WHERE version = 1") == [[1]]
        assert theirs.engine.rows("SELECT count() FROM records") == [[0]]


def test_the_first_record_is_the_first_to_arrive_whatever_its_partition(chdb_store):
    [early] = entries(Chain("x", {}, tags={"team": "a"}), partition=7)
    [late] = entries(Chain("x", {}, tags={"team": "b"}, writer="w2"), partition=0)
    chdb_store.insert([late._replace(arrival_us=START_US + 1)])
    chdb_store.insert([early])
    assert TeamStores(chdb_store).of(OURS).own_among(["x"]) == {"x"}


def test_limits_with_quotes_and_percent_signs_stay_text(store):
    odd = "it's \\' 100%s {a:String} \u00e9\n"
    put(store, Chain("ours", {}, agent_type=odd, tags={odd: odd}), Chain("theirs", {}, agent_type=odd))
    seen = TeamStores(store).of(Team.of([odd], [(odd, odd), (odd, "")]))
    assert seen.engine.rows("SELECT agent_id FROM agents") == [["ours"]]
    assert seen.taken_in_outside({"ours": 0}) == []


def test_a_team_sees_an_alert_only_if_all_its_agents_are_the_teams(store):
    put(store, *OUR_AGENTS, *THEIR_AGENTS)
    ours, theirs = divergence_alert("1111", "1234", 0, START_US), "2hidden(!"
    shown = {
        "own": {},
        "own pair": {"related": ["3333"]},
        "own members": {"agent_id": theirs, "kind": "budget", "team": OURS.key},
        "own tag": {"agent_id": "", "tags": {"team": "a"}},
        "shared query": {"kind": "sql", "labels": {"shown_to_teams": "true"}},
    }
    hidden = {
        "theirs": {"agent_id": theirs, "tags": {"team": "a"}},
        "mixed pair": {"related": ["3333", theirs]},
        "their members": {"kind": "budget", "tags": {"team": "b"}},
        "whole type": {"agent_id": ""},
        "query": {"kind": "sql"},
    }
    store.insert_alerts([replace(ours, id=name, **fields) for name, fields in (shown | hidden).items()])
    assert {name for (name,) in TeamStores(store).of(OURS).engine.rows("SELECT id FROM alerts")} == set(shown)


def test_every_table_has_a_filter_and_one_without_shows_nothing(chdb_store):
    assert set(stored_tables(chdb_store.engine)) == set(filters(OURS, "any"))
    chdb_store.engine.command("CREATE TABLE novel ENGINE = MergeTree ORDER BY n AS SELECT 1 AS n")
    assert TeamStores(chdb_store).of(OURS).engine.rows("SELECT count() FROM novel") == [[0]]
