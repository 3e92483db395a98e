"""All that is known of one agent, and its form in the snapshot table."""

from dataclasses import dataclass, field
from typing import Any

from statelog_processors.core.alerting import NEVER, OpenAlerts, restore_alerts
from statelog_processors.core.fold import Branch, Fold
from statelog_processors.core.rule import Rule, RuleSet
from statelog_schemas.messages.snapshots import AgentSnapshot, decode_snapshot, encode_snapshot
from statelog_schemas.record import decode_record, encode_record
from statelog_schemas.record.chain import Base, Head
from statelog_schemas.state import jsontext


@dataclass(slots=True)
class TrackedAgent:
    key: str
    agent_type: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    fold: Fold = field(default_factory=Fold)
    ended: bool = False
    imported: bool = False
    position: int = -1
    arrival_us: int = 0
    revision: int = 0
    # When the head last moved, on the arrival clock.
    moved_us: int = 0
    # Since when versions have been missing, or NEVER.
    gap_since_us: int = NEVER
    alerts: OpenAlerts = field(default_factory=dict)
    # [rule key, group] for each group that may hold this agent's id.
    groups: list[list[str]] = field(default_factory=list)
    # The keys of the rules that have not yet seen this agent's whole state.
    unchecked: frozenset[str] = frozenset()

    # The rules in whose scope it is, each with its memory, and the set that they were chosen from.
    rules: list[tuple[Rule, Any]] = field(default_factory=list)
    chosen_from: RuleSet | None = None
    # Memories by rule key, as they were saved, until the rules are chosen.
    saved: dict[str, Any] | None = None

    @property
    def size_bytes(self) -> int:
        return self.fold.head.state_bytes + self.fold.held_bytes

    @property
    def heard_us(self) -> int:
        if self.fold.head.version < 0:
            return NEVER
        return self.arrival_us if self.fold.top > self.fold.head.version else self.moved_us

    def memories(self) -> dict[str, Any]:
        if self.saved is not None:
            return self.saved
        return {rule.identity.key: rule.save(memory) for rule, memory in self.rules}


def encode_agent(agent: TrackedAgent) -> bytes:
    fold = agent.fold
    head, base = fold.head, fold.head.base
    memory: dict[str, Any] = {
        "head": (head.state_bytes, head.delta_bytes, head.clock),
        "base": (base.version, base.hash.hex(), base.weight, base.resources),
        "top": fold.top,
        "recent": fold.recent.hex(),
        "writers": fold.writers,
        "moved_us": agent.moved_us,
        "rules": agent.memories(),
    }
    if_any = {
        "missing": fold.missing,
        "branches": fold.branches,
        "resolves": fold.resolves,
        "imported": agent.imported,
        "gap_since_us": agent.gap_since_us != NEVER and [agent.gap_since_us],
        "alerts": agent.alerts and list(agent.alerts.values()),
        "groups": agent.groups,
        "unchecked": agent.unchecked and sorted(agent.unchecked),
    }
    memory.update((name, value) for name, value in if_any.items() if value)
    return encode_snapshot(
        AgentSnapshot(
            agent_id=agent.key,
            agent_type=agent.agent_type,
            tags=agent.tags,
            version=head.version,
            hash=head.hash,
            time_us=head.time_us,
            state=jsontext.dumps(head.state),
            state_hash=jsontext.state_hash(head.state),
            schema_version=base.schema_version,
            ended=agent.ended,
            behind=fold.top > head.version,
            position=agent.position,
            arrival_us=agent.arrival_us,
            revision=agent.revision,
            memory=jsontext.dumps(memory),
            held=[encode_record(record) for record in fold.held.values()],
        )
    )


def decode_agent(value: bytes) -> TrackedAgent:
    snapshot = decode_snapshot(value)
    memory = jsontext.loads(snapshot.memory)
    base_version, base_hash, base_weight, resources = memory["base"]
    state_bytes, delta_bytes, clock = memory["head"]
    base = Base(base_version, bytes.fromhex(base_hash), base_weight, snapshot.schema_version, resources)
    state = jsontext.loads(snapshot.state)
    fold = Fold(
        head=Head(
            snapshot.version, snapshot.hash, snapshot.time_us, state, state_bytes, delta_bytes, clock, base
        ),
        top=memory["top"],
        recent=bytes.fromhex(memory["recent"]),
        writers=[(first, writer) for first, writer in memory["writers"]],
        missing=[(first, last) for first, last in memory.get("missing", ())],
        branches=[Branch(**branch) for branch in memory.get("branches", ())],
        resolves=memory.get("resolves", []),
    )
    for message in snapshot.held:
        fold.hold(decode_record(message))
    return TrackedAgent(
        key=snapshot.agent_id,
        agent_type=snapshot.agent_type,
        tags=snapshot.tags,
        fold=fold,
        ended=snapshot.ended,
        imported=memory.get("imported", False),
        position=snapshot.position,
        arrival_us=snapshot.arrival_us,
        revision=snapshot.revision,
        moved_us=memory["moved_us"],
        gap_since_us=memory.get("gap_since_us", [NEVER])[0],
        alerts=restore_alerts(memory.get("alerts", [])),
        groups=memory.get("groups", []),
        unchecked=frozenset(memory.get("unchecked", ())),
        saved=memory["rules"],
    )
