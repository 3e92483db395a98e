"""One message of OpenAI's Chat Completions or of Anthropic's Messages API. Several formats hold these."""

import re
from collections.abc import Callable
from typing import Any

from statelog_schemas.errors import InvalidInput
from statelog_server.ingest.importing.entries import CallRequest, CallResult, ModelReply, SourceEntry
from statelog_server.ingest.importing.fields import (
    dig,
    embedded,
    failure,
    first_of,
    name_of,
    objects,
    plain,
    text_at,
    text_of,
    typed,
    usage_of,
)
from statelog_server.ingest.importing.shapes import is_call

# These formats have no field for a failure, so programs say it in the result. The second is the Agents SDK's.
_SAYS_ERROR = re.compile(r"Error\b|An error occurred while (running the tool|parsing tool arguments)")
_CALL_LISTS = ("tool_calls", "toolCalls")
_KNOWN_KEYS = {*_CALL_LISTS, "function_call", "tool_call_id", "toolCallId"}


def is_message(value: Any) -> bool:
    return type(value) is dict and type(value.get("role")) is str


def message_entry(message: Any, on_unknown: Callable[[str], None] = lambda _: None) -> SourceEntry:
    """`on_unknown` hears of what the message holds in a shape that cannot be read."""
    if not is_message(message):
        raise InvalidInput('A message is an object with a "role".')
    role, content = message["role"], message.get("content")
    entry = SourceEntry(intent=role, message=message)
    for call in (call for key in _CALL_LISTS for call in objects(message, key)):
        entry.requests.append(tool_request(call))
    if function := typed(message, "function_call", dict):
        entry.requests.append(tool_request(function))
    if role in ("tool", "function"):
        entry.results.append(_tool_result(message))
    for block in content if type(content) is list else [content]:
        if type(block) is dict and not _read_block(block, entry) and is_call(block):
            on_unknown("tool calls")

    if role in ("system", "developer"):
        entry.system = text_of(content)
    elif role in ("user", "human") and not (entry.results or entry.requests):
        entry.prompt = text_of(content) or content or ""
    elif role in ("assistant", "ai", "model"):
        entry.reply = reply_in(message, text_of(content) or text_at(message, "refusal"))

    others = {key: value for key, value in message.items() if key not in _KNOWN_KEYS}
    if not all(request.name for request in entry.requests) or (
        not (entry.requests or entry.results) and (is_call(others) or message.keys() & {"toolCallId"})
    ):
        on_unknown("tool calls")
    elif content is None and not entry.requests and message.keys() & {"parts", "text", "message"}:
        on_unknown("messages")
    return entry


def reply_in(message: dict[str, Any], text: str) -> ModelReply:
    """A message has its model and usage itself, or in the provider's response that is kept with it."""
    kept = dig(message, "extra", "response") or message.get("raw_data")
    usage = usage_of(
        message.get("usage") or dig(kept, "usage"), cost_usd=dig(message, "extra", "cost") or None
    )
    model = text_at(message, "model") or text_at(kept, "model")
    return ModelReply(
        model=model, id=name_of(message, "id") or text_at(kept, "id"), output=text or None, usage=usage
    )


def tool_request(call: dict[str, Any]) -> CallRequest:
    """A call as {function: {name, arguments}}, {custom: {name, input}} or {name, arguments}."""
    call_id = name_of(call, "id", "call_id", "tool_call_id")
    if custom := typed(call, "custom", dict):
        return CallRequest(name=name_of(custom, "name"), id=call_id, input=custom.get("input"))
    named = call["function"] if type(call.get("function")) is dict else call
    given = first_of(named, "arguments", "args", "input", "parameters")
    name = name_of(named, "name", "function", "tool_name", "tool")
    return CallRequest(name=name, id=call_id, input={} if given == "" else embedded(given))


def said_error(output: Any) -> str:
    return output if type(output) is str and _SAYS_ERROR.match(output) else ""


def _tool_result(message: dict[str, Any]) -> CallResult:
    output, flag = plain(message.get("content")), first_of(message, "error", "is_error")
    if type(flag) is str and flag:
        error = flag
    elif flag or message.get("status") == "error":
        error = failure(output)
    else:
        error = "" if flag is False else said_error(output)
    call_id = name_of(message, "tool_call_id", "toolCallId") or text_at(message, "tool_call_ids", 0)
    if not call_id and message["role"] == "tool":
        call_id = name_of(message, "id")
    return CallResult(id=call_id, name=name_of(message, "name", "tool_name"), output=output, error=error)


def _read_block(block: dict[str, Any], entry: SourceEntry) -> bool:
    """Anthropic's blocks: tool_use, server_tool_use and mcp_tool_use, and a kind of result for each tool."""
    kind = name_of(block, "type")
    if kind.endswith("tool_use"):
        name, call_id = name_of(block, "name"), name_of(block, "id")
        entry.requests.append(CallRequest(name=name, id=call_id, input=block.get("input")))
    elif kind.endswith("tool_result"):
        content = block.get("content")
        failed = block.get("is_error") or text_at(content, "type").endswith("_error")
        error = failure(text_at(content, "error_code") or content) if failed else ""
        entry.results.append(CallResult(id=name_of(block, "tool_use_id"), output=plain(content), error=error))
    else:
        return False
    return True
