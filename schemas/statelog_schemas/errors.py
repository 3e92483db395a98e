"""The errors that cross package and process boundaries."""

from typing import Any


class StatelogError(Exception):
    """The base of every error that statelog raises. Keyword facts become attributes."""

    def __init__(self, message: str, **facts: Any) -> None:
        super().__init__(message)
        self.facts = facts

    def __getattr__(self, name: str) -> Any:
        try:
            return self.__dict__["facts"][name]
        except KeyError:
            raise AttributeError(name) from None


class InvalidInput(StatelogError, ValueError):
    """The input will never work as it is."""


class UnsupportedValue(InvalidInput, TypeError):
    """A value has no logged form. `path` says where it is."""


class LimitExceeded(InvalidInput):
    """A state or a record is too large, or nested too deeply."""


class PatchError(InvalidInput):
    """A pointer is malformed, or an operation does not fit the state."""


class UnreadableRecord(InvalidInput):
    """The bytes are not a record. In a batch, `index` says which one."""


class NotFound(StatelogError, LookupError):
    """The log does not hold what was asked for."""


class UnknownAgent(NotFound):
    """No record of this agent is stored."""


class UnknownVersion(NotFound):
    """The agent is known, but has no such version, time or checkpoint."""


class BrokenChain(StatelogError):
    """Records do not add up to a state.

    `agent_id` and `version` name the first bad record, and `problem` is one of "gap", "hash",
    "link", "op" and "anchor".
    """


class Conflict(StatelogError):
    """The request was based on something that has changed since."""


class LeaseLost(Conflict):
    """The agent's lease has passed to another writer, so the change was not logged."""


class NotAllowed(StatelogError):
    """The token is missing, wrong or too weak."""


class Unavailable(StatelogError):
    """A service cannot answer now. The same call may work later."""


class SetupError(StatelogError):
    """Something on this machine needs the operator: a missing program, a taken port, a wrong topic."""


# The errors that an HTTP response can name. Another package's subclass goes by its base here.
BY_CODE: dict[str, type[StatelogError]] = {
    name: kind
    for name, kind in globals().items()
    if isinstance(kind, type) and issubclass(kind, StatelogError)
}
