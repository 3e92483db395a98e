import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import NewTopic

from statelog_infra.topics import admin_client, check_topics, ensure_topics, group_lag, topic_risks
from statelog_schemas.errors import InvalidInput, SetupError, Unavailable
from statelog_schemas.limits import RECORD_BYTES_MAX
from statelog_schemas.topics import KafkaSettings
from tests.support.programs import free_port

pytestmark = pytest.mark.kafka


def create(settings, topic, partitions, **changes):
    admin = admin_client(settings)
    config = topic.config | {name.replace("_", "."): value for name, value in changes.items()}
    admin.create_topics([NewTopic(topic.name, partitions, 1, config=config)])[topic.name].result()


def partition_counts(settings):
    existing = admin_client(settings).list_topics(timeout=60).topics
    return {len(existing[topic.name].partitions) for topic in settings.topics if topic.partitioned}


def test_checking_names_missing_topics_and_creates_none(kafka_without_topics):
    for _ in range(2):
        problems = check_topics(kafka_without_topics)
        assert len(problems) == len(kafka_without_topics.topics)
        assert all("does not exist" in problem for problem in problems)


def test_racing_callers_agree_on_one_partition_count(kafka_without_topics):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda count: ensure_topics(kafka_without_topics, count), [1, 2, 3, 4]))
    assert len(partition_counts(kafka_without_topics)) == 1
    assert check_topics(kafka_without_topics) == []


def test_missing_topics_follow_an_existing_mutations_topic(kafka_without_topics):
    create(kafka_without_topics, kafka_without_topics.mutations, 3)
    ensure_topics(kafka_without_topics, partitions=5)
    assert partition_counts(kafka_without_topics) == {3}


def test_each_wrong_setting_gets_a_sentence(kafka_without_topics):
    settings = kafka_without_topics
    create(settings, settings.mutations, 2, cleanup_policy="compact", message_timestamp_type="CreateTime")
    create(settings, settings.snapshots, 3, cleanup_policy="compact,delete", max_message_bytes="999999")
    with pytest.raises(SetupError) as refusal:
        ensure_topics(settings)
    advice = [
        "set cleanup.policy=delete",
        "set message.timestamp.type=LogAppendTime",
        "has 3 partitions",
        "set cleanup.policy=compact",
        "set max.message.bytes=",
    ]
    assert all(words in problem for words, problem in zip(advice, refusal.value.problems, strict=True))
    assert check_topics(settings) == refusal.value.problems


def test_impossible_requests_are_refused(kafka_without_topics):
    with pytest.raises(SetupError, match="(?i)replication factor"):
        ensure_topics(kafka_without_topics, replication=50)
    with pytest.raises(SetupError, match="refused"):
        ensure_topics(replace(kafka_without_topics, prefix="no spaces"))
    with pytest.raises(InvalidInput, match="at least 1"):
        ensure_topics(kafka_without_topics, partitions=0)
    with pytest.raises(InvalidInput, match="no.such.option"):
        ensure_topics(replace(kafka_without_topics, options={"no.such.option": "1"}))


def test_an_absent_cluster_is_named_without_noise(monkeypatch, capfd):
    monkeypatch.setattr("statelog_infra.admin.REQUEST_TIMEOUT_SECONDS", 0.5)
    bootstrap = f"127.0.0.1:{free_port()}"
    with pytest.raises(Unavailable, match=f"Kafka at {bootstrap} does not answer"):
        ensure_topics(KafkaSettings(bootstrap))
    assert capfd.readouterr().err == ""


def test_lag_counts_what_a_group_has_not_committed(kafka):
    producer = Producer(kafka.producer_config())
    for number in range(10):
        producer.produce(kafka.mutations.name, b"x", partition=number % 2)
    assert producer.flush(60) == 0
    assert group_lag(kafka, "sink", kafka.mutations) == 10

    consumer = Consumer(kafka.consumer_config("sink"))
    consumer.commit(offsets=[TopicPartition(kafka.mutations.name, 0, 3)], asynchronous=False)
    consumer.close()
    assert group_lag(kafka, "sink", kafka.mutations) == 7
    assert group_lag(kafka, f"{kafka.prefix}.sink", kafka.mutations.name) == 7


def test_the_largest_record_passes(kafka):
    record = os.urandom(RECORD_BYTES_MAX)
    producer = Producer(kafka.producer_config())
    producer.produce(kafka.mutations.name, record, partition=0)
    assert producer.flush(120) == 0
    consumer = Consumer(kafka.consumer_config("reader"))
    consumer.assign([TopicPartition(kafka.mutations.name, 0, 0)])
    assert hash(consumer.poll(120).value()) == hash(record)
    consumer.close()


def test_topics_that_can_lose_acknowledged_records_are_named(kafka_without_topics):
    settings = replace(kafka_without_topics, options={"acks": "1"})
    create(settings, settings.mutations, 1, retention_ms="3600000", retention_bytes="1000000")
    ensure_topics(settings)
    replicas, hours, size, acks = topic_risks(settings)
    assert all(topic.name in replicas for topic in settings.topics) and "one replica" in replicas
    assert hours.startswith(f"{settings.mutations.name}: retention.ms=3600000")
    assert ("retention.bytes" in size, "acks=1" in acks) == (True, True)
