"""One message of a state, in any of the shapes that frameworks and imports keep.

The readers of the import formats find its calls and results. This adds what they have no use for.
"""

from dataclasses import dataclass, field
from typing import Any

from statelog_schemas.errors import InvalidInput
from statelog_schemas.state.jsontext import Json
from statelog_server.conversation.content import (
    HIDDEN_REASONING,
    Content,
    as_text,
    content_of,
    paragraphs,
    untagged,
)
from statelog_server.ingest.importing.entries import CallRequest, CallResult, SourceEntry
from statelog_server.ingest.importing.fields import dig, name_of, objects, text_at, text_of, typed
from statelog_server.ingest.importing.readers import adk, openhands, pydantic_ai
from statelog_server.ingest.importing.readers.messages import is_message, message_entry
from statelog_server.ingest.importing.readers.response_items import ItemSequence, is_item, is_response

_ROLES = {
    **dict.fromkeys(("ai", "AIMessageChunk", "model", "agent"), "assistant"),
    "human": "user",
    "developer": "system",
    "function": "tool",
}
_LANGCHAIN_TYPES = ("human", "ai", "AIMessageChunk", "system", "tool", "function")


@dataclass
class Utterance:
    """`role` is empty for a bare string, whose sender only the record's calls can tell."""

    role: str
    content: Content = field(default_factory=Content)
    author: str = ""
    id: str = ""
    model: str = ""
    requests: list[CallRequest] = field(default_factory=list)
    results: list[CallResult] = field(default_factory=list)
    # A system prompt that comes in the same message.
    system: str = ""
    # It is one of several items that together are a model's reply.
    is_piece: bool = False

    def spelled(self) -> str:
        """All that it says, to tell an edit by and to show it."""
        return paragraphs(
            self.system,
            self.content.reasoning,
            self.content.text,
            *(f"[{each.name or each.url or each.media_type}]" for each in self.content.attachments),
            *(f"{each.name}({as_text(each.input)})" for each in self.requests),
            *(each.error or as_text(each.output) for each in self.results),
        )


def utterance_of(logged: Json) -> Utterance | None:
    """None for a value that is no message in a known shape."""
    try:
        return _read(untagged(logged))
    except InvalidInput:
        return None


def _read(message: Any) -> Utterance | None:
    match message:
        case str():
            return Utterance("", Content(message))
        case [str(role), str() | list() as content] if _role(role) in ("user", "assistant", "system"):
            return Utterance(_role(role), content_of(content))
        case {"kind": "request" | "response", "parts": list()}:
            return _pydantic_ai(message)
        case {"parts": list()}:
            return _gemini(message, message) if message.keys() & {"role", "author"} else None
        case {"author": str(), "content": {"parts": list()}}:
            return _gemini(message, message["content"])
        case {"type": str(kind), "data": {"content": _} as inner} if kind in _LANGCHAIN_TYPES:
            return _chat({**inner, "role": kind})
        case {"type": str(kind), "content": _} if kind in _LANGCHAIN_TYPES and "role" not in message:
            return _chat({**message, "role": kind})
        case {"source": "system" | "user" | "agent" as source, "step_id": _}:
            return _atif(message, _role(source))
    if is_response(message):
        pieces = (_read(item) for item in objects(message, "output"))
        joined = sum((piece.content for piece in pieces if piece), Content())
        return _with_calls(Utterance("assistant", joined), ItemSequence().whole_response(message))
    if is_message(message):
        return _chat(message)
    if is_item(message):
        return _response_item(message)
    return _openhands(message) if openhands.is_event(message) else None


def _role(given: str) -> str:
    return _ROLES.get(given, given)


def _with_calls(said: Utterance, entry: SourceEntry) -> Utterance:
    said.requests, said.results = entry.requests, entry.results
    said.model = entry.reply.model if entry.reply else ""
    return said


def _chat(message: dict[str, Any]) -> Utterance:
    """OpenAI's and Anthropic's messages, and LangChain's once they have a role."""
    role = _role(message["role"])
    said = Utterance(role, id=name_of(message, "id"), is_piece=role == "assistant" and is_item(message))
    _with_calls(said, message_entry({**message, "role": role}))
    said.model = said.model or text_at(message, "response_metadata", "model_name")
    if role != "tool":
        holders = (message, message.get("additional_kwargs"))
        thoughts = (text_at(each, key) for each in holders for key in ("reasoning_content", "reasoning"))
        said.content = content_of(message.get("content") or text_at(message, "refusal"))
        said.content.reasoning = said.content.reasoning or next(filter(None, thoughts), "")
        said.author = name_of(message, "name")
    return said


def _response_item(item: dict[str, Any]) -> Utterance:
    entry = ItemSequence().entry(item)
    said = Utterance("assistant" if entry.reply else "tool", is_piece=bool(entry.reply))
    if item["type"] == "reasoning":
        said.content = content_of(item)
    elif item["type"] == "image_generation_call" and (image := text_at(item, "result")):
        entry.results[0].output = {"type": "image", "data": image}
    return _with_calls(said, entry)


def _pydantic_ai(message: dict[str, Any]) -> Utterance:
    parts = objects(message, "parts")

    def contents(*kinds: str) -> list[Any]:
        found = (part.get("content") for part in parts if part.get("part_kind") in kinds)
        return [block for each in found for block in (each if type(each) is list else [each])]

    if message["kind"] == "response":
        entry = pydantic_ai.response_entry(message, parts)
        answer = entry.reply.output if entry.reply else None
        thoughts = contents("thinking")
        content = Content(
            "" if answer is None else as_text(answer),
            text_of(thoughts) or (HIDDEN_REASONING if thoughts else ""),
            content_of(contents("file")).attachments,
        )
        return _with_calls(Utterance("assistant", content), entry)
    said = Utterance("user", content_of(contents("user-prompt")), system=text_of(contents("system-prompt")))
    for part in parts:
        kind = part.get("part_kind")
        if (
            kind in ("tool-return", "retry-prompt")
            and part.get("tool_name")
            and not pydantic_ai.is_output(part)
        ):
            said.results.append(pydantic_ai.tool_result(part))
        elif kind in ("retry-prompt", "retry-feedback"):
            said.system = paragraphs(said.system, as_text(part.get("content")))
    return said


def _gemini(event: dict[str, Any], content: dict[str, Any]) -> Utterance:
    """A message of Gemini, as Google's ADK keeps it in an event and our adapter without one."""
    entry, parts = SourceEntry(), [*map(adk.snake_fields, objects(content, "parts"))]
    for part in parts:
        adk.read_part(part, adk.snake_fields(event.get("actions") or {}), entry)
    author = name_of(event, "author")
    role = _role(text_at(content, "role") or ("user" if author == "user" else "model"))
    return _with_calls(Utterance(role, content_of(parts), "" if author == "user" else author), entry)


def _atif(step: dict[str, Any], role: str) -> Utterance:
    """Its record has the step's tool calls. What was observed without any is kept too."""
    said = Utterance(
        role, content_of(step.get("message")) + Content(reasoning=text_at(step, "reasoning_content"))
    )
    if not step.get("tool_calls"):
        seen = (each for each in objects(typed(step, "observation", dict), "results") if each.get("content"))
        said.results = [
            CallResult(id=name_of(each, "source_call_id"), output=each["content"]) for each in seen
        ]
    return said


def _openhands(event: dict[str, Any]) -> Utterance | None:
    """Its record has the event's calls, and what the agent said with them."""
    if event.get("kind") == "MessageEvent":
        return _read(event.get("llm_message"))
    if event.get("action") == "message":
        urls = dig(event, "args", "image_urls")
        images = [{"type": "image", "url": url} for url in urls] if type(urls) is list else []
        return Utterance(_role(event["source"]), content_of([text_at(event, "args", "content"), *images]))
    if event.get("action") == "system" or event.get("kind") == "SystemPromptEvent":
        return Utterance("system", content_of(event.get("system_prompt") or dig(event, "args", "content")))
    if event.get("kind") == "ActionEvent":
        content = Content(text_of(event.get("thought")), text_at(event, "reasoning_content"))
        return (
            Utterance("assistant", content, id=name_of(event, "llm_response_id"))
            if content
            else Utterance("")
        )
    is_call = event.keys() & {"tool_call_metadata", "tool_call_id"} or event.get("action") == "finish"
    return Utterance("") if is_call else None
