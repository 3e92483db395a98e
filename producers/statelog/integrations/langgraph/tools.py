"""The calls of LangChain's tools inside a logged graph: each is guarded, and logged.

A callback could keep a tool from running only by raising, which fails a node that does not handle errors.
To answer in the tool's place, we wrap BaseTool.run() and arun(). Outside a logged graph they do as before.
"""

import copy
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.messages import BaseMessage, ToolMessage
from langchain_core.tools import BaseTool
from langchain_core.utils.pydantic import get_fields
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from statelog.errors import Denied
from statelog.integrations.langgraph.callbacks import Halted
from statelog.integrations.langgraph.messages import outcome_of
from statelog.integrations.langgraph.pools import config_around, warn_if_astray
from statelog.integrations.langgraph.threads import Thread
from statelog.integrations.langgraph.watcher import Watcher
from statelog.integrations.recording import current_run
from statelog.integrations.recording.run_guard import RollbackDue, RunGuard
from statelog_schemas.errors import StatelogError


@cache
def follow_tools() -> None:
    """Once for the process."""
    plain_run, plain_arun = BaseTool.run, BaseTool.arun

    @wraps(plain_run)
    def run(tool: BaseTool, tool_input: Any, *others: Any, **keywords: Any) -> Any:
        if (use := _ToolUse.of(tool, tool_input, keywords)) is None:
            return plain_run(tool, tool_input, *others, **keywords)
        outer = current_run.set(use.run)
        try:
            if not use.is_guarded:
                use.admit()
            return use.returned(plain_run(use.tool_to_run("_run"), tool_input, *others, **keywords))
        except BaseException as error:
            return use.raised(error)
        finally:
            current_run.reset(outer)

    @wraps(plain_arun)
    async def arun(tool: BaseTool, tool_input: Any, *others: Any, **keywords: Any) -> Any:
        if (use := _ToolUse.of(tool, tool_input, keywords)) is None:
            return await plain_arun(tool, tool_input, *others, **keywords)
        outer = current_run.set(use.run)
        try:
            if not use.is_guarded:
                await use.aadmit()
            return use.returned(await plain_arun(use.tool_to_run("_arun"), tool_input, *others, **keywords))
        except BaseException as error:
            return use.raised(error)
        finally:
            current_run.reset(outer)

    BaseTool.run, BaseTool.arun = run, arun  # type: ignore[method-assign, assignment]


class _ToolUse:
    """One call. `keywords` are those of BaseTool.run()."""

    @classmethod
    def of(cls, tool: BaseTool, given: Any, keywords: dict[str, Any]) -> "_ToolUse | None":
        """None outside a logged graph. A call that brings its own callbacks is still found by its context."""
        around = config_around()
        found: tuple[Any, ...] = (keywords.get("callbacks"), around.get("callbacks"))
        handlers = (each for callbacks in found for each in getattr(callbacks, "handlers", callbacks) or ())
        if not (watchers := [each for each in handlers if isinstance(each, Watcher)]):
            warn_if_astray(tool.name)
            return None
        watcher = max(watchers, key=lambda each: each.serial)
        thread = watcher.thread_at({**(around.get("metadata") or {}), **(keywords.get("metadata") or {})})
        return cls(tool, given, keywords, thread, watcher.guard_of(thread))

    def __init__(
        self, tool: BaseTool, given: Any, keywords: dict[str, Any], thread: Thread, guard: RunGuard
    ) -> None:
        self._tool, self._given, self._thread, self._guard = tool, given, thread, guard
        self.run, self.is_guarded = thread.run, guard.is_guarded(tool.name)
        self._config, self._given_id = keywords.get("config"), keywords.get("tool_call_id")
        self._refusal: StatelogError | None = None
        call_id, arguments = self._given_id, None
        with self.run.harmless():
            arguments = _from_the_model(tool, given)
            # A node may pass on only the arguments of a model's request, and make the message itself.
            call_id = call_id or thread.calls.id_of_request(tool.name, given)
        self._call = self.run.plan_tool(tool.name, call_id or "", arguments)

    def admit(self, arguments: Callable[[], Any] | None = None) -> None:
        try:
            self._guard.admit(self._call, arguments)
        except StatelogError as refusal:
            self._refusal = refusal
            raise

    async def aadmit(self, arguments: Callable[[], Any] | None = None) -> None:
        try:
            await self._guard.aadmit(self._call, arguments)
        except StatelogError as refusal:
            self._refusal = refusal
            raise

    def tool_to_run(self, method: str) -> BaseTool:
        """For a guarded tool, a stand-in that has the call judged once its arguments are validated."""
        if not self.is_guarded:
            return self._tool
        plain = getattr(self._tool, method)

        def judged(*values: Any, **named: Any) -> Any:
            self.admit(partial(self._validated, values, named))
            return plain(*values, **named)

        async def ajudged(*values: Any, **named: Any) -> Any:
            await self.aadmit(partial(self._validated, values, named))
            return await plain(*values, **named)

        stand_in = copy.copy(self._tool)
        vars(stand_in)[method] = wraps(plain)(judged if method == "_run" else ajudged)
        return stand_in

    def returned(self, output: Any) -> Any:
        with self.run.harmless():
            result = _result_in(output)
            self._call.id = self._call.id or (result.tool_call_id if result else "")
            self._end(*(outcome_of(result) if result else (output, None)))
        return output

    def raised(self, error: BaseException) -> Any:
        """Returns the result that stands for a refusal, or raises.

        A stop, too, is the call's error at first. That way the step keeps the results of calls beside this
        one, and leaves no call without its result. The next guard ends the run.
        """
        # A tool that asks a person runs again from its start, as the same call.
        if isinstance(error, GraphBubbleUp):
            raise error
        halt = self._guard.halt if isinstance(error, Exception | Halted) else None
        refusal = self._refusal or halt
        with self.run.harmless():
            self._end(None, refusal or error)
        if refusal is None:
            raise error
        if self._call.id and not isinstance(halt, RollbackDue):
            if not self._given_id:
                return str(refusal)
            return ToolMessage(
                str(refusal), tool_call_id=self._given_id, name=self._tool.name, status="error"
            )
        raise refusal if isinstance(refusal, Denied) else Halted(str(refusal))

    def _end(self, output: Any, error: str | BaseException | None) -> None:
        self._thread.calls.ended[self._call.id or self._call.name] += 1
        self.run.end(self._call, output, error)

    def _validated(self, values: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if values:  # A tool that takes one text gets it as it was given.
            return _from_the_model(self._tool, self._given)
        own = {name: each for name, each in named.items() if not self._is_from_langchain(each)}
        return _from_the_model(self._tool, own)

    def _is_from_langchain(self, argument: Any) -> bool:
        return isinstance(argument, BaseRunManager) or (argument is not None and argument is self._config)


def _from_the_model(tool: BaseTool, arguments: Any) -> Any:
    """Without those that LangGraph injects, such as the state."""
    if not isinstance(arguments, dict):
        return arguments
    if without_injected := getattr(tool, "_filter_injected_args", None):
        return without_injected(arguments)
    if isinstance(shown := tool.tool_call_schema, dict):
        return arguments
    injected = get_fields(tool.get_input_schema()).keys() - get_fields(shown).keys()
    return {name: value for name, value in arguments.items() if name not in injected}


def _result_in(output: Any) -> ToolMessage | None:
    """A tool may also return a command, whose update holds its message."""
    if isinstance(output, Command) and isinstance(output.update, dict):
        lists = (each for each in output.update.values() if isinstance(each, list) and each)
        output = next((each[-1] for each in lists if isinstance(each[-1], BaseMessage)), None)
    return output if isinstance(output, ToolMessage) else None
