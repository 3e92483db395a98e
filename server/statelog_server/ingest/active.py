"""The latest records of active agents, kept in memory so that a resume or a JSON post needs no query.

An agent gets here when it is read, or with a record that has an anchor. It stays for as long as each new
record extends its chain. It is trusted without a query only while it is *confirmed*: it began here, or the
store has shown the same head and no other branch. With Kafka none is, since records also pass the server by.
"""

import hashlib
import threading
from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from statelog_history.reader import Reader
from statelog_schemas.errors import BrokenChain, UnknownAgent
from statelog_schemas.limits import MIB
from statelog_schemas.record import Record, chain
from statelog_server.ingest.known_ids import KnownIds, stored_bits
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import ERASED

# The key in a record's `ext` for the idempotency key of the request that made it.
KEY = "idempotency_key"
# Counted roughly as JSON text. Python's objects take a few times that.
ACTIVE_BYTES_MAX = 64 * MIB
_AGENT_BYTES, _RECORD_BYTES = 1000, 400
_BITS_AT_ONCE = 10_000

_OWN = "WHERE agent_id = %(agent)s"
_HEAD = f"SELECT version, hex(hash) FROM heads {_OWN}"
_IS_TANGLED = f"SELECT 1 FROM divergences {_OWN} LIMIT 1"
_HAS_RECORDS = f"SELECT 1 FROM records {_OWN} LIMIT 1"
_KEYS = f"""SELECT DISTINCT reinterpretAsInt64(SHA256(ext['{KEY}'])) AS digest FROM records
    {_OWN} AND mapContains(ext, '{KEY}')"""


class Latest(NamedTuple):
    """An agent's last anchored record with those after it, checked, and their head. A new agent has none."""

    head: chain.Head
    records: list[Record]


@dataclass(slots=True)
class _ActiveAgent:
    # None while it is being read from the store.
    records: list[Record] | None = None
    # The head after one of the records, which were checked up to there. None if none was.
    head: chain.Head | None = None
    # Sorted digests of its idempotency keys, and whether those of its stored records are among them.
    keys: "array[int]" = field(default_factory=lambda: array("q"))
    has_all_keys: bool = False
    is_confirmed: bool = False
    size_bytes: int = 0

    def is_extended_by(self, record: Record) -> bool:
        if self.records is None or record.kind == "resolve":
            return False
        last = self.records[-1] if self.records else chain.Head()
        return (record.version, record.prev_hash) == (last.version + 1, last.hash)

    @property
    def is_checked(self) -> bool:
        return not self.records or (self.head is not None and self.head.version == self.records[-1].version)


class ActiveAgents:
    """Thread-safe. `sees_all` says that note() gets every record of the log."""

    def __init__(self, store: Store, sees_all: bool) -> None:
        self._store, self._reader, self._sees_all = store, Reader(store), sees_all
        self._lock = threading.Lock()
        # The one that was used longest ago comes first.
        self._agents: OrderedDict[str, _ActiveAgent] = OrderedDict()
        self._bytes = 0
        self._known = KnownIds()

    def learn_ids(self) -> None:
        """From when this returns, a new agent costs no query. Only for a server that sees all."""
        bits = stored_bits(self._store.engine)
        for start in range(0, len(bits), _BITS_AT_ONCE):
            with self._lock:
                self._known.set_bits(bits[start : start + _BITS_AT_ONCE])
        self._known.is_complete = True

    def is_new(self, agent_id: str) -> bool:
        """True only if the agent surely has no record. It costs no query."""
        return not self._known.may_have(agent_id)

    def note(self, records: Sequence[Record]) -> None:
        with self._lock:
            for record in records:
                if (agent := self._agents.get(record.agent_id)) is None:
                    is_new = not self._known.may_have(record.agent_id) and _ActiveAgent([]).is_extended_by(
                        record
                    )
                    self._known.add(record.agent_id)
                    if not record.anchor:
                        continue
                    agent = self._agents[record.agent_id] = _ActiveAgent(
                        has_all_keys=is_new, is_confirmed=is_new
                    )
                else:
                    if not agent.records:
                        self._known.add(record.agent_id)
                    if not agent.is_extended_by(record):
                        self._drop(record.agent_id)
                        continue
                if KEY in record.ext:
                    insort(agent.keys, _digest(record.ext[KEY]))
                if record.anchor:
                    # The store may have set aside a record that we now drop without having checked it.
                    agent.is_confirmed &= agent.is_checked
                    agent.records, agent.head = [record], None
                    self._resize(agent, _size(agent))
                elif agent.records is not None:
                    agent.records.append(record)
                    self._resize(agent, agent.size_bytes + _weight(record))

    def forget(self, agent_ids: Iterable[str]) -> None:
        with self._lock:
            for agent_id in agent_ids:
                self._drop(agent_id)

    def latest(self, agent_id: str, wait_stored: Callable[[], object]) -> Latest:
        """Raises what a read does for a broken chain. `wait_stored` is called before the store is read."""
        if not self._known.may_have(agent_id):
            return Latest(chain.Head(), [])
        agent, known = self._remembered(agent_id)
        if agent and known:
            if agent.is_confirmed:
                return known
            wait_stored()
            if self._plain_head(agent_id) == (known.head.version, known.head.hash):
                with self._lock:
                    # Unless an anchor has come meanwhile.
                    agent.is_confirmed = self._sees_all and agent.head is known.head
                return known
        with self._lock:
            self._drop(agent_id)
            # A record that arrives from now on removes this, and so what we read is not kept.
            agent = self._agents[agent_id] = _ActiveAgent()
        found, is_plain = None, False
        try:
            wait_stored()
            found, is_plain = self._read(agent_id)
            return found
        finally:
            with self._lock:
                if self._agents.get(agent_id) is agent and found and is_plain:
                    agent.records, agent.head = list(found.records), found.head
                    agent.has_all_keys, agent.is_confirmed = not found.records, self._sees_all
                    self._resize(agent, _size(agent))
                elif self._agents.get(agent_id) is agent:
                    self._drop(agent_id)

    def may_have_key(self, agent_id: str, key: str, wait_stored: Callable[[], object]) -> bool:
        """False if surely no record of the agent has this idempotency key. Call latest() first."""
        if not self._known.may_have(agent_id):
            return False
        if (agent := self._agents.get(agent_id)) is None or agent.records is None:
            return True
        if not agent.has_all_keys:
            wait_stored()
            stored = [digest for (digest,) in self._store.engine.rows(_KEYS, {"agent": agent_id})]
            with self._lock:
                agent.keys, agent.has_all_keys = array("q", sorted({*stored, *agent.keys})), True
                if self._agents.get(agent_id) is agent:
                    self._resize(agent, _size(agent))
        with self._lock:
            place = bisect_left(agent.keys, digest := _digest(key))
            return place < len(agent.keys) and agent.keys[place] == digest

    def _remembered(self, agent_id: str) -> tuple[_ActiveAgent | None, Latest | None]:
        if self._store.first_kept([agent_id], refresh=False).get(agent_id) == ERASED:
            return None, None
        with self._lock:
            if (agent := self._agents.get(agent_id)) is None or agent.records is None:
                return None, None
            self._agents.move_to_end(agent_id)
            own, records, head = agent.records, list(agent.records), agent.head
        if not records:
            return agent, Latest(chain.Head(), records)
        try:
            head = chain.replay(records[head.version + 1 - records[0].version :] if head else records, head)
        except BrokenChain:
            return None, None
        with self._lock:
            if agent.records is own:
                agent.head = head
        return agent, Latest(head, records)

    def _plain_head(self, agent_id: str) -> tuple[int, bytes] | None:
        """The stored head's version and hash, if the agent's records are one unbroken chain or none."""
        rows, given = self._store.engine.rows, {"agent": agent_id}
        if not (heads := rows(_HEAD, given)):
            return None if rows(_HAS_RECORDS, given) else (chain.Head().version, chain.Head().hash)
        version, digest = max(heads)
        return None if rows(_IS_TANGLED, given) else (version, bytes.fromhex(digest))

    def _read(self, agent_id: str) -> tuple[Latest, bool]:
        """The store's answer, and whether it may be kept."""
        head = self._plain_head(agent_id)
        records = []
        with suppress(UnknownAgent):
            if (version := head[0] if head else self._reader.latest(agent_id)) >= 0:
                records = self._reader.replay_records(agent_id, version, has_no_branches=bool(head))
        return Latest(chain.replay(records) if records else chain.Head(), records), bool(head)

    def _resize(self, agent: _ActiveAgent, size_bytes: int) -> None:
        self._bytes += size_bytes - agent.size_bytes
        agent.size_bytes = size_bytes
        while self._bytes > ACTIVE_BYTES_MAX:
            self._drop(next(iter(self._agents)))

    def _drop(self, agent_id: str) -> None:
        if agent := self._agents.pop(agent_id, None):
            self._bytes -= agent.size_bytes


def _digest(key: str) -> int:
    return int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()[:8], "little", signed=True)


def _size(agent: _ActiveAgent) -> int:
    return _AGENT_BYTES + 8 * len(agent.keys) + sum(map(_weight, agent.records or ()))


def _weight(record: Record) -> int:
    texts = (
        record.agent_type,
        record.intent,
        *(record.cause or ()),
        *record.tags.values(),
        *record.ext.values(),
    )
    ops = sum(len(op.path) + len(op.old) + len(op.new) for op in record.ops)
    # An anchor's state is held as text, and again in the head.
    return _RECORD_BYTES + sum(map(len, texts)) + ops + (2 * len(record.anchor.state) if record.anchor else 0)
