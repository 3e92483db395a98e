"""All that is known of one agent, and its form in the snapshot table."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from statelog_processors.core.alerting import NEVER, OpenAlerts, restore_alerts
from statelog_processors.core.fold import Branch, Fold
from statelog_schemas.messages.snapshots import AgentSnapshot, decode_snapshot, encode_snapshot
from statelog_schemas.record import decode_record, encode_record
from statelog_schemas.record.chain import Base, Head
from statelog_schemas.state import jsontext

if TYPE_CHECKING:
    from statelog_processors.core.rule import Rule, RuleSet


@dataclass(slots=True)
class TrackedAgent:
    key: str
    agent_type: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    line: Fold = field(default_factory=Fold)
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
    rules: list[tuple["Rule", Any]] = field(default_factory=list)
    chosen_from: "RuleSet | None" = None
    # Memories by rule key, as they were saved, until the rules are chosen.
    saved: dict[str, Any] | None = None

    @property
    def size_bytes(self) -> int:
        return self.line.head.state_bytes + self.line.held_bytes

    def memories(self) -> dict[str, Any]:
        if self.saved is not None:
            return self.saved
        return {rule.identity.key: rule.save(memory) for rule, memory in self.rules}


def encode_entry(entry: TrackedAgent) -> bytes:
    line = entry.line
    head, base = line.head, line.head.base
    memory: dict[str, Any] = {
        "head": (head.state_bytes, head.delta_bytes, head.clock),
        "base": (base.version, base.hash.hex(), base.weight, base.resources),
        "top": line.top,
        "recent": line.recent.hex(),
        "writers": line.writers,
        "moved_us": entry.moved_us,
        "rules": entry.memories(),
    }
    seldom = {
        "missing": line.missing,
        "branches": line.branches,
        "resolves": line.resolves,
        "imported": entry.imported,
        "gap_since_us": entry.gap_since_us != NEVER and [entry.gap_since_us],
        "alerts": entry.alerts and list(entry.alerts.values()),
        "groups": entry.groups,
        "unchecked": entry.unchecked and sorted(entry.unchecked),
    }
    memory.update((name, value) for name, value in seldom.items() if value)
    return encode_snapshot(
        AgentSnapshot(
            agent_id=entry.key,
            agent_type=entry.agent_type,
            tags=entry.tags,
            version=head.version,
            hash=head.hash,
            time_us=head.time_us,
            state=jsontext.dumps(head.state),
            state_hash=jsontext.state_hash(head.state),
            schema_version=base.schema_version,
            ended=entry.ended,
            behind=line.top > head.version,
            position=entry.position,
            arrival_us=entry.arrival_us,
            revision=entry.revision,
            memory=jsontext.dumps(memory),
            held=[encode_record(record) for record in line.held.values()],
        )
    )


def decode_entry(value: bytes) -> TrackedAgent:
    snapshot = decode_snapshot(value)
    memory = jsontext.loads(snapshot.memory)
    base_version, base_hash, base_weight, resources = memory["base"]
    state_bytes, delta_bytes, clock = memory["head"]
    base = Base(base_version, bytes.fromhex(base_hash), base_weight, snapshot.schema_version, resources)
    state = jsontext.loads(snapshot.state)
    line = Fold(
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
        line.hold(decode_record(message))
    return TrackedAgent(
        key=snapshot.agent_id,
        agent_type=snapshot.agent_type,
        tags=snapshot.tags,
        line=line,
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
