"""One partition that a worker owns: both stages, and how far each has read."""

import time
from collections.abc import Sequence
from typing import Any

from statelog_processors.core.agent_stage import AgentStage
from statelog_processors.core.group_stage import GroupStage
from statelog_processors.core.guard import RuleGuard
from statelog_processors.core.rule import RuleSet
from statelog_processors.core.stage import SNAPSHOTS, Table
from statelog_schemas.errors import InvalidInput, UnreadableRecord
from statelog_schemas.limits import RECORD_BYTES_MAX
from statelog_schemas.messages.dead_letters import DeadLetter
from statelog_schemas.messages.summaries import ERASURE, decode_summary
from statelog_schemas.record import decode_record

_KEY_BYTES_MAX = 64 * 1024
# Slow rules can make one fetch take minutes, so the worker gets a turn after this long.
FEED_SECONDS_MAX = 1.0


class Partition:
    """Its lists have an item for each stage: SNAPSHOTS reads the mutations, and GROUPS the summaries."""

    def __init__(
        self, number: int, offsets: list[int], rules: RuleSet, table: Table, guard: RuleGuard
    ) -> None:
        self.number = number
        self.agents = AgentStage(rules, table, guard, number)
        self.groups = GroupStage(rules, table, guard)
        self.stages = self.agents, self.groups
        self.next_offsets = list(offsets)
        self.committed = list(offsets)
        self.arrivals_us = [0, 0]
        # The least that the snapshot changelog's end can be, unless the topic was made anew.
        self.changelog_end = 0
        self.dead_letters: list[DeadLetter] = []

    def feed(self, stage: int, messages: Sequence[Any]) -> bool:
        """Take messages with Kafka's fields, and pass over those seen before.

        False if it stopped early: call it again with the same messages.
        """
        start, last = self.next_offsets[stage], messages[-1]
        if last.offset < start:
            return True
        if messages[0].offset < start:
            messages = [message for message in messages if message.offset >= start]
        if stage == SNAPSHOTS:
            reached = self._fold(messages)
        else:
            self._summarize(messages)
            reached = last
        self.next_offsets[stage] = reached.offset + 1
        self.arrivals_us[stage] = reached.timestamp * 1000
        return reached is last

    def _fold(self, messages: Sequence[Any]) -> Any:
        """Returns the last message that it took."""
        process, deadline = self.agents.process, time.monotonic() + FEED_SECONDS_MAX
        for message in messages:
            try:
                record = decode_record(message.value or b"")
            except UnreadableRecord as error:
                self._reject(message, error)
                continue
            if record.kind != "erase":
                process(record, message.offset, message.timestamp * 1000)
            elif record.agent_id not in self.agents.erased:
                # Any agent can write to this topic. The server reads the letter, and repeats a real order.
                self._reject(message, InvalidInput("Only the server can order an erasure."))
            if time.monotonic() > deadline:
                return message
        return messages[-1]

    def _summarize(self, messages: Sequence[Any]) -> None:
        for message in messages:
            try:
                summary = decode_summary(message.value or b"")
            except InvalidInput as error:
                self._reject(message, error)
                continue
            if summary.rule == ERASURE:
                for agent_id in summary.erased:
                    self.agents.erase(agent_id)
            else:
                self.groups.process(summary, message.offset, message.timestamp * 1000)

    def _reject(self, message: Any, error: Exception) -> None:
        self.agents.counts["dead_letters"] += 1
        # Cut only past the limit on a record, where the letter itself would be too large to send.
        key, value = (message.key or b"")[:_KEY_BYTES_MAX], (message.value or b"")[:RECORD_BYTES_MAX]
        self.dead_letters.append(
            DeadLetter(
                message.topic, self.number, message.offset, message.timestamp * 1000, str(error), key, value
            )
        )
