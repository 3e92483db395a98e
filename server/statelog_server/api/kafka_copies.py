"""What an erasure receipt says of Kafka, from which single records cannot be deleted."""

from contextlib import suppress
from typing import TYPE_CHECKING

from statelog_schemas.errors import SetupError
from statelog_schemas.limits import TIME_US_MAX
from statelog_schemas.times import format_us, now_us
from statelog_schemas.topics import Topic
from statelog_server.runtime.pipeline import Pipeline

if TYPE_CHECKING:
    from statelog_infra.admin import KafkaAdmin


def kafka_copies(pipeline: Pipeline) -> list[str]:
    """A sentence for each group of topics that keep their messages equally long. None in embedded mode."""
    admin: KafkaAdmin | None = getattr(pipeline, "admin", None)
    if admin is None:
        return []
    now = now_us()
    names: dict[str, list[str]] = {}
    topics = admin.settings.topics
    with suppress(SetupError):  # A deployment may lack the topic of verdicts, or the right to look at it.
        if (verdicts := admin.settings.verdicts).name in admin.topics() and admin.config(verdicts):
            topics.append(verdicts)
    for topic in topics:
        names.setdefault(_until(topic, admin.config(topic), now), []).append(topic.name)
    return [f"Kafka may hold copies in {', '.join(alike)} {until}." for until, alike in names.items()]


def _until(topic: Topic, config: dict[str, str], now: int) -> str:
    name = "max.compaction.lag.ms" if topic.compacted else "retention.ms"
    kept_ms = int(config.get(name) or -1)
    # Kafka deletes whole segments, and the one being written takes messages for up to segment.ms more.
    end = now + 1000 * (kept_ms + int(config.get("segment.ms") or 0))
    if kept_ms >= 0 and end <= TIME_US_MAX:
        return f"until about {format_us(end)[:10]}, by {name} and segment.ms"
    return f"{'until compaction reaches them' if topic.compacted else 'for good'}, as {name} sets no limit"
