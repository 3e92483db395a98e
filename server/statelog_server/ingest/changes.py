"""Building an agent's next record from plain JSON, for the JSON route and for imports. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from statelog.cause import Cause, stored_cause
from statelog_schemas.record import Kind, Record, chain
from statelog_schemas.record.masking import MASKED_TEXT, Masker, Secrets
from statelog_schemas.state import values
from statelog_schemas.state.diff import diff_ops
from statelog_schemas.state.patch import apply_logged
from statelog_schemas.state.pointer import MISSING


@dataclass(kw_only=True)
class Change:
    """A whole state, a patch or neither. `fields` are further ones of the Record."""

    agent_id: str
    state: Any = MISSING
    patch: Any = None
    kind: Kind = "mutate"
    intent: str = ""
    cause: Cause | None = None
    agent_type: str = ""
    tags: Mapping[str, str] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)


class Tip(NamedTuple):
    """An agent after a record. Tip() is one that has none."""

    head: chain.Head = chain.Head()
    record: Record | None = None
    message: bytes = b""


def extended(tip: Tip, change: Change, secrets: Secrets) -> Tip:
    """The agent after the change, or the same tip if there is nothing to log. A first patch applies to {}."""
    head, last, masker = tip.head, tip.record, Masker(secrets)
    state = before = {} if last is None else head.state
    if change.state is not MISSING:
        state = values.encode(change.state, like=before)
    if change.patch is not None:
        state = apply_logged(state, change.patch)
    state = masker.state(state) if last is None else masker.state(state, before, before)
    ops = [] if last is None else diff_ops(before, state)
    if last is not None and change.kind == "mutate" and not (ops or change.cause or change.fields.get("ext")):
        return tip
    tags = {
        name: MASKED_TEXT if name.casefold() in secrets.keys else text for name, text in change.tags.items()
    }
    record = Record(
        agent_id=change.agent_id,
        agent_type=change.agent_type or (last.agent_type if last else ""),
        kind="init" if last is None else change.kind,
        intent=change.intent,
        cause=stored_cause(change.cause, masker) if change.cause else None,
        tags=(last.tags if last else {}) | tags,
        ops=ops,
        **change.fields,
    )
    after, message = chain.extend(
        head, record, state, anchor_reason="checkpoint" * (record.kind == "checkpoint")
    )
    return Tip(after, record, message)
