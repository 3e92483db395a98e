"""What History returns."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date, datetime
from typing import Any, Final, NamedTuple

from statelog.cause import Cause, Usage
from statelog_schemas.api.reading import AnnotatedField, BlamedChange
from statelog_schemas.api.records import AlertJson, AttributionJson, CauseJson, RecordJson
from statelog_schemas.api.sql import SqlAnswer
from statelog_schemas.record import Ref
from statelog_schemas.state import jsontext, values

_UNCONVERTED: Final = ("version", "kind", "intent", "trace_id", "span_id", "writer")


@dataclass(frozen=True, kw_only=True)
class Attribution:
    """When a record was written, by whom and why."""

    version: int
    time: datetime
    kind: str
    intent: str
    cause: Cause | None
    trace_id: str
    span_id: str
    writer: str
    # The calls that were made side by side with `cause`.
    other_causes: tuple[Cause, ...] = ()
    run_id: str = ""
    # Who delivered the record: the name of a token, for one.
    principal: str = ""


@dataclass(frozen=True, kw_only=True)
class Change(Attribution):
    """One change to a value. `op` is "add" or "remove" where `old` or `new` is None for lack of one."""

    op: str
    # Where the value lay then. An item of a list may have moved since.
    path: str
    old: Any
    new: Any


class Operation(NamedTuple):
    op: str
    path: str
    old: Any
    new: Any


@dataclass(frozen=True, kw_only=True)
class LogEntry(Attribution):
    ops: list[Operation]
    tags: dict[str, str]
    parents: list[Ref]
    hash: str


@dataclass(frozen=True)
class Field:
    path: str
    value: Any
    # None if the field has not changed since older records expired.
    change: Attribution | None


@dataclass(frozen=True, kw_only=True)
class StoredAlert:
    id: str
    rule: str
    kind: str
    status: str
    agent_id: str
    agent_type: str
    version: int
    summary: str
    started: datetime
    updated: datetime
    path: str
    values: Any
    intent: str
    cause: Any
    related: list[str]
    labels: dict[str, str]
    annotations: dict[str, str]
    notify: bool
    tags: dict[str, str] = field(default_factory=dict)
    acknowledged_at: datetime | None = None
    acknowledged_by: str = ""
    acknowledged_reason: str = ""
    # The ids of the silences that cover it now.
    silenced_by: list[str] = field(default_factory=list)
    # The rule's action, whom it is for, what came of it, and the id of the directive that was given.
    action: str = ""
    target_kind: str = ""
    outcome: str = ""
    outcome_note: str = ""
    directive: str = ""


def value_of(text: str | None) -> Any:
    """The Python value in JSON text of the logged form."""
    return values.decode(jsontext.loads(text)) if text else None


def attribution_of(found: AttributionJson) -> dict[str, Any]:
    """The arguments for an Attribution."""
    return {
        **{name: found[name] for name in _UNCONVERTED},
        "time": datetime.fromisoformat(found["time"]),
        "cause": _cause_of(found["cause"]) if found["cause"] else None,
        "other_causes": tuple(map(_cause_of, found.get("other_causes", ()))),
        "principal": found.get("principal", ""),
        "run_id": found["run"]["id"] if "run" in found else "",
    }


def _cause_of(call: CauseJson) -> Cause:
    given, output = value_of(call["input"]), value_of(call.get("output"))
    usage = Usage.reported(**call["usage"]) if "usage" in call else None
    return Cause(call["kind"], call["name"], call["id"], given, call["error"] or None, output, usage)


def change_of(found: BlamedChange) -> Change:
    op = "add" if "old" not in found else "remove" if "new" not in found else "replace"
    old, new = values.decode(found.get("old")), values.decode(found.get("new"))
    return Change(**attribution_of(found), op=op, path=found["path"], old=old, new=new)


def entry_of(found: RecordJson) -> LogEntry:
    ops = [Operation(op["op"], op["path"], value_of(op["old"]), value_of(op["new"])) for op in found["ops"]]
    parents = [Ref(**parent) for parent in found["parents"]]
    return LogEntry(**attribution_of(found), ops=ops, tags=found["tags"], parents=parents, hash=found["hash"])


def field_of(found: AnnotatedField) -> Field:
    change = Attribution(**attribution_of(found["change"])) if found["change"] else None
    return Field(found["path"], values.decode(found["value"]), change)


def alert_of(found: AlertJson) -> StoredAlert:
    known: dict[str, Any] = {
        name: found.get(name) for name in StoredAlert.__dataclass_fields__ if name in found
    }
    times = (name for name in ("started", "updated", "acknowledged_at") if known.get(name))
    known.update((name, datetime.fromisoformat(known[name])) for name in times)
    known.update((name, value_of(known[name])) for name in ("values", "cause"))
    return StoredAlert(**known)


def sql_rows(result: SqlAnswer) -> list[dict[str, Any]]:
    """Rows of ClickHouse's JSONCompact as dicts, with dates and times as Python's, and floats as floats."""
    columns = [(column["name"], _reader_for(column["type"])) for column in result["meta"]]
    return [
        {
            name: read(cell) if read and cell is not None else cell
            for (name, read), cell in zip(columns, row, strict=True)
        }
        for row in result["data"]
    ]


def inner_type(column_type: str) -> str:
    """A column's type from where its values' own begins: "Nullable(Int64)" gives "Int64)"."""
    return re.sub(r"^(?:LowCardinality\(|Nullable\()*", "", column_type)


def _reader_for(column_type: str) -> Callable[[Any], Any] | None:
    found = re.match(r"(DateTime|Date|Float)", inner_type(column_type))
    readers: dict[str, Callable[[Any], Any]] = {
        "DateTime": datetime.fromisoformat,
        "Date": date.fromisoformat,
        "Float": float,
    }
    return readers[found[1]] if found else None
