"""Session files ("rollouts") of Codex: Responses items, with events that tell of turns and tokens.

Most events repeat an item for the screen, and are passed over. The earliest files have bare items.
"""

import re
from typing import Any

from statelog_schemas.record.cause import Call, Usage
from statelog_schemas.record.marks import Family
from statelog_schemas.record.model import Ref
from statelog_server.ingest.importing.conversation import Conversation
from statelog_server.ingest.importing.entries import CallResult, ModelReply, SourceEntry
from statelog_server.ingest.importing.fields import (
    dig,
    embedded,
    exit_failure,
    name_of,
    text_at,
    text_of,
    typed,
    usage_of,
)
from statelog_server.ingest.importing.readers.base import FormatReader
from statelog_server.ingest.importing.readers.response_items import ItemSequence

_LINES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
# Codex gives the model its context in messages that have the user's role.
_CONTEXT = re.compile(
    r"\s*(<(skill|[a-z]+(_[a-z]+)+|permissions instructions)[ >]|# AGENTS\.md instructions)"
)
# These lines come before a command's output. They differ from call to call, which would hide a loop.
_HEADER = re.compile(
    r"(?:(?:Chunk ID|Wall time|Original token count|Total output lines): [^\n]*\n"
    r"|(?:Exit code:|Process exited with code) (?P<code>-?[0-9]{1,9})\n"
    r"|Process running with [^\n]*\n|Script completed\n|Wall time [^\n]*\n){1,8}Output:\n?"
)
_TOOL_FAILED = re.compile(
    r"(apply_patch verification failed|failed to parse function arguments|unsupported call)"
)
_UUID_7 = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[0-9a-f-]{17}")
# A fork writes its copy of the history at once, within this time of its first line.
_COPYING_US = 1_000_000


class CodexReader(FormatReader):
    agent_type = "codex"
    may_be_empty = True
    _thread: "_Thread | None" = None

    @staticmethod
    def recognises(value: Any) -> bool:
        if type(value) is dict and {"id", "timestamp", "instructions"} <= value.keys():
            return value.keys() <= {"id", "timestamp", "instructions", "git"}
        return text_at(value, "type") in _LINES and type(value.get("payload")) is dict

    def read(self, value: Any) -> None:
        kind, payload = typed(value, "type", str), typed(value, "payload", dict)
        if self._thread is None:
            meta = payload if kind == "session_meta" else {} if kind else value
            self._thread = _Thread(self._conversation_of(meta), meta, self.time(value))
        if kind and "payload" not in value:
            kind, payload = "response_item", value
        if kind in _LINES:
            self._thread.read(kind, payload, self.time(value), value.get("ordinal"))

    def _conversation_of(self, meta: dict[str, Any]) -> Conversation:
        agent_id = name_of(meta, "id") or self.stem
        initial: dict[str, Any] = {
            **{key: meta[key] for key in ("cwd", "git", "cli_version") if key in meta},
            "messages": [],
        }
        spawn = dig(meta, "source", "subagent", "thread_spawn")
        parent = name_of(meta, "parent_thread_id") or text_at(spawn, "parent_thread_id")
        if not parent or parent == agent_id:
            return self.conversation(agent_id, initial)
        # All threads of a family share the id of its first as their session_id.
        root = session if (session := name_of(meta, "session_id")) not in ("", agent_id) else parent
        depth = depth if type(depth := dig(spawn, "depth")) is int and 0 < depth < 1000 else 1
        return self.conversation(agent_id, initial, Ref(parent, 0), Family(root, depth))


class _Thread:
    def __init__(self, conversation: Conversation, meta: dict[str, Any], time_us: int | None) -> None:
        self._conversation, self._items = conversation, ItemSequence()
        self._provider, self._model = text_at(meta, "model_provider"), ""
        self._system = text_at(meta, "base_instructions", "text") or text_at(meta, "instructions")
        self._time_us = self._began_us = time_us
        self._own_from = meta.get("subagent_history_start_ordinal")
        self._in_copy, self._copy_has_turn_ids = bool(meta.get("forked_from_id")), False
        self._turn_id, self._in_turn = "", False
        # A prompt comes both as an item and as an event, in either order. This is the one that was seen.
        self._prompt_from = ""
        self._totals: Any = None
        self._awaits_usage = False
        # Early releases report a reply's tokens before its items.
        self._early_usage: Usage | None = None

    def read(self, kind: str, payload: dict[str, Any], time_us: int | None, ordinal: Any) -> None:
        self._time_us = time_us
        if kind == "turn_context":
            self._model = name_of(payload, "model") or self._model
        if self._is_copied(payload, ordinal):
            # It was counted in the thread that it comes from.
            self._totals = dig(payload, "info", "total_token_usage") or self._totals
            if kind == "response_item":
                self._add(SourceEntry(intent="copied", message=payload))
        elif kind == "response_item":
            self._item(payload)
        elif kind == "event_msg":
            self._event(name_of(payload, "type"), payload)
        elif kind == "compacted":
            self._count_early_usage()

    def _is_copied(self, payload: dict[str, Any], ordinal: Any) -> bool:
        if type(self._own_from) is int and type(ordinal) is int:
            return ordinal < self._own_from
        turn_id, thread_id = name_of(payload, "turn_id"), self._conversation.agent_id
        if self._in_copy and _UUID_7.fullmatch(turn_id) and _UUID_7.fullmatch(thread_id):
            # Such ids start with their time, so a turn that is older than the thread is a copy.
            self._in_copy = self._copy_has_turn_ids = turn_id[:13] < thread_id[:13]
        elif self._in_copy and not self._copy_has_turn_ids:
            self._in_copy = bool(
                self._time_us and self._began_us and self._time_us - self._began_us < _COPYING_US
            )
        return self._in_copy

    def _add(self, entry: SourceEntry) -> None:
        entry.time_us, entry.run_id = self._time_us, self._turn_id
        # Where the file tells of turns, only their events end a run.
        entry.outcome = "running" if self._in_turn else entry.outcome
        self._conversation.add(entry)

    def _is_new_prompt(self, source: str) -> bool:
        is_new = self._prompt_from in ("", source)
        self._prompt_from = source if is_new else ""
        if is_new:
            self._count_early_usage()
            self._items.in_reply = self._awaits_usage = False
        return is_new

    def _item(self, item: dict[str, Any]) -> None:
        was_in_reply = self._items.in_reply
        entry = self._items.entry(item)
        entry.system = ""
        if entry.prompt is not None and (
            _CONTEXT.match(text_of(entry.prompt)) or not self._is_new_prompt("item")
        ):
            entry.prompt = None
        if entry.reply:
            self._prompt_from, entry.reply.model = "", self._model
            entry.system, self._system = self._system, ""
            if not was_in_reply:
                entry.reply.usage, self._early_usage = self._early_usage, None
                self._awaits_usage = entry.reply.usage is None
        for result in entry.results:
            _read_output(result)
        self._add(entry)

    def _event(self, kind: str, event: dict[str, Any]) -> None:
        if kind == "user_message" and self._is_new_prompt("event"):
            self._add(SourceEntry(intent="user", prompt=text_at(event, "message")))
        elif kind == "token_count":
            self._tokens(event.get("info"))
        elif kind in ("task_started", "turn_started"):
            self._turn_id, self._in_turn = name_of(event, "turn_id"), True
        elif kind == "error":
            self._end_turn(SourceEntry(status="failed", error=text_at(event, "message")))
        elif kind == "turn_aborted":
            self._end_turn(SourceEntry(status="stopped", error=text_at(event, "reason")))
        elif kind in ("task_complete", "turn_complete"):
            error = text_at(event, "error", "message")
            self._end_turn(SourceEntry(status="failed" if error else "succeeded", error=error))

    def _end_turn(self, entry: SourceEntry) -> None:
        self._count_early_usage()
        self._in_turn = self._items.in_reply = False
        self._prompt_from, entry.intent = "", f"run {entry.status}"
        self._add(entry)
        self._turn_id = ""

    def _tokens(self, info: Any) -> None:
        totals = dig(info, "total_token_usage")
        usage = usage_of(dig(info, "last_token_usage"), self._provider)
        # The event is sent again whenever the rate limits change, with the same totals.
        if (
            not usage
            or not (usage.input_tokens or usage.output_tokens)
            or (totals and totals == self._totals)
        ):
            return
        self._totals, self._items.in_reply = totals, False
        if self._awaits_usage:
            self._awaits_usage = False
            reply = ModelReply(model=self._model, usage=usage, piece_of=self._items.latest_reply)
            self._add(SourceEntry(intent="usage", reply=reply))
        else:
            self._count_early_usage()
            self._early_usage = usage

    def _count_early_usage(self) -> None:
        """No items have followed these tokens, so their call left none, as a compaction does."""
        if self._early_usage:
            call, self._early_usage = Call("llm_call", self._model, usage=self._early_usage), None
            self._add(SourceEntry(intent="usage", whole=[call]))


def _read_output(result: CallResult) -> None:
    """Takes a command's output out of its wrapping, which is JSON in early releases and a header in later."""
    if type(text := result.output) is not str:
        return
    wrapped: Any = embedded(text) if text.startswith('{"output"') else None
    if dig(wrapped, "metadata", "exit_code") is not None:
        result.output, result.seconds = wrapped.get("output"), wrapped["metadata"].get("duration_seconds")
        result.error = exit_failure(wrapped["metadata"]["exit_code"], result.output)
    elif header := _HEADER.match(text):
        result.output = text[header.end() :]
        result.error = exit_failure(int(header["code"] or 0), result.output)
    elif _TOOL_FAILED.match(text):
        result.error = text
