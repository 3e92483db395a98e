"""The one path by which an agent's state changes.

`live` is the state in logged form, with its secrets. `head.state` is the same with them masked, and
is the very same object when there are none. Neither is ever changed in place, so a reader needs no
lock, and a commit that fails at any step has changed nothing.
"""

import dataclasses
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from statelog._delivery.past import Found
from statelog._state import typed
from statelog._state.views import handed_out, view_of
from statelog._write.turns import Turn
from statelog.cause import Cause, stored_cause
from statelog.errors import Closed, InvalidState
from statelog.options import AgentOptions, resource_use
from statelog_schemas.errors import InvalidInput, StatelogError
from statelog_schemas.record import Kind, Record, Ref, chain
from statelog_schemas.record.masking import MASKED_TEXT, Masker, Secrets
from statelog_schemas.state import jsontext, values
from statelog_schemas.state.diff import Edits, diff_ops
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Editor, Op, apply_ops
from statelog_schemas.state.pointer import MISSING

if TYPE_CHECKING:
    from statelog.log import Log
    from statelog.replica import Replica

CHILDREN_LISTED_MAX = 100


class Writer:
    def __init__(self, log: "Log", agent_id: str, options: AgentOptions, secrets: Secrets) -> None:
        self.log, self.agent_id, self.options = log, agent_id, options
        self.head = chain.Head()
        self.live: Json = MISSING
        self.masker = Masker(secrets)
        # `lock` guards one commit. `turn` is held for a whole mutate() block.
        self.lock, self.turn = threading.RLock(), Turn()
        # Called under the lock after each commit, with the live states before and after it.
        self.observers: list[Callable[[Json, Json], None]] = []
        self.replicas: dict[str, Replica] = {}
        self.parent: Ref | None = None
        self.children: list[str] = []
        # The journal's number for the latest record, and the thread that wrote it.
        self.seq, self.thread = 0, threading.get_ident()
        self.closed = ""
        self._id = os.urandom(8).hex()
        self._tags = {k: MASKED_TEXT if k.casefold() in secrets.keys else v for k, v in options.tags.items()}
        self._view: Any = None
        self._anchor_time_us = 0
        self._anchor_owed = ""
        # False while the journal may know more than `head`, or the agent may have another owner.
        self._attached = True

    def load(self, found: Found) -> None:
        first, last = found.records[0], found.records[-1]
        if found.head.hash != self.head.hash:
            self.head, self.live = found.head, found.head.state
        self.options = dataclasses.replace(self.options, type=self.options.type or last.agent_type)
        self._tags = {**last.tags, **self._tags}
        self._anchor_time_us = first.time_us
        self._anchor_owed = "resume" if found.unknown_to_server else ""
        if first.anchor and type(metadata := jsontext.loads(first.anchor.metadata or "{}")) is dict:
            self.parent = Ref(**metadata["parent"]) if _is_ref(metadata.get("parent")) else None
            self.children = metadata["children"] if type(metadata.get("children")) is list else []

    @property
    def tags(self) -> dict[str, str]:
        return dict(self._tags)

    @property
    def is_writable(self) -> bool:
        return self._attached and not self.closed

    def after_fork(self) -> None:
        self.lock, self.turn = threading.RLock(), Turn()
        self._id = os.urandom(8).hex()
        self._attached = False

    def ready(self) -> None:
        """Raise unless this writer may write. Call it before reading `live` or `head` for a commit."""
        if self.closed:
            raise Closed(f"Agent {self.agent_id!r} {self.closed}.", agent_id=self.agent_id)
        if not self._attached:
            with self.lock:
                self.log._journal.claim(self.agent_id)
                if found := self.log._past.latest(self.agent_id, can_start_anew=False):
                    self.load(found)
                self._attached = True

    @contextmanager
    def writing(self) -> Iterator["Writer"]:
        """Everything that must surround commit()."""
        turn = self.turn
        has_turn = turn.take()
        try:
            with self.lock:
                self.ready()
                yield self
        finally:
            if has_turn:
                turn.release()
        self.log._acknowledge(self)

    def view(self, live: Json, edits: Edits | None = None) -> Any:
        self._view = view = view_of(live, self._view, edits)
        return view

    def shown(self, live: Json) -> Any:
        """A state as the program sees it. No write to it reaches the agent."""
        if self.options.state_type is not None:
            return typed.restore(self.options.state_type, values.decode(live))
        return handed_out(self.view(live), live)

    def with_secrets(self, masked: Json) -> Json:
        """The live form of an earlier logged state: secrets stay where the way back does not touch them."""
        if self.live is self.head.state:
            return masked
        editor = Editor(self.live, check=False)
        for op in diff_ops(self.head.state, masked):
            editor.apply(op)
        return editor.state

    def commit(
        self,
        live: Json,
        kind: Kind = "mutate",
        intent: str = "",
        cause: Cause | None = None,
        *,
        parents: Sequence[Ref] = (),
        clock: Mapping[str, int] | None = None,
        ext: Mapping[str, str] | None = None,
        resources: dict[str, str] | None = None,
        time_us: int | None = None,
        time_unknown: bool = False,
        imported: bool = False,
        anchor_reason: str = "",
        schema_version: int | None = None,
        edits: Edits | None = None,
        may_wait: bool = True,
        mask_anew: bool = False,
    ) -> int:
        """Make `live`, a value from values.encode(), the state, and return the latest version.

        Hold `lock` from ready(), through reading the state that `live` is made from, to here.
        A mutate or rollback that has no ops and says nothing else is not logged.
        """
        head, before = self.head, self.live
        if type(intent) is not str:
            intent = _intent_text(intent)
        masked, ops = self._masked(live, edits, mask_anew)
        if live is not before and self.options.validate is not None:
            self._validate(live, edits)
        if not (ops or cause or clock or ext or resources) and kind in ("mutate", "rollback"):
            self.head, self.live = dataclasses.replace(head, state=masked), live
            return head.version

        record = Record(
            agent_id=self.agent_id,
            agent_type=self.options.type,
            writer=self._id,
            time_us=time.time_ns() // 1000 if time_us is None else time_us,
            imported=imported,
            time_unknown=time_unknown,
            kind=kind,
            intent=intent,
            cause=None if cause is None else stored_cause(cause, self.masker),
            tags=self._tags,
            ext=dict(ext) if ext else {},
            clock=dict(clock) if clock else {},
            parents=list(parents),
            ops=ops,
        )
        if tracing := sys.modules.get("opentelemetry.trace"):
            _attach_span(record, tracing)
        if not anchor_reason and self.options.checkpoints is not None and head.version >= 0:
            since = head.version + 1 - head.base.version, record.time_us - self._anchor_time_us
            anchor_reason = self.options.checkpoints.reason(intent, *since)
        after, message = chain.extend(
            head,
            record,
            masked,
            anchor_reason=anchor_reason or self._anchor_owed,
            metadata=self._metadata,
            schema_version=schema_version,
            resources=resources,
        )
        if self.head is not head:
            raise InvalidInput("A validate or metadata hook must not change its own agent.")

        # The journal comes first, so a crash never leaves a change that took effect unlogged. If an
        # interrupt comes between the two, the next call takes the state from the journal.
        try:
            self.seq = self.log._append(record, message, may_wait)
            self.head, self.live = after, live
        except BaseException as error:
            self._attached = self._attached and isinstance(error, StatelogError)
            raise
        self.thread = threading.get_ident()
        if record.anchor is not None:
            self._anchor_time_us, self._anchor_owed = record.time_us, ""
        for observer in self.observers:
            observer(before, live)
        for replica in self.replicas.values():
            replica._follow(record, after)
        return after.version

    def _masked(self, live: Json, edits: Edits | None, anew: bool) -> tuple[Json, list[Op]]:
        """The logged state for `live`, and the ops that lead to it."""
        before, logged = self.live, self.head.state
        if before is MISSING:
            return self.masker.state(live), []
        if anew:
            masked = self.masker.state(live)
            return masked, diff_ops(logged, masked)
        ops = diff_ops(before, live, edits=edits)
        if not self.masker.secrets.touched_by(ops):
            return (live if before is logged else apply_ops(logged, ops)), ops
        masked = self.masker.state(live, before, logged)
        return masked, diff_ops(logged, masked)

    def _validate(self, live: Json, edits: Edits | None) -> None:
        assert self.options.validate is not None
        if edits:
            self.view(live, edits)
        if self.options.validate(self.shown(live)) is False:
            raise InvalidState(f"The validate hook of agent {self.agent_id!r} refused the state.")

    def _metadata(self) -> Json:
        found = resource_use()
        for source in (self.log._metadata, self.options.metadata):
            try:
                found |= values.encode(dict(source() if callable(source) else source), path=("metadata",))
            except Exception as error:  # A broken gauge must not stop the agent.
                found["metadata_error"] = values.encode(f"{type(error).__name__}: {error}")
        if self.parent is not None:
            found["parent"] = self.parent._asdict()
        if self.children:
            found["children"] = self.children = self.children[-CHILDREN_LISTED_MAX:]
        return jsontext.loads(self.masker.value(found))


def _intent_text(intent: object) -> str:
    if not isinstance(intent, str):
        raise InvalidInput(f"An intent must be a string, not {type(intent).__name__}.")
    return str.__str__(intent)


def _is_ref(value: Json) -> bool:
    return type(value) is dict and tuple(value) == Ref._fields


def _attach_span(record: Record, tracing: Any) -> None:
    # Another thread may still be importing the module.
    current = getattr(tracing, "get_current_span", None)
    if current and (context := current().get_span_context()).is_valid:
        record.trace_id, record.span_id = f"{context.trace_id:032x}", f"{context.span_id:016x}"
