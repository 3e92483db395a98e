"""The alerts that the fold itself raises, whatever the rules are."""

from statelog_processors.core.alerting import LINGER_US, NEVER, Identity
from statelog_processors.core.fold import Damaged
from statelog_processors.core.guard import RULE_FAILED
from statelog_processors.core.rule import AgentStep
from statelog_processors.core.tracked_agent import TrackedAgent
from statelog_schemas.messages.alerts import DIVERGENCE_RULE, divergence_alert
from statelog_schemas.record import Record


def _identity(name: str, kind: str, severity: str) -> Identity:
    return Identity(name, kind, name, {"severity": severity})


DIVERGENCE = _identity(DIVERGENCE_RULE, "divergence", "critical")
BROKEN_CHAIN = _identity("BrokenChain", "broken_chain", "critical")
GAP = _identity("Gap", "gap", "critical")
IDENTITIES = (DIVERGENCE, BROKEN_CHAIN, GAP, RULE_FAILED)
NAMES = frozenset(each.name for each in IDENTITIES)


def diverged(step: AgentStep, version: int) -> None:
    step.rule, record = DIVERGENCE, step.record
    if not step.is_open(str(version)):
        alert = divergence_alert(record.agent_id, record.agent_type, version, step.time_us, step.notify)
        step.adopt(alert, str(version))


def damaged(step: AgentStep, agent: TrackedAgent, damage: Damaged) -> None:
    """One alert covers all damage until the line heals. A bad copy of an old version stops nothing."""
    step.rule = BROKEN_CHAIN
    head = agent.fold.main.head
    blocks = head is not None and damage.version == head.version + 1
    step.violate(
        str(damage.error),
        {"problem": damage.error.problem},
        detail="" if blocks else "stray",
        version=damage.version,
        lasts_us=None if blocks else LINGER_US,
    )


def applied(step: AgentStep, record: Record) -> None:
    """Close what a move of the head has put right."""
    step.rule = BROKEN_CHAIN
    step.clear()
    if record.kind == "resolve":
        for found in [each for each in step.alerts.values() if each.rule_key == DIVERGENCE.key]:
            step.resolve(found)


def follow_gap(step: AgentStep, agent: TrackedAgent) -> None:
    """After a record: start the grace period of a gap, or end the gap."""
    fold = agent.fold
    step.rule = GAP
    found = step.alerts.get((GAP.key, ""))
    if found is not None and found.end_arrival_us == NEVER:
        passed = found.alert.version <= fold.head.version
        # Versions also stop being missing when the records after them turn out to be strays.
        if passed or not any(first <= found.alert.version <= last for first, last in fold.missing):
            step.resolve(found)
            agent.gap_since_us = NEVER
        if passed:
            fold.excuse_holes()
    if not fold.missing:
        agent.gap_since_us = NEVER
    elif agent.gap_since_us == NEVER:
        agent.gap_since_us = step.now_us


def gap_due_us(step: AgentStep, agent: TrackedAgent, grace_us: int) -> int:
    since_us = agent.gap_since_us
    found = step.alerts.get((GAP.key, ""))
    if since_us == NEVER or (found is not None and found.end_arrival_us == NEVER):
        return NEVER
    return max(since_us, step.listening_since_us) + grace_us


def raise_gap(step: AgentStep, agent: TrackedAgent) -> None:
    fold = agent.fold
    first, last = fold.missing[0]
    what = f"Version {first} is" if first == last else f"Versions {first} to {last} are"
    healed = last < fold.head.version
    step.rule = GAP
    step.clear()
    step.violate(
        f"{what} missing from the log.",
        {"first": first, "last": last},
        version=first,
        lasts_us=LINGER_US if healed else None,
    )
    if healed:
        # An anchor let the state move on, but the log has a hole all the same, and that is told once.
        fold.excuse_holes()
        agent.gap_since_us = agent.gap_since_us if fold.missing else NEVER
