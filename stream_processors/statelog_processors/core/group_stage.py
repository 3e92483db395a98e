"""The second stage: rules that span agents, fed by summaries from every partition of the first."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from statelog_processors.core import acting, team_groups
from statelog_processors.core.alerting import NEVER, Identity, OpenAlerts, next_deadline, restore_alerts
from statelog_processors.core.guard import TIMER_RETRY_US, RuleGuard
from statelog_processors.core.rule import RELEASED, WITHHELD, GroupRule, GroupStep, RuleSet
from statelog_processors.core.stage import GROUPS, Stage, Table, TableRow
from statelog_schemas.messages.summaries import Fact, Summary
from statelog_schemas.record.framing import AvroFormat
from statelog_schemas.state import jsontext

GROUP = AvroFormat("group")

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Group:
    key: str
    rule_key: str
    name: str
    # None after a load, while `memory` is still in its saved form, which has this version.
    rule: GroupRule | None = None
    memory: Any = None
    memory_version: int = 1
    revision: int = 0
    # For each partition, as text: the position and arrival time of the last fact taken from it.
    marks: dict[str, list[int]] = field(default_factory=dict)
    alerts: OpenAlerts = field(default_factory=dict)
    ended: bool = False
    size_bytes: int = 0
    # Why its latest fact could order nothing. That holds too for what a timer makes of it.
    withheld: str = ""
    # The rule as its open alerts last knew it.
    followed: Identity | None = None


class GroupStage(Stage[Group]):
    space = GROUPS
    step: GroupStep

    def __init__(self, rules: RuleSet, table: Table, guard: RuleGuard) -> None:
        self.step = GroupStep()
        self._guard = guard
        super().__init__(rules, table)

    def process(self, summary: Summary, position: int, now_us: int) -> None:
        """`position` is the summary's own place in its topic."""
        if (rule := self._rule(summary.rule)) is None:
            return
        key = f"rule/{summary.rule}/{summary.group}"
        if (group := self.find(key)) is None:
            group = self.live[key] = Group(
                key, summary.rule, summary.group, revision=self.unreadable.pop(key, 0)
            )
        group.revision += 1
        self.touch(key, position, now_us)
        self._enter(group, rule, now_us)
        facts = self._unseen(group, summary)
        if self.step.rule.action.holds or any(
            type(each[2]) is dict and WITHHELD in each[2] for each in facts
        ):
            for fact in facts:
                self._call(group, rule, "on a group's facts", partial(self._take_one, group, rule, fact))
        elif facts:
            self._call(
                group, rule, "on a group's facts", lambda: rule.on_facts(self.step, group.memory, facts)
            )
        for agent_id in summary.erased:
            self._forget(group, rule, agent_id)
        self._reschedule(group, rule, 0)

    def on_timer(self, group: Group, now_us: int) -> None:
        if (rule := self._rule(group.rule_key)) is None:
            self.step.alerts, self.step.now_us = group.alerts, now_us
            for found in list(group.alerts.values()):
                self.step.resolve(found)
            self.delete(group.key, NEVER)
            return
        self._enter(group, rule, now_us)
        self.touch(group.key, NEVER, now_us)
        worked = self._call(group, rule, "on a timer", lambda: rule.on_timer(self.step, group.memory))
        self.step.review()
        self._reschedule(group, rule, now_us + (1 if worked else TIMER_RETRY_US))

    def decode(self, value: bytes) -> Group:
        fields = GROUP.read(value)
        key = f"rule/{fields['rule']}/{fields['group']}"
        group = Group(
            key, fields["rule"], fields["group"], revision=fields["revision"], size_bytes=len(value)
        )
        try:
            saved = jsontext.loads(fields["memory"])
            group.alerts = restore_alerts(saved.get("alerts"))
            group.marks = {source: [int(at), int(us)] for source, (at, us) in saved["marks"].items()}
            group.memory, group.memory_version = saved["rule"], saved.get("version", 1)
            group.withheld = str(saved.get("withheld", ""))
        except Exception as error:
            log.warning("A group's bookkeeping is unreadable (%s), and starts anew.", type(error).__name__)
        return group

    def encode(self, group: Group) -> TableRow:
        saved, step = group.memory, self.step
        if group.rule is not None and group.rule_key in self.rules.by_key:
            self._enter(group, group.rule, step.now_us)
            saved = self._guard.save(step, step.rule, group.rule, group.memory, check=True)
            self.schedule(group.key, next_deadline(group.alerts))
        elif group.rule is not None:
            saved = None  # Its rule is gone, and its next timer deletes it.
        memory = {
            "rule": saved,
            "version": group.memory_version,
            "marks": group.marks,
            "alerts": list(group.alerts.values()),
        } | ({"withheld": group.withheld} if group.withheld else {})
        fields = {"rule": group.rule_key, "group": group.name, "revision": group.revision}
        value = GROUP.write(fields | {"memory": jsontext.dumps(memory)})
        return TableRow(GROUPS, group.key, value, group.revision, rules=self.rules.stamp)

    def _rule(self, key: str) -> GroupRule | None:
        return self.rules.by_key[key].group_rule if key in self.rules.by_key else None

    def _enter(self, group: Group, rule: GroupRule, now_us: int) -> None:
        step, identity = self.step, self.rules.by_key[group.rule_key].identity
        step.rule, step.alerts, step.now_us = identity, group.alerts, now_us
        step.team, step.group = team_groups.split(group.name)
        step.withheld = group.withheld
        if group.followed is not identity:
            step.follow_action(identity)
            group.followed = identity
        if group.rule is None:
            group.memory = self._guard.restore(step, identity, rule, group.memory, group.memory_version)
            group.rule, group.memory_version = rule, rule.memory_version

    def _take_one(self, group: Group, rule: GroupRule, fact: Fact) -> None:
        """For a rule that pauses or stops, each fact comes with whether its record may order that."""
        step, (position, arrival_us, own) = self.step, fact
        step.withheld = acting.BACKLOG if step.now_us - arrival_us > acting.BACKLOG_US else ""
        if type(own) is dict and WITHHELD in own:
            step.withheld, own = own[WITHHELD], own["fact"]
        if type(own) is dict and RELEASED in own:
            group.memory = rule.after_release(group.memory)
            step.note_release(own[RELEASED])
        else:
            group.withheld = step.withheld
            rule.on_facts(step, group.memory, [(position, arrival_us, own)])

    def _call(self, group: Group, rule: GroupRule, doing: str, method: Callable[[], None]) -> bool:
        """False if the method raised."""
        try:
            method()
        except Exception as error:
            if self._guard.failed(self.step, self.step.rule, doing, error):
                self._start_anew(group, rule)
            return False
        return True

    def _start_anew(self, group: Group, rule: GroupRule) -> None:
        group.memory = self._guard.restore(self.step, self.step.rule, rule, None, 1)

    def _reschedule(self, group: Group, rule: GroupRule, earliest_us: int) -> None:
        def set_timer() -> None:
            self.schedule(group.key, max(int(rule.due_us(group.memory)), earliest_us))

        if not self._call(group, rule, "to set its timer", set_timer):
            self.schedule(group.key, self.step.now_us + TIMER_RETRY_US)
        self.schedule(group.key, next_deadline(group.alerts))

    @staticmethod
    def _unseen(group: Group, summary: Summary) -> list[Fact]:
        position, arrival_us = group.marks.get(str(summary.source), (-1, 0))
        facts = [fact for fact in summary.facts if fact[0] > position or fact[1] > arrival_us]
        if facts:
            group.marks[str(summary.source)] = [facts[-1][0], max(arrival_us, *(fact[1] for fact in facts))]
        return facts

    def _forget(self, group: Group, rule: GroupRule, agent_id: str) -> None:
        try:
            rule.forget(group.memory, agent_id)
        except Exception as error:
            self._guard.failed(self.step, self.step.rule, "to forget an erased agent", error)
            self._start_anew(group, rule)
        for key, found in list(group.alerts.items()):
            if agent_id == found.alert.agent_id or agent_id in found.alert.related:
                del group.alerts[key]
        self.step.outbox = [
            each for each in self.step.outbox if agent_id not in (each.agent_id, *each.related)
        ]
        self.hurry(group.key)
        self.erasing = True
