"""What an adapter does about its own faults: it warns once of each kind, and tells the server."""

import logging
import threading

from statelog_schemas.errors import StatelogError

logger = logging.getLogger("statelog")


class Faults:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kinds: set[type] = set()
        self._untold, self._untold_count = "", 0

    def warn(self, error: Exception) -> str:
        """Returns the reason to give in the log."""
        level = logging.DEBUG if type(error) in self._kinds else logging.WARNING
        self._kinds.add(type(error))
        is_foreseen = isinstance(error, StatelogError)
        logger.log(level, "A step was not logged. %s", error, exc_info=None if is_foreseen else error)
        # The text of any other error could quote the agent's data, and this may go on another agent's record.
        return str(error) if is_foreseen else f"The adapter failed with {type(error).__name__}."

    def keep(self, agent_id: str, reason: str) -> None:
        """For a loss that could not be logged either. The next record of any agent tells of it."""
        with self._lock:
            self._untold = f"Agent {agent_id!r} lost a record. {reason}"
            self._untold_count += 1

    def untold(self) -> str:
        others = self._untold_count - 1
        return f"{self._untold} So did {others:,} earlier writes." if others > 0 else self._untold

    def told(self, text: str) -> None:
        with self._lock:
            if text == self.untold():
                self._untold, self._untold_count = "", 0
