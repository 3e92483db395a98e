"""Remembers which agents were erased, without their ids, so that a redelivery cannot bring one back.

Each has a *marker*: a row named by a keyed hash of its id. The key is random, is made at a partition's first
erasure, and is a row too, since whichever worker owns the partition next needs it. All these rows are kept
among the groups, so that they outlive a lost snapshot table.
"""

import hashlib
import hmac
import secrets

from statelog_processors.core.stage import GROUPS, Table, TableRow

_MARKER, _KEY = "erased-keyed/", "erasure-key/"
# Release 0.1.0 named a marker by the SHA-256 of the id. Ours are keyed hashes of that, so those convert.
_UNKEYED_MARKER = "erased/"
_PRESENT = b"\x01"


class ErasedAgents:
    def __init__(self, table: Table) -> None:
        self._table = table
        # There is more than one if two workers each thought that they owned the partition.
        self._keys = [key for name in table.keys(GROUPS, _KEY) if (key := table.get(GROUPS, name))]
        self._unsaved: dict[str, TableRow] = {}
        # Rows that were taken, and may not be in the table yet.
        self._taken: set[str] = set()
        self._unkeyed = set(table.keys(GROUPS, _UNKEYED_MARKER))
        self._unkeyed_unsaved = sorted(self._unkeyed)

    def __bool__(self) -> bool:
        return bool(self._keys or self._unkeyed)

    def __contains__(self, agent_id: str) -> bool:
        if not self:
            return False
        digest = hashlib.sha256(agent_id.encode()).hexdigest()
        names = (_marker(key, digest) for key in self._keys)
        return _UNKEYED_MARKER + digest in self._unkeyed or any(
            name in self._unsaved or name in self._taken or self._table.get(GROUPS, name) for name in names
        )

    def add(self, agent_id: str) -> None:
        self._mark(hashlib.sha256(agent_id.encode()).hexdigest())

    def take_rows(self) -> list[TableRow]:
        """What is not yet saved. Write the rows in this order, and before the next call."""
        for name in self._unkeyed_unsaved:
            self._mark(name.removeprefix(_UNKEYED_MARKER))
        rows = [*self._unsaved.values(), *(TableRow(GROUPS, name, None) for name in self._unkeyed_unsaved)]
        self._taken, self._unsaved, self._unkeyed_unsaved, self._unkeyed = set(self._unsaved), {}, [], set()
        return rows

    def _mark(self, digest: str) -> None:
        if not self._keys:
            self._keys.append(secrets.token_bytes(32))
            name = _KEY + secrets.token_hex(8)
            self._unsaved[name] = TableRow(GROUPS, name, self._keys[0])
        name = _marker(self._keys[0], digest)
        self._unsaved[name] = TableRow(GROUPS, name, _PRESENT)


def _marker(key: bytes, digest: str) -> str:
    return _MARKER + hmac.new(key, digest.encode(), "sha256").hexdigest()
