"""Erasure and retention: the order of their durable steps.

1. The leaves are sealed, in one transaction with a note of the work to do. From here on the removal
   will happen: after a crash, the note is found and the steps below are run again.
2. The tombstones are stored, and sinks drop whatever is redelivered.
3. The pipeline forgets agents that go whole. Their ids are kept nowhere else, so this precedes step 4.
4. The rows are deleted, and after an erasure their files too.
5. An erasure's receipt is written, and the note is cleared.

Retention must not remove an agent that has just been written to. So before step 1 it marks the agents as
*closing*, waits until all that was acknowledged is stored, and leaves out those that got a record. Until
step 2, a writer to a closing agent is asked to try again.
"""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from statelog_history.access.audit import AccessAudit
from statelog_history.admin import selection
from statelog_history.admin.mentions import SoughtTexts
from statelog_history.admin.policies import Policies
from statelog_history.admin.purge import clear_query_logs, purge, refuse_parts_set_aside
from statelog_history.admin.retention import Cut, OldAgent, RetentionPlanner
from statelog_history.integrity.files import write_text
from statelog_history.integrity.keys import Keys
from statelog_history.integrity.scan import among
from statelog_history.integrity.tombstone_check import PENDING_REMOVAL, TombstoneCheck
from statelog_history.integrity.tree import Tree
from statelog_history.integrity.verify import Verifier
from statelog_history.reader import Reader
from statelog_schemas.api.integrity import Erasure, Expiry
from statelog_schemas.errors import InvalidInput, LimitExceeded, UnknownAgent
from statelog_schemas.proofs.receipts import ERASURE_AGENTS_MAX, Receipt
from statelog_schemas.proofs.seals import Leaf, LeafKind, LeafRole
from statelog_schemas.times import now_us
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import ERASED, Tombstones, digest, digest_sql, expired_id_alert

# Takes the erased ids, each with its subject in hexadecimal.
Forget = Callable[[Mapping[str, str]], None]
# Gives those of some agents that must stay for a reason which the records do not show, such as a pause.
InUse = Callable[[Collection[str]], set[str]]


class Removals:
    """The caller runs one method at a time. `growing` is held by whoever adds leaves."""

    def __init__(
        self,
        store: Store,
        keys: Keys,
        tree: Tree,
        growing: threading.Lock,
        receipts: Path,
        access: AccessAudit,
    ) -> None:
        self._store, self._keys, self._tree = store, keys, tree
        self._growing, self._receipts, self._access = growing, receipts, access
        self.tombstones = Tombstones(store)
        self.closing: frozenset[str] = frozenset()
        self._check = TombstoneCheck(store.engine, keys, tree)

    def plan_erasure(
        self, agents: Sequence[str], tags: Mapping[str, str], elsewhere: Sequence[str], sought: SoughtTexts
    ) -> Erasure:
        if not agents and not tags:
            raise InvalidInput("Say which agents to erase, by id or by tag.")
        engine = self._store.engine
        chosen = set(agents) | (selection.tagged_agents(engine, tags) if tags else set())
        if len(chosen) > ERASURE_AGENTS_MAX:
            raise LimitExceeded(f"One erasure takes at most {ERASURE_AGENTS_MAX:,} agents. Add another tag.")
        absent = set(agents) - selection.stored_agents(engine, among(agents)) if agents else set()
        with self._tree.reading() as tree:
            # One that is only sealed may be erased, and an erased one again, for a receipt that got lost.
            if unknown := sorted(a for a in absent if not tree.latest_leaf(self._keys.subject(a))):
                raise UnknownAgent(f"No record of agent {unknown[0]!r} is stored.", agent_id=unknown[0])
        refuse_parts_set_aside(engine)
        self._check.refuse_unsealed()
        mentions, sentences = sought.find(Reader(self._store), sorted(chosen))
        plan = selection.plan_erasure(self._store, sorted(chosen), [*sentences, *elsewhere])
        return replace(plan, mentions=mentions)

    def erase(self, plan: Erasure, forget: Forget, sought: SoughtTexts) -> Erasure:
        self.finish(forget)
        time_us = now_us()
        leaves = [Leaf(LeafKind.ERASURE, self._keys.subject(agent), time_us=time_us) for agent in plan.agents]
        facts = {"time_us": time_us, "records": plan.records, "remains": plan.remains}
        pending = self._begin(leaves, dict.fromkeys(plan.agents, ERASED), facts)
        receipt = self._finish_erasure(pending, forget, plan.agents)
        # Only the caller's copy names anyone, so these are added last, and never written down here.
        salts = {agent: self._keys.salt(agent) for agent in plan.agents}
        unnamed = [salts.pop(agent) for agent in plan.agents if sought.are_in(agent)]
        receipt = replace(
            receipt, salts=salts, unnamed=unnamed, mentions=[*map(sought.hidden, plan.mentions)]
        )
        return replace(plan, remains=receipt.remains, receipt=receipt.sign(self._keys.signer))

    def expire(
        self,
        policies: Policies,
        verifier: Verifier,
        forget: Forget,
        wait_stored: Callable[[], object],
        in_use: InUse,
        *,
        dry_run: bool,
    ) -> Expiry:
        """Only agents that verify lose anything, so that retention destroys no evidence of tampering."""
        self._check.refuse_unsealed()
        planner = RetentionPlanner(self._store.engine, policies, now_us())
        agents, old = planner.agents_by_policy(), planner.old_agents()
        finished = {each.agent_id: each.hash for each in old if each.finished}
        sound = verifier.sound(finished, last=True)
        skipped = finished.keys() - sound
        free = sound - in_use(sound) if sound else sound
        removed = planner.without_the_named(each for each in old if each.agent_id in free)
        if removed and not dry_run:
            refuse_parts_set_aside(self._store.engine)
            batches = [
                removed[at : at + ERASURE_AGENTS_MAX] for at in range(0, len(removed), ERASURE_AGENTS_MAX)
            ]
            removed = [
                each for some in batches for each in self._remove(some, planner, forget, wait_stored, in_use)
            ]

        settled = skipped | {each.agent_id for each in removed}
        planned = [cut for cut in planner.cuts() if cut.agent_id not in settled]
        sound = verifier.sound({cut.agent_id: cut.hash for cut in planned})
        skipped |= {cut.agent_id for cut in planned} - sound
        cuts = [cut for cut in planned if cut.agent_id in sound]
        if cuts and not dry_run:
            leaves = self._leaves(cuts, LeafKind.CUT, LeafRole.UNSTATED)
            self._finish_cut(self._begin(leaves, {cut.agent_id: cut.version for cut in cuts}, None))
        return planner.outcome(agents, old, removed, cuts, skipped)

    def finish(self, forget: Forget | None) -> bool:
        """Complete a removal that was interrupted. False if that needs `forget`, and there is none."""
        if pending := self._tree.note(PENDING_REMOVAL):
            if not pending["erasure"] and not pending.get("expired_us"):
                self._finish_cut(pending)
            elif forget is None:
                return False
            elif pending["erasure"]:
                self._finish_erasure(pending, forget)
            else:
                self._finish_expiry(pending, forget)
        return True

    def sweep(self) -> None:
        """Remove rows that slipped past the tombstones, unless one of those is false."""
        if not self._check.problems():
            purge(self._store, self.tombstones.key, scrub=True)

    def _remove(
        self,
        agents: list[OldAgent],
        planner: RetentionPlanner,
        forget: Forget,
        wait_stored: Callable[[], object],
        in_use: InUse,
    ) -> list[OldAgent]:
        """Remove these agents whole, except for any that has just come into use. Returns those that went."""
        self.closing = frozenset(each.agent_id for each in agents)
        pending = None
        try:
            wait_stored()
            busy = in_use(self.closing)
            if agents := [each for each in planner.unchanged(agents) if each.agent_id not in busy]:
                leaves = self._leaves(agents, LeafKind.ERASURE, LeafRole.EXPIRED)
                newest = {each.agent_id: max(1, each.newest_us) for each in agents}
                pending = self._begin(leaves, dict.fromkeys(newest, ERASED), None, newest)
        finally:
            self.closing = frozenset(each.agent_id for each in agents if pending)
        if pending:
            self._finish_expiry(pending, forget)
        return agents

    def _leaves(self, records: Sequence[Cut | OldAgent], kind: LeafKind, role: LeafRole) -> list[Leaf]:
        time_us = now_us()
        return [
            Leaf(
                kind, self._keys.subject(each.agent_id), each.version, bytes.fromhex(each.hash), time_us, role
            )
            for each in records
        ]

    def _begin(
        self,
        leaves: list[Leaf],
        first_kept: Mapping[str, int],
        erasure: Any,
        expired_us: Mapping[str, int] | None = None,
    ) -> Any:
        self.tombstones.refresh(anew=True)
        key = self.tombstones.key
        with self._growing:
            pending: dict[str, Any] = {
                "start": self._tree.seal.size,
                "key": key.hex(),
                "first_kept": {digest(key, agent).hex(): version for agent, version in first_kept.items()},
                "erasure": erasure,
                "expired_us": {digest(key, agent).hex(): time for agent, time in (expired_us or {}).items()},
            }
            closed = pending["first_kept"] if erasure or expired_us else ()
            self._tree.append(leaves, {PENDING_REMOVAL: pending}, closed)
        return pending

    def _finish_cut(self, pending: Any) -> None:
        key = bytes.fromhex(pending["key"])
        self.tombstones.add(key, pending["first_kept"])
        purge(self._store, key, scrub=False)
        self._tree.append([], {PENDING_REMOVAL: None})

    def _finish_expiry(self, pending: Any, forget: Forget) -> None:
        key = bytes.fromhex(pending["key"])
        self.tombstones.add(key, pending["first_kept"], pending["expired_us"])
        self._store.refresh_tombstones()
        self.closing = frozenset()
        stored = self._store.engine.rows(
            f"""SELECT agent_id, argMax(agent_type, version), argMax(tags, version),
                toUnixTimestamp64Micro(max(least(time, _arrival)))
            FROM records WHERE {_is_closed(key)} GROUP BY agent_id ORDER BY agent_id"""
        )
        if stored:
            forget({row[0]: self._keys.subject(row[0]).hex() for row in stored})
        # A record that went straight to Kafka, or came after a crash, may have beaten the tombstone.
        late = [row for row in stored if 0 < self.tombstones.expired_us(row[0]) < row[3]]
        self._store.insert_alerts([expired_id_alert(*row) for row in late])
        purge(self._store, key, scrub=False)
        self._tree.append([], {PENDING_REMOVAL: None})

    def _finish_erasure(self, pending: Any, forget: Forget, known: Sequence[str] = ()) -> Receipt:
        key, start, count = bytes.fromhex(pending["key"]), pending["start"], len(pending["first_kept"])
        self.tombstones.add(key, pending["first_kept"])
        if agents := set(known) or selection.stored_agents(self._store.engine, _is_closed(key)):
            forget({agent: self._keys.subject(agent).hex() for agent in sorted(agents)})
            self._access.erase(agents)
        purge(self._store, key, scrub=True)

        facts = pending["erasure"]
        if not clear_query_logs(self._store):
            refused = (
                "ClickHouse did not let us clear system.query_log, which may quote ids until it expires."
            )
            facts = facts | {"remains": [*facts["remains"], refused]}
        with self._tree.reading() as tree:
            subjects = [Leaf.decode(leaf).subject for leaf in tree.leaves(start, count)]
            frontier = tree.frontier(start).hashes
        receipt = Receipt(
            **facts, seal=self._tree.seal_at(start + count).text, frontier=frontier, subjects=subjects
        )
        self._receipts.mkdir(exist_ok=True)
        write_text(self._receipts / f"{start:012}.receipt", receipt.sign(self._keys.signer))
        self._tree.append([], {PENDING_REMOVAL: None})
        return receipt


def _is_closed(key: bytes) -> str:
    return f"{digest_sql(key)} IN (SELECT digest FROM tombstones WHERE first_kept = {ERASED})"
