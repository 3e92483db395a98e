"""The Faust worker that `serve` keeps running, and the line between the two processes.

The server sends the Kafka options, which may hold passwords, as one JSON line over a socket. The
worker answers with a line of status a few times a second, and stops once nobody reads them.
"""

import contextlib
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from statelog_schemas.backoff import Backoff
from statelog_schemas.topics import KafkaSettings
from statelog_server.runtime.settings import Settings

logger = logging.getLogger(__name__)

REPORT_SECONDS = 0.25
# A worker that has stopped reporting is not ready after the first of these, and is replaced after the second.
READY_SILENCE_SECONDS_MAX = 15.0
SILENCE_SECONDS_MAX = 120.0
STOP_SECONDS_MAX = 35.0
ORPHAN_SECONDS_MAX = 5.0
RESTART_SECONDS_MAX = 30.0


class SupervisedWorker:
    def __init__(self, settings: Settings, kafka: KafkaSettings) -> None:
        self._ready_until = 0.0
        self.stats: Mapping[str, float] = {}
        self._options = dict(kafka.options)
        self._command = [
            *(sys.executable, "-m", "statelog_server", "process"),
            *("--kafka", kafka.bootstrap, "--kafka-prefix", kafka.prefix),
            *("--data", str(settings.data), "--log-format", settings.log_format),
            *(("--rules", str(settings.rules)) if settings.rules else ()),
            *(("--prices", str(settings.prices_file)) if settings.prices_file else ()),
        ]

    @property
    def ready(self) -> bool:
        return time.monotonic() < self._ready_until

    def run(self, stopping: threading.Event) -> None:
        backoff = Backoff(1.0, RESTART_SECONDS_MAX)
        while not stopping.is_set():
            started = time.monotonic()
            status = self._run_once(stopping)
            if time.monotonic() - started > RESTART_SECONDS_MAX:
                backoff.reset()
            pause_seconds = backoff.after_failure()
            if not stopping.is_set():
                logger.error(
                    "The worker ended with status %s. Restarting it in %.0f s.", status, pause_seconds
                )
            stopping.wait(pause_seconds)

    def _run_once(self, stopping: threading.Event) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            worker = subprocess.Popen(
                [*self._command, "--supervisor-fd", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if name != "STATELOG_METRICS_PORT"},
                # Ctrl-C reaches the server alone, which stops the worker before the broker.
                start_new_session=True,
            )
        ours.settimeout(SILENCE_SECONDS_MAX)
        with ours, ours.makefile() as reports:
            with contextlib.suppress(OSError):
                ours.sendall(json.dumps(self._options).encode() + b"\n")
                while not stopping.is_set() and (line := reports.readline()).endswith("\n"):
                    ready, self.stats = json.loads(line)
                    self._ready_until = time.monotonic() + READY_SILENCE_SECONDS_MAX if ready else 0.0
            self._ready_until = 0.0
            worker.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.wait(STOP_SECONDS_MAX)
        worker.kill()
        return worker.wait()


def report_to_supervisor(descriptor: int, status: Callable[[], Any]) -> dict[str, str]:
    """In the worker: start reporting, and return the Kafka options."""
    line = socket.socket(fileno=descriptor)
    options: dict[str, str] = json.loads(line.makefile().readline())

    def report() -> None:
        with contextlib.suppress(OSError):
            while True:
                line.sendall(json.dumps(status()).encode() + b"\n")
                time.sleep(REPORT_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)
        # The broker may have gone with the server, and a clean stop would wait for it.
        time.sleep(ORPHAN_SECONDS_MAX)
        os._exit(1)

    threading.Thread(target=report, name="supervisor", daemon=True).start()
    return options
