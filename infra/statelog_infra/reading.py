"""Reads a topic once, from its start to its present end, with large messages put together."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, KafkaError, KafkaException, Message, TopicPartition

from statelog_infra.admin import REQUEST_TIMEOUT_SECONDS
from statelog_infra.assembler import Assembler
from statelog_infra.clients import new_consumer
from statelog_schemas.errors import NotFound, Unavailable
from statelog_schemas.messages.parts import is_part, own_key
from statelog_schemas.messages.snapshots import AgentSnapshot, decode_snapshot
from statelog_schemas.topics import KafkaSettings, Topic


def latest_snapshots(settings: KafkaSettings) -> dict[str, AgentSnapshot]:
    """Each agent's latest state, from the snapshot topic."""
    latest = dict(read_whole(settings, settings.snapshots, "readers"))
    return {key.decode(): decode_snapshot(value) for key, value in latest.items() if value}


def read_whole(settings: KafkaSettings, topic: Topic, group: str) -> Iterator[tuple[bytes, bytes | None]]:
    """Each message's key and value. Kafka wants a group's name, though nothing is committed."""
    assemblers: defaultdict[int | None, Assembler] = defaultdict(
        lambda: Assembler(expires=not topic.compacted)
    )
    try:
        for message in _read(settings, topic.name, group):
            key, value = message.key() or b"", message.value()
            if value and is_part(value):
                offset, time_ms = message.offset() or 0, message.timestamp()[1]
                if whole := assemblers[message.partition()].add(offset, time_ms, key, value):
                    yield own_key(key) if topic.compacted else key, whole
            elif not topic.compacted or key == own_key(key):
                yield key, value
    finally:
        for assembler in assemblers.values():
            assembler.close()


def _read(settings: KafkaSettings, name: str, group: str) -> Iterator[Message]:
    with closing(new_consumer(settings, group, {"enable.partition.eof": True, "log_level": 0})) as consumer:
        try:
            topic = consumer.list_topics(timeout=REQUEST_TIMEOUT_SECONDS).topics.get(name)
        except KafkaException:
            raise Unavailable(f"Kafka at {settings.bootstrap} does not answer.") from None
        if topic is None:
            raise NotFound(f"There is no topic {name}. Check the prefix, and that the ACLs let you read it.")
        consumer.assign([TopicPartition(name, number, OFFSET_BEGINNING) for number in topic.partitions])
        unfinished = set(topic.partitions)
        while unfinished:
            if (message := consumer.poll(REQUEST_TIMEOUT_SECONDS)) is None:
                raise Unavailable(f"Kafka stopped answering while {name} was read.")
            if not (error := message.error()):
                yield message
            elif error.code() == KafkaError._PARTITION_EOF:
                unfinished.discard(message.partition() or 0)
            else:
                raise Unavailable(f"Kafka did not let {name} be read: {error.str()}")
