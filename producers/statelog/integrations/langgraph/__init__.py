"""Logging a LangGraph graph: `logged(graph, log)`, or from within its checkpointer with `LoggedSaver`."""

from statelog.integrations.recording import require

require("langgraph", "langgraph")

from statelog.integrations.langgraph.graph import logged  # noqa: E402
from statelog.integrations.langgraph.saver import LoggedSaver  # noqa: E402

__all__ = ["LoggedSaver", "logged"]
