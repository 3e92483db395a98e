"""Creates statelog's topics, checks those that exist, and measures consumer lag."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec, ResourceType, TopicMetadata  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.errors import InvalidInput, SetupError, Unavailable
from statelog_schemas.limits import MESSAGE_BYTES_MAX
from statelog_schemas.topics import DEFAULT_PARTITIONS, KafkaSettings, Topic

REQUEST_TIMEOUT_SECONDS = 15
READY_TIMEOUT_SECONDS = 60
REPLICATION_DEFAULT = 3
REFUSALS = {
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.POLICY_VIOLATION,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_EXCEPTION,
}

log = logging.getLogger(__name__)


def admin_client(settings: KafkaSettings) -> AdminClient:
    """An admin client that keeps connection errors off stderr; its calls report them."""
    config = {"reconnect.backoff.max.ms": 500, "log_level": 0, **settings.client_config()}
    try:
        return AdminClient({**config}, logger=log)
    except KafkaException as error:
        raise InvalidInput(f"A Kafka option is wrong: {error.args[0].str()}") from None


def ensure_topics(
    settings: KafkaSettings, partitions: int | None = None, replication: int | None = None
) -> None:
    """Create the missing topics and return once every partition has a leader.

    An existing mutations topic decides the partition count, whatever `partitions` says. Any number of
    processes may call this at once. Raises SetupError for a topic that is set up wrongly, and Unavailable
    if the cluster does not answer.
    """
    for name, count in (("partitions", partitions), ("replication", replication)):
        if count is not None and count < 1:
            raise InvalidInput(f"Kafka topics need {name} of at least 1, not {count}.")
    with _connected(settings) as admin:
        cluster = admin.list_topics(timeout=REQUEST_TIMEOUT_SECONDS)
        replication = replication or min(REPLICATION_DEFAULT, len(cluster.brokers))
        missing = [topic for topic in settings.topics if topic.name not in cluster.topics]
        # The mutations topic goes first, so that racing processes all follow the one that made it.
        if settings.mutations in missing:
            missing.remove(settings.mutations)
            _create(admin, [settings.mutations], partitions or DEFAULT_PARTITIONS, replication)
        mutations = _await_leaders(admin, [settings.mutations])[settings.mutations.name]
        if missing:
            _create(admin, missing, len(mutations.partitions), replication)
        problems = _problems(admin, settings, _await_leaders(admin, settings.topics))
    if problems:
        raise SetupError("\n".join(problems), problems=problems)


def check_topics(settings: KafkaSettings) -> list[str]:
    """Return a sentence for each thing that is wrong with the topics, changing nothing."""
    with _connected(settings) as admin:
        return _problems(admin, settings, admin.list_topics(timeout=REQUEST_TIMEOUT_SECONDS).topics)


def group_lag(settings: KafkaSettings, group: str, topic: Topic | str) -> int:
    """Count the messages of a topic beyond a group's committed offsets.

    `group` is the name given to `KafkaSettings.consumer_config`, or the whole group id with its prefix.
    """
    return sum(end - done for done, end in group_progress(settings, group, topic).values())


def group_progress(settings: KafkaSettings, group: str, topic: Topic | str) -> dict[int, tuple[int, int]]:
    """For each partition: the offset up to which a group is done, and the partition's end."""
    with _connected(settings) as admin:
        return next(_progress(admin, settings, group, topic))


def wait_for_group(settings: KafkaSettings, group: str, topic: Topic, timeout_seconds: float) -> None:
    """Return once the group has committed all that the topic held at the call, or raise Unavailable."""
    deadline = time.monotonic() + timeout_seconds
    with _connected(settings) as admin:
        progress = _progress(admin, settings, group, topic)
        while lag := sum(end - done for done, end in next(progress).values()):
            check_cancelled()
            if time.monotonic() > deadline:
                raise Unavailable(f"The {group} group is {lag:,} messages behind on {topic.name}. Try again.")
            time.sleep(0.05)


def _progress(
    admin: AdminClient, settings: KafkaSettings, group: str, topic: Topic | str
) -> Iterator[dict[int, tuple[int, int]]]:
    """The group's progress towards where the topic ends now, measured anew for each item."""
    name = topic if isinstance(topic, str) else topic.name
    group_id = group if group.startswith(f"{settings.prefix}.") else f"{settings.prefix}.{group}"
    found = admin.list_topics(timeout=REQUEST_TIMEOUT_SECONDS).topics.get(name)
    if found is None:
        raise SetupError(_missing(name))
    partitions = [TopicPartition(name, number) for number in found.partitions]
    first = _offsets(admin, partitions, OffsetSpec.earliest())
    end = _offsets(admin, partitions, OffsetSpec.latest())
    while True:
        request = ConsumerGroupTopicPartitions(group_id, partitions)
        answers = admin.list_consumer_group_offsets([request], request_timeout=REQUEST_TIMEOUT_SECONDS)
        committed = answers[group_id].result().topic_partitions
        # A partition without a commit has a negative offset, and retention may have passed an old commit.
        done = {each.partition: max(each.offset, first[each.partition]) for each in committed}
        yield {number: (min(offset, end[number]), end[number]) for number, offset in done.items()}


@contextmanager
def _connected(settings: KafkaSettings) -> Iterator[AdminClient]:
    try:
        yield admin_client(settings)
    except KafkaException as failure:
        error = failure.args[0]
        reason = error.str().rstrip(".")
        if error.code() in REFUSALS:
            raise SetupError(f"Kafka at {settings.bootstrap} refused the request: {reason}.") from None
        raise Unavailable(
            f"Kafka at {settings.bootstrap} does not answer ({reason}): "
            "check that it runs, and the address and security options."
        ) from None


def _create(admin: AdminClient, topics: list[Topic], partitions: int, replication: int) -> None:
    # With three replicas a write waits for two, so that it outlives any one broker.
    durability = {"min.insync.replicas": "2"} if replication >= REPLICATION_DEFAULT else {}
    wanted = [
        NewTopic(
            topic.name, partitions if topic.partitioned else 1, replication, config=topic.config | durability
        )
        for topic in topics
    ]
    for created in admin.create_topics(wanted, request_timeout=READY_TIMEOUT_SECONDS).values():
        try:
            created.result()
        except KafkaException as failure:
            if failure.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise


def _await_leaders(admin: AdminClient, topics: list[Topic]) -> Mapping[str, TopicMetadata]:
    deadline = time.monotonic() + READY_TIMEOUT_SECONDS
    while True:
        # Asking for one topic by name would create it, with the wrong settings, on some clusters.
        existing = admin.list_topics(timeout=REQUEST_TIMEOUT_SECONDS).topics
        waiting = [topic.name for topic in topics if not _is_led(existing.get(topic.name))]
        if not waiting:
            return existing
        if time.monotonic() > deadline:
            raise Unavailable(
                f"Topic {waiting[0]} has a partition without a leader: check that all brokers run."
            )
        time.sleep(0.05)


def _is_led(topic: TopicMetadata | None) -> bool:
    return bool(topic and topic.partitions and all(each.leader >= 0 for each in topic.partitions.values()))


def _problems(
    admin: AdminClient, settings: KafkaSettings, existing: Mapping[str, TopicMetadata]
) -> list[str]:
    problems = []
    mutations = existing.get(settings.mutations.name)
    for topic in settings.topics:
        if topic.name not in existing:
            problems.append(_missing(topic.name))
            continue
        count = len(existing[topic.name].partitions)
        if mutations and topic.partitioned and count != len(mutations.partitions):
            problems.append(
                f"Topic {topic.name} has {count} partitions and {settings.mutations.name} has "
                f"{len(mutations.partitions)}: recreate it with as many, or use another topic prefix."
            )
        problems += _config_problems(topic, _config(admin, topic))
    return problems


def _config(admin: AdminClient, topic: Topic) -> dict[str, str]:
    resource = ConfigResource(ResourceType.TOPIC, topic.name)
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
    while True:
        try:
            entries = admin.describe_configs([resource], request_timeout=REQUEST_TIMEOUT_SECONDS)[
                resource
            ].result()
            return {name: entry.value for name, entry in entries.items()}
        except KafkaException as failure:
            # The broker that answers may not have heard of a new topic yet.
            if failure.args[0].code() != KafkaError.UNKNOWN_TOPIC_OR_PART or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def _config_problems(topic: Topic, config: Mapping[str, str]) -> Iterator[str]:
    def wrong(setting: str, harm: str) -> str:
        return (
            f"Topic {topic.name} has {setting}={config[setting]}, so {harm}: "
            f"set {setting}={topic.config[setting]} on it."
        )

    if config["cleanup.policy"] != topic.config["cleanup.policy"]:
        lost = (
            "the states of quiet agents would expire" if topic.compacted else "compaction would drop messages"
        )
        yield wrong("cleanup.policy", lost)
    if int(config["max.message.bytes"]) < MESSAGE_BYTES_MAX:
        yield wrong("max.message.bytes", "large records would be refused")
    if not topic.compacted and config["message.timestamp.type"] != topic.config["message.timestamp.type"]:
        yield wrong("message.timestamp.type", "a sender's clock would pass for the arrival time")


def _missing(name: str) -> str:
    return f"Topic {name} does not exist: `statelog serve --kafka` creates it."


def _offsets(admin: AdminClient, partitions: list[TopicPartition], which: OffsetSpec) -> dict[int, int]:
    answers = admin.list_offsets(dict.fromkeys(partitions, which), request_timeout=REQUEST_TIMEOUT_SECONDS)
    return {each.partition: answer.result().offset for each, answer in answers.items()}
