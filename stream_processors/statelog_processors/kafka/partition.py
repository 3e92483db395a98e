"""One partition that a worker owns: both stages, and how far each has read."""

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from statelog_infra.assembler import Assembler, Bookmark
from statelog_processors.core.agent_stage import AgentStage
from statelog_processors.core.group_stage import GroupStage
from statelog_processors.core.guard import RuleGuard
from statelog_processors.core.rule import RuleSet
from statelog_processors.core.stage import GROUPS, SNAPSHOTS, Table
from statelog_schemas.errors import InvalidInput, UnreadableRecord
from statelog_schemas.limits import RECORD_BYTES_MAX
from statelog_schemas.messages.dead_letters import DeadLetter
from statelog_schemas.messages.parts import is_part
from statelog_schemas.messages.summaries import ERASURE, decode_summary
from statelog_schemas.record import Record, decode_record
from statelog_schemas.teams import team_key_in

T = TypeVar("T")

_KEY_BYTES_MAX = 64 * 1024
# Slow rules can make one fetch take minutes, so the worker gets a turn after this long.
FEED_SECONDS_MAX = 1.0


class Partition:
    """Its lists have an item for each stage: SNAPSHOTS reads the mutations, and GROUPS the summaries."""

    def __init__(
        self, number: int, bookmarks: list[Bookmark], rules: RuleSet, table: Table, guard: RuleGuard
    ) -> None:
        self.number = number
        self.agents = AgentStage(rules, table, guard, number)
        self.groups = GroupStage(rules, table, guard)
        self.stages = self.agents, self.groups
        self.next_offsets = [each.parts_from for each in bookmarks]
        self.committed = list(bookmarks)
        self.arrivals_us = [0, 0]
        # The least that the snapshot changelog's end can be, unless the topic was made anew.
        self.changelog_end = 0
        self._assemblers = [Assembler(each.offset) for each in bookmarks]
        # The topic that was last fed, and when, by the monotonic clock.
        self._fed = [("", 0.0), ("", 0.0)]
        self._dead_letters: list[DeadLetter] = []

    def feed(self, stage: int, messages: Sequence[Any]) -> bool:
        """Take messages with Kafka's fields, and pass over those seen before.

        False if it stopped early: call it again with the same messages.
        """
        start, last, done = self.next_offsets[stage], messages[-1], self.committed[stage].offset
        if last.offset < start:
            return True
        if messages[0].offset < max(start, done):
            # Before the committed offset, only parts are wanted.
            messages = [
                each
                for each in messages
                if each.offset >= start and (each.offset >= done or is_part(each.value or b""))
            ]
        reached = (self._fold(messages) if stage == SNAPSHOTS else self._summarize(messages)) or last
        self.next_offsets[stage] = reached.offset + 1
        self.arrivals_us[stage] = reached.timestamp * 1000
        self._fed[stage] = reached.topic, time.monotonic()
        self._assemblers[stage].advance(reached.offset, reached.timestamp)
        return reached is last

    def note_quiet(self, stage: int) -> None:
        """Say that a stage has read all there is, so that parts which are missing can be reported."""
        quiet_ms = int((time.monotonic() - self._fed[stage][1]) * 1000)
        self._assemblers[stage].report_overdue(self.arrivals_us[stage] // 1000 + quiet_ms)

    def bookmark(self, stage: int, offset: int) -> Bookmark:
        """What to commit for a stage that needs no message before `offset` again."""
        if offset <= self.committed[stage].offset:
            return self.committed[stage]
        return self._assemblers[stage].bookmark(offset, self.arrivals_us[stage] // 1000)

    def take_dead_letters(self) -> list[DeadLetter]:
        for assembler, (topic, _) in zip(self._assemblers, self._fed, strict=True):
            for broken in assembler.take_broken():
                self._add_letter(topic, *broken)
        letters, self._dead_letters = self._dead_letters, []
        return letters

    def close(self) -> None:
        for assembler in self._assemblers:
            assembler.close()

    def _fold(self, messages: Sequence[Any]) -> Any:
        """Returns the last message that it took, if it ran out of time."""
        process, deadline = self.agents.process, time.monotonic() + FEED_SECONDS_MAX
        for message in messages:
            try:
                record: Record | None = decode_record(message.value or b"")
            except UnreadableRecord:
                # Looking for parts only now costs the other records nothing.
                record = self._decode(SNAPSHOTS, message, decode_record)
            if record is None:
                continue
            if record.kind != "erase":
                record.team = team_key_in(message.headers or ())
                process(record, message.offset, message.timestamp * 1000)
            elif record.agent_id not in self.agents.erased:
                # Any agent can write to this topic. The server reads the letter, and repeats a real order.
                self._reject(message, message.value, "Only the server can order an erasure.")
            if time.monotonic() > deadline:
                return message
        return None

    def _summarize(self, messages: Sequence[Any]) -> Any:
        for message in messages:
            if (summary := self._decode(GROUPS, message, decode_summary)) is None:
                continue
            if summary.rule == ERASURE:
                for agent_id in summary.erased:
                    self.agents.erase(agent_id)
            else:
                self.groups.process(summary, message.offset, message.timestamp * 1000)

    def _decode(self, stage: int, message: Any, decode: Callable[[bytes], T]) -> T | None:
        """None for a dead letter, and for a part that does not complete its message."""
        value = message.value or b""
        if is_part(value):
            value = self._assemblers[stage].add(message.offset, message.timestamp, message.key, value)
        try:
            return None if value is None else decode(value)
        except InvalidInput as error:
            self._reject(message, value, str(error))
            return None

    def _reject(self, message: Any, value: bytes, reason: str) -> None:
        self._add_letter(message.topic, message.offset, message.timestamp, reason, message.key or b"", value)

    def _add_letter(
        self, topic: str, offset: int, time_ms: int, reason: str, key: bytes, value: bytes
    ) -> None:
        self.agents.counts["dead_letters"] += 1
        # Cut only past the limit on a record, where the letter itself would be too large to send.
        key, value = key[:_KEY_BYTES_MAX], value[:RECORD_BYTES_MAX]
        self._dead_letters.append(DeadLetter(topic, self.number, offset, time_ms * 1000, reason, key, value))
