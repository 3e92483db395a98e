"""Logging the OpenAI Agents SDK: call `instrument(log)` once, and then use Runner as before."""

import asyncio
import inspect
import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from statelog.errors import Denied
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
from statelog_schemas.errors import InvalidInput, StatelogError
from statelog_schemas.record.cause import Usage
from statelog_schemas.state import jsontext
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

require("agents", "openai-agents")

from agents import FunctionTool, RunConfig, RunHooks, RunState  # noqa: E402
from agents.agent_tool_state import get_agent_tool_state_scope, peek_agent_tool_run_result  # noqa: E402
from agents.lifecycle import RunHooksBase  # noqa: E402
from agents.models import get_default_model  # noqa: E402
from agents.run import AgentRunner, set_default_agent_runner  # noqa: E402
from agents.run_internal import tool_execution  # noqa: E402
from agents.tool import default_tool_timeout_error_message  # noqa: E402

__all__ = ["LoggedRunner", "RunStart", "instrument"]

# How many runs without a session can wait for a person, and be found again by this process.
WAITING_RUNS_MAX = 10_000
# Tools that run at OpenAI, so that the model's response has both their call and their result.
_HOSTED = (
    "web_search_call",
    "file_search_call",
    "code_interpreter_call",
    "image_generation_call",
    "mcp_call",
)
# What we note on a tool call's context.
_FAILURE, _REFUSAL = "_statelog_failure", "_statelog_refusal"
_NO_ROLLBACK = "The OpenAI Agents SDK cannot take a run or a session back to an earlier state."


class RunStart(NamedTuple):
    """What a function for `tags` gets."""

    agent: Any
    context: Any
    run_config: RunConfig


def instrument(log: Log, **options: Any) -> "LoggedRunner":
    """Log every run of this process from now on. It takes the keywords of LoggedRunner."""
    set_default_agent_runner(runner := LoggedRunner(log, **options))
    return runner


class LoggedRunner(AgentRunner):
    """A session is an agent, whose state has its `messages`, its `agent` and its `context`.

    `tags` may be a function of a RunStart. `state` gets the context, and returns what to log of it.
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
        state: Callable[[Any], Any] = lambda context: context,
        guarded: Guarded = (),
    ) -> None:
        self._recorder, self._shown = Recorder(log, type, tags, secrets, guarded, _NO_ROLLBACK), state
        # By the id of a call that waits for approval, the id that we made up for its agent.
        self._waiting: dict[str, str] = {}

    async def run(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        hooks = self._hooks(starting_agent, input, options)
        outer = current_run.set(hooks.run)
        try:
            if isinstance(input, RunState):
                await hooks.run.asettle()
                await hooks.run.guard.acheck()
            result = await super().run(starting_agent, input, **options)
        except BaseException as error:
            self._finish(hooks, getattr(error, "run_data", None), error)
            if isinstance(error, Exception):
                await hooks.run.asettle()
                hooks.run.guard.raise_halt()
            raise
        finally:
            current_run.reset(outer)
        self._finish(hooks, result, None)
        await hooks.run.asettle()
        hooks.run.guard.raise_halt()
        return result

    def run_streamed(self, starting_agent: Any, input: Any, **options: Any) -> Any:
        hooks = self._hooks(starting_agent, input, options)
        outer = current_run.set(hooks.run)
        try:
            result = super().run_streamed(starting_agent, input, **options)
        except BaseException as error:
            self._finish(hooks, None, error)
            raise
        finally:
            current_run.reset(outer)

        def ended(task: asyncio.Task[Any]) -> None:
            error = asyncio.CancelledError() if task.cancelled() else task.exception()
            # Some failures, such as too many turns, are kept for the stream's reader and not raised.
            self._finish(hooks, result, getattr(result, "_stored_exception", None) or error)

        loop_task, events = result.run_loop_task, result.stream_events
        assert loop_task is not None
        loop_task.add_done_callback(ended)

        async def stream_events() -> Any:
            try:
                async for event in (stream := events()):
                    yield event
                hooks.run.guard.raise_halt()
            except Exception:
                hooks.run.guard.raise_halt()
                raise
            finally:
                await stream.aclose()  # type: ignore[attr-defined]
                if loop_task.done():
                    ended(loop_task)
                    await hooks.run.asettle()

        result.stream_events = stream_events  # type: ignore[method-assign]
        return result

    def _hooks(self, agent: Any, given: Any, options: dict[str, Any]) -> "_Hooks":
        """Begins the run, and puts our hooks into its options."""
        config = options.get("run_config") or RunConfig()
        run = self._begin(agent, given, options, config)
        hooks = _Hooks(run, options, self._shown)
        with run.harmless():
            hooks.note_input(given)
            hooks.join(options)
        return hooks

    def _begin(self, agent: Any, given: Any, options: dict[str, Any], config: Any) -> RecordedRun:
        recorder, name, resumes = self._recorder, getattr(agent, "name", ""), isinstance(given, RunState)
        agent_id = getattr(options.get("session"), "session_id", None) or options.get("conversation_id")
        agent_id = agent_id or getattr(given, "_conversation_id", None)
        if (parent := recorder.running()) and agent_id in (None, parent.root_id):
            task = getattr(given, "_original_input", given)
            return recorder.begin_child(parent, name, _user_text(task), resumes)
        agent_id = agent_id or _setting(config, "group_id")
        start = RunStart(agent, options.get("context"), config)
        if agent_id:
            return recorder.begin(str(agent_id), start, name=name, parent=parent, resumes=resumes)
        earlier = (
            [self._waiting.pop(each.call_id or "", "") for each in given.get_interruptions()]
            if resumes
            else []
        )
        known = next(filter(None, earlier), "")
        agent_id = known or f"{name}-{os.urandom(6).hex()}"
        return recorder.begin(agent_id, start, name=name, resumes=resumes, is_new=not known, ends_agent=True)

    def _finish(self, hooks: "_Hooks", result: Any, error: BaseException | None) -> None:
        if (run := hooks.run).is_finished:
            return
        state, questions = MISSING, [] if error else result.interruptions
        with run.harmless():
            for call in run.open_calls("tool_call"):
                if f"Error running tool {call.name}:" in str(error):
                    run.end(call, error=error)
            state = hooks.last_state(getattr(result, "new_items", ()))
            for each in questions if run.parent is None else ():
                run.announce("approval", each.name or "", each.call_id or "", _parsed(each.arguments))
                self._waiting[each.call_id or ""] = run.root_id
            while len(self._waiting) > WAITING_RUNS_MAX:
                del self._waiting[next(iter(self._waiting))]
        if error is not None:
            run.fail(error, state)
        elif questions:
            run.finish("waiting", state=state)
        else:
            run.finish(
                "stopped" if getattr(result, "_cancel_mode", "none") != "none" else "succeeded", state=state
            )


class _Hooks(RunHooks[Any]):
    """One run. Each hook also calls the user's own."""

    def __init__(self, run: RecordedRun, options: dict[str, Any], shown: Callable[[Any], Any]) -> None:
        self.run, self._shown = run, shown
        self._own: RunHooks[Any] = options.get("hooks") or RunHooks()
        self._config = options.get("run_config")
        # Where OpenAI keeps the conversation, each model call is sent only what is new.
        self._gets_news_only = any(
            options.get(each)
            for each in ("conversation_id", "previous_response_id", "auto_previous_response_id")
        )
        self._forms, self._messages, self._state = MessageForms(), list[Any](), dict[str, Json]()
        self._context: Any = None
        self._agent, self._intent = "", "input"
        self._model: OpenCall | None = None
        self._tools: dict[int, OpenCall] = {}
        self._errors: dict[str, BaseException] = {}
        self._done: set[str | None] = set()
        # The id, name and arguments of each call that the model has asked for and no tool has begun.
        self._asked: list[tuple[str, str, Any]] = []

    def join(self, options: dict[str, Any]) -> None:
        """A tool's exception reaches hooks only as a generic text, so we listen to the formatter too."""
        if not isinstance(self._own, RunHooksBase):
            return  # The SDK has a better message for that.
        options["hooks"] = self
        formatter = _ErrorListener(self._errors, _setting(self._config, "tool_error_formatter"))
        if isinstance(self._config, RunConfig):
            options["run_config"] = replace(self._config, tool_error_formatter=formatter)
        else:
            options["run_config"] = {**(self._config or {}), "tool_error_formatter": formatter}

    def note_input(self, given: Any) -> None:
        if not isinstance(given, RunState):
            if self.run.parent is None:
                self.run.note("user_input", given=_user_text(given))
            return
        self._intent = "tools_answered"
        for each in given.get_interruptions():
            self._asked.append((each.call_id or "", each.name or "", _parsed(each.arguments)))
            if self.run.parent is None and (verdict := _verdict(given, each)) is not None:
                self.run.answer(each.call_id, verdict)
        self.run.write(intent="resumed")

    def last_state(self, items: Any) -> Json:
        """With the results of tools that no model call has followed."""
        if not self._messages:
            return MISSING
        known = {each.get("call_id") for each in self._messages if _is_result(each)}
        results = [each.to_input_item() for each in items if each.type == "tool_call_output_item"]
        self._take(results := [each for each in results if each.get("call_id") not in known])
        return self._logged([*self._messages, *results])

    async def on_llm_start(self, context: Any, agent: Any, system_prompt: Any, input_items: Any) -> None:
        with self.run.harmless():
            self._context, self._agent = context.context, agent.name
            self._take(input_items)
            earlier = self._messages if self._gets_news_only else ()
            self.run.write(self._logged([*earlier, *input_items]), self._intent)
            self._intent = "tools_answered"
            self.run.guard.meet_tools(lambda: (each.name for each in agent.tools))
        await self.run.guard.acheck()
        with self.run.harmless():
            self._model = self.run.begin_model(
                _model_name(_setting(self._config, "model") or agent.model), system_prompt
            )
        await self._own.on_llm_start(context, agent, system_prompt, input_items)

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        with self.run.harmless():
            items = response.to_input_items()
            if call := self._model:
                call.id = response.response_id or ""
                self.run.end(call, _said(items), usage=_usage(response.usage))
            for each in items:
                if each.get("type") == "function_call":
                    self._asked.append((each["call_id"], each["name"], _parsed(each.get("arguments"))))
                elif each.get("type") in _HOSTED:
                    self._note_hosted(each)
            self.run.write(self._logged([*self._messages, *items]), "model_answered")
        await self._own.on_llm_end(context, agent, response)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        call_id, given = getattr(context, "tool_call_id", ""), getattr(context, "tool_arguments", None)
        with self.run.harmless():
            if asked := next((each for each in self._asked if each[:2] == (call_id, tool.name)), None):
                self._asked.remove(asked)
            _listen_for_failures(tool)
        self._tools[id(context)] = call = self.run.plan_tool(tool.name, call_id, _parsed(given))
        try:
            if given is None and self.run.guard.is_guarded(tool.name):
                unseen = Denied(
                    "The call was refused, because the SDK does not show its arguments.", rules=[]
                )
                self.run.end(call, error=unseen)
                raise unseen
            await self.run.guard.aadmit(call, partial(_validated_arguments, tool, context))
        except StatelogError as refusal:
            # A stop, too, is the call's error at first. That way the session gets the whole turn.
            if not (isinstance(tool, FunctionTool) and _can_refuse()):
                raise
            vars(context)[_REFUSAL] = str(refusal)
        await self._own.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
        with self.run.harmless():
            call = self._tools.pop(id(context), None)
            if call is None and (call_id := getattr(context, "tool_call_id", "")):
                # A sub-agent that has waited goes on without another start.
                call = OpenCall("tool_call", tool.name, call_id, began=None)
            if call and not _is_asking(context):
                error = self._errors.pop(call.id or "", None) or vars(context).pop(_FAILURE, None)
                error = error or _timeout_in(result, tool)
                self._done.add(call.id)
                self.run.end(call, None if error else result, error)
        await self._own.on_tool_end(context, agent, tool, result)

    async def on_handoff(self, context: Any, from_agent: Any, to_agent: Any) -> None:
        with self.run.harmless():
            tools = {tool.name for tool in from_agent.tools}
            self._asked = [each for each in self._asked if each[1] in tools]
            self.run.note("handoff", to_agent.name, given={"from": from_agent.name})
            self._intent = "handed_over"
        await self._own.on_handoff(context, from_agent, to_agent)

    async def on_agent_start(self, context: Any, agent: Any) -> None:
        await self._own.on_agent_start(context, agent)

    async def on_agent_end(self, context: Any, agent: Any, output: Any) -> None:
        await self._own.on_agent_end(context, agent, output)

    def _take(self, items: Any) -> None:
        """Log the calls that got a result although no tool ran, such as those that a person rejected."""
        results = {
            each.get("call_id"): each.get("output") for each in items if self._asked and _is_result(each)
        }
        for call_id, name, arguments in self._asked:
            if call_id in results and call_id in self._done:
                # For an id that it has seen, the SDK gives the earlier result again.
                self.run.note("tool_call", name, call_id, arguments, results[call_id])
            elif call_id in results:
                self.run.note("tool_call", name, call_id, arguments, error=str(results[call_id]))
        self._asked = [each for each in self._asked if each[0] not in results]

    def _note_hosted(self, item: dict[str, Any]) -> None:
        name = item.get("name") or item["type"].removesuffix("_call")
        given = (
            _parsed(item.get("arguments")) or item.get("action") or item.get("queries") or item.get("code")
        )
        output = item.get("output") or item.get("results") or item.get("outputs")
        error = item.get("error") or ("failed" if item.get("status") == "failed" else None)
        self.run.note("tool_call", name, item.get("id") or "", given, output, error and str(error))

    def _logged(self, messages: list[Any]) -> Json:
        self._messages = messages
        state = {"messages": self._forms.of(messages), "agent": self._agent}
        with self.run.harmless():
            if self._context is not None and (shown := self._shown(self._context)) is not None:
                state["context"] = logged_form(shown, self._state.get("context"), ("context",))
        self._state = state
        return state


class _ErrorListener:
    """A tool error formatter that notes each exception, and leaves the text to the user's own."""

    def __init__(self, errors: dict[str, BaseException], own: Any) -> None:
        # A sub-agent inherits the config of its parent's run.
        self._own: Any = own._own if isinstance(own, _ErrorListener) else own
        self._errors = errors

    async def __call__(self, failure: Any) -> Any:
        if failure.error is not None:
            self._errors[failure.call_id] = failure.error
        message = self._own(failure) if self._own else None
        return await message if inspect.isawaitable(message) else message


@cache
def _can_refuse() -> bool:
    """No hook can answer a call in its tool's place, so we wrap the SDK's function that runs a tool."""
    try:
        from agents.tool import _FunctionToolInvocationResult

        plain = vars(tool_execution)["_invoke_function_tool_with_metadata"]
    except (ImportError, KeyError):  # In such a release a refusal ends the run, and the tool does not run.
        return False

    async def unless_refused(*, context: Any, **others: Any) -> Any:
        if refusal := vars(context).pop(_REFUSAL, None):
            return _FunctionToolInvocationResult(refusal, is_sdk_generated_error=True)
        return await plain(context=context, **others)

    vars(tool_execution)["_invoke_function_tool_with_metadata"] = unless_refused
    return True


def _validated_arguments(tool: Any, context: Any) -> Any:
    """With their defaults and conversions. The SDK then calls the function with these very values."""
    text, prepare = context.tool_arguments, getattr(tool.on_invoke_tool, "prepare_arguments", None)
    if not (inspected := prepare and prepare(text, tool.name)):
        return _parsed(text)
    try:
        prepared = context._function_tool_arguments or inspected.owner(text, tool.name)
    except Exception:  # The SDK will find the same fault, and not call the function.
        return _parsed(text)
    context._function_tool_arguments = prepared
    names = [each for each in tool.params_json_schema.get("properties", ()) if each not in prepared.kwargs]
    if len(names) != len(prepared.args):  # The function takes *args or **kwargs.
        return _parsed(text)
    return dict(zip(names, prepared.args, strict=True)) | prepared.kwargs


def _listen_for_failures(tool: Any) -> None:
    """A tool's own functions for errors hide an exception from everything else, so we wrap them."""
    for name in ("_failure_error_function", "timeout_error_function"):
        if (own := getattr(tool, name, None)) and getattr(own, "func", None) is not _noting:
            setattr(tool, name, partial(_noting, own))


def _noting(own: Any, context: Any, error: Exception) -> Any:
    vars(context)[_FAILURE] = error
    return own(context, error)


def _timeout_in(result: Any, tool: Any) -> str | None:
    seconds = getattr(tool, "timeout_seconds", None)
    message = seconds and default_tool_timeout_error_message(tool_name=tool.name, timeout_seconds=seconds)
    return message if message and isinstance(result, str) and result == message else None


def _is_asking(context: Any) -> bool:
    """Whether the tool is a sub-agent that waits for a person. Its call goes on when the run does."""
    call = getattr(context, "tool_call", None)
    nested = call and peek_agent_tool_run_result(call, scope_id=get_agent_tool_state_scope(context))
    return bool(nested and nested.interruptions)


def _setting(config: Any, name: str) -> Any:
    return config.get(name) if isinstance(config, dict) else getattr(config, name, None)


def _verdict(state: Any, question: Any) -> bool | None:
    """A sub-agent's question has its answer in that agent's own state."""
    nested = state._find_nested_approval_state(question)
    owner, question = nested or (state, question)
    verdict: bool | None = owner._context.get_approval_status(
        question.name, question.call_id, tool_namespace=question.tool_namespace, existing_pending=question
    )
    return verdict


def _model_name(model: Any) -> str:
    if model is None or isinstance(model, str):
        return model or get_default_model()
    return name if isinstance(name := getattr(model, "model", None), str) else type(model).__name__


def _usage(used: Any) -> Usage:
    if not (used.input_tokens or used.output_tokens):
        return Usage()
    return Usage.reported(
        input_tokens=used.input_tokens,
        output_tokens=used.output_tokens,
        cache_read_tokens=getattr(used.input_tokens_details, "cached_tokens", None) or None,
        cache_write_tokens=getattr(used.input_tokens_details, "cache_write_tokens", None) or None,
    )


def _parsed(arguments: Any) -> Any:
    if isinstance(arguments, str):
        with suppress(InvalidInput):
            return jsontext.loads(arguments or "{}")
    return arguments


def _is_result(item: Any) -> bool:
    return isinstance(item, dict) and str(item.get("type")).endswith("_call_output")


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or "" for part in content or () if isinstance(part, dict))


def _said(items: list[Any]) -> str | None:
    return "".join(_text(each.get("content")) for each in items if each.get("type") == "message") or None


def _user_text(given: Any) -> str:
    if not isinstance(given, list):
        return str(given)
    said = (each for each in reversed(given) if isinstance(each, dict) and each.get("role") == "user")
    return _text(next(said, {}).get("content"))
