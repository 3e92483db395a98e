"""The calls of models inside a graph's nodes, as LangChain reports them, and waiting inside a callback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.callbacks import AsyncCallbackHandler, BaseCallbackHandler

from statelog.integrations.langgraph.messages import model_of, usage_of
from statelog.integrations.langgraph.threads import Thread
from statelog.integrations.recording import OpenCall
from statelog.integrations.recording.run_guard import RunGuard
from statelog.integrations.recording.sequencer import is_in_event_loop
from statelog_schemas.errors import StatelogError


class Halted(BaseException):
    """Carries a stop out of a graph. It is no Exception, so that no handler, retry or fallback takes it."""


class _Waiter(NamedTuple):
    guard: RunGuard
    # What to do once the guard is passed. It must not raise.
    then: Callable[[], object] | None


class Turnstile(AsyncCallbackHandler):
    """Holds a node or a model back. In an event loop that takes a second handler, which can be awaited.

    LangChain skips it unless somebody has to wait. It must come after the CallHandler, but handlers lose
    their order where LangChain merges them, as for a subgraph. Those that are not inline still come last.
    """

    run_inline = False
    ignore_agent = ignore_retriever = ignore_retry = ignore_custom_event = True

    def __init__(self) -> None:
        self._waiters: dict[UUID, _Waiter] = {}

    @property
    def ignore_chain(self) -> bool:
        return not (self._waiters and is_in_event_loop())

    ignore_llm = ignore_chat_model = ignore_chain

    def hold(self, run_id: UUID, guard: RunGuard, then: Callable[[], object] | None = None) -> None:
        """From the callback for the start of `run_id`. It raises Halted, here or in the next handler."""
        if not guard.is_clear:
            if is_in_event_loop():
                self._waiters[run_id] = _Waiter(guard, then)
                return
            with _as_halted():
                guard.check()
        if then:
            then()

    async def on_chain_start(self, serialized: Any, inputs: Any, *, run_id: UUID, **_: Any) -> None:
        await self._let_pass(run_id)

    async def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **_: Any) -> None:
        await self._let_pass(run_id)

    async def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **_: Any) -> None:
        await self._let_pass(run_id)

    async def _let_pass(self, run_id: UUID) -> None:
        if waiter := self._waiters.pop(run_id, None):
            with _as_halted():
                await waiter.guard.acheck()
            if waiter.then:
                waiter.then()


class CallHandler(BaseCallbackHandler):
    """Guards and logs the calls of models. `turnstile` must be a handler too."""

    run_inline = True

    def __init__(self) -> None:
        self.turnstile = Turnstile()
        self._open: dict[UUID, tuple[Thread, OpenCall, object]] = {}

    def guard_of(self, thread: Thread) -> RunGuard:
        raise NotImplementedError

    def _thread_of(self, metadata: Any) -> Thread | None:
        """The graph or subgraph that a callback comes from. None if it is not ours."""
        raise NotImplementedError

    def _model_called(self, thread: Thread) -> None:
        """Called before the call is logged."""

    def on_chat_model_start(self, serialized: Any, messages: Any, *, run_id: UUID, **about: Any) -> None:
        system = [str(each.text) for each in messages[0] if each.type == "system"] if messages else []
        self._begin_model(run_id, about, "\n\n".join(system))

    def on_llm_start(self, serialized: Any, prompts: Any, *, run_id: UUID, **about: Any) -> None:
        self._begin_model(run_id, about, "")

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

    def _begin_model(self, run_id: UUID, about: dict[str, Any], system: str) -> None:
        metadata = about.get("metadata") or {}
        if (thread := self._thread_of(metadata)) is None:
            return

        def begin() -> None:
            with thread.run.harmless():
                self._model_called(thread)
                call = thread.run.begin_model(str(metadata.get("ls_model_name") or ""), system)
                self._open[run_id] = thread, call, metadata.get("ls_provider")
                thread.run.guard.meet_tools(lambda: _tool_names(about.get("invocation_params") or {}))

        self.turnstile.hold(run_id, self.guard_of(thread), begin)


def _tool_names(parameters: dict[str, Any]) -> Iterator[str]:
    """Of the tools that are bound to a model, in the forms that most providers take."""
    for each in parameters.get("tools") or ():
        if isinstance(each, dict) and isinstance(name := (each.get("function") or each).get("name"), str):
            yield name


@contextmanager
def _as_halted() -> Iterator[None]:
    try:
        yield
    except StatelogError as halt:
        raise Halted(str(halt)) from None
