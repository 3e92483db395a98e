"""How long writes and health checks wait while reads compute: python -m benchmarks.contention

An embedded server answers them first alone, and then beside 24 clients that annotate, verify and list an
agent of 20,000 versions without a pause.
"""

import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path

from statelog import Unavailable
from statelog.http import Http
from statelog_schemas.api.health import GetReady
from statelog_schemas.api.ingest import PostRecords
from statelog_schemas.api.integrity import GetVerify
from statelog_schemas.api.mutations import PostMutation
from statelog_schemas.api.reading import GetAnnotate, GetLog, GetReplay
from statelog_schemas.record.framing import join_batch
from tests.support.chains import Chain
from tests.support.programs import eventually
from tests.support.server import Server

READS = 8 * [GetAnnotate(agent="long"), GetVerify(agent="long"), GetLog(agent="long", limit=5000)]
TIMES = 20


def measure(title, http, numbers):
    requests = {
        "POST /v1/records": lambda: PostRecords(body=join_batch(Chain(f"a{next(numbers)}", {}).messages)),
        "POST /v1/mutations": lambda: PostMutation(agent="posted", state={"n": next(numbers)}),
        "GET /healthz": GetReady,
        "GET /v1/replay": lambda: GetReplay(agent="posted"),
    }
    print(title)
    for name, request in requests.items():
        waits = []
        for _ in range(TIMES):
            time.sleep(0.05)
            began = time.perf_counter()
            http.ask(request())
            waits.append(1000 * (time.perf_counter() - began))
        print(
            f"  {name:<20} median {statistics.median(waits):7,.0f} ms, slowest {max(waits):7,.0f} ms",
            flush=True,
        )


def keep_reading(url, request, done):
    http = Http(url, timeout_seconds=600)
    while not done.is_set():
        with suppress(Unavailable):
            http.ask_bytes(request)


def run(server):
    chain, numbers, done = Chain("long", {"n": 0}), count(), threading.Event()
    for number in range(1, 20_000):
        chain.add_logged({"n": number})
    server.send(chain.messages)
    eventually(lambda: not server.http.json("/v1/status")["parts"]["worker"]["lag"])
    measure("Alone", server.http, numbers)
    with ThreadPoolExecutor(len(READS)) as pool:
        for request in READS:
            pool.submit(keep_reading, server.url, request, done)
        try:
            measure(f"Beside {len(READS)} readers", server.http, numbers)
        finally:
            done.set()
            server.kill(children=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), quiet=True) as running:
        run(running)
