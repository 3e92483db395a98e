"""The sink, embedded mode and the delay of an alert: python -m benchmarks.pipeline [sink|embedded|delay]"""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median, quantiles

import statelog
from benchmarks import broker as loads
from benchmarks.broker import broker, topics
from statelog_schemas.garbage import collect_seldom
from statelog_schemas.record import decode_record
from statelog_schemas.record.framing import join_batch
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.kafka_sink import BATCH_OBJECTS, KafkaSink
from tests.chaos.stack import WEBHOOK_SECRET
from tests.support.receivers import Inbox
from tests.support.server import Server
from tests.support.workers import until

MUTATIONS_PER_SECOND = 2000
DELAY_SECONDS = 30
FAULT_EVERY = 199


def sink(bootstrap, folder):
    """The engine runs in this process, so its time is counted. The floor only decodes the same records."""
    with Store.open(folder / "store") as store:
        for name, load in (("small", loads.small(2000, 200)), ("real runs", loads.real(3))):
            with topics(bootstrap, load) as settings:
                collect_seldom(BATCH_OBJECTS)
                began = time.process_time()
                assert all(decode_record(message) for _, message in load)
                floor, began = len(load) / (time.process_time() - began), time.process_time()
                running, stop = KafkaSink(settings, store), threading.Event()
                (thread := threading.Thread(target=running.run, args=[stop])).start()
                until(lambda running=running, load=load: running.stats()["records"] >= len(load), 600)
                rate = len(load) / (time.process_time() - began)
                stop.set()
                thread.join()
            print(f"Sink, {name}: {rate:,.0f} records per CPU-second, {rate / floor:.2f} x decoding alone")


def embedded(_, folder):
    """Four clients post batches of 2,000. The time runs until the rules have seen the last record."""
    load = loads.small(2000, 100)
    shares = [[message for key, message in load if hash(key) % 4 == client] for client in range(4)]
    batches = [[join_batch(share[at : at + 2000]) for at in range(0, len(share), 2000)] for share in shares]
    with Server(folder / "embedded", quiet=True) as server, ThreadPoolExecutor(4) as pool:
        began = time.monotonic()
        list(
            pool.map(
                lambda own: [server.http.request("POST", "/v1/records", body=each) for each in own], batches
            )
        )
        until(lambda: server.http.json("/v1/status")["parts"]["worker"]["records"] >= len(load), 600)
        print(f"Embedded mode: {len(load) / (time.monotonic() - began):,.0f} records a second")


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
