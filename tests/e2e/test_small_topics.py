"""Records, snapshots, alerts and dead letters that are larger than their topics allow."""

import random
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

import statelog
from statelog_infra.admin import KafkaAdmin
from statelog_infra.dead_letters import dead_letters
from statelog_infra.reading import latest_snapshots
from statelog_infra.sender import Sender
from statelog_schemas.errors import UnreadableRecord
from statelog_schemas.messages.parts import encode_part, is_part, split
from statelog_schemas.snapshots import decode_snapshot
from statelog_schemas.state.jsontext import state_hash
from tests.support.chains import Chain
from tests.support.kafka import cap_topics
from tests.support.programs import eventually, free_port
from tests.support.server import Server, Service
from tests.support.workers import produce, read_topic

pytestmark = pytest.mark.kafka

# It dies as it hands its sixth part to the producer, once the broker has the first five.
DYING_AGENT = """
import os, random, signal, sys, statelog
from statelog_infra import sender

def new_producer(*arguments, make=sender.new_producer):
    producer, parts = make(*arguments), []
    class Dying:
        poll, purge = producer.poll, producer.purge
        def produce(self, topic, value, *rest, **more):
            parts.extend([1] * (len(value) > 500_000))
            if len(parts) == 6:
                producer.flush()
                os.kill(os.getpid(), signal.SIGKILL)
            producer.produce(topic, value, *rest, **more)
    return Dying()

sender.new_producer = new_producer
with statelog.Log(journal=sys.argv[1], kafka=sys.argv[2], kafka_prefix=sys.argv[3]) as log:
    agent = log.agent("killed", initial={}, resume="never")
    agent.record({"text": random.Random(1).randbytes(6_000_000).hex()})
    log.flush(60)
"""


def text(seed, megabytes):
    return random.Random(seed).randbytes(int(megabytes * 500_000)).hex()


@pytest.fixture
def small(kafka):
    cap_topics(kafka)
    return kafka


def test_a_12_mb_change_passes_with_each_part_killed_in_the_middle_of_it(small, tmp_path, clickhouse_server):
    def service(command, *options):
        port = free_port()
        common = ["--kafka", small.bootstrap, "--kafka-prefix", small.prefix, "--data", tmp_path / command]
        common += ["--kafka-option", "session.timeout.ms=6000", "--metrics-port", port]
        return Service(tmp_path, port, [command, *common, *options])

    def await_commits():
        for group in ("workers", "sink"):
            KafkaAdmin(small).wait_for(group, small.mutations, 120)

    store = ["--clickhouse", clickhouse_server.url, "--database", "small_topics"]
    states = {name: {"text": text(seed, 12)} for seed, name in enumerate(("killed", "halted", "by-http"), 1)}
    with ExitStack() as stack:
        server = Server(tmp_path, *store, "--no-worker", "--no-sink", kafka=small)
        parts = [stack.enter_context(each) for each in (server, service("process"), service("sink", *store))]
        route = [tmp_path / "journal", small.bootstrap, small.prefix]
        assert subprocess.run([sys.executable, "-c", DYING_AGENT, *route]).returncode == -signal.SIGKILL
        assert sum(is_part(each.value()) for each in read_topic(small, small.mutations)) == 5

        # The readers commit in the middle of a record, and die there.
        halted = Chain("halted", {}).add(states["halted"]).add(states["halted"], kind="end")
        pieces = [encode_part(part) for part in split(halted.messages[1], b"halted")]
        produce(small, [("halted", each) for each in (halted.messages[0], *pieces[:7])])
        await_commits()
        with statelog.Log(server.url, journal=tmp_path / "other") as by_http:
            ends = KafkaAdmin(small)
            agent = by_http.agent("by-http", initial={}, resume="never")
            assert by_http.flush(60)
            before = sum(end for _, end in ends.progress("sink", small.mutations).values())
            agent.record(states["by-http"])
            while sum(end for _, end in ends.progress("sink", small.mutations).values()) == before:
                pass
            for part in parts:
                part.kill()
            for part in parts:
                part.start(wait=False)
            agent.end()
            assert by_http.flush(120)
        produce(small, [("halted", each) for each in (*pieces[7:], halted.messages[2])])
        with statelog.Log(journal=route[0], kafka=small.bootstrap, kafka_prefix=small.prefix) as log:
            log.agent("killed").end()
            assert log.flush(60)

        await_commits()
        history = statelog.History(server.url)
        assert {name: history.state(name) for name in states} == states
        found = {name: (each.version, each.state_hash) for name, each in latest_snapshots(small).items()}
        assert found == {name: (2, state_hash(state)) for name, state in states.items()}

        # A new worker has only the changelog's parts to go on from.
        parts[1].kill()
        parts[1].start()
        halted.add(states["halted"] | {"n": 1}).add(states["halted"] | {"n": 1}, kind="end")
        produce(small, [("halted", each) for each in halted.messages[3:]])
        eventually(lambda: latest_snapshots(small)["halted"].state_hash == state_hash(halted.states[-1]))
        assert (history.verify().ok, history.alerts(), list(dead_letters(small))) == (True, [], [])
    with pytest.raises(UnreadableRecord, match="latest_snapshots"):
        decode_snapshot(
            next(each.value() for each in read_topic(small, small.snapshots) if is_part(each.value() or b""))
        )


def test_large_messages_of_every_topic_and_parts_that_never_complete(small, tmp_path):
    (rules := tmp_path / "rules.yml").write_text(
        "rules: [{alert: Spike, spike: {}}, {alert: No, invariant: 'false'}]"
    )
    with Server(tmp_path, "--rules", rules, kafka=small) as server:
        garbage, agent_type = random.Random(1).randbytes(3_000_000), text(2, 2.5)
        unfinished = [encode_part(part) for part in split(garbage[::-1], b"a", lifetime_ms=500)]
        produce(small, [("a", each) for each in unfinished[:2]])
        Sender(small).send(small.mutations, [(b"b", garbage)])
        server.send(Chain("typed", {}, agent_type=agent_type).messages)

        [alert] = eventually(statelog.History(server.url).alerts)
        assert alert.agent_type == agent_type
        eventually(lambda: len(list(dead_letters(small))) == 2)
        letters = {each.key: each for each in dead_letters(small)}
        assert letters[b"a"].reason == "Only 2 of a message's 4 parts arrived in time."
        assert letters[b"b"].value == garbage
        server.settle()
        assert server.ready() and "Restarting" not in server.output.read_text()


def test_a_sender_follows_a_limit_that_is_lowered_and_keeps_the_order(kafka):
    sender, large = Sender(kafka), random.Random(1).randbytes(2_000_000)
    sender.send(kafka.mutations, [(b"a", large)])
    cap_topics(kafka)
    sender.send(kafka.mutations, [(b"a", b"before"), (b"a", large), (b"a", b"after")])
    found = ["part" if is_part(each.value()) else each.value() for each in read_topic(kafka, kafka.mutations)]
    assert found == [large, b"before", "part", "part", "part", b"after"]
