"""Rules on what multiplies without end: a state, and the agents of a family."""

from bisect import insort
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from statelog_processors.core.alerting import HOUR_US, SECOND_US
from statelog_processors.core.rule import AgentStep, GroupRule, GroupStep, Rule, digest
from statelog_processors.rules.kinds.timing import seconds
from statelog_processors.rules.source import Source
from statelog_schemas.messages.summaries import Fact
from statelog_schemas.record.marks import Family
from statelog_schemas.state.jsontext import Json


class Doubling(Rule):
    """A state that grows by a factor at each step, where a healthy one grows by an amount.

    A jump is a change that makes the state much larger. Any young agent makes a few, as its first results
    come in. A runaway is told from that by jumps of a steady factor, or by very many of them.
    """

    kind = "doubling"
    JUMP_FACTOR_MIN = 1.3
    # Steady factors are each this close to the last or, where two steps take turns, to the last but one.
    STEADY_WITHIN = 1.2
    # A smaller state makes a jump with any message.
    JUMP_BYTES_MIN = 256
    # So many other changes may lie between two jumps.
    GAP_CHANGES_MAX = 12
    JUMPS_MAX = 64

    @dataclass(slots=True)
    class Memory:
        # The size before the first jump in a row, and after each.
        sizes: list[int] = field(default_factory=list)
        gap: int = 0

    def __init__(self, settings: Source) -> None:
        fields = settings.fields(optional=["times", "at_least"])
        self.times = fields["times"].count(2) if "times" in fields else 4
        if self.times > 20:
            raise fields["times"].mistake("no state can double more than 20 times")
        self.at_least = fields["at_least"].size_bytes() if "at_least" in fields else 16 * 1024

    def on_record(self, step: AgentStep, memory: Memory) -> None:
        if step.before is None or not step.record.ops:
            return
        size, before, sizes = step.head.state_bytes, step.before.state_bytes, memory.sizes
        if size >= self.JUMP_FACTOR_MIN * before and before >= self.JUMP_BYTES_MIN:
            sizes += [size] if sizes else [before, size]
            del sizes[: -self.JUMPS_MAX]
            memory.gap = 0
            if size >= self.at_least and (evidence := self._evidence(sizes)):
                step.violate(
                    f"The state keeps multiplying: in {len(evidence) - 1} steps it grew from "
                    f"{evidence[0]:,} to {size:,} bytes.",
                    {"bytes": size, "sizes": evidence},
                    path=max(step.record.ops, key=lambda op: len(op.new)).path[:1000],
                    lasts_us=HOUR_US,
                )
        elif sizes:
            memory.gap += 1
            if memory.gap > self.GAP_CHANGES_MAX or size * self.JUMP_FACTOR_MIN < sizes[-1]:
                memory.sizes, memory.gap = [], 0
                step.clear()

    def _evidence(self, sizes: list[int]) -> list[int]:
        """The latest sizes that show a runaway, or none."""
        for first in range(len(sizes) - self.times - 2, -1, -1):
            latest = sizes[first:]
            # Beside a large part that stays, such as a prompt, only the gains show the factor.
            gains = [max(1, after - before) for before, after in pairwise(latest)]
            # Two factors that take turns are easier to come by, so each needs its full number of jumps.
            are_many = len(gains) >= 2 * self.times
            periods = (1, 2) if are_many else (1,)
            is_steady = any(self._is_steady(each, period) for each in (latest, gains) for period in periods)
            if latest[-1] >= 2**self.times * latest[0] and is_steady:
                return latest
            if latest[-1] >= 4**self.times * latest[0] and are_many:
                return latest
        return []

    def _is_steady(self, amounts: list[int], period: int) -> bool:
        factors = [after / before for before, after in pairwise(amounts)]
        return all(
            1 / self.STEADY_WITHIN <= later / earlier <= self.STEADY_WITHIN
            for earlier, later in zip(factors, factors[period:], strict=False)
        )


class Spawning(Rule):
    """Each new sub-agent tells its family, which has one alert however many of them run away."""

    kind = "spawning"
    main_line_only = True
    skips_plain_mutations = True
    target_kind = "family"
    AGENTS_MAX = 10_000

    def __init__(self, settings: Source) -> None:
        fields = settings.fields(optional=["depth", "agents", "per"])
        agents = fields["agents"].count() if "agents" in fields else 50
        if agents > self.AGENTS_MAX:
            raise fields["agents"].mistake(f'expected at most {self.AGENTS_MAX:,}; shorten "per" instead')
        self.group_rule = _SpawningFamily(
            depth=fields["depth"].count() if "depth" in fields else 5,
            agents=agents,
            per_us=fields["per"].duration_us() if "per" in fields else 600 * SECOND_US,
        )

    def on_record(self, step: AgentStep, memory: None) -> None:
        record = step.record
        # A fork is made by a person or a search, and is no sub-agent.
        if record.version or record.kind == "fork":
            return
        root, depth = Family.of(record.agent_id, record.ext)
        if depth:
            fact = {"root": root, "depth": depth, "id": record.agent_id, "type": record.agent_type}
            fact |= {"time_us": step.time_us, "imported": record.imported, "tags": record.tags}
            # A group's name outlives an erasure, so it holds no id.
            step.tell(digest(root), fact, names_agent=True)

    def groups_to_release(self, step: AgentStep) -> list[str]:
        return [digest(Family.of(step.agent.key, step.record.ext).root)]


@dataclass
class _SpawningFamily(GroupRule):
    """Its alerts are on the family's first agent, and so do not depend on which partition is ahead."""

    depth: int
    agents: int
    per_us: int

    @dataclass(slots=True)
    class Memory:
        # When its latest agents were spawned, in order.
        times: list[int] = field(default_factory=list)
        # How many alerts it has had, for depth and for breadth.
        episodes: dict[str, int] = field(default_factory=dict)

    def on_facts(self, step: GroupStep, memory: Memory, facts: list[Fact]) -> None:
        for _, _, fact in facts:
            if fact["depth"] > self.depth:
                summary = f"Its sub-agents spawn sub-agents more than {self.depth:,} levels deep."
                self._report(step, memory, fact, "depth", summary, {"depth_above": self.depth})
            if self._is_crowded(memory.times, fact["time_us"]):
                summary = f"Its family spawned more than {self.agents:,} agents in {seconds(self.per_us)}."
                values = {"agents_above": self.agents, "per_seconds": self.per_us / SECOND_US}
                self._report(step, memory, fact, "breadth", summary, values)

    def after_release(self, memory: Memory) -> Memory:
        return self.Memory(episodes=memory.episodes)

    def _is_crowded(self, times: list[int], time_us: int) -> bool:
        """Whether some window around this spawn holds too many. Spawns come in any order."""
        insort(times, time_us)
        place = times.index(time_us)
        firsts = range(max(0, place - self.agents), min(place + 1, len(times) - self.agents))
        is_crowded = any(times[first + self.agents] - times[first] < self.per_us for first in firsts)
        del times[: -4 * (self.agents + 1)]
        return is_crowded

    def _report(
        self,
        step: GroupStep,
        memory: Memory,
        fact: dict[str, Any],
        detail: str,
        summary: str,
        values: dict[str, Json],
    ) -> None:
        notify, step.notify = step.notify, not fact["imported"]
        if step.opens_anew(detail):
            memory.episodes[detail] = memory.episodes.get(detail, 0) + 1
        step.violate(
            summary,
            values,
            detail=detail,
            lasts_us=self.per_us,
            occasion=f"{detail} {memory.episodes.get(detail)}",
            agent_id=fact["root"],
            agent_type=fact["type"],
            related=[fact["id"]],
            tags=fact.get("tags", {}),
            started_us=fact["time_us"],
        )
        step.notify = notify
