"""The order in which a worker's work becomes durable, and where it starts again."""

import logging
import time
from collections.abc import Iterator

from statelog_infra.assembler import Bookmark
from statelog_processors.core.stage import GROUPS, MEMORY_BYTES_MAX, SNAPSHOTS, TableRow
from statelog_processors.kafka.changelog import Changelogs
from statelog_processors.kafka.cluster import Cluster, Place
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


class Checkpointer:
    def __init__(
        self,
        settings: KafkaSettings,
        cluster: Cluster,
        output: Output,
        file: TableFile,
        changelogs: Changelogs,
    ) -> None:
        self._cluster, self._output, self._file, self._changelogs = cluster, output, file, changelogs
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

    async def _save(self, partition: Partition, now_us: int, everything: bool) -> list[Bookmark]:
        """Write the unsaved entries, and return the offsets from which a restart could go on."""
        await self._write(partition, self._changelogs.take_repairs(partition.number))
        # An erasure comes among the summaries. One that is read during these steps must be read again.
        summaries_read = partition.next_offsets[GROUPS]
        for rows in self._slices(iter(partition.agents.take_markers())):
            await self._write(partition, rows)
        offsets = []
        for stage in partition.stages:
            keys, needed = stage.plan(now_us, everything)
            offsets.append(min(needed, partition.next_offsets[stage.space]))
            for rows in self._slices(row for key in keys for row in stage.take_rows(key, now_us)):
                await self._output.flush([partition])
                await self._write(partition, rows)
        offsets[GROUPS] = min(offsets[GROUPS], summaries_read)
        if offsets[SNAPSHOTS] and not partition.changelog_end:
            await self._write(partition, [_PLACEHOLDER])
        return [partition.bookmark(stage, offset) for stage, offset in enumerate(offsets)]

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
        limits = [self._cluster.limits[topic] for topic in self.changelog_topics]
        writes = [self._changelogs.plan(number, row, limits[row.space]) for row in rows]
        # A row's last message replaces its earlier ones, so its other parts must be in the log by then.
        await self._send(partition, [(each.row, *side) for each in writes for side in each.sides])
        await self._send(partition, [(each.row, each.row.key.encode(), each.last) for each in writes])
        self._file.write(number, rows)
        await self._send(partition, [(each.row, key, None) for each in writes for key in each.obsolete])

    async def _send(self, partition: Partition, messages: list[tuple[TableRow, bytes, bytes | None]]) -> None:
        """Send messages of rows to their changelogs, and wait until the broker holds them."""
        number, headers = partition.number, self._changelogs.headers
        deliveries = [
            await self._cluster.send(self.changelog_topics[row.space], key, value, number, headers(row))
            for row, key, value in messages
        ]
        for (row, _, _), delivery in zip(messages, deliveries, strict=True):
            offset = (await delivery).offset
            if row.space == SNAPSHOTS:
                if offset < partition.changelog_end:
                    # The changelog is no longer empty, so the next start could not tell that it was lost.
                    await self._commit({number: [Bookmark(0, 0), partition.committed[GROUPS]]})
                    raise self._made_anew()
                partition.changelog_end = offset + 1

    def _made_anew(self) -> SetupError:
        return SetupError(
            f"The topic {self.changelog_topics[SNAPSHOTS]} was made anew while the worker ran: "
            "start the worker again, and it will rebuild the snapshots from the log."
        )

    async def starting_points(self, numbers: list[int]) -> dict[int, tuple[list[Bookmark], int]]:
        """For each partition: the offsets to go on from, checked and committed, and its changelog's end."""
        sources = [(topic, number) for topic in self.sources for number in numbers]
        changelog = self.changelog_topics[SNAPSHOTS]
        bounds = await self._cluster.bounds(sources + [(changelog, number) for number in numbers])
        committed = await self._cluster.committed(sources)

        points = {}
        for number in numbers:
            start, end = bounds[changelog, number]
            is_empty, places = end <= start, [(topic, number) for topic in self.sources]
            if is_empty and (mark := committed[places[SNAPSHOTS]]) and mark.offset:
                self._check_rebuildable(places[SNAPSHOTS], bounds[places[SNAPSHOTS]][0])
                if self._file.partition(number).keys(SNAPSHOTS):
                    raise self._made_anew()
                committed[places[SNAPSHOTS]] = None
            offsets = [_within(each, committed[each], *bounds[each]) for each in places]
            if is_empty and offsets[SNAPSHOTS].offset:
                headers = self._changelogs.headers(_PLACEHOLDER)
                await (await self._cluster.send(changelog, b"", None, number, headers))
            points[number] = offsets, 0 if is_empty else end
        # A rewind must be on record before the first row of a rebuild is.
        await self._commit({number: offsets for number, (offsets, _) in points.items()})
        return points

    def _check_rebuildable(self, source: Place, start: int) -> None:
        topic, number = source
        lost = f"The snapshots of partition {number} are gone from {self.changelog_topics[SNAPSHOTS]}"
        if start:
            raise SetupError(
                f"{lost}, and {topic} no longer holds its first {start:,} records: "
                "restore the topic, or "
                f"delete the consumer group {self._group} to rebuild each agent from its next anchor."
            )
        log.warning("%s. Rebuilding them from the start of %s.", lost, topic)

    async def _commit(self, offsets: dict[int, list[Bookmark]]) -> None:
        wanted = {
            (topic, number): offset
            for number, each in offsets.items()
            for topic, offset in zip(self.sources, each, strict=True)
        }
        if wanted:
            await self._cluster.commit(wanted)


def _within(source: Place, mark: Bookmark | None, start: int, end: int) -> Bookmark:
    """From an offset beyond the log's end, Faust would process nothing and say nothing."""
    if mark is None:
        return Bookmark(start, start)
    if start <= mark.offset <= end:
        return Bookmark(mark.offset, max(start, mark.parts_from))
    why = "were deleted before they were read" if mark.offset < start else "are gone, as in a topic made anew"
    log.warning(
        "Records of %s, partition %d, %s. Going on from offset %d; agents heal at their next anchors.",
        *source, why, start,
    )  # fmt: skip
    return Bookmark(start, start)
