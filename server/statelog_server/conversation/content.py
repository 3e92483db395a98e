"""What a message or a result holds: its text, its reasoning, and its images and files."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from statelog_schemas.state import type_tags
from statelog_schemas.state.jsontext import Json
from statelog_server.ingest.importing.fields import dig, embedded, first_of, name_of, text_at, text_of

HIDDEN_REASONING = "[The provider has encrypted this reasoning.]"

_DATA_URL = re.compile(r"data:([\w.+/-]{0,100})[^,]{0,100};base64,")
_IMAGES = ("image", "image_url", "input_image", "image-url", "computer_screenshot")
_FILES = ("file", "input_file", "document", "audio", "input_audio", "video", "binary", "media")
_FILE_URLS = ("document-url", "audio-url", "video-url")
# Where the shapes keep the details of an image or a file, if not in the block itself.
_GEMINI_HOLDERS = ("inline_data", "inlineData", "file_data", "fileData")
_HOLDERS = ("source", "image_url", "file", "input_audio", *_GEMINI_HOLDERS)


class Attachment(NamedTuple):
    is_image: bool
    media_type: str = ""
    name: str = ""
    url: str = ""
    base64: str = ""


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    attachments: list[Attachment] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.attachments)

    def __add__(self, more: "Content") -> "Content":
        return Content(
            paragraphs(self.text, more.text),
            paragraphs(self.reasoning, more.reasoning),
            self.attachments + more.attachments,
        )


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def untagged(value: Json) -> Any:
    """A logged value as plain JSON. A Decimal or a date is its text, and a tuple or a set is a list."""
    if type(value) is list:
        return [*map(untagged, value)]
    if type(value) is not dict:
        return value
    if tag := type_tags.tag_of(value):
        return "[masked]" if value == type_tags.MASKED else untagged(value[tag])
    return {key.removeprefix(type_tags.KEY_PREFIX): untagged(item) for key, item in value.items()}


def as_text(value: Any) -> str:
    return value if type(value) is str else json.dumps(value, ensure_ascii=False)


def same_text(one: str, other: str) -> bool:
    """Whether two texts differ only in their space, or in how they spell the same JSON."""
    if one == other or one.split() == other.split():
        return True
    return one[:1] in ("{", "[") and bool(embedded(one) == embedded(other))


def content_of(given: Any) -> Content:
    """A message's content, which is a string or blocks. Blocks that are calls or results are passed over."""
    if type(given) is dict and not (_is_content(given) or "type" in given):
        return Content(as_text(given))
    blocks = given if type(given) is list else [given]
    return Content(
        text_of([block for block in blocks if not _reasoning_in(block) and not _attachment_in(block)]),
        paragraphs(*map(_reasoning_in, blocks)),
        [*filter(None, map(_attachment_in, blocks))],
    )


def result_of(given: Any) -> Content:
    """What a tool returned. That may be any value, so only text and images are taken out of their blocks."""
    blocks = given if type(given) is list else [given]
    attachments = [*filter(None, map(_attachment_in, blocks))]
    rest = [block for block in blocks if not _attachment_in(block)]
    is_prose = all(_is_text_block(each) or (attachments and type(each) is str) for each in rest)
    if blocks and is_prose:
        return Content(text_of(rest), attachments=attachments)
    return Content(as_text(rest if attachments else given), attachments=attachments)


def _is_text_block(block: Any) -> bool:
    return text_at(block, "type").endswith("text") and type(block.get("text")) is str


def _is_content(block: dict[str, Any]) -> bool:
    return bool(text_at(block, "text") or _attachment_in(block))


def _reasoning_in(block: Any) -> str:
    kind = text_at(block, "type")
    if dig(block, "thought") is True:
        return text_at(block, "text")
    if not (kind.startswith("reasoning") or kind.endswith("thinking")):
        return ""
    said = (block.get(key) for key in ("thinking", "reasoning", "text", "summary", "content"))
    pieces = (piece for each in said for piece in (each if type(each) is list else [each]))
    texts = (piece if type(piece) is str else text_at(piece, "text") for piece in pieces)
    is_hidden = first_of(block, "encrypted_content", "data", "signature")
    return paragraphs(*texts, text_at(block, "reasoning_content", "text")) or (
        HIDDEN_REASONING if is_hidden else ""
    )


def _attachment_in(block: Any) -> Attachment | None:
    if type(block) is not dict:
        return None
    kind = text_at(block, "type") or text_at(block, "kind")
    is_gemini = any(type(block.get(key)) is dict for key in _GEMINI_HOLDERS)
    if not (is_gemini or kind in (*_IMAGES, *_FILES, *_FILE_URLS)):
        return None
    facts = dict(block)
    for key in _HOLDERS:
        facts |= block[key] if type(block.get(key)) is dict else {}

    def fact(*keys: str) -> str:
        return next((facts[key] for key in keys if type(facts.get(key)) is str and facts[key]), "")

    media_type = fact("media_type", "mime_type", "mimeType", "mediaType")
    url = fact("url", "image_url", "file_url", "file_uri", "fileUri", "image") or text_at(
        facts, "image_urls", 0
    )
    data = "" if facts.get("type") == "text" else fact("data", "base64", "file_data")
    if inline := _DATA_URL.match(url or data):
        media_type, data, url = inline[1] or media_type, (url or data)[inline.end() :], ""
    name = name_of(facts, "filename", "display_name", "title", "file_id", "path")
    # A tool's own result may well be {"type": "file", "path": ...}, which is no attachment.
    if not (data or name_of(facts, "file_id") or media_type or (url and kind != "file")):
        return Attachment(True, name=fact("path")) if kind in _IMAGES and "source" in block else None
    return Attachment(kind in _IMAGES or media_type.startswith("image/"), media_type, name, url, data)
