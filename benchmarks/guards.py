"""How fast an order or a verdict reaches an agent, and what a guard costs: python -m benchmarks.guards

Another process writes 2,000 mutations a second all the while. Each delay is set beside a bare request to
the same server under the same load.
"""

import multiprocessing
import time
from contextlib import contextmanager, suppress
from itertools import count
from statistics import median, quantiles

import statelog
from benchmarks.broker import broker, topics
from benchmarks.pipeline import MUTATIONS_PER_SECOND
from tests.support.server import Server

RULES = """\
rules:
  - {alert: Risk, invariant: state.risk <= 1.0, action: pause, action_limit: none}
  - {alert: BigPayout, call: "call.name != 'payout' || call.input.amount <= 500", action: deny}
"""
SAMPLES = 200
REPEATS = 20_000


def _write_steadily(url, route, journal, written, stop):
    with statelog.Log(url, journal=journal, **route) as log:
        agents = [log.agent(f"busy-{n}", initial={"risk": 0.0, "n": 0}, resume="never") for n in range(1000)]
        assert log.flush(60)
        began = time.monotonic()
        for number in count(1):
            with agents[number % len(agents)].mutate("stepped") as state:
                state["n"] = number
            if number % 20 == 0:
                written.value = number
                if stop.wait(max(0, began + number / MUTATIONS_PER_SECOND - time.monotonic())):
                    return


@contextmanager
def _load(url, route, journal):
    """Yields a function that gives the rate so far."""
    spawning = multiprocessing.get_context("spawn")
    written, stop = spawning.Value("q", 0), spawning.Event()
    (writer := spawning.Process(target=_write_steadily, args=(url, route, journal, written, stop))).start()
    try:
        while written.value < 2 * MUTATIONS_PER_SECOND and writer.is_alive():
            time.sleep(0.1)
        first, began = written.value, time.monotonic()
        yield lambda: (written.value - first) / (time.monotonic() - began)
    finally:
        stop.set()
        writer.join()


def _timed(job):
    """Milliseconds for each sample. The pauses keep one sample from finding the way cleared by the last."""
    found = []
    for number in range(SAMPLES):
        time.sleep(0.03 + number % 7 / 100)
        began = time.perf_counter()
        job(number)
        found.append(1000 * (time.perf_counter() - began))
    return found


def delays(name, server, route, folder):
    with statelog.Log(server.url, journal=folder / "guarded", **route) as log:
        agents = [log.agent(f"guarded-{n}", initial={"risk": 0.0}, resume="never") for n in range(SAMPLES)]
        assert log.flush(60)
        assert not any(each.guard() for each in agents)

        def judged(number):
            agents[number].guard(statelog.Cause("tool_call", "payout", input={"amount": 1}), wait=True)

        def paused(number):
            agents[number].record({"risk": 2.0})
            with suppress(statelog.Paused):
                while not agents[number].guard(timeout=0):
                    time.sleep(0.002)

        with _load(server.url, route, folder / "busy") as rate:
            bare = median(_timed(lambda _: server.http.request("GET", "/livez")))
            found = {"a verdict": _timed(judged), "a pause": _timed(paused)}
            print(f"{name}, beside {rate():,.0f} mutations a second. A bare request takes {bare:.1f} ms.")
    for what, each in found.items():
        middle, worst = median(each), quantiles(each, n=100)[98]
        print(f"  {what}: median {middle:.0f} ms ({middle / bare:.0f} x), p99 {worst:.0f} ms", flush=True)


def cost(server, folder):
    with statelog.Log(server.url, journal=folder / "cost") as log:
        agent = log.agent("cost", initial={"risk": 0.0, "n": 0}, resume="never")
        agent.guard()
        began = time.thread_time()
        for number in range(REPEATS):
            with agent.mutate("stepped") as state:
                state["n"] = number
        between = time.thread_time()
        for _ in range(REPEATS):
            agent.guard()
        mutating, guarding = between - began, time.thread_time() - between
    print(f"A plain guard: {guarding / REPEATS * 1e6:.2f} us, 1/{mutating / guarding:.0f} of a mutate()")


if __name__ == "__main__":
    with broker() as (bootstrap, scratch), topics(bootstrap) as settings:
        (rules := scratch / "rules.yml").write_text(RULES)
        direct = {"kafka": bootstrap, "kafka_prefix": settings.prefix}
        for mode, kafka, way in (("Embedded", None, {}), ("Kafka", settings, direct)):
            with Server(scratch / mode, "--rules", rules, kafka=kafka, quiet=True) as running:
                delays(mode, running, way, scratch / mode)
                if kafka is None:
                    cost(running, scratch)
