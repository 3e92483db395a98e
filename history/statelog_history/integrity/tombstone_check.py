"""Checking that each tombstone comes from a sealed erasure or retention cut.

A tombstone makes sinks drop an agent's records, so a false one would lose writes without a trace.
"""

from statelog_history.integrity.keys import Keys
from statelog_history.integrity.tree import Tree, TreeReader
from statelog_schemas.errors import Conflict
from statelog_schemas.proofs.audit import Problem
from statelog_schemas.proofs.seals import LeafKind
from statelog_sinks.clickhouse.engine import Engine
from statelog_sinks.clickhouse.tombstones import ERASED

# A note of the tree: the erasure or cut that is under way, which admin/removal.py writes.
PENDING_REMOVAL = "pending"
# Another: the tombstones of release 0.1 have been entered among its erased digests.
_ADOPTED = "tombstones_adopted"
# Honest tombstones share one key. Each further key costs a pass over all agents.
_KEYS_MAX = 10


class TombstoneCheck:
    def __init__(self, engine: Engine, keys: Keys, tree: Tree) -> None:
        self._engine, self._keys, self._tree = engine, keys, tree

    def adopt_earlier(self) -> None:
        """Release 0.1 kept no list of its tombstones. Take them as true if the erasures are as many."""
        if self._tree.note(_ADOPTED):
            return
        digests = {digest for digest, first_kept in self._tombstones().items() if first_kept == ERASED}
        # An erasure that a crash interrupted has yet to store its own.
        if (pending := self._tree.note(PENDING_REMOVAL)) and pending["erasure"]:
            digests |= set(pending["first_kept"])
        with self._tree.reading() as tree:
            sealed = tree.erased_agents()
        if len(digests) <= sealed:
            self._tree.append([], {_ADOPTED: True}, digests)

    def problems(self, agent_id: str | None = None) -> list[Problem]:
        if not (tombstones := self._tombstones()):
            return []
        owners = self._owners(agent_id)
        with self._tree.reading() as tree:
            found = [
                _unsealed(digest, owner, tombstones[digest])
                for digest, owner in owners.items()
                if tombstones.get(digest, 0) > self._sealed_first_kept(tree, owner)
            ]
            if agent_id is not None:
                return found
            # The ids of erased agents are gone, so their tombstones are held against a list, and counted.
            listed, sealed = tree.erased_digests(), tree.erased_agents()
        ownerless = [digest for digest in tombstones if digest not in owners]
        found += [_unsealed(each, "", tombstones[each]) for each in ownerless if each not in listed]
        if not found and len(ownerless) > sealed:
            message = f"There are {len(ownerless):,} tombstones of erased agents, but {sealed:,} were sealed."
            found.append(Problem("tombstone", message))
        return found

    def refuse_unsealed(self) -> None:
        """For whoever is about to delete all rows that the tombstones cover."""
        if problems := self.problems():
            raise Conflict(f"Nothing is removed while a tombstone is unaccounted for. {problems[0].message}")

    def is_sealed(self, agent_id: str, first_kept: int) -> bool:
        """Whether the seals allow for dropping this agent's versions below `first_kept`."""
        with self._tree.reading() as tree:
            return first_kept <= self._sealed_first_kept(tree, agent_id)

    def _sealed_first_kept(self, tree: TreeReader, agent_id: str) -> int:
        leaves = tree.decoded_leaves_of(self._keys.subject(agent_id))
        if any(leaf.kind is LeafKind.ERASURE for leaf in leaves):
            return ERASED
        return max((leaf.version for leaf in leaves if leaf.kind is LeafKind.CUT), default=0)

    def _tombstones(self) -> dict[str, int]:
        rows = self._engine.rows("SELECT lower(hex(digest)), max(first_kept) FROM tombstones GROUP BY digest")
        return {row[0]: row[1] for row in rows}

    def _owners(self, agent_id: str | None) -> dict[str, str]:
        """By digest, the stored agents that have a tombstone; or this one agent, stored or not."""
        agents = (
            "SELECT DISTINCT agent_id FROM records" if agent_id is None else "SELECT %(agent)s AS agent_id"
        )
        rows = self._engine.rows(
            f"""SELECT lower(hex(SHA256(concat(key, agent_id)) AS hashed)), agent_id FROM ({agents}) AS agents
            CROSS JOIN (
                SELECT key FROM tombstones GROUP BY key ORDER BY max(serial) DESC LIMIT {_KEYS_MAX}) AS keys
            WHERE hashed IN (SELECT digest FROM tombstones)""",
            {"agent": agent_id},
        )
        return {row[0]: row[1] for row in rows}


def _unsealed(digest: str, agent_id: str, first_kept: int) -> Problem:
    whose = f"agent {agent_id!r}" if agent_id else "an id that has no stored record"
    what = "all records" if first_kept == ERASED else f"the versions before {first_kept}"
    message = (
        f"A tombstone makes the store drop {what} of {whose}, but no sealed erasure or cut accounts for it. "
        f"Delete its row from the table tombstones: hex(digest) = '{digest.upper()}' AND "
        f"first_kept = {first_kept}."
    )
    return Problem("tombstone", message, agent_id)
