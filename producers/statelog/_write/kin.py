"""Counts a call once when an agent and one that it has spawned both give it as a cause.

Only agents that were spawned in one process know of each other. Siblings are left alone: ids such as
"call_1" are often unique only within one agent.
"""

import threading
from collections.abc import Iterator

from statelog_schemas.record.cause import Call, Cause, Causes, listed, stored_cause
from statelog_schemas.record.masking import Masker

CALLS_REMEMBERED = 1024


class Kin:
    """One agent's place in its family. All of a family share what they remember."""

    def __init__(self, parent: "Kin | None" = None) -> None:
        self._parent = parent
        self._lock: threading.Lock = parent._lock if parent else threading.Lock()
        # For a digest of each recent call, the agent that logged it first.
        self._first: dict[int, Kin] = parent._first if parent else {}

    def with_echoes(self, causes: Causes, masker: Masker) -> Causes:
        """The causes, where those that an ancestor or a descendant has logged are marked as echoes."""
        return [
            Call(each.kind, each.name, each.id, each.input, each.error, stage="echo")
            if self._is_relatives(_digest(each, masker))
            else each
            for each in listed(causes)
        ]

    def note(self, causes: Causes, masker: Masker) -> None:
        """Call once they are logged."""
        digests = [_digest(each, masker) for each in listed(causes)]
        with self._lock:
            for digest in filter(None, digests):
                self._first.setdefault(digest, self)
            while len(self._first) > CALLS_REMEMBERED:
                del self._first[next(iter(self._first))]

    def _is_relatives(self, digest: int) -> bool:
        first = self._first.get(digest)
        return first is not None and (first in self._ancestors() or self in first._ancestors())

    def _ancestors(self) -> Iterator["Kin"]:
        each = self._parent
        while each is not None:
            yield each
            each = each._parent


def _digest(cause: Cause, masker: Masker) -> int:
    """0 for one that cannot be told from another call, and for an adapter's, which marks its own echoes."""
    return hash((stored_cause(cause, masker), repr(cause.usage))) if type(cause) is Cause and cause.id else 0
