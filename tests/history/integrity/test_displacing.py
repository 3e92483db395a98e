"""Who may do what to sealed history, and what each check then says."""

import json

import pytest

from statelog_history.integrity import sealing
from statelog_history.reader import Reader
from statelog_schemas.errors import BrokenChain, Conflict, Unavailable
from statelog_schemas.proofs.notes import to_base64
from statelog_sinks.clickhouse.tombstones import ERASED, Tombstones, digest
from tests.support.audited import counting
from tests.support.chains import Chain, stray
from tests.support.stores import put, reopened, tamper


def state(log, agent_id, version=None):
    return Reader(log.store).head(agent_id, version).state


def paid(amount, **fields):
    return Chain("a", {"paid": 0}, **fields).add({"paid": amount})


def kinds(result):
    return [problem.kind for problem in result.problems]


def each_check(log, kept):
    """The problems of the whole log, of the agent and of its export, against a seal."""
    key = log.public_key()
    checks = log.verify(seal=kept, key=key), log.verify("a", seal=kept, key=key)
    return [kinds(each) for each in (*checks, log.export("a", log.folder / "export", seal=kept))]


@pytest.mark.parametrize("way", ["a resolve", "a lower partition", "a resolve past a gap"])
def test_a_writer_cannot_displace_what_is_sealed(either_log, way):
    log, true = either_log, paid(9000)
    put(log.store, true, partition=3)
    log.seal()
    if way == "a resolve past a gap":
        put(log.store, [stray(true, 50, "w1")], partition=3)
        log.seal()
    forged = paid(5, writer="forger")
    if way != "a lower partition":
        forged.add({"paid": 5}, kind="resolve", anchor_reason="resolve")
    with reopened(log.store) as sink:
        alerts = put(sink, forged, partition=0 if way == "a lower partition" else 3)
    expected = {"Divergence"} | (set() if way == "a lower partition" else {"RefusedResolve"})
    assert {each.rule for each in alerts if each.status == "firing"} == expected
    for _ in range(2):
        assert state(log, "a", 1) == {"paid": 9000}
        assert log.store.engine.rows("SELECT new FROM changes WHERE version = 1") == [["9000"]]
        assert not log.verify().ok
        log.seal()
        assert log.expire("now").agents == 0


def test_a_resolve_that_lands_in_the_middle_of_a_seal_is_undone(log, monkeypatch):
    true = paid(9000)
    put(log.store, true)
    write = sealing.write_sealed_heads

    def late(*arguments):
        put(log.store, paid(5, writer="forger").add({"paid": 5}, kind="resolve"))
        assert state(log, "a", 1) == {"paid": 5}
        write(*arguments)

    monkeypatch.setattr(sealing, "write_sealed_heads", late)
    log.seal()
    assert state(log, "a", 1) == {"paid": 9000}
    assert log.problems() == [("divergence", "a", 0)]


def test_an_admin_can_and_every_check_against_an_earlier_seal_names_it(log):
    true = paid(9000)
    put(log.store, true.records[:1])
    before_the_fork = log.seal()
    put(log.store, true)
    before_the_rival = log.seal()
    put(log.store, true.branch(0).add({"paid": 5}))
    with_the_rival = log.seal()
    log.resolve("a", "w2")
    assert state(log, "a", 1) == {"paid": 5}

    assert each_check(log, before_the_rival) == each_check(log, with_the_rival) == 3 * [["displaced"]]
    assert log.problems(seal=before_the_rival) == [("displaced", "a", 1)]
    assert each_check(log, before_the_fork) == each_check(log, log.latest_seal()) == 3 * [[]]
    assert [notice.kind for notice in log.verify(seal=before_the_fork).notices] == ["resolve"]
    # The branch that lost cannot take the line back.
    put(log.store, true.add({"paid": 9000}, kind="resolve"))
    assert state(log, "a", 1) == {"paid": 5}


def test_an_admins_resolve_that_a_crash_cut_short_is_sealed_later(log):
    first = paid(9000)
    second = first.branch(0).add({"paid": 5})
    put(log.store, first, second)
    log.seal()
    resolve = second.add({"paid": 5}, kind="resolve", anchor_reason="resolve").records[-1]
    with pytest.raises(ZeroDivisionError):
        log.auditor.resolve(resolve, lambda: 1 / 0)
    log.restart()
    put(log.store, first.add({"paid": 9001}))
    log.seal()
    assert state(log, "a") == {"paid": 9001}
    put(log.store, [resolve])
    log.seal()
    assert (state(log, "a"), log.problems()) == ({"paid": 5}, [])


def test_whoever_has_the_tables_can_move_the_main_line_but_not_unnoticed(log):
    put(log.store, paid(9000))
    kept = log.seal()
    log.store.engine.command("TRUNCATE TABLE sealed_heads")
    forged = paid(5, writer="forger").add({"paid": 5}, kind="resolve")
    put(log.store, forged)
    assert state(log, "a", 1) == {"paid": 5}
    assert not log.verify().ok and not log.verify("a", seal=kept).ok
    # The next seal goes by the tree, and so puts the sealed line back.
    log.seal()
    assert state(log, "a", 1) == {"paid": 9000}


def test_an_agent_is_not_exported_while_reads_take_another_line(log):
    put(log.store, paid(9000))
    log.seal()
    log.store.engine.command(
        "INSERT INTO divergences (agent_id, revision, off_line) "
        "SELECT agent_id, 1, [(version, reinterpretAsUInt64(hash))] FROM records WHERE version = 1"
    )
    with pytest.raises(BrokenChain, match="divergences"):
        log.export("a", log.folder / "export")


@pytest.mark.parametrize("erase_first", [False, True])
def test_a_history_under_another_id_key_is_not_ok(log, erase_first):
    put(log.store, paid(9000))
    kept = log.seal()
    if erase_first:
        log.erase("a")
    for table in ("records", "timeline", "heads", "sealed_heads", "tombstones"):
        log.store.engine.command(f"TRUNCATE TABLE {table}")
    secret = log.folder / "keys/secret.json"
    secret.write_text(json.dumps(json.loads(secret.read_text()) | {"id_key": to_base64(bytes(32))}))
    log.restart()
    put(log.store, paid(5))
    log.seal()
    whole, alone, exported = each_check(log, kept)
    assert (whole, alone, exported) == (
        ["key"] + ["removed"] * (not erase_first),
        ["key", "unsealed"],
        ["unsealed"],
    )


def test_a_seal_vouches_for_no_agent_that_came_after_it(log):
    put(log.store, counting("earlier", 1))
    kept = log.seal()
    put(log.store, paid(1))
    assert each_check(log, kept) == [[], ["unsealed"], ["unsealed"]]
    assert [each.message for each in log.verify(seal=kept).notices] == [
        "Agents that your seal does not hold: 1."
    ]


@pytest.mark.parametrize(("victim", "first_kept"), [("a", ERASED), ("a", 99), ("not-yet-begun", ERASED)])
def test_a_tombstone_without_a_sealed_erasure_is_named_and_deletes_nothing(either_log, victim, first_kept):
    log, a, key = either_log, paid(9000), bytes(32)
    put(log.store, a, counting("b", 3, anchors=[2]))
    log.seal()
    Tombstones(log.store).add(key, {digest(key, victim).hex(): first_kept})
    named = [("tombstone", "a" if victim == "a" else "", None)]
    assert log.problems() == named
    assert log.problems("a") == (named if victim == "a" else [])
    for removal in (lambda: log.expire("now"), lambda: log.erase("b")):
        with pytest.raises(Conflict, match="tombstone is unaccounted for"):
            removal()
    a.add({"paid": 1})
    later = (a if victim == "a" else counting(victim, 0)).records[-1]
    with pytest.raises(Unavailable, match="no seal accounts for"):
        log.auditor.refuse_false_tombstones(log.store.first_kept([victim]))
    put(log.store, [later])

    condition = log.verify().problems[0].message.partition("tombstones: ")[2].rstrip(".")
    tamper(log.store, f"ALTER TABLE tombstones DELETE WHERE {condition}")
    # A sink that has read the false row goes by it no longer.
    put(log.store, a)
    assert (state(log, "a"), log.problems()) == (a.states[-1], [])


def test_swapping_a_true_tombstone_for_a_false_one_is_named(log):
    put(log.store, paid(1))
    log.erase("a")
    assert log.problems() == []
    log.store.engine.command("TRUNCATE TABLE tombstones")
    Tombstones(log.store).add(bytes(32), {digest(bytes(32), "b").hex(): ERASED})
    assert log.problems() == [("tombstone", "", None)]


@pytest.mark.parametrize(
    ("version", "writer", "anchored"),
    [(10**12, "w1", True), (2**63 - 1, "stranger", False), (40, "stranger", True), (6, "stranger", False)],
)
def test_a_stray_is_set_aside_and_the_true_line_goes_on(log, version, writer, anchored):
    true = counting("a", 3)
    put(log.store, true)
    log.seal()
    [alert] = put(log.store, [stray(true, version, writer, anchored)])
    assert (alert.rule, alert.version, alert.status) == ("Stray", version, "firing")
    log.seal()
    assert (state(log, "a"), log.problems()) == ({"n": 3}, [("stray", "a", version)])

    put(log.store, true.add({"n": 4}).records[-1:])
    kept = log.seal()
    assert state(log, "a") == {"n": 4}
    assert log.store.engine.rows("SELECT version FROM agents") == [[4]]
    assert log.export("a", log.folder / "export", seal=kept).earlier_seal_version == 4
    log.resolve("a")
    assert each_check(log, kept) == 3 * [[]]


def test_records_after_a_true_gap_are_no_strays_once_there_are_two(log):
    true = counting("a", 5)
    resumed = true.branch(5).add({"n": 6}, anchor_reason="resume").add({"n": 7})
    put(log.store, true.records[:3])
    assert [each.status for each in put(log.store, resumed.records[6:7])] == ["firing"]
    assert [(each.rule, each.status) for each in put(log.store, resumed.records[7:])] == [
        ("Stray", "resolved")
    ]
    assert (state(log, "a"), log.problems()) == ({"n": 7}, [("gap", "a", 3)])
    log.seal()
    # What was sealed beyond the gap also fixes what may fill it.
    put(log.store, true.branch(2, "forger").add({"n": -3}).add({"n": -4}).add({"n": -5}))
    assert state(log, "a") == {"n": 7}
    put(log.store, true)
    assert state(log, "a", 5) == {"n": 5}


def test_an_admin_can_set_aside_false_records_that_passed_for_a_gap(log):
    true = counting("a", 3)
    put(log.store, true, [stray(true, 40, "w1")])
    log.seal()
    assert state(log, "a") == {"n": "stray"}
    log.resolve("a", true.records[-1].hash.hex()[:8])
    assert (state(log, "a"), log.problems()) == ({"n": 3}, [])
