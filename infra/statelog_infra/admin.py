"""Questions to a Kafka cluster about topics and consumer groups, with errors that say what to do."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import ConfigResource, OffsetSpec, ResourceType, TopicMetadata  # type: ignore[attr-defined]

from statelog_infra.clients import ConnectionErrors, admin_client, new_consumer
from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.errors import InvalidInput, SetupError, Unavailable
from statelog_schemas.limits import MESSAGE_BYTES_MAX, TOPIC_LIMIT_BYTES_MIN
from statelog_schemas.topics import KafkaSettings, Topic

REQUEST_TIMEOUT_SECONDS = 15
# What a hosted service answers to a topic setting that it does not allow.
SETTING_REFUSALS = {
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError.INVALID_REQUEST,
    KafkaError.POLICY_VIOLATION,
}
_REFUSALS = SETTING_REFUSALS | {
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.TOPIC_EXCEPTION,
}
_COORDINATOR_MOVES = {
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
}
_LEADER_MOVES = {
    KafkaError.FENCED_LEADER_EPOCH,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.OFFSET_NOT_AVAILABLE,
    KafkaError.UNKNOWN_LEADER_EPOCH,
}

T = TypeVar("T")
# For each partition: the offset up to which a group is done, and the partition's end.
GroupOffsets = dict[int, tuple[int, int]]


class KafkaAdmin:
    """Keep one for as long as you have questions: each has its own connections, and logs in anew.

    Every method raises SetupError if the cluster refuses, and Unavailable if it does not answer.
    """

    def __init__(self, settings: KafkaSettings) -> None:
        self.settings, self._errors = settings, ConnectionErrors()
        self.client = admin_client(settings, {"error_cb": self._errors})
        self.broker_count = 0
        self._consumers: dict[str, Consumer] = {}

    def topics(self) -> Mapping[str, TopicMetadata]:
        """All that we may see. Asking for one by name would create it, wrongly, on some clusters."""
        deadline, seconds = time.monotonic() + REQUEST_TIMEOUT_SECONDS, min(1, REQUEST_TIMEOUT_SECONDS)
        with self.explained():
            while True:
                try:
                    cluster = self.client.list_topics(timeout=seconds)
                    self.broker_count = len(cluster.brokers)
                    return cluster.topics
                except KafkaException:
                    # A refused login shows only as a timeout, so the first ones are short.
                    self.client.poll(0)
                    seconds = min(2 * seconds, round(deadline - time.monotonic()))
                    if seconds <= 0 or self._errors.refusal:
                        raise

    def config(self, topic: Topic) -> dict[str, str]:
        """The settings that the cluster shows. A hosted service may leave any out."""
        resource = ConfigResource(ResourceType.TOPIC, topic.name)

        def ask() -> dict[str, str]:
            answers = self.client.describe_configs([resource], request_timeout=REQUEST_TIMEOUT_SECONDS)
            entries = answers[resource].result()
            return {name: each.value for name, each in entries.items() if each.value is not None}

        with self.explained():
            try:
                # The broker that answers may not have heard of a new topic yet.
                return _outwaiting({KafkaError.UNKNOWN_TOPIC_OR_PART}, ask)
            except KafkaException as failure:
                if failure.args[0].code() != KafkaError._UNSUPPORTED_FEATURE:
                    raise
        return {}

    def message_limit(self, topic: Topic, unknown: int = TOPIC_LIMIT_BYTES_MIN) -> int:
        """The largest message to send to a topic. The option `message.max.bytes` can lower it."""
        return min(int(self.config(topic).get("max.message.bytes", unknown)), own_limit(self.settings))

    def lag(self, group: str, topic: Topic) -> int:
        """Count the messages of a topic beyond a group's committed offsets. `group` is without the prefix."""
        return sum(end - done for done, end in self.progress(group, topic).values())

    def progress(self, group: str, topic: Topic) -> GroupOffsets:
        with self.explained():
            return next(self._progress(group, topic))

    def wait_for(self, group: str, topic: Topic, timeout_seconds: float) -> None:
        """Return once the group has committed all that the topic held at the call, or raise Unavailable."""
        deadline = time.monotonic() + timeout_seconds
        with self.explained():
            progress = self._progress(group, topic)
            while lag := sum(end - done for done, end in next(progress).values()):
                check_cancelled()
                if time.monotonic() > deadline:
                    raise Unavailable(
                        f"The {group} group is {lag:,} messages behind on {topic.name}. Try again."
                    )
                time.sleep(0.05)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Put this around your own calls of `client`."""
        try:
            yield
            self.client.poll(0)
            self._errors.clear()
        except KafkaException as failure:
            self.client.poll(0)
            error, where = failure.args[0], f"Kafka at {self.settings.bootstrap}"
            if error.code() in _REFUSALS:
                raise SetupError(f"{where} refused the request: {error.str().rstrip('.')}.") from None
            if refusal := self._errors.refusal:
                raise SetupError(f"{where} cannot be used with these security options: {refusal}") from None
            raise Unavailable(
                f"{where} does not answer ({(self._errors.reason or error.str()).rstrip('.')}): "
                "check that it runs, and the address and security options."
            ) from None

    def _progress(self, group: str, topic: Topic) -> Iterator[GroupOffsets]:
        """The group's progress towards where the topic ends now, measured anew for each item."""
        if (found := self.topics().get(topic.name)) is None:
            raise SetupError(topic_missing(topic))
        partitions = [TopicPartition(topic.name, number) for number in found.partitions]
        first = self._offsets(partitions, OffsetSpec.earliest())
        end = self._offsets(partitions, OffsetSpec.latest())
        while True:
            committed = self._committed(group, partitions)
            # A partition without a commit has a negative offset, and retention may have passed an old commit.
            done = {each.partition: max(each.offset, first[each.partition]) for each in committed}
            yield {number: (min(offset, end[number]), end[number]) for number, offset in done.items()}

    def _committed(self, group: str, partitions: list[TopicPartition]) -> list[TopicPartition]:
        """A consumer asks, without joining. The admin client's call crashes the process if the group's
        coordinator has moved (librdkafka 2.16).
        """
        if (consumer := self._consumers.get(group)) is None:
            quiet = {"log_level": 0, "error_cb": self._errors, "reconnect.backoff.max.ms": 500}
            consumer = self._consumers[group] = new_consumer(self.settings, group, quiet)

        def ask() -> list[TopicPartition]:
            try:
                committed = consumer.committed(partitions, REQUEST_TIMEOUT_SECONDS)
            finally:
                # A refusal comes this way, and the call itself only times out.
                while (event := consumer.poll(0)) is not None:
                    if (error := event.error()) and error.code() in _REFUSALS:
                        raise KafkaException(error)
            if error := next((each.error for each in committed if each.error), None):
                raise KafkaException(error)
            return committed

        return _outwaiting(_COORDINATOR_MOVES, ask)

    def _offsets(self, partitions: list[TopicPartition], which: OffsetSpec) -> dict[int, int]:
        def ask() -> dict[int, int]:
            wanted = dict.fromkeys(partitions, which)
            answers = self.client.list_offsets(wanted, request_timeout=REQUEST_TIMEOUT_SECONDS)
            try:
                return {each.partition: answer.result().offset for each, answer in answers.items()}
            except KafkaException as failure:
                if failure.args[0].code() in _LEADER_MOVES:
                    self.topics()  # The client does not look for the new leader by itself.
                raise

        return _outwaiting(_LEADER_MOVES, ask)


def _outwaiting(codes: set[int], ask: Callable[[], T]) -> T:
    """Ask again for a while after errors that pass by themselves."""
    deadline = time.monotonic() + REQUEST_TIMEOUT_SECONDS
    while True:
        try:
            return ask()
        except KafkaException as failure:
            if failure.args[0].code() not in codes or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def own_limit(settings: KafkaSettings) -> int:
    limit = int(settings.client_config()["message.max.bytes"])
    if limit < TOPIC_LIMIT_BYTES_MIN:
        raise InvalidInput(f"The Kafka option message.max.bytes must be at least {TOPIC_LIMIT_BYTES_MIN}.")
    return min(limit, MESSAGE_BYTES_MAX)


def topic_missing(topic: Topic) -> str:
    return f"Topic {topic.name} does not exist: `statelog serve --kafka` creates it."
