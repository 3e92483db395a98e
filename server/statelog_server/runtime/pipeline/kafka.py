"""Kafka mode: forward records to their topic, and run the worker, sink and notifiers that read it."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer

from statelog_infra.local_kafka import LocalKafka
from statelog_infra.topics import ensure_topics, group_lag, wait_for_group
from statelog_schemas.api.lag import Lag
from statelog_schemas.errors import Unavailable, UnreadableRecord
from statelog_schemas.messages.alerts import Alert, decode_alert
from statelog_schemas.record import Record, encode_record
from statelog_schemas.topics import KafkaSettings
from statelog_server.runtime.background import Background
from statelog_server.runtime.pipeline import Stats, erase_records
from statelog_server.runtime.pipeline.supervisor import SupervisedWorker
from statelog_server.runtime.settings import LOCAL_KAFKA, Settings
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.kafka_sink import KafkaSink
from statelog_sinks.notify import Dispatcher

logger = logging.getLogger(__name__)

DELIVERY_SECONDS_MAX = 30.0
FORGET_SECONDS_MAX = 120.0
POLL_SECONDS = 0.05
LAG_SECONDS = 2.0
# A count of the sink's lag that is older than this says nothing any more.
LAG_STALE_SECONDS = 10.0
GROUPS = {"worker": "workers", "sink": "sink"}


class KafkaPipeline:
    def __init__(self, kafka: KafkaSettings, dispatcher: Dispatcher) -> None:
        self.kafka = kafka
        self.worker: SupervisedWorker | None = None
        self.sink: KafkaSink | None = None
        self._dispatcher = dispatcher
        self._lags: dict[str, float] = {}
        self._outage: str | None = None
        # When the sink's lag was last counted, and the count.
        self._sink_lag: tuple[float, int | None] = (time.monotonic(), None)
        config = {**kafka.producer_config(), "message.timeout.ms": int(DELIVERY_SECONDS_MAX * 1000)}
        self._producer = Producer(config, logger=logger)

    def ingest(self, records: Sequence[Record], messages: Sequence[bytes]) -> None:
        waiting = len(records)
        done: Future[KafkaError | None] = Future()

        def delivered(error: KafkaError | None, _: Message) -> None:
            nonlocal waiting
            waiting -= 1
            if (error or not waiting) and not done.done():
                done.set_result(error)

        try:
            for record, message in zip(records, messages, strict=True):
                key = record.agent_id.encode()
                self._producer.produce(self.kafka.mutations.name, message, key, on_delivery=delivered)
            if error := done.result(2 * DELIVERY_SECONDS_MAX):
                raise KafkaException(error)
        except (BufferError, KafkaException, TimeoutError) as failure:
            raise Unavailable(f"Kafka did not take the records ({failure}). Try again.") from None

    def wait_stored(self, timeout_seconds: float) -> None:
        began = time.monotonic()
        wait_for_group(self.kafka, "sink", self.kafka.mutations, timeout_seconds)
        self._note_sink_lag(began, 0)

    def store_lag(self) -> Lag:
        counted_at, records = self._sink_lag
        age_seconds = time.monotonic() - counted_at
        return Lag(None if age_seconds > LAG_STALE_SECONDS else records, age_seconds)

    def _note_sink_lag(self, counted_at: float, records: int) -> None:
        if counted_at > self._sink_lag[0]:
            self._sink_lag = counted_at, records

    def forget(self, tombstones: Mapping[str, str]) -> None:
        records = erase_records(tombstones)
        self.ingest(records, [encode_record(record) for record in records])
        wait_for_group(self.kafka, "workers", self.kafka.mutations, FORGET_SECONDS_MAX)
        wait_for_group(self.kafka, "notifiers", self.kafka.alerts, FORGET_SECONDS_MAX)
        self._dispatcher.forget(list(tombstones))

    def problems(self) -> list[str]:
        parts = {"worker": self.worker, "sink": self.sink}
        waiting = [f"The {name} is not ready." for name, part in parts.items() if part and not part.ready]
        return waiting + ([self._outage] if self._outage else [])

    def stats(self) -> Stats:
        own = {
            "worker": self.worker.stats if self.worker else {},
            "sink": self.sink.stats() if self.sink else {},
        }
        return {part: {**own[part], **({"lag": self._lags[part]} if self._lags else {})} for part in GROUPS}

    def measure_lag(self) -> None:
        began = time.monotonic()
        try:
            self._lags = {part: group_lag(self.kafka, GROUPS[part], self.kafka.mutations) for part in GROUPS}
            self._note_sink_lag(began, int(self._lags["sink"]))
            self._outage = None
        except Unavailable as outage:
            self._outage = str(outage)

    def report_deliveries(self, stopping: threading.Event) -> None:
        """Delivery callbacks run only inside poll(), and so all on this thread."""
        while not stopping.is_set():
            self._producer.poll(POLL_SECONDS)

    def notify(self, stopping: threading.Event) -> None:
        """Move alerts from their topic to the notifiers' outbox, and only then commit."""
        with closing(Consumer(self.kafka.consumer_config("notifiers"), logger=logger)) as consumer:
            consumer.subscribe([self.kafka.alerts.name])
            while not stopping.is_set():
                if messages := [each for each in consumer.consume(500, POLL_SECONDS) if not each.error()]:
                    self._dispatcher.submit(list(_alerts(messages)))
                    consumer.commit(asynchronous=True)


def _alerts(messages: list[Message]) -> Iterator[Alert]:
    for message in messages:
        try:
            yield decode_alert(message.value() or b"")
        except UnreadableRecord as error:
            logger.warning("Offset %s of %s is not an alert: %s", message.offset(), message.topic(), error)


def _watch_broker(broker: LocalKafka, stopping: threading.Event) -> None:
    while not stopping.wait(1):
        if not broker.running:
            logger.error("The local Kafka ended; see %s. Restarting it.", broker.log_file)
            broker.start()


@contextmanager
def kafka_pipeline(
    settings: Settings, kafka: KafkaSettings, store: Store, dispatcher: Dispatcher, failed: threading.Event
) -> Iterator[KafkaPipeline]:
    with ExitStack() as stack:
        broker = None
        if kafka.bootstrap == LOCAL_KAFKA:
            logger.info("Starting Kafka on port %s. The first start downloads it.", settings.kafka_port)
            broker = stack.enter_context(LocalKafka(settings.data / "kafka", settings.kafka_port))
            kafka = replace(kafka, bootstrap=broker.bootstrap)
        ensure_topics(kafka, settings.partitions, settings.replication)
        pipeline = KafkaPipeline(kafka, dispatcher)
        background = stack.enter_context(Background(failed))
        stopping = background.stopping
        background.start("Kafka producer", partial(pipeline.report_deliveries, stopping))
        background.start("notifier", partial(pipeline.notify, stopping))
        pipeline.measure_lag()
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
