"""Telling a file's format from its first value, and turning each value into changes."""

import re
from collections.abc import Iterator
from typing import Any

from statelog.cause import Cause
from statelog_schemas.errors import InvalidInput
from statelog_server.ingest.changes import JsonChange
from statelog_server.ingest.importing.fields import embedded, name_of, timed, typed
from statelog_server.ingest.importing.files import Item
from statelog_server.ingest.importing.first_release import transcripts
from statelog_server.ingest.importing.first_release.transcripts import FirstTranscript, is_message
from statelog_server.ingest.importing.formats import Format
from statelog_server.ingest.importing.readers.plain import is_change, is_patch, plain_change

FORMATS = (Format.changes, Format.states, Format.chat, Format.swe_agent, Format.tau_bench, Format.ag_ui)
_EVENT_TYPE = re.compile(r"(RUN|STEP|STATE|MESSAGES|TEXT_MESSAGE|TOOL_CALL)_[A-Z_]+")


def parts(item: Item) -> Iterator[Item]:
    """A document that lists runs, events or changes is those. AG-UI's may be in lists by name."""
    value = item.value
    if type(value) is list and value and not is_message(value[0]) and not is_patch(value):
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
    if is_change(value):
        return Format.changes
    listed = value["messages"] if "messages" in keys and type(value["messages"]) is list else []
    if (listed and is_message(listed[0])) or (is_message(value) and keys & {"content", "tool_calls"}):
        return Format.chat
    if item.line is None and not item.part:
        raise InvalidInput(
            "This is none of the formats that import knows. If it is one state, pass --format states."
        )
    return Format.states


class FirstReading:
    """One file. `stem` names the agents that the file does not."""

    def __init__(self, stem: str, chosen: Format | None) -> None:
        self._stem, self.format = stem, chosen
        self._conversation: FirstTranscript | None = None
        self._runs = 0
        self._thread, self._step = stem, ""
        self._calls: dict[str, list[str]] = {}
        self._cause: Cause | None = None

    def changes(self, item: Item) -> Iterator[JsonChange]:
        if item.problem:
            raise InvalidInput(item.problem)
        self.format = self.format or detect(item)
        value, self._runs = item.value, self._runs + 1
        run = self._stem if self._runs == 1 else f"{self._stem}/{self._runs}"
        if self.format is Format.states:
            yield JsonChange(agent_id=self._stem, state=value)
        elif self.format is Format.changes:
            yield plain_change(value, self._stem)
        elif self.format is Format.ag_ui:
            yield from self._event(value)
        elif self.format is Format.swe_agent:
            yield from transcripts.swe_agent(value, run)
        elif self.format is Format.tau_bench:
            yield from transcripts.tau_bench(value, self._stem)
        elif is_message(value):
            if self._conversation is None:
                self._conversation = FirstTranscript(self._stem, "chat")
                yield self._conversation.begin({}, timed(value))
            yield from self._conversation.say(value)
        elif type(value) is list or typed(value, "messages", list):
            yield from transcripts.chat(value, run)
        else:
            raise InvalidInput('Expected a message, or an object with "messages".')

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
