"""A comparison as the JSON of the API, within limits of size."""

from collections import Counter
from collections.abc import Sequence
from typing import cast

from statelog_schemas.api.comparing import ComparedCallJson, ComparedRow, StateGap
from statelog_schemas.api.records import UsageJson
from statelog_schemas.limits import MIB
from statelog_schemas.prices import Prices
from statelog_schemas.state.diff import diff_ops
from statelog_schemas.state.jsontext import Json
from statelog_server.comparing.alignment import AlignedRow, PartingPlace
from statelog_server.comparing.calls import CallTexts, RunCall
from statelog_server.conversation.items import FieldChange
from statelog_server.conversation.showing import (
    CHANGES_MAX,
    NAME_LENGTH_MAX,
    SUMMED,
    shown_change,
    usage_of,
    where_they_differ,
)

# The rows of an answer share this many characters for each of their texts.
ROW_CHARACTERS_MAX = 2 * MIB
CHANGE_CHARACTERS_MAX = 20_000

_TEXTS = ("input", "output", "error")
_KINDS = {
    "llm_call": "model call",
    "tool_call": "tool call",
    "user_input": "user's input",
    "handoff": "hand-over",
    "system": "system prompt",
}


def summary(rows: Sequence[AlignedRow[CallTexts]], place: PartingPlace | None) -> str:
    if not rows:
        return "Neither run has made a call."
    if place is None:
        return "The two runs made the same calls."
    a, b = (_spelled(call) if call else "" for call in (rows[place.row].a, rows[place.row].b))
    failures = [bool(call and call.source.error) for call in (rows[place.row].a, rows[place.row].b)]
    failed = "failed differently" if all(failures) else f"failed only in {'A' if failures[0] else 'B'}"
    is_said = bool((call := rows[place.row].a) and call.kind in ("user_input", "system"))
    return {
        "name": f"A has the {a} where B has the {b}.",
        "input": f"The {a} differs." if is_said else f"The {a} had different input.",
        "output": f"The {a} gave different output.",
        "error": f"The {a} {failed}.",
        "only_a": f"Only A has the {a}.",
        "only_b": f"Only B has the {b}.",
        "a_ended": f"A has no more calls, and B goes on with the {b}.",
        "b_ended": f"B has no more calls, and A goes on with the {a}.",
    }[place.reason]


def _spelled(call: RunCall) -> str:
    kind = _KINDS.get(call.kind, call.kind)
    return f'{kind} "{call.name[:NAME_LENGTH_MAX]}"' if call.name else kind


def shown_rows(rows: Sequence[AlignedRow[CallTexts]], prices: Prices, text_max: int) -> list[ComparedRow]:
    text_max = min(text_max, ROW_CHARACTERS_MAX // max(1, len(rows)))
    return [_row(row, prices, text_max) for row in rows]


def _row(row: AlignedRow[CallTexts], prices: Prices, text_max: int) -> ComparedRow:
    a, b = (_call(call, prices, text_max) if call else None for call in (row.a, row.b))
    if not (a and b and row.a and row.b):
        return {"status": "only_a" if a else "only_b", "differs": [], "a": a, "b": b}
    for part in row.differs:
        if part != "name" and part in a and part in b:
            texts = getattr(row.a.source, part), getattr(row.b.source, part)
            a[part], b[part] = where_they_differ(*texts, text_max)
    return {"status": "same" if row.is_same else "changed", "differs": row.differs, "a": a, "b": b}


def _call(call: RunCall, prices: Prices, text_max: int) -> ComparedCallJson:
    texts = {part: getattr(call.source, part) for part in _TEXTS}
    optional = {
        **{part: text[:text_max] for part, text in texts.items()},
        "pending": call.source.item.is_pending,
        "usage": call.kind != "system" and usage_of(call.source.item, prices),
        "cut": any(len(text) > text_max for text in texts.values()),
    }
    shown = {
        "kind": call.kind,
        "name": call.name[:NAME_LENGTH_MAX],
        "version": call.version,
        "last_version": call.last_version,
    }
    return cast(ComparedCallJson, shown | {name: value for name, value in optional.items() if value})


def total_usage(calls: Sequence[RunCall], prices: Prices) -> UsageJson:
    total: Counter[str] = Counter()
    for call in calls:
        total.update({name: it for name, it in usage_of(call.source.item, prices).items() if name in SUMMED})
    return cast(UsageJson, dict(total))


def state_gap(versions: list[int], a: Json, b: Json, text_max: int) -> StateGap:
    ops = diff_ops(a, b, portable=True)
    text_max = min(text_max, CHANGE_CHARACTERS_MAX)
    changes = [shown_change(FieldChange.of(op), text_max) for op in ops[:CHANGES_MAX]]
    return {"versions": versions, "changes": changes, "changes_left_out": len(ops) - len(changes)}
