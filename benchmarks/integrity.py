"""Sealing, verification and erasure for a large fleet: python -m benchmarks.integrity [AGENTS]

The peer is the least that checking the same records takes: decoding and replaying them from memory.
"""

import resource
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from statelog_schemas.record import chain, decode_record
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import Tombstones
from tests.support.audited import audited, counting
from tests.support.stores import entries, put

RECORDS_PER_AGENT = 4
AGENTS_PER_BATCH = 5_000


@contextmanager
def timed(name):
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{name:<44}{cpu:8.2f} s CPU {wall:8.2f} s wall {peak_mb:6.0f} MB peak", flush=True)


def load(store, agents):
    """Store the fleet, and return the CPU seconds that the peer took for it."""
    peer = 0.0
    for start in range(0, agents, AGENTS_PER_BATCH):
        numbers = range(start, min(agents, start + AGENTS_PER_BATCH))
        chains = [
            counting(f"agent-{n}", RECORDS_PER_AGENT - 1, tags={"group": str(n % 100)}) for n in numbers
        ]
        began = time.thread_time()
        for each in chains:
            chain.replay(map(decode_record, each.messages))
        peer += time.thread_time() - began
        put(store, *chains)
    return peer


def main(agents=100_000):
    with (
        tempfile.TemporaryDirectory() as folder,
        Store.open(Path(folder, "clickhouse")) as store,
        audited(store, Path(folder)) as log,
    ):
        print(f"{agents:,} agents of {RECORDS_PER_AGENT} records. The peer: {load(store, agents):.2f} s CPU.")
        tombstones, batch = Tombstones(store), entries(counting("probe", 999))
        with timed("1,000 looks at empty tombstones"):
            for _ in range(1000):
                tombstones.filter_entries(batch)
        with timed("first seal"):
            log.seal()
        put(store, *(counting(f"late-{n}", 1) for n in range(100)))
        with timed("seal after 100 agents changed"):
            kept = {"seal": log.seal(), "key": log.public_key()}
        with timed("verify all, against a seal"):
            assert log.verify(**kept).ok
        with timed("verify one agent"):
            assert log.verify("agent-7").ok
        with timed("export one agent"):
            assert log.export("agent-7", Path(folder, "export")).ok
        with timed("erase 1% of the agents"):
            log.erase(tags={"group": "7"})


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
