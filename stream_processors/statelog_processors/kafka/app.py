"""The Faust app: two source topics, and a changelogged table for each stage."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import faust

from statelog_processors.core.stage import GROUPS, SNAPSHOTS
from statelog_processors.kafka.changelog import Changelogs
from statelog_processors.kafka.security import credentials
from statelog_schemas.limits import MESSAGE_BYTES_MAX, MIB
from statelog_schemas.topics import KafkaSettings

FETCH_RECORDS_MAX = 2000


def build_app(
    settings: KafkaSettings, folder: Path, changelogs: Changelogs, on_event: Callable[[Any], None]
) -> Any:
    config = settings.consumer_config("workers")
    session_seconds = int(config["session.timeout.ms"]) / 1000
    compression = str(settings.producer_config()["compression.type"]).lower()
    app = faust.App(
        str(config["group.id"]),
        broker=[
            f"kafka://{address.strip().rpartition('://')[2]}" for address in settings.bootstrap.split(",")
        ],
        broker_credentials=credentials(settings.options),
        broker_client_id=settings.options.get("client.id", "statelog-worker"),
        broker_session_timeout=session_seconds,
        broker_heartbeat_interval=min(1.0, session_seconds / 6),
        broker_request_timeout=max(90.0, session_seconds),
        broker_max_poll_records=FETCH_RECORDS_MAX,
        consumer_max_fetch_size=MIB,
        datadir=folder,
        # Its web server would listen on every interface, and show the tables to anyone.
        web_enabled=False,
        key_serializer="raw",
        value_serializer="raw",
        producer_acks=-1,
        producer_compression_type=None if compression == "none" else compression,
        producer_max_batch_size=256 * 1024,
        producer_max_request_size=MESSAGE_BYTES_MAX,
        producer_request_timeout=60.0,
        recovery_consistency_check=False,
        reply_create_topic=False,
        store="memory://",
        stream_recovery_delay=0.0,
        stream_wait_empty=False,
        table_standby_replicas=0,
        topic_allow_declare=False,
        topic_disable_leader=True,
    )

    async def consume(stream: Any) -> None:
        async for event in stream.events():
            on_event(event.message)

    # Without acks Faust commits nothing. Left to itself, it commits past changelog writes that failed.
    app.agent(app.topic(settings.mutations.name, settings.summaries.name, acks=False), name="fold")(consume)

    for space, topic in ((SNAPSHOTS, settings.snapshots), (GROUPS, settings.groups)):
        table = _FileTable(
            app,
            name=topic.name,
            changelog_topic=app.topic(topic.name, acks=False, allow_empty=True),
            # With this size, Faust goes on fetching the changelog after recovery.
            recovery_buffer_size=1,
        )
        table.changelogs, table.space = changelogs, space
        app.tables.add(table)
    return app


class _FileTable(faust.Table):  # type: ignore[type-arg]
    """Faust assigns its partitions and says when to recover. Its rows are in the worker's SQLite file."""

    changelogs: Changelogs
    space: int
    logger = logging.getLogger("faust.tables")

    def persisted_offset(self, tp: Any) -> int:
        return self.changelogs.read.get((tp.partition, self.space), 0) - 1
