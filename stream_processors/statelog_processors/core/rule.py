"""What a rule kind is, and what it gets to see."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from statelog_processors.core.alerting import NEVER, SECOND_US, Alerter, Identity, origin
from statelog_processors.core.tracked_agent import TrackedAgent
from statelog_processors.rules.source import Source
from statelog_schemas.record import Record
from statelog_schemas.record.chain import Head
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json

# A fact for a group: the position and arrival time of the record that it comes from, and the rule's own part.
Fact = tuple[int, int, Json]


def digest(value: Json) -> str:
    """A short stand-in for a value, whatever the order of its keys."""
    return hashlib.blake2b(jsontext.fingerprint(value), digest_size=8).hexdigest()


class AgentStep(Alerter):
    """One agent at one record or timer. A rule must not keep it, nor change the states in it."""

    __slots__ = ("before", "entry", "facts", "head", "listening_since_us", "on_timer", "position", "record")

    entry: TrackedAgent
    head: Head
    # Not set on a timer. `before` is None at version 0, and after a jump to an anchor.
    record: Record
    before: Head | None

    def __init__(self) -> None:
        super().__init__()
        self.facts: dict[tuple[str, str], list[Fact]] = {}
        self.on_timer = False
        self.position = -1
        # Since when records could have reached us. Silence before that says nothing about an agent.
        self.listening_since_us = 0

    def subject(self) -> dict[str, Any]:
        if not self.on_timer:
            return origin(self.record)
        return {"agent_id": self.entry.key, "agent_type": self.entry.agent_type, "version": self.head.version}

    def tell(self, group: str, fact: Json, *, names_agent: bool = False) -> None:
        """Pass a fact on this record to the rule's on_facts(), wherever the group is kept, exactly once.

        Set `names_agent` if the fact holds the agent's id or content, so that an erasure reaches it.
        """
        key = self.rule.key, group
        if (facts := self.facts.get(key)) is None:
            facts = self.facts[key] = []
        facts.append((self.position, self.now_us, fact))
        if names_agent and list(key) not in self.entry.groups:
            self.entry.groups.append(list(key))


class GroupStep(Alerter):
    """One group at one summary or timer."""

    __slots__ = ("group",)

    group: str

    def subject(self) -> dict[str, Any]:
        return {"agent_id": "", "agent_type": self.group, "version": 0}


class Remembering:
    # A dataclass of JSON values with a default for each field. One is kept for each agent or group.
    Memory: ClassVar[Any] = type(None)

    def save(self, memory: Any) -> Any:
        return memory

    def restore(self, saved: Any) -> Any:
        return self.Memory(**(saved or {}))


class GroupRule(Remembering):
    """The part of a rule that sees the facts of many agents."""

    def on_facts(self, step: GroupStep, memory: Any, facts: list[Fact]) -> None:
        """Facts from one partition come in order. Partitions may be far apart."""
        raise NotImplementedError

    def on_timer(self, step: GroupStep, memory: Any) -> None:
        """Called once this worker has read all that arrived before `step.now_us`."""

    def due_us(self, memory: Any) -> int:
        return NEVER

    def forget(self, memory: Any, agent_id: str) -> None:
        """Drop all that is held of an erased agent."""


@dataclass(frozen=True)
class AgentFilter:
    types: frozenset[str] | None = None
    ids: re.Pattern[str] | None = None
    tags: dict[str, frozenset[str]] = field(default_factory=dict)

    def holds(self, entry: TrackedAgent) -> bool:
        return (
            (self.types is None or entry.agent_type in self.types)
            and (self.ids is None or self.ids.match(entry.key) is not None)
            and (not self.tags or all(entry.tags.get(name) in wanted for name, wanted in self.tags.items()))
        )


class Rule(Remembering):
    """One rule. A subclass is a kind: it reads its settings, and judges each record of the main line."""

    kind: ClassVar[str]
    # Whether it has on_timer() and due_us().
    timed: ClassVar[bool] = False
    # Whether it may skip a plain mutation by an agent that shares nothing and has no open alert.
    seldom: ClassVar[bool] = False

    identity: Identity
    scope = AgentFilter()
    # If set, the rule runs only on records that touch one of these patterns, and when it meets an agent.
    reads: Sequence[pointer.Tokens] | None = None
    group_rule: GroupRule | None = None

    def __init__(self, settings: Source) -> None:
        settings.fields()

    def on_record(self, step: AgentStep, memory: Any) -> None:
        raise NotImplementedError

    def on_timer(self, step: AgentStep, memory: Any) -> None:
        """Called when any of the agent's timers is due, and only while the worker is caught up."""

    def due_us(self, step: AgentStep, memory: Any) -> int:
        return NEVER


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
    def stamp(self) -> int:
        """A number above zero that tells this set from others."""
        return int(digest([sorted(self.by_key), self.gap_grace_us])[:15], 16) + 1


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
