import json

import pytest
from confluent_kafka import Producer

from statelog_infra.reading import latest_snapshots
from statelog_schemas.messages.dead_letters import DeadLetter, encode_dead_letter
from tests.support.audited import counting
from tests.support.programs import free_port
from tests.support.server import cli
from tests.support.workers import produce, read_topic, until, workers


def faults(*arguments):
    done = cli("doctor", "--json", *arguments)
    found = {each["check"]: each["detail"] for each in json.loads(done.stdout) if not each["ok"]}
    assert done.returncode == bool(found)
    return found


def test_doctor_on_a_server(module_server):
    assert faults("--url", module_server.url) == {}
    assert "statelog serve" in faults("--url", f"http://127.0.0.1:{free_port()}")["server"]


@pytest.mark.kafka
def test_doctor_names_missing_topics_migrations_and_lag(kafka, clickhouse_server):
    produce(kafka, [("a", message) for message in counting("a", 2).messages])
    found = faults("--kafka", kafka.bootstrap, "--kafka-prefix", kafka.prefix, "--lag-max", 2)
    assert found == {
        f"{part} lag": f"3 records behind: check that a {part} runs, or add one."
        for part in ("worker", "sink")
    }
    store = ["--clickhouse", clickhouse_server.url, "--database", "default"]
    found = faults("--kafka", kafka.bootstrap, "--kafka-prefix", "absent", *store)
    assert ("does not exist" in found["topics"], "0001_log" in found["migrations"]) == (True, True)


@pytest.mark.kafka
def test_dead_letters_are_listed_and_those_that_can_be_read_are_replayed(kafka, tmp_path):
    first, second = counting("a", 1).messages
    route = ["--kafka", kafka.bootstrap, "--kafka-prefix", kafka.prefix]
    with workers(kafka, tmp_path) as start:
        start()
        produce(kafka, [("a", first), ("a", b"\x1b[2Jnot Avro")])
        until(lambda: read_topic(kafka, kafka.dead_letters))
        # As a worker of an older release would have left it.
        letter = DeadLetter(kafka.mutations.name, 0, 99, 0, "The schema is unknown.", b"a", second)
        producer = Producer(kafka.producer_config())
        for _ in range(2):
            producer.produce(kafka.dead_letters.name, encode_dead_letter(letter))
        producer.flush()
        listed = cli("dead-letters", *route).stdout
        assert (listed.count("schema is unknown"), "]@1" in listed, "neither an Avro" in listed) == (
            1,
            True,
            True,
        )
        replayed = cli("dead-letters", *route, "--replay")
        assert (replayed.stdout, replayed.returncode) == ("Replayed 1.\n", 1)
        until(lambda: [each.version for each in latest_snapshots(kafka).values()] == [1])
