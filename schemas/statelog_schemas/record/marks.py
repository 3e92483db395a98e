"""What a record's `ext` says of its run, of its agent's family, and of anything that could not be logged."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.cause import error_text
from statelog_schemas.record.masking import Masker

# On each record of a run, its id.
RUN = "statelog.run"
# On the records at which a run starts, waits, goes on and ends.
RUN_STATUS = "statelog.run_status"
RUN_ERROR = "statelog.run_error"
# On each record of a spawned agent: the first agent of its family, and how many spawns lie between them.
FAMILY = "statelog.family"
DEPTH = "statelog.depth"
# Why something that happened before this record is missing from the log.
UNLOGGED = "statelog.unlogged"
# On a record whose calls wait for a verdict before they run: a random id, by which the agent asks for it.
PROPOSAL = "statelog.proposal"

RunStatus = Literal["running", "waiting", "succeeded", "failed", "stopped"]
RUN_STATUSES = get_args(RunStatus)
RUN_ERROR_LENGTH_MAX = 8000


@dataclass(frozen=True, slots=True)
class RunMark:
    """The run that a record belongs to. It has a `status` only where that changes."""

    id: str
    status: RunStatus | None = None
    error: str | BaseException | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.id, str) and self.id):
            raise InvalidInput(f"A run's id is a string that is not empty, not {self.id!r}.")
        if self.status not in (None, *RUN_STATUSES):
            raise InvalidInput(f"A run's status is one of {', '.join(RUN_STATUSES)}, not {self.status!r}.")

    def as_ext(self, masker: Masker) -> dict[str, str]:
        error = error_text(self.error, masker)[:RUN_ERROR_LENGTH_MAX]
        ext = {RUN: self.id, RUN_STATUS: self.status, RUN_ERROR: error}
        return {name: text for name, text in ext.items() if text}


def run_of(ext: Mapping[str, str]) -> RunMark | None:
    if not (run_id := ext.get(RUN)):
        return None
    status = next((each for each in RUN_STATUSES if each == ext.get(RUN_STATUS)), None)
    return RunMark(run_id, status, ext.get(RUN_ERROR))


class Family(NamedTuple):
    """An agent's place among those that one agent has spawned, however indirectly. That one has depth 0."""

    root: str
    depth: int = 0

    @classmethod
    def of(cls, agent_id: str, ext: Mapping[str, str]) -> "Family":
        if not (root := ext.get(FAMILY)):
            return cls(agent_id)
        depth = ext.get(DEPTH, "")
        return cls(root, max(1, int(depth)) if depth.isascii() and depth.isdigit() and len(depth) < 10 else 1)

    def of_child(self) -> "Family":
        return Family(self.root, self.depth + 1)

    def as_ext(self) -> dict[str, str]:
        return {FAMILY: self.root, DEPTH: str(self.depth)} if self.depth else {}
