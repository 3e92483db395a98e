"""Counts a call once when a program gives it to guard(), and later as the cause of a change.

An id ties the two records together. A call that has none is given one, which its next mention inherits.
"""

import os
from collections import deque
from dataclasses import replace

from statelog_schemas.record.cause import Cause, Causes, listed, stored_cause
from statelog_schemas.record.masking import Masker
from statelog_schemas.record.model import RecordCause

CALLS_REMEMBERED = 64


class ProposedCalls:
    """Use it under the writer's lock."""

    def __init__(self) -> None:
        self._waiting: deque[RecordCause] = deque(maxlen=CALLS_REMEMBERED)

    def named(self, causes: Causes, masker: Masker) -> list[Cause]:
        """The causes of a proposal, each with an id."""
        found = []
        for cause in listed(causes):
            stored = stored_cause(cause, masker)
            if not stored.id:
                cause = replace(cause, id=f"call_{os.urandom(8).hex()}")
                self._waiting.appendleft(stored._replace(id=cause.id))
            found.append(cause)
        return found

    def tied(self, causes: Causes, masker: Masker) -> list[Cause]:
        """The causes of a later record. One without an id gets that of the latest proposal that it fits."""
        return [self._tied(each, masker) if type(each) is Cause else each for each in listed(causes)]

    def forget(self, causes: Causes) -> None:
        """These calls were not made, so no change will have them as its cause."""
        ids = {each.id for each in listed(causes)}
        self._waiting = deque((each for each in self._waiting if each.id not in ids), CALLS_REMEMBERED)

    def _tied(self, cause: Cause, masker: Masker) -> Cause:
        if cause.id or not self._waiting:
            return cause
        said = stored_cause(cause, masker)
        for each in self._waiting:
            if (each.kind, each.name) == (said.kind, said.name) and said.input in ("", each.input):
                self._waiting.remove(each)
                return replace(cause, id=each.id)
        return cause
