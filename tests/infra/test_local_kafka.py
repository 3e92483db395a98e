import socket
import subprocess
import sys

import psutil
import pytest
from confluent_kafka import Consumer, ElectionType, Producer, TopicPartition
from confluent_kafka.admin import NewTopic
from filelock import FileLock

from statelog_infra.admin import KafkaAdmin
from statelog_infra.local_cluster import LocalCluster
from statelog_infra.local_kafka import LocalKafka
from statelog_infra.topics import admin_client, ensure_topics, topic_risks
from statelog_schemas.errors import SetupError
from statelog_schemas.topics import KafkaSettings
from tests.support.kafka import require_kafka
from tests.support.programs import eventually, free_port

pytestmark = pytest.mark.kafka

PARENT = """
import sys
from statelog_infra.local_kafka import LocalKafka
broker = LocalKafka(sys.argv[1], int(sys.argv[2]))
broker.start()
print(broker.pid, flush=True)
input()
"""


@pytest.fixture(autouse=True)
def _programs():
    require_kafka()


def write(settings, value):
    errors = []
    producer = Producer(settings.producer_config())
    for partition in range(3):
        producer.produce(
            settings.mutations.name, value, partition=partition, on_delivery=lambda e, _: errors.append(e)
        )
    producer.flush(120)
    assert errors == [None] * 3


def read(settings, count):
    consumer = Consumer(settings.consumer_config("reader"))
    consumer.assign([TopicPartition(settings.mutations.name, partition, 0) for partition in range(3)])
    values = sorted(message.value() for message in consumer.consume(count, 120))
    consumer.close()
    return values


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def start_parent(folder, port):
    parent = subprocess.Popen(
        [sys.executable, "-c", PARENT, folder, str(port)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    return parent, psutil.Process(int(parent.stdout.readline()))


def test_data_outlives_killed_parents_and_no_broker_does(tmp_path):
    folder, port = tmp_path / "my dätä, 1", free_port()
    settings = KafkaSettings(f"127.0.0.1:{port}")
    parent, first = start_parent(folder, port)
    with parent:
        ensure_topics(settings, partitions=3)
        write(settings, b"kept")
        assert {each.laddr.ip for each in first.net_connections() if each.status == "LISTEN"} == {"127.0.0.1"}
        parent.kill()
    eventually(lambda: has_ended(first))

    # With its guard gone too, the second broker is left for the next start to end.
    parent, second = start_parent(folder, port)
    with parent:
        [guard] = [child for child in psutil.Process(parent.pid).children() if child != second]
        guard.kill()
        parent.kill()
    with LocalKafka(folder, free_port()) as broker:
        assert has_ended(second)
        assert broker.running
        assert read(KafkaSettings(broker.bootstrap), 3) == [b"kept"] * 3
        third = psutil.Process(broker.pid)
    assert has_ended(third)
    assert not broker.running


def test_a_cluster_takes_writes_with_a_broker_dead_and_takes_it_back(tmp_path):
    with LocalCluster(tmp_path) as cluster:
        settings = KafkaSettings(cluster.bootstrap)
        ensure_topics(settings, partitions=3)
        assert topic_risks(settings) == []
        risky = {"min.insync.replicas": "1", "unclean.leader.election.enable": "true"}
        lax, admin = KafkaSettings(cluster.bootstrap, "lax"), admin_client(settings)
        admin.create_topics([NewTopic(lax.alerts.name, 1, 3, config=risky)])[lax.alerts.name].result()
        named = eventually(lambda: [risk for risk in topic_risks(lax) if risk.startswith(lax.alerts.name)])
        assert all(
            f"{name}={value}" in risk for (name, value), risk in zip(risky.items(), named, strict=True)
        )
        write(settings, b"before")
        # Groups whose coordinators are about to move, as are the partitions' leaders.
        lags, groups = KafkaAdmin(settings), [f"group-{number}" for number in range(8)]
        assert {lags.lag(group, settings.mutations) for group in groups} == {3}
        cluster.brokers[0].kill()
        write(settings, b"during")
        assert read(settings, 6) == [b"before"] * 3 + [b"during"] * 3
        cluster.brokers[0].start()

        def replicas_in_sync():
            partitions = admin.list_topics(timeout=60).topics[settings.mutations.name].partitions
            return [len(partition.isrs) for partition in partitions.values()]

        eventually(lambda: replicas_in_sync() == [3, 3, 3])
        admin.elect_leaders(ElectionType.PREFERRED).result()
        for _ in range(20):
            assert {lags.lag(group, settings.mutations) for group in groups} == {6}


def test_a_taken_port_is_named_and_a_stale_pid_file_harms_nobody(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander,
    ):
        port = taken.getsockname()[1]
        (tmp_path / "broker.pid").write_text(str(bystander.pid))
        with pytest.raises(SetupError, match=f"port {port} .*choose another port"):
            LocalKafka(tmp_path, port).start()
        assert bystander.poll() is None


def test_a_folder_in_use_is_named(tmp_path):
    with (
        FileLock(tmp_path / "statelog.lock"),
        pytest.raises(SetupError, match="Another local Kafka is using"),
    ):
        LocalKafka(tmp_path, free_port()).start()


def test_a_file_in_place_of_the_folder_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="choose another data folder"):
        LocalKafka(tmp_path / "file", free_port()).start()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("num.io.threads", "wrong for configuration num.io.threads"),
        ("authorizer.class.name", "Exception: wrong"),
    ],
    ids=["while formatting", "while starting"],
)
def test_a_broker_that_ends_gives_its_reason_and_points_to_the_log(tmp_path, name, cause):
    broker = LocalKafka(tmp_path, free_port(), properties={name: "wrong"})
    with pytest.raises(SetupError, match=f"broker.log.*{cause}"):
        broker.start()
    assert cause in broker.log_file.read_text()
