"""Transcripts: chat messages or Responses items, one by one, in a list, or in an object with its set-up.

The two kinds share a reader, since a history that starts with plain messages may go on with items.
"""

from functools import cached_property
from typing import Any

from statelog_schemas.errors import InvalidInput
from statelog_server.ingest.importing.conversation import Conversation
from statelog_server.ingest.importing.entries import ModelReply, SourceEntry
from statelog_server.ingest.importing.fields import dig, name_of, text_of, time_of, usage_of
from statelog_server.ingest.importing.readers.base import FormatReader, each_numbered
from statelog_server.ingest.importing.readers.messages import is_message, message_entry
from statelog_server.ingest.importing.readers.response_items import ItemSequence, is_item, is_response

_LIST_KEYS = ("messages", "input", "items")


class ChatReader(FormatReader):
    agent_type = "chat"

    @staticmethod
    def recognises(value: Any) -> bool:
        if is_message(value):
            return bool(value.keys() & {"content", "tool_calls"})
        return is_message(dig(value, 0)) or is_message(dig(value, "messages", 0))

    @cached_property
    def _sequences(self) -> dict[str, ItemSequence]:
        return {}

    @cached_property
    def _said(self) -> dict[str, list[Any]]:
        """The messages of each agent's latest document."""
        return {}

    def read(self, value: Any) -> None:
        if is_message(value) or is_item(value) or is_response(value):
            conversation = self.conversation(self.stem)
            conversation.add(self.entry(conversation, value))
        elif type(value) is list:
            self._document({}, value)
        elif key := next((key for key in _LIST_KEYS if dig(value, key) and type(value[key]) is list), ""):
            setup = {name: field for name, field in value.items() if name != key}
            answer = setup.pop("output") if key == "input" and type(setup.get("output")) is list else []
            self._document(setup, [*value[key], *answer])
        else:
            if dig(value, "type"):
                self._on_unknown("events")
            raise InvalidInput('Expected a message, or an object with "messages".')

    def entry(self, conversation: Conversation, message: Any) -> SourceEntry:
        sequence = self._sequences.setdefault(conversation.agent_id, ItemSequence(self._on_unknown))
        if is_response(message):
            entry = sequence.whole_response(message)
        elif is_item(message) or (dig(message, "type") and not is_message(message)):
            entry = sequence.entry(message)
        else:
            entry, sequence.in_reply = message_entry(message, self._on_unknown), False
        entry.time_us = time_of(message)
        return entry

    def _on_unknown(self, what: str) -> None:
        self.unknown = self.unknown or what

    def _document(self, setup: dict[str, Any], messages: list[Any]) -> None:
        name = self.next_name()
        agent_id = name_of(setup, "agent", "agent_id", "conversation_id", "id") or name
        conversation = self.conversation(agent_id, {**setup, "messages": []})
        earlier, self._said[agent_id] = self._said.get(agent_id), messages
        # A log of requests repeats the conversation so far in each.
        known = len(earlier) if earlier and messages[: len(earlier)] == earlier else 0
        # The object's own time may be that of its end, so it serves only if the messages have none.
        if not (is_message(dig(messages, 0)) and time_of(messages[0])):
            conversation.earliest_us = time_of(setup) or 0
        if earlier and not known:
            conversation.add(SourceEntry(intent="started again", state={**setup, "messages": []}))
        if system := text_of(setup.get("system") or setup.get("instructions")):
            conversation.add(SourceEntry(system=system))
        # The object's own usage goes to its last reply, unless its messages have theirs.
        usage = None if any(dig(each, "usage") for each in messages) else usage_of(setup.get("usage"))

        def read(message: Any) -> None:
            entry = self.entry(conversation, message)
            if entry.reply:
                entry.reply.model = entry.reply.model or name_of(setup, "model")
            conversation.add(entry)

        each_numbered("Message", messages[known:], read)
        if usage and messages[known:]:
            conversation.add(SourceEntry(intent="usage", reply=ModelReply(usage=usage, is_total=True)))


class ResponsesReader(ChatReader):
    @staticmethod
    def recognises(value: Any) -> bool:
        lists = [[value], value, *(dig(value, key) for key in _LIST_KEYS)]
        items = (item for each in lists if type(each) is list for item in each)
        return any(is_item(item) or is_response(item) for item in items) or is_message(dig(value, "input", 0))
