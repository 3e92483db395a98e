"""A worker or a sink as a process of its own, with its health and metrics."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST

from statelog_infra.topics import ensure_topics
from statelog_schemas.errors import SetupError
from statelog_schemas.garbage import collect_seldom
from statelog_schemas.topics import KafkaSettings
from statelog_server.runtime.folders import owned_folder
from statelog_server.runtime.metrics import render_metrics
from statelog_server.runtime.pipeline.supervisor import report_to_supervisor
from statelog_server.runtime.settings import StoreSettings


@dataclass(frozen=True)
class Service:
    kafka: KafkaSettings
    partitions: int | None
    replication: int | None
    data: Path
    metrics_host: str
    metrics_port: int | None


def run_process(service: Service, rules: Path | None, supervisor_fd: int | None) -> int:
    from statelog_processors.kafka.worker import WorkerStatus, run_worker

    status, kafka = WorkerStatus(), service.kafka
    if supervisor_fd is not None:
        kafka = replace(
            kafka, options=report_to_supervisor(supervisor_fd, lambda: (status.ready, status.stats()))
        )
    with (
        _probes(service, "worker", lambda: status.ready, status.stats),
        _worker_folder(service.data) as folder,
    ):
        ensure_topics(kafka, service.partitions, service.replication)
        return run_worker(kafka, rules, folder, status)


def run_sink(service: Service, store_settings: StoreSettings) -> None:
    from statelog_sinks.kafka_sink import BATCH_OBJECTS, KafkaSink

    stopping = threading.Event()
    with ExitStack() as stack:
        if not store_settings.url:
            stack.enter_context(owned_folder(service.data))
        ensure_topics(service.kafka, service.partitions, service.replication)
        sink = KafkaSink(service.kafka, stack.enter_context(closing(store_settings.open(service.data))))
        stack.enter_context(_probes(service, "sink", lambda: sink.ready, sink.stats))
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

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path == "/metrics":
                self._answer(200, render_metrics(ready(), {part: stats()}), CONTENT_TYPE_LATEST)
            elif self.path == "/healthz":
                self._answer(*((200, b"ready\n") if ready() else (503, b"not ready\n")))
            else:
                self._answer(*((200, b"alive\n") if self.path == "/livez" else (404, b"not found\n")))

        def _answer(self, status: int, body: bytes, media_type: str = "text/plain") -> None:
            self.send_response(status)
            self.send_header("Content-Type", media_type)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: object) -> None:
            """A probe every few seconds is not worth a line."""

    try:
        server = ThreadingHTTPServer((service.metrics_host, service.metrics_port), Handler)
    except OSError as error:
        raise SetupError(
            f"Cannot listen on port {service.metrics_port} ({error.strerror}): "
            "choose another with --metrics-port."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, name="probes", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()
