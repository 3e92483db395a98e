"""The SDK's entry point: one journal, its shipper, and the agents that write to it."""

import dataclasses
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

from statelog._delivery.journal import Journal, Rejection
from statelog._delivery.past import Past
from statelog._delivery.retention import Retention
from statelog._delivery.shipper import Shipper
from statelog._delivery.transports import HttpTransport, KafkaTransport, Transport
from statelog._state import typed
from statelog._write import crash, process
from statelog._write.causal import inherited
from statelog._write.writer import Writer
from statelog.agent import Agent
from statelog.cause import Cause
from statelog.errors import AgentExists, Closed, JournalError, JournalFull, NotDelivered
from statelog.options import AgentOptions, Checkpoints, Metadata, Migrations
from statelog_schemas.errors import InvalidInput, UnknownAgent
from statelog_schemas.limits import AGENT_ID_BYTES_MAX, MIB
from statelog_schemas.record import Record, chain
from statelog_schemas.record.clocks import RECEIVED, Stamp, decode_token
from statelog_schemas.record.masking import DEFAULT_SECRETS, Secrets
from statelog_schemas.state import values
from statelog_schemas.state.jsontext import Json
from statelog_schemas.state.pointer import MISSING
from statelog_schemas.topics import DEFAULT_PREFIX, KafkaSettings

Durability = Literal["process", "fsync", "delivered"]
WhenFull = Literal["raise", "block"]
Resume = Literal["auto", "require", "never"]

DEFAULT_JOURNAL = ".statelog/journal"
JOURNAL_BYTES_MIN = 64 * 1024


class Status(NamedTuple):
    """`pending` and `rejected` cover the whole journal, whichever process wrote to it."""

    pending: int
    shipped_total: int
    rejected: list[Rejection]
    journal_bytes: int
    open_agents: int
    # Why the latest attempt to ship failed, or None.
    error: str | None


class Log:
    """Journals agents' changes, and ships them in the background. docs/sdk.md lists the options.

    With `url`, records go to that server. With `kafka` they go to Kafka, and a `url` serves for
    resuming. With neither they stay in the journal, for `statelog ship`.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        journal: str | os.PathLike[str] = DEFAULT_JOURNAL,
        token: str | None = None,
        kafka: str | None = None,
        kafka_prefix: str = DEFAULT_PREFIX,
        kafka_options: Mapping[str, str] | None = None,
        schema_registry: str | Mapping[str, Any] | None = None,
        durability: Durability = "process",
        delivery_timeout_seconds: float = 30.0,
        journal_bytes_max: int = 1024 * MIB,
        when_full: WhenFull = "raise",
        history_versions: int = 100,
        resume_timeout_seconds: float = 5.0,
        close_timeout_seconds: float = 5.0,
        secrets: Collection[str] = (),
        default_secrets: bool = True,
        metadata: Metadata | None = None,
        crash_records: bool = True,
    ) -> None:
        _check_choice("durability", durability, Durability)
        _check_choice("when_full", when_full, WhenFull)
        if not (url or kafka) and (durability == "delivered" or when_full == "block"):
            raise InvalidInput("A Log without a url or kafka delivers nothing, so it cannot wait for that.")
        if not kafka and (kafka_options or schema_registry):
            raise InvalidInput("kafka_options and schema_registry need kafka.")
        if journal_bytes_max < JOURNAL_BYTES_MIN or history_versions < 0:
            raise InvalidInput(
                f"journal_bytes_max must be at least {JOURNAL_BYTES_MIN}, and history_versions at least 0."
            )
        self.durability = durability
        self._blocks_when_full = when_full == "block"
        self._append_may_wait = self._blocks_when_full or durability == "fsync"
        self._delivery_timeout_seconds = delivery_timeout_seconds
        self._close_timeout_seconds = close_timeout_seconds
        self._secrets = Secrets([*(DEFAULT_SECRETS if default_secrets else ()), *_marks(secrets)])
        self._metadata = metadata or {}
        self._crash_records = crash_records
        self._agents: dict[str, Agent] = {}
        self._opening: set[str] = set()
        self._changed = threading.Condition()
        self._closed = False

        transport: Transport | None = None
        if kafka:
            transport = KafkaTransport(
                KafkaSettings(kafka, kafka_prefix, kafka_options or {}), schema_registry
            )
        elif url:
            transport = HttpTransport(url, token)
        self._journal = Journal(
            Path(journal).expanduser().absolute(), journal_bytes_max, durability == "fsync"
        )
        self._past = Past(self._journal, url, token, resume_timeout_seconds, ships=transport is not None)
        self._retention = Retention(self._journal, history_versions, has_server=bool(url))
        self._shipper = Shipper(self._journal, transport, self._retention) if transport else None
        process.register(self, crash_records)
        if self._shipper:
            self._shipper.notify()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception) and self._crash_records:
            crash.record(self._writers(), error, max(1.0, self._close_timeout_seconds))
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        await _in_thread(self.__exit__, _type, error, _traceback)

    def agent(
        self,
        agent_id: str,
        *,
        type: str = "",
        initial: Any = MISSING,
        tags: Mapping[str, str] | None = None,
        resume: Resume = "auto",
        on_resume: Callable[[Agent], object] | None = None,
        state_type: Any = None,
        validate: Callable[[Any], object] | None = None,
        secrets: Collection[str] = (),
        schema_version: int | None = None,
        migrations: Migrations | None = None,
        checkpoints: Checkpoints | None = None,
        metadata: Metadata | None = None,
        parent: Agent | str | None = None,
        intent: str = "",
        cause: Cause | None = None,
    ) -> Agent:
        """Resume an agent, or start it from `initial`. One that is open in this Log is returned as it is.

        `parent`, `intent` and `cause` go on a new agent's first record. A parent in another process is
        given as a token from its send().

        Raises AgentBusy if another Log on this journal has it open, UnknownAgent if there is nothing to
        resume or start from, and Unavailable if its latest version cannot be had now.
        """
        options = AgentOptions(
            type=type,
            tags=tags or {},
            state_type=state_type or (initial.__class__ if typed.is_model(initial.__class__) else None),
            validate=validate,
            secrets=_marks(secrets),
            schema_version=schema_version,
            migrations=migrations or {},
            checkpoints=checkpoints,
            metadata=metadata or {},
        )
        live = initial if initial is MISSING else values.encode(initial)
        first: dict[str, Any] = {"intent": intent, "cause": cause}
        if isinstance(parent, Agent):
            first |= inherited(parent._stamp(), agent_id)
        elif parent is not None:
            first |= inherited(decode_token(parent)[0], agent_id) | {"ext": {RECEIVED: "true"}}
        return self._open(agent_id, options, live, resume, on_resume, **first)

    async def aagent(self, agent_id: str, **options: Any) -> Agent:
        """agent(), without holding up the event loop."""
        agent: Agent = await _in_thread(self.agent, agent_id, **options)
        return agent

    def flush(self, timeout: float | None = 30.0) -> bool:
        """Wait until all that the journal holds now is delivered. False if it is not, in time or ever."""
        delivered, written = self._journal.progress()
        shipped = self._shipper.wait(written, timeout) if self._shipper else delivered >= written
        return shipped and not self._journal.rejections()

    async def aflush(self, timeout: float | None = 30.0) -> bool:
        return bool(await _in_thread(self.flush, timeout))

    def status(self) -> Status:
        delivered, written = self._journal.progress()
        shipped, error = (self._shipper.shipped_total, self._shipper.error) if self._shipper else (0, None)
        size = self._journal.database.used_bytes()
        return Status(
            written - delivered, shipped, self._journal.rejections(), size, len(self._agents), error
        )

    def close(self, timeout: float | None = None) -> None:
        """Ship what can be shipped in time, and let go of the agents. The rest waits in the journal."""
        with self._changed:
            if self._closed:
                return
            self._closed = True
        for writer in self._writers():
            writer.closed = "belongs to a Log that is closed"
        self._agents.clear()
        # A journal whose disk has gone must not hide the program's own error, or its exit status.
        with suppress(JournalError):
            self._drain(self._close_timeout_seconds if timeout is None else timeout)
        if self._shipper:
            self._shipper.stop()
        self._past.close()
        with suppress(JournalError):
            self._journal.close()
        process.unregister(self)

    # Opening and closing agents.

    def _open(
        self,
        agent_id: str,
        options: AgentOptions,
        initial: Json,
        resume: Resume | Literal["new"],
        on_resume: Callable[[Agent], object] | None = None,
        **first: Any,
    ) -> Agent:
        """`first` has keywords for Writer.commit(), for version 0. "new" also asks the server for the id."""
        if resume != "new":
            _check_choice("resume", resume, Resume)
        _check_id(agent_id)
        with self._one_at_a_time(agent_id):
            if agent := self._agents.get(agent_id):
                if resume in ("never", "new"):
                    raise _exists(agent_id)
                agent._writer.ready()
                return agent
            secrets = Secrets([*self._secrets.marks, *options.secrets]) if options.secrets else self._secrets
            agent = Agent(Writer(self, agent_id, options, secrets))
            agent._writer.parent = first["parents"][0] if "parents" in first else None
            evicted = self._journal.claim(agent_id)
            try:
                resumed = self._load_or_start(agent, initial, resume, evicted, first)
            except BaseException:
                self._release(agent._writer, "could not be opened")
                raise
            self._agents[agent_id] = agent
        if resumed and on_resume is not None:
            try:
                on_resume(agent)
            except BaseException:
                agent.close()
                raise
        self._acknowledge(agent._writer)
        return agent

    def _load_or_start(self, agent: Agent, initial: Json, resume: str, evicted: bool, first: Any) -> bool:
        writer = agent._writer
        can_start = initial is not MISSING and resume != "require" and not evicted
        found = self._past.local(agent.id) if resume == "never" else self._past.latest(agent.id, can_start)
        if (found or evicted) and resume in ("never", "new"):
            raise _exists(agent.id)
        if found:
            writer.load(found)
            agent._resumed()
            return True
        if not can_start:
            why = "Pass initial= to start it, with resume='auto' or 'never'."
            if evicted:
                why = "Its records were shipped and have left the journal: give the Log the server's URL."
            raise UnknownAgent(f"There is no agent {agent.id!r} to resume. {why}", agent_id=agent.id)
        writer.commit(initial, **{"kind": "init", "schema_version": writer.options.schema_version, **first})
        return False

    def _branch(self, source: Writer, origin: chain.Head, agent_id: str, live: Json, **first: Any) -> Agent:
        """Start an agent that comes from `source` as it was at `origin`."""
        schema_version = source.head.base.schema_version
        options = dataclasses.replace(source.options, tags=source.tags, schema_version=schema_version)
        stamp = Stamp(source.agent_id, origin.version, origin.clock)
        return self._open(agent_id, options, live, "new", **inherited(stamp, agent_id), **first)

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

    def _release(self, writer: Writer, why: str) -> None:
        with writer.lock:
            if writer.closed:
                return
            # The claim goes first. A thread that opens the agent next must not have its own undone.
            with suppress(JournalError, Closed):
                self._journal.release(writer.agent_id)
            self._agents.pop(writer.agent_id, None)
            writer.closed = why

    def _writers(self) -> list[Writer]:
        return [agent._writer for agent in list(self._agents.values())]

    # Durability.

    def _append(self, record: Record, message: bytes, may_wait: bool) -> int:
        try:
            seq = self._journal.append(record, message)
        except JournalFull:
            seq = self._append_when_full(record, message, may_wait and self._blocks_when_full)
        if self._shipper:
            self._shipper.notify()
        return seq

    def _append_when_full(self, record: Record, message: bytes, block: bool) -> int:
        while True:
            delivered, written = self._journal.progress()
            self._retention.shrink(len(message))
            try:
                return self._journal.append(record, message)
            except JournalFull:
                if not block or self._shipper is None or delivered == written:
                    raise
            self._shipper.wait(delivered + 1, None)

    def _acknowledge(self, writer: Writer) -> None:
        """With the durability "delivered", wait for the agent's latest record."""
        if self.durability != "delivered" or self._shipper is None:
            return
        seq, version = writer.seq, writer.head.version
        if not self._shipper.wait(seq, self._delivery_timeout_seconds):
            why = f"It will be sent again. {self._shipper.error or ''}".strip()
        elif refused := [row for row in self._journal.rejections() if row[:2] == (writer.agent_id, version)]:
            why = refused[0].reason
        else:
            return
        raise NotDelivered(
            f"Version {version} of agent {writer.agent_id!r} is in the journal, but not delivered. {why}",
            agent_id=writer.agent_id,
            version=version,
        )

    def _drain(self, timeout_seconds: float) -> None:
        if self._shipper:
            self._shipper.wait(self._journal.progress()[1], timeout_seconds, patient=False)

    # Called by the hooks in process.py.

    def _crashed(self, error: Exception, thread: int | None) -> None:
        """The death of a thread concerns the agents that it wrote last. The exit hook ships the rest."""
        if self._crash_records:
            writers = [writer for writer in self._writers() if thread in (None, writer.thread)]
            crash.record(writers, error, max(1.0, self._close_timeout_seconds))

    def _after_fork(self) -> None:
        self._opening, self._changed = set(), threading.Condition()
        self._journal.drop_locks()
        self._past.connect()
        if self._shipper:
            self._shipper.after_fork()
        for writer in self._writers():
            writer.after_fork()


async def _in_thread(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    import asyncio

    return await asyncio.to_thread(function, *arguments, **keywords)


def _marks(secrets: Collection[str]) -> tuple[str, ...]:
    return (secrets,) if isinstance(secrets, str) else tuple(secrets)


def _check_choice(name: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise InvalidInput(f"{name} must be one of {', '.join(map(repr, get_args(choices)))}, not {value!r}.")


def _check_id(agent_id: str) -> None:
    with suppress(UnicodeEncodeError):
        if isinstance(agent_id, str) and 0 < len(agent_id.encode()) <= AGENT_ID_BYTES_MAX:
            return
    raise InvalidInput(f"An agent id must be a Unicode string of 1 to {AGENT_ID_BYTES_MAX} bytes.")


def _exists(agent_id: str) -> AgentExists:
    return AgentExists(
        f"Agent {agent_id!r} exists already. Resume it, or choose another id.", agent_id=agent_id
    )
