"""The journal as a queue: which records go next, and how far shipping has come."""

from collections.abc import Sequence
from typing import NamedTuple

from statelog._delivery import salvage
from statelog._delivery.database import PAGE_BYTES, retried
from statelog._delivery.journal import Journal, JournalRow, Rejection
from statelog._delivery.tables import DELIVERED, LAST_SEQ

_COLUMNS = "seq, agent_id, version, kind, anchored, message"
_RESENT = f"SELECT {_COLUMNS} FROM resend CROSS JOIN records USING (seq) ORDER BY place LIMIT ?"
_UNSENT = f"SELECT {_COLUMNS} FROM records WHERE seq > (SELECT delivered FROM progress) ORDER BY seq LIMIT ?"
# A longer record may go on in a page of its own, where SQLite would not notice damage.
_UNCHECKED_BYTES_MAX = PAGE_BYTES * 3 // 4


class Progress(NamedTuple):
    """The seqs of the last record sent and of the last one written, and how many are to be sent again."""

    sent: int
    written: int
    to_resend: int
    generation: int

    @property
    def pending(self) -> int:
        return self.written - self.sent + self.to_resend


class Outgoing:
    def __init__(self, journal: Journal) -> None:
        self._database = journal.database

    def progress(self) -> Progress:
        """If the folder was deleted with records still to ship, this brings it back."""
        with self._database.lock:
            if (progress := self._progress()).pending:
                self._database.renew_if_possible()
            return progress if progress.generation == self._database.generation else self._progress()

    @retried
    def next_batch(self, records_max: int, bytes_max: int) -> list[JournalRow]:
        """What the server has lost, or else the oldest records not yet sent. A very large one comes alone."""
        with self._database.lock:
            if not (batch := self._read(_RESENT, records_max, bytes_max)):
                batch = self._read(_UNSENT, records_max, bytes_max)
                if batch and batch[-1].seq > self._progress().sent + len(batch):
                    raise self._database.damaged("records are missing from it")
            return batch

    def next_rejected(self, after_seq: int) -> list[JournalRow]:
        query = f"SELECT {_COLUMNS} FROM records WHERE seq = (SELECT min(seq) FROM rejected WHERE seq > ?)"
        return [JournalRow._make(row) for row in self._database.rows(query, after_seq)]

    def mark_sent(self, rows: Sequence[JournalRow], generation: int, rejection: str | None = None) -> bool:
        """False if the rows came from a file that has since been replaced. They will then be sent again."""
        with self._database.transaction() as connection:
            if generation != self._database.generation:
                return False
            connection.execute("UPDATE progress SET delivered = max(delivered, ?)", (rows[-1].seq,))
            for table in ("rejected", "resend"):
                if connection.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchall():
                    connection.executemany(f"DELETE FROM {table} WHERE seq = ?", (row[:1] for row in rows))
            if rejection is not None:
                connection.execute("INSERT INTO rejected VALUES (?, ?)", (rows[0].seq, rejection))
        return True

    @retried
    def send_again(self, agent_id: str, first: int) -> int:
        """Queue an agent's delivered records from a version on, and return how many they are."""
        with self._database.transaction() as connection:
            return connection.execute(
                "INSERT INTO resend (seq) SELECT seq FROM records "
                f"WHERE agent_id = ? AND version >= ? AND {DELIVERED} ORDER BY version",
                (agent_id, first),
            ).rowcount

    def rejections(self) -> list[Rejection]:
        query = "SELECT agent_id, version, reason FROM rejected CROSS JOIN records USING (seq) ORDER BY seq"
        return [Rejection._make(row) for row in self._database.rows(query)]

    def _progress(self) -> Progress:
        resend = "SELECT count() FROM resend CROSS JOIN records USING (seq)"
        [found] = self._database.rows(f"SELECT delivered, {LAST_SEQ}, ({resend}) FROM progress")
        return Progress._make((*found, self._database.generation))

    def _read(self, query: str, records_max: int, bytes_max: int) -> list[JournalRow]:
        batch: list[JournalRow] = []
        with self._database.reading() as connection:
            cursor = connection.execute(query, (records_max,))
            for row in map(JournalRow._make, cursor):
                bytes_max -= len(row.message)
                if batch and bytes_max < 0:
                    break
                batch.append(row)
            cursor.close()
        if any(
            len(row.message) > _UNCHECKED_BYTES_MAX and not salvage.is_sound(row.message) for row in batch
        ):
            raise self._database.damaged("a record does not match its hash")
        return batch


class Backlog:
    """The records that the journal has yet to ship at this moment, to be watched as they go."""

    def __init__(self, outgoing: Outgoing) -> None:
        self._outgoing, self._start = outgoing, outgoing.progress()

    def left(self) -> int:
        now = self._outgoing.progress()
        if now.generation != self._start.generation:
            self._start = now
        return max(0, self._start.written - now.sent) + now.to_resend

    def is_shipped(self) -> bool:
        return not self.left()
