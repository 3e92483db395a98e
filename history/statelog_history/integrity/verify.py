"""The server's part of verification: stored records against each other and against their leaves."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import chain

from statelog_history.integrity.keys import Keys
from statelog_history.integrity.scan import among, by_agent
from statelog_history.integrity.tree import Tree
from statelog_schemas.api.integrity import VerifyPage
from statelog_schemas.errors import UnknownAgent
from statelog_schemas.proofs.audit import AgentAudit, PlacedRecord, Problem
from statelog_schemas.proofs.notes import to_base64
from statelog_schemas.proofs.seals import Leaf, fold_leaf
from statelog_sinks.clickhouse.engine import Engine

PAGE_RECORDS = 20_000
AGENTS_PER_CHECK = 1_000


class Verifier:
    def __init__(self, engine: Engine, keys: Keys, tree: Tree) -> None:
        self._engine, self._keys, self._tree = engine, keys, tree

    def page(self, after: str | None, earlier_size: int = 0) -> VerifyPage:
        """The agents whose ids follow `after`, which is in hexadecimal.

        `earlier_size` is that of a seal which the caller kept.
        """
        page = VerifyPage(self._tree.seal.size)
        if after is None:
            page.problems += self._key_problems()
            page.agents_total = self._engine.rows("SELECT uniqExact(agent_id) FROM heads")[0][0]
        where = "1" if after is None else f"agent_id > unhex('{bytes.fromhex(after).hex()}')"
        if last := self._engine.rows(
            f"SELECT hex(agent_id) FROM records WHERE {where} ORDER BY agent_id LIMIT 1 OFFSET {PAGE_RECORDS}"
        ):
            page.next = last[0][0]
            where += f" AND agent_id <= unhex('{page.next}')"
        for _ in self._audit(page, by_agent(self._engine, where), earlier_size):
            pass
        return page

    def agent(self, agent_id: str, earlier_size: int = 0) -> VerifyPage:
        page = VerifyPage(self._tree.seal.size, agents_total=1, problems=self._key_problems())
        records = chain.from_iterable(own for _, own in by_agent(self._engine, among([agent_id])))
        [(audit, leaves)] = self._audit(page, [(agent_id, records)], earlier_size)
        if not audit.records and not leaves:
            raise UnknownAgent(f"No record of agent {agent_id!r} is stored or sealed.", agent_id=agent_id)
        return page

    def sound(self, hashes: Mapping[str, str], *, last: bool = False) -> set[str]:
        """Those of the agents that verify, and have the record of the given hash on their main line.

        With `last`, that record must end the line.
        """

        def holds(audit: AgentAudit) -> bool:
            hashed, line = hashes[audit.agent_id], audit.line
            return bool(line.tip and line.tip.hash == hashed) if last else hashed not in line.branch_start

        names, found = list(hashes), set()
        for start in range(0, len(names), AGENTS_PER_CHECK):
            records = by_agent(self._engine, among(names[start : start + AGENTS_PER_CHECK]))
            audits = self._audit(VerifyPage(self._tree.seal.size), records)
            found |= {audit.agent_id for audit, _ in audits if not audit.problems and holds(audit)}
        return found

    def _key_problems(self) -> list[Problem]:
        message = "The key that hashes agent ids is not the one that this log began with."
        return [] if self._keys.id_key_fits else [Problem("key", message)]

    def _audit(
        self, page: VerifyPage, agents: Iterable[tuple[str, Iterator[PlacedRecord]]], earlier_size: int = 0
    ) -> Iterator[tuple[AgentAudit, list[Leaf]]]:
        counts = page.counts
        with self._tree.reading() as tree:
            for agent_id, records in agents:
                subject = self._keys.subject(agent_id)
                encoded = tree.leaves_of(subject, page.seal_size)
                leaves = [Leaf.decode(leaf) for leaf in encoded]
                earlier = len(tree.leaves_of(subject, earlier_size)) if earlier_size else 0
                audit = AgentAudit(agent_id, leaves, records, earlier)
                digest = reduce(fold_leaf, encoded, b"")
                page.claims.append((agent_id, to_base64(self._keys.salt(agent_id)), to_base64(digest)))
                page.problems += audit.problems
                page.notices += audit.notices
                counts.agents += 1
                counts.records += audit.records
                counts.unsealed_records += audit.unsealed_records
                counts.erased_agents += audit.removal is not None and not audit.expired
                page.expired_agents += audit.expired
                counts.cut_agents += audit.cut is not None
                counts.resolved_divergences += audit.resolved_divergences
                yield audit, leaves
