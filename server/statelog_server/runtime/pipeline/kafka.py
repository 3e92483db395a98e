"""Kafka mode: forward records to their topic, and run the worker, sink and notifiers that read it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from statelog_infra.admin import KafkaAdmin
from statelog_infra.group_reader import GroupReader, WholeMessage
from statelog_infra.local_kafka import LocalKafka
from statelog_infra.sender import Sender
from statelog_infra.topics import ensure_topics
from statelog_schemas.api.lag import Lag
from statelog_schemas.errors import SetupError, Unavailable, UnreadableRecord
from statelog_schemas.messages.alerts import Alert, decode_alert, encode_alert
from statelog_schemas.messages.dead_letters import decode_dead_letter
from statelog_schemas.messages.principals import SERVER, Headers, vouching_headers
from statelog_schemas.messages.summaries import encode_summary, erasure_order
from statelog_schemas.record import Record, decode_record, encode_record
from statelog_schemas.teams import TEAM_HEADER
from statelog_schemas.times import now_us
from statelog_schemas.topics import KafkaSettings, Topic
from statelog_server.auth.vouching import vouching_key
from statelog_server.control.verdicts import ActOn, VerdictBoard
from statelog_server.runtime.background import Background
from statelog_server.runtime.pipeline import OnTaken, Stats
from statelog_server.runtime.pipeline.consumer_lag import GroupConsumerLag
from statelog_server.runtime.pipeline.supervisor import SupervisedWorker
from statelog_server.runtime.pipeline.verdict_feed import feed_verdicts
from statelog_server.runtime.settings import LOCAL_KAFKA, Settings
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.kafka_sink import KafkaSink
from statelog_sinks.notify import Dispatcher

logger = logging.getLogger(__name__)

FORGET_SECONDS_MAX = 120.0
POLL_SECONDS = 0.05
LAG_SECONDS = 2.0
# Outcomes of actions that wait to be sent. Past this, the oldest are lost, though their directives stand.
OUTCOMES_MAX = 10_000
# A count of the sink's lag that is older than this says nothing any more.
LAG_STALE_SECONDS = 10.0
# A worker may leave a large state unsaved, and its offset uncommitted, for almost 40 s.
BEHIND_SECONDS_MAX = 45.0
GROUPS = {"worker": "workers", "sink": "sink"}


class KafkaPipeline:
    reads_lag = True

    def __init__(
        self, kafka: KafkaSettings, dispatcher: Dispatcher, on_taken: OnTaken, vouching_key: bytes
    ) -> None:
        self.kafka, self._on_taken, self._vouching_key = kafka, on_taken, vouching_key
        self.worker: SupervisedWorker | None = None
        self.sink: KafkaSink | None = None
        self._dispatcher = dispatcher
        self._lags = {part: GroupConsumerLag() for part in GROUPS}
        self._outage: str | None = None
        self._outcomes: deque[Alert] = deque(maxlen=OUTCOMES_MAX)
        # When the sink's lag was last counted, and the count.
        self._sink_lag: tuple[float, int | None] = (time.monotonic(), None)
        self.admin, self._sender = KafkaAdmin(kafka), Sender(kafka)

    def ingest(self, records: Sequence[Record], messages: Sequence[bytes]) -> None:
        vouched = (
            (it.agent_id.encode(), data, self._headers(it, data))
            for it, data in zip(records, messages, strict=True)
        )
        self._sender.send(self.kafka.mutations, vouched)
        self._on_taken(records)

    def _headers(self, record: Record, message: bytes) -> Headers:
        headers = vouching_headers(self._vouching_key, record.principal or SERVER, message)
        return [*headers, (TEAM_HEADER, record.team.encode())] if record.team else headers

    def wait_stored(self, timeout_seconds: float, agent_id: str | None = None) -> None:
        began = time.monotonic()
        self.admin.wait_for("sink", self.kafka.mutations, timeout_seconds)
        self._note_sink_lag(began, 0)

    def store_lag(self) -> Lag:
        counted_at, records = self._sink_lag
        age_seconds = time.monotonic() - counted_at
        return Lag(None if age_seconds > LAG_STALE_SECONDS else records, age_seconds)

    def _note_sink_lag(self, counted_at: float, records: int) -> None:
        if counted_at > self._sink_lag[0]:
            self._sink_lag = counted_at, records

    def forget(self, tombstones: Mapping[str, str]) -> None:
        self._order_erasure(list(tombstones))
        self.admin.wait_for("workers", self.kafka.summaries, FORGET_SECONDS_MAX)
        # These outlast the agents' records in their topic, and remind us if workers rebuild from nothing.
        reminders = [
            Record(agent_id=agent_id, kind="erase", time_us=now_us(), ext={"tombstone": keyed_hash})
            for agent_id, keyed_hash in tombstones.items()
        ]
        self.ingest(reminders, [encode_record(record) for record in reminders])
        self.admin.wait_for("workers", self.kafka.mutations, FORGET_SECONDS_MAX)
        # By now the workers have told the groups that held these agents.
        self.admin.wait_for("workers", self.kafka.summaries, FORGET_SECONDS_MAX)
        self.admin.wait_for("notifiers", self.kafka.alerts, FORGET_SECONDS_MAX)
        self._dispatcher.forget(list(tombstones))

    def _order_erasure(self, agent_ids: Sequence[str]) -> None:
        """Through the summary topic, which agents need no right to write."""
        orders = [(each.encode(), encode_summary(erasure_order(each))) for each in agent_ids]
        self._sender.send(self.kafka.summaries, orders)

    def publish(self, alerts: Sequence[Alert]) -> None:
        self._sender.send(self.kafka.alerts, [(each.id.encode(), encode_alert(each)) for each in alerts])

    def takes_records(self) -> bool:
        return self._outage is None

    def problems(self) -> list[str]:
        parts = {"worker": self.worker, "sink": self.sink}
        waiting = [f"The {name} is not ready." for name, part in parts.items() if part and not part.ready]
        behind = [
            f"The {subject} {lag.seconds:.0f} s and {lag.records:,} records behind. {advice}"
            for lag, subject, advice in (
                (self._lags["worker"], "rules are", "Check that enough workers run."),
                (self._lags["sink"], "store is", "Check the sinks and ClickHouse."),
            )
            if lag.seconds > BEHIND_SECONDS_MAX
        ]
        return waiting + behind + ([self._outage] if self._outage else [])

    def stats(self) -> Stats:
        own = {
            "worker": self.worker.stats if self.worker else {},
            "sink": self.sink.stats() if self.sink else {},
        }
        return {part: {**own[part], **self._lags[part].stats()} for part in GROUPS}

    def measure_lag(self) -> None:
        began = time.monotonic()
        try:
            for part, group in GROUPS.items():
                progress = self.admin.progress(group, self.kafka.mutations)
                self._lags[part].observe(progress, time.monotonic())
            self._note_sink_lag(began, self._lags["sink"].records)
            self._outage = None
        except Unavailable as outage:
            self._outage = str(outage)
        except SetupError as refusal:
            self._outage = str(refusal)
            raise

    def report_outcomes(self, alerts: Iterable[Alert]) -> None:
        """Have alerts stored with what was done. The notifier's thread sends them round their topic again."""
        self._outcomes.extend(alerts)

    def _send_outcomes(self, store: Store) -> None:
        outcomes = [self._outcomes.popleft() for _ in range(len(self._outcomes))]
        try:
            self.publish(outcomes)
        except Unavailable:
            # Under the ACLs of release 0.1, a server may not write to that topic.
            try:
                store.insert_alerts(outcomes)
            except Unavailable:
                self._outcomes.extendleft(reversed(outcomes))
                raise

    def notify(self, background: Background, store: Store, act_on: ActOn) -> None:
        """Give the directives that alerts ask for, move the alerts to the outbox, and only then commit.

        Dead letters are read too. Workers obey no erase record on the mutation topic, so where the store
        shows that one is real, as after an upgrade or a rebuild, the order is sent again.
        """
        topics = alerts, letters = self.kafka.alerts, self.kafka.dead_letters
        with closing(GroupReader(self.kafka, "notifiers", topics, background.stopping)) as reader:
            while not background.stopping.is_set():
                # A read waits until it has its count, and an agent may be running away meanwhile.
                if messages := reader.read(1, POLL_SECONDS):
                    messages += reader.read(500, 0)
                    raised = list(_alerts(messages, alerts))
                    acted = act_on(raised)
                    self.report_outcomes(new for new, old in zip_longest(acted, raised) if new != old)
                    self._dispatcher.submit(acted)
                    if claimed := set(_claimed_erased(messages, letters)):
                        background.persist(partial(self._confirm_erasures, claimed, store))
                with suppress(Unavailable):  # The next round commits these too.
                    if self._outcomes:
                        self._send_outcomes(store)
                    reader.commit()

    def _confirm_erasures(self, claimed: set[str], store: Store) -> None:
        if erased := [agent_id for agent_id in sorted(claimed) if store.is_erased(agent_id)]:
            self._order_erasure(erased)
            self._dispatcher.forget(erased)


def _claimed_erased(messages: Iterable[WholeMessage], letters: Topic) -> Iterator[str]:
    for value in (value for topic, *_, value in messages if topic == letters.name):
        with suppress(UnreadableRecord):
            record = decode_record(decode_dead_letter(value).value)
            if record.kind == "erase":
                yield record.agent_id


def _alerts(messages: Iterable[WholeMessage], alerts: Topic) -> Iterator[Alert]:
    for topic, _, offset, *_, value in messages:
        try:
            if topic == alerts.name:
                yield decode_alert(value)
        except UnreadableRecord as error:
            logger.warning("Offset %s of %s is not an alert: %s", offset, topic, error)


def _watch_broker(broker: LocalKafka, stopping: threading.Event) -> None:
    while not stopping.wait(1):
        if not broker.running:
            logger.error("The local Kafka ended; see %s. Restarting it.", broker.log_file)
            broker.start()


@contextmanager
def kafka_pipeline(
    settings: Settings,
    kafka: KafkaSettings,
    store: Store,
    dispatcher: Dispatcher,
    failed: threading.Event,
    on_taken: OnTaken,
    act_on: ActOn,
    verdicts: VerdictBoard,
) -> Iterator[KafkaPipeline]:
    with ExitStack() as stack:
        broker = None
        if kafka.bootstrap == LOCAL_KAFKA:
            logger.info("Starting Kafka on port %s. The first start downloads it.", settings.kafka_port)
            broker = stack.enter_context(LocalKafka(settings.data / "kafka", settings.kafka_port))
            kafka = replace(kafka, bootstrap=broker.bootstrap)
        ensure_topics(kafka, settings.partitions, settings.replication)
        pipeline = KafkaPipeline(kafka, dispatcher, on_taken, vouching_key(settings.data, store))
        background = stack.enter_context(Background(failed))
        stopping = background.stopping
        pipeline.measure_lag()
        background.start("notifier", partial(pipeline.notify, background, store, act_on))
        feed = partial(feed_verdicts, kafka, verdicts, store, pipeline.report_outcomes, stopping)
        background.start("reading of verdicts", feed)
        background.every(LAG_SECONDS, "lag check", pipeline.measure_lag)
        if broker:
            background.start("local Kafka", partial(_watch_broker, broker, stopping))
        if settings.worker:
            pipeline.worker = SupervisedWorker(settings, kafka)
            background.start("worker", partial(pipeline.worker.run, stopping))
        if settings.sink:
            pipeline.sink = KafkaSink(kafka, store)
            background.start("sink", partial(pipeline.sink.run, stopping))
        yield pipeline
