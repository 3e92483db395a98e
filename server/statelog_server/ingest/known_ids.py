"""Tells without a query that an agent is new, where the server sees every record."""

import zlib
from array import array
from collections.abc import Iterable, Sequence

from statelog_sinks.clickhouse.engine import Engine

# With a million agents, one new id in 67 is taken for a known one, and costs the query after all.
BITS = 2**26


class KnownIds:
    """A bit for each id that has a record. Not thread-safe."""

    def __init__(self) -> None:
        self._bits = bytearray(BITS // 8)
        self.is_complete = False

    def may_have(self, agent_id: str) -> bool:
        bit = _bit_of(agent_id)
        return not self.is_complete or bool(self._bits[bit >> 3] & 1 << (bit & 7))

    def add(self, agent_id: str) -> None:
        self.set_bits([_bit_of(agent_id)])

    def set_bits(self, bits: Iterable[int]) -> None:
        for bit in bits:
            self._bits[bit >> 3] |= 1 << (bit & 7)


def stored_bits(engine: Engine) -> Sequence[int]:
    """Those of the stored agents. `heads` also has an agent whose records somebody has deleted."""
    ids = "SELECT DISTINCT agent_id FROM records UNION ALL SELECT agent_id FROM heads"
    return array(
        "I", engine.raw(f"SELECT DISTINCT toUInt32(CRC32(agent_id) % {BITS}) FROM ({ids})", "RowBinary")
    )


def _bit_of(agent_id: str) -> int:
    return zlib.crc32(agent_id.encode(errors="replace")) % BITS
