"""What retention policies would remove: whole agents that are finished, and the old versions of others.

An agent's type and tags may differ from record to record. So each record comes under a policy, and the agent
gets the longest period and the least removal among those. Nothing that a writer appends can then shorten the
life of what is stored. A later record that has no tags and fits no named policy is left out of this, since
a program that reopens an agent need not repeat its tags.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import NamedTuple

from statelog_history.admin.policies import FOREVER, Policies, Removable
from statelog_history.integrity.scan import among
from statelog_schemas.api.integrity import Expiry, PolicyOutcome
from statelog_schemas.limits import VERSION_MAX
from statelog_schemas.record.chain import CLOCK_SKEW_US_MAX
from statelog_schemas.record.marks import RUN, RUN_STATUS
from statelog_sinks.clickhouse.engine import Engine

_ARRIVAL, _TIME = "toUnixTimestamp64Micro(_arrival)", "toUnixTimestamp64Micro(time)"
_ON_LINE = "(agent_id, version, reinterpretAsUInt64(hash)) NOT IN (SELECT * FROM off_line)"
# For each run, its latest status on the main line and the version that says so.
_RUNS = f"""SELECT agent_id, argMaxIf(mark, version, mark != '') AS status,
        maxIf(version, mark != '') AS marked
    FROM (
        SELECT agent_id, version, ext['{RUN}'] AS run, ext['{RUN_STATUS}'] AS mark
        FROM records WHERE _wrong_hash = '' AND run != '' AND {_ON_LINE}
    ) GROUP BY agent_id, run"""


class Cut(NamedTuple):
    """The versions from `lowest` up to the anchor at `version` can go. `policy` is a place in the order."""

    agent_id: str
    policy: int
    lowest: int
    version: int
    hash: str


class OldAgent(NamedTuple):
    """An agent with no record as young as its policy asks. `version` and `hash` end its main line."""

    agent_id: str
    policy: int
    records: int
    newest_us: int
    version: int
    hash: str
    finished: bool


class RetentionPlanner:
    def __init__(self, engine: Engine, policies: Policies, now_us: int) -> None:
        self._engine, self._policies = engine, policies.in_order
        self._age = f"if(time_unknown OR {_TIME} > {now_us + CLOCK_SKEW_US_MAX:d}, {_ARRIVAL}, {_TIME})"
        self._removable = max(each.remove for each in self._policies)

    def old_agents(self) -> list[OldAgent]:
        """Those that could go whole, if they are finished.

        A record must have arrived long enough ago too. So an import of old runs, a backlog, a backdated end
        and a branch that an admin displaced are all kept for a full period.
        """
        if self._removable is Removable.VERSIONS:
            return []
        idle = "0"
        if self._removable is Removable.IDLE:
            idle = f"""removable = {Removable.IDLE:d} AND agent_id IN (SELECT agent_id FROM ({_RUNS})
                GROUP BY agent_id HAVING min(status IN ('succeeded', 'failed', 'stopped')))"""
        waits = f"agent_id IN (SELECT agent_id FROM ({_RUNS}) WHERE status = 'waiting')"
        finished = f"toBool(ended AND NOT {waits} OR ({idle}))"
        rows = self._engine.rows(
            f"""SELECT agent_id, policy, stored, newest, last.1, last.2, {finished} FROM (
                SELECT agent_id, policy, before_us, removable, uniqExact(hash) AS stored,
                    max(greatest({self._age}, {_ARRIVAL})) AS newest,
                    argMaxIf((version, lower(hex(hash))), version, {_ON_LINE}) AS last,
                    argMaxIf(toString(kind), version, kind != 'resolve' AND {_ON_LINE}) = 'end' AS ended
                FROM records INNER JOIN ({self._terms()}) AS terms USING agent_id
                WHERE removable > {Removable.VERSIONS:d}
                GROUP BY agent_id, policy, before_us, removable
            ) WHERE newest <= before_us ORDER BY agent_id"""
        )
        return [OldAgent._make(row) for row in rows]

    def cuts(self) -> list[Cut]:
        """For each agent, its last anchor that no branch passes by, and up to which all is old enough.

        So no backdated record can make newer ones before it expire. A record off the main line is as young as
        the agent's latest resolve, and so a displaced branch is kept for a full period. A cut also spares
        what later rounds go by: the last record that gives the agent its policy, and that a run is waiting.
        """
        needed = f"policy < {len(self._policies) - 1} AND version = last_counted"
        if self._removable is not Removable.VERSIONS:
            needed += f""" OR removable > {Removable.VERSIONS:d} AND (agent_id, version) IN (
                SELECT agent_id, marked FROM ({_RUNS}) WHERE status = 'waiting')"""
        rows = self._engine.rows(
            f"""SELECT agent_id, policy, lowest, anchor.1 AS cut, anchor.2 FROM (
                SELECT agent_id, policy, min(version) AS lowest,
                    countIf(kind = 'resolve' AND {_ARRIVAL} > before_us) > 0 AS lately_resolved,
                    minIfOrNull(version, {self._age} > before_us) AS first_young,
                    minIfOrNull(version, disputed) AS first_disputed,
                    least(ifNull(first_young, {VERSION_MAX}),
                        ifNull(if(lately_resolved, first_disputed, NULL), {VERSION_MAX}),
                        ifNull(minIfOrNull(version + 1, {needed}), {VERSION_MAX})) AS kept_from,
                    arrayLast(each -> each.1 < kept_from, arraySort(
                        groupArrayIf((version, lower(hex(hash))), has_anchor AND NOT disputed))) AS anchor
                FROM (
                    SELECT *, (agent_id, version) IN (SELECT agent_id, version FROM off_line) AS disputed
                    FROM records WHERE _wrong_hash = ''
                ) AS sound INNER JOIN ({self._terms()}) AS terms USING agent_id
                WHERE before_us != {FOREVER}
                GROUP BY agent_id, policy
            ) WHERE cut > lowest ORDER BY agent_id"""
        )
        return [Cut._make(row) for row in rows]

    def without_the_named(self, agents: Iterable[OldAgent]) -> list[OldAgent]:
        """Leave out those that an open alert names, unless it goes with them: it could never resolve."""
        going = {each.agent_id: each for each in agents}
        query = (
            "SELECT agent_id, related FROM alert_log FINAL WHERE status != 'resolved' AND notEmpty(related)"
        )
        alerts = self._engine.rows(query) if going else []
        while named := {
            name for on, related in alerts if on not in going for name in related if name in going
        }:
            for name in named:
                del going[name]
        return list(going.values())

    def unchanged(self, agents: Collection[OldAgent]) -> list[OldAgent]:
        """Those that have got no record since they were chosen."""
        where = among([each.agent_id for each in agents])
        rows = self._engine.rows(
            f"SELECT agent_id, uniqExact(hash) FROM records WHERE {where} GROUP BY agent_id"
        )
        stored = {row[0]: row[1] for row in rows}
        return [each for each in agents if stored.get(each.agent_id) == each.records]

    def agents_by_policy(self) -> Counter[int]:
        rows = self._engine.rows(f"SELECT policy, count() FROM ({self._terms()}) GROUP BY policy")
        return Counter({row[0]: row[1] for row in rows})

    def outcome(
        self,
        agents: Counter[int],
        old: list[OldAgent],
        removed: list[OldAgent],
        cuts: list[Cut],
        skipped: set[str],
    ) -> Expiry:
        gone = {each.agent_id for each in removed} | skipped
        policies = [
            PolicyOutcome(
                name=policy.name,
                agents=agents[place],
                removed=sum(each.policy == place for each in removed),
                cut=sum(each.policy == place for each in cuts),
                records=sum(each.records for each in removed if each.policy == place)
                + sum(each.version - each.lowest for each in cuts if each.policy == place),
                unfinished=sum(each.policy == place and each.agent_id not in gone for each in old),
            )
            for place, policy in enumerate(self._policies)
        ]
        records = sum(each.records for each in policies)
        names = [each.agent_id for each in removed]
        return Expiry(len(removed) + len(cuts), records, sorted(skipped), names, policies)

    def _terms(self) -> str:
        """For each agent: its policy and time, what may be removed, and the last record that counts."""
        default = len(self._policies) - 1
        fits = ", ".join(each.condition for each in self._policies)
        times = [each.before_us for each in self._policies]
        removals = [int(each.remove) for each in self._policies]
        return f"""SELECT agent_id, argMin(own, (ignored, own_before_us, own)) AS policy,
                argMin(own_before_us, (ignored, own_before_us)) AS before_us,
                argMin(own_removable, (ignored, own_removable)) AS removable,
                maxIf(highest, NOT ignored) AS last_counted
            FROM (
                SELECT *, toInt64({times}[own + 1]) AS own_before_us, {removals}[own + 1] AS own_removable,
                    bare AND lowest > min(lowest) OVER (PARTITION BY agent_id) AS ignored
                FROM (
                    SELECT agent_id, indexOf([{fits}], 1) - 1 AS own, own = {default} AND empty(tags) AS bare,
                        min(version) AS lowest, max(version) AS highest
                    FROM records WHERE _wrong_hash = '' GROUP BY agent_id, own, bare
                )
            ) GROUP BY agent_id"""
