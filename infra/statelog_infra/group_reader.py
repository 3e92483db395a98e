"""Reads whole messages as a member of a consumer group, and commits how far it has got."""

import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition

from statelog_infra.assembler import Assembler, Bookmark
from statelog_infra.clients import new_consumer
from statelog_schemas.errors import SetupError, Unavailable
from statelog_schemas.messages.parts import is_part
from statelog_schemas.messages.principals import Headers
from statelog_schemas.topics import KafkaSettings, Topic

T = TypeVar("T")
# A topic's name, the partition, the offset, the time in milliseconds, the headers, and the value.
WholeMessage = tuple[str, int, int, int, Headers, bytes]

_ANSWER_SECONDS, _RETRY_SECONDS = 5.0, 0.1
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

log = logging.getLogger(__name__)


class OffsetGone(SetupError):
    """`topic` no longer holds the group's next offset in `partition`."""


@dataclass(slots=True)
class _Cursor:
    assembler: Assembler
    # Where reading began, which is before the committed offset if parts from there are still needed.
    start: int
    committed: int
    next_offset: int
    time_ms: int = 0


class GroupReader:
    """For one thread. `on_revoke` is called inside read() when all that is not committed passes to others.

    If it is `strict`, read() raises OffsetGone where it would otherwise go on from the oldest message.
    """

    def __init__(
        self,
        settings: KafkaSettings,
        group: str,
        topics: Sequence[Topic],
        stop: threading.Event,
        *,
        strict: bool = False,
        on_revoke: Callable[[], object] = lambda: None,
    ) -> None:
        self._name, self._stop, self._on_revoke = f"{settings.prefix}.{group}", stop, on_revoke
        self.joined = False
        # How many messages were taken from Kafka, parts too, and how many were lost for lack of a part.
        self.taken_total = self.broken_total = 0
        self._paused = False
        self._cursors: dict[tuple[str, int], _Cursor] = {}
        self._consumer = new_consumer(settings, group, {"auto.offset.reset": "error"} if strict else {})
        names = [topic.name for topic in topics]
        self._consumer.subscribe(names, on_assign=self._assign, on_revoke=self._revoke)

    @property
    def has_uncommitted(self) -> bool:
        return any(each.next_offset > each.committed for each in self._cursors.values())

    def read(self, count: int, seconds: float) -> list[WholeMessage]:
        """Wait until `count` messages or parts have come, for at most this long."""
        messages = self._consumer.consume(count, seconds)
        self.taken_total += len(messages)
        whole: list[WholeMessage] = []
        for message in messages:
            if error := message.error():
                self._check(error, message)
                continue
            topic, number, offset = message.topic() or "", message.partition() or 0, message.offset() or 0
            if (cursor := self._cursors.get((topic, number))) is None:
                continue
            if offset < cursor.start:
                # Kafka has sent us back, as in a topic that was made anew.
                cursor = self._cursors[topic, number] = _Cursor(Assembler(), offset, offset, offset)
            value: bytes | None = message.value() or b""
            time_ms = cursor.time_ms = message.timestamp()[1]
            if value and is_part(value):
                value = cursor.assembler.add(offset, time_ms, message.key(), value)
            if offset >= cursor.committed:
                cursor.next_offset = offset + 1
                if value is not None:
                    whole.append((topic, number, offset, time_ms, _headers_of(message), value))
        return whole

    def commit(self) -> None:
        """Say that all that read() has returned is dealt with. Raises Unavailable if a retry may help."""
        moved = {place: each for place, each in self._cursors.items() if each.next_offset > each.committed}
        offsets = []
        for (topic, number), cursor in moved.items():
            cursor.assembler.advance(cursor.next_offset - 1, cursor.time_ms)
            # Workers read the same parts, and write the dead letters.
            self.broken_total += len(cursor.assembler.take_broken())
            bookmark = cursor.assembler.bookmark(cursor.next_offset, cursor.time_ms)
            offsets.append(TopicPartition(topic, number, bookmark.offset, bookmark.metadata))
        try:
            if offsets:
                self._consumer.commit(offsets=offsets, asynchronous=False)
        except KafkaException as error:
            log.warning("%s could not commit, so some messages will come again: %s", self._name, error)
            if error.args[0].code() in _RETRIED:
                raise Unavailable(f"Kafka did not take the offsets of {self._name}.") from None
        for cursor in moved.values():
            cursor.committed = cursor.next_offset

    def pause(self, paused: bool) -> None:
        """While it is paused, read() keeps the reader in its group and fetches nothing."""
        self._paused = paused
        (self._consumer.pause if paused else self._consumer.resume)(self._consumer.assignment())

    def close(self) -> None:
        self.joined = False
        self._consumer.close()

    def _assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        starts = partitions and self._ask(lambda: self._starts(consumer, partitions))
        consumer.assign(starts or [])
        if self._paused:
            consumer.pause(starts or [])
        self.joined = True

    def _starts(self, consumer: Consumer, partitions: list[TopicPartition]) -> list[TopicPartition]:
        starts = []
        for each in consumer.committed(partitions, _ANSWER_SECONDS):
            if each.error:
                raise KafkaException(each.error)
            done, start = Bookmark.committed(each.offset, each.metadata)
            if start < done:
                oldest, _ = consumer.get_watermark_offsets(each, _ANSWER_SECONDS) or (start, done)
                start = min(done, max(start, oldest))
            starts.append(TopicPartition(each.topic, each.partition, OFFSET_BEGINNING if done < 0 else start))
            done = max(done, 0)
            self._cursors[each.topic, each.partition] = _Cursor(Assembler(done), start, done, done)
        return starts

    def _ask(self, question: Callable[[], T]) -> T | None:
        while not self._stop.is_set():
            try:
                return question()
            except KafkaException as error:
                if error.args[0].fatal() or error.args[0].code() in _REFUSED:
                    raise SetupError(f"Kafka refuses {self._name}: {error.args[0].str()}") from None
                log.warning("Kafka did not give %s its offsets: %s", self._name, error)
                self._stop.wait(_RETRY_SECONDS)
        return None

    def _revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self.joined = False
        while self._cursors:
            self._cursors.popitem()[1].assembler.close()
        self._on_revoke()
        # A pause would outlast the assignment.
        consumer.resume(partitions)

    def _check(self, error: KafkaError, message: Message) -> None:
        if error.code() in (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE):
            raise OffsetGone(error.str(), topic=message.topic(), partition=message.partition())
        if error.fatal() or error.code() in _REFUSED:
            raise SetupError(f"Kafka refuses {self._name}: {error.str()}")
        log.warning("Kafka reported to %s: %s", self._name, error.str())


def _headers_of(message: Message) -> Headers:
    try:
        headers = message.headers() or ()
    except (UnicodeDecodeError, SystemError):  # A producer may give a header a name that is not text.
        return ()
    return list(headers.items()) if isinstance(headers, dict) else headers
