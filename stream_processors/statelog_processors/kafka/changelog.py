"""Keeps the local table equal to the changelogs, and the changelogs free of a former owner's writes.

A worker that was frozen may wake and send rows that are older than the new owner's. So each row
carries a revision, recovery keeps the highest, and the owner goes on reading the changelog. Where a
stale row has the last word, it writes its own again, before compaction would keep the wrong one.
"""

import logging
import os
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from statelog_processors.core.erased import ErasedAgents
from statelog_processors.core.stage import GROUPS, SNAPSHOTS, TableRow
from statelog_processors.kafka.split_rows import SplitRows
from statelog_processors.table import TableFile
from statelog_schemas.messages.parts import is_part, own_key

_HEADER = "statelog"
_STAMP = struct.Struct(">8sqqq")

log = logging.getLogger(__name__)


class RowWrite(NamedTuple):
    """The messages that put a row into its changelog, in their order. Most rows have only `last`."""

    row: TableRow
    sides: list[tuple[bytes, bytes]]
    last: bytes | None
    # The side keys of earlier values, to delete.
    obsolete: list[bytes]


class Changelogs:
    def __init__(self, file: TableFile) -> None:
        self._file = file
        self._writer = os.urandom(8)
        # By partition and space: the next offset to read.
        self.read: dict[tuple[int, int], int] = {}
        # By partition: the space and key of each row whose last message is not the right one.
        self._stale: defaultdict[int, set[tuple[int, str]]] = defaultdict(set)
        self._contested: set[int] = set()
        # By partition: the rows of which a last part was read without all the others.
        self._unjoined: defaultdict[int, set[tuple[int, str]]] = defaultdict(set)
        self._split: defaultdict[tuple[int, int], SplitRows] = defaultdict(SplitRows)

    def headers(self, row: TableRow) -> list[tuple[str, bytes]]:
        return [(_HEADER, _STAMP.pack(self._writer, row.revision, row.due_us, row.rules))]

    def plan(self, partition: int, row: TableRow, limit_bytes: int) -> RowWrite:
        return RowWrite(
            row, *self._split[partition, row.space].encode(row.key.encode(), row.value, limit_bytes)
        )

    def restore(self, partition: int, space: int, messages: Sequence[Any]) -> None:
        """Take messages into the table, while the partition is not being processed."""
        table, stale = self._file.partition(partition), self._stale[partition]
        split, rows = self._split[partition, space], dict[str, TableRow]()
        for message in messages:
            key, stamp = _read(message)
            if key is None or stamp is None:
                continue
            value = message.value
            if message.key != own_key(message.key):
                split.note_side(message.key, value)
                split.join(message.offset, message.key, value or b"")
                continue
            if value and is_part(value) and (value := split.join(message.offset, message.key, value)) is None:
                # Compaction takes the parts of a row that was replaced. If it was not, it is lost.
                stale.add((space, key))
                self._unjoined[partition].add((space, key))
                continue
            row = TableRow(space, key, value, *_STAMP.unpack(stamp)[1:])
            known = rows[key].revision if key in rows else table.revision(space, key)
            if row.value is None or row.revision >= known:
                rows[key] = row
                split.note_row(message.key, message.value)
                stale.discard((space, key))
            else:
                stale.add((space, key))
        self._file.write(partition, rows.values())
        self.read[partition, space] = messages[-1].offset + 1

    def finish_restoring(self, partition: int) -> None:
        """Delete what a former owner wrote of an agent after its erasure."""
        self.read.setdefault((partition, SNAPSHOTS), 0)
        table, stale = self._file.partition(partition), self._stale[partition]
        unjoined = self._unjoined.pop(partition, set()) & stale
        if lost := sum(table.revision(space, key) < 0 for space, key in unjoined):
            log.warning(
                "%d rows of partition %d lack parts. Agents heal at their next anchors.", lost, partition
            )
        for space in (SNAPSHOTS, GROUPS):
            untidy = self._split[partition, space].finish_restoring()
            stale.update((space, key.decode(errors="replace")) for key in untidy)
        if markers := ErasedAgents(table):
            erased = [key for key in table.keys(SNAPSHOTS) if key in markers]
            self._file.write(partition, [TableRow(SNAPSHOTS, key, None) for key in erased])
            stale.update((SNAPSHOTS, key) for key in erased)
        self._file.scrub()

    def watch(self, partition: int, space: int, messages: Sequence[Any]) -> None:
        """Note the writes of others, while the partition is ours."""
        for message in messages:
            key, stamp = _read(message)
            if key is not None and stamp is not None and not stamp.startswith(self._writer):
                self._stale[partition].add((space, key))
                self._contested.add(partition)
                if message.key != own_key(message.key):
                    self._split[partition, space].note_side(message.key, message.value)
        self.read[partition, space] = messages[-1].offset + 1

    def take_repairs(self, partition: int) -> list[TableRow]:
        table, rows = self._file.partition(partition), []
        for space, key in self._stale.pop(partition, ()):
            if row := table.row(space, key):
                rows.append(row)
            elif self._split[partition, space].has_sides(key.encode()) or (
                space == SNAPSHOTS and key in ErasedAgents(table)
            ):
                rows.append(TableRow(space, key, None))
        return rows

    def keep_only(self, partitions: set[int]) -> None:
        for partition in {number for number, _ in self.read} - partitions:
            self.forget(partition)

    def forget_contested(self) -> None:
        """Where another wrote, we may be the former owner. Those partitions are recovered from the start."""
        while self._contested:
            self.forget(self._contested.pop())

    def forget(self, partition: int) -> None:
        self._file.drop_partition(partition)
        self._stale.pop(partition, None)
        self._unjoined.pop(partition, None)
        for space in (SNAPSHOTS, GROUPS):
            self._split.pop((partition, space), SplitRows()).finish_restoring()
        self.read = {place: offset for place, offset in self.read.items() if place[0] != partition}


def _read(message: Any) -> tuple[str | None, bytes | None]:
    stamps = (
        value for name, value in message.headers if name == _HEADER and len(value or b"") == _STAMP.size
    )
    return own_key(message.key).decode(errors="replace") if message.key else None, next(stamps, None)
