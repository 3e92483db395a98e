"""Turns an agent's next state into its next record. The SDK, the JSON route and imports all use it.

The builder knows two forms of the state. `live` is the logged form with its secrets. `head.state` is the
same with them masked, and is the very same object when there are none. Neither is ever changed in place.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict, Unpack

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import chain
from statelog_schemas.record.calls import CALLS, stored_calls
from statelog_schemas.record.cause import Causes, error_text, listed
from statelog_schemas.record.marks import UNLOGGED, Family, RunMark
from statelog_schemas.record.masking import SecretMemory, Secrets, WideMasker, masker_for
from statelog_schemas.record.model import Kind, Record, RecordCause, Ref
from statelog_schemas.state import jsontext
from statelog_schemas.state.diff import Edits, diff_ops
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Op, apply_ops
from statelog_schemas.state.pointer import MISSING
from statelog_schemas.times import now_us

# Where to look for secrets. "ops" is enough once the state before was masked with the same marks.
# "containers" also covers the rest of each object or list that changed, and "state" covers everything.
SecretSearch = Literal["ops", "containers", "state"]

_ALWAYS_ANCHORED = ("checkpoint", "resolve")


class RecordOptions(TypedDict, total=False):
    """What a record may say beside its change. Most are the fields of avro/mutation.avsc."""

    # By default, now.
    time_us: int
    time_unknown: bool
    imported: bool
    trace_id: str
    span_id: str
    parents: Sequence[Ref]
    clock: Mapping[str, int]
    ext: Mapping[str, str]
    run: RunMark | None
    # Why something before this record could not be logged.
    unlogged: str
    # For version 0 of a spawned agent. Its later records keep it.
    family: Family
    # Asks for an anchor. So does a change of `resources` or `schema_version`.
    anchor_reason: str
    resources: dict[str, str]
    schema_version: int | None
    # Which keys were written, if that is known. It spares the search through wide dicts.
    edits: Edits
    secret_search: SecretSearch
    # No string will grow any further, so no end of one is held back. The end of a run implies it.
    ends_streams: bool


class Built(NamedTuple):
    """The agent after a change. `record` is None if there was nothing to log."""

    head: chain.Head
    live: Json
    record: Record | None
    message: bytes


class RecordBuilder:
    """One agent's records, one after another. Not thread-safe.

    build() changes nothing but what the masker remembers, so a caller can first make the record durable
    and then accept() it.
    """

    def __init__(
        self,
        agent_id: str,
        writer_id: str,
        secrets: Secrets,
        agent_type: str = "",
        tags: Mapping[str, str] | None = None,
        memory: SecretMemory | None = None,
    ) -> None:
        self.agent_id, self.writer_id, self.agent_type = agent_id, writer_id, agent_type
        self.masker = masker = masker_for(secrets, memory)
        self.tags = masker.tags(tags or {})
        # The same masker, if it goes beyond the marks in the state as well.
        self.wide = masker if isinstance(masker, WideMasker) and masker.secrets.in_state else None
        self.head = chain.Head()
        self.live: Json = MISSING
        self.family = Family(agent_id)

    def resume(self, head: chain.Head, last: Record) -> None:
        """Go on after the record `last`, in its family. Its type and tags stay, unless others were given."""
        if head.hash != self.head.hash:
            self.head, self.live = head, head.state
        self.agent_type = self.agent_type or last.agent_type
        self.tags = {**last.tags, **self.tags}
        self.family = Family.of(self.agent_id, last.ext)

    def build(
        self,
        live: Json,
        kind: Kind = "mutate",
        intent: str = "",
        cause: Causes = None,
        **options: Unpack[RecordOptions],
    ) -> Built:
        """The record that makes `live`, a value from values.encode(), the state.

        A mutate or a rollback that changes nothing and says nothing else gets no record.
        """
        head = self.head
        if type(intent) is not str:
            intent = _intent_text(intent)
        clock, ext, run = options.get("clock"), dict(options.get("ext") or ()), options.get("run")
        edits, search = options.get("edits"), options.get("secret_search", "ops")
        if self.wide:
            is_last = kind == "end" or bool(run and run.status not in (None, "running"))
            self.wide.streams.begin_record(now_us(), is_last or options.get("ends_streams", False))
        masked, ops = self._masked(live, edits, search)
        if live is not self.live:
            self.check(live, edits)
        first = None
        if cause is not None:
            learned = self.masker.learned
            first = self._calls(cause, masked, ops, ext)
            if learned != self.masker.learned:
                # A call has shown a value to be a secret. The state or another call may quote it.
                masked, ops = self._masked(live, edits, search) if self.wide else (masked, ops)
                first = self._calls(cause, masked, ops, ext)
        if self.wide and intent:
            intent = self.wide.text(intent)
        if reason := options.get("unlogged"):
            ext[UNLOGGED] = error_text(reason, self.masker)
        if head.version < 0:
            kind = kind if kind == "fork" else "init"
        elif kind in ("mutate", "rollback") and not (
            ops or cause or clock or ext or options.get("resources") or (run and run.status)
        ):
            return Built(dataclasses.replace(head, state=masked), live, None, b"")
        if run:
            ext |= run.as_ext(self.masker)
        if (family := options.get("family", self.family) if head.version < 0 else self.family).depth:
            ext |= family.as_ext()
        time_us = options["time_us"] if "time_us" in options else now_us()
        imported = options.get("imported", False)
        record = Record(
            agent_id=self.agent_id,
            agent_type=self.agent_type,
            writer=self.writer_id,
            time_us=chain.time_after(head, time_us, imported),
            imported=imported,
            time_unknown=options.get("time_unknown", False),
            kind=kind,
            intent=intent,
            cause=first,
            trace_id=options.get("trace_id", ""),
            span_id=options.get("span_id", ""),
            tags=self.tags,
            ext=ext,
            clock=dict(clock) if clock else {},
            parents=list(options.get("parents", ())),
            ops=ops,
        )
        after, message = chain.extend(
            head,
            record,
            masked,
            anchor_reason=kind
            if kind in _ALWAYS_ANCHORED
            else options.get("anchor_reason") or self.anchor_due(record),
            metadata=self.anchor_metadata,
            schema_version=options.get("schema_version"),
            resources=options.get("resources"),
        )
        return Built(after, live, record, message)

    def accept(self, built: Built) -> None:
        self.head, self.live = built.head, built.live
        if self.wide:
            self.wide.streams.accept_record()
        if built.record and not built.record.version:
            self.family = Family.of(self.agent_id, built.record.ext)

    # A subclass may add to these three. build() calls them, and passes on what they raise.

    def check(self, live: Json, edits: Edits | None) -> None:
        """Raise to refuse a new state."""

    def anchor_due(self, record: Record) -> str:
        """A reason to put the whole state on this record, or "". Anchors by size come regardless."""
        return ""

    def anchor_metadata(self) -> Json:
        return {}

    def _calls(self, cause: Causes, masked: Json, ops: list[Op], ext: dict[str, str]) -> RecordCause | None:
        """The record's `cause`. What that has no room for is put into `ext`."""
        if not (causes := listed(cause)):
            return None
        first_state = (lambda: jsontext.dumps(masked)) if self.head.version < 0 else None
        first, rest = stored_calls(causes, self.masker, ops, first_state)
        if rest:
            ext[CALLS] = rest
        return first

    def _masked(self, live: Json, edits: Edits | None, search: SecretSearch) -> tuple[Json, list[Op]]:
        """The state to log for `live`, and the ops that lead to it."""
        before, logged = self.live, self.head.state
        if before is MISSING:
            return self.masker.state(live), []
        if search == "ops" and not self.wide:
            ops = diff_ops(before, live, edits=edits)
            if not self.masker.secrets.touched_by(ops):
                return (live if before is logged else apply_ops(logged, ops)), ops
        masked = self.masker.state(live) if search == "state" else self.masker.state(live, before, logged)
        return masked, diff_ops(logged, masked, edits=edits if self.wide else None)


def _intent_text(intent: object) -> str:
    if not isinstance(intent, str):
        raise InvalidInput(f"An intent must be a string, not {type(intent).__name__}.")
    return str.__str__(intent)
