"""Both stages in one process, with nothing between them."""

from collections.abc import Sequence
from dataclasses import replace

from statelog_processors.core.agent_stage import AgentStage
from statelog_processors.core.alerting import NEVER
from statelog_processors.core.group_stage import GroupStage
from statelog_processors.core.guard import RuleGuard
from statelog_processors.core.rule import RuleSet
from statelog_processors.core.stage import Table
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.messages.rulings import targets_of
from statelog_schemas.messages.verdicts import Verdict


class Stages:
    def __init__(self, rules: RuleSet, table: Table, guard: RuleGuard | None = None) -> None:
        self.guard = guard = guard or RuleGuard()
        self.agents = AgentStage(rules, table, guard)
        self.groups = GroupStage(rules, table, guard)
        self.both = self.agents, self.groups

    def hand_over(self) -> None:
        for summary in self.agents.take_summaries():
            now_us = summary.facts[-1][1] if summary.facts else self.agents.step.now_us
            self.groups.process(summary, NEVER, now_us)

    def tick(self, now_us: int) -> None:
        self.hand_over()
        for stage in self.both:
            stage.tick(now_us)

    def run_until(self, now_us: int) -> None:
        """Run each timer at its own time, as if the clock had run."""
        self.hand_over()
        while (due_us := min(stage.next_timer_us() for stage in self.both)) <= now_us:
            self.tick(due_us)

    def take_alerts(self) -> list[Alert]:
        self.hand_over()
        return self.agents.take_alerts() + self.groups.take_alerts()

    def take_verdicts(self, alerts: Sequence[Alert]) -> list[Verdict]:
        """`alerts` were just taken. A verdict gets the orders among them that take its agent in."""
        verdicts, orders = [], [alert for alert in alerts if alert.orders]
        for verdict, subject in self.agents.take_verdicts():
            if orders:
                targets = targets_of(subject)
                fitting = (each for each in orders if (each.target_kind, each.target) in targets)
                verdict = replace(
                    verdict, orders=[*{each.id: each for each in (*verdict.orders, *fitting)}.values()]
                )
            verdicts.append(verdict)
        return verdicts
