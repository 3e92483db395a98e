"""How an adapter for an agent framework writes: what Agent.record() does, with more to say on each record.

docs/adopt/adapters.md has an example. An adapter needs nothing else of the SDK but its public names.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from statelog import _cancellation
from statelog._control.guard import Guard, Note
from statelog._control.verdicts import new_proposal
from statelog._delivery.delivery import IfFull
from statelog._delivery.leases import HeldLease
from statelog._write.causal import family_under, heard_from
from statelog.agent import Agent
from statelog.cause import Causes
from statelog.log import Log, Settles
from statelog.options import AgentOptions, Exclusive, Lease, Metadata, Resume, check_choice, secret_marks
from statelog_schemas import times
from statelog_schemas.errors import InvalidInput, UnknownVersion
from statelog_schemas.messages.rulings import Subject
from statelog_schemas.record import decode_record
from statelog_schemas.record.builder import RecordOptions
from statelog_schemas.record.cause import Call
from statelog_schemas.record.clocks import Stamp, is_clock
from statelog_schemas.record.marks import PROPOSAL, RunMark
from statelog_schemas.state import values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING

__all__ = [
    "Call",
    "Details",
    "Encoded",
    "Guard",
    "HeldLease",
    "RunMark",
    "atake_lease",
    "before_flush",
    "encoded_state",
    "extensions_from",
    "guard_for",
    "new_proposal",
    "open_agent",
    "recent_extensions",
    "take_lease",
    "write",
    "writes_may_wait",
]

WritableKind = Literal["mutate", "rollback", "checkpoint", "crash", "end"]

# Keys of `ext` that undo, messages, replicas, resolves, imports and the JSON route give a meaning.
RESERVED_EXTENSIONS = frozenset(
    {"idempotency_key", "received", "request", "resource", "seen", "selective", "settled"}
    | {"source_time_us", "task", "writes"}
)


@dataclass(frozen=True, kw_only=True)
class Details:
    """What a record says beside its change. Every field is optional."""

    intent: str = ""
    # One cause, or several that happened side by side.
    cause: Causes = None
    run: RunMark | None = None
    # Why something before this record could not be logged. It raises the alert Unlogged, and such a record
    # is taken even by a full journal.
    unlogged: str = ""
    # When it happened; by default, now. A time before that of the agent's last record is moved up to it,
    # unless that record is dated more than a minute into the future.
    time: datetime | None = None
    # The records that led to this one: an open agent as it is now, or an agent's id and a version.
    parents: Sequence[Agent | tuple[str, int]] = ()
    # OpenTelemetry's ids, in hexadecimal; by default, those of the current span.
    trace_id: str = ""
    span_id: str = ""
    # The adapter's own facts. They are hashed with the record, and not searched for secrets.
    ext: Mapping[str, str] = field(default_factory=dict)
    # From new_proposal(), on a record whose calls wait for Guard.judge() before they run.
    proposal: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.time, datetime | None):
            raise InvalidInput(f"A record's time is a datetime, not {type(self.time).__name__}.")
        if not re.fullmatch("([0-9a-f]{32})?/([0-9a-f]{16})?", f"{self.trace_id}/{self.span_id}"):
            raise InvalidInput("A trace id has 32 lower-case hexadecimal digits, and a span id 16.")
        for name, text in self.ext.items():
            if type(name) is not str or type(text) is not str:
                raise InvalidInput(f"The extension {name!r} needs a string as its name and as its value.")
            if name in RESERVED_EXTENSIONS or name.startswith("statelog."):
                raise InvalidInput(f"The extension {name!r} is statelog's own. Choose another name.")


class Encoded(values.Logged):
    """A value that is in the logged form already, and so is neither copied nor checked. Never change it."""

    __slots__ = ("value",)

    def __init__(self, value: Json) -> None:
        self.value = value

    def __logged__(self, path: values.Path) -> Json:
        return self.value


def open_agent(
    log: Log,
    agent_id: str,
    initial: Any = MISSING,
    details: Details | None = None,
    *,
    type: str = "",
    tags: Mapping[str, str] | None = None,
    secrets: Collection[str] = (),
    exclusive: Exclusive | HeldLease = False,
    metadata: Metadata | None = None,
    resume: Resume = "auto",
) -> Agent:
    """Log.agent(), with `details` for the first record of an agent that turns out to be new.

    A new agent joins the family of its first parent. Its state is masked widely: see docs/adopt/secrets.md.
    `exclusive` may also be a lease from take_lease(), which closing the agent does not give back.
    """
    options = AgentOptions(
        type=type, tags=tags or {}, secrets=secret_marks(secrets), is_mirror=True, metadata=metadata or {}
    )
    check_choice("resume", resume, Resume)
    live = initial if initial is MISSING else values.encode(initial)
    details = details or Details()
    first = _record_options(details, agent_id, {})
    if details.parents:
        first["family"] = family_under(_stamp_of(details.parents[0]))
    return log._registry.open(
        agent_id,
        options,
        live,
        resume,
        None,
        exclusive,
        None,
        intent=details.intent,
        cause=details.cause,
        **first,
    )


def guard_for(
    log: Log,
    agent_id: str,
    *,
    note: Note,
    type: str = "",
    tags: Mapping[str, str] | None = None,
    family: str = "",
    cannot_roll_back: str = "",
    resume: Callable[[], object] | None = None,
) -> Guard:
    """A guard for an agent, which need not be open yet. It follows the directives while it is kept.

    `note` is called, on any thread, with the intent and the cause of a record that says what was obeyed.
    `family` is the id of the family's first agent. `cannot_roll_back` says why, if the framework cannot.
    `resume` is called before a release is looked at, and should open the agent if it exists. Only its latest
    records tell whether it was held, and this machine may not have them yet.
    """
    logged_tags = log._registry.masked_tags(tags or {})
    subject: Subject = {"agent": agent_id, "type": type, "tags": logged_tags, "family": family or agent_id}
    return Guard(log._listener, subject, note, cannot_roll_back, resume)


def take_lease(log: Log, agent_id: str, terms: Lease | None = None) -> HeldLease:
    """Wait for an agent's turn without opening it, as before a framework loads its own state.

    The lease is renewed until its release(). Its confirm() raises LeaseLost if the turn has passed on.
    """
    lease = log._registry.take_lease(agent_id, terms or True)
    assert lease is not None
    return lease


async def atake_lease(log: Log, agent_id: str, terms: Lease | None = None) -> HeldLease:
    """take_lease(), without holding up the event loop. A cancelled call leaves no lease held."""

    def take() -> HeldLease:
        lease = take_lease(log, agent_id, terms)
        try:
            _cancellation.proceed(clean_up=lease.release)
        except _cancellation.Abandoned:
            lease.release()
            raise
        return lease

    return await _cancellation.in_thread(take, waits_for_others=True)


def write(
    agent: Agent, state: Any = MISSING, details: Details | None = None, kind: WritableKind = "mutate"
) -> int:
    """Log a state, or without one only the details, and return the agent's version.

    It blocks, raises and is durable as Agent.record() is. A mutate or a rollback that changes nothing is
    logged only if it has a cause, extensions, or news from another agent.
    """
    check_choice("kind", kind, WritableKind)
    details = details or Details()
    with agent._writer.writing() as writer:
        live = writer.live if state is MISSING else agent._encoded(state)
        options = _record_options(details, agent.id, writer.head.clock)
        # Only the bare news of a loss may go past the journal's limit.
        is_bare = details.unlogged and state is MISSING and not details.cause
        if_full: IfFull = "exceed" if is_bare else "as_configured"
        return writer.commit(live, kind, details.intent, details.cause, if_full=if_full, **options)


def writes_may_wait(agent: Agent) -> bool:
    """Whether write() can wait for a disk or the network, so that a coroutine should call it on a thread."""
    return agent._writer.commit_may_wait or agent._writer.delivery.options.durability == "delivered"


def before_flush(log: Log, adapter: Settles) -> None:
    """Have the Log's flush() and close() first wait for an adapter that writes in the background.

    The Log does not keep the adapter alive.
    """
    log._adapters[id(adapter)] = adapter


def encoded_state(agent: Agent) -> Json:
    """The agent's state in the logged form, with its secrets. Never change it.

    Writing an Encoded state that shares its unchanged parts with this one costs only what changed.
    """
    return agent._writer.live


def recent_extensions(agent: Agent) -> Iterator[tuple[int, dict[str, str]]]:
    """Each version with its `ext`, newest first, as far back as the journal has them. It asks no server."""
    for version in range(agent.version, -1, -1):
        if (message := agent._writer.delivery.journal.message(agent.id, version)) is None:
            return
        yield version, decode_record(message).ext


def extensions_from(agent: Agent, version: int) -> Iterator[tuple[int, dict[str, str]]]:
    """That version and each before it, with its `ext`. It asks the server for what the journal lacks."""
    if not 0 <= version <= agent.version:
        raise UnknownVersion(f"Agent {agent.id!r} has no version {version}.", agent_id=agent.id)
    record_at = agent._writer.delivery.past.backwards(agent.id)
    for each in range(version, -1, -1):
        yield each, record_at(each).ext


def _record_options(details: Details, agent_id: str, known: Mapping[str, int]) -> RecordOptions:
    options = heard_from(map(_stamp_of, details.parents), agent_id, known, details.ext)
    options["unlogged"] = details.unlogged
    if details.proposal:
        options["ext"] = {**options.get("ext", {}), PROPOSAL: details.proposal}
    if details.run is not None:
        options["run"] = details.run
    if details.time is not None:
        options["time_us"] = times.to_us(details.time)
    if details.trace_id or details.span_id:
        options["trace_id"], options["span_id"] = details.trace_id, details.span_id
    return options


def _stamp_of(parent: Agent | tuple[str, int]) -> Stamp:
    match parent:
        case Agent():
            return parent._writer.stamp()
        case (str(agent_id), version) if is_clock({agent_id: version}):
            return Stamp(agent_id, version, {})
    raise InvalidInput(f"A parent is an Agent, or an agent's id and a version, not {parent!r}.")
