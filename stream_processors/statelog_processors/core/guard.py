"""Keeps a rule that fails, or takes too long, from harming anything else.

Both stages call rules through a RuleGuard. A failure becomes a RuleFailed alert on the agent or group where
it happened, so that each one that went unchecked can be found. Only one an hour for each rule notifies.
"""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from statelog_processors.core.alerting import HOUR_US, SECOND_US, Alerter, Identity, OpenAlert
from statelog_processors.core.rule import Remembering
from statelog_schemas.state import jsontext

RULE_FAILED = Identity("RuleFailed", "rule_failed", "RuleFailed", {"severity": "warning"})
# An alert's detail is the rule's key, with one of these after it unless the rule raised an error.
CUT_OFF, PAUSED = " cut off", " paused"
# A timer that failed is tried again after this long.
TIMER_RETRY_US = 60 * SECOND_US
# Calls that run into their time limit may take this long in a row, and then this share of the time.
TIMEOUT_BURST_SECONDS = 6.0
TIMEOUT_SHARE = 1 / 3

log = logging.getLogger(__name__)


def rule_of(found: OpenAlert) -> str:
    """The key of the rule that a RuleFailed alert is about."""
    return found.detail.removesuffix(CUT_OFF).removesuffix(PAUSED)


class RuleGuard:
    """One serves all the stages that share a thread. `clock` gives seconds, to measure calls that time out.

    With a clock that stands still no rule is ever paused, as befits a backtest.
    """

    def __init__(
        self, counts: Counter[str] | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.counts: Counter[str] = Counter() if counts is None else counts
        self.clock = clock
        # The keys of the rules that have timed out lately.
        self.slow: set[str] = set()
        # When the time that they took will have been paid for, at their share.
        self._paid_at = 0.0
        self._notified_us: dict[str, int] = {}

    def charge(self, rule: Identity, started: float) -> None:
        """Count a call that began at `started` and ran out of time."""
        self.counts["rule_timeouts"] += 1
        self.slow.add(rule.key)
        self.spend(started)

    def spend(self, started: float) -> None:
        """Count the time since `started` against the share."""
        self._paid_at = max(self._paid_at, started) + (self.clock() - started) / TIMEOUT_SHARE

    def pause_seconds(self) -> float:
        """For how much longer the `slow` rules must not be called."""
        owed = self._paid_at - self.clock()
        if owed <= 0:
            self.slow.clear()
        return max(0.0, owed - TIMEOUT_BURST_SECONDS * (1 / TIMEOUT_SHARE - 1))

    def paused_rules(self) -> int:
        return len(self.slow) if self.pause_seconds() else 0

    def failed(self, step: Alerter, rule: Identity, doing: str, error: Exception) -> bool:
        """Report an error. True if the rule had failed here within the hour before."""
        self.counts["rule_errors"] += 1
        reason = type(error).__name__
        # An error may quote a state, and erasure finds only the alerts that are on an agent.
        if step.subject()["agent_id"]:
            reason = f"{reason}: {error}".encode(errors="replace").decode()
        result = "denies guarded calls" if rule.action.name == "deny" else "is skipped"
        return self.report(step, rule, "", f"failed {doing}, and {result} wherever it does", reason, HOUR_US)

    def report(
        self, step: Alerter, rule: Identity, case: str, what: str, reason: str, lasts_us: int | None
    ) -> bool:
        """Open a RuleFailed alert among `step.alerts`, or keep it open. True if it was open."""
        detail = rule.key + case
        if (found := step.alerts.get((RULE_FAILED.key, detail))) is not None:
            if lasts_us is not None:
                step.end_after(found, lasts_us)
            return True
        before = step.rule, step.notify
        step.rule = RULE_FAILED
        step.notify &= abs(step.now_us - self._notified_us.get(detail, -HOUR_US)) >= HOUR_US
        if step.notify:
            self._notified_us[detail] = step.now_us
            # The reason stays out of the log, which erasure cannot clean.
            log.warning("The rule %s %s. See the RuleFailed alerts.", rule.name, what)
        subject = step.subject()
        step.violate(
            f"The rule {rule.name} {what}. {reason}".strip(),
            {"rule": rule.name, "error": reason},
            detail=detail,
            lasts_us=lasts_us,
            # A group has no version to tell one failure from the next.
            occasion=detail if subject["agent_id"] else f"{detail}/{subject['agent_type']}@{step.now_us}",
        )
        step.rule, step.notify = before
        return False

    def restore(self, step: Alerter, rule: Identity, keeper: Remembering, saved: Any, version: Any) -> Any:
        """A memory from its saved form, or else a new one."""
        try:
            if saved is not None and version != keeper.memory_version:
                # What a later release saved cannot be read at all.
                saved = keeper.migrate(saved, version) if version < keeper.memory_version else None
            return keeper.restore(saved)
        except Exception as error:
            self.failed(step, rule, "to restore its memory", error)
            return None if saved is None else self.restore(step, rule, keeper, None, version)

    def save(self, step: Alerter, rule: Identity, keeper: Remembering, memory: Any, *, check: bool) -> Any:
        """A memory's saved form, or None. With `check`, one that is not JSON counts as a failure."""
        try:
            saved = keeper.save(memory)
            if check:
                jsontext.size(saved)
        except Exception as error:
            self.failed(step, rule, "to save its memory", error)
            return None
        return saved
