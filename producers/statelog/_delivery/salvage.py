"""Saving what can still be read of a journal that was damaged, deleted or replaced.

The order is: move the old files into a folder named salvaging-*, copy their records into the new journal,
and rename the folder to damaged-*, where it stays for the user. After a crash in between, whoever opens the
journal next finds the first name and finishes the work. The caller holds the folder's opening lock.
"""

import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from statelog._delivery import tables
from statelog._delivery.locks import inode_of
from statelog._delivery.tables import FILE_NAME
from statelog_schemas.errors import UnreadableRecord
from statelog_schemas.record import MUTATION, decode_record, record_hash

_UNFINISHED, _KEPT = "salvaging-", "damaged-"
# How far to look for records that neither the table nor its index can list.
_UNLISTED_RECORDS_MAX = 1_000_000


class Files(NamedTuple):
    """The inodes of a journal's file and of its write-ahead log."""

    main: int | None
    wal: int | None


def files_in(folder: Path) -> Files:
    return Files(inode_of(folder / FILE_NAME), inode_of(folder / f"{FILE_NAME}-wal"))


def is_sound(message: bytes) -> bool:
    """Whether a record matches its hash. One in a later release's format cannot be checked, and passes."""
    try:
        record = decode_record(message)
    except UnreadableRecord:
        return message[:2] == MUTATION.header[:2] and message[: len(MUTATION.header)] not in MUTATION.released
    return record_hash(record) == record.hash


def set_aside(folder: Path, broken: Files) -> None:
    """Clear the place for a new journal, unless none of the broken files is there any more."""
    there = files_in(folder)
    if there.main != broken.main and (there.wal is None or there.wal != broken.wal):
        return
    # A write-ahead log must never meet another main file than its own.
    companions = [folder / f"{FILE_NAME}-{ending}" for ending in ("wal", "shm")]
    if there != broken:
        for path in companions:
            path.unlink(missing_ok=True)
    if there.main is not None:
        moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        (aside := folder / f"{_UNFINISHED}{moment}-{os.urandom(2).hex()}").mkdir(mode=0o700)
        for path in (folder / FILE_NAME, *companions):
            with suppress(FileNotFoundError):
                path.rename(aside / path.name)


class Salvage:
    """Copies records into the journal `target`. `loss_ids` are the losses that it noted there."""

    def __init__(self, folder: Path, target: sqlite3.Connection) -> None:
        self._folder, self._target = folder, target
        self.loss_ids: list[int] = []
        # The folders in which it has left old files for the user.
        self.kept: list[Path] = []

    def from_connection(self, source: sqlite3.Connection, source_id: str, files: Files) -> None:
        """A connection still reads its files after they were moved or deleted."""
        asides = (each for each in self._unfinished() if inode_of(each / FILE_NAME) == files.main)
        aside = next(asides, None)
        self._copy(source, source_id, aside)
        if aside is not None:
            self.kept.append(aside.rename(_kept_name(aside)))

    def from_files_set_aside(self) -> None:
        for aside in self._unfinished():
            if (file := aside / FILE_NAME).exists():
                with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as source:
                    ids = _Reading(source, "SELECT value FROM facts WHERE name = 'id'").rows
                    self._copy(source, ids[0][0] if ids else aside.name, aside)
            self.kept.append(aside.rename(_kept_name(aside)))

    def _unfinished(self) -> list[Path]:
        return sorted(self._folder.absolute().glob(f"{_UNFINISHED}*"))

    def _copy(self, source: sqlite3.Connection, source_id: str, aside: Path | None) -> None:
        target, contents = self._target, _Contents(source)
        with target:
            target.execute("BEGIN IMMEDIATE")
            for table, marks in (("agents", "?, ?, ?"), ("losses", "?, ?, ?, ?, ?, ?")):
                rows = _Reading(source, f"SELECT * FROM {table}").rows
                target.executemany(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", rows)
            # Each process that had the old file open comes here, and may have added to it since the last.
            taken = tables.fact(target, f"salvaged {source_id}")
            seqs = [seq for seq in contents.seqs if taken is None or seq > int(taken)]
            lost = [seq for seq in seqs if not self._copy_record(contents, seq) and contents.is_owed(seq)]
            last = max([int(taken or 0), *seqs])
            target.execute("REPLACE INTO facts VALUES (?, ?)", (f"salvaged {source_id}", last))
            self._note_losses(contents, lost, taken is None and not contents.is_complete, aside)

    def _copy_record(self, contents: "_Contents", seq: int) -> bool:
        if (columns := contents.record(seq)) is None:
            return False
        query = "SELECT message FROM records WHERE agent_id = ? AND version = ?"
        if present := self._target.execute(query, columns[:2]).fetchone():
            return bool(present[0] == columns[-1])
        self._target.execute(tables.APPEND if contents.is_owed(seq) else tables.ADOPT, columns)
        return True

    def _note_losses(
        self, contents: "_Contents", lost: list[int], maybe_more: bool, aside: Path | None
    ) -> None:
        reason = f"The journal in {self._folder} was damaged or replaced before they were delivered."
        if aside is not None:
            reason += f" Its old file is kept in {_kept_name(aside)}."
        versions = defaultdict(list)
        for agent_id, version in (contents.names[seq] for seq in lost if seq in contents.names):
            versions[agent_id].append(version)
        for agent_id, own in versions.items():
            for run in runs_of(own):
                self.loss_ids.append(tables.note_loss(self._target, "damaged", agent_id, run, reason))
        if maybe_more or any(seq not in contents.names for seq in lost):
            self.loss_ids.append(tables.note_loss(self._target, "damaged", None, None, reason))


def runs_of(numbers: Iterable[int]) -> Iterator[tuple[int, int]]:
    """The first and last of each stretch of consecutive numbers."""
    known = set(numbers)
    firsts, lasts = (sorted(each for each in known if each + step not in known) for step in (-1, 1))
    return zip(firsts, lasts, strict=True)


def _kept_name(aside: Path) -> Path:
    return aside.with_name(_KEPT + aside.name.removeprefix(_UNFINISHED))


class _Reading:
    """The rows that a query gives before it meets damage."""

    def __init__(self, source: sqlite3.Connection, query: str, *parameters: object) -> None:
        self.rows: list[Any] = []
        self.is_complete = False
        with suppress(sqlite3.DatabaseError):
            self.rows.extend(source.execute(query, parameters))
            self.is_complete = True


class _Contents:
    """What an old file holds. The table and its index both list the records, so one may be damaged."""

    def __init__(self, source: sqlite3.Connection) -> None:
        self._source = source
        listings = [
            _Reading(source, f"SELECT seq, agent_id, version FROM records {order}")
            for way in ("ASC", "DESC")
            for order in (f"NOT INDEXED ORDER BY seq {way}", f"ORDER BY agent_id {way}, version {way}")
        ]
        self.names = {seq: (agent_id, version) for each in listings for seq, agent_id, version in each.rows}
        self.is_complete = any(each.is_complete for each in listings)
        # Where it is unknown what was delivered, all is sent again.
        progress = _Reading(source, "SELECT delivered FROM progress").rows
        self._delivered = progress[0][0] if progress else 0
        self._sent_in_vain = {
            seq
            for table in ("rejected", "resend")
            for (seq,) in _Reading(source, f"SELECT seq FROM {table}").rows
        }
        last = min(max(self.names, default=0), self._delivered + len(self.names) + _UNLISTED_RECORDS_MAX)
        self.seqs = sorted({*self.names, *(range(self._delivered + 1, last + 1) if progress else ())})

    def is_owed(self, seq: int) -> bool:
        """Whether the record has yet to be delivered."""
        return seq > self._delivered or seq in self._sent_in_vain

    def record(self, seq: int) -> tuple[Any, ...] | None:
        """Its columns after `seq`, if it can be read and is whole."""
        found = _Reading(self._source, "SELECT * FROM records WHERE seq = ?", seq).rows
        is_whole = found and type(message := found[0][-1]) is bytes and is_sound(message)
        return found[0][1:] if is_whole else None
