"""Steps as the JSON of the API, within limits of size."""

import base64
import binascii
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress, count
from operator import ne
from typing import Any, cast

from statelog_history.queries.describe import named
from statelog_schemas.api.conversation import AttachmentJson, ConversationItem, ConversationStep, StepChange
from statelog_schemas.limits import MIB
from statelog_schemas.prices import Prices
from statelog_schemas.state import jsontext
from statelog_schemas.state.pointer import MISSING
from statelog_schemas.times import format_us
from statelog_server.conversation.content import Attachment, Content, as_text, same_text
from statelog_server.conversation.items import FieldChange, StoryItem, StoryStep
from statelog_server.ingest.importing.fields import embedded, first_of

ITEMS_MAX = 1000
CHANGES_MAX = 100
ATTACHMENTS_MAX = 20
NAME_LENGTH_MAX = 300
URL_LENGTH_MAX = 2000
# Past this, an answer loses its images and then has its texts cut shorter. One version may take more.
ANSWER_BYTES_MAX = 4 * MIB
STEP_BYTES_MAX = 32 * MIB
TEXT_LENGTH_MIN = 20

SUMMED = ("input_tokens", "output_tokens", "cost_usd")
_SIGNATURES = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"RIFF": "image/webp",
}
_URL_SAFE = str.maketrans("-_", "+/")


@dataclass
class StepShower:
    prices: Prices
    text_max: int
    image_bytes_max: int

    def show(self, steps: Sequence[StoryStep], since: int, is_one_version: bool) -> list[ConversationStep]:
        """Those of the steps that were made or revised at the version `since` or later."""
        self._totals = self._run_totals(steps)
        chosen = [step for step in steps if step.revised_at >= since]
        while True:
            shown = [*map(self._step, chosen)]
            fits = jsontext.size(shown) <= (STEP_BYTES_MAX if is_one_version else ANSWER_BYTES_MAX)
            if fits or (self.text_max <= TEXT_LENGTH_MIN and not self.image_bytes_max):
                return shown
            if self.image_bytes_max:
                self.image_bytes_max = 0
            else:
                self.text_max = max(TEXT_LENGTH_MIN, min(self.text_max, MIB) // 4)

    def _run_totals(self, steps: Sequence[StoryStep]) -> dict[StoryItem, dict[str, Any]]:
        """For the item that ends a run, what the run has used. That needs its start to be among the steps."""
        totals: dict[StoryItem, dict[str, Any]] = {}
        starts: dict[str, StoryStep] = {}
        used: dict[str, dict[str, Any]] = defaultdict(dict)
        for step in steps:
            for item in step.items:
                sums = used[step.run_id]
                sums |= {
                    name: sums.get(name, 0) + it
                    for name, it in usage_of(item, self.prices).items()
                    if name in SUMMED
                }
                if item.kind == "run" and item.status == "started":
                    starts[item.id] = step
                elif item.kind == "run" and item.status not in ("resumed", "waiting") and item.id in starts:
                    start = starts[item.id]
                    is_timed = not (start.time_unknown or step.time_unknown)
                    totals[item] = sums | (
                        {"seconds": (step.time_us - start.time_us) / 1e6} if is_timed else {}
                    )
        return totals

    def _step(self, step: StoryStep) -> ConversationStep:
        optional = {
            "sources": [*map(named, step.sources[:ATTACHMENTS_MAX])],
            "items_left_out": max(0, len(step.items) - ITEMS_MAX),
            "changes_left_out": max(0, len(step.changes) - CHANGES_MAX),
        }
        shown = {
            "version": step.version,
            "last_version": step.last_version,
            "time": None if step.time_unknown else format_us(step.time_us),
            "intent": step.intent[:NAME_LENGTH_MAX],
            "run_id": step.run_id[:NAME_LENGTH_MAX],
            "items": [*map(self._item, step.items[-ITEMS_MAX:])],
            "changes": [shown_change(each, self.text_max) for each in step.changes[:CHANGES_MAX]],
        }
        return cast(ConversationStep, shown | _filled(optional))

    def _item(self, item: StoryItem) -> ConversationItem:
        texts, attachments = texts_of(item)
        names = {"role": item.role, "author": item.author, "name": item.name, "id": item.id}
        shown = {
            "kind": item.kind,
            **{member: text[:NAME_LENGTH_MAX] for member, text in names.items()},
            "status": _status(item, texts),
            **{member: text[: self.text_max] for member, text in texts.items()},
            "attachments": [*map(self._attachment, attachments[:ATTACHMENTS_MAX])],
            "usage": self._totals.get(item) or usage_of(item, self.prices),
            "agents": item.agents,
            "count": item.count,
            "last_version": item.last_version if item.last_version > item.step.version else None,
            "cut": any(len(text) > self.text_max for text in texts.values()),
        }
        if item.kind == "edit":
            shown["old"], shown["text"] = where_they_differ(texts["old"], texts["text"], self.text_max)
        went_back = {} if item.to_version is None else {"to_version": item.to_version}
        return cast(ConversationItem, _filled(shown) | went_back)

    def _attachment(self, attachment: Attachment) -> AttachmentJson:
        size = len(attachment.base64.rstrip("=")) * 3 // 4
        shown = {
            "kind": "image" if attachment.is_image else "file",
            "media_type": attachment.media_type[:NAME_LENGTH_MAX],
            "name": attachment.name[:NAME_LENGTH_MAX],
            "url": attachment.url[:URL_LENGTH_MAX],
            "bytes": size,
        }
        if attachment.is_image and 0 < size <= self.image_bytes_max:
            shown |= _image(attachment.base64)
        return cast(AttachmentJson, _filled(shown))


def usage_of(item: StoryItem, prices: Prices) -> dict[str, Any]:
    if item.usage is None:
        return {}
    cost = prices.cost_usd(item.name, item.usage, item.step.time_us)
    return item.usage.known() | ({} if cost is None else {"cost_usd": cost})


def texts_of(item: StoryItem) -> tuple[dict[str, str], list[Attachment]]:
    """An item's texts by the names that they have in the API, and its images and files."""
    is_call = item.kind in ("tool_call", "approval", "handoff", "directive")
    return _of_call(item) if is_call else _of_message(item)


def shown_change(change: FieldChange, text_max: int) -> StepChange:
    values = {side: it for side, it in (("old", change.old), ("new", change.new)) if it is not MISSING}
    is_text = all(type(value) is str for value in values.values())
    texts = {
        side: as_text(it) if is_text or type(it) is not str else jsontext.dumps(it)
        for side, it in values.items()
    }
    cut = {"cut": True} if any(len(text) > text_max for text in texts.values()) else {}
    if len(texts) == 2:
        texts["old"], texts["new"] = where_they_differ(texts["old"], texts["new"], text_max)
    else:
        texts = {side: text[:text_max] for side, text in texts.items()}
    shown = {"op": change.op, "path": change.path[:URL_LENGTH_MAX], **texts, "is_text": is_text, **cut}
    return cast(StepChange, shown)


def where_they_differ(old: str, new: str, text_max: int) -> tuple[str, str]:
    if max(len(old), len(new)) <= text_max:
        return old, new
    shared = next(compress(count(), map(ne, old, new)), min(len(old), len(new)))
    skipped = max(0, shared - text_max // 4)
    mark = "…" if skipped else ""
    return (mark + old[skipped:])[:text_max], (mark + new[skipped:])[:text_max]


def _filled(members: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in members.items() if value}


def _image(text: str) -> dict[str, str]:
    """Its type is told by its bytes, whatever the message claims. pydantic writes the base64 of URLs."""
    try:
        data = base64.b64decode("".join(text.translate(_URL_SAFE).split()).rstrip("=") + "==")
    except (binascii.Error, ValueError):
        return {}
    kind = next((kind for start, kind in _SIGNATURES.items() if data.startswith(start)), None)
    return {"media_type": kind, "data": base64.b64encode(data).decode()} if kind else {}


def _of_message(item: StoryItem) -> tuple[dict[str, str], list[Attachment]]:
    said = item.output or Content()
    content = item.content if item.pieces else said
    # A user's message may wrap what was typed, and a reply's call may have only its first piece.
    is_other = item.is_reply and "".join(said.text.split()) not in "".join(content.text.split())
    texts = {
        "text": content.text or said.text,
        "reasoning": content.reasoning,
        "old": item.old,
        "input": item.input,
        "output": said.text if is_other and content.text and not same_text(said.text, content.text) else "",
        "error": item.error,
    }
    return texts, content.attachments


def _of_call(item: StoryItem) -> tuple[dict[str, str], list[Attachment]]:
    """The call knows what really came of it. The message knows what the model was told."""
    result = item.result or Content()
    if item.output is None and not item.error:
        outcome = {"error": item.result_error} if item.result_error else {"output": result.text}
        return {"input": item.input} | (outcome if item.kind != "handoff" else {}), result.attachments
    output = item.output or Content()
    told = item.result_error or result.text
    is_same = told in item.error or same_text(told, output.text) or item.kind != "tool_call"
    # The OpenAI Agents SDK gives the model a dict or a list as Python prints it.
    is_same = is_same or (told[:1] in ("{", "[") and told == str(embedded(output.text)))
    # ADK wraps a result that is no object, and some adapters log the wrapping.
    is_wrapped = embedded(output.text) == {"result": embedded(told)}
    texts = {"input": item.input, "output": told if is_wrapped else output.text, "error": item.error}
    return texts | {"told": "" if is_same or is_wrapped else told}, output.attachments or result.attachments


def _status(item: StoryItem, texts: dict[str, str]) -> str:
    if item.kind not in ("tool_call", "approval"):
        return item.status
    if item.is_pending:
        return item.status or "pending"
    if error := texts.get("error"):
        return "refused" if error.startswith("Denied: ") else "failed"
    if item.kind == "tool_call":
        return "succeeded"
    answer = embedded(texts["output"])
    answer = first_of(answer, "confirmed", "approved", "approve") if type(answer) is dict else answer
    return "approved" if answer is True else "rejected" if answer is False else "answered"
