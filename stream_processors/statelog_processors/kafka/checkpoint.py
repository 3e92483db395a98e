"""The order in which a worker's work becomes durable, and where it starts again."""

import asyncio
import logging
import time
from collections.abc import Iterator

from aiokafka import TopicPartition
from aiokafka.errors import BrokerResponseError, CommitFailedError, IllegalStateError

from statelog_processors.core.stage import GROUPS, MEMORY_BYTES_MAX, SNAPSHOTS, TableRow
from statelog_processors.kafka.changelog import Changelogs
from statelog_processors.kafka.internals import Internals
from statelog_processors.kafka.output import Output
from statelog_processors.kafka.partition import Partition
from statelog_processors.table import TableFile
from statelog_schemas.errors import SetupError
from statelog_schemas.topics import KafkaSettings

# Records are processed between slices of a checkpoint, so that a large one delays no alert.
SLICE_ROWS_MAX = 1000
SLICE_BYTES_MAX = 4 * 1024 * 1024
# A deletion of no agent. It keeps the changelog of a partition without agents from looking lost.
_PLACEHOLDER = TableRow(SNAPSHOTS, "", None)

log = logging.getLogger(__name__)


class NotOwner(Exception):
    """The group has moved on, and our partitions may be another worker's."""


class Checkpointer:
    def __init__(
        self,
        settings: KafkaSettings,
        kafka: Internals,
        output: Output,
        file: TableFile,
        changelogs: Changelogs,
    ) -> None:
        self._kafka, self._output, self._file, self._changelogs = kafka, output, file, changelogs
        self._group = settings.consumer_config("workers")["group.id"]
        self.sources = settings.mutations.name, settings.summaries.name
        self.changelog_topics = settings.snapshots.name, settings.groups.name
        # The CPU time that the last checkpoint spent on encoding.
        self.encoding_seconds = 0.0

    async def take(self, partitions: list[Partition], now_us: int, everything: bool = False) -> None:
        """Alerts and summaries, then the changelog, then the offsets.

        A crash between two steps repeats the earlier one, whose readers drop repeats. In any other
        order an entry would skip records whose alerts were never sent.
        """
        self.encoding_seconds = 0.0
        # The broker refuses this commit, which moves nothing, if the partitions are no longer ours.
        await self._commit({each.number: each.committed for each in partitions})
        offsets = {each.number: await self._save(each, now_us, everything) for each in partitions}
        await self._output.flush(partitions)
        if any(offsets[each.number] != each.committed for each in partitions):
            await self._commit(offsets)
        for partition in partitions:
            partition.committed = offsets[partition.number]
            for stage in partition.stages:
                if stage.erasing:
                    self._file.scrub()
                stage.evict(now_us, MEMORY_BYTES_MAX // len(partitions))

    async def _save(self, partition: Partition, now_us: int, everything: bool) -> list[int]:
        """Write the unsaved entries, and return the offsets from which a restart could go on."""
        await self._write(partition, self._changelogs.take_repairs(partition.number))
        offsets = []
        for stage in partition.stages:
            keys, needed = stage.plan(now_us, everything)
            offsets.append(min(needed, partition.next_offsets[stage.space]))
            for rows in self._slices(row for key in keys for row in stage.take_rows(key, now_us)):
                await self._output.flush([partition])
                await self._write(partition, rows)
        if offsets[SNAPSHOTS] and not partition.changelog_end:
            await self._write(partition, [_PLACEHOLDER])
        return offsets

    def _slices(self, rows: Iterator[TableRow]) -> Iterator[list[TableRow]]:
        while True:
            started = time.thread_time()
            taken, size = [], 0
            for row in rows:
                taken.append(row)
                size += len(row.value or b"")
                if len(taken) >= SLICE_ROWS_MAX or size >= SLICE_BYTES_MAX:
                    break
            self.encoding_seconds += time.thread_time() - started
            if not taken:
                return
            yield taken

    async def _write(self, partition: Partition, rows: list[TableRow]) -> None:
        if not rows:
            return
        number = partition.number
        deliveries = [
            await self._output.send(
                self.changelog_topics[row.space],
                row.key.encode(),
                row.value,
                number,
                self._changelogs.headers(row),
            )
            for row in rows
        ]
        for row, delivery in zip(rows, deliveries, strict=True):
            offset = (await delivery).offset
            if row.space == SNAPSHOTS:
                if offset < partition.changelog_end:
                    # The changelog is no longer empty, so the next start could not tell that it was lost.
                    await self._commit({number: [0, partition.committed[GROUPS]]})
                    raise self._made_anew()
                partition.changelog_end = offset + 1
        self._file.write(number, rows)

    def _made_anew(self) -> SetupError:
        return SetupError(
            f"The topic {self.changelog_topics[SNAPSHOTS]} was made anew while the worker ran: "
            "start the worker again, and it will rebuild the snapshots from the log."
        )

    async def starting_points(self, numbers: list[int]) -> dict[int, tuple[list[int], int]]:
        """For each partition: the offsets to go on from, checked and committed, and its changelog's end."""
        consumer, call = self._kafka.consumer, self._kafka.call
        sources = [TopicPartition(topic, number) for topic in self.sources for number in numbers]
        changelogs = [TopicPartition(self.changelog_topics[SNAPSHOTS], number) for number in numbers]
        starts = await call(consumer.beginning_offsets(sources + changelogs))
        ends = await call(consumer.end_offsets(sources + changelogs))
        commits = await asyncio.gather(*(call(consumer.committed(each)) for each in sources))
        committed = dict(zip(sources, commits, strict=True))

        points = {}
        for changelog in changelogs:
            number, is_empty = changelog.partition, ends[changelog] <= starts[changelog]
            places = [TopicPartition(topic, number) for topic in self.sources]
            if is_empty and committed[places[SNAPSHOTS]]:
                self._check_rebuildable(places[SNAPSHOTS], starts[places[SNAPSHOTS]])
                if self._file.partition(number).keys(SNAPSHOTS):
                    raise self._made_anew()
                committed[places[SNAPSHOTS]] = None
            offsets = [_within(each, committed[each], starts[each], ends[each]) for each in places]
            if is_empty and offsets[SNAPSHOTS]:
                headers = self._changelogs.headers(_PLACEHOLDER)
                await (await self._output.send(changelog.topic, b"", None, number, headers))
            points[number] = offsets, 0 if is_empty else ends[changelog]
        # A rewind must be on record before the first row of a rebuild is.
        await self._commit({number: offsets for number, (offsets, _) in points.items()})
        return points

    def _check_rebuildable(self, source: TopicPartition, start: int) -> None:
        lost = (
            f"The snapshots of partition {source.partition} are gone from {self.changelog_topics[SNAPSHOTS]}"
        )
        if start:
            raise SetupError(
                f"{lost}, and {source.topic} no longer holds its first {start:,} records: "
                "restore the topic, or "
                f"delete the consumer group {self._group} to rebuild each agent from its next anchor."
            )
        log.warning("%s. Rebuilding them from the start of %s.", lost, source.topic)

    async def _commit(self, offsets: dict[int, list[int]]) -> None:
        wanted = {
            TopicPartition(topic, number): offset
            for number, each in offsets.items()
            for topic, offset in zip(self.sources, each, strict=True)
        }
        try:
            if wanted:
                await self._kafka.call(self._kafka.consumer.commit(wanted))
        except (CommitFailedError, IllegalStateError) as error:
            raise NotOwner from error
        except BrokerResponseError as error:
            raise SetupError(f"Kafka refused the offsets of the group {self._group}: {error}") from error


def _within(source: TopicPartition, offset: int | None, start: int, end: int) -> int:
    """From an offset beyond the log's end, Faust would process nothing and say nothing."""
    if offset is None or start <= offset <= end:
        return start if offset is None else offset
    why = "were deleted before they were read" if offset < start else "are gone, as in a topic made anew"
    log.warning(
        "Records of %s, partition %d, %s. Going on from offset %d; agents heal at their next anchors.",
        source.topic, source.partition, why, start,
    )  # fmt: skip
    return start
