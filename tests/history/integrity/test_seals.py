import shutil
import sqlite3
from contextlib import closing

import pytest

from statelog_history.integrity.sealing import MARKS, changes_since
from statelog_history.integrity.tree import TreeReader
from statelog_schemas.errors import SetupError
from statelog_schemas.proofs.notes import BadProof, Signer
from statelog_sinks.clickhouse.store import Entry
from tests.support.audited import counting
from tests.support.chains import START_US, Chain
from tests.support.stores import put, tamper


def remove(store, where):
    """Delete rows as someone would who also covers their tracks in the derived tables."""
    tamper(store, f"ALTER TABLE records DELETE WHERE {where}")
    for table in ("timeline", "heads"):
        store.engine.command(f"TRUNCATE TABLE {table}")
    store.repair(full=True)


def rebuilt(agent_id):
    return Chain(agent_id, {"n": 0}).add({"n": -1}).add({"n": 2}).add({"n": 3})


def test_a_cut_tail_a_rebuilt_chain_and_a_removed_agent_fail_against_a_seal(either_log):
    log, store = either_log, either_log.store
    put(store, *(counting(name, 3) for name in ("cut", "rebuilt", "removed", "intact")))
    kept = {"seal": log.seal().text, "key": str(log.public_key())}
    remove(store, "(agent_id = 'cut' AND version > 1) OR agent_id IN ('rebuilt', 'removed')")
    put(store, rebuilt("rebuilt").add({"n": 4}))
    # Sealing the forgery does not launder it.
    log.seal()
    expected = [("seal", "cut", 2), ("seal", "rebuilt", 3), ("removed", "", None)]
    assert log.problems(**kept) == log.problems() == expected
    assert log.problems("removed", **kept) == [("seal", "removed", 0)]
    assert log.verify("intact", **kept).ok


def test_whoever_holds_the_key_still_cannot_contradict_a_kept_seal(log):
    put(log.store, counting("a", 3), counting("b", 3))
    kept = {"seal": log.seal(), "key": log.public_key()}
    remove(log.store, "agent_id = 'a'")
    shutil.rmtree(log.folder / "seals")
    log.restart()
    log.seal()
    assert "cut back or replaced" in log.verify(**kept).problems[-1].message

    put(log.store, rebuilt("a"), counting("c", 1))
    later = log.seal()
    assert log.verify().ok
    assert "does not extend your seal" in log.verify(**kept).problems[-1].message
    assert not log.seal_extends(kept["seal"], later, key=kept["key"])


def test_a_server_with_another_key_fails(log):
    put(log.store, counting("a", 1))
    kept = {"seal": log.seal(), "key": log.public_key()}
    for folder in ("keys", "seals"):
        shutil.rmtree(log.folder / folder)
    log.restart()
    log.seal()
    assert "server's seal is not valid" in log.verify(**kept).problems[0].message
    with pytest.raises(BadProof, match="not among those"):
        log.verify(seal=kept["seal"], key=Signer("other", bytes(32)).public)


def test_the_client_checks_the_leaves_itself(log, monkeypatch):
    put(log.store, counting("a", 3), counting("b", 3))
    log.seal()
    remove(log.store, "agent_id = 'a' AND version = 3")
    with monkeypatch.context() as lying:
        lying.setattr(TreeReader, "leaves_of", lambda *_: [])
        assert log.problems() == [("seal", "a", None), ("seal", "b", None)]
    with closing(sqlite3.connect(log.folder / "seals/tree.db")) as db, db:
        db.execute("UPDATE leaves SET leaf = (SELECT leaf FROM leaves WHERE position = 1) WHERE position = 0")
    assert [problem.message for problem in log.verify().problems] == [
        "The server's leaves do not add up to its own seal."
    ]


def test_sealing_adds_only_what_is_new_and_each_seal_extends_the_last(either_log):
    log, store = either_log, either_log.store
    chains = [counting(f"agent-{n}", 2) for n in range(5)]
    seals = [log.seal()]
    put(store, *chains[:3])
    put(store, *chains[3:], partition=2)
    seals.append(log.seal())
    log.restart()
    assert changes_since(store.engine, log.auditor.tree.note(MARKS))[0] == []

    put(store, chains[0].add({"n": 3}).records[-1:], chains[1].records[:1])
    seals.append(log.seal())
    # Offsets start over in a topic that was made anew.
    store.insert([Entry(chains[4].add({"n": 3}).records[-1], 2, 0, START_US + 1)])
    seals += [log.seal(), log.seal()]
    assert [seal.size for seal in seals] == [0, 5, 6, 7, 7]
    assert all(log.seal_extends(seal, seals[-1], key=log.public_key()) for seal in seals)
    assert not log.seal_extends(seals[2], seals[1], key=log.public_key())
    assert log.verify(seal=log.folder / "seals/latest.seal", key=log.folder / "seals/public.key").ok


def test_the_key_is_private_and_leaves_name_nobody(log):
    put(log.store, counting("customer-agent", 1))
    log.seal()
    assert (log.folder / "keys/secret.json").stat().st_mode & 0o777 == 0o600
    assert all(b"customer-agent" not in path.read_bytes() for path in (log.folder / "seals").iterdir())


@pytest.mark.parametrize(("lost", "why"), [("keys/secret.json", "keys"), ("seals/tree.db", "fewer leaves")])
def test_a_lost_key_or_tree_stops_the_server_from_signing_anew(log, lost, why):
    put(log.store, counting("a", 1))
    log.seal()
    (log.folder / lost).unlink()
    with pytest.raises(SetupError, match=why):
        log.restart()
