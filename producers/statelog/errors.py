"""The errors that only the SDK raises."""

from statelog_schemas.errors import Conflict, InvalidInput, StatelogError, Unavailable


class AgentBusy(Conflict):
    """Another Log on the same journal has this agent open, or another writer has kept its lease."""


class AgentExists(Conflict):
    """A new agent was asked for, under an id that has a history."""


class Closed(StatelogError):
    """The agent has ended, or it or its Log was closed."""


class InvalidState(InvalidInput):
    """The state was refused by `validate`, or does not fit its type or schema version."""


class ReadOnlyState(StatelogError, TypeError):
    """A write to `agent.state`."""


class NothingToUndo(StatelogError):
    """There is no change left to undo, or to redo."""


class JournalError(StatelogError):
    """The journal cannot be opened, read or written. The state is unchanged."""


class JournalFull(JournalError):
    """The journal has reached its size limit, or its disk is full. The state is unchanged."""


class NotDelivered(Unavailable):
    """The change is made and journalled, as `version`, but was not acknowledged in time.

    For an exclusive agent it is unknown whether the change was made. The agent is closed: reopen it to see.
    """


class AgentErased(NotDelivered):
    """The record was dropped, as all will be that have this agent's id."""


class Paused(StatelogError):
    """The agent was still paused when guard() ran out of time. `directive` says by whom, and why."""


class Stopped(StatelogError):
    """The agent was ordered to stop. `directive` says by whom, and why."""


class Denied(StatelogError):
    """The call must not be made. `rules` names those that refused it, and is empty if no verdict came."""
