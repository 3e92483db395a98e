"""Session files of Claude Code. Each block of a reply is a line of its own, and each repeats the usage.

A sub-agent's lines are a "sidechain". Version 1 kept them in the session's file, linked by parentUuid. Later
ones keep them in a file of their own, with an agentId.
"""

import re
from functools import cached_property
from typing import Any

from statelog_schemas.record.cause import Call
from statelog_schemas.record.marks import Family
from statelog_schemas.record.model import Ref
from statelog_server.ingest.importing.conversation import Conversation
from statelog_server.ingest.importing.entries import SourceEntry
from statelog_server.ingest.importing.fields import dig, failure, name_of, text_at, text_of, typed
from statelog_server.ingest.importing.readers.base import FormatReader
from statelog_server.ingest.importing.readers.messages import message_entry

_INTERRUPTED = "[Request interrupted by user"
# Claude Code writes these in the user's name, and asks no model about them.
_NOT_A_PROMPT = re.compile(
    r"\s*<(command-name|local-command-\w+|bash-(input|stdout|stderr)|session-start-hook)>"
)
_BOOKKEEPING = ("file-history-snapshot", "queue-operation", "permission-mode", "custom-title", "last-prompt")


class ClaudeCodeReader(FormatReader):
    agent_type = "claude-code"
    may_be_empty = True

    @staticmethod
    def recognises(value: Any) -> bool:
        kind = text_at(value, "type")
        is_line = kind and "sessionId" in value and value.keys() & {"parentUuid", "isSidechain"}
        return bool(is_line or kind in _BOOKKEEPING or (kind == "summary" and "leafUuid" in value))

    @cached_property
    def _owners(self) -> dict[str, Conversation]:
        """Whose each line was, by its uuid."""
        return {}

    def read(self, value: Any) -> None:
        kind, uuid = typed(value, "type", str), name_of(value, "uuid")
        if uuid in self._owners:
            return
        if kind in ("user", "assistant"):
            entry = _entry(value)
        elif kind == "system" and value.get("subtype") == "api_error":
            error = text_at(value, "error", "error", "error", "message") or value.get("error")
            entry = SourceEntry(intent="retrying", whole=[Call("llm_call", error=failure(error))])
        else:
            if uuid and (owner := self._owners.get(name_of(value, "parentUuid"))):
                self._owners[uuid] = owner
            return
        entry.time_us, entry.run_id = self.time(value), uuid
        conversation = self._conversation_of(value)
        if uuid:
            self._owners[uuid] = conversation
        conversation.add(entry)

    def _conversation_of(self, line: dict[str, Any]) -> Conversation:
        session = name_of(line, "sessionId") or self.stem
        initial: dict[str, Any] = {
            **{key: line[key] for key in ("cwd", "gitBranch", "version") if key in line},
            "messages": [],
        }
        if not line.get("isSidechain"):
            return self.conversation(session, initial)
        earlier = self._owners.get(name_of(line, "parentUuid"))
        if earlier and earlier.family.depth and not line.get("agentId"):
            return earlier
        name = name_of(line, "agentId", "uuid") or "sidechain"
        if session in self.conversations:
            return self.child(self.conversations[session], name, initial)
        return self.conversation(f"{session}/{name}", initial, Ref(session, 0), Family(session, 1))


def _entry(line: dict[str, Any]) -> SourceEntry:
    message = {"role": line["type"], **typed(line, "message", dict)}
    entry, text = message_entry(message), text_of(message.get("content"))
    if line.get("forkedFrom"):
        # It was counted in the session that it was copied from.
        return SourceEntry(intent="copied", message=message)
    if text.startswith(_INTERRUPTED) and not entry.reply:
        entry.prompt, entry.status = None, "stopped"
    elif line.get("isMeta") or line.get("isCompactSummary") or _NOT_A_PROMPT.match(text):
        entry.prompt = None
    if reply := entry.reply:
        reply.piece_of = reply.id
        if line.get("isApiErrorMessage"):
            reply.model, reply.error, reply.output, reply.usage = "", failure(text), None, None
        elif dig(message, "model") == "<synthetic>":
            entry.reply = None
    return entry
