"""The first stage: folds the records of one partition, and runs the rules on each agent.

It does no I/O but to read its table, and every time is an argument.
"""

import hashlib
import logging
from collections import Counter

from statelog_processors.core import chain_alerts
from statelog_processors.core.alerting import LINGER_US, NEVER, next_deadline
from statelog_processors.core.fold import Applied, Damaged, Diverged
from statelog_processors.core.group_stage import Summary
from statelog_processors.core.rule import AgentStep, Rule, RuleSet, touches
from statelog_processors.core.stage import GROUPS, SNAPSHOTS, Stage, Table, TableRow
from statelog_processors.core.tracked_agent import TrackedAgent, decode_entry, encode_entry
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
        entry = self.live.get(key) or self.find(key) or self._create(record)
        if entry is None:
            return
        # Both must hold, because positions start again in a topic that was made anew.
        if position <= entry.position and arrival_us <= entry.arrival_us:
            self.counts["duplicates"] += 1
            return
        entry.position, entry.arrival_us = position, arrival_us
        entry.revision += 1
        self.touch(key, position, arrival_us)
        step.entry, step.alerts, step.position, step.on_timer = entry, entry.alerts, position, False
        for outcome in entry.line.accept(record):
            step.record = current = outcome.record
            step.time_us, step.notify = current.time_us, not current.imported
            if type(outcome) is Applied:
                self._apply(entry, outcome)
            elif type(outcome) is Diverged:
                chain_alerts.diverged(step, current)
            elif type(outcome) is Damaged:
                chain_alerts.damaged(step, outcome)
            else:
                self.counts["duplicates"] += 1
        if entry.line.missing or entry.gap_since_us != NEVER:
            chain_alerts.follow_gap(step)
            self._reschedule(entry)
        elif entry.alerts or self.rules.timed:
            self._reschedule(entry)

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

    def on_timer(self, entry: TrackedAgent, now_us: int) -> None:
        step = self.step
        step.entry, step.alerts, step.head, step.on_timer = entry, entry.alerts, entry.line.head, True
        step.time_us, step.now_us, step.notify = 0, now_us, not entry.imported
        if entry.chosen_from is not self.rules and self._choose_rules(entry):
            self.touch(entry.key, NEVER, now_us)
        step.review()
        if chain_alerts.gap_due_us(step, self.rules.gap_grace_us) <= now_us:
            chain_alerts.raise_gap(step)
        for rule, memory in entry.rules:
            if rule.timed:
                step.rule = rule.identity
                rule.on_timer(step, memory)
        self._reschedule(entry)

    def decode(self, value: bytes) -> TrackedAgent:
        return decode_entry(value)

    def encode(self, entry: TrackedAgent) -> TableRow:
        stamp = entry.chosen_from.stamp if entry.chosen_from else 1
        at_rest = entry.ended and not entry.alerts
        return TableRow(
            SNAPSHOTS, entry.key, encode_entry(entry), entry.revision, rules=0 if at_rest else stamp
        )

    def take_rows(self, key: str, now_us: int) -> list[TableRow]:
        marker = [] if key in self.live else [TableRow(GROUPS, marker_key(key), b"\x01")]
        return marker + super().take_rows(key, now_us)

    def _create(self, record: Record) -> TrackedAgent | None:
        key = record.agent_id
        if key in self._deleted or self.table.get(GROUPS, marker_key(key)):
            return None
        entry = self.live[key] = TrackedAgent(key, record.agent_type, record.tags, imported=record.imported)
        return entry

    def _apply(self, entry: TrackedAgent, outcome: Applied) -> None:
        step = self.step
        record, before = outcome
        step.head, step.before = entry.line.head, before if record.version else None
        entry.moved_us, entry.imported = step.now_us, record.imported
        entry.ended = record.kind in ("end", "crash")
        if (
            entry.chosen_from is not self.rules
            or record.agent_type != entry.agent_type
            or record.tags != entry.tags
        ):
            entry.agent_type, entry.tags = record.agent_type, record.tags
            self._choose_rules(entry)
        if entry.alerts:
            step.review()
            chain_alerts.applied(step, outcome)
        unchecked = entry.unchecked
        plain = record.kind == "mutate" and not entry.alerts and not step.head.base.resources
        for rule, memory in entry.rules:
            if plain and rule.seldom:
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
            entry.unchecked = frozenset()
        if entry.ended and entry.alerts:
            self._wind_down(entry)

    def _choose_rules(self, entry: TrackedAgent) -> bool:
        """Give the entry the rules in whose scope it is, and close the alerts of others. True on a change."""
        saved = entry.saved
        known = {rule.identity.key: memory for rule, memory in entry.rules} if saved is None else saved
        rules = [rule for rule in self.rules.rules if rule.scope.holds(entry)]
        keys = [rule.identity.key for rule in rules]
        entry.rules = [
            (rule, known[key] if saved is None and key in known else rule.restore(known.get(key)))
            for rule, key in zip(rules, keys, strict=True)
        ]
        entry.chosen_from, entry.saved = self.rules, None
        entry.unchecked |= {key for key in keys if key not in known}
        for found in list(entry.alerts.values()):
            owner = found.detail if found.rule_key == chain_alerts.RULE_FAILED.key else found.rule_key
            if (
                owner not in (self.rules.by_key if owner is found.detail else keys)
                and owner not in chain_alerts.NAMES
            ):
                self.step.resolve(found)
        return known.keys() != set(keys)

    def _wind_down(self, entry: TrackedAgent) -> None:
        """No record will clear the alerts of an agent that has ended, so they run out."""
        for found in list(entry.alerts.values()):
            if found.rule_key in chain_alerts.NAMES or found.alert.kind == "crash":
                continue
            if found.alert.status == "pending":
                self.step.resolve(found)
            elif found.end_arrival_us > self.step.now_us + LINGER_US:
                self.step.end_after(found, LINGER_US)
                # If it is reopened, its state is judged anew.
                entry.unchecked |= {found.rule_key}

    def _report_failure(self, rule: Rule, error: Exception) -> None:
        self.counts["rule_errors"] += 1
        if rule.identity.key not in self._failed:
            self._failed.add(rule.identity.key)
            # The error may quote the state, which must not reach a log that erasure cannot clean.
            log.warning(
                "The rule %s failed with %s; see its alert.", rule.identity.name, type(error).__name__
            )
            chain_alerts.rule_failed(self.step, rule.identity, error)

    def _reschedule(self, entry: TrackedAgent) -> None:
        step = self.step
        due_us = chain_alerts.gap_due_us(step, self.rules.gap_grace_us)
        if entry.alerts:
            due_us = min(due_us, next_deadline(entry.alerts))
        for rule, memory in entry.rules:
            if rule.timed:
                due_us = min(due_us, rule.due_us(step, memory))
        self.schedule(entry.key, due_us)

    def _erase(self, key: str, position: int) -> None:
        if (entry := self.find(key)) is not None:
            for rule_key, group in entry.groups:
                self._erased.setdefault((rule_key, group), []).append(key)
        self.delete(key, position)
        self.urgent = self.erasing = True
        self.step.outbox = [alert for alert in self.step.outbox if alert.agent_id != key]
