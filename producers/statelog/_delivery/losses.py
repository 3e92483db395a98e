"""Records that will never reach the log from this journal: noting them, and telling the program.

They are noted in the journal, because the process that finds a loss may not be the one that wrote.
"""

import logging
from collections.abc import Mapping
from typing import Literal, NamedTuple

from statelog._delivery import tables
from statelog._delivery.database import Database, retried

_ERASED = "The agent was erased or has expired, and its id takes no more records."
_GAP = (
    "The server lacks them, perhaps after a restore, and this journal no longer has them. "
    "Unless another journal does, they stay a gap."
)
_COLUMNS = "kind, agent_id, first, last, reason"

logger = logging.getLogger("statelog")


class Loss(NamedTuple):
    """The versions from `first` to `last` of an agent. All three are None if they could not be read."""

    # The journal was damaged, the server lost what the journal no longer has, or the agent was erased.
    kind: Literal["damaged", "gap", "erased"]
    agent_id: str | None
    first: int | None
    last: int | None
    reason: str

    def __str__(self) -> str:
        if self.agent_id is None:
            return f"An unknown number of records may be lost. {self.reason}"
        versions = self.first if self.first == self.last else f"{self.first} to {self.last}"
        return f"Records of agent {self.agent_id!r} are lost: version {versions}. {self.reason}"


class Losses:
    """Thread-safe."""

    def __init__(self, database: Database) -> None:
        self._database = database
        [(last_id,)] = database.rows("SELECT coalesce(max(id), 0) FROM losses")
        # Later ids are of losses that were found since this Log began to open.
        self._opened_id = self._logged_id = self._told_id = min(database.loss_ids, default=last_id + 1) - 1
        self._erased_logged: set[str | None] = set()

    def all(self) -> list[Loss]:
        return self._select("1")

    def since_opening(self) -> list[Loss]:
        return self._select("id > ?", self._opened_id)

    def covering(self, agent_id: str, version: int) -> Loss | None:
        where = "id > ? AND agent_id = ? AND ? BETWEEN first AND last"
        return next(iter(self._select(where, self._opened_id, agent_id, version)), None)

    def damaged_after(self, agent_id: str, version: int) -> bool:
        return bool(self._select("kind = 'damaged' AND agent_id = ? AND last > ?", agent_id, version))

    def log_new(self) -> None:
        with self._database.lock:
            found = self._database.rows(f"SELECT id, {_COLUMNS} FROM losses WHERE id > ?", self._logged_id)
            self._logged_id = max([self._logged_id, *(row[0] for row in found)])
        for loss in (Loss._make(row[1:]) for row in found):
            # An erased agent that goes on writing loses more with each batch.
            is_repeat = loss.kind == "erased" and loss.agent_id in self._erased_logged
            if loss.kind == "erased":
                self._erased_logged.add(loss.agent_id)
            logger.log(logging.DEBUG if is_repeat else logging.ERROR, "%s", loss)

    def take_news(self) -> bool:
        """Whether anything was lost since the last call."""
        self.log_new()
        told, self._told_id = self._told_id, self._logged_id
        return told != self._told_id

    @retried
    def note_erased(self, versions: Mapping[str, tuple[int, int]]) -> None:
        """The first and last version of each agent that were written in vain. An agent keeps one entry."""
        with self._database.transaction() as connection:
            for agent_id, (first, last) in versions.items():
                own = "FROM losses WHERE kind = 'erased' AND agent_id = ?"
                for earlier in connection.execute(f"SELECT first, last {own}", (agent_id,)).fetchall():
                    first, last = min(first, earlier[0]), max(last, earlier[1])
                added = tables.note_loss(connection, "erased", agent_id, (first, last), _ERASED)
                connection.execute(f"DELETE {own} AND id != ?", (agent_id, added))

    @retried
    def note_gap(self, agent_id: str, first: int, last: int) -> None:
        """Does nothing if the loss of these versions is known."""
        with self._database.transaction() as connection:
            if not self._select("agent_id = ? AND first <= ? AND last >= ?", agent_id, first, last):
                tables.note_loss(connection, "gap", agent_id, (first, last), _GAP)

    def _select(self, where: str, *parameters: object) -> list[Loss]:
        query = f"SELECT {_COLUMNS} FROM losses WHERE {where} ORDER BY id"
        return [Loss._make(row) for row in self._database.rows(query, *parameters)]
