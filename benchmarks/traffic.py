"""What small requests cost the embedded server, beside the first release: python -m benchmarks.traffic

Each figure is the server's CPU time, until what it took is also in ClickHouse. Both releases get the same
requests from the same client, on a log that holds 2,000 other agents.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

import statelog
from benchmarks.loads import small
from tests.support.audited import counting
from tests.support.release import TODAY, installed_release

CLIENTS, POSTS_EACH, LONG_HISTORY = 16, 40, 20_000
OPENINGS = 200
TRICKLE_PER_SECOND, TRICKLE_SECONDS = 10, 20


def cpu_ms(server, work, count):
    """The server's CPU milliseconds for each of `count` things that `work` does."""

    def used():
        server.settle()
        return sum(psutil.Process(server.process.pid).cpu_times()[:4])

    time.sleep(3)  # The merges of what came before.
    before = used()
    work()
    return (used() - before) * 1000 / count


def posts(server, name, history):
    """Sixteen clients, each with its own agent, send patches with idempotency keys."""

    def post(agent_id, number):
        patch = [{"op": "replace", "path": "/n", "value": -number}]
        body = {"agent": agent_id, "patch": patch, "idempotency_key": f"key-{number}"}
        server.http.request("POST", "/v1/mutations", json=body)

    def client(agent_id):
        for number in range(1, POSTS_EACH + 1):
            post(agent_id, number)

    agents = [f"{name}-{number}" for number in range(CLIENTS)]
    for agent_id in agents:
        server.send(counting(agent_id, history).messages)
    while server.http.json("/v1/status")["parts"]["worker"]["lag"]:
        time.sleep(0.2)
    with ThreadPoolExecutor(CLIENTS) as pool:
        return cpu_ms(server, lambda: list(pool.map(client, agents)), CLIENTS * POSTS_EACH)


def openings(server):
    """What the SDK asks as it opens an agent."""

    def ask(name):
        for number in range(OPENINGS):
            with suppress(statelog.UnknownAgent):
                server.http.request(
                    "GET", "/v1/replay", params={"agent": f"{name}-{number}", "fresh": "true"}
                )

    figures = {"Opening a new agent": cpu_ms(server, lambda: ask("turns"), OPENINGS)}
    server.send([message for n in range(OPENINGS) for message in counting(f"turns-{n}", 20).messages])
    figures["A resume"] = cpu_ms(server, lambda: ask("turns"), OPENINGS)
    server.stop()
    server.start()
    figures["A resume, the first after a restart"] = cpu_ms(server, lambda: ask("turns"), OPENINGS)
    return figures


def trickle(server, folder):
    def write():
        began = time.monotonic()
        for number in range(1, TRICKLE_PER_SECOND * TRICKLE_SECONDS + 1):
            time.sleep(max(0, began + number / TRICKLE_PER_SECOND - time.monotonic()))
            agent.record({"n": number})
        assert log.flush()

    with statelog.Log(server.url, journal=folder / "journal") as log:
        agent = log.agent("trickle", initial={"n": 0})
        return cpu_ms(server, write, TRICKLE_SECONDS)


def measure(installation, folder):
    with installation.server(folder, quiet=True) as server:
        server.send([message for _, message in small(2000, 10)])
        return {
            "A second of one agent's ten records": trickle(server, folder),
            **openings(server),
            "A JSON post": posts(server, "short", 1),
            f"A JSON post, after {LONG_HISTORY:,} records": posts(server, "long", LONG_HISTORY),
        }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        then, now = (
            measure(each, Path(scratch, str(n))) for n, each in enumerate((installed_release(), TODAY))
        )
    for name, cost in now.items():
        print(f"{name}: {cost:.2f} ms, {cost / then[name]:.3f} x the first release's {then[name]:.1f} ms")
