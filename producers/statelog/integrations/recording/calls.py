"""A call from its start to its end, even if in between its run waits and moves to another process."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from statelog.adapter import Call
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.cause import CallStage, Usage
from statelog_schemas.state import jsontext

# The key in the `ext` of a record at which a run waits, for a JSON list of Unfinished.
UNFINISHED = "unfinished"
# The kind of an Unfinished that is a sub-agent. Its key is that agent's id.
CHILD = "child"


class Unfinished(NamedTuple):
    kind: str
    name: str
    id: str
    key: str


def unfinished_in(ext: dict[str, str]) -> list[Unfinished]:
    with suppress(InvalidInput, TypeError):
        return [Unfinished(*map(str, each)) for each in jsontext.loads(ext.get(UNFINISHED, "[]"))]
    return []


def take(unfinished: list[Unfinished], kind: str, call_id: str | None) -> Unfinished | None:
    """Remove and return the first that matches. None matches any id."""
    found = next((each for each in unfinished if each.kind == kind and call_id in (None, each.id)), None)
    if found:
        unfinished.remove(found)
    return found


@dataclass(eq=False)
class OpenCall:
    """`input` is an Encoded, or None."""

    kind: str
    name: str
    # None for an answer that does not say which question it is to.
    id: str | None
    input: Any = None
    # None if its duration cannot be known.
    began: float | None = field(default_factory=time.perf_counter)
    key: str = field(default_factory=lambda: os.urandom(6).hex())
    # Whether the log has, or is about to have, a record at which it began.
    has_begun: bool = False
    has_ended: bool = False


class CallMention(NamedTuple):
    """What the next record is to say of a call. A call's first mention may find that it began earlier."""

    call: OpenCall
    stage: CallStage
    output: Any = None
    error: str | BaseException | None = None
    usage: Usage | None = None
    # Say nothing unless the call began before the run waited.
    only_if_unfinished: bool = False
    # The rules must see the call on this very record, even if it began before the run waited.
    is_proposed: bool = False

    def as_call(self, unfinished: list[Unfinished]) -> Call | None:
        call, stage = self.call, self.stage
        if stage in ("begun", "whole") and (earlier := take(unfinished, call.kind, call.id)):
            call.name, call.id, call.key = earlier.name, earlier.id, earlier.key
            if stage == "begun" and not self.is_proposed:
                return None
            stage = "begun" if self.is_proposed else "ended"
        elif self.only_if_unfinished:
            return None
        key = call.key if stage in ("begun", "ended") else ""
        given = (call.kind, call.name, call.id or "", call.input, self.error, self.output, self.usage)
        return Call(*given, stage=stage, key=key)
