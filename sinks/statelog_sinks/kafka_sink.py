"""Copies the mutation and alert topics into the store."""

import logging
import threading
import time
from dataclasses import dataclass, field

from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)

from statelog_schemas.backoff import Backoff
from statelog_schemas.errors import SetupError, Unavailable, UnreadableRecord
from statelog_schemas.limits import MIB
from statelog_schemas.messages.alerts import Alert, decode_alert, encode_alert
from statelog_schemas.record import decode_record
from statelog_schemas.times import now_us
from statelog_schemas.topics import KafkaSettings
from statelog_sinks.clickhouse.store import Entry, Store

logger = logging.getLogger(__name__)

BATCH_MESSAGES_MAX = 50_000
BATCH_BYTES_MAX = 32 * MIB
# About what a full batch of small records takes, with its rows.
BATCH_OBJECTS = 20 * BATCH_MESSAGES_MAX
# An insert costs about the same for one record as for a thousand, so inserts keep this far apart.
# A record that arrives after a quiet spell is stored at once.
INSERT_SECONDS_MIN = 0.25
RETRY_SECONDS_MAX = 5.0
KAFKA_SECONDS_MAX = 30.0
_POLL_SECONDS = 0.1
_POLL_MESSAGES = 500
_RETRIED = {
    KafkaError._TIMED_OUT,
    KafkaError._TRANSPORT,
    KafkaError._WAIT_COORD,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
    KafkaError.REQUEST_TIMED_OUT,
}
_REFUSED = {KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.TOPIC_AUTHORIZATION_FAILED}


@dataclass
class _Batch:
    entries: list[Entry] = field(default_factory=list)
    alerts: list[Alert] = field(default_factory=list)
    next_offsets: dict[tuple[str, int], int] = field(default_factory=dict)
    messages: int = 0
    size_bytes: int = 0

    @property
    def full(self) -> bool:
        return self.messages >= BATCH_MESSAGES_MAX or self.size_bytes >= BATCH_BYTES_MAX


class KafkaSink:
    """Any number may share the work. `ready` is true while it is in its group and the store answers."""

    def __init__(self, settings: KafkaSettings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._stop = threading.Event()
        self._joined = False
        self._outage: str | None = None
        self._batch = _Batch()
        self._stats = dict.fromkeys(("records", "alerts", "unreadable", "retries", "delay_seconds"), 0.0)

    @property
    def ready(self) -> bool:
        return self._joined and self._outage is None

    def stats(self) -> dict[str, float]:
        return dict(self._stats)

    def run(self, stop: threading.Event) -> None:
        """Return once `stop` is set. Raises SetupError if Kafka has dropped records that were not stored."""
        settings, self._stop = self._settings, stop
        # An offset out of range must not pass in silence. Partitions without one are seen to on assignment.
        consumer = Consumer({**settings.consumer_config("sink"), "auto.offset.reset": "error"}, logger=logger)
        producer = Producer(settings.producer_config(), logger=logger)
        try:
            consumer.subscribe(
                [settings.mutations.name, settings.alerts.name],
                on_assign=self._assign,
                on_revoke=self._revoke,
            )
            due = 0.0
            while not stop.is_set():
                self._fill(consumer, due)
                if self._batch.messages:
                    due = time.monotonic() + INSERT_SECONDS_MIN
                    self._flush_until_done(consumer, producer)
        finally:
            self._joined = False
            consumer.close()

    def _assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        committed = self._committed(consumer, partitions)
        for partition in committed:
            if partition.offset < 0 and not partition.error:
                partition.offset = OFFSET_BEGINNING
        consumer.assign(committed)
        if self._outage:
            consumer.pause(committed)
        self._joined = True

    def _committed(self, consumer: Consumer, partitions: list[TopicPartition]) -> list[TopicPartition]:
        while partitions and not self._stop.is_set():
            try:
                return consumer.committed(partitions, RETRY_SECONDS_MAX)
            except KafkaException as error:
                if error.args[0].code() not in _RETRIED:
                    raise
                logger.warning("Kafka did not give the sink its offsets: %s", error)
                self._stop.wait(_POLL_SECONDS)
        return []

    def _revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        # Whoever gets the partitions reads all of this again.
        self._batch = _Batch()
        self._joined = False
        # A pause would outlast the assignment.
        consumer.resume(partitions)

    def _fill(self, consumer: Consumer, due: float) -> None:
        """Wait briefly for a message. Then take all that comes until an insert is due, and all that waits."""
        if (first := consumer.poll(_POLL_SECONDS)) is None:
            return
        self._take([first])
        while not self._batch.full:
            wait = min(max(0.0, due - time.monotonic()), _POLL_SECONDS)
            messages = consumer.consume(_POLL_MESSAGES, wait)
            self._take(messages)
            if not wait and len(messages) < _POLL_MESSAGES:
                return

    def _take(self, messages: list[Message]) -> None:
        batch, mutations = self._batch, self._settings.mutations.name
        for message in messages:
            if error := message.error():
                self._check(error, message)
                continue
            topic, partition, offset = message.topic() or "", message.partition() or 0, message.offset() or 0
            value = message.value() or b""
            batch.next_offsets[topic, partition] = offset + 1
            batch.messages += 1
            batch.size_bytes += len(value)
            try:
                if topic == mutations:
                    batch.entries.append(
                        Entry(decode_record(value), partition, offset, message.timestamp()[1] * 1000)
                    )
                else:
                    batch.alerts.append(decode_alert(value))
            except UnreadableRecord:
                # The worker reads the same message, and sends it to the dead-letter topic.
                self._stats["unreadable"] += 1

    def _check(self, error: KafkaError, message: Message) -> None:
        if error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE):
            topic = message.topic()
            raise SetupError(
                f"Partition {message.partition()} of {topic} no longer holds the sink's next offset: "
                "retention deleted messages before they were stored, or the topic was made anew. To accept "
                "the loss, stop all sinks and run: kafka-consumer-groups.sh "
                f"--bootstrap-server {self._settings.bootstrap} --group "
                f"{self._settings.prefix}.sink --topic {topic} --reset-offsets --to-earliest --execute. "
                "`statelog verify` then lists the gaps."
            )
        if error.fatal() or error.code() in _REFUSED:
            raise SetupError(f"Kafka refuses the sink: {error.str()}")
        logger.warning("Kafka reported to the sink: %s", error.str())

    def _flush_until_done(self, consumer: Consumer, producer: Producer) -> None:
        backoff = Backoff(2 * _POLL_SECONDS, RETRY_SECONDS_MAX)
        while self._batch.messages and not self._stop.is_set():
            try:
                self._flush(consumer, producer)
            except Unavailable as outage:
                if self._outage is None:
                    logger.warning("The sink is paused. %s", outage)
                    consumer.pause(consumer.assignment())
                self._outage = str(outage)
                self._stats["retries"] += 1
                # Polling keeps the sink in its group.
                self._take(consumer.consume(_POLL_MESSAGES, backoff.after_failure()))
        if self._outage is not None:
            self._outage = None
            consumer.resume(consumer.assignment())

    def _flush(self, consumer: Consumer, producer: Producer) -> None:
        # Offsets go last. A crash before them repeats rows and alerts, and the store collapses repeats.
        batch = self._batch
        divergences = self._store.insert(batch.entries) if batch.entries else []
        if batch.alerts or divergences:
            self._store.insert_alerts(batch.alerts + divergences)
        if divergences:
            self._publish(producer, divergences)
        offsets = [
            TopicPartition(topic, number, offset) for (topic, number), offset in batch.next_offsets.items()
        ]
        try:
            consumer.commit(offsets=offsets, asynchronous=False)
        except KafkaException as error:
            logger.warning("The sink could not commit its offsets, so some rows will come again: %s", error)
            if error.args[0].code() in _RETRIED:
                raise Unavailable("Kafka did not take the sink's offsets.") from None
        self._batch = _Batch()
        self._stats["records"] += len(batch.entries)
        self._stats["alerts"] += len(batch.alerts)
        if batch.entries:
            self._stats.update(batch.entries[0].delays(now_us()))

    def _publish(self, producer: Producer, alerts: list[Alert]) -> None:
        """Notifiers read the topic, not the store."""
        errors: list[KafkaError | None] = []
        for alert in alerts:
            producer.produce(
                self._settings.alerts.name,
                encode_alert(alert),
                alert.id.encode(),
                on_delivery=lambda error, _: errors.append(error),
            )
        if producer.flush(KAFKA_SECONDS_MAX) or any(errors):
            raise Unavailable("Kafka did not take an alert on a divergence.")
