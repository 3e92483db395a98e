"""Someone with a write token, with the tables or with the data folder does a random series of things.

Afterwards either every sealed version reads as it did, or each check that covers it says that it does not.
With a write token alone, every sealed version must read as it did. STATELOG_TEST_SEEDS=100 tries more.
"""

import json
import os
import random
import shutil
from contextlib import suppress
from dataclasses import replace

import pytest

from statelog_history.admin import purge
from statelog_history.reader import Reader
from statelog_schemas.errors import StatelogError
from statelog_schemas.proofs.notes import to_base64
from statelog_schemas.times import from_us
from statelog_sinks.clickhouse.tombstones import ERASED, Tombstones, digest
from tests.support.audited import counting
from tests.support.chains import Chain, stray
from tests.support.stores import put, put_unseen, tamper

SEALED_VERSIONS = range(7)
# Retention keeps what is needed from this version's time on.
KEPT_FROM = 2
STEPS = 5


class WithAToken:
    """Sends records to any partition. Meanwhile the server seals and runs retention, as it always does."""

    def __init__(self, log, true, chance):
        self.log, self.store, self.true, self.chance = log, log.store, true, chance

    def act(self):
        name = self.chance.choice(sorted(each for each in dir(self) if each.startswith("do_")))
        with suppress(StatelogError):
            getattr(self, name)()
        return name

    def forgery(self):
        chance, writer = self.chance, self.chance.choice(["w1", "forger"])
        start = chance.randrange(-1, 6)
        forged = Chain("a", {"n": -1}, writer=writer) if start < 0 else self.true.branch(start, writer)
        forged.head = replace(forged.head, time_us=chance.choice([0, forged.head.time_us]))
        for _ in range(chance.randrange(1, 9)):
            forged.add({"n": chance.random()}, anchor_reason=chance.choice(["", "size"]))
        return forged

    def send(self, records):
        put(self.store, records, partition=self.chance.choice([0, 2, 2]))

    def do_branch(self):
        self.send(self.forgery())

    def do_resolve(self):
        self.send(self.forgery().add({"n": "forged"}, kind="resolve", anchor_reason="resolve"))

    def do_stray(self):
        version, writer = self.chance.choice([3, 9, 500, 10**12]), self.chance.choice(["w1", "forger"])
        self.send([stray(self.true, version, writer, kind=self.chance.choice(["mutate", "resolve"]))])

    def do_false_copy(self):
        self.send([replace(self.chance.choice(self.true.records), intent="forged")])

    def do_backdate(self):
        self.true.head = replace(self.true.head, time_us=0)
        self.send(self.true.add({"n": "backdated"}, anchor_reason="size"))

    def do_wait_for_a_seal(self):
        self.log.seal()

    def do_wait_for_retention(self):
        self.log.expire(from_us(self.true.records[KEPT_FROM].time_us))


class WithTheTables(WithAToken):
    def do_delete(self):
        tamper(self.store, f"ALTER TABLE records DELETE WHERE version >= {self.chance.randrange(7)}")

    def do_edit(self):
        edit = self.chance.choice(["ops = []", "anchor_state = '{}'", "time = time - 5"])
        tamper(self.store, f"ALTER TABLE records UPDATE {edit} WHERE version = {self.chance.randrange(7)}")

    def do_insert(self):
        put_unseen(self.store, self.forgery())

    def do_unpin_and_resolve(self):
        self.store.engine.command("TRUNCATE TABLE sealed_heads")
        self.do_resolve()

    def do_hide(self):
        self.store.engine.command(
            "INSERT INTO divergences (agent_id, revision, off_line) "
            "SELECT 'a', toUnixTimestamp64Micro(now64(6)), groupArray((version, reinterpretAsUInt64(hash))) "
            f"FROM records WHERE writer = 'w1' AND version >= {self.chance.randrange(7)}"
        )

    def do_tombstone(self):
        Tombstones(self.store).add(bytes(32), {digest(bytes(32), "a").hex(): self.chance.choice([4, ERASED])})

    def do_cover_tracks(self):
        for table in ("timeline", "heads", "divergences", "tombstones"):
            self.store.engine.command(f"TRUNCATE TABLE {table}")
        self.store.repair(full=True)

    def do_start_over(self):
        for table in ("records", "sealed_heads"):
            self.store.engine.command(f"TRUNCATE TABLE {table}")
        self.do_cover_tracks()
        self.do_branch()


class WithTheFolder(WithTheTables):
    """Has the keys, and so can also do all that an admin can."""

    def do_order_a_resolve(self):
        forged = self.forgery().add({"n": "forged"}, kind="resolve", anchor_reason="resolve")
        self.log.auditor.resolve(forged.records[-1], lambda: self.send(forged))

    def do_cut(self):
        self.log.expire("now")

    def do_erase(self):
        self.log.erase("a")

    def do_change_the_id_key(self):
        secret = self.log.folder / "keys/secret.json"
        changed = {"id_key": to_base64(self.chance.randbytes(32))}
        secret.write_text(json.dumps(json.loads(secret.read_text()) | changed))
        self.log.restart()
        self.do_start_over()

    def do_grow_a_new_tree(self):
        shutil.rmtree(self.log.folder / "seals")
        self.log.restart()
        self.do_start_over()


def reads(store, true):
    """What each sealed version reads, by its number and by its time. An error is None."""
    reader, found = Reader(store), {}
    for version in SEALED_VERSIONS:
        found[version] = None
        with suppress(StatelogError):
            found[version] = reader.head("a", version).state
            if version < SEALED_VERSIONS[-1] and reader.version_at("a", true[version].time_us) != version:
                found[version] = "another version at its time"
    return found


def verdicts(log, kept, key):
    """What each check returns, or None where it raises."""
    checks = {
        "whole log": lambda: log.verify(seal=kept, key=key),
        "one agent": lambda: log.verify("a", seal=kept, key=key),
        "export": lambda: log.export("a", log.folder / "export", seal=kept),
    }
    for name, check in checks.items():
        try:
            yield name, check()
        except StatelogError:
            yield name, None


@pytest.mark.parametrize("seed", range(int(os.environ.get("STATELOG_TEST_SEEDS", "5"))))
@pytest.mark.parametrize("forger", [WithAToken, WithTheTables, WithTheFolder])
def test_sealed_versions_read_the_same_or_every_check_says_so(log, forger, seed, monkeypatch):
    # Waiting for ClickHouse to delete its old files takes seconds, and changes no read.
    monkeypatch.setattr(purge, "_wait_for_old_parts", lambda _: None)
    true = counting("a", SEALED_VERSIONS[-1], anchors=[KEPT_FROM, 5])
    put(log.store, true, partition=2)
    kept, key, records = log.seal(), log.public_key(), list(true.records)
    sealed = {version: {"n": version} for version in SEALED_VERSIONS}

    someone = forger(log, true, random.Random(f"{forger.__name__} {seed}"))
    done = [someone.act() for _ in range(STEPS)]

    now = reads(log.store, records)
    for name, result in verdicts(log, kept, key):
        if name == "export" and now != sealed:
            # An export seals first, which may put the sealed line back.
            now = reads(log.store, records)
        changed = {version for version in sealed if now[version] != sealed[version]}
        if forger is WithAToken:
            assert all(version < KEPT_FROM and now[version] is None for version in changed), done
        if result is not None and result.ok:
            # It passes only where versions were removed, and then it names them.
            removed = {each.kind: each.version for each in result.notices}
            gone_below = len(sealed) if "erasure" in removed else removed.get("cut", 0)
            assert all(version < gone_below and now[version] is None for version in changed), (name, done)
