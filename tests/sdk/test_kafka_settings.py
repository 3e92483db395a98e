import subprocess

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

import statelog
from statelog_infra.local_kafka import LocalKafka
from statelog_schemas.topics import KafkaSettings
from tests.support.kafka import NO_FSYNC, require_kafka
from tests.support.programs import eventually, free_port, require
from tests.support.registry import Registry
from tests.support.server import Server
from tests.support.workers import read_topic

pytestmark = pytest.mark.kafka


def test_confluents_own_deserializer_reads_what_we_write(tmp_path, kafka):
    with Registry() as registry:
        route = {"kafka": kafka.bootstrap, "kafka_prefix": kafka.prefix, "schema_registry": registry.url}
        with statelog.Log(journal=tmp_path, **route) as log:
            log.agent("a", initial={"n": 0}, resume="never").record({"n": 1}, "counted")
            assert log.flush(60)
        read = AvroDeserializer(SchemaRegistryClient({"url": registry.url}))
        context = SerializationContext(kafka.mutations.name, MessageField.VALUE)
        found = [read(message.value(), context) for message in read_topic(kafka, kafka.mutations)]
    assert [record["intent"] for record in found] == ["", "counted"]
    assert found[1]["ops"] == [{"op": "replace", "path": "/n", "old": "0", "new": "1"}]


@pytest.fixture
def guarded_broker(tmp_path):
    """The address of a listener that demands TLS and a password, and its certificate."""
    require_kafka()
    key, certificate, port, secure = tmp_path / "key.pem", tmp_path / "ca.pem", free_port(), free_port()
    command = [require("openssl", install="openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    (tmp_path / "both.pem").write_text(key.read_text() + certificate.read_text())
    listeners = f"PLAINTEXT://127.0.0.1:{port},GUARDED://127.0.0.1:{secure}"
    controller = f"127.0.0.1:{free_port()}"
    properties = {
        **NO_FSYNC,
        "listeners": f"{listeners},CONTROLLER://{controller}",
        "advertised.listeners": listeners,
        "controller.quorum.voters": f"1@{controller}",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,GUARDED:SASL_SSL",
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": str(tmp_path / "both.pem"),
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.guarded.plain.sasl.jaas.config": "org.apache.kafka.common.security.plain."
        'PlainLoginModule required user_agent="right";',
    }
    with LocalKafka(tmp_path / "kafka", port, properties=properties) as broker:
        yield f"127.0.0.1:{secure}", certificate
        broker.kill()


def test_tls_and_sasl_reach_the_sdk_the_worker_and_the_sink(tmp_path, guarded_broker):
    address, certificate = guarded_broker
    options = {"security.protocol": "SASL_SSL", "ssl.ca.location": str(certificate)}
    options |= {"sasl.mechanism": "PLAIN", "sasl.username": "agent", "sasl.password": "right"}
    flags = [f"--kafka-option={name}={value}" for name, value in options.items()]
    with Server(tmp_path, *flags, kafka=KafkaSettings(address)) as server:
        wrong = {"kafka_options": options | {"sasl.password": "wrong"}, "close_timeout_seconds": 0}
        with statelog.Log(journal=tmp_path / "journal", kafka=address, **wrong) as log:
            agent = log.agent("a", initial={}, resume="never")
            for _ in range(3):
                agent.record({}, cause=statelog.Cause("tool_call", "search"))
            assert "uthentication" in eventually(lambda: log.status().error)
        with statelog.Log(journal=tmp_path / "journal", kafka=address, kafka_options=options) as log:
            assert log.flush(60)
        assert [alert.rule for alert in eventually(statelog.History(server.url).alerts)] == ["Loop"]
