"""What an erasure receipt says of Kafka, from which single records cannot be deleted."""

from confluent_kafka import KafkaException
from confluent_kafka.admin import ConfigResource, ResourceType  # type: ignore[attr-defined]

from statelog_infra.topics import admin_client
from statelog_schemas.errors import Unavailable
from statelog_schemas.limits import TIME_US_MAX
from statelog_schemas.times import format_us, now_us
from statelog_schemas.topics import KafkaSettings, Topic
from statelog_server.runtime.pipeline import Pipeline

ANSWER_SECONDS_MAX = 30.0


def kafka_copies(pipeline: Pipeline) -> list[str]:
    """A sentence for each group of topics that keep their messages equally long. None in embedded mode."""
    kafka: KafkaSettings | None = getattr(pipeline, "kafka", None)
    if kafka is None:
        return []
    admin, now = admin_client(kafka), now_us()
    names: dict[str, list[str]] = {}
    try:
        for topic in kafka.topics:
            resource = ConfigResource(ResourceType.TOPIC, topic.name)
            config = admin.describe_configs([resource], request_timeout=ANSWER_SECONDS_MAX)[resource].result()
            until = _until(topic, {name: entry.value for name, entry in config.items()}, now)
            names.setdefault(until, []).append(topic.name)
    except KafkaException as error:
        raise Unavailable(f"Kafka did not say how long it keeps its messages ({error}).") from None
    return [f"Kafka may hold copies in {', '.join(topics)} {until}." for until, topics in names.items()]


def _until(topic: Topic, config: dict[str, str], now: int) -> str:
    name = "max.compaction.lag.ms" if topic.compacted else "retention.ms"
    kept_ms = int(config.get(name) or -1)
    # Kafka deletes whole segments, and the one being written takes messages for up to segment.ms more.
    end = now + 1000 * (kept_ms + int(config.get("segment.ms") or 0))
    if kept_ms >= 0 and end <= TIME_US_MAX:
        return f"until about {format_us(end)[:10]}, by {name} and segment.ms"
    return f"{'until compaction reaches them' if topic.compacted else 'for good'}, as {name} sets no limit"
