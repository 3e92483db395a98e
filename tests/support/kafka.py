"""Fixtures for a real Apache Kafka: one broker for the run, and fresh topics for each test.

Set STATELOG_TEST_KAFKA=host:port to use a broker that already runs.
"""

import contextlib
import os
import tempfile
import uuid
from concurrent.futures import wait
from pathlib import Path
from types import SimpleNamespace

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from statelog_infra.admin import KafkaAdmin
from statelog_infra.local_kafka import LocalKafka
from statelog_infra.topics import admin_client, ensure_topics
from statelog_schemas.errors import SetupError
from statelog_schemas.limits import TOPIC_LIMIT_BYTES_MIN
from statelog_schemas.topics import KafkaSettings
from tests.support.programs import eventually, free_port, require

PARTITIONS = 4
NO_FSYNC = {"log.flush.interval.messages": 2**63 - 1}


def require_kafka():
    """Skip the test unless a local broker can be started."""
    if "JAVA_HOME" not in os.environ:
        require("java", install="Java 17 or later")
    if "KAFKA_HOME" not in os.environ:
        require("mvn", install="Maven")


def delete_topics(settings):
    """Delete every topic under the prefix, with those that Faust adds."""
    admin = admin_client(settings)
    names = [name for name in admin.list_topics(timeout=60).topics if name.startswith(settings.prefix)]
    if names:
        wait(admin.delete_topics(names).values())


def cap_topics(settings, limit_bytes=TOPIC_LIMIT_BYTES_MIN):
    """Give the topics the least size limit that statelog works with."""
    admin = KafkaAdmin(settings)
    entry = ConfigEntry("max.message.bytes", str(limit_bytes), incremental_operation=AlterConfigOpType.SET)
    changes = [ConfigResource("topic", each.name, incremental_configs=[entry]) for each in settings.topics]
    for change in changes:
        admin.client.incremental_alter_configs([change])[change].result()
    eventually(lambda: all(admin.message_limit(each) == limit_bytes for each in settings.topics))


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes(config):
    """Start one broker for all of pytest's workers, since even an idle one uses the CPU."""
    if "STATELOG_TEST_KAFKA" in os.environ:
        return
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    folder = stack.enter_context(tempfile.TemporaryDirectory(dir=os.environ.get("PYTEST_DEBUG_TEMPROOT")))
    local = LocalKafka(Path(folder), free_port(), properties=NO_FSYNC, heap_mib=2048)
    stack.callback(local.kill)
    # If it cannot start, the fixture says why, to the tests that need it.
    with contextlib.suppress(SetupError):
        local.start()
        os.environ["STATELOG_TEST_KAFKA"] = local.bootstrap


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """The shared broker. Use only its `.bootstrap`; a test that stops a broker starts its own."""
    if bootstrap := os.environ.get("STATELOG_TEST_KAFKA"):
        yield SimpleNamespace(bootstrap=bootstrap)
        return
    require_kafka()
    with LocalKafka(tmp_path_factory.mktemp("kafka"), free_port(), properties=NO_FSYNC) as local:
        yield local
        local.kill()


@pytest.fixture
def kafka_without_topics(broker):
    """KafkaSettings with a prefix of their own."""
    settings = KafkaSettings(broker.bootstrap, prefix=f"test-{uuid.uuid4().hex[:12]}")
    yield settings
    delete_topics(settings)


@pytest.fixture
def kafka(kafka_without_topics):
    """KafkaSettings with a prefix of their own, whose topics exist."""
    ensure_topics(kafka_without_topics, partitions=PARTITIONS)
    return kafka_without_topics
