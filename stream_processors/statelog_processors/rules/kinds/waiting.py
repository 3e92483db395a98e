"""Rules on agents that keep each other from finishing."""

from dataclasses import dataclass, field
from typing import Any

from statelog_processors.core.alerting import HOUR_US, NEVER, SECOND_US, origin, shorten
from statelog_processors.core.rule import AgentStep, GroupRule, GroupStep, Rule, digest, touches
from statelog_processors.rules.plain import plain, prune
from statelog_processors.rules.source import Source
from statelog_schemas.merge.resources import RESOURCE
from statelog_schemas.messages.summaries import Fact
from statelog_schemas.record.clocks import TASK
from statelog_schemas.state import pointer
from statelog_schemas.state.jsontext import Json


class PingPong(Rule):
    """Each agent counts the times that a task came back to find it as it was. Both must be that far."""

    kind = "ping_pong"
    skips_plain_mutations = True
    PEERS_MAX = 8
    STATES_MAX = 4

    @dataclass(slots=True)
    class Memory:
        last_send: int = -1
        # By peer: its latest message, what this agent held at the recent ones, and the run of idle rounds.
        peers: dict[str, dict[str, Any]] = field(default_factory=dict)

    def __init__(self, settings: Source) -> None:
        fields = settings.fields(optional=["rounds", "progress"])
        self.rounds = fields["rounds"].count(1) if "rounds" in fields else 3
        self.progress = [item.path() for item in fields["progress"].items()] if "progress" in fields else [()]
        self.group_rule = _PingPongOfPair()

    def on_record(self, step: AgentStep, memory: Memory) -> None:
        record = step.record
        if record.kind == "send" and RESOURCE not in record.ext:
            memory.last_send = record.version
        elif record.kind == "receive" and record.parents and record.parents[0].agent_id != record.agent_id:
            self._on_receive(step, memory, *record.parents[0])
        elif record.kind in ("end", "crash"):
            for peer in list(memory.peers):
                self._leave(step, peer, memory.peers.pop(peer))

    def _on_receive(self, step: AgentStep, memory: Memory, peer: str, sent: int) -> None:
        record = step.record
        past = memory.peers.pop(peer, None)
        if past is not None and sent <= past["sent"]:
            memory.peers[peer] = past
            return
        cause = record.cause and (record.cause.name, record.cause.input)
        held = digest([record.ext.get(TASK), cause, prune(step.head.state, self.progress)])
        now: dict[str, Any] = {
            "sent": sent,
            "version": record.version,
            "held": [held],
            "idle": 0,
            "since": [record.version, sent],
        }
        if past is not None and memory.last_send > past["version"]:
            now["held"] = [*past["held"][1 - self.STATES_MAX :], held]
            if held in past["held"]:
                now |= {"idle": past["idle"] + 1, "since": past["since"]}
        memory.peers[peer] = now
        if now["idle"] >= self.rounds:
            fact = {"peer": peer, "task": shorten(record.ext.get(TASK, ""), 80), "time_us": record.time_us}
            fact |= {"own": [now["since"][0], record.version], "theirs": [now["since"][1], sent]}
            step.tell(_pair(record.agent_id, peer), fact | {"origin": origin(record)}, names_agent=True)
        elif past is not None:
            self._leave(step, peer, past)
        if len(memory.peers) > self.PEERS_MAX:
            self._leave(step, oldest := next(iter(memory.peers)), memory.peers.pop(oldest))

    def _leave(self, step: AgentStep, peer: str, past: dict[str, Any]) -> None:
        if past["idle"] >= self.rounds:
            step.tell(_pair(step.agent.key, peer), {"left": step.agent.key}, names_agent=True)


def _pair(one: str, other: str) -> str:
    """A group's name outlives an erasure, so it holds no id."""
    return digest(sorted((one, other)))


class _PingPongOfPair(GroupRule):
    @dataclass(slots=True)
    class Memory:
        # By agent: the fact with which its latest run of idle rounds reached the limit, kept up to date.
        runs: dict[str, dict[str, Any]] = field(default_factory=dict)

    def on_facts(self, step: GroupStep, memory: Memory, facts: list[Fact]) -> None:
        for _, _, fact in facts:
            if "left" in fact:
                memory.runs.get(fact["left"], {})["over"] = True
                step.clear()
                continue
            name = fact["origin"]["agent_id"]
            run = memory.runs.get(name)
            run = run | {"own": fact["own"], "theirs": fact["theirs"]} if run and "over" not in run else fact
            memory.runs[name] = run
            other = memory.runs.get(fact["peer"])
            # The two runs must be one stretch of the exchange, whichever partition is ahead.
            if other and run["theirs"][0] <= other["own"][1] and other["own"][0] <= run["theirs"][1]:
                self._report(step, run, other)

    def _report(self, step: GroupStep, *runs: dict[str, Any]) -> None:
        first, second = sorted(runs, key=lambda run: (run["time_us"], run["peer"]))
        if any("over" in run for run in runs) and second.get("told"):
            return
        second["told"], task = True, second["task"]
        step.violate(
            f"{second['peer']} and {first['peer']} hand {f'the task {task}' if task else 'a task'} back and "
            "forth, and neither makes progress.",
            {"agents": [second["peer"], first["peer"]], "task": task},
            lasts_us=HOUR_US,
            started_us=second["time_us"],
            related=[second["peer"]],
            **second["origin"],
        )
        if any("over" in run for run in runs):
            step.clear()

    def forget(self, memory: Memory, agent_id: str) -> None:
        memory.runs.clear()


class Deadlock(Rule):
    kind = "deadlock"
    LOCKS_MAX = 100

    @dataclass(slots=True)
    class Memory:
        told: str = ""

    def __init__(self, settings: Source) -> None:
        fields = settings.fields(optional=["holds", "waits"])
        self.paths = [
            fields[name].path() if name in fields else ("locks", default)
            for name, default in (("holds", "held"), ("waits", "waiting"))
        ]
        self.top_keys = {path[0] for path in self.paths} if all(self.paths) else set()
        self.group_rule = _WaitGraph()

    def on_record(self, step: AgentStep, memory: Memory) -> None:
        record, state = step.record, step.head.state
        if (
            not memory.told
            and type(state) is dict
            and self.top_keys
            and state.keys().isdisjoint(self.top_keys)
        ):
            return
        ended = record.kind in ("end", "crash")
        if not (ended or not memory.told or step.before is None or touches(record, self.paths)):
            return
        holds, waits = ([] if ended else self._names(pointer.lookup(state, path)) for path in self.paths)
        told = digest([holds, waits]) if holds or waits else ""
        if told != memory.told and not record.imported:
            memory.told = told
            fact = {"holds": holds, "waits": waits, "time_us": record.time_us, "origin": origin(record)}
            step.tell("locks", fact, names_agent=True)

    def _names(self, logged: Json) -> list[str]:
        """One name, a list or a set of names, or the keys of an object."""
        value = None if logged is pointer.MISSING else plain(logged, times=False)
        names: Any = value if type(value) in (list, dict) else [value]
        return sorted({shorten(str(name), 200) for name in names if type(name) in (str, int)})[
            : self.LOCKS_MAX
        ]


class _WaitGraph(GroupRule):
    # A release and the next wait can come through different partitions, so a cycle must last this long.
    SETTLE_US = 2 * SECOND_US
    AGENTS_MAX = 10_000

    @dataclass(slots=True)
    class Memory:
        agents: dict[str, dict[str, Any]] = field(default_factory=dict)
        check_us: int = NEVER

    def on_facts(self, step: GroupStep, memory: Memory, facts: list[Fact]) -> None:
        for _, arrival_us, fact in facts:
            name = fact["origin"]["agent_id"]
            memory.agents.pop(name, None)
            if fact["holds"] or fact["waits"]:
                memory.agents[name] = fact | {"settled_us": arrival_us + self.SETTLE_US}
            memory.check_us = min(memory.check_us, arrival_us + self.SETTLE_US)
        while len(memory.agents) > self.AGENTS_MAX:
            del memory.agents[next(iter(memory.agents))]

    def due_us(self, memory: Memory) -> int:
        return memory.check_us

    def on_timer(self, step: GroupStep, memory: Memory) -> None:
        agents, standing = memory.agents, set()
        unsettled = (each["settled_us"] for each in agents.values() if each["settled_us"] > step.now_us)
        memory.check_us = max(min(unsettled, default=NEVER), step.now_us + self.SETTLE_US // 4)
        for cycle in _cycles(agents):
            standing.add(detail := digest(sorted(cycle)))
            if all(agents[name]["settled_us"] <= step.now_us for name in cycle):
                self._report(step, [agents[name] for name in cycle], detail)
        for _, detail in list(step.alerts):
            if detail not in standing:
                step.clear(detail)

    def forget(self, memory: Memory, agent_id: str) -> None:
        memory.agents.pop(agent_id, None)

    def _report(self, step: GroupStep, cycle: list[dict[str, Any]], detail: str) -> None:
        links = [
            f"{one['origin']['agent_id']} waits for {min(set(one['waits']) & set(other['holds']))}"
            for one, other in zip(cycle, [*cycle[1:], cycle[0]], strict=True)
        ]
        last = max(cycle, key=lambda each: (each["time_us"], each["origin"]["agent_id"]))
        step.violate(
            f"{len(cycle)} agents each wait for a lock that the next holds: {', '.join(links)}.",
            {"cycle": links},
            detail=detail,
            started_us=last["time_us"],
            related=[each["origin"]["agent_id"] for each in cycle if each is not last],
            **last["origin"],
        )


def _cycles(agents: dict[str, dict[str, Any]]) -> list[list[str]]:
    """Cycles that share no agent, each in the order of waiting."""
    waiting = {name: agents[name] for name in sorted(agents) if agents[name]["waits"]}
    holders: dict[str, list[str]] = {}
    for name, each in waiting.items():
        for lock in each["holds"]:
            holders.setdefault(lock, []).append(name)
    cycles, done = [], set[str]()
    for start in waiting:
        trail = {} if start in done else {start: 0}
        while trail:
            name = next(reversed(trail))
            blockers = (other for lock in waiting[name]["waits"] for other in holders.get(lock, ()))
            blocker = next((other for other in blockers if other != name and other not in done), None)
            if blocker is None:
                done.add(trail.popitem()[0])
            elif blocker in trail:
                cycles.append([trail.popitem()[0] for _ in range(len(trail) - trail[blocker])][::-1])
                done.update(cycles[-1])
            else:
                trail[blocker] = len(trail)
    return cycles
