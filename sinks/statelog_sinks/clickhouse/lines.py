"""Reading from the store what decides agents' main lines: their records' links, and the sealed heads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from statelog_schemas.record.main_line import Link, MainLine, Pin, main_line
from statelog_sinks.clickhouse.engine import Engine

_AGENTS_PER_SURVEY = 5000
_AGENTS_PER_READ = 50

# The agents whose records were not one unbroken chain when a sink last looked.
TANGLED_SQL = "SELECT agent_id FROM divergences FINAL WHERE notEmpty(off_line) OR scattered OR gapped"

# Whether an agent's records from some version on are one unbroken chain, and where it ends.
_SURVEY = f"""
SELECT
    agent_id, links[-1].1, lower(hex(links[-1].2)),
    partitions > 1 OR links[1].1 > greatest(start, 0) OR agent_id IN ({TANGLED_SQL}) OR arrayExists(
        (a, b) -> a.1 != b.1 - 1 OR a.2 != b.3, arrayPopBack(links), arrayPopFront(links))
FROM (
    WITH transform(agent_id, %(agents)s, CAST(%(starts)s, 'Array(Int64)'), toInt64(0)) AS own_start
    SELECT
        agent_id, arraySort(arrayDistinct(groupArray((version, hash, prev_hash)))) AS links,
        uniqExactIf(_partition, _partition >= 0) AS partitions, any(own_start) AS start
    FROM records
    PREWHERE agent_id IN %(agents)s AND version >= %(lowest)s AND version >= own_start
    WHERE _wrong_hash = ''
    GROUP BY agent_id
)"""
_LINKS = """
SELECT
    agent_id, version, lower(hex(hash)), lower(hex(prev_hash)), kind = 'resolve',
    toUnixTimestamp64Micro(time), writer, _partition, agent_type, imported
FROM records WHERE agent_id IN %(agents)s AND _wrong_hash = ''
ORDER BY agent_id, _rank DESC, hash"""


@dataclass
class SealedHead:
    """A row of the table `sealed_heads`, which documents the fields."""

    pins: list[Pin] = field(default_factory=list)
    ordered: list[Pin] = field(default_factory=list)

    def carried_out(self, links: Sequence[Link]) -> Pin | None:
        """The latest ordered resolve that is among these records."""
        resolves = {Pin(link.version, link.hash) for link in links if link.resolves}
        return next((pin for pin in reversed(self.ordered) if pin in resolves), None)


SealedHeads = Callable[[Sequence[str]], Mapping[str, SealedHead]]


class StoredLine(NamedTuple):
    agent_id: str
    line: MainLine
    pins: list[Pin]
    # An admin's resolve has taken the place of the sealed pins.
    by_order: bool
    # Its records came through several partitions, so no one sink sees them all.
    scattered: bool
    # Of its latest record.
    agent_type: str
    imported: bool


def hash_prefix(hexadecimal: str) -> int:
    """How the tables `timeline` and `divergences` name a record within its agent and version."""
    return int.from_bytes(bytes.fromhex(hexadecimal[:16]), "little")


def survey(engine: Engine, starts: Mapping[str, int]) -> tuple[dict[str, Pin], list[str]]:
    """Look at each agent's records from a version on, at the cost of those alone.

    Returns the last record of each agent whose records are one unbroken chain, and the other agents.
    """
    tips, tangled, agents = {}, [], list(starts)
    for offset in range(0, len(agents), _AGENTS_PER_SURVEY):
        some = agents[offset : offset + _AGENTS_PER_SURVEY]
        versions = [starts[agent_id] for agent_id in some]
        for agent_id, version, digest, is_tangled in engine.rows(
            _SURVEY, {"agents": some, "starts": versions, "lowest": min(versions)}
        ):
            if is_tangled:
                tangled.append(agent_id)
            else:
                tips[agent_id] = Pin(version, digest)
    return tips, tangled


def stored_lines(
    engine: Engine, agents: Sequence[str], sealed: SealedHeads | None = None
) -> Iterator[StoredLine]:
    """Each agent's main line, from all its stored records. `sealed` stands in for `sealed_heads`."""
    for start in range(0, len(agents), _AGENTS_PER_READ):
        some = list(agents[start : start + _AGENTS_PER_READ])
        heads = sealed(some) if sealed else read_sealed_heads(engine, some)
        for agent_id, group in groupby(engine.rows(_LINKS, {"agents": some}), itemgetter(0)):
            rows, head = list(group), heads.get(agent_id, SealedHead())
            links = [Link._make(row[1:7]) for row in rows]
            ordered = head.carried_out(links)
            pins = [ordered] if ordered else head.pins
            scattered = len({row[7] for row in rows} - {-1}) > 1
            yield StoredLine(agent_id, main_line(links, pins), pins, bool(ordered), scattered, *rows[-1][8:])


def read_sealed_heads(engine: Engine, agents: Sequence[str]) -> dict[str, SealedHead]:
    query = "SELECT agent_id, pins, ordered FROM sealed_heads WHERE agent_id IN %(agents)s ORDER BY serial"
    return {
        agent_id: SealedHead([*map(Pin._make, pins)], [*map(Pin._make, ordered)])
        for agent_id, pins, ordered in engine.rows(query, {"agents": list(agents)})
    }


def write_sealed_heads(engine: Engine, heads: Mapping[str, SealedHead]) -> None:
    """For the one server that seals this log."""
    if heads:
        [[serial]] = engine.rows("SELECT max(serial) + 1 FROM sealed_heads")
        rows = [(name, serial, [*map(tuple, h.pins)], [*map(tuple, h.ordered)]) for name, h in heads.items()]
        engine.insert("sealed_heads", ["agent_id", "serial", "pins", "ordered"], rows)
