"""Keeps the table `divergences`, which tells the views what is off the main line.

A record that extends a tip we know costs nothing. Anything else is checked against the stored rows,
after the insert, so of two writers at least one sees both records. Each result is stamped before its
rows are read, so the highest stamp has seen every finished insert.

A remembered tip holds only while nobody else writes that agent. So a partition's tips are dropped
when its positions jump, and none is used for an agent that has come through two partitions.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

from statelog_schemas.messages.alerts import Alert, divergence_alert
from statelog_schemas.record.main_line import Fork, Link, MainLine, main_line
from statelog_sinks.clickhouse.engine import Engine
from statelog_sinks.clickhouse.rows import Entry

TIPS_MAX = 500_000
_AGENTS_PER_SURVEY = 5000
_AGENTS_PER_SETTLE = 50

# Whether an agent's records from some version on are one chain, gaps aside, and where it ends.
_SURVEY = """
SELECT
    agent_id, links[-1].1, hex(links[-1].2),
    partitions > 1 OR agent_id IN (SELECT agent_id FROM divergences) OR arrayExists(
        (a, b) -> a.1 = b.1 OR (a.1 + 1 = b.1 AND a.2 != b.3), arrayPopBack(links), arrayPopFront(links))
FROM (
    SELECT
        agent_id, arraySort(arrayDistinct(groupArray((version, hash, prev_hash)))) AS links,
        uniqExactIf(_partition, _partition >= 0) AS partitions
    FROM records
    PREWHERE agent_id IN %(agents)s AND version >= %(lowest)s
        AND version >= transform(agent_id, %(agents)s, CAST(%(starts)s, 'Array(Int64)'), toInt64(0))
    WHERE _wrong_hash = ''
    GROUP BY agent_id
)"""
_LINKS = """
SELECT
    agent_id, version, hex(hash), hex(prev_hash), kind = 'resolve', toUnixTimestamp64Micro(time),
    _partition, agent_type, imported
FROM records WHERE agent_id IN %(agents)s AND _wrong_hash = ''
ORDER BY agent_id, _rank DESC, hash"""
_REVISION = "SELECT greatest(toUnixTimestamp64Micro(now64(6)), max(revision) + 1) FROM divergences"


def hash_prefix(hexadecimal: str) -> int:
    return int.from_bytes(bytes.fromhex(hexadecimal[:16]), "little")


def stored_lines(engine: Engine, agents: Sequence[str]) -> Iterator[tuple[str, MainLine, list[list[Any]]]]:
    """Each agent's main line as its stored records give it, with the rows that it was worked out from."""
    for start in range(0, len(agents), _AGENTS_PER_SETTLE):
        found = engine.rows(_LINKS, {"agents": list(agents[start : start + _AGENTS_PER_SETTLE])})
        for agent_id, group in groupby(found, itemgetter(0)):
            rows = list(group)
            yield agent_id, main_line(Link._make(row[1:6]) for row in rows), rows


class Divergences:
    """Not thread-safe: the store calls it under its lock."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._tips: dict[int, dict[str, tuple[int, bytes]]] = defaultdict(dict)
        self._next_positions: dict[int, int] = {}

    def forget(self) -> None:
        self._tips.clear()

    def note_positions(self, entries: Sequence[Entry]) -> None:
        expected = self._next_positions
        for _, partition, position, _ in entries:
            if expected.get(partition) != position:
                self._tips.pop(partition, None)
            expected[partition] = position + 1

    def update(self, entries: Sequence[Entry]) -> list[Alert]:
        """Take in entries that were just stored, and return an alert for each fork that they touch."""
        if sum(map(len, self._tips.values())) > TIPS_MAX:
            self.forget()
        if any(partition >= 0 for partition in self._tips):
            for (agent_id,) in self._engine.rows("SELECT DISTINCT agent_id FROM divergences WHERE scattered"):
                for tips in self._tips.values():
                    tips.pop(agent_id, None)

        doubtful: dict[str, list[Entry]] = {}
        for entry in entries:
            record, tips = entry.record, self._tips[entry.partition]
            if tips.pop(record.agent_id, None) == (record.version - 1, record.prev_hash) and (
                record.kind != "resolve"
            ):
                tips[record.agent_id] = (record.version, record.hash)
            else:
                doubtful.setdefault(record.agent_id, []).append(entry)
        if not doubtful:
            return []

        starts = {agent: min(e.record.version for e in own) for agent, own in doubtful.items()}
        found, alerts = self.check(starts)
        for agent_id, tip in found.items():
            self._tips[doubtful[agent_id][-1].partition][agent_id] = tip
        return [alert for alert in alerts if _touches(doubtful[alert.agent_id], alert)]

    def check(self, starts: dict[str, int]) -> tuple[dict[str, tuple[int, bytes]], list[Alert]]:
        """Bring agents up to date whose records changed from these versions on. Returns tips and alerts."""
        tips, tangled = {}, []
        agents = list(starts)
        for offset in range(0, len(agents), _AGENTS_PER_SURVEY):
            some = agents[offset : offset + _AGENTS_PER_SURVEY]
            before = [starts[agent_id] - 1 for agent_id in some]
            survey = self._engine.rows(_SURVEY, {"agents": some, "starts": before, "lowest": min(before)})
            for agent_id, version, tip_hash, is_tangled in survey:
                if is_tangled:
                    tangled.append(agent_id)
                else:
                    tips[agent_id] = (version, bytes.fromhex(tip_hash))
        return tips, self._settle(tangled, tips) if tangled else []

    def _settle(self, agents: list[str], tips: dict[str, tuple[int, bytes]]) -> list[Alert]:
        revision = self._engine.rows(_REVISION)[0][0]
        marked = {agent for (agent,) in self._engine.rows("SELECT agent_id FROM divergences WHERE scattered")}
        results, alerts, newly_scattered = [], [], []
        for agent_id, line, rows in stored_lines(self._engine, agents):
            scattered = len({row[6] for row in rows} - {-1}) > 1
            off = [(link.version, hash_prefix(link.hash)) for link in line.off]
            results.append((agent_id, revision, off, scattered))
            if scattered and agent_id not in marked:
                newly_scattered.append(agent_id)
            else:
                alerts += [_alert(agent_id, rows[-1][7], fork, not rows[-1][8]) for fork in line.forks]
            # While a loser runs ahead, the next record of the main line may be a new fork.
            if line.tip and not scattered and all(link.version <= line.tip.version for link in line.off):
                tips[agent_id] = (line.tip.version, bytes.fromhex(line.tip.hash))
        self._engine.insert("divergences", ["agent_id", "revision", "off_line", "scattered"], results)
        # Another sink may have extended its tip between our read and our mark, so read once more.
        return alerts + (self._settle(newly_scattered, tips) if newly_scattered else [])


def _touches(entries: list[Entry], alert: Alert) -> bool:
    """A record can make or move a fork at its own version, and one that fills a gap at the next."""
    return any(
        alert.version - entry.record.version in (0, 1) or entry.record.kind == "resolve" for entry in entries
    )


def _alert(agent_id: str, agent_type: str, fork: Fork, notify: bool) -> Alert:
    alert = divergence_alert(agent_id, agent_type, fork.version, fork.time_us, notify)
    if fork.resolved_by is None:
        return alert
    return replace(alert, status="resolved", updated_us=max(fork.resolved_by.time_us, fork.time_us))
