"""The calls of a conversation, ready to be compared.

They come from the conversation, and not from the records' causes alone, since a result or a reply is often
only in the state's messages. A message without a logged call counts as the call that must have made it.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from statelog_schemas.cancellation import check_cancelled
from statelog_server.comparing.alignment import ComparedCall, Fingerprint
from statelog_server.comparing.incidentals import Incidentals
from statelog_server.conversation.content import Attachment, paragraphs
from statelog_server.conversation.items import StoryItem, StoryStep
from statelog_server.conversation.showing import texts_of
from statelog_server.ingest.importing.fields import embedded

_ACTIONS = ("tool_call", "approval", "handoff", "directive")


class CallTexts(NamedTuple):
    """A call as it is shown. A system prompt has the item of the reply that it led to."""

    item: StoryItem
    input: str = ""
    output: str = ""
    error: str = ""


RunCall = ComparedCall[CallTexts]


def own_ids(agent_id: str, steps: Sequence[StoryStep]) -> set[str]:
    return {agent_id, *(each for step in steps for it in step.items for each in (it.id, it.message_id))}


def run_calls(
    steps: Sequence[StoryStep], system: str, incidentals: Incidentals | None, *, tools_only: bool
) -> list[RunCall]:
    """`system` is the prompt in force before the first step. Without `incidentals`, nothing is ignored."""
    calls: list[RunCall] = []
    batch = batch_end = 0
    for kind, texts in _described(steps, system):
        check_cancelled()
        if tools_only and kind not in _ACTIONS:
            continue
        item = texts.item
        name = "" if kind == "system" else item.name
        version = item.step.version
        ended = version if kind == "system" else _outcome_version(item)
        if not (calls and _is_beside(calls[-1], kind, item, batch_end)):
            batch, batch_end = batch + 1, version
        batch_end = max(batch_end, ended)
        given = _fingerprint(texts.input, incidentals, None)
        output = _fingerprint(texts.output, incidentals, name)
        if item.is_pending:
            output = Fingerprint("pending", "pending")
        error = _fingerprint(texts.error, incidentals, name)
        calls.append(ComparedCall(kind, name, given, output, error, version, ended, batch, texts))
    return calls


def _described(steps: Sequence[StoryStep], system: str) -> Iterator[tuple[str, CallTexts]]:
    """Some log the system prompt once, and some with each run. It counts where a model first gets it."""
    prompts: list[str] = []
    given = ""
    for item in (item for step in steps for item in step.items):
        if item.kind not in ("message", *_ACTIONS):
            continue
        texts, attachments = texts_of(item)
        attached = [*map(_named, attachments)]
        if item.kind != "message":
            output = paragraphs(texts.get("output", ""), *attached)
            yield item.kind, CallTexts(item, texts["input"], output, texts.get("error", ""))
        elif item.role == "system":
            prompts.append(texts["text"])
        elif item.is_reply:
            system, prompts = paragraphs(*prompts) or system, []
            if system != given:
                yield "system", CallTexts(item, given := system)
            output = paragraphs(texts["output"] or texts["text"], *attached)
            yield "llm_call", CallTexts(item, texts["input"], output, texts["error"])
        elif item.role:
            yield "user_input", CallTexts(item, paragraphs(texts["text"], *attached), error=texts["error"])


def _named(attachment: Attachment) -> str:
    content = f"of content {_digest(attachment.base64)[:12].upper()}" if attachment.base64 else ""
    facts = ("image" if attachment.is_image else "file", attachment.name, attachment.url, content)
    return f"[{' '.join(filter(None, facts))}]"


def _outcome_version(item: StoryItem) -> int:
    """A message may repeat a call's result some records later."""
    is_logged = item.has_ended and (item.output is not None or item.error)
    return item.call_versions[-1] if is_logged else max(item.step.version, item.last_version)


def _is_beside(last: RunCall, kind: str, item: StoryItem, batch_end: int) -> bool:
    if kind != last.kind or kind == "system":
        return False
    if kind in _ACTIONS:
        return item.step.version == last.version or item.step.version < batch_end
    # Messages that merely arrive in one record still have their order.
    return bool(item.call_versions) and item.call_versions[:1] == last.source.item.call_versions[:1]


def _fingerprint(text: str, incidentals: Incidentals | None, output_of: str | None) -> Fingerprint:
    if not text:
        return Fingerprint()
    value = _parsed(text)
    exact = _digest(value)
    if incidentals is None:
        return Fingerprint(exact, exact)
    kept = (
        incidentals.without(value) if output_of is None else incidentals.without_in_output(value, output_of)
    )
    return Fingerprint(exact, _digest(kept))


def _parsed(text: str) -> Any:
    """Tools often give JSON as a string, and the order of its keys means nothing."""
    return embedded(text) if text.lstrip()[:1] in ("{", "[") else text


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
