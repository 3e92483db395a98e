"""Sealing, verifying, redacting and expiring the access log.

Whatever is done to the table by the rules is first written into the seals' annex. So a check accepts a row
both before and after the change, and a crash between the two steps leaves nothing that looks like tampering,
except rows that retention has yet to delete. Its next round does that.
"""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any, Final

from statelog_history.access import table
from statelog_history.access.chain import AccessRow, Damage, SealedChain, damage_in
from statelog_history.access.redaction import Redactor, WordFinder, stand_in, words_asked, words_in, words_of
from statelog_history.integrity.keys import Keys
from statelog_history.integrity.scan import among, stored_records
from statelog_history.integrity.tree import Tree
from statelog_schemas.errors import Unavailable
from statelog_schemas.proofs.audit import Problem
from statelog_schemas.times import format_us, now_us
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import ERASED

logger = logging.getLogger(__name__)

PROBLEMS_EACH_CHAIN = 20
# After an erasure, people look whether the agent is gone. For this long its words are kept, in memory
# alone, so that their queries do not bring it back.
REMEMBERED_SECONDS = 3600.0
REMEMBERED_WORDS_MAX = 500_000
TOKEN_ACTION: Final = "token"

_SUBJECT = b"access"
_BATCH = 2_000


class AccessAudit:
    """The caller runs problems(), erase(), expire() and write_off() one at a time."""

    def __init__(self, store: Store, keys: Keys, tree: Tree) -> None:
        self._store, self._keys, self._tree = store, keys, tree
        # Moves the rows that the server holds into the table, and leaves no copy. The server sets it.
        self.drain: Callable[[], object] = lambda: None
        self._sealing = threading.Lock()
        self._remembered: set[str] = set()
        self._remembered_until = 0.0

    def stand_in(self, agent_id: str) -> str:
        return stand_in(self._keys.subject(agent_id))

    def redactor(self) -> Redactor:
        """For rows that are about to be written. It makes no query."""
        if self._remembered and time.monotonic() > self._remembered_until:
            self._remembered = set()

        def stand_in_for(text: str) -> str | None:
            is_erased = text and self._store.first_kept([text], refresh=False).get(text) == ERASED
            return self.stand_in(text) if is_erased else None

        return Redactor(self._remembered, stand_in_for)

    def seal(self) -> None:
        self.drain()
        with self._sealing:
            engine, sealed = self._store.engine, self._sealed()
            self._record(
                [
                    ["head", chain, last, row.hash]
                    for chain, last in table.last_serials(engine).items()
                    if last > sealed[chain].last
                    for row in table.rows_of(engine, chain, last, last)
                ]
            )

    def problems(self) -> tuple[list[Problem], list[Problem]]:
        """Also the notices, on damage that an admin has written off."""
        with suppress(Unavailable):  # On a full disk, what is stored can still be checked.
            self.drain()
        problems = []
        for damage in self._damage().values():
            problems += [Problem("access", each.message) for each in damage[:PROBLEMS_EACH_CHAIN]]
            if more := len(damage[PROBLEMS_EACH_CHAIN:]):
                problems.append(Problem("access", f"That chain is damaged in {more:,} more places."))
        notices = [
            Problem(
                "access",
                f"At {format_us(entry[3])}, {entry[4]} wrote off damage to the access log's chain "
                f"{_name(entry[1])!r}, up to row {entry[2]}.",
            )
            for entry in self._entries()
            if entry[0] == "written off"
        ]
        return problems, notices

    def write_off(self, author: str) -> int:
        """Accept the damage that there is now. Returns the number of chains that had any."""
        self.seal()
        damaged = self._damage()
        self._record(
            [
                ["written off", chain, max(each.serial for each in damage), now_us(), author]
                for chain, damage in damaged.items()
            ]
        )
        return len(damaged)

    def expire(self, before_us: int) -> None:
        """Only rows that verify go, so that retention destroys no evidence of tampering."""
        engine = self._store.engine
        if not (ends := table.old_ends(engine, before_us)):
            return
        self.seal()
        sealed = self._sealed()
        table.delete_up_to(engine, {chain: each.cut[0] for chain, each in sealed.items() if each.cut[0]})
        cuts = {}
        for chain, end in ends.items():
            # The check runs on to a sealed row, since only that vouches for those before it.
            until = min((serial for serial in sealed[chain].heads if serial >= end), default=end)
            damage = self._damage_in(chain, sealed[chain], until)
            if any(each.serial <= until for each in damage):
                logger.warning(
                    "Old rows of the access log stay, because they do not verify. %s", damage[0][1]
                )
            elif last := next(table.rows_of(engine, chain, end, end), None):
                cuts[chain] = last
        self._record([["cut", chain, row.serial, row.hash] for chain, row in cuts.items()])
        table.delete_up_to(engine, {chain: row.serial for chain, row in cuts.items()})

    def erase(self, agents: Collection[str]) -> None:
        """Call while the agents' records are still stored, and their tombstones too. Safe to repeat."""
        self.drain()
        asked = lru_cache(10_000)(lambda target, detail: [*words_asked(target, detail)])
        finder = WordFinder(word for _, row in self._all_rows() for word in asked(row.target, row.detail))
        names, remembered = sorted(agents), words_in(" ".join(agents))
        finder.look_in(remembered)
        for start in range(0, len(names), _BATCH):
            for placed in stored_records(self._store.engine, among(names[start : start + _BATCH])):
                finder.look_in(new := words_of(placed.record) - remembered)
                if len(remembered) < REMEMBERED_WORDS_MAX:
                    remembered |= new
        remembered |= finder.found
        earlier = self._remembered if len(self._remembered) < REMEMBERED_WORDS_MAX else set()
        self._remembered_until = time.monotonic() + REMEMBERED_SECONDS
        self._remembered = remembered | earlier
        # What was written before those words were known is in the table after this.
        self.drain()
        stand_ins = {agent_id: self.stand_in(agent_id) for agent_id in agents}
        self._redact(Redactor(remembered, stand_ins.get))

    def _redact(self, redactor: Redactor) -> None:
        engine, sealed, rows = self._store.engine, self._sealed(), self._all_rows()
        cleaned_detail = lru_cache(10_000)(redactor.detail)
        while batch := list(islice(rows, _BATCH)):
            doubtful = {row.target for _, row in batch if redactor.text(row.target) != row.target}
            query = f"SELECT agent_id FROM heads WHERE {among(sorted(doubtful))}"
            stored = {name for (name,) in engine.rows(query)} if doubtful else set()
            revised, entries = [], []
            for chain, row in batch:
                is_name = row.action == TOKEN_ACTION or row.target in stored
                content = redactor.target(row.target, is_name=is_name), cleaned_detail(row.detail)
                if content != (row.target, row.detail):
                    revised.append(new := row.revised(*content))
                    # A row that was tampered with must not come out of this as a true one.
                    if sealed[chain].vouches_for_content(row):
                        entries.append(["redacted", chain, row.serial, new.actual_content_hash()])
            self._record(entries)
            table.insert(engine, revised)
        table.delete_superseded(engine, self._store.database)

    def _all_rows(self) -> Iterator[tuple[str, AccessRow]]:
        engine = self._store.engine
        for chain, last in table.last_serials(engine).items():
            yield from ((chain, row) for row in table.rows_of(engine, chain, last=last))

    def _damage(self) -> dict[str, list[Damage]]:
        # The seals come first, so that no row is looked for that was stored after the table was read.
        sealed = self._sealed()
        chains = sorted(sealed.keys() | table.last_serials(self._store.engine).keys())
        return {chain: damage for chain in chains if (damage := self._damage_in(chain, sealed[chain]))}

    def _damage_in(self, chain: str, sealed: SealedChain, last: int | None = None) -> list[Damage]:
        found = damage_in(_name(chain), table.rows_of(self._store.engine, chain, last=last), sealed)
        return [each for each in found if not 0 < each.serial <= sealed.written_off]

    def _record(self, entries: list[list[Any]]) -> None:
        if entries:
            self._tree.append([], {}, annex=[(_SUBJECT, entry) for entry in entries])

    def _entries(self) -> list[Any]:
        with self._tree.reading() as tree:
            return tree.annex_of(_SUBJECT)

    def _sealed(self) -> defaultdict[str, SealedChain]:
        chains: defaultdict[str, SealedChain] = defaultdict(SealedChain)
        for kind, chain, serial, value, *_ in self._entries():
            if kind == "head":
                chains[chain].heads[serial] = value
            elif kind == "cut":
                chains[chain].cut = serial, value
            elif kind == "redacted":
                chains[chain].redactions.setdefault(serial, set()).add(value)
            elif kind == "written off":
                chains[chain].written_off = max(serial, chains[chain].written_off)
        return chains


def _name(chain: str) -> str:
    return bytes.fromhex(chain).decode(errors="replace")
