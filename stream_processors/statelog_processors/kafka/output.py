"""A worker's alerts, summaries and dead letters. If a send fails, flush() raises, so nothing is committed."""

import asyncio
from collections.abc import Awaitable, Iterable

from statelog_processors.kafka.cluster import Cluster, Delivered
from statelog_processors.kafka.partition import Partition
from statelog_schemas.messages.alerts import encode_alert
from statelog_schemas.messages.dead_letters import encode_dead_letter
from statelog_schemas.messages.parts import encode_part, room, split
from statelog_schemas.messages.summaries import encode_summary
from statelog_schemas.topics import KafkaSettings


class Output:
    def __init__(self, cluster: Cluster, settings: KafkaSettings) -> None:
        self._cluster, self._settings = cluster, settings
        # Summaries must reach their topic in the order in which they were made.
        self._turn = asyncio.Lock()
        self._unconfirmed: list[Awaitable[Delivered]] = []

    async def publish(self, partitions: Iterable[Partition], *, summaries: bool) -> None:
        """Queue the alerts and dead letters that are waiting, and if asked the summaries."""
        settings = self._settings
        async with self._turn:
            messages: list[tuple[str, bytes | None, bytes]] = []
            for partition in partitions:
                alerts = partition.agents.take_alerts() + partition.groups.take_alerts()
                partition.agents.counts["alerts"] += len(alerts)
                messages += [(settings.alerts.name, each.id.encode(), encode_alert(each)) for each in alerts]
                letters = partition.take_dead_letters()
                messages += [(settings.dead_letters.name, None, encode_dead_letter(each)) for each in letters]
                for summary in partition.agents.take_summaries() if summaries else ():
                    messages.append(
                        (settings.summaries.name, summary.group.encode(), encode_summary(summary))
                    )
            for topic, key, value in messages:
                await self._send(topic, key, value)

    async def _send(self, topic: str, key: bytes | None, value: bytes) -> None:
        if len(value) <= room(self._cluster.limits[topic], key):
            self._unconfirmed.append(await self._cluster.send(topic, key, value))
            return
        for part in split(value, key):
            # Without a key, the parts could go to different partitions.
            shared_key = part.digest if key is None else key
            self._unconfirmed.append(await self._cluster.send(topic, shared_key, encode_part(part)))

    async def flush(self, partitions: Iterable[Partition]) -> None:
        """Return once the broker holds all that these partitions have put out."""
        await self.publish(partitions, summaries=True)
        count = len(self._unconfirmed)
        for delivery in self._unconfirmed[:count]:
            await delivery
        del self._unconfirmed[:count]
