from dataclasses import replace

import pytest

from statelog_history.reader import Reader
from statelog_schemas.errors import UnknownVersion
from statelog_schemas.record.chain import advance
from statelog_schemas.times import from_us, now_us
from statelog_sinks.clickhouse.store import Entry
from tests.support.audited import counting
from tests.support.chains import START_US, stray
from tests.support.stores import put, reopened, tamper


def at_version(version):
    return from_us(START_US + version * 1_000_000)


def lowest(store, table="records"):
    return dict(store.engine.rows(f"SELECT agent_id, min(version) FROM {table} GROUP BY agent_id"))


def test_what_remains_after_a_cut_replays_and_verifies(either_log):
    log, store = either_log, either_log.store
    long, short = counting("long", 2), counting("short", 3)
    put(store, long, short)
    kept = {"seal": log.seal(), "key": log.public_key()}
    put(store, long := counting("long", 12, anchors=[3, 6, 9]))

    assert log.expire(at_version(8), dry_run=True).records == 6
    assert lowest(store) == {"long": 0, "short": 0}
    done = log.expire(at_version(8))
    assert (done.agents, done.records) == (1, 6)
    with reopened(store) as sink:
        put(sink, long.add({"n": 13}), short)
    assert lowest(store) == lowest(store, "timeline") == {"long": 6, "short": 0}
    assert [Reader(store).head("long", n).state for n in range(6, 14)] == [{"n": n} for n in range(6, 14)]
    with pytest.raises(UnknownVersion, match="expired"):
        Reader(store).head("long", 5)
    result = log.verify(**kept)
    assert (result.problems, result.records, result.cut_agents) == ([], 12, 1)

    assert log.expire(at_version(8)).agents == 0
    assert log.expire(at_version(100)).records == 3
    exported = log.export("long", log.folder / "export", seal=kept["seal"])
    assert (exported.problems, exported.first_version, exported.last_version) == ([], 9, 13)
    for checked in (exported, log.verify(**kept), log.verify("long", **kept)):
        assert [(each.kind, each.agent_id, each.version) for each in checked.notices] == [("cut", "long", 9)]


def test_a_cut_that_was_not_sealed_is_a_gap(log):
    put(log.store, counting("a", 8, anchors=[3, 6]))
    log.expire(at_version(3))
    for table in ("records", "timeline"):
        tamper(log.store, f"ALTER TABLE {table} DELETE WHERE version < 6")
    assert log.problems() == [("gap", "a", 3)]


def test_retention_keeps_the_evidence_of_tampering_and_of_open_divergences(log):
    diverged = counting("diverged", 6, anchors=[4])
    put(log.store, counting("edited", 6, anchors=[4]), diverged, diverged.branch(1).add({"n": 20}))
    tamper(log.store, "ALTER TABLE records UPDATE intent = 'x' WHERE agent_id = 'edited' AND version = 1")
    done = log.expire(at_version(100))
    assert (done.agents, done.skipped) == (0, ["diverged", "edited"])


def test_a_cut_never_strands_a_branch(log):
    main = counting("a", 2, anchors=[2])
    branch = main.branch(0).add({"n": 10}).add({"n": 20}).add({"n": 30}).add({"n": 40}, anchor_reason="size")
    put(log.store, main, branch)
    put(log.store, main.add({"n": 2}, kind="resolve"))
    assert log.expire(at_version(100)).agents == 0
    put(log.store, main.add({"n": 4}).add({"n": 5}, anchor_reason="size").add({"n": 6}))
    assert log.expire(at_version(100)).agents == 1
    assert lowest(log.store) == {"a": 5}
    assert log.problems() == []
    assert Reader(log.store).head("a").state == {"n": 6}


def test_a_backdated_record_makes_no_newer_one_expire(log):
    chain = counting("a", 6, anchors=[2, 5])
    chain.head = replace(chain.head, time_us=0)
    put(log.store, chain.add({"n": 7}, anchor_reason="size"))
    assert log.expire(at_version(4)).records == 2
    assert Reader(log.store).head("a", 3).state == {"n": 3}


def test_a_record_from_a_clock_that_is_ahead_does_not_hold_retention_up(log):
    chain = counting("a", 1).add({"n": 2}, time_us=now_us() + 10**13)
    chain.head = replace(chain.head, time_us=START_US)
    put(log.store, chain.add({"n": 3}, anchor_reason="size"))
    assert log.expire(at_version(100)).records == 3


def test_a_displaced_branch_is_kept_for_a_full_period(log):
    first = counting("a", 3)
    second = first.branch(0).add({"n": 10}).add({"n": 20}).add({"n": 30})
    put(log.store, first, second)
    log.seal()
    record = second.add({"n": 30}, kind="resolve", anchor_reason="resolve").records[-1]
    log.auditor.resolve(record, lambda: log.store.insert([Entry(record, -1, 10**9, now_us())]))
    # By their own times all records are old, and the resolve is an anchor at which to cut.
    assert log.expire("1h ago").agents == 0
    assert log.expire("now").records == 4
    assert log.problems() == []


def test_a_stray_stays_settled_after_its_resolve_has_expired(log):
    chain = counting("a", 2)
    put(log.store, chain, [stray(chain, 10**12)])
    resolve = log.resolve("a")
    chain.head = advance(chain.head, resolve)
    put(log.store, chain.add({"n": 4}, anchor_reason="size", time_us=resolve.time_us))
    assert log.verify().problems == []
    assert log.expire("now").records == 4
    assert log.problems() == []
