"""The first version at which a CEL expression holds."""

import json
import re
from types import SimpleNamespace
from typing import Any

from statelog_history.reader import Reader
from statelog_processors.rules.kinds.checks import Invariant
from statelog_processors.rules.source import RulesError, parse
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Record
from statelog_schemas.record.chain import Head


def bisect(
    reader: Reader, agent_id: str, expression: str, first: int | None = None, last: int | None = None
) -> Record | None:
    """The record that first makes an expression true, which is written as for an `invariant` rule.

    Every version is tried in order, since halving the range would miss what comes and goes. Where
    the expression cannot be evaluated, as before a key exists, it does not hold. If that is so at
    every version, the expression is at fault, and its error is raised.
    """
    invariant = _compiled(expression)
    span = reader.span(agent_id)
    first, last = span.first if first is None else first, span.last if last is None else last
    if first > last:
        raise InvalidInput(f"There are no versions from {first} to {last}.")
    before: Head | None = None
    failure: Exception | None = None
    evaluated = False
    for record, head in reader.walk(agent_id, first - 1 if first > span.first else first, last):
        step: Any = _Step(record, head, before)
        before = head
        if record.version < first:
            continue
        try:
            invariant.on_record(step, None)
        except Exception as error:  # The CEL library raises errors of many built-in types.
            failure = error
        if step.holds:
            return record
        evaluated |= step.holds is not None
    if failure and not evaluated:
        raise InvalidInput(f"The expression cannot be evaluated at any version: {failure}")
    return None


def _compiled(expression: str) -> Invariant:
    try:
        return Invariant(parse(json.dumps(expression, ensure_ascii=False).encode(errors="replace"), "", None))
    except RulesError as error:
        raise InvalidInput(re.sub(r"^:\d+:\d+: ", "The expression is refused: ", str(error))) from None


class _Step:
    """What a rule sees of one record. It notes the verdict instead of raising an alert."""

    def __init__(self, record: Record, head: Head, before: Head | None) -> None:
        self.record, self.head, self.before = record, head, before
        self.entry = SimpleNamespace(key=record.agent_id, agent_type=record.agent_type, tags=record.tags)
        self.holds: bool | None = None

    def clear(self) -> None:
        self.holds = True

    def violate(self, *_: object, **__: object) -> None:
        self.holds = False

    def is_open(self) -> bool:
        return True
