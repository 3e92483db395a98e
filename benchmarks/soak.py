"""A worker's memory while agents come and go: python -m benchmarks.soak [MINUTES]

Each second 100 agents with 1 KB states begin, and write five records over four seconds. Nine in ten
then end, and the rest fall silent, so that they leave memory only after ten idle minutes.
"""

import sys
import time

import psutil
from confluent_kafka import Producer

from benchmarks.broker import broker, send, topics
from benchmarks.loads import agent
from statelog_schemas.times import now_us
from tests.support.workers import workers

AGENTS_PER_SECOND = 100
RECORDS = 5


def main(minutes="15"):
    with (
        broker() as (address, folder),
        topics(address) as settings,
        workers(settings, folder, quiet=True) as start,
    ):
        worker, producer = start().wait_ready(), Producer(settings.producer_config())
        began, living = time.monotonic(), []
        for second in range(int(minutes) * 60 + 1):
            born = [
                agent(f"{second}-{number}", RECORDS, now_us(), RECORDS * 1_000_000, {"notes": "x" * 900})
                for number in range(AGENTS_PER_SECOND)
            ]
            for chain in born[AGENTS_PER_SECOND // 10 :]:
                chain.add_logged(chain.head.state, kind="end", time_us=0)
            living = [chain for chain in (*living, *born) if chain.messages]
            send(producer, settings, [(chain.common["agent_id"], chain.messages.pop(0)) for chain in living])
            if second % 60 == 0:
                memory, status = psutil.Process(worker.process.pid).memory_info().rss, worker.status
                figures = f"{status['agents_in_memory']:,.0f} agents in memory, {status['records']:,} records"
                print(f"Minute {second // 60:2}: {memory / 1e6:,.0f} MB, {figures}", flush=True)
            time.sleep(max(0, began + second + 1 - time.monotonic()))


if __name__ == "__main__":
    main(*sys.argv[1:])
