"""Faust workers as processes, on a real broker, after trouble in their group or in Kafka's data."""

import os
import random
import resource
import time

import psutil
import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewPartitions

from statelog_infra.local_kafka import LocalKafka
from statelog_infra.reading import latest_snapshots
from statelog_infra.topics import admin_client, ensure_topics, group_lag
from statelog_schemas.messages.alerts import decode_alert
from statelog_schemas.state.jsontext import state_hash
from statelog_schemas.topics import KafkaSettings
from tests.support.audited import counting
from tests.support.chains import Chain
from tests.support.kafka import NO_FSYNC, PARTITIONS, require_kafka
from tests.support.programs import free_port
from tests.support.server import Server, cli
from tests.support.workers import produce, read_topic, until, workers

pytestmark = pytest.mark.kafka

FLEET = [counting(f"a{number}", 40, anchors=[30]) for number in range(16)]


def send(kafka, first, last):
    produce(kafka, [(each.common["agent_id"], m) for each in FLEET for m in each.messages[first : last + 1]])


def await_version(kafka, version):
    def settled():
        found = [(each.version, each.state_hash) for each in latest_snapshots(kafka).values()]
        return found == len(FLEET) * [(version, state_hash({"n": version}))]

    until(lambda: settled() and group_lag(kafka, "workers", kafka.mutations) == 0)


def alerts(kafka):
    return {decode_alert(each.value()).rule for each in read_topic(kafka, kafka.alerts)}


def drop_records(kafka):
    """What retention does in the end."""
    admin, everything = (
        admin_client(kafka),
        [TopicPartition(kafka.mutations.name, n, -1) for n in range(PARTITIONS)],
    )
    assert all(done.result() for done in admin.delete_records(everything).values())


def test_workers_join_leave_and_die_without_losing_a_state(kafka, tmp_path):
    with workers(kafka, tmp_path) as start:
        first = start("a")
        send(kafka, 0, 5)
        await_version(kafka, 5)
        second = start("b").wait_ready(2)
        send(kafka, 6, 10)
        first.kill()
        await_version(kafka, 10)
        second.stop()
        start("a", per_record=True)
        send(kafka, 8, 15)
        await_version(kafka, 15)
    assert alerts(kafka) == set()


def test_a_rebalance_in_the_middle_of_a_recovery_does_not_leave_the_worker_idle(kafka, tmp_path):
    chance = random.Random(1)
    with workers(kafka, tmp_path) as start:
        worker = start().wait_ready()
        for version in range(12):
            send(kafka, version, version)
            for _ in range(8):
                worker.rejoin()
                time.sleep(chance.uniform(0, 0.2))
            await_version(kafka, version)
        worker.stop()
    assert alerts(kafka) == set()


def test_a_worker_that_commits_but_reads_nothing_is_not_ready(kafka, tmp_path):
    with workers(kafka, tmp_path) as start:
        worker = start().wait_ready()
        worker.pause()
        until(lambda: not worker.status["ready"], timeout=60)
        assert worker.status["partitions"] == PARTITIONS
        worker.rejoin()
        worker.wait_ready()


def test_recovery_from_a_changelog_that_kafka_has_compacted(tmp_path):
    require_kafka()
    eager = {"log.roll.ms": 300, "log.cleaner.backoff.ms": 200, "log.cleaner.min.cleanable.ratio": 0.01}
    with LocalKafka(tmp_path / "kafka", free_port(), properties=NO_FSYNC | eager) as broker:
        ensure_topics(kafka := KafkaSettings(broker.bootstrap), PARTITIONS)
        with workers(kafka, tmp_path) as start:
            worker = start()
            for version in range(5):
                send(kafka, version, version)
                await_version(kafka, version)
            worker.kill()
            until(lambda: len(read_topic(kafka, kafka.snapshots)) <= 2 * len(FLEET))
            drop_records(kafka)
            start("b")
            send(kafka, 5, 9)
            await_version(kafka, 9)
        assert alerts(kafka) == set()
        broker.kill()


def test_a_lost_snapshot_table_is_rebuilt_to_the_same_hashes_or_the_worker_says_why_not(kafka, tmp_path):
    def lose_table(worker):
        worker.stop()
        admin = admin_client(kafka)
        admin.delete_topics([kafka.snapshots.name])[kafka.snapshots.name].result()
        until(lambda: kafka.snapshots.name not in admin.list_topics(timeout=30).topics)
        ensure_topics(kafka)

    with workers(kafka, tmp_path) as start:
        worker = start()
        send(kafka, 0, 20)
        await_version(kafka, 20)
        lose_table(worker)
        worker = start().wait_ready()
        await_version(kafka, 20)
        lose_table(worker)
        drop_records(kafka)
        worker = start()
        assert worker.process.wait(90) == 1
        assert "delete the consumer group" in worker.log


def test_offsets_lost_to_retention_heal_the_worker_and_stop_the_sink_with_advice(kafka, tmp_path):
    with Server(tmp_path, kafka=kafka) as server:
        send(kafka, 0, 5)
        await_version(kafka, 5)
        server.settle()
        server.stop()
        send(kafka, 6, 20)
        drop_records(kafka)
        assert server.start(wait=False).process.wait(90) == 1
        assert "--reset-offsets --to-earliest" in server.output.read_text()
    with workers(kafka, tmp_path) as start:
        worker = start()
        send(kafka, 21, 40)
        await_version(kafka, 40)
        assert "deleted before they were read" in worker.log


def test_a_changed_partition_count_stops_a_start_with_advice(kafka, tmp_path):
    admin, name = admin_client(kafka), kafka.mutations.name
    admin.create_partitions([NewPartitions(name, PARTITIONS + 1)])[name].result()
    until(lambda: len(admin.list_topics(timeout=30).topics[name].partitions) > PARTITIONS)
    refusal = cli("process", "--kafka", kafka.bootstrap, "--kafka-prefix", kafka.prefix, "--data", tmp_path)
    assert (refusal.returncode, "recreate it with as many" in refusal.stderr) == (1, True)
    with workers(kafka, tmp_path) as start:
        worker = start()
        assert worker.process.wait(90) == 1
        assert "equally many partitions" in worker.log


def limit_files(process, size):
    """No file may grow past this, which fails a write as a full disk does, and needs no mount."""
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def test_a_worker_on_a_full_disk_stops_with_advice_and_loses_nothing(kafka, tmp_path):
    large = Chain("large", {"text": os.urandom(500_000).hex()})
    with workers(kafka, tmp_path) as start:
        worker = start().wait_ready()
        limit_files(worker.process, 200_000)
        produce(kafka, [("large", large.messages[0])])
        assert worker.process.wait(90) == 1
        assert "free some space" in worker.log
        start()
        until(lambda: group_lag(kafka, "workers", kafka.mutations) == 0)
    assert latest_snapshots(kafka)["large"].state_hash == state_hash(large.states[0])
