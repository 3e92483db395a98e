"""What the actions in a backtest would have done. It orders nothing.

History cannot show what a held agent would have done after a release. So a hold lasts to the end, and all
that came after it counts as stopped.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from statelog_processors.core import acting
from statelog_processors.core.guard import RULE_FAILED
from statelog_processors.rules.progress.counting import CallCounter
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.messages.rulings import Subject, TargetKind, targets_of
from statelog_schemas.messages.verdicts import Verdict
from statelog_schemas.prices import Prices
from statelog_schemas.record import Record
from statelog_schemas.record.calls import calls_of
from statelog_schemas.record.marks import Family

Target = tuple[TargetKind, str]


@dataclass
class Prevented:
    """All that a hold would have kept from happening. `unpriced` counts calls with tokens and no price."""

    agents: int = 0
    records: int = 0
    calls: int = 0
    tokens: int = 0
    cost_usd: float = 0.0
    unpriced: int = 0


@dataclass
class Effect:
    alert: Alert
    # "unguarded" is a call that a deny rule would refuse, if it waited for a verdict.
    would: Literal["pause", "stop", "deny", "unguarded", "limited", "nothing"]
    after: Prevented = field(default_factory=Prevented)


def effects_of(alerts: Iterable[Alert]) -> list[Effect]:
    """One for each alert with an action, in the order in which they fired. The rules' limits are applied.

    Imported records count as if they had been live, since that is the question that a backtest asks.
    """
    effects = []
    held: dict[str, dict[Target, int]] = defaultdict(dict)
    for alert in sorted((each for each in alerts if each.action and each.status != "pending"), key=_fired_us):
        effects.append(effect := Effect(alert, "nothing"))
        if alert.action == "deny":
            effect.would = "deny" if alert.outcome == "denied" else "unguarded"
        elif alert.action and alert.target and alert.outcome_note in ("", acting.IMPORTED):
            times, target, now_us = held[alert.rule], (alert.target_kind, alert.target), _fired_us(alert)
            while times and next(iter(times.values())) <= now_us - alert.action_limit_us:
                del times[next(iter(times))]
            times.pop(target, None)  # A target counts once.
            effect.would = "limited" if 0 < alert.action_limit <= len(times) else alert.action
            if effect.would != "limited":
                times[target] = now_us
    return effects


class UnjudgedCalls:
    """The calls that a deny rule refuses because it fails on them. Those share one RuleFailed alert."""

    def __init__(self, since_us: int = 0) -> None:
        self._since_us = since_us
        self._denied: list[Verdict] = []

    def note(self, verdict: Verdict, time_us: int) -> None:
        if verdict.denials and time_us >= self._since_us:
            self._denied.append(verdict)

    def effects(self, alerts: Iterable[Alert]) -> list[Effect]:
        """Each has that alert, under the rule's name and at the call's version."""
        failures = {each.id: each for each in alerts if each.kind == RULE_FAILED.kind}
        return [
            Effect(replace(failures[denial["alert"]], rule=denial["rule"], version=verdict.version), "deny")
            for verdict in self._denied
            for denial in verdict.denials
            if denial["alert"] in failures
        ]


def count_stopped(effects: Iterable[Effect], records: Iterable[Record], prices: Prices) -> None:
    """Add each record that came after a hold on its agent to the `after` of the earliest such hold."""
    holds: dict[Target, Effect] = {}
    for effect in (each for each in effects if each.would in ("pause", "stop")):
        holds.setdefault((effect.alert.target_kind, effect.alert.target), effect)
    counters: dict[str, CallCounter] = defaultdict(CallCounter)
    reached: set[str] = set()
    for record in records if holds else ():
        family = Family.of(record.agent_id, record.ext).root
        subject = Subject(agent=record.agent_id, type=record.agent_type, tags=record.tags, family=family)
        if not (fitting := [holds[target] for target in targets_of(subject) if target in holds]):
            continue
        counted = [
            (call, *counters[record.agent_id].count(call, record.version)) for call in calls_of(record)
        ]
        earlier = (each for each in fitting if _is_after(record, each.alert))
        if (hold := min(earlier, key=lambda each: _fired_us(each.alert), default=None)) is None:
            continue
        after = hold.after
        after.agents += record.agent_id not in reached
        after.records += 1
        reached.add(record.agent_id)
        for call, is_call, usage in counted:
            after.calls += is_call
            if usage is not None:
                cost = prices.cost_usd(call.name, usage, record.time_us)
                after.tokens += (usage.input_tokens or 0) + (usage.output_tokens or 0)
                after.cost_usd += cost or 0.0
                after.unpriced += cost is None


def _fired_us(alert: Alert) -> int:
    """See last_statuses()."""
    return alert.ordered_us or alert.started_us


def _is_after(record: Record, alert: Alert) -> bool:
    """Versions decide where they can, since the records of an import may all have one time."""
    is_at_record = (
        alert.target_kind == "agent" and alert.kind != "sql" and _fired_us(alert) == alert.started_us
    )
    return record.version > alert.version if is_at_record else record.time_us > _fired_us(alert)
