"""Our fold and default rules on Quix Streams. benchmarks.worker runs this in an environment of its own.

Agents are kept in memory, as in our worker, so no state is ever decoded. If `durable`, each record puts
its agent into Quix's state, which is the only way that Quix offers. Otherwise nothing is saved at all.
"""

import json
import sys
import time

from quixstreams import Application

from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_processors.core.tracked_agent import encode_agent
from statelog_processors.rules.loader import load_rules
from statelog_schemas.garbage import collect_seldom
from statelog_schemas.limits import MESSAGE_BYTES_MAX
from statelog_schemas.record import decode_record

bootstrap, name, total, folder, durable = json.loads(sys.argv[1])
limits = {"message.max.bytes": MESSAGE_BYTES_MAX}
app = Application(
    bootstrap,
    consumer_group=f"{name}.quix-{durable}",
    auto_offset_reset="earliest",
    commit_interval=1.0,
    state_dir=folder,
    loglevel="ERROR",
    consumer_extra_config=limits,
    producer_extra_config=limits | {"compression.type": "lz4"},
)
stages, done, started = Stages(load_rules(None), NoTable()), 0, 0.0


def process(value, key, timestamp, headers, state=None):
    global done, started
    started = started or time.process_time()
    record, done = decode_record(value), done + 1
    stages.agents.process(record, done, timestamp * 1000)
    if state is not None:
        state.set_bytes("entry", encode_agent(stages.agents.live[record.agent_id]))
    if done % 1000 == 0:
        stages.take_alerts()
    if done == total:
        app.stop()


app.dataframe(app.topic(name, value_deserializer="bytes")).update(process, stateful=durable, metadata=True)
collect_seldom()
app.run()
print(total / (time.process_time() - started))
