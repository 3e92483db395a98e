"""What led to a change. The server builds records from the same classes."""

from statelog_schemas.record.cause import Cause, Causes, Usage, stored_cause

__all__ = ["Cause", "Causes", "Usage", "stored_cause"]
