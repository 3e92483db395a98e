"""The calls of models and tools inside a graph's nodes, as LangChain reports them."""

from collections.abc import Callable
from typing import Any
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler
from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.errors import GraphBubbleUp
from langgraph.types import Command

from statelog.integrations.langgraph.messages import model_of, outcome_of, usage_of
from statelog.integrations.langgraph.threads import Thread
from statelog.integrations.recording import OpenCall, current_run
from statelog.integrations.recording.sequencer import is_in_event_loop

# Takes a callback's metadata, and gives the graph or subgraph that it comes from. None if it is not ours.
FindThread = Callable[[Any], Thread | None]


class CallHandler(BaseCallbackHandler):
    """`on_model` hears of each model call's thread, before the call is logged."""

    run_inline = True

    def __init__(self, find: FindThread, on_model: Callable[[Thread], object]) -> None:
        self._find, self._on_model = find, on_model
        self._open: dict[UUID, tuple[Thread, OpenCall, object]] = {}

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **about: Any) -> None:
        system = [str(each.text) for each in messages[0] if each.type == "system"] if messages else []
        self._begin_model(run_id, about.get("metadata") or {}, "\n\n".join(system))

    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **about: Any) -> None:
        self._begin_model(run_id, about.get("metadata") or {}, "")

    def on_llm_end(self, response: Any, *, run_id: UUID, **_: Any) -> None:
        if found := self._open.pop(run_id, None):
            thread, call, provider = found
            with thread.run.harmless():
                answer = response.generations[0][0]
                if (message := getattr(answer, "message", None)) is None:
                    thread.run.end(call, answer.text)
                    return
                thread.calls.pass_over([message])
                call.name, call.id = model_of(message) or call.name, message.id or ""
                thread.run.end(call, message.content or None, usage=usage_of(message, provider))

    def on_llm_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        if found := self._open.pop(run_id, None):
            found[0].run.end(found[1], error=error)

    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **about: Any) -> None:
        if (thread := self._find(about.get("metadata") or {})) is None:
            return
        with thread.run.harmless():
            arguments = input_str if about.get("inputs") is None else about["inputs"]
            call = thread.run.begin_tool(serialized["name"], about.get("tool_call_id") or "", arguments)
            self._open[run_id] = thread, call, None
        current_run.set(thread.run)
        if not is_in_event_loop():
            thread.run.settle()

    def on_tool_end(self, output: Any, *, run_id: UUID, **_: Any) -> None:
        if found := self._open.pop(run_id, None):
            thread, call, _provider = found
            with thread.run.harmless():
                result = _result_in(output)
                call.id = call.id or (result.tool_call_id if result else "")
                thread.calls.ended[call.id or call.name] += 1
                thread.run.end(call, *(outcome_of(result) if result else (output, None)))

    def on_tool_error(self, error: BaseException, *, run_id: UUID, **_: Any) -> None:
        # A tool that asks a person runs again from its start, as the same call.
        if (found := self._open.pop(run_id, None)) and not isinstance(error, GraphBubbleUp):
            thread, call, _provider = found
            thread.calls.ended[call.id or call.name] += 1
            thread.run.end(call, error=error)

    async def asettle(self, run_id: UUID) -> None:
        if found := self._open.get(run_id):
            await found[0].run.asettle()

    def _begin_model(self, run_id: UUID, metadata: Any, system: str) -> None:
        if thread := self._find(metadata):
            with thread.run.harmless():
                self._on_model(thread)
                call = thread.run.begin_model(str(metadata.get("ls_model_name") or ""), system)
                self._open[run_id] = thread, call, metadata.get("ls_provider")


class ToolBarrier(AsyncCallbackHandler):
    """Holds an async tool back until its call is in the journal. LangChain calls it after a CallHandler."""

    ignore_llm = ignore_chain = ignore_chat_model = ignore_retriever = ignore_retry = True
    ignore_custom_event = run_inline = True

    def __init__(self, handler: CallHandler) -> None:
        self._handler = handler

    @property
    def ignore_agent(self) -> bool:
        """True for a tool in a thread, where the CallHandler waits and we would cost an event loop."""
        return not is_in_event_loop()

    async def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **_: Any) -> None:
        await self._handler.asettle(run_id)


def _result_in(output: Any) -> ToolMessage | None:
    """A tool may also return a command, whose update holds its message."""
    if isinstance(output, Command) and isinstance(output.update, dict):
        lists = (each for each in output.update.values() if isinstance(each, list) and each)
        output = next((each[-1] for each in lists if isinstance(each[-1], BaseMessage)), None)
    return output if isinstance(output, ToolMessage) else None
