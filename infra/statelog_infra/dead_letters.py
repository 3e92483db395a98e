"""Reading the dead-letter topic, and sending its messages back to where they came from."""

import logging
from collections.abc import Iterator
from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition

from statelog_infra.topics import REQUEST_TIMEOUT_SECONDS
from statelog_schemas.errors import NotFound, Unavailable
from statelog_schemas.messages.dead_letters import DeadLetter, decode_dead_letter
from statelog_schemas.topics import KafkaSettings

log = logging.getLogger(__name__)


def dead_letters(settings: KafkaSettings) -> Iterator[DeadLetter]:
    """Each once, oldest first. A worker that restarts may have written one twice."""
    name, seen = settings.dead_letters.name, set()
    config = settings.consumer_config("dead-letters") | {"enable.partition.eof": True, "log_level": 0}
    with closing(Consumer(config, logger=log)) as consumer:
        try:
            topic = consumer.list_topics(timeout=REQUEST_TIMEOUT_SECONDS).topics.get(name)
        except KafkaException:
            raise Unavailable(f"Kafka at {settings.bootstrap} does not answer.") from None
        if topic is None:
            raise NotFound(f"There is no topic {name}. Check --kafka-prefix.")
        consumer.assign([TopicPartition(name, number, OFFSET_BEGINNING) for number in topic.partitions])
        unfinished = set(topic.partitions)
        while unfinished:
            message = consumer.poll(REQUEST_TIMEOUT_SECONDS)
            error = message.error() if message is not None else None
            if message is None or (error and error.code() != KafkaError._PARTITION_EOF):
                raise Unavailable(f"Kafka stopped answering while {name} was read.")
            if error:
                unfinished.discard(message.partition() or 0)
            elif (letter := decode_dead_letter(message.value() or b""))[:4] not in seen:
                seen.add(letter[:4])
                yield letter


def replay(settings: KafkaSettings, messages: Iterator[tuple[str, bytes]]) -> int:
    """Send each agent's id and record to the mutation topic, and return how many there were."""
    producer, errors = Producer(settings.producer_config(), logger=log), list[KafkaError | None]()
    for agent_id, message in messages:
        producer.produce(
            settings.mutations.name,
            message,
            agent_id.encode(),
            on_delivery=lambda error, _: errors.append(error),
        )
        if len(producer) >= 100:
            producer.flush(4 * REQUEST_TIMEOUT_SECONDS)
    if producer.flush(4 * REQUEST_TIMEOUT_SECONDS) or any(errors):
        raise Unavailable("Kafka did not take every record. Replay again: repeats do no harm.")
    return len(errors)
