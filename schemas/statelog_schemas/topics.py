"""Kafka topics, and the settings that every client of them shares."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from statelog_schemas.limits import MESSAGE_BYTES_MAX, TOPIC_LIMIT_BYTES_MIN

DEFAULT_PREFIX = "statelog"
DEFAULT_PARTITIONS = 8


@dataclass(frozen=True)
class Topic:
    name: str
    compacted: bool = False
    # A changelog needs as many partitions as the topic whose state it keeps, and so does its source.
    partitioned: bool = True
    # How long its messages are needed, if that is less than a cluster would keep them.
    retention_ms: int | None = None

    @property
    def config(self) -> dict[str, str]:
        # Kafka removes only closed segments, and by default closes one after a week.
        short = {"retention.ms": str(self.retention_ms), "segment.ms": str(self.retention_ms)}
        return {
            **(short if self.retention_ms else {}),
            "cleanup.policy": "compact" if self.compacted else "delete",
            # The broker's clock is the arrival time. An agent's clock may be far off.
            "message.timestamp.type": "LogAppendTime",
        }


@dataclass(frozen=True)
class KafkaSettings:
    """Where the cluster is. `options` takes librdkafka's names, such as `security.protocol`."""

    bootstrap: str
    prefix: str = DEFAULT_PREFIX
    options: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def mutations(self) -> Topic:
        """Records, keyed by agent id."""
        return Topic(f"{self.prefix}.mutations")

    @property
    def snapshots(self) -> Topic:
        """The changelog of the snapshot table: each agent's latest state, keyed by agent id."""
        return Topic(f"{self.prefix}.snapshots", compacted=True)

    @property
    def summaries(self) -> Topic:
        """What rules that span agents need to know, keyed by agent type or resource."""
        return Topic(f"{self.prefix}.summaries")

    @property
    def groups(self) -> Topic:
        """The changelog of the rules that span agents."""
        return Topic(f"{self.prefix}.groups", compacted=True)

    @property
    def alerts(self) -> Topic:
        """Each change of an alert's status, keyed by alert id."""
        return Topic(f"{self.prefix}.alerts", partitioned=False)

    @property
    def dead_letters(self) -> Topic:
        """Messages that were not records, with their origin and the reason."""
        return Topic(f"{self.prefix}.dead-letters", partitioned=False)

    @property
    def verdicts(self) -> Topic:
        """Whether proposed calls may run, keyed by proposal. Every server reads all of it."""
        return Topic(f"{self.prefix}.verdicts", partitioned=False, retention_ms=3_600_000)

    @property
    def topics(self) -> list[Topic]:
        """Those that a deployment cannot do without, which are all but `verdicts`."""
        return [self.mutations, self.snapshots, self.summaries, self.groups, self.alerts, self.dead_letters]

    def client_config(self) -> dict[str, str | int | bool]:
        return {"bootstrap.servers": self.bootstrap, "message.max.bytes": MESSAGE_BYTES_MAX, **self.options}

    def producer_config(self) -> dict[str, str | int | bool]:
        return {
            "enable.idempotence": True,
            # librdkafka's default partitioner disagrees with those of aiokafka and Java.
            "partitioner": "murmur2_random",
            "compression.type": self.options.get("compression.codec", "lz4"),
            "linger.ms": 5,
            # A topic's limit holds for a batch as a whole.
            "batch.size": TOPIC_LIMIT_BYTES_MIN * 9 // 10,
            **self.client_config(),
        }

    def consumer_config(self, group: str) -> dict[str, str | int | bool]:
        return {
            "group.id": f"{self.prefix}.{group}",
            "enable.auto.commit": False,
            "auto.offset.reset": "earliest",
            "session.timeout.ms": 10_000,
            "fetch.wait.max.ms": 100,
            **self.client_config(),
        }
