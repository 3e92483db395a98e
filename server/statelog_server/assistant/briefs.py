"""The routes' answers, cut down to what an investigation needs. No I/O."""

import json
import os
from collections.abc import Mapping
from typing import Any

from statelog_schemas.api.causality import WhyAnswer
from statelog_schemas.api.comparing import CompareAnswer, ComparedRow
from statelog_schemas.api.conversation import ConversationStep
from statelog_schemas.api.fleet import AgentRow
from statelog_schemas.api.reading import BlamedChange, CheckedRecord
from statelog_schemas.api.records import AlertJson, AttributionJson, CauseJson
from statelog_server.assistant.answers import filled

# How much of the common start of two texts is shown.
CONTEXT_CHARACTERS = 60
STATE_DIFFERENCES_MAX = 10


def alert(found: AlertJson) -> dict[str, Any]:
    named = ("id", "rule", "status", "agent_id", "version", "started", "summary", "path", "intent", "related")
    return _picked(found, *named, "action", "outcome", "acknowledged_by") | filled(
        values=_value(found["values"]), cause=_value(found["cause"]), labels=found["labels"]
    )


def agent(found: AgentRow) -> dict[str, Any]:
    return _picked(found, "agent_id", "agent_type", "version", "time", "intent", "tags", "ended")


def record(found: CheckedRecord) -> dict[str, Any]:
    changes = []
    for op in found["ops"]:
        sides = {side: json.loads(text) for side, text in (("old", op["old"]), ("new", op["new"])) if text}
        changes.append({"op": op["op"], "path": op["path"]} | _from_difference(sides))
    return _attribution(found) | filled(changes=changes, parents=found["parents"], problem=found["problem"])


def step(found: ConversationStep) -> dict[str, Any]:
    changes = [_picked(each, "op", "path", "old", "new", "cut") for each in found["changes"]]
    rest = _picked(found, "sources", "items_left_out", "changes_left_out")
    return _picked(found, "version", "intent", "items") | filled(changes=changes) | rest


def change(found: BlamedChange) -> dict[str, Any]:
    sides = {name: value for name, value in found.items() if name in ("old", "new")}
    return _attribution(found) | _from_difference(sides)


def _from_difference(sides: dict[str, Any]) -> dict[str, Any]:
    """A text is cut at its end, which would leave an `old` and a `new` with a long common start alike."""
    old, new = sides.get("old"), sides.get("new")
    if not (isinstance(old, str) and isinstance(new, str)):
        return sides
    skipped = len(os.path.commonprefix([old, new])) - CONTEXT_CHARACTERS  # noqa: RUF071 - These are no paths.
    if skipped < CONTEXT_CHARACTERS:
        return sides
    return {side: f"[{skipped} characters alike]{text[skipped:]}" for side, text in sides.items()}


def trail(found: WhyAnswer) -> dict[str, Any]:
    steps = [
        _picked(node, "agent_id") | _attribution(node) | _picked(node, "paths") for node in found["nodes"]
    ]
    links = [edge for edge in found["edges"] if edge["kind"] != "next"]
    return _picked(found, "origins", "truncated", "outside") | filled(steps=steps, between_agents=links)


def comparison(found: CompareAnswer) -> dict[str, Any]:
    gap = found["parting"]["state"] if found["parting"] else found["end_state"]
    differences = [
        {"path": each["path"]} | filled(a=each.get("old"), b=each.get("new"))
        for each in gap["changes"][:STATE_DIFFERENCES_MAX]
    ]
    more = len(gap["changes"]) + gap["changes_left_out"] - len(differences)
    rows = [{"row": at} | _compared(row) for at, row in enumerate(found["rows"], found["offset"])]
    return (
        {"parted_at": found["parted_at"]}
        | _picked(found, "summary", "a", "b", "total_rows", "differing_rows")
        | filled(rows=rows if found["parting"] else None)
        | {"states": {"versions": gap["versions"], "differences": differences} | filled(more=more or None)}
    )


def _compared(row: ComparedRow) -> dict[str, Any]:
    """Of a call that both made, one account is enough."""
    told = ("kind", "name", "version", "input", "output", "error", "pending")
    a: Mapping[str, Any] = row["a"] or {}
    b: Mapping[str, Any] = row["b"] or {}
    of_b = ("version",) if row["status"] == "same" else told
    return _picked(row, "status", "differs") | filled(a=_picked(a, *told), b=_picked(b, *of_b))


def _attribution(found: AttributionJson) -> dict[str, Any]:
    causes = [found["cause"], *found.get("other_causes", ())]
    run = found.get("run")
    return filled(
        version=found["version"],
        time=None if found["time_unknown"] else found["time"],
        kind=None if found["kind"] == "mutate" else found["kind"],
        intent=found["intent"],
        causes=[_cause(each) for each in causes if each],
        run=run and _picked(run, "status", "error"),
    )


def _cause(found: CauseJson) -> dict[str, Any]:
    contents = filled(input=_value(found["input"]), output=_value(found.get("output")))
    return _picked(found, "kind", "name", "error") | contents


def _picked(found: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return filled(**{name: found[name] for name in names if found.get(name, False) is not False})


def _value(text: str | None) -> Any:
    return json.loads(text) if text else None


def hit(found: Mapping[str, Any]) -> dict[str, Any]:
    return _picked(found, "agent_id", "version", "time", "part", "path", "call_name", "snippet", "on_branch")
