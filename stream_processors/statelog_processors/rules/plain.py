"""The parts of a state that a rule reads, in the types that expressions know."""

from collections import deque
from collections.abc import Iterable
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

from statelog_processors.rules.progress.results import parsed
from statelog_schemas.record import Record, RecordCause
from statelog_schemas.record.calls import KIND_SPELLINGS, StoredCall, causes_of
from statelog_schemas.record.cause import AMOUNTS, TOKEN_COUNTS
from statelog_schemas.state import jsontext, type_tags, values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import Tokens
from statelog_schemas.times import from_us


def prune(state: Json, patterns: Iterable[Tokens]) -> Json:
    """The state without the keys that no pattern reaches."""
    wanted = list(patterns)
    if (
        type(state) is not dict
        or any(not each or each[0] == "*" for each in wanted)
        or type_tags.tag_of(state)
    ):
        return state
    keys = dict.fromkeys(each[0] for each in wanted if each[0] in state)
    return {key: prune(state[key], (each[1:] for each in wanted if each[0] == key)) for key in keys}


def plain(logged: Json, *, times: bool = True) -> Any:
    """Tuples and sets become lists, decimals floats, and other types text. Datetimes stay, if `times`."""
    if type(logged) not in (dict, list) or type_tags.PREFIX not in jsontext.dumps(logged):
        return logged
    return _plain(values.decode(logged), times)


def causes_to_judge(record: Record) -> list[StoredCall]:
    """A rule that reads `mutation.cause` runs for each of these. Without a cause there is an empty one."""
    return causes_of(record) or [StoredCall()]


def mutation_of(record: Record, cause: StoredCall | None = None) -> dict[str, Any]:
    """What expressions and Python rules know as `mutation`. By default it has the record's first cause."""
    cause = cause or causes_to_judge(record)[0]
    fields = dict(zip(RecordCause._fields, cause, strict=False))
    return {
        "version": record.version,
        "kind": record.kind,
        "intent": record.intent,
        "time": from_us(record.time_us),
        "cause": fields | {"input": plain(jsontext.loads(cause.input or "null"))},
        "paths": [op.path for op in record.ops],
    }


def call_of(cause: StoredCall) -> dict[str, Any]:
    """What an expression knows as `call`. A figure of its usage that is not known is 0."""
    return {
        "kind": KIND_SPELLINGS.get(cause.kind, cause.kind),
        "name": cause.name,
        "id": cause.id,
        "input": plain(parsed(cause.input)),
        "output": plain(parsed(cause.output)),
        "error": cause.error,
        "usage": {name: getattr(cause.usage, name, None) or 0 for name in (*TOKEN_COUNTS, *AMOUNTS)},
    }


def _plain(value: Any, times: bool) -> Any:
    if value is None or type(value) in (str, bool, int, float):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(item, times) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return [_plain(item, times) for item in sorted(value, key=repr)]
    if isinstance(value, list | tuple | deque):
        return [_plain(item, times) for item in value]
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, datetime) and times:
        return value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)
    if isinstance(value, type_tags.Opaque):
        return _plain(value.value, times)
    return value.isoformat() if isinstance(value, date | time) else str(value)
