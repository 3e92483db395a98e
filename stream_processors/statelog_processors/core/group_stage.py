"""The second stage: rules that span agents, fed by summaries from every partition of the first."""

import logging
from dataclasses import dataclass, field
from typing import Any

from statelog_processors.core.alerting import NEVER, OpenAlerts, next_deadline, restore_alerts
from statelog_processors.core.rule import GroupRule, GroupStep, RuleSet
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
    rule: GroupRule | None
    memory: Any
    revision: int = 0
    # For each partition, as text: the position and arrival time of the last fact taken from it.
    marks: dict[str, list[int]] = field(default_factory=dict)
    alerts: OpenAlerts = field(default_factory=dict)
    ended: bool = False
    size_bytes: int = 0


class GroupStage(Stage[Group]):
    space = GROUPS
    step: GroupStep

    def __init__(self, rules: RuleSet, table: Table) -> None:
        self.step = GroupStep()
        super().__init__(rules, table)

    def process(self, summary: Summary, position: int, now_us: int) -> None:
        """`position` is the summary's own place in its topic."""
        if (rule := self._rule(summary.rule)) is None:
            return
        key = f"rule/{summary.rule}/{summary.group}"
        if (group := self.find(key)) is None:
            group = self.live[key] = Group(key, summary.rule, summary.group, rule, rule.restore(None))
        group.revision += 1
        self.touch(key, position, now_us)
        self._enter(group, now_us)
        try:
            if facts := self._unseen(group, summary):
                rule.on_facts(self.step, group.memory, facts)
        except Exception as error:
            log.warning("The rule %s skipped a summary after %s.", summary.rule, type(error).__name__)
        for agent_id in summary.erased:
            self._forget(group, rule, agent_id)
        self.schedule(key, min(rule.due_us(group.memory), next_deadline(group.alerts)))

    def on_timer(self, group: Group, now_us: int) -> None:
        if (rule := self._rule(group.rule_key)) is None:
            self.step.alerts, self.step.now_us = group.alerts, now_us
            for found in list(group.alerts.values()):
                self.step.resolve(found)
            self.delete(group.key, NEVER)
            return
        self._enter(group, now_us)
        self.touch(group.key, NEVER, now_us)
        rule.on_timer(self.step, group.memory)
        self.step.review()
        self.schedule(group.key, min(rule.due_us(group.memory), next_deadline(group.alerts)))

    def decode(self, value: bytes) -> Group:
        fields = GROUP.read(value)
        saved = jsontext.loads(fields["memory"])
        return Group(
            key=f"rule/{fields['rule']}/{fields['group']}",
            rule_key=fields["rule"],
            name=fields["group"],
            rule=None,
            memory=saved["rule"],
            revision=fields["revision"],
            marks=saved["marks"],
            alerts=restore_alerts(saved["alerts"]),
            size_bytes=len(value),
        )

    def encode(self, group: Group) -> TableRow:
        memory = {
            "rule": group.rule.save(group.memory) if group.rule else group.memory,
            "marks": group.marks,
            "alerts": list(group.alerts.values()),
        }
        fields = {"rule": group.rule_key, "group": group.name, "revision": group.revision}
        value = GROUP.write(fields | {"memory": jsontext.dumps(memory)})
        return TableRow(GROUPS, group.key, value, group.revision, rules=self.rules.stamp)

    def _rule(self, key: str) -> GroupRule | None:
        return self.rules.by_key[key].group_rule if key in self.rules.by_key else None

    def _enter(self, group: Group, now_us: int) -> None:
        step, rule = self.step, self.rules.by_key[group.rule_key]
        step.rule, step.group, step.alerts, step.now_us = rule.identity, group.name, group.alerts, now_us
        if group.rule is None and rule.group_rule is not None:
            group.rule, group.memory = rule.group_rule, rule.group_rule.restore(group.memory)

    @staticmethod
    def _unseen(group: Group, summary: Summary) -> list[Fact]:
        position, arrival_us = group.marks.get(str(summary.source), (-1, 0))
        facts = [fact for fact in summary.facts if fact[0] > position or fact[1] > arrival_us]
        if facts:
            group.marks[str(summary.source)] = [facts[-1][0], max(arrival_us, *(fact[1] for fact in facts))]
        return facts

    def _forget(self, group: Group, rule: GroupRule, agent_id: str) -> None:
        rule.forget(group.memory, agent_id)
        for key, found in list(group.alerts.items()):
            if agent_id == found.alert.agent_id or agent_id in found.alert.related:
                del group.alerts[key]
        self.step.outbox = [
            each for each in self.step.outbox if agent_id not in (each.agent_id, *each.related)
        ]
        self.urgent = self.erasing = True
