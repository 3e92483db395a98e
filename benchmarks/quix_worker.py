"""Our fold and default rules on Quix Streams. benchmarks.worker runs this in an environment of its own.

Quix's own state would encode an agent at every record. A sink is its cheapest way to do what our worker
does: keep the agents in memory, and at each checkpoint send the alerts and the agents that changed, before
the offsets are committed. It is spared two of our worker's jobs, which are to keep a local table of
the agents and to pass the facts for fleet-wide rules through a topic.
"""

import json
import sys
import time

from confluent_kafka import Producer
from quixstreams import Application
from quixstreams.sinks import BaseSink

from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_processors.rules.loader import load_rules
from statelog_schemas.garbage import collect_seldom
from statelog_schemas.limits import MESSAGE_BYTES_MAX
from statelog_schemas.messages.alerts import encode_alert
from statelog_schemas.record import decode_record
from statelog_schemas.times import now_us
from statelog_schemas.topics import KafkaSettings

# The longest that our worker waits between checkpoints. Longer is cheaper, so this favours Quix.
CHECKPOINT_SECONDS = 8.0
LIMITS = {"message.max.bytes": MESSAGE_BYTES_MAX}


class FoldingSink(BaseSink):
    def __init__(self, settings, total, durable, stop):
        super().__init__()
        self.settings, self.total, self.durable, self.stop = settings, total, durable, stop
        self.stages = Stages(load_rules(None), NoTable())
        self.producer = Producer(
            LIMITS | {"bootstrap.servers": settings.bootstrap, "compression.type": "lz4", "acks": "all"}
        )
        self.done, self.started = 0, 0.0

    def add(self, value, key, timestamp, headers, topic, partition, offset):
        self.started = self.started or time.process_time()
        self.done += 1
        self.stages.agents.process(decode_record(value), self.done, timestamp * 1000)
        if self.done % 1000 == 0:
            self.send_alerts()
        if self.done == self.total:
            self.stop()

    def send_alerts(self):
        for alert in self.stages.take_alerts():
            self.producer.produce(self.settings.alerts.name, encode_alert(alert), alert.id)

    def flush(self):
        self.send_alerts()
        changelogs = self.settings.snapshots.name, self.settings.groups.name
        for stage in self.stages.both if self.durable else ():
            keys, _ = stage.plan(now_us(), everything=self.done == self.total)
            for row in (row for key in keys for row in stage.take_rows(key, now_us())):
                self.producer.produce(changelogs[row.space], row.value, row.key)
        assert self.producer.flush(300) == 0


def main(bootstrap, prefix, total, folder, durable):
    settings = KafkaSettings(bootstrap, prefix)
    app = Application(
        bootstrap,
        consumer_group=f"{prefix}.quix",
        auto_offset_reset="earliest",
        commit_interval=CHECKPOINT_SECONDS,
        state_dir=folder,
        loglevel="ERROR",
        consumer_extra_config=LIMITS,
    )
    sink = FoldingSink(settings, total, durable, app.stop)
    app.dataframe(app.topic(settings.mutations.name, value_deserializer="bytes")).sink(sink)
    collect_seldom()
    app.run()
    print(total / (time.process_time() - sink.started))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
