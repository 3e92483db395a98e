"""What led to a change. The server builds records from the same class."""

from statelog_schemas.record.cause import Cause, stored_cause

__all__ = ["Cause", "stored_cause"]
