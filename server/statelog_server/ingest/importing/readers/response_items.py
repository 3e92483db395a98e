"""Items of OpenAI's Responses API, which the OpenAI Agents SDK and Codex keep their histories in."""

from collections.abc import Callable
from typing import Any

from statelog_server.ingest.importing.entries import CallRequest, CallResult, ModelReply, SourceEntry
from statelog_server.ingest.importing.fields import (
    dig,
    embedded,
    exit_failure,
    failure,
    first_of,
    name_of,
    objects,
    plain,
    text_at,
    text_of,
    usage_of,
)
from statelog_server.ingest.importing.readers.messages import is_message, message_entry, said_error

# The provider runs these tools itself, so the item of the call has the result too.
_HOSTED = ("web_search", "file_search", "code_interpreter", "image_generation", "mcp")
_CALLS = {
    *(f"{tool}_call" for tool in _HOSTED),
    *(
        f"{tool}_call"
        for tool in ("function", "custom_tool", "computer", "local_shell", "shell", "apply_patch")
    ),
    *("tool_search_call", "program"),
}
_OUTPUTS = {f"{kind}_output" for kind in _CALLS} | {"tool_search_output"}
_OTHERS = {
    *("reasoning", "mcp_approval_request", "mcp_approval_response", "mcp_list_tools", "item_reference"),
    *("compaction", "compaction_trigger", "additional_tools"),
}
_TYPES = _CALLS | _OUTPUTS | _OTHERS
_INPUT_KEYS = ("arguments", "input", "action", "actions", "operation", "queries", "code", "revised_prompt")


def is_item(value: Any) -> bool:
    """Whether this is an item, and could not as well be a chat message."""
    if is_message(value):
        kind = text_at(value, "content", 0, "type")
        return (kind.startswith(("input_", "output_")) and kind != "input_audio") or (
            value.get("type") == "message" and (kind == "refusal" or "status" in value)
        )
    return text_at(value, "type") in _TYPES


def is_response(value: Any) -> bool:
    return text_at(value, "object") == "response" and type(value.get("output")) is list


class ItemSequence:
    """The items of one conversation, in order. Those that a model made in a row are one reply."""

    def __init__(self, on_unknown: Callable[[str], None] = lambda _: None) -> None:
        self._on_unknown = on_unknown
        self._replies = 0
        self.in_reply = False

    def entry(self, item: dict[str, Any]) -> SourceEntry:
        entry = self._read(item)
        if entry.reply:
            entry.reply = self.piece(entry.reply)
        elif entry.results or entry.prompt is not None:
            self.in_reply = False
        return entry

    def piece(self, reply: ModelReply) -> ModelReply:
        """The reply as a piece of the one that is under way, or else as the first of a new one."""
        self._replies += not self.in_reply
        self.in_reply, reply.piece_of = True, f"reply {self._replies}"
        return reply

    @property
    def latest_reply(self) -> str:
        return f"reply {self._replies}"

    def whole_response(self, response: dict[str, Any]) -> SourceEntry:
        """A response object: one reply, with its model and its usage."""
        pieces = [self._read(item) for item in objects(response, "output")]
        texts = [piece.reply.output for piece in pieces if piece.reply and piece.reply.output]
        self.in_reply = False
        reply = ModelReply(
            model=text_at(response, "model"),
            id=name_of(response, "id"),
            output="\n".join(texts) or None,
            error=text_at(response, "error", "message"),
            usage=usage_of(response.get("usage"), cost_usd=dig(response, "extra", "cost") or None),
        )
        return SourceEntry(
            intent="assistant",
            message=response,
            system=text_at(response, "instructions"),
            reply=reply,
            requests=[request for piece in pieces for request in piece.requests],
            results=[result for piece in pieces for result in piece.results],
            status=next((piece.status for piece in pieces if piece.status), None),
        )

    def _read(self, item: dict[str, Any]) -> SourceEntry:
        if is_message(item):
            entry = message_entry(item, self._on_unknown)
            if entry.reply:
                # This is the id of an item, and not of the call.
                entry.reply.id = ""
            return entry
        kind, call_id = name_of(item, "type"), name_of(item, "call_id", "callId", "id")
        entry = SourceEntry(intent=kind, message=item)
        if kind == "reasoning":
            entry.reply = ModelReply()
        elif kind in _CALLS:
            entry.reply, entry.requests = ModelReply(), [request := _request(kind, call_id, item)]
            if kind.removesuffix("_call") in _HOSTED:
                entry.results = [_result(call_id, item)]
                entry.results[0].name = request.name
        elif kind in _OUTPUTS:
            entry.results = [_result(call_id, item)]
        elif kind == "mcp_approval_request":
            question = {"tool": item.get("name"), "arguments": embedded(item.get("arguments"))}
            entry.requests = [
                CallRequest(kind="approval", name=name_of(item, "name"), id=call_id, input=question)
            ]
            entry.reply, entry.outcome = ModelReply(), "waiting"
        elif kind == "mcp_approval_response":
            entry.results = [CallResult(id=name_of(item, "approval_request_id"), output=item.get("approve"))]
        elif kind not in _TYPES:
            self._on_unknown("items")
        return entry


def _request(kind: str, call_id: str, item: dict[str, Any]) -> CallRequest:
    name, given = name_of(item, "name") or kind.removesuffix("_call"), first_of(item, *_INPUT_KEYS)
    if item.get("arguments") is not None:
        given = embedded(given or "{}")
    return CallRequest(name=name, id=call_id, input=given, may_hand_over=name.startswith("transfer_to_"))


def _result(call_id: str, item: dict[str, Any]) -> CallResult:
    output = plain(first_of(item, "output", "outputs", "results", "result", "tools"))
    result = CallResult(id=call_id, output=output, error=said_error(output))
    if item.get("error") or item.get("status") == "failed":
        result.error = failure(text_at(item, "error", "message") or item.get("error") or output)
    elif code := dig(output, -1, "outcome", "exit_code"):
        result.error = exit_failure(code, text_of([dig(output, -1, "stdout"), dig(output, -1, "stderr")]))
    elif type(output) is str and output.startswith('{"assistant"'):
        # This is how the Agents SDK answers the call that hands over to another agent.
        answer = embedded(output)
        result.handed_to = text_at(answer, "assistant") if len(answer) == 1 else ""
    return result
