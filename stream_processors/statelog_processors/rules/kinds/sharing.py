"""Rules on shared resources. Each resource is a group, which hears of every replica's writes."""

from dataclasses import dataclass, field
from typing import Any

from statelog_processors.core.alerting import HOUR_US, origin, shorten, spell
from statelog_processors.core.rule import AgentStep, GroupRule, GroupStep, Rule, digest
from statelog_processors.rules.source import Source
from statelog_schemas.merge import resources
from statelog_schemas.merge.resources import PathChange, Write
from statelog_schemas.messages.summaries import Fact
from statelog_schemas.record.clocks import Stamp
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.pointer import MISSING

LASTS_US = 24 * HOUR_US


def _own_write(step: AgentStep, resource: str) -> Write | None:
    if resources.merges(step.record, resource) or (step.before is None and step.record.version):
        return None
    return resources.write_of(step.agent.key, resource, step.before, step.head)


class Conflicts(Rule):
    kind = "conflict"
    skips_plain_mutations = True
    CHANGES_MAX = 100

    def __init__(self, settings: Source) -> None:
        fields = settings.fields(optional=["ignore"])
        self.ignored = [item.path() for item in fields["ignore"].items()] if "ignore" in fields else []
        self.group_rule = _ConflictsOfResource()

    def on_record(self, step: AgentStep, memory: None) -> None:
        record = step.record
        for resource in step.head.base.resources:
            if resources.merges(record, resource):
                fact = {"agent_id": record.agent_id, "merged": jsontext.loads(record.ext[resources.SEEN])}
                step.tell(resource, fact, names_agent=True)
            elif (write := _own_write(step, resource)) and not write.declares and not record.imported:
                self._tell_write(step, resource, write)

    def _tell_write(self, step: AgentStep, resource: str, write: Write) -> None:
        changes = [
            [list(path), spell(old), spell(new)]
            for path, old, new in write.changes
            if not any(len(each) <= len(path) and pointer.overlaps(each, path) for each in self.ignored)
        ]
        # Past the limit the paths still count, but their values are not shown.
        changes[self.CHANGES_MAX :] = [[path, "…", "…"] for path, *_ in changes[self.CHANGES_MAX :]]
        if changes:
            fact = {"time_us": write.time_us, "clock": write.stamp.clock, "changes": changes}
            step.tell(resource, fact | origin(step.record), names_agent=True)


class _ConflictsOfResource(GroupRule):
    """Two replicas that are cut off make many conflicts. An alert is raised for each pair of writes in
    which each is the other's first rival. Each agent's writes come in order, so that can be told as soon
    as both are here, whichever came first.
    """

    WRITES_MAX = 1000

    @dataclass(slots=True)
    class Memory:
        # By agent: its facts, oldest first. One without a clock has that of the one before.
        writes: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
        # By agent: the writes that its latest merge held.
        merged: dict[str, dict[str, int]] = field(default_factory=dict)

    def on_facts(self, step: GroupStep, memory: Memory, facts: list[Fact]) -> None:
        known = {name: _writes(own) for name, own in memory.writes.items()}
        for _, _, fact in facts:
            if "merged" in fact:
                memory.merged.pop(fact["agent_id"], None)
                memory.merged[fact["agent_id"]] = fact["merged"]
            else:
                self._on_write(step, memory, known, fact)
        for _, detail in list(step.alerts):
            if _is_settled(jsontext.loads(detail), memory, known):
                step.clear(detail)
        self._trim(memory, known)

    def forget(self, memory: Memory, agent_id: str) -> None:
        memory.writes.pop(agent_id, None)
        memory.merged.pop(agent_id, None)

    def _on_write(self, step: GroupStep, memory: Memory, known: dict[str, list[Write]], fact: Any) -> None:
        name, [write] = fact["agent_id"], _writes([fact])
        own, facts = known.setdefault(name, []), memory.writes.setdefault(name, [])
        facts.append({**fact, "clock": None} if own and own[-1].stamp.clock == fact["clock"] else fact)
        own.append(write)
        for other, theirs in known.items():
            place = None if other == name else _first_rival(write, theirs)
            if place is not None and _first_rival(theirs[place], own) == len(own) - 1:
                self._report(step, (write, fact), (theirs[place], memory.writes[other][place]))

    def _report(self, step: GroupStep, *sides: tuple[Write, dict[str, Any]]) -> None:
        (first, _), (second, fact) = sorted(sides, key=lambda side: (side[0].time_us, side[0].stamp.agent_id))
        changes = resources.overlap(first, second)
        assert changes is not None
        one, other = (resources.shown(*pair) for pair in zip((first, second), changes, strict=True))
        path = max(one["path"], other["path"], key=len)
        step.violate(
            f"{one['agent_id']} (version {one['version']}: {one['old']} to {one['new']}) and "
            f"{other['agent_id']} (version {other['version']}: {other['old']} to {other['new']}) both wrote "
            f"{path or 'all'} of {step.group}, and neither saw the other.",
            {"resource": step.group, "first": one, "second": other},
            detail=jsontext.dumps([step.group, *first.stamp[:2], *second.stamp[:2], path]),
            lasts_us=LASTS_US,
            started_us=second.time_us,
            path=shorten(path),
            related=[first.stamp.agent_id],
            **{name: fact[name] for name in ("agent_id", "agent_type", "version", "intent", "cause")},
        )

    def _trim(self, memory: Memory, known: dict[str, list[Write]]) -> None:
        """First drop the writes that a later one of their agent stands in for, and then the oldest."""
        while len(memory.merged) > self.WRITES_MAX:
            del memory.merged[next(iter(memory.merged))]
        if sum(map(len, known.values())) <= self.WRITES_MAX:
            return
        ranked = []
        for name, own in known.items():
            latest = {tuple(change.path for change in write.changes): write for write in own}
            needed = {write.stamp.version for write in latest.values()}
            for write, fact in zip(own, memory.writes[name], strict=True):
                ranked.append((write.stamp.version in needed, write.time_us, write, fact))
        kept = sorted(ranked, key=lambda each: each[:2])[-self.WRITES_MAX // 2 :]
        memory.writes = {}
        for _, _, write, fact in sorted(kept, key=lambda each: each[2].stamp[:2]):
            memory.writes.setdefault(write.stamp.agent_id, []).append({**fact, "clock": write.stamp.clock})


def _writes(facts: list[dict[str, Any]]) -> list[Write]:
    writes, clock = [], dict[str, int]()
    for fact in facts:
        clock = clock if fact["clock"] is None else fact["clock"]
        changes = [PathChange(tuple(path), old, new) for path, old, new in fact["changes"]]
        writes.append(Write(Stamp(fact["agent_id"], fact["version"], clock), fact["time_us"], changes))
    return writes


def _first_rival(write: Write, others: list[Write]) -> int | None:
    for place, other in enumerate(others):
        if resources.concurrent(write.stamp, other.stamp) and resources.overlap(write, other):
            return place
    return None


def _is_settled(conflict: list[Any], memory: Any, known: dict[str, list[Write]]) -> bool:
    """Whether a replica has merged both writes, or has written the path again after seeing both."""
    _, *sides, path = conflict
    both = [sides[:2], sides[2:]]
    if any(all(seen.get(name, -1) >= version for name, version in both) for seen in memory.merged.values()):
        return True
    disputed = Write(Stamp("", 0, {}), 0, [PathChange(pointer.parse(path), MISSING, MISSING)])
    return any(
        all(write.stamp.has_seen(*side) for side in both) and resources.overlap(write, disputed)
        for own in known.values()
        for write in own
    )


class Drift(Rule):
    """Replicas that hold the same writes must hold the same value."""

    kind = "drift"
    # A branch numbers its writes as the main line does, so the two would look like replicas that differ.
    main_line_only = True
    skips_plain_mutations = True
    # A larger state is compared at its merges alone, since hashing it at each write would be slow.
    EACH_WRITE_BYTES_MAX = 64 * 1024

    @dataclass(slots=True)
    class Memory:
        # By resource, from the agent's first merge of it on: the latest write of each replica that it holds.
        seen: dict[str, dict[str, int]] = field(default_factory=dict)

    def __init__(self, settings: Source) -> None:
        super().__init__(settings)
        self.group_rule = _DriftOfResource()

    def on_record(self, step: AgentStep, memory: Memory) -> None:
        record = step.record
        for resource in step.head.base.resources:
            if resources.merges(record, resource):
                memory.seen[resource] = jsontext.loads(record.ext[resources.SEEN])
            elif step.before is None:
                memory.seen.pop(resource, None)
            elif resource in memory.seen and _own_write(step, resource):
                memory.seen[resource][record.agent_id] = record.version
                if step.head.state_bytes > self.EACH_WRITE_BYTES_MAX:
                    continue
            else:
                continue
            if resource in memory.seen and not record.imported:
                value = resources.copy_of(step.head, resource)
                fact = {
                    "seen": digest(memory.seen[resource]),
                    "value": "" if value is MISSING else digest(value),
                }
                step.tell(
                    resource, fact | {"time_us": record.time_us, "origin": origin(record)}, names_agent=True
                )


class _DriftOfResource(GroupRule):
    REMEMBERED_MAX = 256

    @dataclass(slots=True)
    class Memory:
        # By the digest of a set of writes: the first replica that reported it.
        reports: dict[str, dict[str, Any]] = field(default_factory=dict)

    def on_facts(self, step: GroupStep, memory: Memory, facts: list[Fact]) -> None:
        for _, _, fact in facts:
            known = memory.reports.setdefault(fact["seen"], fact)
            first, second = sorted(
                (known, fact), key=lambda each: (each["time_us"], each["origin"]["agent_id"])
            )
            one, other = (each["origin"] for each in (first, second))
            detail = jsontext.dumps([step.group, *sorted((one["agent_id"], other["agent_id"]))])
            if first["value"] == second["value"]:
                step.clear(detail)
                continue
            step.violate(
                f"{one['agent_id']} (version {one['version']}) and {other['agent_id']} (version "
                f"{other['version']}) have merged the same writes to {step.group}, but their copies differ.",
                {"resource": step.group, "first": _place(one), "second": _place(other)},
                detail=detail,
                lasts_us=LASTS_US,
                started_us=second["time_us"],
                related=[one["agent_id"]],
                **other,
            )
        while len(memory.reports) > self.REMEMBERED_MAX:
            del memory.reports[next(iter(memory.reports))]

    def forget(self, memory: Memory, agent_id: str) -> None:
        memory.reports = {
            seen: fact for seen, fact in memory.reports.items() if fact["origin"]["agent_id"] != agent_id
        }


def _place(about: dict[str, Any]) -> dict[str, Any]:
    return {"agent_id": about["agent_id"], "version": about["version"]}
