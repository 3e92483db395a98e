import subprocess
import sys

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer
from confluent_kafka.serialization import MessageField, SerializationContext

import statelog
from tests.support.registry import Registry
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


def test_sending_by_http_needs_no_kafka_library(module_server, tmp_path):
    script = """
import sys
sys.modules["confluent_kafka"] = None
import statelog
from statelog_server.cli import build
with statelog.Log(sys.argv[1], journal=sys.argv[2]) as log:
    log.agent("no-kafka", initial={"n": 1}).record({"n": 2})
    assert log.flush(timeout=60)
build()(["state", "no-kafka", "--url", sys.argv[1], "--json"], standalone_mode=False)
statelog.Log(journal=sys.argv[2], kafka="127.0.0.1:1")
"""
    command = [sys.executable, "-c", script, module_server.url, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert '"n": 2' in done.stdout, done.stderr
    assert "SetupError: Sending to Kafka needs confluent-kafka" in done.stderr
