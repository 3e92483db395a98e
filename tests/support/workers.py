"""Faust workers as processes, and plain Kafka clients to feed and read them.

Run as a module, it is the worker. It writes its status to a file, which `Worker.status` reads.
"""

import gc
import json
import logging
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import closing, contextmanager
from functools import cache
from pathlib import Path

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from statelog_schemas.topics import KafkaSettings

ROOT = Path(__file__).resolve().parents[2]
# The least that a broker allows, so that a killed worker is soon replaced.
SESSION = {"session.timeout.ms": "6000"}


class Worker:
    def __init__(self, settings, folder, rules=None, per_record=False):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        (folder / "status.json").unlink(missing_ok=True)
        options = {**SESSION, **settings.options}
        job = [settings.bootstrap, settings.prefix, options, str(folder), rules and str(rules), per_record]
        with (folder / "log").open("w") as log:
            command = [sys.executable, "-m", "tests.support.workers", json.dumps(job)]
            self.process = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def status(self):
        assert self.process.poll() is None, self.log
        path = self.folder / "status.json"
        return json.loads(path.read_text()) if path.exists() else {"ready": False}

    def wait_ready(self, partitions=None):
        until(lambda: (now := self.status)["ready"] and partitions in (None, now["partitions"]))
        return self

    def rejoin(self):
        """Start a rebalance at this very moment, which no other member could time so closely."""
        self.process.send_signal(signal.SIGUSR1)

    def pause(self):
        """Have Faust fetch nothing more, while heartbeats and commits go on."""
        self.process.send_signal(signal.SIGUSR2)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def workers(settings, folder, quiet=False):
    """A function that starts a worker by name. Those left running are killed."""
    started = []

    def start(name="a", **options):
        started.append(Worker(settings, folder / name, **options))
        return started[-1]

    try:
        yield start
    finally:
        for worker in started:
            worker.kill()
            if not quiet:
                print(f"--- {worker.folder.name}\n{worker.log}")


def until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.1)
    return result


def produce(settings, pairs):
    """Send each (agent id, message) to the mutation topic."""
    producer = Producer(settings.producer_config() | {"enable.idempotence": False, "max.in.flight": 1})
    for key, message in pairs:
        producer.produce(settings.mutations.name, message, key)
    assert producer.flush(60) == 0


def read_topic(settings, topic):
    """Every message that the topic now holds."""
    with closing(
        Consumer(settings.consumer_config(uuid.uuid4().hex) | {"enable.partition.eof": True})
    ) as consumer:
        left = set(consumer.list_topics(topic.name, timeout=60).topics[topic.name].partitions)
        consumer.assign([TopicPartition(topic.name, number, OFFSET_BEGINNING) for number in left])
        messages = []
        while left:
            for message in consumer.consume(1000, 0.05):
                if message.error():
                    left.discard(message.partition())
                else:
                    messages.append(message)
        return messages


@cache
def _consumer():
    """Faust's, which holds aiokafka's."""
    from faust.transport.drivers.aiokafka import Consumer

    gc.unfreeze()
    return next(each for each in gc.get_objects() if type(each) is Consumer)


def _rejoin(*_):
    thread = _consumer()._thread
    thread.thread_loop.call_soon_threadsafe(thread._consumer._coordinator.request_rejoin)


def _pause(*_):
    consumer = _consumer()
    consumer.loop.call_soon_threadsafe(consumer.pause_partitions, consumer.assignment())


def _main():
    from statelog_processors.kafka.worker import WorkerStatus, run_worker

    bootstrap, prefix, options, folder, rules, per_record = json.loads(sys.argv[1])
    folder, status = Path(folder), WorkerStatus()

    def report(draft):
        now = {"ready": status.ready, "cpu_seconds": time.process_time(), **status.stats()}
        (folder / draft).write_text(json.dumps(now))
        (folder / draft).replace(folder / "status.json")

    def keep_reporting():
        while True:
            report("status.new")
            time.sleep(0.1)

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(name)s %(message)s")
    threading.Thread(target=keep_reporting, daemon=True).start()
    signal.signal(signal.SIGUSR1, _rejoin)
    signal.signal(signal.SIGUSR2, _pause)
    settings = KafkaSettings(bootstrap, prefix, options)
    outcome = run_worker(settings, rules and Path(rules), folder, status, per_record=per_record)
    report("status.last")
    sys.exit(outcome)


if __name__ == "__main__":
    _main()
