"""The sink, embedded mode and the delay of an alert: python -m benchmarks.pipeline [sink|embedded|delay]"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median, quantiles

import psutil

import statelog
from benchmarks import loads
from benchmarks.broker import broker, contend, topics
from statelog_schemas.record.framing import join_batch
from tests.chaos.stack import WEBHOOK_SECRET
from tests.support.receivers import Inbox
from tests.support.release import TODAY, installed_release
from tests.support.server import Server
from tests.support.workers import until

MUTATIONS_PER_SECOND = 2000
DELAY_SECONDS = 30
FAULT_EVERY = 199
# Longer than the server waits before it saves its rules' memory, or indexes new records.
IDLE_SECONDS = 11


def sink(bootstrap, folder):
    for load in loads.compared():
        rates = []
        for installation in (installed_release(), TODAY):
            with topics(bootstrap, load) as settings:
                rates.append(contend(installation, "sink", settings, folder, len(load))[0])
        then, now = rates
        print(f"  Sink: {now:,.0f} records per CPU-second, {now / then:.2f} x release 0.1's {then:,.0f}")


def embedded(_, folder):
    for number, load in enumerate(loads.compared()):
        (then, _), (now, rate) = (
            _posted(each, folder / f"embedded-{number}-{name}", load)
            for name, each in (("then", installed_release()), ("now", TODAY))
        )
        print(f"  Embedded: {now:,.0f} µs of CPU a record, {now / then:.2f} x release 0.1's {then:,.0f}.")
        print(f"  It takes {rate:,.0f} records a second, from HTTP to the rules.", flush=True)


def _posted(installation, folder, load):
    """Four clients post batches of 500. Returns the server's CPU µs for each record, and records a second.

    The CPU time runs until the server is idle again, so it includes merges and the index for searches.
    """
    shares = [[message for key, message in load if hash(key) % 4 == client] for client in range(4)]
    batches = [[join_batch(share[at : at + 500]) for at in range(0, len(share), 500)] for share in shares]
    with installation.server(folder, quiet=True) as server, ThreadPoolExecutor(4) as pool:

        def post(bodies):
            for body in bodies:
                server.http.request("POST", "/v1/records", body=body, timeout=120)

        before, began = _cpu_seconds_once_idle(server), time.monotonic()
        list(pool.map(post, batches))
        while server.http.json("/v1/status")["parts"]["worker"]["records"] < len(load):
            time.sleep(0.5)
        rate = len(load) / (time.monotonic() - began)
        server.settle()
        return (_cpu_seconds_once_idle(server) - before) * 1e6 / len(load), rate


def _cpu_seconds_once_idle(server):
    process, readings = psutil.Process(server.process.pid), []
    while len(readings) <= IDLE_SECONDS or readings[-1] - readings[-1 - IDLE_SECONDS] > IDLE_SECONDS / 10:
        time.sleep(1)
        readings.append(sum(process.cpu_times()[:4]))
    return readings[-1 - IDLE_SECONDS]


def delay(bootstrap, folder):
    """From the call of mutate() to the webhook's arrival, with every part on this machine."""
    (rules := folder / "rules.yml").write_text(
        "rules: [{alert: Risk, invariant: state.risk <= 1.0}, {alert: Spike, spike: {}},"
        " {alert: LargeDelta, large_delta: {}}, {alert: Loop, loop: {}}]"
    )
    with topics(bootstrap) as settings:
        for name, kafka in (("embedded", None), ("Kafka", settings)):
            route = {"kafka": bootstrap, "kafka_prefix": settings.prefix} if kafka else {}
            with Inbox() as inbox:
                options = ["--rules", rules, "--webhook", inbox.url, "--webhook-secret", WEBHOOK_SECRET]
                with (
                    Server(folder / name, *options, kafka=kafka, quiet=True) as server,
                    statelog.Log(server.url, journal=folder / name / "journal", **route) as log,
                ):
                    called, rate = _mutate(log)
                    until(lambda inbox=inbox, called=called: called.keys() <= _arrivals(inbox).keys())
            delays = [_arrivals(inbox)[key] - moment for key, moment in called.items()]
            figures = f"median {median(delays):.2f} s, p99 {quantiles(delays, n=100)[98]:.2f} s"
            print(
                f"Delay, {name}, {rate:,.0f} mutations a second, {len(delays)} alerts: {figures}", flush=True
            )


def _mutate(log):
    agents = [
        log.agent(f"a{number}", initial={"risk": 0.0, "n": 0}, resume="never") for number in range(1000)
    ]
    assert log.flush(60)
    called, began = {}, time.monotonic()
    for number in range(MUTATIONS_PER_SECOND * DELAY_SECONDS):
        if number % 20 == 0:
            time.sleep(max(0, began + number / MUTATIONS_PER_SECOND - time.monotonic()))
        agent, faulty = agents[number % len(agents)], number % FAULT_EVERY == 0
        if faulty:
            called[agent.id, agent.version + 1] = time.monotonic()
        with agent.mutate("stepped") as state:
            state.update(n=number + 1, risk=2.0 if faulty else 0.5)
    return called, MUTATIONS_PER_SECOND * DELAY_SECONDS / (time.monotonic() - began)


def _arrivals(inbox):
    found = {}
    for request in reversed(inbox.accepted):
        found |= {
            (each["agent_id"], each["version"]): request.arrived for each in request.json["data"]["alerts"]
        }
    return found


if __name__ == "__main__":
    with broker() as (address, scratch):
        for part in sys.argv[1:] or ("sink", "embedded", "delay"):
            {"sink": sink, "embedded": embedded, "delay": delay}[part](address, scratch)
