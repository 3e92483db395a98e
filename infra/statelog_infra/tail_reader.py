"""Reads all of a topic as it is written, outside any consumer group. Every reader gets every message."""

from confluent_kafka import KafkaError, TopicPartition

from statelog_infra.admin import REQUEST_TIMEOUT_SECONDS, KafkaAdmin
from statelog_infra.assembler import Assembler
from statelog_infra.clients import new_consumer
from statelog_schemas.errors import SetupError
from statelog_schemas.messages.parts import is_part
from statelog_schemas.topics import Topic

_BATCH_MAX = 1000
_GONE = {KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC, KafkaError._UNKNOWN_PARTITION}


class TailReader:
    """For one thread. It begins `back` messages before each partition's end.

    The client insists on a `group`, which is never joined. Raises SetupError if the topic is missing or
    forbidden, and Unavailable if Kafka does not answer.
    """

    def __init__(self, admin: KafkaAdmin, topic: Topic, group: str, back: int) -> None:
        self._topic = topic
        if (found := admin.topics().get(topic.name)) is None:
            raise SetupError(f"The topic {topic.name} does not exist, or Kafka's ACLs hide it.")
        self.partitions = set(found.partitions)
        self._assemblers = {number: Assembler() for number in self.partitions}
        self._consumer = new_consumer(admin.settings, group, {"allow.auto.create.topics": False})
        try:
            with admin.explained():
                self._consumer.assign([self._start(number, back) for number in self.partitions])
        except BaseException:
            self.close()
            raise

    def read(self, seconds: float) -> list[bytes]:
        """Returns as soon as there is a message, with all that have come."""
        if (first := self._consumer.poll(seconds)) is None:
            return []
        values = []
        for message in (first, *self._consumer.consume(_BATCH_MAX, 0)):
            if error := message.error():
                if error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                    raise SetupError(f"Kafka's ACLs do not let this principal read {self._topic.name}.")
                if error.fatal() or error.code() in _GONE:
                    raise SetupError(f"The topic {self._topic.name} cannot be read: {error.str()}.")
                continue
            value: bytes | None = message.value() or b""
            if value and is_part(value):
                assembler = self._assemblers[message.partition() or 0]
                offset, time_ms = message.offset() or 0, message.timestamp()[1]
                value = assembler.add(offset, time_ms, message.key(), value)
                assembler.advance(offset, time_ms)
                assembler.take_broken()
            if value:
                values.append(value)
        return values

    def close(self) -> None:
        self._consumer.close()
        for assembler in self._assemblers.values():
            assembler.close()

    def _start(self, number: int, back: int) -> TopicPartition:
        place = TopicPartition(self._topic.name, number)
        first, end = self._consumer.get_watermark_offsets(place, REQUEST_TIMEOUT_SECONDS) or (0, 0)
        return TopicPartition(self._topic.name, number, max(first, end - back))
