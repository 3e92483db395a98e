"""Reading the log from a statelog server."""

from statelog.history.client import History
from statelog.history.fleet import Fleet
from statelog.history.results import Change, Field, LogEntry, Operation, StoredAlert

__all__ = ["Change", "Field", "Fleet", "History", "LogEntry", "Operation", "StoredAlert"]
