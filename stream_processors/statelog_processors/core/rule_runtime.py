"""Runs the rules on one agent: chooses them, and calls each with its memory. No call here raises."""

from dataclasses import replace
from typing import Any

from statelog_processors.core import acting, chain_alerts
from statelog_processors.core.alerting import HOUR_US, LINGER_US, NEVER, SECOND_US, next_deadline, shorten
from statelog_processors.core.fold import Applied, weight
from statelog_processors.core.guard import CUT_OFF, PAUSED, RULE_FAILED, TIMER_RETRY_US, RuleGuard, rule_of
from statelog_processors.core.rewinding import rewound
from statelog_processors.core.rule import RELEASED, AgentStep, Rule, RuleSet, RuleTimedOut, touches
from statelog_processors.core.tracked_agent import TrackedAgent
from statelog_processors.core.watch import NO_RULES, SavedMemories, Watch
from statelog_schemas.messages.rulings import Denial
from statelog_schemas.state import jsontext

# A rule that ran out of time on an agent is tried on it again after this long.
CUT_OFF_US = HOUR_US
# The alerts of a losing branch end once it has been quiet for this long.
BRANCH_QUIET_US = HOUR_US
# A paused rule gets the ops of the record that it missed, up to this size.
OWED_RECORD_BYTES_MAX = 256 * 1024


class RuleRuntime:
    """The stage sets the agent, the time and any record on `step` before each call."""

    def __init__(self, rules: RuleSet, step: AgentStep, guard: RuleGuard) -> None:
        self.rules, self.step, self.guard = rules, step, guard
        # Set when a rule has run out of time. The stage resets it, and saves the agent at once.
        self.timed_out = False
        # By key, the errors of deny rules. The stage empties it before each proposal.
        self.failures: dict[str, str] = {}
        # The keys of the rules whose timers have just failed, until due_us() has put them off.
        self._failed_timers: set[str] = set()

    def on_record(self, agent: TrackedAgent, watch: Watch, applied: Applied) -> None:
        step, (record, before, segment) = self.step, applied
        assert segment.head is not None
        step.head, step.before = segment.head, before if record.version else None
        step.alerts, on_branch = watch.alerts, watch is not agent.watch
        if (
            watch.chosen_from is not self.rules
            or record.agent_type != watch.agent_type
            or record.tags != watch.tags
        ):
            watch.agent_type, watch.tags = record.agent_type, record.tags
            self.choose(agent, watch)
        is_release = step.withheld == acting.OBEYING and acting.directive_in(record) == "release"
        if is_release:
            self._count_anew(agent, watch)
        if watch.alerts:
            step.review()
        unchecked, memories, guard = watch.unchecked, watch.memories, self.guard
        if unchecked:
            watch.unchecked, watch.owed, watch.owed_record = NO_RULES, NO_RULES, None
        plain = record.kind == "mutate" and not watch.alerts and not step.head.base.resources
        wary, started = bool(unchecked or agent.cut_off or guard.slow), guard.clock()
        for rule in watch.rules:
            if (plain and rule.skips_plain_mutations) or (on_branch and (rule.timed or rule.main_line_only)):
                continue
            if rule.on_arrival:
                continue
            step.rule = rule.identity
            key = step.rule.key
            try:
                if rule.reads is None or before is None or key in unchecked or touches(record, rule.reads):
                    if wary:
                        self._judge_warily(agent, watch, rule)
                    else:
                        rule.on_record(step, memories[key])
            except RuleTimedOut as error:
                self._cut_off(agent, watch, rule, error, started)
                wary = True
            except Exception as error:
                self._failed(agent, watch, rule, "on a record", error)
        if on_branch and self.rules.timed and not step.late:
            self._tell_timed_rules(agent)
        if is_release:
            self._mark_released(watch)
        if watch.alerts and segment.ended:
            self._wind_down(watch)
        step.alerts = agent.alerts

    def unjudged(self, agent: TrackedAgent, watch: Watch) -> list[Denial]:
        """After on_record() on a proposal: a denial for each deny rule that could not judge its calls."""
        step, denials = self.step, []
        for rule in watch.rules:
            key = rule.identity.key
            if rule.identity.action.name != "deny" or key in step.judged or rule.exempts(step):
                continue
            case, why = "", self.failures.get(key, "it failed")
            if key in watch.owed:
                case, why = PAUSED, "it is paused, after running out of time on other agents"
            elif key in agent.cut_off and key not in self.failures:
                case, why = CUT_OFF, "it has run out of time on this agent"
            report = agent.alerts.get((RULE_FAILED.key, key + case))
            reason = shorten(f"The rule could not judge the call: {why}.")
            denials.append(
                Denial(rule=rule.identity.name, reason=reason, alert=report.alert.id if report else "")
            )
        return denials

    def on_arrival(self, agent: TrackedAgent) -> None:
        step, watch = self.step, agent.watch
        if watch.chosen_from is not self.rules:
            self.choose(agent, watch)
        for rule in watch.rules:
            if rule.on_arrival:
                step.rule = rule.identity
                try:
                    rule.on_record(step, watch.memories[rule.identity.key])
                except Exception as error:
                    self._failed(agent, watch, rule, "on a record", error)

    def on_timer(self, agent: TrackedAgent) -> None:
        step = self.step
        for watch in agent.side_watches.values():
            step.alerts = watch.alerts
            if watch.alerts and watch.chosen_from is not self.rules:
                self.choose(agent, watch)
            step.review()
            if watch.moved_us + BRANCH_QUIET_US <= step.now_us:
                self.close_alerts(watch)
        step.alerts = agent.alerts
        for rule in agent.watch.rules:
            if rule.timed:
                step.rule = rule.identity
                try:
                    rule.on_timer(step, agent.watch.memories[rule.identity.key])
                except Exception as error:
                    self._failed(agent, agent.watch, rule, "on a timer", error)
                    self._failed_timers.add(rule.identity.key)

    def catch_up(self, agent: TrackedAgent) -> bool:
        """Run rules that were paused on the latest record that they missed. True if any was tried."""
        step, tried = self.step, False
        heads = {each.name: each.head for each in agent.fold.others}
        lines = [(agent.watch, agent.fold.head, "")]
        for watch, head, name in lines + [
            (each, heads.get(at), at) for at, each in agent.side_watches.items()
        ]:
            record = watch.owed_record
            if record is None or self.guard.pause_seconds():
                continue
            if watch.chosen_from is not self.rules:
                self.choose(agent, watch)
            owed, watch.owed, watch.owed_record, tried = watch.owed, NO_RULES, None, True
            if head is None or head.hash != record.hash:
                continue
            step.record, step.head, step.branch, step.on_timer = record, head, name, False
            step.before = rewound(head, record.ops, head.version - 1) if record.ops else None
            step.alerts, started = watch.alerts, self.guard.clock()
            step.withheld = acting.OBEYING if acting.directive_in(record) else ""
            for rule in watch.rules:
                if rule.identity.key in owed:
                    watch.unchecked -= {rule.identity.key}
                    step.rule = rule.identity
                    self._judge_warily(agent, watch, rule)
            if not self.timed_out:
                self.guard.spend(started)  # Very many agents may be due at once.
            if watch.alerts and agent.ended:
                self._wind_down(watch)
        step.head, step.branch, step.on_timer, step.alerts = agent.fold.head, "", True, agent.alerts
        step.withheld = ""
        return tried

    def due_us(self, agent: TrackedAgent) -> int:
        """When on_timer() or catch_up() next has something to do."""
        step, due_us = self.step, NEVER
        step.head = agent.fold.head
        for rule in agent.watch.rules:
            if rule.timed:
                try:
                    wanted_us = min(NEVER, int(rule.due_us(step, agent.watch.memories[rule.identity.key])))
                except Exception as error:
                    self._failed(agent, agent.watch, rule, "to set its timer", error)
                    wanted_us = step.now_us + TIMER_RETRY_US
                if rule.identity.key in self._failed_timers:
                    self._failed_timers.remove(rule.identity.key)
                    wanted_us = max(wanted_us, step.now_us + TIMER_RETRY_US)
                due_us = min(due_us, wanted_us)
        for watch in agent.watches:
            if watch.alerts:
                quiet_us = NEVER if watch is agent.watch else watch.moved_us + BRANCH_QUIET_US
                due_us = min(due_us, next_deadline(watch.alerts), quiet_us)
            if watch.owed_record is not None:
                due_us = min(due_us, step.now_us + int((self.guard.pause_seconds() + 0.1) * SECOND_US))
        return due_us

    def choose(self, agent: TrackedAgent, watch: Watch) -> bool:
        """Give a line the rules in whose scope it is, and close the alerts of others. True on a change."""
        step, saved, in_force = self.step, watch.saved or SavedMemories(), self.rules.by_key
        known = watch.memories.keys() | saved.values.keys()
        watch.rules = [
            each for each in self.rules.rules if each.scope.holds(agent.key, watch.agent_type, watch.tags)
        ]
        step.alerts, memories = agent.alerts, {}
        for rule in watch.rules:
            key = rule.identity.key
            if key in watch.memories:
                memories[key] = watch.memories[key]
            else:
                version = saved.versions.get(key, 1)
                memories[key] = self.guard.restore(step, rule.identity, rule, saved.values.get(key), version)
        watch.memories, watch.chosen_from, watch.saved = memories, self.rules, None
        watch.unchecked |= memories.keys() - known
        agent.cut_off = {key: each for key, each in agent.cut_off.items() if key in in_force}
        step.alerts = watch.alerts
        for rule in watch.rules if watch.alerts else ():
            step.follow_action(rule.identity)
        for found in list(watch.alerts.values()):
            if found.rule_key == RULE_FAILED.key:
                if rule_of(found) not in in_force:
                    step.resolve(found)
            elif found.rule_key not in memories and found.rule_key not in chain_alerts.NAMES:
                step.resolve(found)
        return known != memories.keys()

    def save(self, agent: TrackedAgent, watch: Watch, *, check: bool = False) -> SavedMemories:
        if watch.saved is not None:
            return watch.saved
        saved, self.step.alerts = SavedMemories(), agent.alerts
        for rule in watch.rules:
            key = rule.identity.key
            saved.values[key] = self.guard.save(
                self.step, rule.identity, rule, watch.memories[key], check=check
            )
            if rule.memory_version != 1:
                saved.versions[key] = rule.memory_version
        return saved

    def copy(self, agent: TrackedAgent) -> Watch:
        """A watch that remembers what the main line's does, and has no alerts."""
        watch, saved = agent.watch, self.save(agent, agent.watch, check=True)
        values: dict[str, Any] = jsontext.loads(jsontext.dumps(saved.values))
        return Watch(
            watch.agent_type,
            watch.tags,
            saved=SavedMemories(values, saved.versions),
            unchecked=frozenset(values),
            believed_us=watch.believed_us,
            believed_arrival_us=watch.believed_arrival_us,
        )

    def close_alerts(self, watch: Watch) -> None:
        """End a branch's alerts. If it goes on, its state is judged anew."""
        step = self.step
        alerts, step.alerts = step.alerts, watch.alerts
        for found in list(watch.alerts.values()):
            watch.unchecked |= {found.rule_key}
            step.resolve(found)
        step.alerts = alerts

    def _count_anew(self, agent: TrackedAgent, watch: Watch) -> None:
        """Before the rules see a release: let those that pause or stop, and their groups, forget."""
        step = self.step
        for rule in (each for each in watch.rules if each.identity.action.holds):
            step.rule, key = rule.identity, rule.identity.key
            try:
                watch.memories[key] = rule.after_release(watch.memories[key])
                for group in rule.groups_to_release(step) if rule.group_rule else ():
                    step.tell(group, {RELEASED: agent.key})
            except Exception as error:
                self._failed(agent, watch, rule, "on a release", error)

    def _mark_released(self, watch: Watch) -> None:
        """After the rules have seen a release, so that what a rollback has left is accepted too."""
        self.step.alerts = watch.alerts
        for rule in (each for each in watch.rules if each.identity.action.holds):
            self.step.rule = rule.identity
            self.step.note_release()

    def _judge_warily(self, agent: TrackedAgent, watch: Watch, rule: Rule) -> None:
        """Call on_record(), unless the rule is cut off for this agent, or paused for all."""
        step, key, guard = self.step, rule.identity.key, self.guard
        until_us, cpu_seconds = agent.cut_off.get(key, (0, 0.0))
        if until_us > step.now_us and rule.cpu_seconds <= cpu_seconds:
            watch.unchecked |= {key}
            return
        if key in guard.slow and guard.pause_seconds():
            self._put_off(agent, watch, rule)
            return
        started = guard.clock()
        try:
            rule.on_record(step, watch.memories[key])
        except RuleTimedOut as error:
            self._cut_off(agent, watch, rule, error, started)
        except Exception as error:
            self._failed(agent, watch, rule, "on a record", error)
        else:
            agent.cut_off.pop(key, None)
            self._close_report(agent, key + CUT_OFF)
        self._close_report(agent, key + PAUSED)

    def _cut_off(
        self, agent: TrackedAgent, watch: Watch, rule: Rule, error: RuleTimedOut, started: float
    ) -> None:
        self.guard.charge(rule.identity, started)
        self.timed_out = True
        agent.cut_off[rule.identity.key] = self.step.now_us + CUT_OFF_US, rule.cpu_seconds
        watch.unchecked |= {rule.identity.key}
        what = "ran out of time, and is cut off for this agent for an hour"
        self._report(agent, rule, CUT_OFF, what, f"{type(error).__name__}: {error}")

    def _put_off(self, agent: TrackedAgent, watch: Watch, rule: Rule) -> None:
        record = replace(self.step.record, anchor=None)
        if weight(record) > OWED_RECORD_BYTES_MAX:
            record.ops = []
        watch.unchecked |= {rule.identity.key}
        watch.owed, watch.owed_record = watch.owed | {rule.identity.key}, record
        what = "is paused after running out of time on other agents, and will judge the latest state later"
        self._report(agent, rule, PAUSED, what, "")

    def _report(self, agent: TrackedAgent, rule: Rule, case: str, what: str, reason: str) -> None:
        alerts, self.step.alerts = self.step.alerts, agent.alerts
        self.guard.report(self.step, rule.identity, case, what, reason, 24 * HOUR_US)
        self.step.alerts = alerts

    def _close_report(self, agent: TrackedAgent, detail: str) -> None:
        if agent.alerts and (found := agent.alerts.get((RULE_FAILED.key, detail))):
            alerts, self.step.alerts = self.step.alerts, agent.alerts
            self.step.resolve(found)
            self.step.alerts = alerts

    def _failed(self, agent: TrackedAgent, watch: Watch, rule: Rule, doing: str, error: Exception) -> None:
        step = self.step
        alerts, step.alerts = step.alerts, agent.alerts
        if rule.identity.action.name == "deny":
            self.failures[rule.identity.key] = str(error).encode(errors="replace").decode().rstrip(".")
        if self.guard.failed(step, rule.identity, doing, error):
            watch.memories[rule.identity.key] = self.guard.restore(step, rule.identity, rule, None, 1)
        step.alerts = alerts

    def _tell_timed_rules(self, agent: TrackedAgent) -> None:
        """A timed rule watches the agent as a whole, so a branch's record goes to the main line's memory."""
        step, watch = self.step, agent.watch
        step.alerts = agent.alerts
        if watch.chosen_from is not self.rules:
            self.choose(agent, watch)
        for rule in watch.rules:
            if rule.timed:
                step.rule = rule.identity
                self._judge_warily(agent, watch, rule)

    def _wind_down(self, watch: Watch) -> None:
        """No record will clear the alerts of a line that has ended, so they run out."""
        step = self.step
        step.alerts = watch.alerts
        for found in list(watch.alerts.values()):
            if found.rule_key in chain_alerts.NAMES or found.alert.kind == "crash":
                continue
            if found.alert.status == "pending":
                step.resolve(found)
            elif found.end_arrival_us > step.now_us + LINGER_US:
                step.end_after(found, LINGER_US)
                # If it is reopened, its state is judged anew.
                watch.unchecked |= {found.rule_key}
