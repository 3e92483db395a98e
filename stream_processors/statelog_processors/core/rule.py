"""What a rule kind is, and what it gets to see.

A kind is a subclass of Rule. It judges one agent's records, one at a time, and may keep a memory for each
agent. A kind that spans agents also has a GroupRule, to which it passes facts with `step.tell()`.

Every method runs on the one thread that serves many agents, so none may block. The same records must give
the same alerts when they are read again after a crash: take times from the step, never from a clock.
"""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Protocol

from statelog_processors.core import team_groups
from statelog_processors.core.alerting import NEVER, SECOND_US, Alerter, Identity, origin
from statelog_schemas.messages.rulings import Denial, TargetKind
from statelog_schemas.messages.summaries import Fact
from statelog_schemas.messages.verdicts import PROPOSAL_LENGTH_MAX
from statelog_schemas.prices import Prices
from statelog_schemas.record import Record
from statelog_schemas.record.calls import StoredCall, causes_of
from statelog_schemas.record.chain import Head
from statelog_schemas.record.marks import PROPOSAL
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json

# A group's name is a Kafka key, which cannot be split. A longer one is replaced by its start and its hash.
GROUP_NAME_LENGTH_MAX = 16_384
# The group stage reads facts with these keys itself. The first names an agent that has been released. The
# second says why a record may order nothing, and has the rule's own part under "fact".
RELEASED, WITHHELD = "$released", "$withheld"


class RuleTimedOut(Exception):
    """Raised from on_record() when a user's expression, schema or function was ended at its time limit.

    The rule is then cut off for that agent, and reported. The message says what ran out of time.
    """


class RuleSettings(Protocol):
    """A kind's part of a rules file. The loader passes a `rules.source.Source`."""

    def fields(self) -> object: ...


class AgentView(Protocol):
    """What a rule may know of an agent, beside its record and its state. Rules only read it."""

    # The agent's id.
    key: str
    agent_type: str
    tags: dict[str, str]
    # Whether its latest record is an end or a crash, and whether that record was imported.
    ended: bool
    imported: bool
    # Its latest run has ended, or waits for a person.
    idle: bool
    held_writer: str | None
    # [rule key, group] for each group that may hold this agent's id.
    groups: list[list[str]]

    @property
    def heard_us(self) -> int:
        """When its latest new record arrived, or NEVER while it has no state."""


def digest(value: Json) -> str:
    """A short stand-in for a value, whatever the order of its keys."""
    return hashlib.blake2b(jsontext.fingerprint(value), digest_size=8).hexdigest()


def proposal_of(record: Record) -> str:
    """The id under which the record's agent waits for a verdict. Empty if it does not."""
    proposal = record.ext.get(PROPOSAL, "")
    return "" if record.imported or len(proposal) > PROPOSAL_LENGTH_MAX else proposal


class AgentStep(Alerter):
    """One agent at one record or timer. A rule must not keep it, nor change the states in it."""

    __slots__ = (
        "_causes",
        "agent",
        "before",
        "branch",
        "denials",
        "facts",
        "head",
        "judged",
        "late",
        "listening_since_us",
        "on_timer",
        "position",
        "record",
    )

    agent: AgentView
    head: Head
    # Not set on a timer. `before` is None at version 0, and after a jump to an anchor.
    record: Record
    before: Head | None

    def __init__(self) -> None:
        super().__init__()
        self.facts: dict[tuple[str, str], list[Fact]] = {}
        self.on_timer = False
        # Empty on the main line, and otherwise the name of the line that the record is on.
        self.branch = ""
        # The record fills a gap, so later ones have been judged already.
        self.late = False
        self.position = -1
        # Since when records could have reached us. Silence before that says nothing about an agent.
        self.listening_since_us = 0
        # On a proposal: why its calls are refused, and the keys of the rules that have judged them all.
        self.denials: list[Denial] = []
        self.judged: set[str] = set()
        self._causes: tuple[Record | None, list[StoredCall]] = None, []

    @property
    def causes(self) -> list[StoredCall]:
        """All that led to the record. It is read once for all rules."""
        if self._causes[0] is not self.record:
            self._causes = self.record, causes_of(self.record)
        return self._causes[1]

    def subject(self) -> dict[str, Any]:
        if not self.on_timer:
            return origin(self.record) | ({"branch": self.branch} if self.branch else {})
        agent = self.agent
        about = {"agent_id": agent.key, "agent_type": agent.agent_type, "tags": agent.tags}
        return about | {"version": self.head.version}

    def tell(self, group: str, fact: Json, *, names_agent: bool = False) -> None:
        """Pass a fact on this record to the rule's on_facts(), wherever the group is kept, exactly once.

        Set `names_agent` if the fact holds the agent's id or content, so that an erasure reaches it.
        """
        if self.late:
            return  # The group has newer facts of this agent.
        team = self.team
        if team and group == team_groups.within(team, group):
            group = team_groups.split(group)[1]
        if len(group) > GROUP_NAME_LENGTH_MAX:
            group = f"{group[:200]}... ({hashlib.sha256(group.encode(errors='replace')).hexdigest()})"
        key = self.rule.key, team_groups.within(team, group) if team else group
        if (facts := self.facts.get(key)) is None:
            facts = self.facts[key] = []
        if self.withheld and self.rule.action.holds:
            fact = {WITHHELD: self.withheld, "fact": fact}
        facts.append((self.position, self.now_us, fact))
        if names_agent and list(key) not in self.agent.groups:
            self.agent.groups.append(list(key))


class GroupStep(Alerter):
    """One group at one summary or timer."""

    __slots__ = ("group",)

    group: str

    def subject(self) -> dict[str, Any]:
        return {"agent_id": "", "agent_type": self.group, "version": 0, "group_team": self.team}


class Remembering:
    """A rule's memory, of which one is kept for each agent or group.

    It is a stored format: workers save it as JSON, and a later release reads it back. When you rename a
    field or change its meaning, raise `memory_version`. A new field with a default needs no new version.
    """

    # A dataclass of JSON values with a default for each field.
    Memory: ClassVar[Any] = type(None)
    memory_version: ClassVar[int] = 1

    def save(self, memory: Any) -> Any:
        """Called at each checkpoint. Returns JSON values or a dataclass of them, and changes nothing.

        If it raises, the failure is reported and nothing is saved, so a restart begins with a new memory.
        """
        return memory

    def restore(self, saved: Any) -> Any:
        """Called with what save() gave, after a trip through JSON, or with None for a new memory.

        If it raises, the failure is reported and the memory starts anew.
        """
        return self.Memory(**(saved or {}))

    def migrate(self, saved: Any, version: int) -> Any:
        """Called before restore() on what an earlier `memory_version` saved. Returns it in today's form.

        None, the default, starts the memory anew. So does an exception, which is also reported.
        """
        return None

    def after_release(self, memory: Any) -> Any:
        """Called when an agent logs its release, if the rule pauses or stops. Returns the next memory.

        By default that is a new one, so that what the agent did before counts no more.
        """
        return self.restore(None)


class GroupRule(Remembering):
    """The part of a rule that sees the facts of many agents, such as all of one type.

    If a method raises, a RuleFailed alert names the group, and other groups and rules go on. If it fails
    again while that alert is open, the group's memory starts anew.
    """

    def on_facts(self, step: GroupStep, memory: Any, facts: list[Fact]) -> None:
        """Called once with each fact that was told to the group. It may change `memory` and raise alerts.

        Facts from one partition come in order, but partitions may be far apart.
        """
        raise NotImplementedError

    def on_timer(self, step: GroupStep, memory: Any) -> None:
        """Called at due_us() or sooner, once this worker has read all that arrived before `step.now_us`.

        It may change `memory` and raise alerts.
        """

    def due_us(self, memory: Any) -> int:
        """When on_timer() is next needed, on the arrival clock. Called after each of the other methods."""
        return NEVER

    def forget(self, memory: Any, agent_id: str) -> None:
        """Drop all that is held of an erased agent. If it raises, the whole memory is dropped at once."""


@dataclass(frozen=True)
class AgentFilter:
    types: frozenset[str] | None = None
    ids: re.Pattern[str] | None = None
    tags: dict[str, frozenset[str]] = field(default_factory=dict)

    def holds(self, agent_id: str, agent_type: str, tags: dict[str, str]) -> bool:
        return (
            (self.types is None or agent_type in self.types)
            and (self.ids is None or self.ids.match(agent_id) is not None)
            and (not self.tags or all(tags.get(name) in wanted for name, wanted in self.tags.items()))
        )


class Rule(Remembering):
    """One rule. A subclass is a kind: it reads its settings, and judges each record of an agent.

    If a method raises, a RuleFailed alert names the agent, and other agents and rules go on. If it fails
    again while that alert is open, the agent's memory of this rule starts anew.
    """

    # The kind's name in a rules file.
    kind: ClassVar[str]
    # Whether it has on_timer() and due_us().
    timed: ClassVar[bool] = False
    # Whether it can do without records of kind "mutate" from an agent with no shared resource or open alert.
    skips_plain_mutations: ClassVar[bool] = False
    # Whether it leaves losing branches alone. Otherwise each has its own memory and alerts, except that a
    # timed rule has one memory for the agent, and sees the records of all its lines.
    main_line_only: ClassVar[bool] = False
    # Whether it takes each new record as it arrives, in any order and from any line, and reads no state. It
    # then also sees the records around a gap, which may never have one. It has one memory for the agent.
    on_arrival: ClassVar[bool] = False
    # Whether it can take `action: deny`. On a proposal it then adds to `step.denials`, and to `step.judged`.
    judges_calls: ClassVar[bool] = False

    identity: Identity
    scope = AgentFilter()
    # Whom its pause or stop is for.
    target_kind: TargetKind = "agent"
    # If set, the rule runs only on records that touch one of these patterns, and when it meets an agent.
    reads: Sequence[pointer.Tokens] | None = None
    group_rule: GroupRule | None = None
    # The time limit on its user's code, if it runs any. Under a higher one, a cut-off agent is tried again.
    cpu_seconds = 0.0
    # What its memory and alerts depend on. A change of that starts them anew. By default, all its settings.
    deciding: Json = None
    # The other settings. When they change, each agent's and group's on_timer() is called.
    adjustable: Json = None
    # The loader sets the operator's.
    prices = Prices()
    # For people to read: its YAML as it was written, and whether it is one of statelog's own.
    definition = ""
    is_built_in = False

    def __init__(self, settings: RuleSettings) -> None:
        """Called when a rules file is loaded. A mistake raised here refuses the whole file."""
        settings.fields()

    def show(self, name: str) -> None:
        """Called at loading with each `{name}` in the rule's own summary. InvalidInput refuses the file.

        By default any name is taken, and one that is not among an alert's values stays as it was written.
        """

    def on_record(self, step: AgentStep, memory: Any) -> None:
        """Called once for each record, in version order, with the states before and after it.

        It may change `memory`, open and close its alerts through `step`, and tell facts to its group rule.
        """
        raise NotImplementedError

    def on_timer(self, step: AgentStep, memory: Any) -> None:
        """Called when any of the agent's timers is due, and only while the worker is caught up.

        It may change `memory` and raise alerts. There is no `step.record`, so it can tell no facts.
        """

    def due_us(self, step: AgentStep, memory: Any) -> int:
        """When on_timer() is next needed, on the arrival clock. Called after each record and timer."""
        return NEVER

    def groups_to_release(self, step: AgentStep) -> list[str]:
        """The groups that must hear of the agent's release. By default, those that may hold its id."""
        return [group for key, group in step.agent.groups if key == self.identity.key]

    def exempts(self, step: AgentStep) -> bool:
        """Called when a deny rule could not judge a proposal. True if it plainly is not about those calls."""
        return False


@dataclass(eq=False)
class RuleSet:
    rules: list[Rule]
    gap_grace_us: int = 15 * SECOND_US

    @cached_property
    def by_key(self) -> dict[str, Rule]:
        return {rule.identity.key: rule for rule in self.rules}

    @cached_property
    def timed(self) -> bool:
        return any(rule.timed for rule in self.rules)

    @cached_property
    def on_arrival(self) -> bool:
        return any(rule.on_arrival for rule in self.rules)

    @cached_property
    def holding(self) -> frozenset[str]:
        """The keys of the rules that pause or stop."""
        return frozenset(rule.identity.key for rule in self.rules if rule.identity.action.holds)

    @cached_property
    def stamp(self) -> int:
        """A number above zero that tells this set from others."""
        adjustable = [rule.adjustable for rule in self.rules if rule.adjustable is not None]
        return int(digest([sorted(self.by_key), self.gap_grace_us, *adjustable])[:15], 16) + 1


def touches(record: Record, patterns: Sequence[pointer.Tokens]) -> bool:
    for op in record.ops:
        tokens = pointer.parse(op.path)
        if op.op in ("add", "remove") and tokens and tokens[-1].isdigit():
            # The later items of a list have moved too.
            depth, place = len(tokens) - 1, pointer.index(tokens[-1]) or 0
            for pattern in patterns:
                moved = len(pattern) > depth and (pointer.index(pattern[depth]) or 0) > place
                if moved and pointer.overlaps(pattern, tokens[:-1]):
                    return True
        for pattern in patterns:
            if pointer.overlaps(pattern, tokens):
                return True
    return False
