"""Creates statelog's topics, and checks those that exist."""

import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import product

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import TopicMetadata  # type: ignore[attr-defined]
from confluent_kafka.cimpl import NewTopic

from statelog_infra.admin import SETTING_REFUSALS, KafkaAdmin, own_limit, topic_missing
from statelog_infra.clients import admin_client
from statelog_schemas.errors import InvalidInput, SetupError, Unavailable
from statelog_schemas.limits import MESSAGE_BYTES_MAX, MIB, TOPIC_LIMIT_BYTES_MIN
from statelog_schemas.topics import DEFAULT_PARTITIONS, KafkaSettings, Topic

__all__ = ["admin_client", "check_topics", "ensure_topics", "group_lag", "message_limits", "topic_risks"]

READY_TIMEOUT_SECONDS = 60
REPLICATION_DEFAULT = 3
# What to ask for as `max.message.bytes`, in turn. None leaves it to the cluster.
LIMITS_ASKED = MESSAGE_BYTES_MAX, 8 * MIB, None
RETENTION_MS_MIN = 24 * 3600 * 1000
_CLUSTER_DEFAULT = -1

log = logging.getLogger(__name__)


def ensure_topics(
    settings: KafkaSettings, partitions: int | None = None, replication: int | None = None
) -> None:
    """Create the missing topics and return once every partition has a leader.

    An existing mutations topic decides the partition count, whatever `partitions` says. Any number of
    processes may call this at once. Raises SetupError for a topic that is set up wrongly, and Unavailable
    if the cluster does not answer. If the topic of verdicts may not be created, it only logs that.
    """
    for name, count in (("partitions", partitions), ("replication", replication)):
        if count is not None and count < 1:
            raise InvalidInput(f"Kafka topics need {name} of at least 1, not {count}.")
    admin = KafkaAdmin(settings)
    own_limit(settings)
    existing = admin.topics()
    missing = [topic for topic in settings.topics if topic.name not in existing]
    # The mutations topic goes first, so that racing processes all follow the one that made it.
    if settings.mutations in missing:
        missing.remove(settings.mutations)
        _create(admin, [settings.mutations], partitions or DEFAULT_PARTITIONS, replication)
    mutations = _await_leaders(admin, [settings.mutations])[settings.mutations.name]
    if missing:
        _create(admin, missing, len(mutations.partitions), replication)
    if problems := _problems(admin, _await_leaders(admin, settings.topics)):
        raise SetupError("\n".join(problems), problems=problems)
    if settings.verdicts.name not in existing:
        _create_verdicts(admin, replication)


def check_topics(settings: KafkaSettings) -> list[str]:
    """Return a sentence for each thing that is wrong with the topics, changing nothing."""
    admin = KafkaAdmin(settings)
    return _problems(admin, admin.topics())


def topic_risks(settings: KafkaSettings) -> list[str]:
    """Return a sentence for each way in which the topics can lose messages, or a verdict."""
    admin = KafkaAdmin(settings)
    existing = admin.topics()
    names: dict[str, list[str]] = {}
    for topic in (topic for topic in settings.topics if topic.name in existing):
        replicas = min(len(each.replicas) for each in existing[topic.name].partitions.values())
        for risk in _risks(topic, admin.config(topic), replicas):
            names.setdefault(risk, []).append(topic.name)
    risks = [f"{', '.join(topics)}: {risk}" for risk, topics in names.items()]
    if settings.verdicts.name not in existing:
        risks.append(verdicts_missing(settings))
    acks = settings.options.get("acks", settings.options.get("request.required.acks"))
    if acks in ("0", "1"):
        risks.append(f"The option acks={acks} does not wait for the replicas: leave it out.")
    return risks


def message_limits(settings: KafkaSettings) -> dict[str, int]:
    """The largest message that each topic is known to take, by its name. That of verdicts may be missing."""
    admin = KafkaAdmin(settings)
    limits = {topic.name: admin.message_limit(topic) for topic in settings.topics}
    if settings.verdicts.name in admin.topics():
        limits[settings.verdicts.name] = TOPIC_LIMIT_BYTES_MIN
        with suppress(SetupError):
            limits[settings.verdicts.name] = admin.message_limit(settings.verdicts)
    return limits


def verdicts_missing(settings: KafkaSettings) -> str:
    return (
        f"Topic {settings.verdicts.name} does not exist, or Kafka's ACLs hide it, so guarded calls get no "
        "verdict. Create it, and let workers write it and servers read it."
    )


def group_lag(settings: KafkaSettings, group: str, topic: Topic | str) -> int:
    """Count the messages of a topic beyond a group's committed offsets.

    `group` is the name given to `KafkaSettings.consumer_config`, or the whole group id with its prefix.
    """
    topic = Topic(topic) if isinstance(topic, str) else topic
    return KafkaAdmin(settings).lag(group.removeprefix(f"{settings.prefix}."), topic)


def _create_verdicts(admin: KafkaAdmin, replication: int | None) -> None:
    """The principal of a deployment that began with release 0.1 may have no right to."""
    wanted = admin.settings.verdicts
    for topic in (wanted, replace(wanted, retention_ms=None)):
        try:
            _create(admin, [topic], 1, replication)
        except SetupError:
            continue
        _await_leaders(admin, [topic])
        return
    log.warning("%s All else works.", verdicts_missing(admin.settings))


def _create(admin: KafkaAdmin, topics: list[Topic], partitions: int, replication: int | None) -> None:
    """Hosted services cap some settings and forbid others, so ask for less until the cluster agrees."""
    replicas = replication or min(REPLICATION_DEFAULT, admin.broker_count)
    # With three replicas a write waits for two, so that it outlives any one broker.
    in_sync_asked = (2, None) if replicas >= REPLICATION_DEFAULT else (None,)
    replicas_asked = (replicas,) if replication else (replicas, _CLUSTER_DEFAULT)
    with admin.explained():
        for in_sync, count, limit in product(in_sync_asked, replicas_asked, LIMITS_ASKED):
            extra = {"min.insync.replicas": in_sync, "max.message.bytes": limit}
            config = {name: str(value) for name, value in extra.items() if value}
            wanted = [
                NewTopic(each.name, partitions if each.partitioned else 1, count, config=each.config | config)
                for each in topics
            ]
            if not (refused := _refusals(admin, wanted)):
                return
            topics = [topic for topic in topics if topic.name in refused]
        raise KafkaException(refused[topics[0].name])


def _refusals(admin: KafkaAdmin, wanted: list[NewTopic]) -> dict[str, KafkaError]:
    """Create topics, and return those whose settings were refused."""
    refused = {}
    for name, created in admin.client.create_topics(wanted, request_timeout=READY_TIMEOUT_SECONDS).items():
        try:
            created.result()
        except KafkaException as failure:
            if (code := failure.args[0].code()) in SETTING_REFUSALS:
                refused[name] = failure.args[0]
            elif code == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise SetupError(
                    f"Kafka's ACLs let this principal neither see the topic {name} nor create it: "
                    "create it, and allow Describe and DescribeConfigs."
                ) from None
            elif code != KafkaError.TOPIC_ALREADY_EXISTS:
                raise
    return refused


def _await_leaders(admin: KafkaAdmin, topics: list[Topic]) -> Mapping[str, TopicMetadata]:
    deadline = time.monotonic() + READY_TIMEOUT_SECONDS
    while True:
        existing = admin.topics()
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


def _problems(admin: KafkaAdmin, existing: Mapping[str, TopicMetadata]) -> list[str]:
    problems, settings = [], admin.settings
    mutations = existing.get(settings.mutations.name)
    for topic in settings.topics:
        if topic.name not in existing:
            problems.append(topic_missing(topic))
            continue
        count = len(existing[topic.name].partitions)
        if mutations and topic.partitioned and count != len(mutations.partitions):
            problems.append(
                f"Topic {topic.name} has {count} partitions and {settings.mutations.name} has "
                f"{len(mutations.partitions)}: recreate it with as many, or use another topic prefix."
            )
        problems += _config_problems(topic, admin.config(topic))
    return problems


def _config_problems(topic: Topic, shown: Mapping[str, str]) -> Iterator[str]:
    wanted = topic.config | {"max.message.bytes": str(TOPIC_LIMIT_BYTES_MIN)}
    config = wanted | dict(shown)

    def wrong(setting: str, harm: str) -> str:
        return (
            f"Topic {topic.name} has {setting}={config[setting]}, so {harm}: "
            f"set {setting}={wanted[setting]} on it."
        )

    if config["cleanup.policy"] != wanted["cleanup.policy"]:
        lost = (
            "the states of quiet agents would expire" if topic.compacted else "compaction would drop messages"
        )
        yield wrong("cleanup.policy", lost)
    if int(config["max.message.bytes"]) < TOPIC_LIMIT_BYTES_MIN:
        yield wrong("max.message.bytes", "even the parts of large records would be refused")
    if not topic.compacted and config["message.timestamp.type"] != wanted["message.timestamp.type"]:
        yield wrong("message.timestamp.type", "a sender's clock would pass for the arrival time")


def _risks(topic: Topic, config: Mapping[str, str], replicas: int) -> Iterator[str]:
    if replicas < 2:
        yield "one replica, so a broker's lost disk loses messages. Use three."
    elif int(config.get("min.insync.replicas", 2)) < 2:
        yield "min.insync.replicas=1, so one broker may acknowledge alone. Set it to 2, with three replicas."
    if replicas > 1 and config.get("unclean.leader.election.enable") == "true":
        yield "unclean.leader.election.enable=true, so a replica that is behind may lead. Set it to false."
    if topic.compacted:
        return
    if 0 <= (kept_ms := int(config.get("retention.ms", -1))) < RETENTION_MS_MIN:
        yield f"retention.ms={kept_ms}, so an outage of less than a day loses unread messages. Raise it."
    if (kept_bytes := int(config.get("retention.bytes", -1))) >= 0:
        yield f"retention.bytes={kept_bytes}, so a backlog of that size loses unread messages. Set it to -1."
