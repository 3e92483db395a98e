"""A broker for the benchmarks, and the loads that they put on it."""

import json
import os
import random
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

from confluent_kafka import Producer

from benchmarks.fleet_load import agent, interleaved
from statelog_infra.local_kafka import LocalKafka
from statelog_infra.topics import ensure_topics
from statelog_schemas.times import now_us
from statelog_schemas.topics import KafkaSettings
from tests.support import shared
from tests.support.kafka import NO_FSYNC, PARTITIONS, delete_topics
from tests.support.programs import free_port
from tests.support.runs import chain_of

SPAN_US = 50_000_000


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


def keyed(chains):
    """Each agent's id and message, in order of time. Only these are kept, to spare memory."""
    timed = [
        (record.time_us, record.agent_id, message)
        for each in chains
        for record, message in interleaved([each])
    ]
    return [(key, message) for _, key, message in sorted(timed, key=lambda each: each[0])]


def small(agents, records, padding=0, prefix="agent"):
    def extra(number):
        return {"notes": random.Random(number).randbytes(padding // 2).hex()} if padding else {}

    start_us = now_us() - SPAN_US
    return keyed(agent(f"{prefix}-{n}", records, start_us, SPAN_US, extra(n)) for n in range(agents))


def large(agents, records):
    """The same changes, in agents that each also hold the 1 MB document."""
    document, start_us = json.loads(shared.data("large_state.json").read_bytes()), now_us() - SPAN_US
    return keyed(agent(f"large-{n}", records, start_us, SPAN_US, document) for n in range(agents))


def real(copies):
    runs, start_us = list(shared.recorded_runs().runs()), now_us() - SPAN_US
    named = ({**run, "run": f"{run['run']}#{copy}"} for copy in range(copies) for run in runs)
    return keyed(chain_of(run, start_us=start_us, step_us=300_000) for run in named)
