"""The many ways in which spans carry messages, read into one form.

A message has a `role` and may have `content`. An assistant's may have `tool_calls`, each with an `id`, a
`name` and `arguments`. A tool's result has the role "tool" and a `tool_call_id`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress

from statelog_schemas.errors import InvalidInput
from statelog_schemas.state import jsontext
from statelog_schemas.state.jsontext import Json
from statelog_server.ingest.otlp.wire import VALUE_DEPTH_MAX, Attributes

Message = dict[str, Json]

# A longer text, argument or result is cut.
CONTENT_LENGTH_MAX = 250_000
NAME_LENGTH_MAX = 300
# JSON text inside an attribute stays text if it has more objects and lists than this, or more commas.
EMBEDDED_VALUES_MAX = 200_000

_ROLES = {"human": "user", "ai": "assistant", "model": "assistant", "developer": "system", "function": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_INDEX = re.compile("[0-9]{1,9}")


def embedded(value: Json) -> Json:
    """The object or list that a string spells in JSON, or else the value itself."""
    if type(value) is not str or value.lstrip()[:1] not in ("{", "["):
        return value
    if max(value.count("{") + value.count("["), value.count(",")) <= EMBEDDED_VALUES_MAX:
        with suppress(InvalidInput):
            if not jsontext.nests_deeper(parsed := jsontext.loads(value), VALUE_DEPTH_MAX):
                return parsed
    return value


def bounded(value: Json) -> Json:
    text = value if type(value) is str else jsontext.dumps(value)
    if len(text) <= CONTENT_LENGTH_MAX:
        return None if jsontext.nests_deeper(value, 2 * VALUE_DEPTH_MAX) else value
    return f"{text[:CONTENT_LENGTH_MAX]} [cut: {len(text) - CONTENT_LENGTH_MAX:,} more characters]"


def label(value: Json) -> str:
    """A name or an id."""
    return str(value)[:NAME_LENGTH_MAX] if type(value) in (str, int) else ""


def first_of(holder: Json, *names: str) -> Json:
    if type(holder) is dict:
        for name in names:
            if (found := holder.get(name)) is not None and found != "":
                return found
    return None


def unflattened(attributes: Attributes, prefix: str) -> list[Json]:
    """The list that keys such as `prefix.0.role` spell."""
    tree: dict[str, Json] = {}
    for key, value in attributes.items():
        if key.startswith(prefix) and key[len(prefix) : len(prefix) + 1] == ".":
            *steps, last = key[len(prefix) + 1 :].split(".", 12)
            node = tree
            for step in steps:
                if type(node.get(step)) is not dict:
                    node[step] = {}
                node = node[step]
            node[last] = value
    return listed(tree)


def listed(value: Json) -> list[Json]:
    """The items of a list, or of an object whose keys are their numbers."""
    if type(value) is dict:
        return [value[key] for key in sorted(filter(_INDEX.fullmatch, value), key=int)]
    return value if type(value) is list else []


def messages_in(given: Json, role: str) -> list[Message]:
    """`role` is that of a message which names none."""
    given = embedded(given)
    items = given if type(given) is list else [given] if given else []
    return [message for item in items for message in _read(item, role)]


def text_of(messages: list[Message]) -> str:
    return "\n\n".join(each["content"] for each in messages if type(each.get("content")) is str)


def _read(item: Json, usual_role: str) -> Iterator[Message]:
    item = {"content": item} if type(item) is str else _inside(item, "message")
    if type(item) is not dict:
        return
    role = label(item.get("role")).lower() or usual_role
    role = _ROLES.get(role, role)
    body = first_of(item, "parts", "contents", "content")
    if body is None and item.get("type") in _TEXT_PARTS:
        body = [item]
    if role == "tool" and "parts" not in item and "contents" not in item:
        yield _result(first_of(item, "tool_call_id", "id"), body)
        return
    # Some write a list of parts as JSON text. A user may also have typed JSON, which stays as it is.
    parsed = embedded(body)
    if type(parsed) is list and parsed and all(first_of(each, "type") for each in parsed):
        body = (
            parsed
            if any(each["type"] in (*_TEXT_PARTS, "tool_use", "tool_result") for each in parsed)
            else body
        )
    texts, others = [], []
    calls = [_call(_inside(each, "tool_call")) for each in listed(embedded(item.get("tool_calls")))]
    if name := item.get("function_call_name"):
        calls.append(_call({"name": name, "arguments": item.get("function_call_arguments_json")}))
    for part in [body] if type(body) is str else listed(body):
        part = {"type": "text", "text": part} if type(part) is str else _inside(part, "message_content")
        kind = label(first_of(part, "type"))
        if kind in _TEXT_PARTS or (not kind and first_of(part, "text")):
            if type(text := first_of(part, "content", "text")) is str:
                texts.append(text)
        elif kind in ("tool_call", "tool_use", "tool-call") or first_of(part, "function_call"):
            calls.append(_call(_inside(part, "function_call")))
        elif kind in ("tool_call_response", "tool_result", "tool-result") or first_of(
            part, "function_response"
        ):
            part = _inside(part, "function_response")
            yield _result(
                first_of(part, "id", "tool_use_id", "toolCallId"),
                first_of(part, "response", "result", "content", "output"),
            )
        elif kind and kind not in ("reasoning", "thinking"):
            # An image or a file is named, and its bytes are left out.
            others.append(f"[{kind}]")
    content = bounded("\n".join([*texts, *others]))
    if role == "tool":
        if content:
            yield _result(first_of(item, "tool_call_id", "id"), content)
    elif content or calls:
        yield (
            {"role": role}
            | ({"content": content} if content else {})
            | ({"tool_calls": calls} if calls else {})
        )


def _inside(value: Json, wrapper: str) -> Json:
    return found if type(found := first_of(value, wrapper)) is dict else value


def _call(given: Json) -> dict[str, Json]:
    function = _inside(given, "function")
    arguments = embedded(first_of(function, "arguments", "args", "input"))
    return {
        "id": label(first_of(given, "id", "toolCallId")),
        "name": label(first_of(function, "name", "toolName")),
        "arguments": {} if arguments is None else bounded(arguments),
    }


def _result(call_id: Json, content: Json) -> Message:
    return {"role": "tool", "tool_call_id": label(call_id), "content": bounded(embedded(content))}
