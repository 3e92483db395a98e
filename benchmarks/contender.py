"""Runs the sink or the worker of whichever release is installed, until it has read a full topic.

The benchmarks start this with today's interpreter and with the first release's. It prints the records per
CPU-second, without the time that the part takes to start, and the process's peak memory in bytes.
"""

import json
import os
import re
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from statelog_schemas.garbage import collect_seldom
from statelog_schemas.topics import KafkaSettings
from statelog_sinks.kafka_sink import BATCH_OBJECTS, KafkaSink, Store


def wait_for(condition, seconds=0.05):
    while not condition():
        time.sleep(seconds)


def peak_bytes():
    """getrusage() would count the memory of the parent too, which holds the whole load."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def sink(settings, folder, total):
    """ClickHouse runs in this process, so its time is counted."""
    with suppress(ImportError):
        from statelog_schemas.prices import listed_rates

        listed_rates("gpt-4o", "")  # Loads the price list, which a sink does once in its life.
    with Store.open(folder) as store:
        collect_seldom(BATCH_OBJECTS)
        running, stop, began = KafkaSink(settings, store), threading.Event(), time.process_time()
        (thread := threading.Thread(target=running.run, args=[stop])).start()
        wait_for(lambda: running.stats()["records"] >= total)
        rate = total / (time.process_time() - began)
        stop.set()
        thread.join()
        assert store.engine.rows("SELECT count() FROM mutations") == [[total]]
    return rate


def worker(settings, folder, total, per_record=False):
    """The time runs until the last checkpoint is committed."""
    try:
        from statelog_processors.kafka.worker import WorkerStatus, run_worker
    except ImportError:
        from statelog_processors.worker import WorkerStatus, run_worker

    # With a whole large fleet unsaved, a slow machine needs longer for it than a stopping worker allows.
    sys.modules[run_worker.__module__].LAST_CHECKPOINT_SECONDS_MAX = 600
    status, first = WorkerStatus(), {}

    def watch():
        wait_for(lambda: status.ready, 0.01)
        first.update(status.stats(), cpu_seconds=time.process_time())
        wait_for(lambda: status.stats()["records"] >= total)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
    assert run_worker(settings, None, folder, status, per_record=per_record) == 0
    return (total - first["records"]) / (time.process_time() - first["cpu_seconds"])


if __name__ == "__main__":
    part, bootstrap, prefix, folder, *arguments = json.loads(sys.argv[1])
    rate = {"sink": sink, "worker": worker}[part](KafkaSettings(bootstrap, prefix), Path(folder), *arguments)
    print(json.dumps([rate, peak_bytes()]))
