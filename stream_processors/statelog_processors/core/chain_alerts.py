"""The alerts that the fold itself raises, whatever the rules are."""

from statelog_processors.core.alerting import LINGER_US, NEVER, Identity
from statelog_processors.core.fold import Applied, Damaged
from statelog_processors.core.rule import AgentStep
from statelog_processors.core.tracked_agent import TrackedAgent
from statelog_schemas.messages.alerts import DIVERGENCE_RULE, alert_id, divergence_alert
from statelog_schemas.record import Record


def _identity(name: str, kind: str, severity: str) -> Identity:
    return Identity(name, kind, name, {"severity": severity})


DIVERGENCE = _identity(DIVERGENCE_RULE, "divergence", "critical")
BROKEN_CHAIN = _identity("BrokenChain", "broken_chain", "critical")
GAP = _identity("Gap", "gap", "critical")
RULE_FAILED = _identity("RuleFailed", "rule_failed", "warning")
NAMES = frozenset(each.name for each in (DIVERGENCE, BROKEN_CHAIN, GAP, RULE_FAILED))


def diverged(step: AgentStep, record: Record) -> None:
    step.rule = DIVERGENCE
    if not step.is_open(str(record.version)):
        alert = divergence_alert(
            record.agent_id, record.agent_type, record.version, record.time_us, step.notify
        )
        step.adopt(alert, str(record.version))


def damaged(step: AgentStep, agent: TrackedAgent, damage: Damaged) -> None:
    """One alert covers all damage until the line heals. A bad copy of an old version stops nothing."""
    step.rule = BROKEN_CHAIN
    blocks = damage.record.version == agent.fold.head.version + 1
    step.violate(
        str(damage.error),
        {"problem": damage.error.problem},
        detail="" if blocks else "stray",
        lasts_us=None if blocks else LINGER_US,
    )


def applied(step: AgentStep, outcome: Applied) -> None:
    """Close what a move of the head has put right."""
    step.rule = BROKEN_CHAIN
    step.clear()
    if outcome.record.kind == "resolve":
        for found in [each for each in step.alerts.values() if each.rule_key == DIVERGENCE.key]:
            step.resolve(found)


def follow_gap(step: AgentStep, agent: TrackedAgent) -> None:
    """After a record: start the grace period of a gap, or end the gap."""
    fold = agent.fold
    step.rule = GAP
    found = step.alerts.get((GAP.key, ""))
    if found is not None and found.end_arrival_us == NEVER and found.alert.version <= fold.head.version:
        step.resolve(found)
        fold.missing = [run for run in fold.missing if run[1] > fold.head.version]
        agent.gap_since_us = NEVER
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
        fold.missing = [run for run in fold.missing if run[1] > fold.head.version]
        agent.gap_since_us = agent.gap_since_us if fold.missing else NEVER


def rule_failed(step: AgentStep, rule: Identity, error: Exception) -> None:
    """The id is the rule's alone, so that workers which all meet the fault raise one alert."""
    step.rule = RULE_FAILED
    reason = f"{type(error).__name__}: {error}".encode(errors="replace").decode()
    step.violate(
        f"The rule {rule.name} failed, and is skipped wherever it does. {reason}",
        {"rule": rule.name, "error": reason},
        detail=rule.key,
        id=alert_id(RULE_FAILED.name, "", 0, rule.key),
        lasts_us=12 * LINGER_US,
    )
