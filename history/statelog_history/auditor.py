"""The one object through which a server seals, verifies, exports, erases and expires."""

import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path

from statelog_history.access.audit import AccessAudit
from statelog_history.admin.mentions import SoughtTexts
from statelog_history.admin.policies import Policies
from statelog_history.admin.removal import Forget, InUse, Removals
from statelog_history.integrity.deliveries import Deliveries
from statelog_history.integrity.derived import check_derived, check_main_lines
from statelog_history.integrity.keys import Keys
from statelog_history.integrity.range_export import RangeExporter
from statelog_history.integrity.scan import UNSOUND_SQL, among, stored_records
from statelog_history.integrity.sealing import Sealer
from statelog_history.integrity.tombstone_check import TombstoneCheck
from statelog_history.integrity.tree import TREE_FILE, Tree
from statelog_history.integrity.verify import Verifier
from statelog_history.reader import Reader
from statelog_schemas.api.integrity import Erasure, Expiry, VerifyPage
from statelog_schemas.errors import BrokenChain, Unavailable, UnknownAgent
from statelog_schemas.proofs.audit import Problem
from statelog_schemas.proofs.exports import Header, write_export
from statelog_schemas.proofs.notes import PublicKey
from statelog_schemas.proofs.seals import AnnexHead, Leaf, LeafRole, Seal, removal_of
from statelog_schemas.record import Record
from statelog_sinks.clickhouse.store import Store

CLOSING_POLL_SECONDS = 0.02


class Auditor:
    """Thread-safe. One auditor, with its two folders, belongs to one log."""

    def __init__(self, store: Store, keys: Path, seals: Path) -> None:
        self._store = store
        # New keys beside an old tree would disown every agent in it.
        self._keys = Keys.load(keys, create=not (seals / TREE_FILE).exists())
        self.tree = Tree(seals, self._keys.signer)
        self._growing = threading.Lock()
        # Held through a removal, during which the rows and the leaves disagree, and through each check.
        self._steady = threading.Lock()
        self._verifier = Verifier(store.engine, self._keys, self.tree)
        self.access = AccessAudit(store, self._keys, self.tree)
        self._deliveries = Deliveries(store.engine, self._keys, self.tree)
        self._removals = Removals(
            store, self._keys, self.tree, self._growing, seals / "receipts", self.access
        )
        self._sealer = Sealer(store, self._keys, self.tree)
        self._tombstone_check = TombstoneCheck(store.engine, self._keys, self.tree)
        self._forget: Forget | None = None
        self._sweep_due = False
        self._tombstone_check.adopt_earlier()
        if self._sealer.upgrade_due:
            self._seal_new_heads()

    @property
    def public_key(self) -> PublicKey:
        return self._keys.signer.public

    def seal(self) -> Seal:
        """Add the heads that are new, and sign the tree. This also retries a removal that failed."""
        self._seal_new_heads()
        self._deliveries.seal()
        self.access.seal()
        seal = self.tree.seal
        if self._steady.acquire(blocking=False):
            try:
                if self._removals.finish(self._forget) and self._sweep_due:
                    self._removals.sweep()
                    self._sweep_due = False
            finally:
                self._steady.release()
        return seal

    def verify(
        self, agent_id: str | None = None, after: str | None = None, earlier_size: int = 0
    ) -> VerifyPage:
        """Check one agent, or a page of them. Agents that are gone show only against the leaves."""
        with self._steady:
            if agent_id is None:
                return self._verifier.page(after, earlier_size)
            return self._verifier.agent(agent_id, earlier_size)

    def verify_derived(self, agent_id: str | None = None) -> list[Problem]:
        """Check all tables but `records`: those that follow from it, and the tombstones."""
        with self._steady:
            derived = check_derived(self._store, agent_id, self._sealer.sealed_heads)
            return derived + self._tombstone_check.problems(agent_id)

    def verify_annexed(self, agent_id: str | None, kept: AnnexHead) -> tuple[list[Problem], list[Problem]]:
        """The problems and notices on who delivered the records, and for the whole log on the access log.

        `kept` is what a seal of the caller's says of the annex.
        """
        with self._steady:
            problems, notices = self._deliveries.problems(agent_id)
            if agent_id is None:
                found, noted = self.access.problems()
                problems, notices = problems + found, notices + noted
        if agent_id is None or kept.size:
            stated = {"your seal": kept, "the latest seal": self.tree.seal.annex}
            with self.tree.reading() as tree:
                heads = tree.annex_heads({head.size for head in stated.values()})
            message = "What the server holds on the access log and on principals is not what {} fixed."
            problems += [
                Problem("seal", message.format(name)) for name in stated if stated[name] not in heads
            ]
        return problems, notices

    def expire_access(self, before_us: int) -> None:
        with self._steady:
            self.access.expire(before_us)

    def write_off_access(self, author: str) -> int:
        with self._steady:
            return self.access.write_off(author)

    def resolve(self, record: Record, store: Callable[[], object]) -> None:
        """Carry out an admin's resolve, which may displace sealed versions, and seal that.

        `store` sends the record, and returns once it is stored.
        """
        with self._growing:
            self._sealer.order(record)
        store()
        self._seal_new_heads()

    def accounts_for_tombstone(self, agent_id: str, first_kept: int) -> bool:
        """Whether a sealed erasure or cut stands behind what Store.first_kept() says of an agent."""
        return self._tombstone_check.is_sealed(agent_id, first_kept)

    def refuse_false_tombstones(self, first_kept: Mapping[str, int]) -> None:
        """Raise Unavailable unless the seals account for what Store.first_kept() says of these agents.

        A writer then keeps its records and tries again, rather than have them dropped.
        """
        for agent_id, version in first_kept.items():
            if not self.accounts_for_tombstone(agent_id, version):
                raise Unavailable(
                    f"A tombstone that no seal accounts for would drop records of agent {agent_id!r}. "
                    "`statelog verify` says how to remove it."
                )

    def export(
        self, agent_id: str, earlier_size: int = 0, first: int | None = None, last: int | None = None
    ) -> Iterator[bytes]:
        """Seal, and then give the bytes of the agent's export, or of one of a range of its versions."""
        engine, seal = self._store.engine, self._seal_new_heads()
        own = f"FROM records WHERE {among([agent_id])}"
        if unsound := engine.rows(f"SELECT version {own} AND {UNSOUND_SQL} ORDER BY version LIMIT 1"):
            [[version]] = unsound
            message = f"Version {version} of agent {agent_id!r} does not match its hash."
            raise BrokenChain(message, agent_id=agent_id, version=version, problem="hash")
        for problem in check_main_lines(self._store, agent_id, self._sealer.sealed_heads):
            raise BrokenChain(problem.message, agent_id=agent_id, version=problem.version, problem="link")
        if first is not None or last is not None:
            with self._steady:
                with self.tree.reading() as tree:
                    _refuse_absent(agent_id, tree.decoded_leaves_of(self._keys.subject(agent_id)))
                exporter = RangeExporter(Reader(self._store), self._keys, self.tree, self._growing)
                return exporter.export(agent_id, first, last, earlier_size)
        with self.tree.reading() as tree:
            proven = tree.proven_leaves(self._keys.subject(agent_id), seal.size)
            consistency = tree.consistency_proof(earlier_size, seal.size) if earlier_size else []
        leaves = [Leaf.decode(each.leaf) for each in proven]
        _refuse_absent(agent_id, leaves)
        sealed = f"{among([agent_id])} AND version <= {max(leaf.version for leaf in leaves)}"
        header = Header(agent_id, self._keys.salt(agent_id), seal.text, earlier_size, consistency)
        return write_export(header, proven, stored_records(engine, sealed))

    def erase(
        self,
        agents: Sequence[str],
        tags: Mapping[str, str],
        forget: Forget,
        *,
        dry_run: bool = False,
        elsewhere: Sequence[str] = (),
        look_for: Sequence[str] = (),
    ) -> Erasure:
        """`elsewhere` are sentences for the receipt, on copies that the caller knows of."""
        sought = SoughtTexts(look_for)
        plan = self._removals.plan_erasure(agents, tags, elsewhere, sought)
        if dry_run:
            return plan
        with self._steady:
            self._forget = forget
            try:
                return self._removals.erase(plan, forget, sought)
            except Unavailable as outage:
                raise Unavailable(
                    f"The erasure is not complete: {outage} Erase the same ids again."
                ) from None

    def expire(
        self,
        policies: Policies,
        forget: Forget,
        wait_stored: Callable[[], object],
        in_use: InUse,
        *,
        dry_run: bool = False,
    ) -> Expiry:
        """Remove what the policies let go. `wait_stored` returns once all that was acknowledged is stored."""
        if not dry_run:
            self._seal_new_heads()
        with self._steady:
            if not dry_run:
                self._forget = forget
                self._removals.finish(forget)
            return self._removals.expire(
                policies, self._verifier, forget, wait_stored, in_use, dry_run=dry_run
            )

    def keyed_hash(self, text: str) -> str:
        """It tells texts apart, and only this log's keys can test a guess against it."""
        return self._keys.subject(text).hex()[:32]

    def refuse_closing(self, agents: Collection[str], wait_seconds: float = 0) -> None:
        """Raise Unavailable if retention has yet to decide on one of these agents, after the wait.

        Call it after taking records, and before acknowledging them or asking for their tombstones.
        The writer then tries again, and finds its records either stored or refused.
        """
        deadline = time.monotonic() + wait_seconds
        while (closing := self._removals.closing) and (names := closing.intersection(agents)):
            if time.monotonic() >= deadline:
                raise Unavailable(f"Retention is about to remove agent {min(names)!r}. Try again.", busy=True)
            time.sleep(CLOSING_POLL_SECONDS)

    def finish_erasures(self, forget: Forget) -> None:
        """Complete an erasure or a round of retention that a crash interrupted. Call it at start-up."""
        with self._steady:
            self._forget = forget
            self._removals.finish(forget)

    def _seal_new_heads(self) -> Seal:
        tombstones = self._removals.tombstones
        with self._growing:
            seal, arrivals = self._sealer.seal()
        if arrivals and tombstones.refresh():
            self._sweep_due |= any(lowest < tombstones.first_kept(name) for name, lowest in arrivals)
        return seal


def _refuse_absent(agent_id: str, leaves: Sequence[Leaf]) -> None:
    if not leaves:
        raise UnknownAgent(f"Agent {agent_id!r} has no stored record.", agent_id=agent_id)
    if removal := removal_of(leaves):
        why = "was removed by retention" if removal.role is LeafRole.EXPIRED else "was erased"
        raise UnknownAgent(f"Agent {agent_id!r} {why}.", agent_id=agent_id)
