"""A broker for the benchmarks, and topics that hold a load."""

import json
import os
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

from confluent_kafka import Producer

from statelog_infra.local_kafka import LocalKafka
from statelog_infra.topics import ensure_topics
from statelog_schemas.topics import KafkaSettings
from tests.support.kafka import NO_FSYNC, PARTITIONS, delete_topics
from tests.support.programs import free_port


@contextmanager
def broker():
    """The address of a broker, and a scratch folder. STATELOG_TEST_KAFKA names one that already runs."""
    with tempfile.TemporaryDirectory() as folder:
        if bootstrap := os.environ.get("STATELOG_TEST_KAFKA"):
            yield bootstrap, Path(folder)
            return
        with LocalKafka(Path(folder, "kafka"), free_port(), properties=NO_FSYNC) as local:
            yield local.bootstrap, Path(folder)


@contextmanager
def topics(bootstrap, load=()):
    settings = KafkaSettings(bootstrap, f"bench-{uuid.uuid4().hex[:8]}")
    ensure_topics(settings, PARTITIONS)
    try:
        send(Producer(settings.producer_config() | {"queue.buffering.max.messages": 0}), settings, load)
        yield settings
    finally:
        delete_topics(settings)


def send(producer, settings, load):
    for key, message in load:
        producer.produce(settings.mutations.name, message, key)
    assert producer.flush(300) == 0


def contend(installation, part, settings, folder, *arguments):
    """What contender.py measures of a release's sink or worker."""
    job = [part, settings.bootstrap, settings.prefix, str(folder / uuid.uuid4().hex), *arguments]
    return installation.run(Path(__file__).with_name("contender.py"), json.dumps(job))
