"""Imports and calls the function of a `python` rule. It runs in a child process."""

import importlib
import inspect
import sys
from contextlib import suppress
from typing import Any

from statelog_schemas.errors import InvalidInput
from statelog_schemas.state import values
from statelog_schemas.state.jsontext import Json


class PythonCheck:
    """Making one raises if the function cannot be imported, or could never be called."""

    def __init__(self, folder: str, module: str, name: str) -> None:
        # Last, so that a file beside the rules cannot take the place of an installed module.
        if folder not in sys.path:
            sys.path.append(folder)
        importlib.invalidate_caches()
        self._function = function = getattr(importlib.import_module(module), name)
        if not callable(function):
            raise InvalidInput("it is not a function")
        if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
            raise InvalidInput("it must be a plain function, without async or yield")
        try:
            with suppress(ValueError):  # Some built-in functions have no signature.
                inspect.signature(function, follow_wrapped=False).bind(None, None, None)
        except TypeError:
            raise InvalidInput("it must take the arguments (state, previous, mutation)") from None

    def __call__(self, state: Json, previous: Json, mutation: dict[str, Any]) -> str | None:
        problem = self._function(values.decode(state), values.decode(previous), mutation)
        if problem is None:
            return None
        if not isinstance(problem, str):
            raise InvalidInput(f"the function returned {type(problem).__name__}, not a sentence or None")
        return problem.encode(errors="replace").decode() or "The function returned an empty sentence."
