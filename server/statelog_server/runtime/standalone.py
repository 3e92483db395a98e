"""A worker or a sink as a process of its own, with its health and metrics."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST

from statelog_infra.topics import ensure_topics, message_limits
from statelog_schemas.errors import SetupError
from statelog_schemas.garbage import collect_seldom
from statelog_schemas.topics import KafkaSettings
from statelog_server.runtime.folders import owned_folder
from statelog_server.runtime.metrics import render_metrics
from statelog_server.runtime.pipeline.supervisor import report_to_supervisor
from statelog_server.runtime.settings import StoreSettings
from statelog_server.runtime.starting import ProbeReply, answering, bind, once_available, until_interrupted


@dataclass(frozen=True)
class Service:
    kafka: KafkaSettings
    partitions: int | None
    replication: int | None
    data: Path
    metrics_host: str
    metrics_port: int | None


def run_process(
    service: Service, rules: Path | None, supervisor_fd: int | None, prices_file: Path | None
) -> int:
    from statelog_processors.kafka.security import credentials
    from statelog_processors.kafka.worker import WorkerStatus, run_worker
    from statelog_processors.rules.loader import RulesFile
    from statelog_processors.rules.prices_file import load_prices

    status, kafka = WorkerStatus(), service.kafka
    if supervisor_fd is not None:
        kafka = replace(
            kafka, options=report_to_supervisor(supervisor_fd, lambda: (status.ready, status.stats()))
        )
    # A mistake in the rules or the options should not wait for Kafka.
    RulesFile(rules)
    prices = load_prices(prices_file)
    credentials(kafka.options)

    def prepare() -> dict[str, int]:
        ensure_topics(kafka, service.partitions, service.replication)
        return message_limits(kafka)

    with (
        until_interrupted(),
        _probes(service, "worker", lambda: status.ready, status.stats),
        _worker_folder(service.data) as folder,
    ):
        return run_worker(kafka, rules, folder, status, limits=once_available(prepare), prices=prices)
    return 0


def run_sink(service: Service, store_settings: StoreSettings) -> None:
    from statelog_sinks.kafka_sink import BATCH_OBJECTS, KafkaSink

    stopping, sink = threading.Event(), None
    probes = _probes(service, "sink", lambda: bool(sink and sink.ready), lambda: sink.stats() if sink else {})
    with until_interrupted(), probes, ExitStack() as stack:
        if not store_settings.url:
            stack.enter_context(owned_folder(service.data))
        once_available(lambda: ensure_topics(service.kafka, service.partitions, service.replication))
        store = stack.enter_context(closing(once_available(lambda: store_settings.open(service.data))))
        sink = KafkaSink(service.kafka, store)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: stopping.set())
        collect_seldom(BATCH_OBJECTS)
        sink.run(stopping)


@contextmanager
def _worker_folder(data: Path) -> Iterator[Path]:
    """The first folder that no other worker holds, so that several can share one data folder."""
    with ExitStack() as stack:
        for number in count(1):
            folder = data / "workers" / str(number)
            try:
                stack.enter_context(owned_folder(folder))
            except SetupError:
                continue
            yield folder
            return


@contextmanager
def _probes(
    service: Service, part: str, ready: Callable[[], bool], stats: Callable[[], Mapping[str, float]]
) -> Iterator[None]:
    if service.metrics_port is None:
        yield
        return

    def reply(path: str) -> ProbeReply:
        if path == "/metrics":
            return 200, CONTENT_TYPE_LATEST, render_metrics(ready(), {part: stats()})
        if path == "/healthz":
            return (200, "text/plain", b"ready\n") if ready() else (503, "text/plain", b"not ready\n")
        return (200, "text/plain", b"alive\n") if path == "/livez" else (404, "text/plain", b"not found\n")

    with (
        bind(service.metrics_host, service.metrics_port, "--metrics-port") as listener,
        answering(listener, reply),
    ):
        yield
