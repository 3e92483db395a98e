"""Reading the log from a statelog server."""

from statelog.history.client import History
from statelog.history.results import Change, Field, LogEntry, Operation, StoredAlert

__all__ = ["Change", "Field", "History", "LogEntry", "Operation", "StoredAlert"]
