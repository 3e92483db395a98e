"""Everything that a server runs, started in order and stopped in reverse."""

import logging
import secrets
import threading
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from statelog_history.auditor import Auditor
from statelog_history.queries import word_index
from statelog_history.queries.states import refresh_states
from statelog_schemas.errors import Unavailable
from statelog_schemas.times import now_us
from statelog_server.auth.access_log import MOVE_SECONDS, AccessLog
from statelog_server.auth.doorkeeper import Doorkeeper
from statelog_server.auth.grant_book import POLL_SECONDS, GrantBook
from statelog_server.auth.ownership import Ownership
from statelog_server.control.directives.service import Directives
from statelog_server.control.leases import SWEEP_SECONDS, LeaseTable
from statelog_server.control.verdicts import ActOn, VerdictBoard
from statelog_server.control.waiting_line import WaitingLines
from statelog_server.ingest.active import ActiveAgents
from statelog_server.ingest.expired_ids import ExpiredIds
from statelog_server.ingest.otlp.buffer import SpanBuffer
from statelog_server.runtime.background import Background
from statelog_server.runtime.folders import owned_folder
from statelog_server.runtime.pipeline import OnTaken, Pipeline
from statelog_server.runtime.query_rules import TICK_SECONDS, QueryRules
from statelog_server.runtime.settings import Settings, is_loopback
from statelog_server.runtime.silencer import CHECK_SECONDS, Silencer
from statelog_server.runtime.span_receiver import SpanReceiver
from statelog_sinks.clickhouse.limited import TeamStores
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.notify import Dispatcher

logger = logging.getLogger(__name__)

ACCESS_RETENTION_SECONDS_MAX = 3600.0
TOMBSTONE_SECONDS = 1.0
STATES_SECONDS = 60.0
STORED_SECONDS_MAX = 120.0
# How long a limited writer waits to learn whether an id is free.
OWNER_SECONDS_MAX = 10.0


@dataclass(frozen=True)
class Services:
    settings: Settings
    store: Store
    door: Doorkeeper
    pipeline: Pipeline
    dispatcher: Dispatcher
    auditor: Auditor
    active: ActiveAgents
    leases: LeaseTable
    spans: SpanReceiver
    silencer: Silencer
    # None without a rules file.
    query_rules: QueryRules | None
    access_log: AccessLog = field(kw_only=True)
    teams: TeamStores = field(kw_only=True)
    ownership: Ownership = field(kw_only=True)
    directives: Directives = field(kw_only=True)
    verdicts: VerdictBoard = field(kw_only=True)
    expired_ids: ExpiredIds = field(kw_only=True)
    waiting: WaitingLines = field(default_factory=WaitingLines)
    # New at each start, since any start may follow a restore. Journals then compare what they delivered.
    epoch: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def data(self) -> Path:
        return self.settings.data

    def make_readable(self, agent_id: str | None = None) -> None:
        """Call before a read of the store. In embedded mode, it then sees all that was acknowledged."""
        if not self.pipeline.reads_lag:
            self.pipeline.wait_stored(STORED_SECONDS_MAX, agent_id)

    def in_use(self, agent_ids: Collection[str]) -> set[str]:
        """Those that may go on although their records say that they have finished."""
        leased = {name for name in agent_ids if self.leases.seconds_until_free(name)}
        return leased | self.directives.still_needed(agent_ids)

    def forget(self, tombstones: Mapping[str, str]) -> None:
        """Remove erased agents from everything that the server keeps beside the store."""
        self.store.refresh_tombstones()
        self.spans.forget(tombstones)
        if self.query_rules:
            self.query_rules.forget(tombstones)
        self.pipeline.forget(tombstones)
        self.active.forget(tombstones)
        self.ownership.forget(tombstones)
        self.leases.forget(tombstones)
        self.directives.forget(tombstones)
        self.verdicts.forget(tombstones)


@contextmanager
def running_services(settings: Settings, failed: threading.Event) -> Iterator[Services]:
    """`failed` is set if a part stops that the server cannot do without."""
    data = settings.data
    with ExitStack() as stack:
        stack.enter_context(owned_folder(data))
        store = stack.enter_context(closing(settings.store.open(data)))
        may_be_open = is_loopback(settings.host) and not settings.proxy
        door = Doorkeeper(GrantBook(store.engine), settings.tokens, data, may_be_open=may_be_open)
        door.check_start(settings.host)
        store.repair()
        store.prices.set_own(settings.prices)
        dispatcher = Dispatcher(data / "notify", settings.receivers, settings.console_url)
        silencer = Silencer(store, dispatcher, is_shared=bool(settings.store.url))
        dispatcher.start()
        stack.callback(dispatcher.stop)
        # Writers are told of erasures, without a query for each write.
        store.refresh_tombstones()
        active = ActiveAgents(store, sees_all=not settings.kafka)
        leases = stack.enter_context(closing(LeaseTable(data / "leases.sqlite")))
        directives = Directives(data / "directives.sqlite", store, is_shared=bool(settings.store.url))
        stack.callback(directives.close)
        verdicts = VerdictBoard(act_on := directives.act_on)
        pipeline = _start_pipeline(stack, settings, store, dispatcher, failed, active.note, act_on, verdicts)
        wait_stored = partial(pipeline.wait_stored, OWNER_SECONDS_MAX)
        ownership = Ownership(store.engine, wait_stored, None if settings.kafka else active.is_new)
        auditor = Auditor(store, data / "keys", data / "seals")
        # A record is acknowledged before it is inserted, so a false tombstone in between must not drop it.
        store.obey_only(auditor.accounts_for_tombstone)
        access_log = AccessLog(data / "access.sqlite", store.engine, auditor.access)
        stack.callback(access_log.close)
        buffer = stack.enter_context(closing(SpanBuffer(data / "spans.sqlite")))
        spans = SpanReceiver(
            buffer, pipeline, store, active, settings.span_wait_us, settings.secrets, ownership
        )
        queries = QueryRules(settings.rules, store, pipeline) if settings.rules else None
        services = Services(
            settings,
            store,
            door,
            pipeline,
            dispatcher,
            auditor,
            active,
            leases,
            spans,
            silencer,
            queries,
            access_log=access_log,
            teams=TeamStores(store),
            ownership=ownership,
            directives=directives,
            verdicts=verdicts,
            expired_ids=ExpiredIds(store, pipeline.publish),
        )
        directives.freshness.make_readable = services.make_readable
        directives.freshness.wait_stored = pipeline.wait_stored
        _start_chores(stack.enter_context(Background(failed)), services)
        yield services


def _start_chores(chores: Background, services: Services) -> None:
    settings, auditor = services.settings, services.auditor

    def seal() -> None:
        services.make_readable()
        auditor.seal()

    def expire() -> None:
        services.make_readable()
        wait_stored = partial(services.pipeline.wait_stored, STORED_SECONDS_MAX)
        done = auditor.expire(settings.retention.policies(), services.forget, wait_stored, services.in_use)
        if done.agents or done.skipped:
            logger.info(
                "Retention removed %d records of %d agents, %d of them whole. It left %d that do not verify.",
                *(done.records, done.agents, len(done.removed), len(done.skipped)),
            )

    chores.start("erasure", lambda: chores.persist(lambda: auditor.finish_erasures(services.forget)))
    chores.start("price check", lambda: chores.persist(services.store.prices.catch_up))
    if settings.store.url:
        chores.every(POLL_SECONDS, "check for changed tokens", services.door.poll)
    if settings.store.url:  # Others can read its views without asking us.
        chores.every(STATES_SECONDS, "replay of latest states", lambda: refresh_states(services.store))
    if not settings.kafka:
        chores.start("list of agents", lambda: chores.persist(services.active.learn_ids))
    indexer = word_index.WordIndexer(services.store)
    chores.every(word_index.ROUND_SECONDS, "indexing of words", lambda: indexer.tick(chores.stopping.is_set))
    chores.start("directives", lambda: services.directives.run(chores.stopping, services.pipeline.publish))
    chores.start("logging of spans", lambda: services.spans.run(chores.stopping))
    chores.every(CHECK_SECONDS, "check for new silences", services.silencer.poll)
    chores.every(CHECK_SECONDS, "check for ended silences", services.silencer.tick)
    if services.query_rules:
        chores.every(TICK_SECONDS, "run of the sql rules", services.query_rules.tick)
    chores.every(SWEEP_SECONDS, "lease sweep", services.leases.sweep)
    if settings.kafka or settings.store.url:
        chores.every(TOMBSTONE_SECONDS, "tombstone check", lambda: _read_tombstones(services.store))
    chores.every(MOVE_SECONDS, "move of the access log", services.access_log.tick)
    if kept_us := settings.access_retention_us:
        seconds = min(ACCESS_RETENTION_SECONDS_MAX, kept_us / 1e6)
        chores.every(seconds, "expiry of the access log", lambda: auditor.expire_access(now_us() - kept_us))
    if settings.seal_every_us:
        chores.every(settings.seal_every_us / 1e6, "seal", seal)
    if settings.retention:
        chores.every(settings.retention.round_seconds(), "retention", expire)


def _read_tombstones(store: Store) -> None:
    with suppress(Unavailable):  # The pipeline reports an outage.
        store.refresh_tombstones()


def _start_pipeline(
    stack: ExitStack,
    settings: Settings,
    store: Store,
    dispatcher: Dispatcher,
    failed: threading.Event,
    on_taken: OnTaken,
    act_on: ActOn,
    verdicts: VerdictBoard,
) -> Pipeline:
    # Each mode imports its own libraries alone.
    if settings.kafka:
        from statelog_server.runtime.pipeline.kafka import kafka_pipeline

        return stack.enter_context(
            kafka_pipeline(settings, settings.kafka, store, dispatcher, failed, on_taken, act_on, verdicts)
        )
    from statelog_server.runtime.pipeline.embedded import embedded_pipeline

    return stack.enter_context(
        embedded_pipeline(settings, store, dispatcher, failed, on_taken, act_on, verdicts)
    )
