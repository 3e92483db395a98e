"""How a record holds its calls, and reading them back. The view `calls` reads the same in SQL.

The first is the record's `cause`. What that field has no room for is in `ext`, as a JSON list with an
object for each call: the rest of the first, and all of the others.
docs/reference/format.md lists the members.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

from statelog_schemas.errors import InvalidInput
from statelog_schemas.limits import STATE_BYTES_MAX
from statelog_schemas.record.cause import Call, CallStage, Cause, Usage, stored_cause
from statelog_schemas.record.masking import Masker
from statelog_schemas.record.model import Record, RecordCause
from statelog_schemas.state import jsontext, values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Op

# The key in a record's `ext`.
CALLS = "statelog.calls"
CALL_KINDS = ("llm_call", "tool_call", "user_input", "approval", "handoff", "directive")
# What programs and imports have also called them.
KIND_SPELLINGS = {
    "tool": "tool_call",
    "tool_result": "tool_call",
    "user": "user_input",
    "input": "user_input",
}
# A shorter output takes no more room than saying where it is.
SHARED_OUTPUT_LENGTH_MIN = 64

_STAGES = get_args(CallStage)


class StoredCall(NamedTuple):
    """One record's mention of a call. `input` and `output` are JSON text, or empty if unknown."""

    kind: str = ""
    name: str = ""
    id: str = ""
    input: str = ""
    error: str = ""
    output: str = ""
    usage: Usage | None = None
    # A CallStage. It is empty for a plain Cause, which only its id ties to other records.
    stage: str = ""
    key: str = ""


def stored_calls(
    causes: Sequence[Cause], masker: Masker, ops: Sequence[Op], first_state: Callable[[], str] | None
) -> tuple[RecordCause, str]:
    """A record's `cause`, and the text for its `ext` if it needs any. Version 0 has a `first_state`."""
    first = stored_cause(causes[0], masker)
    if len(causes) == 1 and type(causes[0]) is Cause and causes[0].output is causes[0].usage is None:
        return first, ""
    members: list[dict[str, Json]] = []
    for cause in causes:
        fields = stored_cause(cause, masker)._asdict() if members else {}
        if isinstance(cause, Call):
            if cause.stage not in _STAGES:
                raise InvalidInput(f"A call's stage is one of {', '.join(_STAGES)}, not {cause.stage!r}.")
            fields |= {"stage": cause.stage, "key": cause.key}
        if not all(isinstance(each, str) for each in fields.values()):
            raise InvalidInput("A cause's kind and name, and a call's key, must be strings.")
        if cause.output is not None:
            text = masker.value(values.encode(cause.output, path=("cause", "output")))
            place = _place_of(text, ops, first_state)
            fields |= {"output_at": place} if place else {"output": text}
        if cause.usage is not None:
            if not isinstance(cause.usage, Usage):
                raise InvalidInput(f"A usage must be a statelog.Usage, not {type(cause.usage).__name__}.")
            fields["usage"] = cause.usage.known()
        members.append({name: value for name, value in fields.items() if value})
    try:
        return first, jsontext.dumps(members)
    except TypeError:
        raise InvalidInput("A cause's kind, name and id must be valid Unicode strings.") from None


def _place_of(text: str, ops: Sequence[Op], first_state: Callable[[], str] | None) -> list[int] | None:
    """Where the record has this text already: the op's number from 1, or 0 for the anchor, and a range."""
    if len(text) < SHARED_OUTPUT_LENGTH_MIN:
        return None
    if first_state:
        return [0, start, len(text)] if (start := first_state().find(text)) >= 0 else None
    for number, op in enumerate(ops, 1):
        if (start := op.new.find(text)) >= 0:
            # chain.extend() puts one op in the place of those that outweigh two whole states.
            weight = sum(len(path) + len(old) + len(new) + 8 for _, path, old, new in ops)
            return [number, start, len(text)] if weight < 1.5 * STATE_BYTES_MAX else None
    return None


def causes_of(record: Record) -> list[StoredCall]:
    """All that led to a record, as it was given. Never raises: what makes no sense is passed over."""
    if record.cause is None:
        return []
    members: Any = None
    if text := record.ext.get(CALLS):
        try:
            members = jsontext.loads(text)
        except InvalidInput:
            members = None
    if type(members) is not list or not members:
        return _side_by_side(record, record.cause) or [StoredCall(*record.cause)]
    return [
        _read(record, each if type(each) is dict else {}, None if place else record.cause)
        for place, each in enumerate(members)
    ]


def calls_of(record: Record) -> list[StoredCall]:
    """Those of its causes that are calls, each kind in its usual spelling, and without echoes."""
    return [
        each._replace(kind=KIND_SPELLINGS[each.kind]) if each.kind in KIND_SPELLINGS else each
        for each in causes_of(record)
        if each.stage != "echo" and (each.kind in CALL_KINDS or each.kind in KIND_SPELLINGS or each.usage)
    ]


def _read(record: Record, member: dict[str, Json], cause: RecordCause | None) -> StoredCall:
    text = {name: each for name, each in member.items() if type(each) is str}.get
    figures = member.get("usage")
    return StoredCall(
        *(cause or RecordCause._make(text(name, "") for name in RecordCause._fields)),
        text("output") or (_text_at(record, member["output_at"]) if "output_at" in member else ""),
        Usage.reported(**figures) if type(figures) is dict and figures else None,
        text("stage", ""),
        text("key", ""),
    )


def _text_at(record: Record, place: Json) -> str:
    match place:
        case [int(number), int(start), int(length)] if 0 <= number <= len(record.ops) and start >= 0:
            whole = record.ops[number - 1].new if number else record.anchor.state if record.anchor else ""
            return whole[start : start + max(0, length)]
    return ""


def _side_by_side(record: Record, cause: RecordCause) -> list[StoredCall]:
    """Release 0.1 logged the tool calls of one LangGraph step as one cause, with names such as "a, b"."""
    if ", " not in cause.id or "checkpoint" not in record.ext:
        return []
    names, ids = cause.name.split(", "), cause.id.split(", ")
    try:
        inputs = jsontext.loads(cause.input)
        added = [jsontext.loads(op.new) for op in record.ops if cause.error and op.new.startswith("{")]
    except InvalidInput:
        return []
    if type(inputs) is not list or not len(names) == len(ids) == len(inputs):
        return []
    errors = {
        str(message.get("tool_call_id")): content
        for message in added
        if message.get("status") == "error" and type(content := message.get("content")) is str
    }
    return [
        StoredCall(cause.kind, name, call_id, jsontext.dumps(given), errors.get(call_id, ""))
        for name, call_id, given in zip(names, ids, inputs, strict=True)
    ]
