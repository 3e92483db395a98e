"""The same scripted agent, built in each of the real frameworks."""

import importlib

from tests.support.frameworks.script import Fail, Say, Script, Use

FRAMEWORKS = ("langgraph", "openai_agents", "pydantic_ai", "google_adk")

__all__ = ["FRAMEWORKS", "Fail", "Say", "Script", "Use", "driver"]


def driver(framework, *arguments, **keywords):
    """See script.Driver. A framework is imported only when it is needed, which takes seconds."""
    return importlib.import_module(f"{__name__}.{framework}").Scripted(*arguments, **keywords)
