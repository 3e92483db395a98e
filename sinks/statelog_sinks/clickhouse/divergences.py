"""Keeps the table `divergences`, which tells the views what is off the main line.

A record that extends a tip we remember, of the main line or of a losing branch, costs no look at the
agent's history. Any other is checked against the stored rows after its insert, so of two writers at least
one sees both records. Each result is stamped before its rows are read, so the highest stamp has seen every
finished insert.

A remembered tip holds only while nobody else writes that agent. So a partition's tips are dropped when its
positions jump, none is used for an agent that has come through two partitions, and none after another
process has written a newer result.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from statelog_schemas.messages.alerts import Alert, divergence_alert
from statelog_schemas.messages.store_alerts import refused_resolve_alert, stray_alert
from statelog_schemas.record import Record
from statelog_schemas.record.main_line import GAP_VERSIONS_MAX, Link
from statelog_schemas.times import now_us
from statelog_sinks.clickhouse.engine import Engine
from statelog_sinks.clickhouse.lines import StoredLine, hash_prefix, stored_lines, survey
from statelog_sinks.clickhouse.rows import Entry

TIPS_MAX = 500_000
_SETTLE_ROUNDS_MAX = 5

_REVISION = "SELECT greatest(toUnixTimestamp64Micro(now64(6)), max(revision) + 1) FROM divergences"
# Changes whenever a record of these agents is stored, or a seal moves their pins.
_PROGRESS = """SELECT
    (SELECT uniqExact(hash) FROM records WHERE agent_id IN %(agents)s),
    (SELECT max(serial) FROM sealed_heads WHERE agent_id IN %(agents)s)"""
_COLUMNS = ["agent_id", "revision", "off_line", "scattered", "gapped", "strays"]

# A record's version and hash.
Tip = tuple[int, bytes]


@dataclass(slots=True)
class _Tangle:
    """Enough of an agent with branches or gaps to place most of its next records."""

    revision: int
    tip: Tip
    branch_tips: set[Tip]
    # The versions at which a branch or a stretch after a gap begins. A record next to one may change it.
    beginnings: set[int]
    strays: list[Link]

    def take(self, record: Record) -> bool | None:
        """Whether the record is on the main line, or None if only the whole history can tell."""
        before, version = (record.version - 1, record.prev_hash), record.version
        if version in self.beginnings or version + 1 in self.beginnings:
            return None
        if before in self.branch_tips:
            self.branch_tips ^= {before, (version, record.hash)}
            return False
        # A stray stays one while another writer extends the line, or while it is out of reach.
        if before == self.tip and all(
            each.writer != record.writer or each.version - version - 1 > GAP_VERSIONS_MAX
            for each in self.strays
        ):
            self.tip = version, record.hash
            return True
        return None


class Divergences:
    """Not thread-safe: the store calls it under its lock."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # By partition and agent.
        self._known: dict[int, dict[str, Tip | _Tangle]] = defaultdict(dict)
        self._next_positions: dict[int, int] = {}

    def forget(self) -> None:
        self._known.clear()

    def note_positions(self, entries: Sequence[Entry]) -> None:
        expected = self._next_positions
        for _, partition, position, _, _ in entries:
            if expected.get(partition) != position:
                self._known.pop(partition, None)
            expected[partition] = position + 1

    def update(self, entries: Sequence[Entry]) -> list[Alert]:
        """Take in entries that were just stored, and return the alerts that they raise or resolve."""
        self._drop_unreliable_tips()
        doubtful: dict[str, list[Entry]] = {}
        followed: dict[str, tuple[int, list[Entry]]] = {}
        growth = []
        for entry in entries:
            record, known = entry.record, self._known[entry.partition]
            agent_id, tips = record.agent_id, known.pop(record.agent_id, None)
            if record.kind != "resolve" and tips == (record.version - 1, record.prev_hash):
                known[agent_id] = record.version, record.hash
            elif record.kind != "resolve" and type(tips) is _Tangle and (on := tips.take(record)) is not None:
                known[agent_id] = tips
                followed.setdefault(agent_id, (tips.revision, []))[1].append(entry)
                if not on:
                    growth.append((agent_id, tips.revision, record.version, hash_prefix(record.hash.hex())))
            else:
                doubtful.setdefault(agent_id, []).append(entry)
        self._engine.insert("branch_growth", ["agent_id", "revision", "version", "hash_prefix"], growth)
        for agent_id, (revision, _) in self._latest_results(list(followed)).items():
            if revision != followed[agent_id][0]:
                doubtful[agent_id] = followed[agent_id][1] + doubtful.get(agent_id, [])
        return self._look_up(doubtful) if doubtful else []

    def check(self, starts: Mapping[str, int]) -> tuple[dict[str, Tip | _Tangle], list[Alert]]:
        """Bring agents up to date whose records changed from these versions on. Returns tips and alerts."""
        plain, tangled = survey(self._engine, {agent_id: first - 1 for agent_id, first in starts.items()})
        tips: dict[str, Tip | _Tangle] = {
            name: (tip.version, bytes.fromhex(tip.hash)) for name, tip in plain.items()
        }
        return tips, self.settle(tangled, tips)

    def settle(self, agents: list[str], tips: dict[str, Tip | _Tangle] | None = None) -> list[Alert]:
        """Work out these agents' main lines from all their records, and store what is off them."""
        alerts: dict[str, Alert] = {}
        progress = self._engine.rows(_PROGRESS, {"agents": agents}) if agents else None
        for _ in range(_SETTLE_ROUNDS_MAX if agents else 0):
            newly_scattered = self._settle_once(agents, {} if tips is None else tips, alerts)
            # A seal, or another sink, may have gone ahead between our read and our write.
            before, progress = progress, self._engine.rows(_PROGRESS, {"agents": agents})
            if progress == before and not newly_scattered:
                break
        return list(alerts.values())

    def _drop_unreliable_tips(self) -> None:
        if sum(map(len, self._known.values())) > TIPS_MAX:
            self.forget()
        if any(partition >= 0 for partition in self._known):
            for (agent_id,) in self._engine.rows("SELECT DISTINCT agent_id FROM divergences WHERE scattered"):
                self._drop(agent_id)

    def _drop(self, agent_id: str) -> None:
        for known in self._known.values():
            known.pop(agent_id, None)

    def _look_up(self, doubtful: dict[str, list[Entry]]) -> list[Alert]:
        found, alerts = self.check(
            {name: min(e.record.version for e in own) for name, own in doubtful.items()}
        )
        for agent_id, own in doubtful.items():
            self._drop(agent_id)
            if agent_id in found:
                self._known[own[-1].partition][agent_id] = found[agent_id]
        return [alert for alert in alerts if _touches(doubtful[alert.agent_id], alert)]

    def _latest_results(self, agents: list[str]) -> dict[str, tuple[int, list[int]]]:
        """The revision and the strays of each agent's latest row."""
        query = "SELECT agent_id, revision, strays FROM divergences WHERE agent_id IN %(agents)s ORDER BY 2"
        rows = self._engine.rows(query, {"agents": agents}) if agents else []
        return {agent_id: (revision, strays) for agent_id, revision, strays in rows}

    def _settle_once(
        self, agents: list[str], tips: dict[str, Tip | _Tangle], alerts: dict[str, Alert]
    ) -> bool:
        """Returns whether an agent turned out to be scattered, which other sinks learn only now."""
        revision = self._engine.rows(_REVISION)[0][0]
        marked = {agent for (agent,) in self._engine.rows("SELECT agent_id FROM divergences WHERE scattered")}
        earlier, rows, newly_scattered = self._latest_results(agents), [], False
        for stored in stored_lines(self._engine, agents):
            agent_id, line = stored.agent_id, stored.line
            off = [(link.version, hash_prefix(link.hash)) for link in line.off]
            strays = [fork.version for fork in line.forks if fork.kind == "stray"]
            after_gaps = {two.version for one, two in pairwise(line.on) if two.version > one.version + 1}
            rows.append((agent_id, revision, off, stored.scattered, bool(after_gaps), strays))
            newly_scattered |= stored.scattered and agent_id not in marked
            former_strays = set(earlier.get(agent_id, (0, []))[1]) - set(strays)
            alerts.update((alert.id, alert) for alert in _alerts(stored, former_strays))
            tips.pop(agent_id, None)
            if (
                line.tip
                and not stored.scattered
                and all(pin.version <= line.tip.version for pin in stored.pins)
            ):
                tips[agent_id] = (
                    _tangle(stored, line.tip, revision, after_gaps) if off or after_gaps else _tip(line.tip)
                )
        self._engine.insert("divergences", _COLUMNS, rows)
        return newly_scattered


def _tip(link: Link) -> Tip:
    return link.version, bytes.fromhex(link.hash)


def _tangle(stored: StoredLine, tip: Link, revision: int, after_gaps: set[int]) -> _Tangle:
    line = stored.line
    strays = {fork.version for fork in line.forks if fork.kind == "stray"}
    return _Tangle(
        revision=revision,
        tip=_tip(tip),
        # One more record can make strays a part of the line.
        branch_tips={_tip(link) for link in line.branch_tips() if line.branch_start[link.hash] not in strays},
        beginnings={line.on[0].version, *after_gaps, *(fork.version for fork in line.forks)},
        strays=[link for link in line.off if link.version in strays],
    )


def _touches(entries: list[Entry], alert: Alert) -> bool:
    """A record can make a fork at its own version, and one that fills a gap at the next."""
    return alert.kind == "stray" or any(
        alert.version - entry.record.version in (0, 1) or entry.record.kind == "resolve" for entry in entries
    )


def _alerts(stored: StoredLine, former_strays: set[int]) -> Iterator[Alert]:
    """Strays and refusals are dated now, since their records may claim any time."""
    line, about, now = stored.line, (stored.agent_id, stored.agent_type), now_us()
    for fork in line.forks:
        # A record that does not link is reported by the fold, as a broken chain.
        if fork.kind == "stray":
            yield _ended(stray_alert(*about, fork.version, now), fork.resolved_by)
        elif fork.kind == "divergence":
            yield _ended(
                divergence_alert(*about, fork.version, fork.time_us, not stored.imported), fork.resolved_by
            )
    for version in former_strays:
        yield _ended(stray_alert(*about, version, now), line.tip)
    resolvers = {fork.version: fork.resolved_by for fork in line.forks}
    for link in line.refused:
        resolver = resolvers.get(line.branch_start.get(link.hash, -1))
        yield _ended(refused_resolve_alert(*about, link, now), resolver)


def _ended(alert: Alert, by: Link | None) -> Alert:
    return (
        alert
        if by is None
        else replace(alert, status="resolved", updated_us=max(by.time_us, alert.started_us))
    )
