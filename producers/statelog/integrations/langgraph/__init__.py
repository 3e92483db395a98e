"""Logging a LangGraph graph: `builder.compile(checkpointer=LoggedSaver(saver, log))`."""

from importlib.util import find_spec

from statelog_schemas.errors import SetupError

if find_spec("langgraph") is None:
    raise SetupError('LoggedSaver needs the langgraph extra: pip install ".[langgraph]"')

from statelog.integrations.langgraph.saver import LoggedSaver

__all__ = ["LoggedSaver"]
