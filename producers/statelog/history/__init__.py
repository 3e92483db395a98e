"""Reading the log from a statelog server."""

from statelog.history.client import History
from statelog.history.comparing import RunComparison
from statelog.history.fleet import Fleet
from statelog.history.results import Change, Field, LogEntry, Operation, StoredAlert
from statelog_schemas.api.lag import Lag

__all__ = [
    "Change",
    "Field",
    "Fleet",
    "History",
    "Lag",
    "LogEntry",
    "Operation",
    "RunComparison",
    "StoredAlert",
]
