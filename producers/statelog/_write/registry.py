"""The agents that one Log has open: resuming or starting each, once, and letting them go."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Generic, Literal, TypeVar

from statelog import _cancellation
from statelog._delivery.delivery import Delivery
from statelog._delivery.leases import HeldLease
from statelog._write import crash
from statelog._write.kin import Kin
from statelog._write.migrating import bring_up_to_date
from statelog._write.watching import SecretWatch
from statelog._write.writer import Writer
from statelog.errors import AgentBusy, AgentExists, Closed
from statelog.options import AgentOptions, Exclusive, Lease, Metadata, Resume
from statelog_schemas.errors import InvalidInput, UnknownAgent
from statelog_schemas.limits import AGENT_ID_BYTES_MAX
from statelog_schemas.record.masking import SecretMemories, WideSecrets, masker_for
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

CLOSED_REMEMBERED_MAX = 4096

# What the program holds of an open agent.
Handle = TypeVar("Handle")


class Registry(Generic[Handle]):
    """Thread-safe. `handle_for` makes the one object that stands for a writer while it is open."""

    def __init__(
        self,
        delivery: Delivery,
        secrets: WideSecrets,
        metadata: Metadata,
        handle_for: Callable[[Writer, "Registry[Handle]"], Handle],
        notes_on_spans: bool = False,
        warns_of_secrets: bool = False,
    ) -> None:
        self._delivery, self._secrets, self._metadata = delivery, secrets, metadata
        self._handle_for, self._notes_on_spans = handle_for, notes_on_spans
        self._watch = SecretWatch(secrets) if warns_of_secrets else None
        # By family. An adapter closes its agent after each run, and the next may still quote a secret.
        self._memories = SecretMemories()
        # For the agents that were closed last, the hash of the latest record and how it was masked.
        self._left: dict[str, tuple[bytes, WideSecrets]] = {}
        self._open: dict[str, tuple[Writer, Handle]] = {}
        self._opening: set[str] = set()
        # The open agents that more than one call has returned.
        self._shared: set[str] = set()
        self._changed = threading.Condition()
        self._closed = False

    def writers(self) -> list[Writer]:
        return [writer for writer, _ in list(self._open.values())]

    def masked_tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        """As an agent's records would have them."""
        return masker_for(self._secrets, None).tags(tags) if tags else {}

    def open(
        self,
        agent_id: str,
        options: AgentOptions,
        initial: Json,
        resume: Resume | Literal["new"],
        on_resume: Callable[[Handle], object] | None = None,
        exclusive: Exclusive | HeldLease = False,
        kin: Kin | None = None,
        **first: Any,
    ) -> Handle:
        """`first` has keywords of Writer.commit(), for version 0. "new" is "never" that asks the server."""
        _check_id(agent_id)
        lease = exclusive if isinstance(exclusive, HeldLease) else self.take_lease(agent_id, exclusive)
        owns_lease = lease is not exclusive
        with _released_on_failure(lease if owns_lease else None), self._one_at_a_time(agent_id):
            if lease and (known := self._open.get(agent_id)):
                _give_way(known[0], lease)
            if known := self._open.get(agent_id):
                if resume in ("never", "new"):
                    raise _exists(agent_id)
                known[0].ready()
                self._shared.add(agent_id)
                return known[1]
            secrets = self._secrets.with_marks(options.secrets, in_state=options.is_mirror)
            memory = self._memories.of(first["family"].root if first.get("family") else agent_id)
            evicted = self._delivery.journal.claim(agent_id, has_lease=lease is not None)
            writer = Writer(
                agent_id, options, secrets, self._delivery, self._metadata, self._forget, lease, memory
            )
            writer.watch = None if secrets.in_state else self._watch
            writer.owns_lease, writer.may_be_reopened = owns_lease, resume != "never"
            writer.kin, writer.notes_on_spans = kin, self._notes_on_spans
            try:
                resumed = self._resume_or_start(writer, initial, resume, evicted, first)
                _cancellation.proceed(clean_up=lambda: self._close_unless_shared(writer))
            except BaseException:
                writer.close("could not be opened")
                raise
            self._open[agent_id] = _, handle = writer, self._handle_for(writer, self)
        if resumed and on_resume is not None:
            try:
                on_resume(handle)
            except BaseException:
                writer.close("was closed. Log.agent() reopens it")
                raise
        writer.acknowledge()
        return handle

    def take_lease(self, agent_id: str, exclusive: Exclusive) -> HeldLease | None:
        if not isinstance(exclusive, bool | Lease):
            raise InvalidInput(f"exclusive must be True, False or a statelog.Lease, not {exclusive!r}.")
        if not exclusive:
            return None
        _check_id(agent_id)
        if self._closed:
            raise Closed("The Log is closed.")
        return self._delivery.take_lease(agent_id, Lease() if exclusive is True else exclusive)

    def heal(self) -> None:
        for writer in self.writers():
            writer.heal()

    def close(self) -> bool:
        """Open no more agents. False if that was done before."""
        with self._changed:
            if self._closed:
                return False
            self._closed = True
        for writer in self.writers():
            writer.end_streams()
        return True

    def release_all(self) -> None:
        """Refuse all further writes."""
        for writer in self.writers():
            writer.closed = "belongs to a Log that is closed"
        self._open.clear()

    def record_crash(self, error: Exception, thread: int | None, timeout_seconds: float) -> None:
        """The death of one thread concerns the agents that it wrote last. None stands for the process."""
        crash.record(
            [each for each in self.writers() if thread in (None, each.thread)], error, timeout_seconds
        )

    def after_fork(self) -> None:
        self._opening, self._changed = set(), threading.Condition()
        for writer in self.writers():
            writer.after_fork()

    def _resume_or_start(self, writer: Writer, initial: Json, resume: str, evicted: bool, first: Any) -> bool:
        """Returns whether it resumed. `evicted` says that the journal has known the agent, and let it go."""
        agent_id, past = writer.agent_id, self._delivery.past
        can_start = initial is not MISSING and resume != "require" and not evicted
        if writer.lease or (self._delivery.resumes_from_server and resume != "never"):
            found = past.on_server(agent_id)
        else:
            found = past.local(agent_id) if resume == "never" else past.latest(agent_id, can_start)
        if (found or evicted) and resume in ("never", "new"):
            raise _exists(agent_id)
        if found:
            writer.load(found)
            bring_up_to_date(writer, self._left.pop(agent_id, None) == (writer.head.hash, writer.secrets))
            return True
        if not can_start:
            why = "Pass initial= to start it, with resume='auto' or 'never'."
            if evicted:
                why = "Its records were shipped and have left the journal: give the Log the server's URL."
            raise UnknownAgent(f"There is no agent {agent_id!r} to resume. {why}", agent_id=agent_id)
        writer.parent = next(iter(first.get("parents", ())), None)
        writer.commit(initial, schema_version=writer.options.schema_version, **first)
        return False

    def _forget(self, agent_id: str) -> None:
        if known := self._open.pop(agent_id, None):
            if len(self._left) >= CLOSED_REMEMBERED_MAX:
                self._left.clear()
            self._left[agent_id] = known[0].head.hash, known[0].secrets
        self._shared.discard(agent_id)

    def _close_unless_shared(self, writer: Writer) -> None:
        """For an agent whose opening task was cancelled, so that nobody has it who could close it."""
        with self._changed:
            if writer.agent_id not in self._shared and writer.agent_id not in self._opening:
                writer.close("was closed. Log.agent() reopens it")

    @contextmanager
    def _one_at_a_time(self, agent_id: str) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: agent_id not in self._opening)
            if self._closed:
                raise Closed("The Log is closed.")
            self._opening.add(agent_id)
        try:
            yield
        finally:
            with self._changed:
                self._opening.discard(agent_id)
                self._changed.notify_all()


@contextmanager
def _released_on_failure(lease: HeldLease | None) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if lease:
            lease.release()
        raise


def _give_way(writer: Writer, lease: HeldLease) -> None:
    """Close a writer of this Log whose lease has passed to another of its threads."""
    if writer.lease is None:
        raise AgentBusy(
            f"Agent {lease.agent_id!r} is open in this Log without exclusive=. Close it first.",
            agent_id=lease.agent_id,
        )
    if writer.lease is not lease:
        writer.lease.is_lost = True
        writer.close("has lost its lease")


def _check_id(agent_id: str) -> None:
    with suppress(UnicodeEncodeError):
        if isinstance(agent_id, str) and 0 < len(agent_id.encode()) <= AGENT_ID_BYTES_MAX:
            return
    raise InvalidInput(f"An agent id must be a Unicode string of 1 to {AGENT_ID_BYTES_MAX} bytes.")


def _exists(agent_id: str) -> AgentExists:
    return AgentExists(
        f"Agent {agent_id!r} exists already. Resume it, or choose another id.", agent_id=agent_id
    )
