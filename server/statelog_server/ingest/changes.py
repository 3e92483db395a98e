"""A change given as plain JSON, by the JSON route or an import, and the record for it. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from statelog.cause import Causes
from statelog_schemas.record import Kind, Record, chain
from statelog_schemas.record.builder import RecordBuilder
from statelog_schemas.record.masking import SecretMemory, Secrets
from statelog_schemas.state import values
from statelog_schemas.state.patch import apply_logged
from statelog_schemas.state.pointer import MISSING


@dataclass(kw_only=True)
class JsonChange:
    """A whole state, a patch or neither. `fields` are the RecordOptions for its record."""

    agent_id: str
    state: Any = MISSING
    patch: Any = None
    kind: Kind = "mutate"
    intent: str = ""
    cause: Causes = None
    agent_type: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)


class Tip(NamedTuple):
    """An agent after a record. Tip() is one that has none."""

    head: chain.Head = chain.Head()
    record: Record | None = None
    message: bytes = b""


def extended(
    tip: Tip, change: JsonChange, secrets: Secrets, writer_id: str, memory: SecretMemory | None = None
) -> Tip:
    """The agent after the change, or the same tip if there is nothing to log. A first patch applies to {}.

    `memory` has the secrets of the agent's earlier changes, which this one may quote.
    """
    builder = RecordBuilder(change.agent_id, writer_id, secrets, change.agent_type, change.tags, memory)
    state: Any = {}
    if tip.record is not None:
        builder.resume(tip.head, tip.record)
        state = builder.live
    if change.state is not MISSING:
        state = values.encode(change.state, like=state)
    if change.patch is not None:
        state = apply_logged(state, change.patch)
    # Each change brings its own secrets, so the state before it may hold one that is marked only now.
    fields: dict[str, Any] = {"secret_search": "containers", **change.fields}
    built = builder.build(state, change.kind, change.intent, change.cause, **fields)
    return tip if built.record is None else Tip(built.head, built.record, built.message)
