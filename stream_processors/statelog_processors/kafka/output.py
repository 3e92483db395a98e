"""All that a worker sends but its changelogs. If a send fails, flush() raises, so nothing is committed.

Only verdicts may be dropped, where their topic is missing or forbidden. No verdict allows nothing.
"""

import asyncio
import logging
from collections.abc import Awaitable, Iterable

from aiokafka.errors import TopicAuthorizationFailedError, UnknownTopicOrPartitionError

from statelog_infra.topics import verdicts_missing
from statelog_processors.kafka.cluster import Cluster, Delivered
from statelog_processors.kafka.partition import Partition
from statelog_schemas.messages.alerts import encode_alert
from statelog_schemas.messages.dead_letters import encode_dead_letter
from statelog_schemas.messages.parts import encode_part, room, split
from statelog_schemas.messages.summaries import encode_summary
from statelog_schemas.messages.verdicts import Verdict, encode_verdict
from statelog_schemas.topics import KafkaSettings

_NO_ACCESS = TopicAuthorizationFailedError, UnknownTopicOrPartitionError

log = logging.getLogger(__name__)


class Output:
    def __init__(self, cluster: Cluster, settings: KafkaSettings) -> None:
        self._cluster, self._settings = cluster, settings
        # Summaries must reach their topic in the order in which they were made.
        self._turn = asyncio.Lock()
        self._unconfirmed: list[tuple[str, Awaitable[Delivered]]] = []
        self._warned = ""
        self._forbidden = f"It may not write to {settings.verdicts.name}, or that topic is gone."

    async def publish(self, partitions: Iterable[Partition], *, summaries: bool) -> None:
        """Queue all that is waiting. Without `summaries`, only those of rules that pause or stop."""
        settings = self._settings
        async with self._turn:
            verdicts: list[Verdict] = []
            messages: list[tuple[str, bytes | None, bytes]] = []
            for partition in partitions:
                verdicts += [each.verdict for each in partition.agents.take_verdicts()]
                alerts = partition.agents.take_alerts() + partition.groups.take_alerts()
                partition.agents.counts["alerts"] += len(alerts)
                messages += [(settings.alerts.name, each.id.encode(), encode_alert(each)) for each in alerts]
                letters = partition.take_dead_letters()
                messages += [(settings.dead_letters.name, None, encode_dead_letter(each)) for each in letters]
                for summary in partition.agents.take_summaries(
                    None if summaries else partition.agents.rules.holding
                ):
                    messages.append(
                        (settings.summaries.name, summary.group.encode(), encode_summary(summary))
                    )
            for verdict in verdicts:
                await self._send_verdict(verdict)
            for topic, key, value in messages:
                await self._send(topic, key, value)

    async def _send_verdict(self, verdict: Verdict) -> None:
        topic = self._settings.verdicts.name
        if topic not in self._cluster.limits:
            self._warn(verdicts_missing(self._settings))
            return
        try:
            await self._send(topic, verdict.proposal.encode(), encode_verdict(verdict))
        except _NO_ACCESS:
            self._warn(self._forbidden)

    def _warn(self, reason: str) -> None:
        if reason != self._warned:
            log.error("This worker drops its verdicts. %s", reason)
        self._warned = reason

    async def _send(self, topic: str, key: bytes | None, value: bytes) -> None:
        if len(value) <= room(self._cluster.limits[topic], key):
            self._unconfirmed.append((topic, await self._cluster.send(topic, key, value)))
            return
        for part in split(value, key):
            # Without a key, the parts could go to different partitions.
            shared_key = part.digest if key is None else key
            self._unconfirmed.append((topic, await self._cluster.send(topic, shared_key, encode_part(part))))

    async def flush(self, partitions: Iterable[Partition]) -> None:
        """Return once the broker holds all that these partitions have put out."""
        await self.publish(partitions, summaries=True)
        count = len(self._unconfirmed)
        for topic, delivery in self._unconfirmed[:count]:
            try:
                await delivery
            except _NO_ACCESS:
                if topic != self._settings.verdicts.name:
                    raise
                self._warn(self._forbidden)
        del self._unconfirmed[:count]
