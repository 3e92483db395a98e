"""Carrying out the pauses and stops that rules ask for in their alerts."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace

from statelog_schemas.errors import Unavailable
from statelog_schemas.messages.alerts import ActionOutcome, Alert, alert_id
from statelog_schemas.messages.directives import Directive, Target
from statelog_schemas.state import jsontext
from statelog_schemas.teams import Team
from statelog_server.control.directives.ledger import DirectiveLedger

# An alert orders nothing if its record was written, or its rule ran, longer ago than this.
ORDER_AGE_MAX_US = 5 * 60 * 10**6
LIMIT_RULE = "ActionLimit"


def directive_id(alert: Alert) -> str:
    """The same on every server and at every repeat, so that an alert gives one directive at most."""
    return hashlib.sha256(f"directive {alert.id}".encode()).hexdigest()[:16]


def act_on(ledger: DirectiveLedger, alerts: Sequence[Alert], now_us: int) -> list[Alert]:
    """The alerts with what came of them, and then one for each rule that has just reached its limit."""
    asking = [each for each in alerts if each.action in ("pause", "stop") and not each.outcome]
    if not asking:
        return list(alerts)
    with ledger.lock:
        try:
            batch = _Batch(ledger, asking, now_us)
            results = [batch.outcome_of(each) for each in alerts]
            ledger.add(batch.new)
        except Unavailable as trouble:
            # Raising would hold up the alerts too, and somebody must hear of these.
            note = f"The order could not be saved. {trouble}"
            return [_with(each, "skipped", note) if each.orders else each for each in alerts]
    return results + batch.limit_alerts


def resolve_limit_alerts(
    ledger: DirectiveLedger, now_us: int, publish: Callable[[Sequence[Alert]], object]
) -> None:
    """End the alerts of the rules that may hold agents again."""
    for scope, (until_us, alert) in ledger.book.limit_alerts().items():
        if until_us <= now_us:
            publish([replace(alert, status="resolved", updated_us=until_us)])
            ledger.book.close_limit_alert(scope, until_us)


class _Batch:
    """The decisions on some alerts, which are saved together."""

    def __init__(self, ledger: DirectiveLedger, asking: Sequence[Alert], now_us: int) -> None:
        self._book, self._now_us = ledger.book, now_us
        self._given = ledger.book.get([*map(directive_id, asking)])
        self._erased = ledger.erased({each.agent_id for each in asking})
        # For a rule, a team and a window's length: each target that was held in it, with its latest hold.
        self._held: dict[tuple[str, str, int], dict[Target, Directive]] = {}
        self._limited: set[str] = set()
        self.new: list[Directive] = []
        self.limit_alerts: list[Alert] = []

    def outcome_of(self, alert: Alert) -> Alert:
        if alert.outcome or alert.action not in ("pause", "stop"):
            return alert
        if (directive := self._given.get(directive_id(alert))) is None:
            if not alert.orders:
                return alert
            if obstacle := self._obstacle(alert):
                return _with(alert, "skipped", obstacle)
            directive = _directive(alert, self._now_us)
            if not self._fits_limit(alert, directive):
                return _with(alert, "limited", f"The rule has reached its limit of {_limit(alert)}.")
            self._given[directive.id] = directive
            self.new.append(directive)
        outcome: ActionOutcome = "stopped" if directive.action == "stop" else "paused"
        whom = {"agent": "The agent", "family": "The agent's family"}.get(
            directive.target.kind, f"Every agent with this {directive.target.kind}"
        )
        return replace(_with(alert, outcome, f"{whom} was {outcome}."), directive=directive.id)

    def _obstacle(self, alert: Alert) -> str:
        if not alert.notify:
            return "The records were imported or replayed, and those order nothing."
        if self._now_us - (alert.ordered_us or alert.updated_us) > ORDER_AGE_MAX_US:
            minutes = ORDER_AGE_MAX_US // (60 * 10**6)
            return f"What broke the rule was more than {minutes} minutes old, and a backlog orders nothing."
        if not alert.target:
            return f"The alert names no {alert.target_kind} to {alert.action}."
        return "The agent has been removed." if alert.agent_id in self._erased else ""

    def _fits_limit(self, alert: Alert, directive: Directive) -> bool:
        """Count the directive against its rule's limit, if there is room. A target counts once.

        Each team has the limit to itself, or one could use it up and so take the rule from the others.
        """
        if not alert.action_limit:
            return True
        if (held := self._held.get(window := (alert.rule, alert.team, alert.action_limit_us))) is None:
            earlier = self._book.by_rule(alert.rule, self._now_us - alert.action_limit_us)
            held = self._held[window] = {each.target: each for each in earlier if each.team.key == alert.team}
        if directive.target in held or len(held) < alert.action_limit:
            held[directive.target] = directive
            return True
        if _scope(alert) not in self._limited:
            self._limited.add(_scope(alert))
            # There is room again once this one has left the window.
            self._report_limit(alert, sorted(held.values(), key=lambda it: it.time_us)[-alert.action_limit])
        return False

    def _report_limit(self, alert: Alert, blocking: Directive) -> None:
        _, raised = self._book.limit_alerts().get(_scope(alert), (0, None))
        raised = raised or Alert(
            id=alert_id(LIMIT_RULE, "", 0, blocking.id),
            rule=LIMIT_RULE,
            kind="action_limit",
            status="firing",
            agent_id="",
            agent_type="",
            version=0,
            summary=f"The rule {alert.rule} has reached its limit of {_limit(alert)}. "
            f"For now it only alerts, and does not {alert.action} any more.",
            values=jsontext.dumps(
                {"rule": alert.rule, "limit": alert.action_limit, "per_seconds": alert.action_limit_us / 1e6}
            ),
            started_us=self._now_us,
            updated_us=self._now_us,
            labels={"severity": "critical"},
            team=alert.team,
        )
        self._book.open_limit_alert(_scope(alert), blocking.time_us + alert.action_limit_us, raised)
        # A repeat changes nothing, and makes up for one that a crash has kept from being sent.
        self.limit_alerts.append(raised)


def _directive(alert: Alert, now_us: int) -> Directive:
    # A directive outlives the erasure of any agent but its own, so it must not quote another.
    reason = f"The rule {alert.rule} has fired." if {*alert.related} - {alert.agent_id} else alert.summary
    return Directive(
        id=directive_id(alert),
        action="stop" if alert.action == "stop" else "pause",
        target=Target(alert.target_kind, alert.target),
        time_us=now_us,
        author=f"rule:{alert.rule}",
        reason=reason,
        team=Team.from_key(alert.team),
        rule=alert.rule,
        alert=alert.id,
        agent_type=alert.agent_type if alert.agent_id else None,
        tags=alert.tags if alert.agent_id else {},
    )


def _scope(alert: Alert) -> str:
    return f"{alert.rule}\n{alert.team}"


def _with(alert: Alert, outcome: ActionOutcome, note: str) -> Alert:
    return replace(alert, outcome=outcome, outcome_note=note)


def _limit(alert: Alert) -> str:
    count, seconds = alert.action_limit, alert.action_limit_us / 1e6
    unit, size = next((it for it in (("d", 86400), ("h", 3600), ("m", 60)) if seconds % it[1] == 0), ("s", 1))
    nouns = {"agent": "agents", "family": "families", "type": "types", "tag": "tags"}
    noun = alert.target_kind if count == 1 else nouns[alert.target_kind]
    return f"{count:,} {noun} in {seconds / size:g}{unit}"
