"""Trajectories of mini-swe-agent. Its one tool is bash, and a "user" message is often a command's output.

Version 1 has each command in a fenced block of the reply. Version 2 lists them under "extra".
"""

import re
from typing import Any

from statelog_schemas.record.marks import RunStatus
from statelog_server.ingest.importing.entries import CallRequest, CallResult, ModelReply, SourceEntry
from statelog_server.ingest.importing.fields import (
    dig,
    exit_failure,
    name_of,
    objects,
    text_at,
    text_of,
    usage_of,
)
from statelog_server.ingest.importing.readers.base import FormatReader, each_numbered
from statelog_server.ingest.importing.readers.messages import is_message, message_entry, reply_in
from statelog_server.ingest.importing.readers.response_items import ItemSequence, is_response

_RETURN_CODE = re.compile(r"<returncode>(-?[0-9]{1,9})</returncode>\s*")
_TIMED_OUT = "</command> timed out"
_STOPS = ("LimitsExceeded", "TimeExceeded", "KeyboardInterrupt", "UserInterruption")


class MiniSweAgentReader(FormatReader):
    agent_type = "mini-swe-agent"

    @staticmethod
    def recognises(value: Any) -> bool:
        is_named = text_at(value, "trajectory_format").startswith("mini-swe-agent")
        return is_named or (dig(value, "info", "model_stats") is not None and "messages" in value)

    def read(self, value: Any) -> None:
        messages, info = objects(value, "messages"), value.get("info")
        initial = {key: field for key, field in value.items() if key not in ("info", "messages")}
        conversation = self.conversation(self.next_name(), {**initial, "messages": []})
        times = [self.time(_holder_of_time(message)) for message in messages]
        conversation.earliest_us = next(filter(None, times), 0)
        trajectory, entries = _Trajectory(text_at(info, "config", "model", "model_name")), []
        each_numbered("Message", messages, lambda message: entries.append(trajectory.entry(message)))
        for entry, time_us in zip(entries, times, strict=True):
            entry.time_us = time_us
            conversation.add(entry)
        # The file is saved after each step, and has an exit status only after the last.
        if exit_status := text_at(info, "exit_status"):
            status: RunStatus = "stopped" if exit_status in _STOPS else "failed"
            ending = SourceEntry(
                intent="finished",
                time_us=times[-1] if times else None,
                patch=[{"op": "add", "path": "/info", "value": info}],
                status="succeeded" if exit_status == "Submitted" else status,
                error="" if exit_status == "Submitted" else exit_status,
                ends_agent=True,
            )
            usage = usage_of(None, cost_usd=dig(info, "model_stats", "instance_cost") or None)
            if usage and not any(entry.reply and entry.reply.usage for entry in entries):
                ending.reply = ModelReply(usage=usage, is_total=True)
            conversation.add(ending)


class _Trajectory:
    def __init__(self, model: str) -> None:
        self._model, self._items = model, ItemSequence()
        self._has_task = False
        # The ids of the commands that have no output yet. Those of fenced blocks are empty.
        self._running: list[str] = []

    def entry(self, message: dict[str, Any]) -> SourceEntry:
        if is_response(message):
            entry = self._items.whole_response(message)
        else:
            entry = message_entry(message) if is_message(message) else self._items.entry(message)
        text = text_of(message.get("content") or message.get("output"))
        if entry.reply:
            entry.requests = entry.requests or _commands(message, text)
            self._running = [request.id for request in entry.requests]
        elif entry.intent == "exit":
            # The command that submits has no output but the submission.
            failed = text_at(message, "extra", "exit_status") != "Submitted"
            error = (text or "The agent exited.") if failed else ""
            entry.results = [CallResult(id=each, output=text, error=error) for each in self._running]
        elif dig(message, "extra", "interrupt_type") == "FormatError":
            # The reply that could not be used is kept only here, and it was paid for.
            entry.prompt, entry.reply = None, reply_in(message, "")
            entry.reply.error = text or "FormatError"
        elif entry.results or (self._running and entry.prompt is not None):
            call_id = entry.results[0].id if entry.results else self._running[0]
            self._running = self._running[1:]
            entry.prompt, entry.results = None, [_output(call_id, message, text)]
        elif entry.prompt is not None:
            is_task = not self._has_task or "NewTask" in text_at(message, "extra", "interrupt_type")
            entry.prompt = entry.prompt if is_task or text.startswith("The user added a new task") else None
            self._has_task = True
        if entry.reply:
            entry.reply.model = entry.reply.model or self._model
        entry.outcome = "running"
        return entry


def _holder_of_time(message: dict[str, Any]) -> dict[str, Any]:
    time = dig(message, "extra", "timestamp") or message.get("timestamp")
    return {"time": time or dig(message, "extra", "response", "created") or message.get("created_at")}


def _commands(message: dict[str, Any], text: str) -> list[CallRequest]:
    if type(actions := dig(message, "extra", "actions")) is list:
        commands = [dig(action, "command") for action in actions]
    else:
        # The agent runs nothing unless the reply has exactly one block.
        blocks = [part.partition("\n")[2].partition("\n```") for part in text.split("```bash")[1:]]
        commands = [command.strip() for command, fence, _ in blocks if fence]
        commands = commands if len(commands) == 1 else []
    return [CallRequest(name="bash", input={"command": command}) for command in commands]


def _output(call_id: str, message: dict[str, Any], text: str) -> CallResult:
    extra = message.get("extra")
    code, output = dig(extra, "returncode"), dig(extra, "raw_output")
    if output is None:
        output = text
        if found := _RETURN_CODE.match(text):
            code, output = int(found[1]), text[found.end() :]
            if output.startswith("<output>"):
                output = output.removeprefix("<output>").removeprefix("\n").removesuffix("</output>")
    error = exit_failure(code, text_at(extra, "exception_info") or output)
    if code is None and (_TIMED_OUT in text or (type(extra) is dict and name_of(extra, "interrupt_type"))):
        error = text
    return CallResult(id=call_id, output=output, error=error)
