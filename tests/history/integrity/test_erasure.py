import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from statelog.history.integrity import verify_receipt
from statelog_history.admin import mentions, removal
from statelog_schemas.errors import Conflict, InvalidInput, NotFound, Unavailable, UnknownAgent
from statelog_schemas.messages.alerts import divergence_alert
from statelog_schemas.proofs.notes import BadProof
from statelog_schemas.proofs.receipts import Mention
from statelog_schemas.record import RecordCause, Ref
from statelog_sinks.clickhouse.store import Store
from tests.support.audited import audited, counting
from tests.support.chains import START_US, Chain
from tests.support.clickhouse import ClickHouseServer
from tests.support.disk import files_holding
from tests.support.programs import eventually
from tests.support.stores import put, put_unseen, reopened

SECRET = "Zq7-Wintermute"
TABLES = ("records", "timeline", "heads", "divergences", "branch_growth", "sealed_heads", "alert_log")
QUERY_LOG = """<clickhouse><query_log>
<database>system</database><table>query_log</table>
<engine>ENGINE = MergeTree ORDER BY event_time SETTINGS old_parts_lifetime = 1</engine>
</query_log></clickhouse>"""


def customer(name):
    """The secret is in the id, the tags, the state, a path, the intent and the cause."""
    chain = Chain(f"{name}-{SECRET}", {"name": SECRET}, tags={"customer": SECRET, "region": "eu"})
    return chain.add({SECRET: 1}, intent=SECRET, cause=RecordCause(id=SECRET, input=f'"{SECRET}"'))


def alert_on(agent_id, version=1, **fields):
    return replace(divergence_alert(agent_id, "test", version, START_US), **fields)


def tables_holding(store, text):
    tables = store.engine.rows(
        "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"
    )
    return {name for (name,) in tables if text.encode() in store.engine.raw(f"SELECT * FROM {name}", "TSV")}


def erase_and_search(log, disk):
    store = log.store
    a, b, other = customer("a"), customer("b"), counting("other", 3, tags={"region": "eu"})
    branch = a.branch(0).add({"name": SECRET * 2})
    records = [a, b, list(branch.records), branch.add({}).records[-1:], other]
    ids = [a.records[0].agent_id, b.records[0].agent_id]
    alerts = [alert_on(ids[0]), alert_on("other", related=[ids[1]], summary=SECRET), alert_on("other", 2)]
    for batch in records:
        put(store, batch)
    store.insert_alerts(alerts)
    # These leave inactive parts, and a part such as ClickHouse sets aside after a crash.
    store.engine.command("OPTIMIZE TABLE records FINAL")
    put(store, a)
    [[part, path]] = store.engine.rows(
        "SELECT name, path FROM system.parts WHERE database = currentDatabase() AND table = 'alert_log'"
    )
    shutil.copytree(path, Path(path).parent / "detached" / f"broken_{part}")
    kept = log.seal()
    assert tables_holding(store, SECRET) >= set(TABLES)
    assert len([path for path in files_holding(disk, SECRET) if path.name == "data.bin"]) > 8

    plan = log.erase(tags={"customer": SECRET, "region": "eu"}, dry_run=True)
    assert (plan.agents, plan.records, plan.alerts, plan.receipt) == (ids, 6, 2, None)
    assert log.verify("other").ok and log.latest_seal() == kept and not log.forgotten

    done = log.erase(tags={"customer": SECRET})
    assert done.agents == list(log.forgotten) == ids
    assert [path for path in files_holding(disk, SECRET) if "query_log" not in path.parts] == []
    assert files_holding(log.folder / "seals", SECRET) == []

    # Another sink, which shares only the database, gets everything again.
    with reopened(store) as sink:
        put(sink, *records, a.add({SECRET: 2}))
        sink.insert_alerts(alerts)
    assert tables_holding(store, SECRET) == set()
    assert store.engine.rows("SELECT agent_id, version FROM alerts") == [["other", 2]]
    result = log.verify(seal=kept, key=log.public_key())
    assert (result.problems, result.agents, result.erased_agents) == ([], 1, 2)
    return done


def test_an_erased_customer_is_in_no_table_and_no_file(log):
    done = erase_and_search(log, log.store.location)
    key = log.public_key()
    receipt = verify_receipt(done.receipt, key)
    assert (receipt.agents, receipt.records, receipt.remains) == (done.agents, 6, done.remains)
    [servers_copy] = (log.folder / "seals/receipts").iterdir()
    assert verify_receipt(servers_copy, key) == replace(receipt, salts={})
    with pytest.raises(BadProof, match="changed after signing"):
        verify_receipt(done.receipt.replace('"records": 6', '"records": 7'), key)
    with pytest.raises(BadProof, match="not an erasure receipt"):
        verify_receipt(log.latest_seal().text, key)
    assert log.verify(done.agents[0]).erased_agents == 1
    with pytest.raises(UnknownAgent, match="was erased"):
        log.export(done.agents[0], log.folder / "export")


def test_on_a_clickhouse_server_the_query_log_is_cleared_too(tmp_path):
    (tmp_path / "clickhouse/config.d").mkdir(parents=True)
    (tmp_path / "clickhouse/config.d/logs.xml").write_text(QUERY_LOG)
    with (
        ClickHouseServer(tmp_path / "clickhouse") as server,
        Store.open(server.url) as store,
        audited(store, tmp_path) as log,
    ):
        store.engine.rows(f"SELECT count() FROM mutations WHERE intent = '{SECRET}' SETTINGS log_queries = 1")
        store.engine.command("SYSTEM FLUSH LOGS")
        assert SECRET.encode() in store.engine.raw("SELECT query FROM system.query_log", "TSV")
        erase_and_search(log, server.folder)
        log.erase("other", look_for="Neuromancer", dry_run=True)
        store.engine.command("SYSTEM FLUSH LOGS")
        queries = store.engine.raw("SELECT * FROM system.query_log", "TSV").decode()
        assert "'other'" in queries.replace("\\", "")
        assert "Neuromancer" not in queries and b"Neuromancer".hex() not in queries
        assert SECRET.encode() not in store.engine.raw("SELECT * FROM system.query_log", "TSV")
        # The server deletes the query log's old files in its own time.
        eventually(
            lambda: (
                store.engine.command("SYSTEM START CLEANUP system.query_log")
                or not files_holding(server.folder, SECRET)
            )
        )


def test_the_plan_says_what_remains(log):
    fork = Chain("fork", {}).add({}, kind="fork", parents=[Ref("a", 1)])
    put(log.store, counting("a", 1), fork, counting("peer", 1, clock={"a": 1}), counting("stranger", 1))
    plan = log.erase("a", dry_run=True)
    assert plan.forks == ["fork"]
    for words in ("Forks (1)", "Other agents (2)", "journals", "Backups"):
        assert any(words in sentence for sentence in plan.remains)


def test_the_receipt_says_where_a_text_remains_without_holding_it(log):
    mail = f"{SECRET}@example.com"
    erased = [f"chat-{mail}", "loan"]
    put(
        log.store,
        *(Chain(name, {"to": mail}) for name in erased),
        Chain("mailer", {}).add({"sent": {mail.upper(): 1}}),
        Chain(f"copy-{mail}", {}),
    )
    log.store.insert_alerts([alert_on("mailer", summary=mail, related=["loan"])])
    texts = [mail, "nowhere", "xt 1"]
    plan = log.erase(erased, look_for=texts, dry_run=True)
    assert plan.mentions == [
        Mention(1, f"copy-{mail}", 0, "id", "/agent_id", False),
        Mention(1, "mailer", 1, "state", f"/sent/{mail.upper()}", False),
    ]
    assert "other agents (2)" in plan.remains[0] and "in no other agent" in plan.remains[1]

    done = log.erase(erased, look_for=texts)
    assert done.mentions == plan.mentions
    receipt = verify_receipt(done.receipt, log.public_key())
    assert [(each.agent_id, each.path) for each in receipt.mentions] == [
        ("copy-[text 1]", "/agent_id"),
        ("mailer", "/sent/[text 1]"),
    ]
    assert receipt.agents == ["loan"]
    assert [receipt.covers(name) for name in (*erased, "mailer")] == [True, True, False]
    assert SECRET.lower() not in done.receipt.lower() and "nowhere" not in done.receipt
    for word in (SECRET, SECRET.upper(), "nowhere", "mailer"):
        assert files_holding(log.folder / "seals", word) == []


def test_a_long_list_of_places_says_that_it_is_cut(log, monkeypatch):
    monkeypatch.setattr(mentions, "AGENTS_MAX", 2)
    put(log.store, *(Chain(name, {"to": 9 * [SECRET]}) for name in "abcd"))
    plan = log.erase("a", look_for=SECRET, dry_run=True)
    assert [each.agent_id for each in plan.mentions] == 5 * ["b"] + 5 * ["c"]
    assert "(more than 2)" in plan.remains[0]
    for bad in ("", "x" * 201, 11 * ["x"]):
        with pytest.raises(InvalidInput, match=r"blank|at most"):
            log.erase("a", look_for=bad)
    assert log.verify().agents == 4


def test_a_doubtful_request_erases_nothing(log):
    put(log.store, counting("a", 1, tags={"customer": "c"}))
    with pytest.raises(InvalidInput, match="by id or by tag"):
        log.erase()
    with pytest.raises(UnknownAgent, match="typo"):
        log.erase(["a", "typo"])
    for tags in ({"customer": "d"}, {"absent": ""}, {"customer": "' OR 1 OR '%(name)s"}):
        with pytest.raises(NotFound, match="No agent has"):
            log.erase(tags=tags)
    with pytest.raises(InvalidInput, match="dryrun"):
        log._http.request("POST", "/v1/erase", json={"agents": ["a"], "dryrun": True})
    log.store.engine.command("ALTER TABLE timeline DETACH PARTITION tuple()")
    with pytest.raises(Conflict, match="detached"):
        log.erase("a")
    log.store.engine.command("ALTER TABLE timeline ATTACH PARTITION tuple()")
    result = log.verify()
    assert (result.ok, result.records) == (True, 2)


def test_an_erasure_that_stops_at_any_step_is_finished_after_a_restart(log, monkeypatch):
    def fail(*_, **__):
        raise Unavailable("Stopped here.")

    for table in TABLES:
        log.store.engine.command(f"ALTER TABLE {table} MODIFY SETTING old_parts_lifetime = 0")
    a = customer("a")
    agent_id = a.records[0].agent_id
    put(log.store, a, counting("other", 1))
    with monkeypatch.context() as patch, pytest.raises(Unavailable, match="not complete"):
        patch.setattr(removal.Tombstones, "add", fail)
        log.erase(agent_id)
    assert log.problems() == [("erased", agent_id, None)]
    log.restart()
    with pytest.raises(Unavailable):
        log.auditor.finish_erasures(fail)
    for step in ("purge", "write_text"):
        log.restart()
        with monkeypatch.context() as patch, pytest.raises(Unavailable):
            patch.setattr(removal, step, fail)
            log.auditor.finish_erasures(log.forget)
    log.restart()
    log.auditor.finish_erasures(log.forget)

    assert list(log.forgotten) == [agent_id]
    assert tables_holding(log.store, SECRET) == set()
    assert len(list((log.folder / "seals/receipts").iterdir())) == 1
    # Asking again gives the receipt that names the agent.
    assert verify_receipt(log.erase(agent_id).receipt, log.public_key()).agents == [agent_id]

    # A sink that stalled between its look at the tombstones and its insert.
    put_unseen(log.store, a)
    log.seal()
    assert tables_holding(log.store, SECRET) == set()
    assert log.verify().ok
