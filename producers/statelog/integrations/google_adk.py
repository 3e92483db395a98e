"""Logging a Google ADK app: `App(name="shop", root_agent=agent, plugins=[StatelogPlugin(log)])`."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import partial
from inspect import Parameter
from typing import Any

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
from statelog_schemas.state.pointer import MISSING

require("google.adk", "google-adk")

from google.adk.agents.invocation_context import LlmCallsLimitExceededError  # noqa: E402
from google.adk.models.llm_response import LlmResponse  # noqa: E402
from google.adk.plugins.base_plugin import BasePlugin  # noqa: E402
from google.adk.tools.function_tool import FunctionTool  # noqa: E402
from google.genai import types  # noqa: E402

__all__ = ["StatelogPlugin"]

# The calls by which ADK asks a person. What they answer to a request for credentials is never logged.
_CONFIRMATION, _CREDENTIAL, _INPUT = "adk_request_confirmation", "adk_request_credential", "adk_request_input"
_QUESTIONS = (_CONFIRMATION, _CREDENTIAL, _INPUT)
_TRANSFER = "transfer_to_agent"
_NO_ROLLBACK = "Google ADK cannot take a run back to an earlier step."

logger = logging.getLogger("statelog")

# The context of the guarded call that this task is about to make, and what admits it.
_to_judge: ContextVar[tuple[Any, Callable[..., Any]] | None] = ContextVar("statelog_to_judge", default=None)


class StatelogPlugin(BasePlugin):
    """A session is an agent, whose state has its `messages` and its `state`.

    `tags` and `agent_id` may be functions of the InvocationContext. `state` gets the session's state, and
    returns what to log of it. Put the plugin first, since one that answers a callback hides it from the rest.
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
        state: Callable[[dict[str, Any]], Any] = lambda state: state,
        agent_id: Callable[[Any], str] = lambda context: context.session.id,
        guarded: Guarded = (),
    ) -> None:
        super().__init__("statelog")
        self._recorder = Recorder(log, type, tags, secrets, guarded, _NO_ROLLBACK)
        self._shown, self._agent_id = state, agent_id
        self._invocations: dict[str, _Invocation] = {}
        self._unseen_agents: set[str] = set()

    async def on_user_message_callback(self, *, invocation_context: Any, user_message: Any) -> None:
        invocation = self._of(invocation_context, user_message)
        with invocation.run.harmless():
            invocation.note_input(user_message)

    async def before_run_callback(self, *, invocation_context: Any) -> None:
        invocation = self._of(invocation_context, None)
        with invocation.run.harmless():
            invocation.log("input")

    async def before_agent_callback(self, *, callback_context: Any, **_: Any) -> Any:
        if invocation := self._invocations.get(callback_context.invocation_id):
            invocation.watch_task()
            if not await invocation.may_go_on():
                return types.Content(parts=[])
        return None

    async def on_event_callback(self, *, invocation_context: Any, event: Any) -> None:
        if not event.partial and (invocation := self._invocations.get(invocation_context.invocation_id)):
            with invocation.run.harmless():
                invocation.note_event(event)

    async def before_model_callback(self, *, callback_context: Any, llm_request: Any) -> Any:
        if invocation := self._invocations.get(callback_context.invocation_id):
            if not await invocation.may_go_on():
                return LlmResponse()
            with invocation.run.harmless():
                invocation.run.guard.meet_tools(lambda: llm_request.tools_dict)
                system = llm_request.config and llm_request.config.system_instruction
                call = invocation.run.begin_model(llm_request.model or "", _text(system))
                invocation.models[callback_context.agent_name, _branch(callback_context)] = call
        return None

    async def after_model_callback(self, *, callback_context: Any, llm_response: Any) -> None:
        if not llm_response.partial and (invocation := self._invocations.get(callback_context.invocation_id)):
            with invocation.run.harmless():
                invocation.note_response(
                    (callback_context.agent_name, _branch(callback_context)), llm_response
                )

    async def on_model_error_callback(self, *, callback_context: Any, error: Exception, **_: Any) -> None:
        if invocation := self._invocations.get(callback_context.invocation_id):
            with invocation.run.harmless():
                if call := invocation.models.pop(
                    (callback_context.agent_name, _branch(callback_context)), None
                ):
                    invocation.run.end(call, error=error)

    async def before_tool_callback(self, *, tool: Any, tool_args: Any, tool_context: Any) -> Any:
        if tool.name == _TRANSFER or not (invocation := self._invocations.get(tool_context.invocation_id)):
            return None
        run = invocation.run
        call = run.plan_tool(tool.name, tool_context.function_call_id or "", tool_args)
        invocation.tools[id(tool_context)] = call
        # Each call has a task of its own, so these variables end with the call.
        current_run.set(run)
        if run.guard.guards_any and not getattr(tool, "include_plugins", True):
            self._warn_of_unseen_agent(tool.name)
        if not run.guard.is_guarded(tool.name):
            return await _refusal_of(run, call)
        # Later callbacks may change the arguments, and a person may have to confirm the call first.
        _to_judge.set((tool_context, partial(_refusal_of, run, call)))
        if getattr(tool.run_async, "func", None) is not _run_unless_refused:
            vars(tool)["run_async"] = partial(_run_unless_refused, tool, tool.run_async)
        return None

    async def after_tool_callback(self, *, tool: Any, tool_context: Any, result: Any, **_: Any) -> None:
        if invocation := self._invocations.get(tool_context.invocation_id):
            with invocation.run.harmless():
                actions, call = tool_context.actions, invocation.tools.pop(id(tool_context), None)
                if actions.requested_tool_confirmations or actions.requested_auth_configs:
                    return
                if call and (result or not tool.is_long_running):
                    invocation.run.end(call, *_outcome(result))

    async def on_tool_error_callback(self, *, tool_context: Any, error: Exception, **_: Any) -> Any:
        if invocation := self._invocations.get(tool_context.invocation_id):
            with invocation.run.harmless():
                if call := invocation.tools.pop(id(tool_context), None):
                    invocation.run.end(call, error=error)
            if halt := invocation.run.guard.halt:
                return {"error": str(halt)}
        return None

    async def after_run_callback(self, *, invocation_context: Any) -> None:
        if invocation := self._invocations.get(invocation_context.invocation_id):
            await invocation.finish().asettle()

    async def on_run_error_callback(self, *, invocation_context: Any, error: Exception) -> None:
        if invocation := self._invocations.get(invocation_context.invocation_id):
            await invocation.finish(error).asettle()

    def _warn_of_unseen_agent(self, name: str) -> None:
        if name not in self._unseen_agents:
            self._unseen_agents.add(name)
            logger.warning("The AgentTool %r has include_plugins=False, so its tools get no verdict.", name)

    def _of(self, context: Any, message: Any) -> "_Invocation":
        key = context.invocation_id
        if (known := self._invocations.get(key)) and known.context.session is context.session:
            return known
        if known:
            known.finish(asyncio.CancelledError())
        name, parent = getattr(context.agent, "name", context.app_name), self._recorder.running()
        resumes = message is None or any(part.function_response for part in message.parts or ())
        if parent:
            run = self._recorder.begin_child(parent, name, "")
        else:
            agent_id, fault = context.session.id, ""
            try:
                agent_id = str(self._agent_id(context))
            except Exception as error:
                fault = f"The function for the agent's id failed. {self._recorder.faults.warn(error)}"
            run = self._recorder.begin(agent_id, context, name=context.app_name, resumes=resumes)
            if fault:
                run.lacks(fault)
        invocation = _Invocation(run, context, self._shown, lambda: self._invocations.pop(key, None))
        self._invocations[key] = invocation
        invocation.watch_task()
        manager = context.plugin_manager
        if getattr(manager.run_after_run_callback, "func", None) != self._end_run:
            manager.run_after_run_callback = partial(self._end_run, manager.run_after_run_callback)
        return invocation

    async def _end_run(self, tell_plugins: Any, *, invocation_context: Any) -> Any:
        """ADK wraps whatever a plugin raises. So a stop is raised from around the plugins' last callback."""
        invocation = self._invocations.get(invocation_context.invocation_id)
        result = await tell_plugins(invocation_context=invocation_context)
        if invocation:
            invocation.run.guard.raise_halt()
        return result


class _Invocation:
    """One run. `forget` is called at its end."""

    def __init__(
        self, run: RecordedRun, context: Any, shown: Callable[[Any], Any], forget: Callable[[], object]
    ) -> None:
        self.run, self.context, self._shown, self._forget = run, context, shown, forget
        # The latest model call of each agent and branch, and the tool calls by their context's identity.
        self.models: dict[tuple[str, str], OpenCall] = {}
        self.tools: dict[int, OpenCall] = {}
        self._forms, self._state = MessageForms(_as_json), dict[str, Json]()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._is_waiting, self._has_answered, self._error = False, False, ""

    def watch_task(self) -> None:
        """ADK tells no plugin of a run that is cancelled. The end of its tasks does."""
        if (task := asyncio.current_task()) and task not in self._tasks:
            self._tasks.add(task)
            task.add_done_callback(self._task_ended)

    async def may_go_on(self) -> bool:
        """A stop aborts the run, which no error callback or retry can undo, and which answers open calls."""
        try:
            await self.run.guard.acheck()
        except StatelogError:
            self.context.abort()
            return False
        return True

    def note_input(self, message: Any) -> None:
        answers = [part.function_response for part in message.parts or () if part.function_response]
        if not (answers or self.run.parent):
            self.run.note("user_input", given=_text(message) or "")
        for each in answers:
            if each.name == _CONFIRMATION and (each.response or {}).keys() == {"confirmed"}:
                self.run.answer(each.id, each.response["confirmed"])
            elif each.name in _QUESTIONS:
                self.run.answer(each.id, True if each.name == _CREDENTIAL else each.response)
            else:
                self.run.note("tool_call", each.name or "", each.id or "", None, *_outcome(each.response))

    def note_response(self, caller: tuple[str, str], response: Any) -> None:
        if (call := self.models.get(caller)) is None:
            return
        used = response.usage_metadata
        # A stream may end in two whole responses, its text and then its calls, which both have the usage.
        if call not in self.run.open_calls("llm_call"):
            return
        call.name, call.id = (
            response.model_version or call.name,
            getattr(response, "interaction_id", "") or "",
        )
        usage = used and Usage.reported(
            input_tokens=_sum(used.prompt_token_count, used.tool_use_prompt_token_count),
            output_tokens=_sum(used.candidates_token_count, used.thoughts_token_count),
            cache_read_tokens=used.cached_content_token_count,
        )
        self.run.end(call, _text(response.content), _error_of(response), usage)

    def note_event(self, event: Any) -> None:
        run = self.run
        for call in event.get_function_calls():
            self._is_waiting |= call.name in _QUESTIONS
            if call.name == _CONFIRMATION:
                asked = call.args.get("originalFunctionCall") or {}
                run.announce("approval", asked.get("name", ""), call.id, asked.get("args"))
            elif call.name in _QUESTIONS:
                run.announce("approval", call.name, call.id, None if call.name == _CREDENTIAL else call.args)
        if event.actions.transfer_to_agent:
            run.note("handoff", event.actions.transfer_to_agent, given={"from": event.author})
        if event.content and (call := self.models.pop((event.author, event.branch or ""), None)):
            # A callback has answered in the model's place.
            run.discard(call)
        self._error = _error_of(event) or ("" if event.content else self._error)
        self._has_answered = bool(_text(event.content)) and event.is_final_response() and not self._error
        self.log(event.author, event)

    def log(self, intent: str, event: Any = None) -> None:
        """ADK adds an event to its session only after the plugins have seen it."""
        self.run.write(self._logged(event), intent)

    def finish(self, error: BaseException | None = None) -> RecordedRun:
        self._forget()
        for task in self._tasks:
            task.remove_done_callback(self._task_ended)
        run, state = self.run, MISSING
        with run.harmless():
            state = self._logged(None)
        # A caller may well stop reading at the final answer.
        is_done = self._has_answered and not (self.models or self.tools)
        for call in run.open_calls("llm_call") if isinstance(error, LlmCallsLimitExceededError) else ():
            run.discard(call)
        if isinstance(error, Exception) or (error and not is_done):
            run.fail(error, state)
        elif self._is_waiting:
            run.finish("waiting", state=state)
        elif (self._is_aborted() and not is_done) or self.tools or run.open_calls("llm_call"):
            run.finish("stopped", state=state)
        elif run.open_calls("tool_call"):  # A long-running tool, whose result a later message brings.
            run.finish("waiting", state=state)
        else:
            run.finish("failed" if self._error else "succeeded", self._error, state)
        return run

    def _is_aborted(self) -> bool:
        return bool(getattr(self.context, "is_aborted", False))

    def _task_ended(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not self._tasks or (task.cancelled() and self._is_aborted() and not self.run.guard.halt):
            self.finish(asyncio.CancelledError())

    def _logged(self, event: Any) -> Json:
        session = self.context.session
        events = [each for each in (*session.events, event) if each is not None and each.content]
        own = {**session.state, **(event.actions.state_delta if event else {})}
        state = {"messages": self._forms.of(events)}
        with self.run.harmless():
            shown = self._shown({key: value for key, value in own.items() if not key.startswith("temp:")})
            state["state"] = logged_form(shown, self._state.get("state"), ("state",))
        self._state = state
        return state


async def _refusal_of(
    run: RecordedRun, call: OpenCall, arguments: Callable[[], Any] | None = None
) -> dict[str, str] | None:
    """The result of a call that must not be made. The next guard then ends a run that was stopped."""
    try:
        await run.guard.aadmit(call, arguments)
    except StatelogError as refusal:
        return {"error": str(refusal)}
    return None


async def _run_unless_refused(tool: Any, run_async: Any, *, args: Any, tool_context: Any) -> Any:
    """Stands in for a guarded tool's run_async(). Outside a guarded call it only passes the call on."""
    if (pending := _to_judge.get()) and pending[0] is tool_context:
        _to_judge.set(None)
        if refusal := await pending[1](partial(_validated_arguments, tool, args, tool_context)):
            return refusal
    return await run_async(args=args, tool_context=tool_context)


def _validated_arguments(tool: Any, given: dict[str, Any], context: Any) -> dict[str, Any]:
    """With the defaults and conversions of a function's signature."""
    if not (isinstance(tool, FunctionTool) and tool._spec.has_signature):
        return given
    parameters = tool._spec.signature.parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not Parameter.empty}
    passed = tool._prepare_invocation_args(tool._preprocess_args_with_validation(given)[0], context)
    return {name: value for name, value in (defaults | passed).items() if value is not context}


def _as_json(event: Any) -> Any:
    content = event.content.model_dump(mode="json", exclude_none=True, fallback=logged_form)
    for part in content.get("parts", ()):
        for side, member in (("function_call", "args"), ("function_response", "response")):
            if part.get(side, {}).get("name") == _CREDENTIAL:
                part[side].pop(member, None)
    return {"author": event.author, **content}


def _branch(context: Any) -> str:
    return str(getattr(context, "branch", None) or "")


def _text(content: Any) -> str | None:
    if content is None or isinstance(content, str):
        return content
    parts = getattr(content, "parts", None) or ()
    return "".join(part.text for part in parts if part.text and not part.thought) or None


def _outcome(result: Any) -> tuple[Any, str | None]:
    """A tool's output and its error. By ADK's convention, a result with `error` is a failure."""
    error = result.get("error") if isinstance(result, dict) else None
    return (None if len(result) == 1 else result, str(error)) if error else (result, None)


def _error_of(response: Any) -> str:
    code = getattr(response.error_code, "value", response.error_code)
    return ": ".join(str(each) for each in (code, response.error_message) if each)


def _sum(*counts: int | None) -> int | None:
    return None if all(each is None for each in counts) else sum(each or 0 for each in counts)
