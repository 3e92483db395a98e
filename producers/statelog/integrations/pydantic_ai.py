"""Logging a pydantic-ai agent: `Agent(model, capabilities=[StatelogCapability(log)])`."""

import copy
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import partial
from typing import Any, Self

from statelog.integrations.recording import (
    Guarded,
    MessageForms,
    OpenCall,
    RecordedRun,
    Recorder,
    Tags,
    current_run,
    logged_form,
    require,
)
from statelog.log import Log
from statelog_schemas.errors import StatelogError
from statelog_schemas.record.cause import Usage
from statelog_schemas.state.jsontext import Json

require("pydantic_ai", "pydantic-ai")

from pydantic_ai import DeferredToolRequests, RunContext  # noqa: E402
from pydantic_ai.capabilities import AbstractCapability  # noqa: E402
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, RunCancelled, ToolFailed  # noqa: E402
from pydantic_ai.messages import ModelMessagesTypeAdapter, ModelResponse, ToolCallPart  # noqa: E402
from pydantic_ai.toolsets import WrapperToolset  # noqa: E402

__all__ = ["StatelogCapability"]

_NO_ROLLBACK = "In pydantic-ai the caller keeps the messages, so statelog cannot put them back."


class StatelogCapability(AbstractCapability[Any]):
    """A conversation is an agent, whose state has its `messages` and its `deps`.

    `tags` may be a function of the RunContext. `state` gets the deps, and returns what to log of them.
    The tools in `guarded` wait for a verdict. A run waits while it is paused, and raises Stopped if it is
    stopped. A fault in logging never fails it.
    """

    def __init__(
        self,
        log: Log,
        *,
        type: str = "",
        tags: Tags | None = None,
        secrets: Collection[str] = (),
        state: Callable[[Any], Any] = lambda deps: deps,
        guarded: Guarded = (),
    ) -> None:
        self._recorder, self._shown = Recorder(log, type, tags, secrets, guarded, _NO_ROLLBACK), state
        self._turn: _Turn | None = None
        self._has_judged_toolset = False

    @classmethod
    def get_serialization_name(cls) -> None:
        """It holds a Log, so an agent's spec file cannot name it."""

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return copy.copy(self)

    def get_wrapper_toolset(self, toolset: Any) -> Any:
        parent = self._recorder.running()
        self._has_judged_toolset = bool(self._recorder.guarded or (parent and parent.guard.guards_any))
        return _JudgedToolset(toolset, self) if self._has_judged_toolset else None

    async def wrap_run(self, ctx: RunContext[Any], *, handler: Any) -> Any:
        run = self._begin(ctx)
        self._turn = turn = _Turn(run, self._shown, ctx.messages)
        outer = current_run.set(run)
        try:
            result = await handler()
            run.guard.raise_halt()
        except BaseException as error:
            with run.harmless():
                turn.log(turn.latest or ctx, "failed")
            if isinstance(error, RunCancelled) and not isinstance(error, TimeoutError):
                run.finish("stopped", error)
            run.fail(error)
            if isinstance(error, Exception):
                await run.asettle()
                run.guard.raise_halt()
            raise
        finally:
            current_run.reset(outer)
        with run.harmless():
            turn.log(ctx, "answered", result.all_messages())
            if isinstance(result.output, DeferredToolRequests):
                turn.wait_for(result.output)
        run.finish("succeeded")
        await run.asettle()
        return result

    async def wrap_model_request(self, ctx: RunContext[Any], *, request_context: Any, handler: Any) -> Any:
        if (turn := self._turn) is None:
            return await handler(request_context)
        run, call = turn.run, None
        with run.harmless():
            turn.latest = ctx
            turn.log(ctx, "tools_answered")
            offered = request_context.model_request_parameters
            turn.output_tools = {each.name for each in offered.output_tools}
            run.guard.meet_tools(lambda: (each.name for each in offered.function_tools))
        await run.guard.acheck()
        with run.harmless():
            call = run.begin_model(request_context.model.model_name, _system_prompt(request_context))
        try:
            response = await handler(request_context)
        except Exception as error:
            with run.harmless():
                if call and _note_attempts(run, call, getattr(error, "attempts", ())):
                    run.discard(call)
                elif call:
                    run.end(call, error=error)
            raise
        with run.harmless():
            if call:
                call.name, call.id = response.model_name or call.name, response.provider_response_id or ""
                _note_attempts(run, call, response.failed_attempts or ())
                answer = next(
                    (_arguments(it) for it in response.tool_calls if it.tool_name in turn.output_tools), None
                )
                run.end(call, response.text or answer, usage=_usage(response))
                turn.log_response(ctx, response)
        return response

    async def wrap_tool_execute(
        self, ctx: RunContext[Any], *, call: Any, args: Any, handler: Any, **_: Any
    ) -> Any:
        if (turn := self._turn) is None:
            return await handler(args)
        run = turn.run
        with run.harmless():
            if ctx.tool_call_approved:
                run.answer(call.tool_call_id, True, call.tool_name, _arguments(call))
        if self._has_judged_toolset and run.guard.is_guarded(call.tool_name):
            return await handler(args)
        planned = run.plan_tool(call.tool_name, call.tool_call_id, _arguments(call))
        return await turn.use_tool(planned, partial(handler, args))

    def _begin(self, ctx: RunContext[Any]) -> RecordedRun:
        name, parent = (ctx.agent and ctx.agent.name) or "pydantic-ai", self._recorder.running()
        conversation = ctx.conversation_id or ctx.run_id or name
        if parent and (not ctx.messages or conversation == parent.root_id):
            return self._recorder.begin_child(parent, name, "")
        last = next((each for each in reversed(ctx.messages) if isinstance(each, ModelResponse)), None)
        resumes = bool(last and last.tool_calls)
        return self._recorder.begin(conversation, ctx, name=name, parent=parent, resumes=resumes)


@dataclass
class _JudgedToolset(WrapperToolset[Any]):
    """Guarded tools are judged here, after every hook that could change their arguments."""

    capability: StatelogCapability

    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: Any) -> Any:
        turn, invoke = self.capability._turn, partial(self.wrapped.call_tool, name, tool_args, ctx, tool)
        if turn is None or tool.tool_def.kind == "output" or not turn.run.guard.is_guarded(name):
            return await invoke()
        call = turn.run.plan_tool(name, ctx.tool_call_id or "", tool_args)
        return await turn.use_tool(call, invoke, partial(_as_asked_for, tool_args, tool.tool_def))


class _Turn:
    """One run. `history` is what earlier runs have said."""

    def __init__(self, run: RecordedRun, shown: Callable[[Any], Any], history: Sequence[Any]) -> None:
        self.run, self._shown = run, shown
        self._forms, self._state = MessageForms(_as_json), dict[str, Json]()
        # The parts of requests that have been dealt with, by identity. Holding them keeps their ids theirs.
        self._seen = {id(part): part for part in _request_parts(history)}
        # For each call id, the results that are on their way from tools whose end has been logged.
        self._ended: Counter[str] = Counter()
        self._has_begun = False
        # The context of the latest model call. That of the whole run keeps the messages that it began with.
        self.latest: RunContext[Any] | None = None
        # A structured answer comes as a call of one of these. It is the run's output, and no tool runs.
        self.output_tools: set[str] = set()

    def log(self, ctx: RunContext[Any], intent: str, messages: Sequence[Any] | None = None) -> None:
        messages = ctx.messages if messages is None else messages
        for part in _request_parts(messages[-2:]):
            if id(part) not in self._seen:
                self._seen[id(part)] = part
                self._note(part, messages)
        self._write(ctx, messages, intent if self._has_begun else "input")
        self._has_begun = True

    def log_response(self, ctx: RunContext[Any], response: ModelResponse) -> None:
        is_added = bool(ctx.messages) and ctx.messages[-1] is response
        self._write(ctx, ctx.messages if is_added else [*ctx.messages, response], "model_answered")

    async def use_tool(
        self, call: OpenCall, invoke: Callable[[], Awaitable[Any]], arguments: Callable[[], Any] | None = None
    ) -> Any:
        """A stop, too, is the call's error at first. That way no call is left without its result."""
        try:
            await self.run.guard.aadmit(call, arguments)
        except StatelogError as refusal:
            self._end_tool(call)
            raise ToolFailed(str(refusal)) from refusal
        try:
            result = await invoke()
        except (ApprovalRequired, CallDeferred):
            raise
        except BaseException as error:
            self._end_tool(call, error=error.__cause__ if _wraps_a_retry(error) else error)
            if isinstance(error, Exception) and (halt := self.run.guard.halt):
                raise ToolFailed(str(halt)) from error
            raise
        self._end_tool(call, getattr(result, "return_value", result))
        return result

    def wait_for(self, requests: DeferredToolRequests) -> None:
        for call in requests.approvals:
            self.run.announce("approval", call.tool_name, call.tool_call_id, _arguments(call))
        begun = {each.id for each in self.run.open_calls("tool_call")}
        for call in requests.calls:
            if call.tool_call_id not in begun:
                self.run.announce("tool_call", call.tool_name, call.tool_call_id, _arguments(call))
        self.run.finish("waiting")

    def _end_tool(self, call: OpenCall, output: Any = None, error: BaseException | None = None) -> None:
        with self.run.harmless():
            self._ended[call.id or ""] += 1
            self.run.end(call, output, error)

    def _write(self, ctx: RunContext[Any], messages: Sequence[Any], intent: str) -> None:
        state = {"messages": self._forms.of(messages)}
        with self.run.harmless():
            if ctx.deps is not None and (shown := self._shown(ctx.deps)) is not None:
                state["deps"] = logged_form(shown, self._state.get("deps"), ("deps",))
        self._state = state
        self.run.write(state, intent)

    def _note(self, part: Any, messages: Sequence[Any]) -> None:
        """Log a user's input, or the result of a call that no tool of this run has worked on."""
        if part.part_kind == "user-prompt":
            if not (self._has_begun or self.run.parent):
                texts = [part.content] if isinstance(part.content, str) else part.content
                self.run.note("user_input", given="\n".join(each for each in texts if isinstance(each, str)))
        elif getattr(part, "tool_name", None) is None:
            return
        elif self._ended[part.tool_call_id]:
            self._ended[part.tool_call_id] -= 1
        else:
            outcome = getattr(part, "outcome", "retried")
            if part.tool_name in self.output_tools and outcome != "retried":
                return
            asked = (call for each in messages[-4:] for call in getattr(each, "tool_calls", ()))
            given = next((_arguments(each) for each in asked if each.tool_call_id == part.tool_call_id), None)
            if outcome == "denied":
                self.run.answer(part.tool_call_id, False, part.tool_name, given)
            output, error = (
                (part.content, None) if outcome == "success" else (None, str(part.content) or outcome)
            )
            self.run.note("tool_call", part.tool_name, part.tool_call_id, given, output, error)


def _request_parts(messages: Sequence[Any]) -> Iterator[Any]:
    return (part for each in messages if each.kind == "request" for part in each.parts)


def _as_json(message: Any) -> Any:
    """As ModelMessagesTypeAdapter writes it, so that a logged conversation can be loaded again."""
    return ModelMessagesTypeAdapter.dump_python([message], mode="json", fallback=logged_form, warnings=False)[
        0
    ]


def _arguments(call: ToolCallPart) -> Any:
    try:
        return call.args_as_dict()
    except (ValueError, AssertionError):
        return call.args


def _as_asked_for(arguments: dict[str, Any], definition: Any) -> Any:
    """A tool whose one parameter is an object takes that object's fields from the model."""
    if len(arguments) == 1:
        [(name, value)] = arguments.items()
        is_object = hasattr(value, "__dict__") or isinstance(value, dict) or is_dataclass(value)
        if is_object and name not in definition.parameters_json_schema.get("properties", (name,)):
            return value
    return arguments


def _wraps_a_retry(error: BaseException) -> bool:
    return type(error).__name__ in ("ToolRetryError", "ToolFailedError") and error.__cause__ is not None


def _system_prompt(request: Any) -> str:
    first = _request_parts(request.messages[:1])
    fixed = [part.content for part in first if part.part_kind == "system-prompt"]
    return "\n\n".join(filter(None, (*fixed, getattr(request.messages[-1], "instructions", None))))


def _note_attempts(run: RecordedRun, call: OpenCall, attempts: Sequence[Any]) -> bool:
    """Log the models that failed or were passed over within this call. Returns whether there were any."""
    for each in attempts:
        usage = replace(_usage(each), seconds=(seconds := each.duration.total_seconds()))
        run.note("llm_call", each.model_name, error=each.error or "Its answer was rejected.", usage=usage)
        call.began = call.began and min(call.began + seconds, time.perf_counter())
    return bool(attempts)


def _usage(response: Any) -> Usage:
    used = response.usage
    if not (used and (used.input_tokens or used.output_tokens)):
        return Usage()
    return Usage.reported(
        response.provider_name,
        input_tokens=used.input_tokens,
        output_tokens=used.output_tokens,
        cache_read_tokens=used.cache_read_tokens or None,
        cache_write_tokens=used.cache_write_tokens or None,
    )
