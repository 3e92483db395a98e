"""The first stage: folds the records of one partition, and runs the rules on each agent.

It does no I/O but to read its table, and every time is an argument.
"""

from collections.abc import Collection

from statelog_processors.core import acting, chain_alerts, proposals
from statelog_processors.core.agent_format import decode_agent, encode_agent
from statelog_processors.core.alerting import CLOCK_JUMP_US, NEVER
from statelog_processors.core.erased import ErasedAgents
from statelog_processors.core.fold import Applied, Damaged, Diverged, HandedOver, Repeated, Switched
from statelog_processors.core.guard import RuleGuard
from statelog_processors.core.rule import AgentStep, RuleSet, proposal_of
from statelog_processors.core.rule_runtime import RuleRuntime
from statelog_processors.core.stage import SNAPSHOTS, Stage, Table, TableRow
from statelog_processors.core.tracked_agent import TrackedAgent
from statelog_processors.core.watch import Watch
from statelog_schemas.messages.summaries import Summary
from statelog_schemas.record import Record
from statelog_schemas.record.marks import RUN_STATUS


class AgentStage(Stage[TrackedAgent]):
    space = SNAPSHOTS
    step: AgentStep

    def __init__(self, rules: RuleSet, table: Table, guard: RuleGuard, source: int = -1) -> None:
        self.step = AgentStep()
        self.source = source
        self.counts = guard.counts
        self.erased = ErasedAgents(table)
        self._runtime = RuleRuntime(rules, self.step, guard)
        # By rule key and group: the erased agents that the group has yet to be told of.
        self._to_forget: dict[tuple[str, str], list[str]] = {}
        self._judged: list[proposals.Judged] = []
        super().__init__(rules, table)

    def use(self, rules: RuleSet) -> None:
        self._runtime.rules = rules
        super().use(rules)

    def process(self, record: Record, position: int, arrival_us: int) -> None:
        key, step = record.agent_id, self.step
        self.counts["records"] += 1
        step.now_us = arrival_us
        agent = self.live.get(key) or self.find(key) or self._create(record)
        if agent is None:
            return
        # Both must hold, because positions start again in a topic that was made anew.
        if position <= agent.position and arrival_us <= agent.arrival_us:
            self.counts["duplicates"] += 1
            self.repeat_verdict(key, proposal_of(record), record)
            return
        agent.position, agent.arrival_us = position, arrival_us
        agent.revision += 1
        agent.team = step.team = record.team or agent.team
        self.touch(key, position, arrival_us)
        step.agent, step.alerts, step.position, step.on_timer = agent, agent.watch.alerts, position, False
        step.record, step.time_us, step.notify, step.branch = record, 0, not record.imported, ""
        fold, turn = agent.fold, agent.fold.turn
        for outcome in fold.accept(record):
            if type(outcome) is Applied:
                self._apply(agent, outcome)
                continue
            self._point_at(record, arrival_us)
            if type(outcome) is Diverged:
                chain_alerts.diverged(step, outcome.version)
            elif type(outcome) is Damaged:
                chain_alerts.damaged(step, agent, outcome)
            elif type(outcome) is HandedOver:
                agent.side_watches[outcome.name] = self._runtime.copy(agent)
            elif type(outcome) is Switched:
                self._switch(agent, outcome.former)
            elif type(outcome) is Repeated:
                self.counts["duplicates"] += 1
                self.repeat_verdict(key, proposal_of(record), record)
        if self.rules.on_arrival and fold.turn != turn:
            self._point_at(record, arrival_us)
            step.head, step.before, step.late = fold.head, None, False
            step.withheld = self._withheld(agent, record) if self.rules.holding else ""
            self._runtime.on_arrival(agent)
        if agent.side_watches:
            for name in agent.side_watches.keys() - fold.followed():
                self._runtime.close_alerts(agent.side_watches.pop(name))
        if fold.missing or agent.gap_since_us != NEVER:
            chain_alerts.follow_gap(step, agent)
            self._reschedule(agent)
        elif agent.watch.alerts or agent.side_watches or self.rules.timed:
            self._reschedule(agent)

    def erase(self, agent_id: str) -> None:
        """Forget an agent, and drop its records from now on. The next checkpoint makes that durable."""
        if (agent := self.find(agent_id)) is not None:
            for rule_key, group in agent.groups:
                self._to_forget.setdefault((rule_key, group), []).append(agent_id)
        self.erased.add(agent_id)
        self.delete(agent_id, NEVER)
        self.urgent = self.erasing = True
        self.step.outbox = [alert for alert in self.step.outbox if alert.agent_id != agent_id]
        self._judged = [each for each in self._judged if each.verdict.agent_id != agent_id]

    def repeat_verdict(self, agent_id: str, proposal: str, record: Record | None = None) -> None:
        """Give a verdict again, if the agent remembers it."""
        agent = self.find(agent_id) if proposal else None
        if agent is not None and (given := proposals.recalled(agent, proposal, record)):
            self._judged.append(proposals.judged(agent, proposal, given, record))

    @property
    def has_verdicts(self) -> bool:
        return bool(self._judged)

    def take_verdicts(self) -> list[proposals.Judged]:
        judged, self._judged = self._judged, []
        return judged

    def take_summaries(self, rule_keys: Collection[str] | None = None) -> list[Summary]:
        """With `rule_keys`, only the facts of those rules."""
        facts, erased = self.step.facts, self._to_forget
        if rule_keys is not None:
            keys = [key for key in facts if key[0] in rule_keys]
            return [Summary(*key, self.source, facts.pop(key), []) for key in keys]
        self.step.facts, self._to_forget = {}, {}
        return [
            Summary(*key, self.source, facts.get(key, []), erased.get(key, []))
            for key in [*{**facts, **erased}]
        ]

    def take_markers(self) -> list[TableRow]:
        """The rows that say who was erased. They must be durable before those agents' rows are deleted."""
        rows = self.erased.take_rows()
        self.erasing |= bool(rows)
        return rows

    def listen_from(self, now_us: int) -> None:
        """Say that records could not reach the log until now, so that the silence is held against nobody."""
        self.step.listening_since_us = now_us

    def on_timer(self, agent: TrackedAgent, now_us: int) -> None:
        step, runtime = self._enter(agent), self._runtime
        step.now_us = now_us
        changed = agent.watch.chosen_from is not self.rules and runtime.choose(agent, agent.watch)
        if runtime.catch_up(agent) or changed:
            self.touch(agent.key, NEVER, now_us)
        step.review()
        if chain_alerts.gap_due_us(step, agent, self.rules.gap_grace_us) <= now_us:
            chain_alerts.raise_gap(step, agent)
        runtime.on_timer(agent)
        self._reschedule(agent)

    def decode(self, value: bytes) -> TrackedAgent:
        return decode_agent(value)

    def encode(self, agent: TrackedAgent) -> TableRow:
        sent = len(self._enter(agent).outbox)
        try:
            value = encode_agent(agent, lambda watch: self._runtime.save(agent, watch))
        except TypeError:
            value = encode_agent(agent, lambda watch: self._runtime.save(agent, watch, check=True))
        if len(self.step.outbox) > sent:
            self._reschedule(agent)
        stamp = agent.watch.chosen_from.stamp if agent.watch.chosen_from else 1
        at_rest = agent.ended and not any(watch.alerts for watch in agent.watches)
        return TableRow(SNAPSHOTS, agent.key, value, agent.revision, rules=0 if at_rest else stamp)

    def _point_at(self, record: Record, arrival_us: int) -> None:
        """Point the step at the record that has just arrived."""
        step = self.step
        step.record, step.notify = record, not record.imported
        step.time_us = record.time_us if record.time_us <= arrival_us + CLOCK_JUMP_US else arrival_us

    def _enter(self, agent: TrackedAgent) -> AgentStep:
        """Point the step at an agent, with no record."""
        step = self.step
        step.agent, step.alerts, step.head, step.on_timer = agent, agent.alerts, agent.fold.head, True
        step.time_us, step.notify, step.branch, step.late = 0, not agent.imported, "", False
        step.withheld, step.team = "", agent.team
        return step

    def _create(self, record: Record) -> TrackedAgent | None:
        key = record.agent_id
        if key in self.erased:
            return None
        agent = self.live[key] = TrackedAgent(
            key,
            watch=Watch(record.agent_type, record.tags),
            agent_type=record.agent_type,
            imported=record.imported,
            revision=self.unreadable.pop(key, 0),
        )
        return agent

    def _apply(self, agent: TrackedAgent, applied: Applied) -> None:
        step, (record, _, segment) = self.step, applied
        if segment is agent.fold.main:
            watch, step.late = agent.watch, False
        else:
            watch = agent.side_watches.get(segment.name) or agent.side_watches.setdefault(
                segment.name, Watch()
            )
            step.branch, step.late = segment.name, segment.standing == "main"
        step.record, step.notify = record, not record.imported
        step.time_us, watch.moved_us = watch.time_of(record, step.now_us), step.now_us
        agent.agent_type, agent.tags = record.agent_type, record.tags
        if not step.late:
            agent.moved_us, agent.imported, agent.ended = step.now_us, record.imported, segment.ended
            if status := record.ext.get(RUN_STATUS):
                agent.idle = status != "running"
            # A refusal leaves the agent as it was, held or not.
            if record.cause and record.cause.kind == "directive" and not record.cause.error:
                agent.held_writer = None if record.cause.name == "release" else record.writer
            elif agent.held_writer != record.writer:
                agent.held_writer = None  # Another process has taken over, and says so if it is held too.
        if watch is agent.watch:
            if watch.alerts:
                chain_alerts.applied(step, record)
            if record.kind == "resolve":
                for side in agent.side_watches.values():
                    self._runtime.close_alerts(side)
        step.withheld = self._withheld(agent, record) if self.rules.holding else ""
        if record.ext and (proposal := proposal_of(record)):
            self._judge(agent, watch, applied, proposal)
        else:
            self._runtime.on_record(agent, watch, applied)
        step.branch = ""

    def _judge(self, agent: TrackedAgent, watch: Watch, applied: Applied, proposal: str) -> None:
        step, runtime, record = self.step, self._runtime, applied.record
        step.denials, step.judged, runtime.failures = [], set(), {}
        runtime.on_record(agent, watch, applied)
        if (given := proposals.recalled(agent, proposal, record)) is None:
            denials = step.denials + runtime.unjudged(agent, watch)
            given = proposals.remember(agent, proposal, record, denials, step.now_us)
        self.counts["denials" if given.denials else "allowances"] += 1
        self._judged.append(proposals.judged(agent, proposal, given, record))

    def _withheld(self, agent: TrackedAgent, record: Record) -> str:
        """Why the record may order no pause or stop, if there is a reason."""
        if record.imported:
            return acting.IMPORTED
        is_backlog = not record.time_unknown and acting.follow_lag(
            agent.lag, record.time_us, self.step.now_us
        )
        if acting.directive_in(record):
            return acting.OBEYING
        return acting.BACKLOG if is_backlog else ""

    def _switch(self, agent: TrackedAgent, former_name: str) -> None:
        """Each line keeps its memory, while the main line's alerts stay for the new state to confirm."""
        former, step = agent.watch, self.step
        watch = agent.side_watches.pop(agent.fold.main.name, None) or self._runtime.copy(agent)
        for key in watch.alerts.keys() - former.alerts.keys():
            former.alerts[key] = watch.alerts.pop(key)
        self._runtime.close_alerts(watch)
        watch.alerts, former.alerts = former.alerts, {}
        watch.unchecked |= {rule_key for rule_key, _ in watch.alerts}
        former.unchecked |= watch.unchecked
        agent.watch, agent.side_watches[former_name], step.alerts = watch, former, watch.alerts
        agent.ended = agent.fold.main.ended
        self.schedule(agent.key, step.now_us)

    def _reschedule(self, agent: TrackedAgent) -> None:
        step, runtime = self.step, self._runtime
        due_us = min(chain_alerts.gap_due_us(step, agent, self.rules.gap_grace_us), runtime.due_us(agent))
        # A timer that has just run must not be due again at once.
        self.schedule(agent.key, max(due_us, step.now_us + 1) if step.on_timer else due_us)
        if runtime.timed_out:
            runtime.timed_out = False
            self.hurry(agent.key)
