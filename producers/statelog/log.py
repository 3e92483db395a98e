"""The SDK's entry point: one journal, its shipper, and the agents that write to it."""

import math
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self
from weakref import WeakValueDictionary

from statelog._cancellation import in_thread
from statelog._control.listener import Listener
from statelog._delivery.delivery import Delivery
from statelog._delivery.journal import Rejection
from statelog._delivery.losses import Loss
from statelog._delivery.tables import FILE_NAME
from statelog._delivery.transports import HttpTransport, KafkaTransport, Transport
from statelog._state import typed
from statelog._write import process
from statelog._write.causal import family_under, heard_from, inherited
from statelog._write.registry import Registry
from statelog.agent import Agent
from statelog.cause import Causes
from statelog.options import (
    AgentOptions,
    Checkpoints,
    DeliveryOptions,
    Durability,
    Exclusive,
    Metadata,
    Migrations,
    Resume,
    WhenFull,
    WhenUnanswered,
    check_choice,
    secret_marks,
)
from statelog_schemas.errors import InvalidInput
from statelog_schemas.limits import MIB
from statelog_schemas.record.clocks import RECEIVED, decode_token
from statelog_schemas.record.masking import DEFAULT_SECRETS, Detector, Patterns, WideSecrets
from statelog_schemas.state import values
from statelog_schemas.state.pointer import MISSING
from statelog_schemas.topics import DEFAULT_PREFIX, KafkaSettings

DEFAULT_JOURNAL = ".statelog/journal"
# The file in a journal's folder that holds its records.
JOURNAL_FILE = FILE_NAME


class _StatusFields(NamedTuple):
    pending: int
    shipped_total: int
    rejected: list[Rejection]
    journal_bytes: int
    open_agents: int
    # Why the latest attempt to ship failed, or else the latest loss since this Log was opened, or None.
    error: str | None


class Status(_StatusFields):
    """`pending`, `rejected` and `lost` cover the whole journal, whichever process wrote to it."""

    # Records that will never reach the log. These two are not among the fields that a Status unpacks to.
    lost: Sequence[Loss] = ()
    # Those of them that were found since this Log was opened.
    newly_lost: Sequence[Loss] = ()


class Settles(Protocol):
    def settle(self, timeout_seconds: float) -> None:
        """Wait until all that is to be written so far is in the journal."""


class Log:
    """Journals agents' changes, and ships them in the background. docs/adopt/sdk.md lists the options.

    With `url`, records go to that server. With `kafka` they go to Kafka, and a `url` serves for
    resuming. With neither they stay in the journal, for `statelog ship`.

    With `journal=None` nothing is written to disk, and each call returns once its record is delivered.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        journal: str | os.PathLike[str] | None = DEFAULT_JOURNAL,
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
        note_on_spans: bool = False,
        wide_masking: bool | None = None,
        not_secrets: Collection[str] = (),
        mask: Collection[str | Detector] = (),
        pseudonyms: Collection[str | Detector] = (),
        pseudonym_key: str | bytes | None = None,
        when_unanswered: WhenUnanswered = "refuse_guarded",
        verdict_timeout_seconds: float = 5.0,
    ) -> None:
        if journal is None:
            if durability == "fsync" or not (url or kafka):
                raise InvalidInput("A Log without a journal needs a url or kafka, and has no disk to sync.")
            check_choice("durability", durability, Durability)
            durability = "delivered"
        options = DeliveryOptions(
            url=url,
            token=token,
            durability=durability,
            delivery_timeout_seconds=delivery_timeout_seconds,
            journal_bytes_max=journal_bytes_max,
            when_full=when_full,
            history_versions=history_versions,
            resume_timeout_seconds=resume_timeout_seconds,
            close_timeout_seconds=close_timeout_seconds,
            when_unanswered=when_unanswered,
            verdict_timeout_seconds=verdict_timeout_seconds,
        )
        if not (url or kafka) and (durability == "delivered" or when_full == "block"):
            raise InvalidInput("A Log without a url or kafka delivers nothing, so it cannot wait for that.")
        if not kafka and (kafka_options or schema_registry):
            raise InvalidInput("kafka_options and schema_registry need kafka.")
        self.durability = durability
        self._close_timeout_seconds, self._crash_records = close_timeout_seconds, crash_records
        if (patterns := Patterns(mask, pseudonyms, pseudonym_key)) and wide_masking is False:
            raise InvalidInput("mask= and pseudonyms= need wide masking. Leave out wide_masking=False.")
        marked = WideSecrets(
            [*(DEFAULT_SECRETS if default_secrets else ()), *secret_marks(secrets)],
            usual=default_secrets,
            exempt=secret_marks(not_secrets),
            patterns=patterns,
            in_state=bool(wide_masking or patterns),
        )
        transport: Transport | None = None
        if kafka:
            transport = KafkaTransport(
                KafkaSettings(kafka, kafka_prefix, kafka_options or {}), schema_registry
            )
        elif url:
            transport = HttpTransport(url, token)
        folder = None if journal is None else Path(journal).expanduser().absolute()
        self._delivery = Delivery(folder, transport, options)
        self._listener = Listener(self._delivery)
        self._registry: Registry[Agent] = Registry(
            self._delivery,
            marked,
            metadata or {},
            lambda writer, registry: Agent(writer, registry, self.agent, self._listener),
            note_on_spans,
            warns_of_secrets=wide_masking is None,
        )
        self._adapters: WeakValueDictionary[int, Settles] = WeakValueDictionary()
        process.register(self, crash_records)
        if self._delivery.shipper:
            self._delivery.shipper.notify()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception):
            self._crashed(error, None)
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        await in_thread(partial(self.__exit__, _type, error, _traceback), must_finish=True)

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
        cause: Causes = None,
        exclusive: Exclusive = False,
    ) -> Agent:
        """Resume an agent, or start it from `initial`. One that is open in this Log is returned as it is.

        `parent`, `intent` and `cause` go on a new agent's first record. A parent in another process is
        given as a token from its send().

        With `exclusive`, it first waits until no other exclusive writer has the agent open, on any machine or
        in this Log. Each change then waits for the server, and raises LeaseLost if the turn has passed on.

        Raises AgentBusy if another Log on this journal has it open or the turn does not come, UnknownAgent if
        there is nothing to resume or start from, and Unavailable if its latest version cannot be had now.
        """
        options = AgentOptions(
            type=type,
            tags=tags or {},
            state_type=state_type or (initial.__class__ if typed.is_model(initial.__class__) else None),
            validate=validate,
            secrets=secret_marks(secrets),
            schema_version=schema_version,
            migrations=migrations or {},
            checkpoints=checkpoints,
            metadata=metadata or {},
        )
        live = initial if initial is MISSING else values.encode(initial)
        first: dict[str, Any] = {"intent": intent, "cause": cause}
        if isinstance(parent, Agent):
            stamp, kin = parent._writer.stamp(), parent._writer.kin_of_child()
            first |= {**inherited(stamp, agent_id), "family": family_under(stamp), "kin": kin}
        elif parent is not None:
            stamp, _ = decode_token(parent)
            first |= {**heard_from([stamp], agent_id, {}, {RECEIVED: "true"}), "family": family_under(stamp)}
        check_choice("resume", resume, Resume)
        return self._registry.open(agent_id, options, live, resume, on_resume, exclusive, **first)

    async def aagent(self, agent_id: str, **options: Any) -> Agent:
        """agent(), without holding up the event loop. A cancelled call leaves no agent open."""
        return await in_thread(
            partial(self.agent, agent_id, **options), waits_for_others=bool(options.get("exclusive"))
        )

    def flush(self, timeout: float | None = 30.0) -> bool:
        """Wait until all that the journal holds now is delivered. False if it is not, in time or ever.

        It is also False if records were lost since the last call. status() names them.
        """
        left = self._settle_adapters(math.inf if timeout is None else timeout)
        return self._delivery.flush(timeout and left, self._registry.heal)

    async def aflush(self, timeout: float | None = 30.0) -> bool:
        return await in_thread(partial(self.flush, timeout))

    def ship(
        self, patience_seconds: float = 15.0, progress: Callable[[Status], object] | None = None
    ) -> Status:
        """Deliver what the journal holds now, however long that takes while records keep getting through.

        With a url, that includes any that the server has had and lost.
        It gives up after `patience_seconds` without any. The result's `pending` counts only these records.
        """
        left = self._delivery.ship(patience_seconds, lambda: progress and progress(self.status()))
        return self._status(pending=left)

    def status(self) -> Status:
        return self._status(self._delivery.outgoing.progress().pending)

    def close(self, timeout: float | None = None) -> None:
        """Ship what can be shipped in time, and let go of the agents. The rest waits in the journal."""
        seconds = self._close_timeout_seconds if timeout is None else timeout
        self._listener.close()
        # What an adapter still holds is not in the journal yet, so it is worth a second in any case.
        seconds = min(seconds, self._settle_adapters(max(1.0, seconds)))
        if self._registry.close():
            deadline = time.monotonic() + seconds
            try:
                # While the agents are open, they can still make good what a damaged journal has lost.
                self._delivery.ship_before_closing(seconds, self._registry.heal)
            finally:
                self._registry.release_all()
                self._delivery.close(deadline - time.monotonic())
                process.unregister(self)

    def _settle_adapters(self, seconds: float) -> float:
        """Returns how many of the seconds are left."""
        deadline = time.monotonic() + seconds
        # Another thread may add one meanwhile, which valuerefs() bears.
        for each in filter(None, (held() for held in self._adapters.valuerefs())):
            each.settle(max(0.0, deadline - time.monotonic()))
        return max(0.0, deadline - time.monotonic())

    def _status(self, pending: int) -> Status:
        delivery, shipper = self._delivery, self._delivery.shipper
        delivery.losses.log_new()
        database, newly_lost = delivery.journal.database, delivery.losses.since_opening()
        troubles = (database.problem, shipper and shipper.error, *newly_lost[-1:])
        status = Status(
            pending=pending,
            shipped_total=shipper.shipped_total if shipper else 0,
            rejected=delivery.outgoing.rejections(),
            journal_bytes=database.used_bytes(),
            open_agents=len(self._registry.writers()),
            error=next((str(each) for each in troubles if each), None),
        )
        status.lost, status.newly_lost = delivery.losses.all(), newly_lost
        return status

    # What process.OpenLog asks for.

    def _crashed(self, error: Exception, thread: int | None) -> None:
        if self._crash_records:
            self._registry.record_crash(error, thread, max(1.0, self._close_timeout_seconds))

    def _before_fork(self) -> None:
        self._delivery.before_fork()

    def _after_fork(self, in_child: bool) -> None:
        self._delivery.after_fork(in_child)
        if in_child:
            self._registry.after_fork()
            self._listener.after_fork()
