"""Conversations: OpenAI's and Anthropic's messages, and the benchmarks that are built on them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from statelog.cause import Cause
from statelog_schemas.errors import InvalidInput
from statelog_server.ingest.changes import JsonChange
from statelog_server.ingest.importing.fields import embedded, name_of, timed, typed

_SPEAKERS = {"user": "user_input", "human": "user_input", "assistant": "llm_call"}


def is_message(value: Any) -> bool:
    return type(value) is dict and type(value.get("role")) is str


class FirstTranscript:
    """Each message is a record that adds it to /messages. A result has the cause of its call."""

    def __init__(self, agent_id: str, agent_type: str) -> None:
        self._agent_id, self._agent_type = agent_id, agent_type
        self._calls: dict[str, Cause] = {}

    def begin(self, setup: dict[str, Any], time: dict[str, Any]) -> JsonChange:
        state = {**setup, "messages": []}
        return JsonChange(agent_id=self._agent_id, agent_type=self._agent_type, state=state, fields=time)

    def say(self, message: Any, time: dict[str, Any] | None = None) -> Iterator[JsonChange]:
        if not is_message(message):
            raise InvalidInput('A message is an object with a "role".')
        role, time = message["role"], time or timed(message)
        first, *others = list(self._causes(message)) or [Cause(_SPEAKERS.get(role, role))]
        patch = [{"op": "add", "path": "/messages/-", "value": message}]
        yield JsonChange(agent_id=self._agent_id, patch=patch, intent=role, cause=first, fields=time)
        # Further calls of one message change nothing more, but the rules on calls must see them.
        yield from (
            JsonChange(agent_id=self._agent_id, intent=role, cause=each, fields=time) for each in others
        )

    def _causes(self, message: dict[str, Any]) -> Iterator[Cause]:
        for call in typed(message, "tool_calls", list):
            function = typed(call, "function", dict)
            yield self._call(name_of(call, "id"), function, embedded(function.get("arguments")))
        if function := typed(message, "function_call", dict):
            yield self._call("", function, embedded(function.get("arguments")))
        if message["role"] == "tool":
            text = str(message.get("content"))
            yield self._result(name_of(message, "tool_call_id"), text if text.startswith("Error") else "")
        for block in message["content"] if type(message.get("content")) is list else ():
            if type(block) is dict and block.get("type") == "tool_use":
                yield self._call(name_of(block, "id"), block, block.get("input"))
            elif type(block) is dict and block.get("type") == "tool_result":
                error = str(block.get("content")) if block.get("is_error") else ""
                yield self._result(name_of(block, "tool_use_id"), error)

    def _call(self, call_id: str, named: dict[str, Any], arguments: Any) -> Cause:
        # Some models use one id for call after call, which must not count as one.
        unique = f"{call_id}#{len(self._calls)}" if call_id in self._calls else call_id
        cause = Cause("tool_call", name_of(named, "name"), unique, arguments)
        if call_id:
            self._calls[call_id] = self._calls[unique] = cause
        return cause

    def _result(self, call_id: str, error: str) -> Cause:
        return replace(self._calls.get(call_id) or Cause("tool_result", id=call_id), error=error)


def chat(document: Any, agent_id: str) -> Iterator[JsonChange]:
    """A list of messages, or an object that holds one beside its set-up, as a request does."""
    document = {"messages": document} if type(document) is list else document
    messages = typed(document, "messages", list)
    conversation = FirstTranscript(
        name_of(document, "agent", "agent_id", "conversation_id", "id") or agent_id, "chat"
    )
    setup = {key: value for key, value in document.items() if key != "messages"}
    yield conversation.begin(
        setup, timed(document) or (timed(messages[0]) if messages and is_message(messages[0]) else {})
    )
    yield from _numbered(conversation, messages)


def tau_bench(result: Any, stem: str) -> Iterator[JsonChange]:
    info = typed(result, "info", dict)
    agent_id = f"{stem}/task{name_of(result, 'task_id')}-trial{name_of(result, 'trial') or 0}"
    conversation = FirstTranscript(agent_id, "tau-bench")
    yield conversation.begin({"task": info.get("task")}, {})
    yield from _numbered(conversation, typed(result, "traj", list))
    outcome = {
        "reward": result.get("reward"),
        "info": {key: value for key, value in info.items() if key != "task"},
    }
    yield _ending(agent_id, outcome)


def swe_agent(run: Any, agent_id: str) -> Iterator[JsonChange]:
    """Each action is a record that adds a step, and sets the environment's state."""
    history = typed(run, "history", list)
    acted = next(
        (at for at, each in enumerate(history) if typed(each, "role", str) == "assistant"), len(history)
    )
    steps = typed(run, "trajectory", list)
    envs: list[Any] = [step.get("state") if type(step) is dict else None for step in steps]
    # Releases that stored a state as text took it before the action. Later ones take it after.
    envs = [embedded(env) for env in ([*envs, envs[-1]] if envs and type(envs[0]) is str else [None, *envs])]
    state = {"environment": run.get("environment"), "prompt": history[:acted], "env": envs[0], "steps": []}
    yield JsonChange(agent_id=agent_id, agent_type="swe-agent", state=state)
    for number, step in enumerate(steps, 1):
        action = typed(step, "action", str).strip()
        # A step may repeat the whole prompt so far, which would make the log quadratic.
        kept = {key: value for key, value in step.items() if key not in ("state", "messages", "query")}
        patch = [{"op": "add", "path": "/steps/-", "value": kept}]
        patch.append({"op": "replace", "path": "/env", "value": envs[number]})
        cause = Cause("tool_call", (action.split() or [""])[0], f"{agent_id}#{number}", action)
        yield JsonChange(agent_id=agent_id, patch=patch, intent="acted", cause=cause)
    yield _ending(agent_id, {"info": run.get("info")})


def _numbered(conversation: FirstTranscript, messages: list[Any]) -> Iterator[JsonChange]:
    for number, message in enumerate(messages, 1):
        try:
            yield from conversation.say(message)
        except InvalidInput as error:
            raise InvalidInput(f"Message {number}: {error}") from None


def _ending(agent_id: str, outcome: dict[str, Any]) -> JsonChange:
    patch = [{"op": "add", "path": f"/{key}", "value": value} for key, value in outcome.items()]
    return JsonChange(agent_id=agent_id, patch=patch, kind="end", intent="finished")
