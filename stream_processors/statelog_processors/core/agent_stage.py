"""The first stage: folds the records of one partition, and runs the rules on each agent.

It does no I/O but to read its table, and every time is an argument.
"""

import hashlib
import logging
from collections import Counter

from statelog_processors.core import chain_alerts
from statelog_processors.core.alerting import LINGER_US, NEVER, next_deadline
from statelog_processors.core.fold import Applied, Damaged, Diverged
from statelog_processors.core.rule import AgentStep, Rule, RuleSet, touches
from statelog_processors.core.stage import GROUPS, SNAPSHOTS, Stage, Table, TableRow
from statelog_processors.core.tracked_agent import TrackedAgent, decode_agent, encode_agent
from statelog_schemas.messages.summaries import Summary
from statelog_schemas.record import Record

log = logging.getLogger(__name__)


def marker_key(agent_id: str) -> str:
    """Where an erased agent is remembered: among the groups, so that it outlives a lost snapshot table."""
    return f"erased/{hashlib.sha256(agent_id.encode()).hexdigest()}"


class AgentStage(Stage[TrackedAgent]):
    space = SNAPSHOTS
    step: AgentStep

    def __init__(
        self, rules: RuleSet, table: Table, source: int = -1, counts: Counter[str] | None = None
    ) -> None:
        self.step = AgentStep()
        self.source = source
        self.counts: Counter[str] = Counter() if counts is None else counts
        self._failed: set[str] = set()
        self._erased: dict[tuple[str, str], list[str]] = {}
        super().__init__(rules, table)

    def process(self, record: Record, position: int, arrival_us: int) -> None:
        key, step = record.agent_id, self.step
        self.counts["records"] += 1
        step.now_us = arrival_us
        if record.kind == "erase":
            self._erase(key, position)
            return
        agent = self.live.get(key) or self.find(key) or self._create(record)
        if agent is None:
            return
        # Both must hold, because positions start again in a topic that was made anew.
        if position <= agent.position and arrival_us <= agent.arrival_us:
            self.counts["duplicates"] += 1
            return
        agent.position, agent.arrival_us = position, arrival_us
        agent.revision += 1
        self.touch(key, position, arrival_us)
        step.agent, step.alerts, step.position, step.on_timer = agent, agent.alerts, position, False
        for outcome in agent.fold.accept(record):
            step.record = current = outcome.record
            step.time_us, step.notify = current.time_us, not current.imported
            if type(outcome) is Applied:
                self._apply(agent, outcome)
            elif type(outcome) is Diverged:
                chain_alerts.diverged(step, current)
            elif type(outcome) is Damaged:
                chain_alerts.damaged(step, agent, outcome)
            else:
                self.counts["duplicates"] += 1
        if agent.fold.missing or agent.gap_since_us != NEVER:
            chain_alerts.follow_gap(step, agent)
            self._reschedule(agent)
        elif agent.alerts or self.rules.timed:
            self._reschedule(agent)

    def take_summaries(self) -> list[Summary]:
        facts, erased = self.step.facts, self._erased
        self.step.facts, self._erased = {}, {}
        return [
            Summary(*key, self.source, facts.get(key, []), erased.get(key, []))
            for key in [*{**facts, **erased}]
        ]

    def listen_from(self, now_us: int) -> None:
        """Say that records could not reach the log until now, so that the silence is held against nobody."""
        self.step.listening_since_us = now_us

    def on_timer(self, agent: TrackedAgent, now_us: int) -> None:
        step = self.step
        step.agent, step.alerts, step.head, step.on_timer = agent, agent.alerts, agent.fold.head, True
        step.time_us, step.now_us, step.notify = 0, now_us, not agent.imported
        if agent.chosen_from is not self.rules and self._choose_rules(agent):
            self.touch(agent.key, NEVER, now_us)
        step.review()
        if chain_alerts.gap_due_us(step, agent, self.rules.gap_grace_us) <= now_us:
            chain_alerts.raise_gap(step, agent)
        for rule, memory in agent.rules:
            if rule.timed:
                step.rule = rule.identity
                rule.on_timer(step, memory)
        self._reschedule(agent)

    def decode(self, value: bytes) -> TrackedAgent:
        return decode_agent(value)

    def encode(self, agent: TrackedAgent) -> TableRow:
        stamp = agent.chosen_from.stamp if agent.chosen_from else 1
        at_rest = agent.ended and not agent.alerts
        return TableRow(
            SNAPSHOTS, agent.key, encode_agent(agent), agent.revision, rules=0 if at_rest else stamp
        )

    def take_rows(self, key: str, now_us: int) -> list[TableRow]:
        marker = [] if key in self.live else [TableRow(GROUPS, marker_key(key), b"\x01")]
        return marker + super().take_rows(key, now_us)

    def _create(self, record: Record) -> TrackedAgent | None:
        key = record.agent_id
        if key in self._deleted or self.table.get(GROUPS, marker_key(key)):
            return None
        agent = self.live[key] = TrackedAgent(key, record.agent_type, record.tags, imported=record.imported)
        return agent

    def _apply(self, agent: TrackedAgent, outcome: Applied) -> None:
        step = self.step
        record, before = outcome
        step.head, step.before = agent.fold.head, before if record.version else None
        agent.moved_us, agent.imported = step.now_us, record.imported
        agent.ended = record.kind in ("end", "crash")
        if (
            agent.chosen_from is not self.rules
            or record.agent_type != agent.agent_type
            or record.tags != agent.tags
        ):
            agent.agent_type, agent.tags = record.agent_type, record.tags
            self._choose_rules(agent)
        if agent.alerts:
            step.review()
            chain_alerts.applied(step, outcome)
        unchecked = agent.unchecked
        plain = record.kind == "mutate" and not agent.alerts and not step.head.base.resources
        for rule, memory in agent.rules:
            if plain and rule.skips_plain_mutations:
                continue
            step.rule = rule.identity
            try:
                if (
                    rule.reads is None
                    or before is None
                    or step.rule.key in unchecked
                    or touches(record, rule.reads)
                ):
                    rule.on_record(step, memory)
            except Exception as error:
                self._report_failure(rule, error)
        if unchecked:
            agent.unchecked = frozenset()
        if agent.ended and agent.alerts:
            self._wind_down(agent)

    def _choose_rules(self, agent: TrackedAgent) -> bool:
        """Give the agent the rules in whose scope it is, and close the alerts of others. True on a change."""
        saved = agent.saved
        known = {rule.identity.key: memory for rule, memory in agent.rules} if saved is None else saved
        rules = [rule for rule in self.rules.rules if rule.scope.holds(agent)]
        keys = [rule.identity.key for rule in rules]
        agent.rules = [
            (rule, known[key] if saved is None and key in known else rule.restore(known.get(key)))
            for rule, key in zip(rules, keys, strict=True)
        ]
        agent.chosen_from, agent.saved = self.rules, None
        agent.unchecked |= {key for key in keys if key not in known}
        for found in list(agent.alerts.values()):
            owner = found.detail if found.rule_key == chain_alerts.RULE_FAILED.key else found.rule_key
            if (
                owner not in (self.rules.by_key if owner is found.detail else keys)
                and owner not in chain_alerts.NAMES
            ):
                self.step.resolve(found)
        return known.keys() != set(keys)

    def _wind_down(self, agent: TrackedAgent) -> None:
        """No record will clear the alerts of an agent that has ended, so they run out."""
        for found in list(agent.alerts.values()):
            if found.rule_key in chain_alerts.NAMES or found.alert.kind == "crash":
                continue
            if found.alert.status == "pending":
                self.step.resolve(found)
            elif found.end_arrival_us > self.step.now_us + LINGER_US:
                self.step.end_after(found, LINGER_US)
                # If it is reopened, its state is judged anew.
                agent.unchecked |= {found.rule_key}

    def _report_failure(self, rule: Rule, error: Exception) -> None:
        self.counts["rule_errors"] += 1
        if rule.identity.key not in self._failed:
            self._failed.add(rule.identity.key)
            # The error may quote the state, which must not reach a log that erasure cannot clean.
            log.warning(
                "The rule %s failed with %s; see its alert.", rule.identity.name, type(error).__name__
            )
            chain_alerts.rule_failed(self.step, rule.identity, error)

    def _reschedule(self, agent: TrackedAgent) -> None:
        step = self.step
        due_us = chain_alerts.gap_due_us(step, agent, self.rules.gap_grace_us)
        if agent.alerts:
            due_us = min(due_us, next_deadline(agent.alerts))
        for rule, memory in agent.rules:
            if rule.timed:
                due_us = min(due_us, rule.due_us(step, memory))
        self.schedule(agent.key, due_us)

    def _erase(self, key: str, position: int) -> None:
        if (agent := self.find(key)) is not None:
            for rule_key, group in agent.groups:
                self._erased.setdefault((rule_key, group), []).append(key)
        self.delete(key, position)
        self.urgent = self.erasing = True
        self.step.outbox = [alert for alert in self.step.outbox if alert.agent_id != key]
