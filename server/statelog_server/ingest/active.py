"""The latest records of active agents, kept in memory so that a resume or a JSON post needs no query.

An agent gets here when it is first read, and only if its records are one unbroken chain. It stays for as
long as each new record extends that chain. After any other record, the store has to say what the main line
is. With Kafka, records also pass the server by, so each use is first held against the store's head.
"""

import hashlib
import threading
from array import array
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from statelog_history.reader import Reader
from statelog_schemas.errors import BrokenChain, UnknownAgent
from statelog_schemas.limits import MIB
from statelog_schemas.record import Record, chain, record_hash
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import ERASED

# The key in a record's `ext` for the idempotency key of the request that made it.
KEY = "idempotency_key"
# Counted roughly as JSON text. Python's objects take a few times that.
ACTIVE_BYTES_MAX = 64 * MIB
_AGENT_BYTES, _RECORD_BYTES = 1000, 400

_OWN = "WHERE agent_id = %(agent)s"
_HEAD = f"SELECT version, hex(hash) FROM heads {_OWN} ORDER BY height DESC LIMIT 1"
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
    size_bytes: int = 0


class ActiveAgents:
    """Thread-safe. `sees_all` says that note() gets every record of the log."""

    def __init__(self, store: Store, sees_all: bool) -> None:
        self._store, self._reader, self._sees_all = store, Reader(store), sees_all
        self._lock = threading.Lock()
        # The one that was used longest ago comes first.
        self._agents: OrderedDict[str, _ActiveAgent] = OrderedDict()
        self._bytes = 0

    def note(self, records: Sequence[Record]) -> None:
        with self._lock:
            for record in records:
                if (agent := self._agents.get(record.agent_id)) is None:
                    continue
                if agent.records is None or not _extends(agent.records, record):
                    self._drop(record.agent_id)
                    continue
                if KEY in record.ext:
                    insort(agent.keys, _digest(record.ext[KEY]))
                if record.anchor:
                    agent.records, agent.head = [record], None
                    self._resize(agent, _size(agent))
                else:
                    agent.records.append(record)
                    self._resize(agent, agent.size_bytes + _weight(record))

    def forget(self, agent_ids: Iterable[str]) -> None:
        with self._lock:
            for agent_id in agent_ids:
                self._drop(agent_id)

    def latest(self, agent_id: str, wait_stored: Callable[[], object]) -> Latest:
        """Raises what a read does for a broken chain. `wait_stored` is called before the store is read."""
        if self._sees_all and (found := self._remembered(agent_id)):
            return found
        known = None if self._sees_all else self._remembered(agent_id)
        with self._lock:
            if known is None:
                self._drop(agent_id)
                # A record that arrives from now on removes this, and so what we read is not kept.
                self._agents[agent_id] = _ActiveAgent()
            agent = self._agents.get(agent_id)
        try:
            wait_stored()
            found, is_plain = self._read(agent_id, known)
        except BaseException:
            self.forget([agent_id])
            raise
        with self._lock:
            if agent is None or self._agents.get(agent_id) is not agent:
                return found
            if not is_plain:
                self._drop(agent_id)
            elif found is not known:
                agent.records, agent.head = list(found.records), found.head
                agent.has_all_keys = not found.records
                self._resize(agent, _size(agent))
        return found

    def may_have_key(self, agent_id: str, key: str, wait_stored: Callable[[], object]) -> bool:
        """False if surely no record of the agent has this idempotency key. Call latest() first."""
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

    def _remembered(self, agent_id: str) -> Latest | None:
        if self._store.first_kept([agent_id], refresh=False).get(agent_id) == ERASED:
            return None
        with self._lock:
            if (agent := self._agents.get(agent_id)) is None or agent.records is None:
                return None
            self._agents.move_to_end(agent_id)
            own, records, head = agent.records, list(agent.records), agent.head
        if not records:
            return Latest(chain.Head(), records)
        try:
            head = chain.replay(records[head.version + 1 - records[0].version :] if head else records, head)
        except BrokenChain:
            return None
        with self._lock:
            if agent.records is own:
                agent.head = head
        return Latest(head, records)

    def _read(self, agent_id: str, known: Latest | None) -> tuple[Latest, bool]:
        """The store's answer, which is `known` if that is still right, and whether it may be kept."""
        rows, given = self._store.engine.rows, {"agent": agent_id}
        head = rows(_HEAD, given)
        if not head and not rows(_HAS_RECORDS, given):
            return Latest(chain.Head(), []), True
        is_plain = bool(head) and not rows(_IS_TANGLED, given)
        if is_plain and known and head == [[known.head.version, known.head.hash.hex().upper()]]:
            return known, True
        try:
            version = head[0][0] if is_plain else self._reader.latest(agent_id)
            records = self._reader.replay_records(agent_id, version, has_no_branches=is_plain)
        except UnknownAgent:
            return Latest(chain.Head(), []), False
        return Latest(chain.replay(records), records), is_plain

    def _resize(self, agent: _ActiveAgent, size_bytes: int) -> None:
        self._bytes += size_bytes - agent.size_bytes
        agent.size_bytes = size_bytes
        while self._bytes > ACTIVE_BYTES_MAX:
            self._drop(next(iter(self._agents)))

    def _drop(self, agent_id: str) -> None:
        if agent := self._agents.pop(agent_id, None):
            self._bytes -= agent.size_bytes


def _extends(records: list[Record], record: Record) -> bool:
    last = records[-1] if records else chain.Head()
    follows = (record.version, record.prev_hash) == (last.version + 1, last.hash)
    return follows and record.kind != "resolve" and record_hash(record) == record.hash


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
