"""Which releases of ClickHouse serve, and what is asked of replicas."""

import pytest
from clickhouse_connect.driver.exceptions import DatabaseError

import statelog
from statelog_schemas.errors import Unavailable
from statelog_sinks.clickhouse import engine as engines
from statelog_sinks.clickhouse.engine import ServerEngine
from tests.support.audited import counting
from tests.support.older_clickhouse import TOO_OLD, OlderClickHouse
from tests.support.programs import free_port
from tests.support.server import Server, cli


def test_a_server_on_the_long_term_release_starts_answers_sql_and_erases(long_term_clickhouse, tmp_path):
    with Server(tmp_path, "--clickhouse", long_term_clickhouse.url, "--database", "whole") as server:
        server.send([*counting("a", 3).messages, *counting("b", 2).messages])
        history = statelog.History(server.url)
        history.erase(["a"])
        assert history.sql("SELECT agent_id, count() AS n FROM mutations GROUP BY 1") == [
            {"agent_id": "b", "n": 3}
        ]
        assert history.verify().ok
    with_version = cli("doctor", "--clickhouse", long_term_clickhouse.url, "--database", "whole")
    assert (with_version.returncode, "version 26.3." in with_version.stdout) == (0, True)


def test_an_older_release_is_refused_in_one_sentence(tmp_path):
    with OlderClickHouse(tmp_path / "clickhouse", TOO_OLD) as old:
        refusal = cli("serve", "--data", tmp_path, "--port", free_port(), "--clickhouse", old.url)
    assert refusal.returncode == 1
    assert refusal.stderr.startswith(f"statelog: ClickHouse at 127.0.0.1:{old.port} is version 2")
    assert refusal.stderr.endswith(", and statelog needs 26.3 or later.\n")


def test_a_repeated_insert_is_not_taken_for_a_duplicate(store):
    table = "CREATE TABLE twice (n UInt8) ENGINE = MergeTree ORDER BY n"
    store.engine.command(f"{table} SETTINGS non_replicated_deduplication_window = 10")
    for _ in range(2):
        store.engine.insert("twice", ["n"], [[1]])
    assert store.engine.rows("SELECT count() FROM twice") == [[2]]


def test_requests_ask_for_a_quorum_and_wait_for_a_replica_that_is_behind(clickhouse_server, monkeypatch):
    engine = ServerEngine(clickhouse_server.url, None)
    names = ("insert_quorum", "insert_quorum_parallel", "select_sequential_consistency")
    asked = f"SELECT {', '.join(f'toString(getSetting({name!r}))' for name in names)}"
    assert engine.rows(asked) == [["auto", "false", "1"]]

    # No engine that we can run has replicas, so their refusals are played.
    refusals, real = (
        ["REPLICA_IS_NOT_IN_QUORUM", "UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE"],
        engine._client.raw_query,
    )

    def behind(sql, **options):
        if refusals:
            raise DatabaseError(f"Code: 289. DB::Exception: Not yet. ({refusals.pop()})")
        return real(sql, **options)

    monkeypatch.setattr(engine._client, "raw_query", behind)
    assert engine.rows("SELECT 1") == [[1]]
    monkeypatch.setattr(engines, "REPLICA_WAIT_SECONDS", 0)
    refusals.append("REPLICA_IS_NOT_IN_QUORUM")
    with pytest.raises(Unavailable, match="Not yet"):
        engine.rows("SELECT 1")
