"""What a set of rules would have fired on records, had each arrived at its own time."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from statelog_processors.core.alerting import SECOND_US
from statelog_processors.core.guard import RuleGuard
from statelog_processors.core.rule import RuleSet
from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.messages.verdicts import Verdict
from statelog_schemas.record import Record

_TICK_US = SECOND_US // 10


def backtest(
    rules: RuleSet,
    records: Iterable[Record],
    until_us: int = 0,
    on_verdict: Callable[[Verdict, int], object] = lambda *_: None,
) -> list[Alert]:
    """Each alert in its last status, oldest first. One that was pending and never fired is left out.

    The records come in the order of their times. After the last, the clock runs on to `until_us`.
    `on_verdict` gets each verdict with its time.
    """
    stages = Stages(rules, NoTable(), RuleGuard(clock=lambda: 0.0))
    alerts: list[Alert] = []
    now_us = ticked_us = 0
    for position, record in enumerate(records):
        # A record dated beyond the end comes from a wrong clock, which must not become everyone's.
        if not 0 < until_us < record.time_us:
            now_us = max(now_us, record.time_us)
        if now_us - ticked_us >= _TICK_US:
            stages.run_until(now_us - 1)
            alerts += stages.take_alerts()
            ticked_us = now_us
        stages.agents.process(record, position, now_us)
        for judged in stages.agents.take_verdicts():
            on_verdict(judged.verdict, now_us)
    stages.run_until(max(now_us, until_us))
    return last_statuses(alerts + stages.take_alerts())


def last_statuses(changes: Iterable[Alert]) -> list[Alert]:
    """Each with the `ordered_us` of its first order, or else of its firing, if it pauses or stops."""
    alerts: dict[str, Alert] = {}
    for alert in changes:
        earlier = alerts.get(alert.id)
        if alert.status == "resolved" and earlier is not None and earlier.status == "pending":
            del alerts[alert.id]
        elif alert.action in ("pause", "stop") and alert.status != "pending":
            first_us = earlier.ordered_us if earlier else 0
            fired_us = alert.updated_us if alert.status == "firing" else alert.ordered_us
            if earlier is not None and earlier.outcome and not alert.outcome:
                first_us, fired_us = 0, alert.ordered_us
            alerts[alert.id] = replace(alert, ordered_us=first_us or fired_us)
        else:
            alerts[alert.id] = alert
    return sorted(alerts.values(), key=lambda alert: (alert.started_us, alert.agent_id, alert.rule))
