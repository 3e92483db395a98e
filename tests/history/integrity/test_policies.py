"""Retention by type, tag and id, and the removal of whole agents."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from statelog.history.integrity import verify_receipt
from statelog_history.admin import purge, removal
from statelog_history.reader import Reader
from statelog_schemas.errors import InvalidInput, Unavailable, UnknownAgent
from statelog_schemas.messages.alerts import divergence_alert
from statelog_schemas.record.framing import join_batch
from statelog_schemas.record.marks import RUN, RUN_STATUS
from statelog_schemas.teams import WHOLE_FLEET
from statelog_schemas.times import now_us
from statelog_server.api.ingest import take_records, written_records
from statelog_server.runtime.retention import StandingRetention
from statelog_sinks.clickhouse.store import Entry
from statelog_sinks.clickhouse.tombstones import Tombstones
from tests.support.audited import counting
from tests.support.chains import START_US, Chain
from tests.support.stores import entries, put, reopened, tamper

ENDED = {"default": {"keep": "30d"}}
IDLE = {"default": {"keep": "30d", "remove": "idle"}}


def ended(agent_id, **fields):
    return counting(agent_id, 2, **fields).add({"n": 2}, kind="end")


def with_runs(agent_id, *marks):
    chain = Chain(agent_id, {"n": 0})
    for number, (run, status) in enumerate(marks, 1):
        chain.add({"n": number}, ext={RUN: run, RUN_STATUS: status}, anchor_reason="size")
    return chain


def policy(name, keep, remove=None, **agents):
    return {"name": name, "agents": agents, "keep": keep} | ({"remove": remove} if remove else {})


def alert_on(agent_id, **fields):
    return replace(divergence_alert(agent_id, "test", 1, START_US), **fields)


def stored(log):
    return dict(log.store.engine.rows("SELECT agent_id, min(version) FROM records GROUP BY agent_id"))


def would_go(log, policies):
    return log.expire(policies=policies, dry_run=True).removed


def test_every_table_with_an_agents_id_is_cleared(chdb_store):
    rows = chdb_store.engine.rows(
        "SELECT table FROM system.columns WHERE database = currentDatabase() AND name = 'agent_id' AND table "
        "IN (SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree')"
    )
    assert {table for (table,) in rows} <= {*purge.TABLES_BY_VERSION, *purge.TABLES_BY_AGENT}


def test_an_ended_agent_goes_whole_and_the_rest_verifies(either_log):
    log, store = either_log, either_log.store
    done, long = ended("done"), counting("long", 5, anchors=[4])
    put(store, done, long, with_runs("chat", ("r", "running"), ("r", "succeeded")))
    naming = alert_on("long", related=["done"], status="resolved")
    store.insert_alerts([alert_on("done"), naming])
    store.engine.insert("replayed_states", ["agent_id", "version"], [["done", 3]])
    kept = {"seal": log.seal(), "key": log.public_key()}

    plan = log.expire(policies=IDLE, dry_run=True)
    assert (plan.removed, plan.agents, plan.records) == (["chat", "done"], 3, 11)
    assert (len(stored(log)), log.latest_seal(), log.forgotten) == (3, kept["seal"], {})
    assert log.expire(policies=IDLE) == plan
    assert list(log.forgotten) == ["chat", "done"]

    with reopened(store) as sink:
        assert put(sink, done, long) == []
        sink.insert_alerts([alert_on("done"), replace(naming, id="later")])
    for table in ("records", "timeline", "heads", "sealed_heads", "replayed_states", "alert_log"):
        assert {name for (name,) in store.engine.rows(f"SELECT agent_id FROM {table}")} <= {"long"}, table
    assert store.engine.rows("SELECT related FROM alerts") == 2 * [[["done"]]]
    assert Reader(store).head("long").state == {"n": 5}

    result = log.verify(**kept)
    assert (result.problems, result.expired_agents, result.erased_agents, result.cut_agents) == ([], 2, 0, 1)
    assert [each.kind for each in result.notices] == ["cut", "expiry"]
    one = log.verify("done", **kept)
    assert (one.ok, [(each.kind, each.version) for each in one.notices]) == (True, [("expiry", 3)])
    with pytest.raises(UnknownAgent, match="removed by retention"):
        log.export("done", log.folder / "export")


def test_an_agent_that_is_deleted_by_hand_does_not_pass_for_expired(log):
    put(log.store, ended("expired"), ended("deleted", agent_type="kept"))
    log.expire(policies={"policies": [policy("tests", "1d", type="test")]})
    for table in ("records", "timeline", "heads"):
        tamper(log.store, f"ALTER TABLE {table} DELETE WHERE agent_id = 'deleted'")
    assert [kind for kind, *_ in log.problems()] == ["removed"]


def test_only_finished_agents_go(log):
    finished = ("r", "running"), ("r", "failed")
    lost = with_runs("waiting-on-the-main-line", ("r", "waiting"))
    put(
        log.store,
        ended("ended"),
        with_runs("idle", *finished),
        with_runs("running", *finished, ("s", "running")),
        with_runs("waiting", ("w", "waiting"), *finished),
        with_runs("ended-but-waiting", ("w", "waiting")).add({}, kind="end"),
        counting("no-runs", 2),
        ended("reopened").add({"n": 9}),
        ended("young", start_us=now_us()),
        lost,
        lost.branch(0).add({"n": 5}).add({"n": 6}, ext={RUN: "r", RUN_STATUS: "succeeded"}, kind="end"),
    )
    log.resolve("waiting-on-the-main-line")
    log.store.insert([Entry(each, -1, 10**9 + each.version, now_us()) for each in ended("imported").records])
    assert would_go(log, {"default": {"keep": "30d", "remove": "versions"}}) == []
    assert log.expire("now", dry_run=True).removed == []
    assert would_go(log, ENDED) == ["ended"]
    done = log.expire(policies=IDLE)
    assert (done.removed, done.policies[0].unfinished) == (["ended", "idle"], 5)
    # A cut that took the mark of the waiting run would let the next round remove its agent.
    assert stored(log)["waiting"] == 1
    assert would_go(log, IDLE) == []


def test_the_first_policy_that_fits_decides(log):
    put(
        log.store,
        ended("held", agent_type="chat", tags={"hold": "legal"}),
        ended("chat", agent_type="chat"),
        ended("loan", agent_type="loan"),
        ended("tmp_1", agent_type="loan"),
        ended("tmpx1", agent_type="loan"),
        ended("quoted", tags={"it's %(x)s": "\\"}),
        ended("other"),
    )
    named = [
        policy("hold", "forever", tags={"hold": ["tax", "legal"]}),
        policy("scratch", "1h", id="tmp_*"),
        policy("chats", "30d", type="chat"),
        policy("loans", "36500d", type=["loan"]),
        policy("odd", "1d", tags={"it's %(x)s": "\\"}),
        policy("typo", "1d", type="chat", tags={"absent": ""}),
    ]
    plan = log.expire(policies={"policies": named}, dry_run=True)
    assert plan.removed == ["chat", "quoted", "tmp_1"]
    assert [each.agents for each in plan.policies] == [1, 1, 1, 2, 1, 0, 1]
    assert would_go(log, {"policies": named} | ENDED) == ["chat", "other", "quoted", "tmp_1"]
    assert "held" in would_go(log, {"policies": named[::-1]})


def test_a_later_record_can_lengthen_an_agents_life_but_not_shorten_it(log):
    test, end = {"env": "test"}, {"kind": "end"}
    put(
        log.store,
        counting("held-later", 1, tags=test).add({}, tags={"hold": "1"}, **end),
        counting("retagged", 1).add({}, tags=test, **end),
        counting("upgraded", 1, tags=test).add({}, tags={"env": "live"}, **end),
        counting("reopened-without-tags", 1, tags=test).add({}, tags={}, **end),
        counting("long", 2, anchors=[1], tags=test).add({}, tags={}, anchor_reason="size"),
    )
    named = [policy("hold", "forever", tags={"hold": 1}), policy("tests", "1d", tags=test)]
    assert log.expire(policies={"policies": named}).removed == ["reopened-without-tags"]
    assert stored(log)["long"] == 1


def test_the_servers_own_holds_outrank_a_single_run(log, tmp_path):
    put(log.store, *(ended(name, agent_type=name, anchors=[2], tags={"hold": "1"}) for name in "abc"))
    with pytest.raises(InvalidInput, match="no retention of its own"):
        log.expire()
    (file := tmp_path / "policies.yml").write_bytes(
        b"\xef\xbb\xbfpolicies:\r\n"
        b"  - {name: short, agents: {type: a}, keep: 1d}\r\n\r\n"
        b"  - {name: hold, agents: {type: [a, b]}, keep: forever}\r\n"
    )
    log.settings.retention = StandingRetention(file=file)
    assert log.expire(dry_run=True).removed == would_go(log, file) == ["a"]
    assert would_go(log, ENDED) == ["a", "c"]
    assert log.expire("now").removed == []
    assert stored(log) == {"a": 2, "b": 0, "c": 2}
    (once := tmp_path / "once.yml").write_text("default: {keep: 6m}")
    with pytest.raises(InvalidInput, match=r"once\.yml:1:17: m could be"):
        log.expire(policies=once)
    file.write_text("policies: [")
    with pytest.raises(InvalidInput, match=r"policies\.yml:1"):
        log.expire("now")


def test_doubtful_policies_remove_nothing(log):
    put(log.store, ended("a"))
    one = policy("p", "1d", type="test")
    mistakes = {
        'did you mean "agents"': {"policies": [{"name": "p", "agent": {"type": "x"}, "keep": "1d"}]},
        'did you mean "tags"': {"policies": [policy("p", "1d", tag={"a": "b"})]},
        "all other agents": {"policies": [policy("p", "1d", tags={})]},
        "no agent would match": {"policies": [policy("p", "1d", type=[])]},
        "is taken": {"policies": [one, one]},
        "at most 100": {"policies": 101 * [one]},
        "minutes or months": {"default": {"keep": "6M"}},
        "expected forever, or a period": {"default": {"keep": 90}},
        "removes nothing": {"default": {"keep": "forever", "remove": "idle"}},
        'unknown value "all"': {"default": {"keep": "1d", "remove": "all"}},
        "or both": {},
    }
    for words, policies in mistakes.items():
        with pytest.raises(InvalidInput, match=words):
            log.expire(policies=policies)
    with pytest.raises(InvalidInput, match="Drop one"):
        log.expire("now", policies=ENDED)
    assert stored(log) == {"a": 0}


def test_evidence_and_agents_that_an_open_alert_names_stay(log):
    diverged = ended("diverged")
    put(log.store, diverged, diverged.branch(0).add({"n": 9}), *map(ended, ("edited", "x", "y", "p", "q")))
    put(log.store, counting("live", 1))
    tamper(log.store, "ALTER TABLE records UPDATE intent = 'x' WHERE agent_id = 'edited' AND version = 1")
    naming = {"live": "x", "x": "y", "p": "q", "q": "p"}
    log.store.insert_alerts([alert_on(name, related=[other]) for name, other in naming.items()])
    plan = log.expire(policies=ENDED, dry_run=True)
    assert (plan.removed, plan.skipped) == (["p", "q"], ["diverged", "edited"])


def test_an_agent_that_is_written_to_at_the_last_moment_stays(log):
    late, paused = ended("late"), set()
    put(log.store, late, ended("quiet"), ended("paused"))

    def store_what_was_acknowledged(_):
        log.auditor.refuse_closing(["other"])
        with pytest.raises(Unavailable, match="about to remove"):
            log.auditor.refuse_closing(["other", "quiet"])
        # The route takes the record, but does not acknowledge it before retention has decided.
        body = join_batch(late.add({"n": 3}).messages[-1:])
        with pytest.raises(Unavailable, match="about to remove"):
            take_records(log, SimpleNamespace(name="w", team=WHOLE_FLEET), written_records(body))
        paused.add("paused")

    log.in_use = paused.intersection
    log.pipeline.ingest = lambda records, _: put(log.store, records)
    log.pipeline.wait_stored = store_what_was_acknowledged
    assert log.expire(policies=ENDED).removed == ["quiet"]
    log.auditor.refuse_closing(["late", "quiet"])
    assert (stored(log), log.problems()) == ({"late": 0, "paused": 0}, [])


def test_a_crash_delays_a_removal_and_a_record_in_between_raises_an_alert(log, monkeypatch):
    def fail(*_, **__):
        raise Unavailable("Stopped here.")

    a, b = ended("a"), ended("b")
    put(log.store, a, b)
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr(removal.Tombstones, "add", fail)
        log.expire(policies=ENDED)
    log.restart()
    log.store.insert([Entry(a.add({"n": 3}, time_us=now_us()).records[-1], -1, 10**9, now_us())])
    log.auditor.finish_erasures(log.forget)
    assert (stored(log), list(log.forgotten), log.problems()) == ({}, ["a", "b"], [])
    assert log.store.engine.rows("SELECT rule, agent_id FROM alerts") == [["ExpiredId", "a"]]

    tombstones = Tombstones(log.store)
    tombstones.refresh()
    assert tombstones.reuse_alerts(entries(b)) == []
    assert [each.agent_id for each in tombstones.reuse_alerts(entries(ended("b", start_us=now_us())))] == [
        "b"
    ]

    # An expired agent can still be erased, for a receipt, and then no alert names it.
    for table in ("records", "timeline", "heads", "alert_log", "sealed_heads"):
        log.store.engine.command(f"ALTER TABLE {table} MODIFY SETTING old_parts_lifetime = 0")
    assert verify_receipt(log.erase("a").receipt, log.public_key()).agents == ["a"]
    assert log.store.engine.rows("SELECT id FROM alerts") == []
    result = log.verify()
    assert (result.problems, result.erased_agents, result.expired_agents) == ([], 1, 1)
