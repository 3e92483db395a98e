"""Telling a file's format from its first value, and turning each value into changes."""

import re
from collections.abc import Iterator
from enum import StrEnum
from typing import Any, cast

from statelog.cause import Cause
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Kind
from statelog_schemas.state.pointer import MISSING
from statelog_server.ingest.changes import JsonChange
from statelog_server.ingest.importing import transcripts
from statelog_server.ingest.importing.fields import TIME_KEYS, embedded, name_of, timed, typed
from statelog_server.ingest.importing.files import Item
from statelog_server.ingest.importing.transcripts import Conversation, is_message


class Format(StrEnum):
    changes = "changes"
    states = "states"
    chat = "chat"
    swe_agent = "swe-agent"
    tau_bench = "tau-bench"
    ag_ui = "ag-ui"


_AGENT_KEYS = ("agent", "agent_id")
_CHANGE_KEYS = {*_AGENT_KEYS, *TIME_KEYS, "state", "patch", "intent", "cause", "kind", "type", "tags"}
_KINDS = ("mutate", "checkpoint", "crash", "end")
_EVENT_TYPE = re.compile(r"(RUN|STEP|STATE|MESSAGES|TEXT_MESSAGE|TOOL_CALL)_[A-Z_]+")


def parts(item: Item) -> Iterator[Item]:
    """A document that lists runs, events or changes is those. AG-UI's may be in lists by name."""
    value = item.value
    if type(value) is list and value and not is_message(value[0]) and not _is_patch(value):
        yield from (item._replace(value=each, part=f"item {at}") for at, each in enumerate(value, 1))
    elif (
        type(value) is dict
        and value
        and all(type(each) is list and each and _is_event(each[0]) for each in value.values())
    ):
        for name, events in value.items():
            yield from (
                item._replace(value=each, part=f"{name}, item {at}") for at, each in enumerate(events, 1)
            )
    else:
        yield item


def detect(item: Item) -> Format:
    value = item.value
    if type(value) is list:
        return Format.chat if value and is_message(value[0]) else Format.changes
    keys = value.keys() if type(value) is dict else set[str]()
    if "trajectory" in keys and keys & {"history", "environment"}:
        return Format.swe_agent
    if {"traj", "task_id"} <= keys:
        return Format.tau_bench
    if _is_event(value):
        return Format.ag_ui
    if keys & {"state", "patch"} and (keys & set(_AGENT_KEYS) or keys <= _CHANGE_KEYS):
        return Format.changes
    listed = value["messages"] if "messages" in keys and type(value["messages"]) is list else []
    if (listed and is_message(listed[0])) or (is_message(value) and keys & {"content", "tool_calls"}):
        return Format.chat
    if item.line is None and not item.part:
        raise InvalidInput(
            "This is none of the formats that import knows. If it is one state, pass --format states."
        )
    return Format.states


class Reading:
    """One file. `stem` names the agents that the file does not."""

    def __init__(self, stem: str, chosen: Format | None) -> None:
        self._stem, self._format = stem, chosen
        self._conversation: Conversation | None = None
        self._runs = 0
        self._thread, self._step = stem, ""
        self._calls: dict[str, list[str]] = {}
        self._cause: Cause | None = None

    def changes(self, item: Item) -> Iterator[JsonChange]:
        if item.problem:
            raise InvalidInput(item.problem)
        self._format = self._format or detect(item)
        value, self._runs = item.value, self._runs + 1
        run = self._stem if self._runs == 1 else f"{self._stem}/{self._runs}"
        if self._format is Format.states:
            yield JsonChange(agent_id=self._stem, state=value)
        elif self._format is Format.changes:
            yield self._change(value)
        elif self._format is Format.ag_ui:
            yield from self._event(value)
        elif self._format is Format.swe_agent:
            yield from transcripts.swe_agent(value, run)
        elif self._format is Format.tau_bench:
            yield from transcripts.tau_bench(value, self._stem)
        elif is_message(value):
            if self._conversation is None:
                self._conversation = Conversation(self._stem, "chat")
                yield self._conversation.begin({}, timed(value))
            yield from self._conversation.say(value)
        elif type(value) is list or typed(value, "messages", list):
            yield from transcripts.chat(value, run)
        else:
            raise InvalidInput('Expected a message, or an object with "messages".')

    def _change(self, value: Any) -> JsonChange:
        if type(value) is list:
            return JsonChange(agent_id=self._stem, patch=value)
        kind, cause = typed(value, "kind", str) or "mutate", typed(value, "cause", dict)
        if kind not in _KINDS:
            raise InvalidInput(f'"kind" is one of {", ".join(_KINDS)}.')
        if ("state" in value) == ("patch" in value) and (
            "state" in value or (kind == "mutate" and not cause)
        ):
            raise InvalidInput('Expected either "state" or "patch".')
        texts = {name: name_of(cause, name) for name in ("kind", "name", "id", "error")}
        return JsonChange(
            agent_id=name_of(value, *_AGENT_KEYS) or self._stem,
            state=value.get("state", MISSING),
            patch=typed(value, "patch", list),
            kind=cast(Kind, kind),
            intent=typed(value, "intent", str),
            cause=Cause(**texts, input=cause.get("input")) if cause else None,
            agent_type=typed(value, "type", str),
            tags={name: str(text) for name, text in typed(value, "tags", dict).items()},
            fields=timed(value),
        )

    def _event(self, event: Any) -> Iterator[JsonChange]:
        """A change of state has the step that is running as its intent, and the latest call as its cause."""
        kind, call_id = typed(event, "type", str), name_of(event, "toolCallId", "tool_call_id")
        change = JsonChange(
            agent_id=self._thread, agent_type="ag-ui", intent=self._step or kind.lower(), cause=self._cause
        )
        if kind == "RUN_STARTED":
            self._thread, self._step, self._cause = (
                name_of(event, "threadId", "thread_id") or self._stem,
                "",
                None,
            )
        elif kind in ("STEP_STARTED", "STEP_FINISHED"):
            self._step = name_of(event, "stepName", "step_name") if kind == "STEP_STARTED" else ""
        elif kind == "TEXT_MESSAGE_START":
            self._cause = None
        elif kind == "TOOL_CALL_START":
            self._calls[call_id] = [name_of(event, "toolCallName", "tool_call_name")]
        elif kind == "TOOL_CALL_ARGS" and call_id in self._calls:
            self._calls[call_id].append(typed(event, "delta", str))
        elif kind == "TOOL_CALL_END" and call_id in self._calls:
            name, *pieces = self._calls.pop(call_id)
            change.cause = self._cause = Cause("tool_call", name, call_id, embedded("".join(pieces)) or None)
        elif kind == "STATE_SNAPSHOT":
            if "snapshot" not in event:
                raise InvalidInput('A STATE_SNAPSHOT needs its "snapshot".')
            change.state = event["snapshot"]
        elif kind == "STATE_DELTA":
            change.patch = typed(event, "delta", list)
        elif not kind:
            raise InvalidInput('An event needs its "type".')
        if kind in ("STATE_SNAPSHOT", "STATE_DELTA") or (kind == "TOOL_CALL_END" and change.cause):
            change.fields = timed(event, unit_us=1000 if type(event.get("timestamp")) is int else None)
            yield change


def _is_event(value: Any) -> bool:
    return type(value) is dict and _EVENT_TYPE.fullmatch(str(value.get("type"))) is not None


def _is_patch(value: list[Any]) -> bool:
    return type(value[0]) is dict and {"op", "path"} <= value[0].keys()
