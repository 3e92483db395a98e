"""A state mutation log for AI agents. Log writes it, and History reads it."""

import importlib
from typing import TYPE_CHECKING, Any

from statelog import _moved
from statelog._delivery.losses import Loss
from statelog._write.replica import Replica
from statelog.agent import Agent
from statelog.cause import Cause, Usage
from statelog.errors import (
    AgentBusy,
    AgentErased,
    AgentExists,
    Closed,
    Denied,
    InvalidState,
    JournalError,
    JournalFull,
    NotDelivered,
    NothingToUndo,
    Paused,
    ReadOnlyState,
    Stopped,
)
from statelog.log import Log, Status
from statelog.options import Checkpoints, Lease
from statelog_schemas.errors import (
    BrokenChain,
    Conflict,
    InvalidInput,
    LeaseLost,
    LimitExceeded,
    NotAllowed,
    NotFound,
    PatchError,
    SetupError,
    StatelogError,
    Unavailable,
    UnknownAgent,
    UnknownVersion,
    UnreadableRecord,
    UnsupportedValue,
)
from statelog_schemas.record.masking import DEFAULT_SECRETS, Detector, pseudonym
from statelog_schemas.state.patch import apply, diff
from statelog_schemas.state.type_tags import Masked, Opaque, register_codec

if TYPE_CHECKING:
    from statelog.history import History

__all__ = [
    "DEFAULT_SECRETS", "Agent", "AgentBusy", "AgentErased", "AgentExists", "BrokenChain", "Cause",
    "Checkpoints", "Closed", "Conflict", "Denied", "Detector", "History", "InvalidInput", "InvalidState",
    "JournalError", "JournalFull", "Lease", "LeaseLost", "LimitExceeded", "Log", "Loss", "Masked",
    "NotAllowed", "NotDelivered", "NotFound", "NothingToUndo", "Opaque", "PatchError", "Paused",
    "ReadOnlyState", "Replica", "SetupError", "StatelogError", "Status", "Stopped", "Unavailable",
    "UnknownAgent", "UnknownVersion", "UnreadableRecord", "UnsupportedValue", "Usage", "apply", "diff",
    "pseudonym", "register_codec",
]  # fmt: skip

_moved.install()


def __getattr__(name: str) -> Any:
    # An agent that only writes need not wait for the reader's imports.
    if name == "History":
        from statelog.history import History

        return History
    if name in _moved.MODULES:
        return importlib.import_module(f"statelog.{name}")
    raise AttributeError(f"module 'statelog' has no attribute {name!r}")
