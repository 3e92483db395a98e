"""Earlier states of the main line, from which a second writer may go on.

A writer that resumes an agent sends no state, only its changes to the version that it resumed. By the time
they arrive the main line may have moved on, so the fold keeps two ways back: the ops of the last few
records, and the state at which each of the last writers was replaced.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import orjson

from statelog_processors.core.segment import MARKS_MAX
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import ZERO_HASH
from statelog_schemas.record.chain import Head
from statelog_schemas.state import jsontext
from statelog_schemas.state.ops import Op, apply_ops, invert

# The ops that are kept take up to half of what the state does, within these limits.
RECENT_OPS_BYTES_MIN, RECENT_OPS_BYTES_MAX = 4 * 1024, 256 * 1024
HANDOVERS_MAX = 2
HANDOVER_BYTES_MAX = 256 * 1024


class Handover(NamedTuple):
    """Where a writer that had not ended was followed by another. It may not know, and write on."""

    name: str
    writer: str | None
    hash: bytes
    # None for a large state, which only the recent ops can bring back.
    head: Head | None


@dataclass(slots=True)
class RecentOps:
    """The ops of the records up to the head, oldest first, each with their size.

    A record's ops are one flat JSON list of their fields. As text, it takes a third of the memory.
    """

    records: list[tuple[int, str]] = field(default_factory=list)
    size_bytes: int = 0

    @classmethod
    def restored(cls, saved: Iterable[tuple[int, list[str]]]) -> Self:
        records = [(int(size), jsontext.dumps(list(texts))) for size, texts in saved]
        return cls(records, sum(size for size, _ in records))

    def saved(self) -> list[tuple[int, orjson.Fragment]]:
        return [(size, orjson.Fragment(text)) for size, text in self.records]

    def add(self, ops: list[Op], state_bytes: int) -> None:
        texts: list[str] = []
        for op in ops:
            texts += op
        size, records = sum(map(len, texts)), self.records
        room = max(RECENT_OPS_BYTES_MIN, min(state_bytes // 2, RECENT_OPS_BYTES_MAX))
        # Ops that do not fit even alone are dropped below, so they need no text.
        records.append((size, jsontext.dumps(texts) if size <= room else ""))
        self.size_bytes += size
        while len(records) >= MARKS_MAX or self.size_bytes > room:
            self.size_bytes -= records.pop(0)[0]

    def rewind(self, head: Head, version: int, digest: bytes) -> Head | None:
        """The head at an earlier version, which has this hash, if the ops reach back that far."""
        count = head.version - version
        if not 0 < count <= len(self.records):
            return None
        texts = [text for _, each in self.records[-count:] for text in jsontext.loads(each)]
        earlier = rewound(head, (Op._make(texts[at : at + 4]) for at in range(0, len(texts), 4)), version)
        return earlier and replace(earlier, hash=digest)


def rewound(head: Head, ops: Iterable[Op], version: int) -> Head | None:
    """The head at `version`, from the ops that were applied since. Its hash is not known."""
    try:
        state = apply_ops(head.state, invert(list(ops)))
    except InvalidInput:
        return None
    base = head.base if head.base.version <= version else replace(head.base, version=-1, hash=ZERO_HASH)
    return Head(version, ZERO_HASH, head.time_us, state, jsontext.size(state), 0, head.clock, base)
