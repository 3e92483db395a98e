"""Limits on what calls cost, use or number, for an agent or for many together.

Each agent's worker counts its calls, and tells their amounts to the group that the budget is for. The group
takes each such fact once, whatever is redelivered or restarted. Amounts are whole numbers, so that a sum does
not depend on the order in which partitions are read.

A budget that pauses or stops does so again only after the whole limit has been spent once more. So a release
lets its agents go on, although their budget is still over, and the group need not hear of it.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from statelog_processors.core.alerting import HOUR_US, LINGER_US, SECOND_US, shorten
from statelog_processors.core.rule import AgentStep, GroupRule, GroupStep, Rule, digest
from statelog_processors.rules.kinds.timing import seconds
from statelog_processors.rules.progress.counting import CallCounter
from statelog_processors.rules.progress.tracker import CallTracker
from statelog_processors.rules.source import Source
from statelog_schemas.errors import InvalidInput
from statelog_schemas.messages.alerts import Alert
from statelog_schemas.messages.rulings import TargetKind
from statelog_schemas.messages.summaries import Fact
from statelog_schemas.record import Record
from statelog_schemas.record.calls import StoredCall, calls_of
from statelog_schemas.record.marks import Family

# How many of our whole units make one of the user's.
UNITS = {"cost_usd": 10**9, "tokens": 1, "calls": 1}
_TARGET_KINDS: dict[str, TargetKind] = {"agent": "agent", "family": "family", "type": "type"}
# A window moves in this many steps.
WINDOW_STEPS = 360
# A partition that is further behind than these steps reach is judged without the others.
STEPS_KEPT = 4 * WINDOW_STEPS
AMOUNT_MAX = 2**62
_NOT_SPENT_AGAIN = "The budget has acted already, and its limit has not been spent again since."


class Budget(Rule):
    kind = "budget"
    on_arrival = True
    Memory = CallCounter

    def __init__(self, settings: Source) -> None:
        fields = settings.fields(optional=[*UNITS, "per", "by"])
        if len(measures := [name for name in UNITS if name in fields]) != 1:
            raise settings.mistake('a budget needs exactly one of "cost_usd", "tokens" and "calls"')
        self.measure = measure = measures[0]
        limit = fields[measure].number() if measure == "cost_usd" else fields[measure].count()
        if limit * UNITS[measure] >= AMOUNT_MAX:
            raise fields[measure].mistake("this limit is too high to count up to")
        self.by = fields["by"].text() if "by" in fields else "agent"
        if not (self.by.startswith("tags.") and self.by != "tags."):
            self.by = (
                fields["by"].choice(["agent", "family", "type", "tags.NAME"]) if "by" in fields else self.by
            )
        self.target_kind = _TARGET_KINDS.get(self.by, "tag")
        per_us = fields["per"].duration_us() if "per" in fields else 0
        # What was spent stays when only the limit changes.
        self.deciding, self.adjustable = [measure, self.by, per_us], limit
        self.group_rule = _Account(measure, round(limit * UNITS[measure]), self.by, per_us)

    def restore(self, saved: Any) -> CallCounter:
        saved = saved or {}
        return CallCounter(CallTracker.restored(saved.get("tracker")), saved.get("counted", []))

    def after_release(self, memory: CallCounter) -> CallCounter:
        return memory

    def groups_to_release(self, step: AgentStep) -> list[str]:
        return []

    def on_record(self, step: AgentStep, memory: CallCounter) -> None:
        record, amount, unpriced = step.record, 0, None
        if (record.cause is None and record.version) or (owner := self._owner(record)) is None:
            return
        for call in calls_of(record):
            if (own := self._amount(call, step, memory)) is None:
                unpriced = call.name
            amount += own or 0
        # A family's first agent always makes itself known, so that its erasure reaches the family's alert.
        if amount or (self.by == "family" and not record.version):
            time_us = step.now_us if record.time_unknown else step.time_us
            fact = {
                "amount": min(amount, AMOUNT_MAX),
                "time_us": time_us,
                "imported": record.imported,
            } | owner
            # A group's name outlives an erasure, so it holds no id. Imports do not use up a live budget.
            group = digest([owner["name"], record.imported])
            step.tell(group, fact, names_agent=owner["about"]["agent_id"] == record.agent_id)
        if unpriced is not None:
            raise InvalidInput(
                f"The model {shorten(unpriced, 80)!r} has no known price, so its calls do not count. "
                "Give one with --prices."
            )

    def _amount(self, call: StoredCall, step: AgentStep, memory: CallCounter) -> int | None:
        """What this mention of a call adds. None if that has tokens, but no price."""
        is_call, usage = memory.count(call, step.record.version)
        if self.measure == "calls":
            return int(is_call)
        if usage is None:
            return 0
        if self.measure == "tokens":
            return (usage.input_tokens or 0) + (usage.output_tokens or 0)
        cost = self.prices.cost_usd(call.name, usage, step.record.time_us)
        return None if cost is None else round(cost * UNITS["cost_usd"])

    def _owner(self, record: Record) -> dict[str, Any] | None:
        """Whose budget the record's calls are on, and the fields of its alert. None without the tag."""
        about: dict[str, Any] = {"agent_id": "", "agent_type": record.agent_type, "version": 0}
        if self.by == "type":
            return {"name": record.agent_type, "about": about}
        if self.by.startswith("tags."):
            if not (value := record.tags.get(tag := self.by.removeprefix("tags."))):
                return None
            return {"name": value, "about": about | {"agent_type": "", "tags": {tag: value}}}
        name = record.agent_id if self.by == "agent" else Family.of(record.agent_id, record.ext).root
        version = record.version if self.by == "agent" else 0
        return {"name": name, "about": about | {"agent_id": name, "version": version, "tags": record.tags}}


@dataclass
class _Account(GroupRule):
    """One agent's, family's, type's or tag's spending. `per_us` is 0 for a total."""

    measure: str
    limit: int
    by: str
    per_us: int

    @dataclass(slots=True)
    class Memory:
        # The numbers of the window's steps in which something was spent, in order, and the amounts.
        steps: list[int] = field(default_factory=list)
        amounts: list[int] = field(default_factory=list)
        alerts: int = 0
        # The limit under which it last ordered a pause or a stop, or -1, and what has been spent since.
        acted_under: int = -1
        spent_since: int = 0

    def on_facts(self, step: GroupStep, memory: Memory, facts: list[Fact]) -> None:
        notify = step.notify
        for _, _, fact in facts:
            if not fact["amount"]:
                continue
            place = self._add(memory, fact["time_us"], fact["amount"])
            step.notify = not fact["imported"]
            memory.spent_since = min(memory.spent_since + fact["amount"], AMOUNT_MAX)
            if (spent := self._most_spent_around(memory, place)) <= self.limit:
                if place == len(memory.steps) - 1:
                    step.clear()
            elif step.rule.action.holds:
                self._report_and_order(step, memory, fact, spent)
            else:
                self._report(step, memory, fact, spent)
            del memory.steps[:-STEPS_KEPT], memory.amounts[:-STEPS_KEPT]
        step.notify = notify

    def on_timer(self, step: GroupStep, memory: Memory) -> None:
        """The limit may have been raised."""
        if memory.steps and self._most_spent_around(memory, len(memory.steps) - 1) <= self.limit:
            step.clear()

    def _add(self, memory: Memory, time_us: int, amount: int) -> int:
        number = time_us * WINDOW_STEPS // self.per_us if self.per_us else 0
        place = bisect_left(memory.steps, number)
        if memory.steps[place : place + 1] != [number]:
            memory.steps.insert(place, number)
            memory.amounts.insert(place, 0)
        memory.amounts[place] = min(memory.amounts[place] + amount, AMOUNT_MAX)
        return place

    def _most_spent_around(self, memory: Memory, place: int) -> int:
        """Of all windows that hold this step. Later steps may have come first, from other partitions."""
        steps, number = memory.steps, memory.steps[place]
        first, end = bisect_right(steps, number - WINDOW_STEPS), bisect_left(steps, number + WINDOW_STEPS)
        sums = [0, *accumulate(memory.amounts[first:end])]
        return max(
            sums[last + 1 - first] - sums[bisect_right(steps, steps[last] - WINDOW_STEPS) - first]
            for last in range(place, end)
        )

    def _over_for_us(self, memory: Memory) -> int:
        """How long the latest window stays over the limit, if nothing more is spent."""
        if not self.per_us:
            return HOUR_US
        latest, spent = memory.steps[-1], 0
        for number, amount in zip(reversed(memory.steps), reversed(memory.amounts), strict=True):
            if number <= latest - WINDOW_STEPS:
                break
            if (spent := spent + amount) > self.limit:
                return (number + WINDOW_STEPS - latest) * self.per_us // WINDOW_STEPS
        return min(LINGER_US, self.per_us)

    def _report_and_order(self, step: GroupStep, memory: Memory, fact: dict[str, Any], spent: int) -> None:
        found, withheld = step.alerts.get((step.rule.key, "")), step.withheld
        has_ordered = found is not None and found.alert.ordered_us != 0
        if has_ordered and memory.acted_under < 0:  # It was pending, and has fired on a timer.
            memory.acted_under, memory.spent_since = self.limit, fact["amount"]
        is_due = memory.acted_under != self.limit or memory.spent_since > self.limit
        if found is not None and has_ordered and is_due and not withheld:
            step.resolve(found)
        elif not (is_due or has_ordered):
            step.withheld = withheld or _NOT_SPENT_AGAIN
        alert = self._report(step, memory, fact, spent)
        step.withheld = withheld
        if is_due and not withheld:
            memory.acted_under, memory.spent_since = self.limit if alert.ordered_us else -1, 0

    def _report(self, step: GroupStep, memory: Memory, fact: dict[str, Any], spent: int) -> Alert:
        memory.alerts += step.opens_anew()
        name, unit = shorten(fact["name"], 80), UNITS[self.measure]
        who = {"agent": "It has", "family": "Its family has", "type": f"Agents of the type {name} have"}.get(
            self.by, f"Agents with {self.by.removeprefix('tags.')}={name} have"
        )
        verb = {"cost_usd": "spent", "tokens": "used", "calls": "made"}[self.measure]
        window = f" in {_spelled_window(self.per_us)}" if self.per_us else ""
        values = {
            "spent": spent / unit if unit > 1 else spent,
            "limit": self.limit / unit if unit > 1 else self.limit,
        }
        return step.violate(
            f"{who} {verb} {self._spelled(spent)}{window}, and the budget is {self._spelled(self.limit)}.",
            values
            | {"measure": self.measure, "by": self.by, "name": fact["name"]}
            | ({"per_seconds": self.per_us / SECOND_US} if self.per_us else {}),
            lasts_us=self._over_for_us(memory),
            occasion=f"{step.group} {memory.alerts}",
            started_us=fact["time_us"],
            **fact["about"],
        ).alert

    def _spelled(self, amount: int) -> str:
        if self.measure != "cost_usd":
            return f"{amount:,} {self.measure if amount != 1 else self.measure[:-1]}"
        whole, _, fraction = f"{amount / UNITS['cost_usd']:,.6f}".partition(".")
        return f"${whole}.{fraction.rstrip('0'):0<2}"


def _spelled_window(per_us: int) -> str:
    for name, unit_us in (("day", 24 * HOUR_US), ("hour", HOUR_US), ("minute", 60 * SECOND_US)):
        count, rest = divmod(per_us, unit_us)
        if not rest:
            return f"{count:,} {name}{'s' * (count != 1)}"
    return seconds(per_us)
