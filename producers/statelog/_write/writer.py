"""The one path by which an agent's state changes: build the record, journal it, and then take effect.

States are never changed in place, so a reader needs no lock, and a commit that fails at any step has
changed nothing.
"""

import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Unpack

from statelog import _cancellation
from statelog._delivery.database import JournalChanged
from statelog._delivery.delivery import Delivery, IfFull
from statelog._delivery.leases import HeldLease
from statelog._delivery.past import Found
from statelog._state import typed
from statelog._state.views import handed_out, view_of
from statelog._write import scopes, spans
from statelog._write.kin import Kin
from statelog._write.proposed import ProposedCalls
from statelog._write.scopes import RunScope, TransactionScope
from statelog._write.turns import Turn
from statelog._write.watching import SecretWatch
from statelog.cause import Cause, Causes
from statelog.errors import Closed, InvalidState, JournalError, NotDelivered
from statelog.options import AgentOptions, Metadata, resource_use
from statelog_schemas.errors import (
    BrokenChain,
    Conflict,
    InvalidInput,
    LeaseLost,
    NotAllowed,
    StatelogError,
    UnreadableRecord,
)
from statelog_schemas.record import Kind, Record, Ref, chain
from statelog_schemas.record.builder import RecordBuilder, RecordOptions
from statelog_schemas.record.clocks import NEAR_REPLICA, Stamp
from statelog_schemas.record.masking import SecretMemory, WideSecrets
from statelog_schemas.state import jsontext, values
from statelog_schemas.state.diff import Edits, diff_ops
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.ops import Editor

CHILDREN_LISTED_MAX = 100
# The reason on an anchor that follows records which a damaged journal has lost.
AFTER_LOSS = "loss"
# The reason on the first anchor after the agent was resumed with other metadata.
NEW_METADATA = "metadata"
# The keys of an anchor's metadata that the program did not give.
_OUR_METADATA = {
    "parent",
    "children",
    NEAR_REPLICA,
    "pid",
    "cpu_seconds",
    "memory_bytes",
    "memory_peak_bytes",
}

logger = logging.getLogger("statelog")


class Writer(RecordBuilder):
    """One open agent. `on_close` tells its Log that it is open no more.

    With a `lease`, the server takes the journal's place: a change takes effect once the server has it.
    """

    def __init__(
        self,
        agent_id: str,
        options: AgentOptions,
        secrets: WideSecrets,
        delivery: Delivery,
        log_metadata: Metadata,
        on_close: Callable[[str], object],
        lease: HeldLease | None = None,
        memory: SecretMemory | None = None,
    ) -> None:
        writer_id = lease.holder if lease else os.urandom(8).hex()
        super().__init__(agent_id, writer_id, secrets, options.type, options.tags, memory)
        if self.wide:
            self.wide.streams.holds_back = True
        self.secrets = secrets
        self.watch: SecretWatch | None = None
        self.options, self.delivery, self.lease = options, delivery, lease
        # Whether closing gives the lease back. An adapter may keep one over several openings.
        self.owns_lease = False
        self.notes_on_spans = False
        # Whether another machine may go on with the agent after its end.
        self.may_be_reopened = True
        # Whether commit() can take long enough that a coroutine should call it on a thread.
        self.commit_may_wait = delivery.append_may_wait or lease is not None
        # `lock` guards one commit. `turn` is held for a whole mutate() block.
        self.lock, self.turn = threading.RLock(), Turn()
        self.transactions: set[TransactionScope] = set()
        # By shared resource: called under the lock after each commit, with the record and the head after it.
        self.followers: dict[str, Callable[[Record, chain.Head], None]] = {}
        self.parent: Ref | None = None
        self.children: list[str] = []
        # Set once it has a parent or a child in this process.
        self.kin: Kin | None = None
        self._last_cause: Causes = None
        # Set once a call was given to guard().
        self.proposed: ProposedCalls | None = None
        # The open blocks of Agent.run(), oldest first.
        self.runs: tuple[RunScope, ...] = ()
        # The thread that wrote the latest record.
        self.thread = threading.get_ident()
        # Why it writes no more, as the end of a sentence. Empty while it is open.
        self.closed = ""
        self._log_metadata, self._on_close = log_metadata, on_close
        self._view: Any = None
        self._anchor_time_us = 0
        self._anchor_owed = ""
        self._near_replica = False
        # False while the journal may know more than `head`, or the agent may have another owner.
        self._attached = True
        self._database = delivery.journal.database
        # That of the journal's file when it was last seen to hold this agent's state.
        self._generation = self._database.generation

    def load(self, found: Found) -> None:
        first = found.records[0]
        self.resume(found.head, found.records[-1])
        self._anchor_time_us = first.time_us
        self._anchor_owed = "resume" if found.unknown_to_server else ""
        if self.delivery.losses.damaged_after(self.agent_id, self.head.version):
            self._anchor_owed = AFTER_LOSS
        if first.anchor and type(metadata := jsontext.loads(first.anchor.metadata or "{}")) is dict:
            self.parent = Ref(**metadata["parent"]) if _is_ref(metadata.get("parent")) else None
            self.children = metadata["children"] if type(metadata.get("children")) is list else []
            self._near_replica |= NEAR_REPLICA in metadata
            if not self._anchor_owed and self._is_new_metadata(metadata):
                self._anchor_owed = NEW_METADATA
        self._near_replica |= any(NEAR_REPLICA in record.ext for record in found.records)

    def stamp(self, at: chain.Head | None = None) -> Stamp:
        """What another agent gets to know of the latest record's clock, or of an earlier one's."""
        head = at or self.head
        near_replica = self._near_replica or bool(head.base.resources)
        return Stamp(self.agent_id, head.version, head.clock, near_replica, self.family).passed_on()

    def kin_of_child(self) -> Kin:
        with self.lock:
            if self.kin is None:
                self.kin = Kin()
                self.kin.note(self._last_cause, self.masker)
            return Kin(self.kin)

    @property
    def is_writable(self) -> bool:
        return self._attached and not self.closed

    def after_fork(self) -> None:
        self.lock, self.turn = threading.RLock(), Turn()
        self.writer_id = os.urandom(8).hex()
        self._attached = False
        if self.lease:
            self.close("is exclusive, and stays with the process that opened it")

    def enclosing(self) -> Sequence[TransactionScope]:
        """This agent's open transactions that the calling thread or task is inside."""
        return (
            [each for each in tuple(self.transactions) if each in scopes.inside.get()]
            if self.transactions
            else ()
        )

    def ready(self, begun_in: Sequence[TransactionScope] = ()) -> None:
        """Raise unless this writer may write. Call it before reading `live` or `head` for a commit.

        `begun_in` is what enclosing() returned when the change was begun.
        """
        if begun_in and any(each.has_failed for each in begun_in):
            raise Conflict(
                f"This change of agent {self.agent_id!r} was begun in a transaction that has since failed, "
                "so it was not logged.",
                path="",
            )
        if self.closed:
            raise Closed(f"Agent {self.agent_id!r} {self.closed}.", agent_id=self.agent_id)
        if self.lease:
            with self._closing_on_doubt():
                self.lease.check()
        elif self._generation != self._database.generation:
            with self.lock:
                self._join_new_journal()
        if not self._attached:
            with self.lock:
                self.delivery.journal.claim(self.agent_id)
                if found := self.delivery.past.latest(self.agent_id, can_start_anew=False):
                    self.load(found)
                self._attached = True

    @contextmanager
    def writing(self) -> Iterator["Writer"]:
        """Everything that must surround commit()."""
        turn, begun_in = self.turn, self.enclosing()
        has_turn = turn.take()
        try:
            with self.lock:
                self.ready(begun_in)
                yield self
        finally:
            if has_turn:
                turn.release()
        self.acknowledge()

    def acknowledge(self) -> None:
        """With the durability "delivered", wait for the latest record. Hold no lock."""
        if self.lease is None:
            self.delivery.acknowledge(self.agent_id, self.head.version)

    def heal(self) -> None:
        """Log the whole state after the journal has lost records, or for new metadata. Never raises."""
        has_lost = self._generation != self._database.generation or self._anchor_owed == AFTER_LOSS
        if (self.lease or not has_lost) and self._anchor_owed != NEW_METADATA:
            return
        # Whoever holds the lock is writing, and that record will do.
        if self.is_writable and self.lock.acquire(blocking=False):
            try:
                self.ready()
                if self._anchor_owed == AFTER_LOSS:
                    self.commit(
                        self.live, "mutate", "healed", Cause("journal", "records_lost"), if_full="exceed"
                    )
                elif self._anchor_owed == NEW_METADATA:
                    self.commit(self.live, "mutate", "resumed", Cause("resume", "metadata_changed"))
            except StatelogError as error:
                logger.error("The whole state of agent %r was not logged. %s", self.agent_id, error)
            finally:
                self.lock.release()

    def end_streams(self) -> None:
        """Log the ends of streamed text that masking still holds back. Never raises."""
        if not (self.wide and self.wide.streams.is_holding and self.is_writable):
            return
        try:
            with self.lock:
                self.ready()
                self.commit(self.live, "mutate", "streams_ended", if_full="exceed", ends_streams=True)
        except StatelogError as error:
            logger.error("The end of a streamed text of agent %r was not logged. %s", self.agent_id, error)

    def close(self, why: str, may_write: bool = True) -> None:
        if may_write:
            self.end_streams()
        with self.lock:
            if self.closed:
                return
            # The claim goes first. A thread that opens the agent next must not have its own undone.
            with suppress(JournalError, Closed):
                self.delivery.journal.release(self.agent_id)
            self._on_close(self.agent_id)
            self.closed = why
        if self.lease and self.owns_lease:
            self.lease.release()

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
        if self.wide:
            return self.wide.restored(self.live, self.head.state, masked)
        editor = Editor(self.live, check=False)
        for op in diff_ops(self.head.state, masked):
            editor.apply(op)
        return editor.state

    def commit(
        self,
        live: Json,
        kind: Kind = "mutate",
        intent: str = "",
        cause: Causes = None,
        *,
        if_full: IfFull = "as_configured",
        **options: Unpack[RecordOptions],
    ) -> int:
        """Make `live`, a value from values.encode(), the state, and return the latest version.

        Hold `lock` from ready(), through reading the state that `live` is made from, to here.
        """
        if (tracing := sys.modules.get("opentelemetry.trace")) and "trace_id" not in options:
            spans.attach(options, tracing)
        if self.runs and "run" not in options:
            # A thread that the block has started does not inherit its context, and takes the latest run.
            inside = [each for each in self.runs if each in scopes.inside.get()]
            options["run"] = (inside or self.runs)[-1].mark
        try:
            version = self._commit(live, kind, intent, cause, if_full, options)
        except JournalChanged:
            # The record is built again, since it may need an anchor now.
            self._join_new_journal()
            version = self._commit(live, kind, intent, cause, if_full, options)
        if self.notes_on_spans and tracing:
            spans.note(tracing, self.agent_id, version)
        return version

    def _commit(
        self,
        live: Json,
        kind: Kind,
        intent: str,
        cause: Causes,
        if_full: IfFull,
        options: RecordOptions,
    ) -> int:
        head, before = self.head, self.live
        if self.proposed and cause:
            cause = self.proposed.tied(cause, self.masker)
        given = self.kin.with_echoes(cause, self.masker) if self.kin and cause else cause
        built = after, _, record, message = self.build(live, kind, intent, given, **options)
        if self.head is not head:
            raise InvalidInput("A validate or metadata hook must not change its own agent.")
        _cancellation.proceed()
        if record is None:
            self.accept(built)
            return head.version
        # The journal comes first, so a crash never leaves a change that took effect unlogged. If an
        # interrupt comes between the two, the next call takes the state from the journal.
        if self.lease:
            with self._closing_on_doubt():
                self.delivery.append_under_lease(self.lease, record, message)
                self.accept(built)
        else:
            try:
                self.delivery.append(record, message, self._generation, if_full)
                self.accept(built)
            except BaseException as error:
                self._attached = self._attached and isinstance(error, StatelogError)
                raise
        self.thread = threading.get_ident()
        self._near_replica |= NEAR_REPLICA in record.ext
        if self.watch and not self.watch.has_warned:
            self.watch.look(record, after.state, self.secrets)
        if cause:
            self._last_cause = cause
            if self.kin:
                self.kin.note(cause, self.masker)
        if record.anchor is not None:
            self._anchor_time_us, self._anchor_owed = record.time_us, ""
        for scope in tuple(self.transactions):
            if scope not in scopes.inside.get():
                has_no_secrets = before is head.state and live is after.state
                scope.others.append((before, live, record.ops if has_no_secrets else diff_ops(before, live)))
        for follower in self.followers.values():
            follower(record, after)
        return after.version

    @contextmanager
    def _closing_on_doubt(self) -> Iterator[None]:
        """Under a lease, write no more once the log may differ from our state."""
        try:
            yield
        except (InvalidInput, NotAllowed):
            raise
        except BaseException as error:
            if self.lease and self.owns_lease and type(error) is NotDelivered:
                self.lease.is_lost = True  # Giving it back would only wait for the server once more.
            self.close(
                "has lost its lease" if isinstance(error, LeaseLost) else "was closed after a failed write",
                may_write=False,
            )
            raise

    def _join_new_journal(self) -> None:
        """The journal's file was replaced. The state in memory stands, unless the new has a later one."""
        journal = self.delivery.journal
        journal.claim(self.agent_id)
        generation, found = self._database.generation, None
        with suppress(BrokenChain, UnreadableRecord):
            found = self.delivery.past.local(self.agent_id)
        if found and found.head.version > self.head.version:
            self.load(found)
        elif self.head.version >= 0 and not (found and found.head.hash == self.head.hash):
            self._anchor_owed = AFTER_LOSS
        self._generation = generation
        self.delivery.losses.log_new()

    def check(self, live: Json, edits: Edits | None) -> None:
        if self.options.validate is None:
            return
        if edits:
            self.view(live, edits)
        if self.options.validate(self.shown(live)) is False:
            raise InvalidState(f"The validate hook of agent {self.agent_id!r} refused the state.")

    def anchor_due(self, record: Record) -> str:
        head, checkpoints = self.head, self.options.checkpoints
        if checkpoints is None or head.version < 0:
            return self._anchor_owed
        records = head.version + 1 - head.base.version
        elapsed_us = record.time_us - (
            head.time_us if record.time_us < head.time_us else self._anchor_time_us
        )
        return checkpoints.reason(record.intent, records, elapsed_us) or self._anchor_owed

    def anchor_metadata(self) -> Json:
        found = resource_use() | self._given_metadata()
        if self._near_replica:
            found[NEAR_REPLICA] = True
        if self.parent is not None:
            found["parent"] = self.parent._asdict()
        if self.children:
            found["children"] = self.children = self.children[-CHILDREN_LISTED_MAX:]
        return jsontext.loads(self.masker.value(found))

    def _given_metadata(self) -> dict[str, Json]:
        found: dict[str, Json] = {}
        for source in (self._log_metadata, self.options.metadata):
            try:
                found |= values.encode(dict(source() if callable(source) else source), path=("metadata",))
            except Exception as error:  # A broken gauge must not stop the agent.
                found["metadata_error"] = values.encode(f"{type(error).__name__}: {error}")
        return found

    def _is_new_metadata(self, logged: dict[str, Json]) -> bool:
        """A program that gives none has changed none. Numbers from a function are taken for gauges."""
        sources = (self._log_metadata, self.options.metadata)
        if not any(sources):
            return False
        given = jsontext.loads(self.masker.value(self._given_metadata()))
        fixed = {name for source in sources if not callable(source) for name in source}
        return any(
            not jsontext.same(given.get(name), logged.get(name))
            for name in (given.keys() | logged.keys()) - _OUR_METADATA
            if name in fixed or type(given.get(name)) not in (int, float)
        )


def _is_ref(value: Json) -> bool:
    return type(value) is dict and tuple(value) == Ref._fields
