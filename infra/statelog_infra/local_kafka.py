"""A real Apache Kafka broker on loopback, in KRaft mode, that keeps its data in one folder."""

import base64
import contextlib
import os
import socket
import subprocess
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import psutil
from confluent_kafka import KafkaException
from filelock import FileLock, Timeout

from statelog_infra.clients import admin_client
from statelog_infra.java import find_java, kafka_jars
from statelog_infra.ports import HOST, reserve_port
from statelog_schemas.errors import SetupError
from statelog_schemas.limits import MESSAGE_BYTES_MAX, MIB
from statelog_schemas.topics import KafkaSettings

START_TIMEOUT_SECONDS = 180
STOP_TIMEOUT_SECONDS = 30
JVM_FLAGS = (
    # The quick compiler and the simplest collector start fastest and use the least memory.
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-XX:-UsePerfData",
    "-XX:+ExitOnOutOfMemoryError",
    "-Xms128m",
    "-Djava.net.preferIPv4Stack=true",
    "-Dlog4j2.level=WARN",
)
PROPERTIES: dict[str, str | int] = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT",
    # Relative, so the folder's name needs no escaping and the folder can move.
    "log.dirs": "data",
    "auto.create.topics.enable": "false",
    "message.max.bytes": MESSAGE_BYTES_MAX,
    # A lone broker has no replica to recover from after a power cut, so it syncs before it acknowledges.
    "log.flush.interval.messages": 1,
    "log.cleaner.dedupe.buffer.size": 16 * MIB,
    "offsets.topic.num.partitions": 4,
    "offsets.topic.replication.factor": 1,
    "transaction.state.log.replication.factor": 1,
    "transaction.state.log.min.isr": 1,
    "group.initial.rebalance.delay.ms": 0,
    "broker.heartbeat.interval.ms": 500,
}


class LocalKafka:
    """One broker, which stops when the process that started it ends, however that ends.

    `properties` are Kafka's own broker settings, and win over ours.
    """

    def __init__(
        self,
        folder: Path,
        port: int = 9092,
        *,
        properties: Mapping[str, str | int] | None = None,
        heap_mib: int = 1024,
        cluster_id: str | None = None,
    ) -> None:
        self.folder = Path(folder).resolve()
        self.port = port
        self.properties = dict(properties or {})
        self.heap_mib = heap_mib
        self.log_file = self.folder / "broker.log"
        self._cluster_id = cluster_id or new_cluster_id()
        self._controller_port = reserve_port()
        self._config_file = self.folder / "server.properties"
        self._pid_file = self.folder / "broker.pid"
        self._lock = FileLock(self.folder / "statelog.lock", thread_local=False)
        self._broker: subprocess.Popen[bytes] | None = None
        self._guard: subprocess.Popen[bytes] | None = None

    @property
    def bootstrap(self) -> str:
        return f"{HOST}:{self.port}"

    @property
    def pid(self) -> int | None:
        return self._broker.pid if self._broker else None

    @property
    def running(self) -> bool:
        return self._broker is not None and self._broker.poll() is None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self, wait: bool = True) -> None:
        """Start the broker, or restart one that died, and block until it serves. Raises SetupError."""
        if self.running:
            return
        self.stop()
        try:
            self._launch()
            if wait:
                self.wait_until_ready()
        except BaseException:
            self.kill()
            raise

    def wait_until_ready(self) -> None:
        admin = admin_client(KafkaSettings(self.bootstrap))
        deadline = time.monotonic() + START_TIMEOUT_SECONDS
        while self.running and time.monotonic() < deadline:
            with contextlib.suppress(KafkaException):
                brokers = admin.list_topics(timeout=1).brokers.values()
                if any(broker.port == self.port for broker in brokers):
                    return
            time.sleep(0.1)
        if self.running:
            raise SetupError(
                f"The local Kafka did not start within {START_TIMEOUT_SECONDS} seconds: see {self.log_file}."
            )
        raise self._failure("The local Kafka did not start")

    def stop(self) -> None:
        """Shut down cleanly, keeping the data."""
        if self._broker:
            self._broker.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._broker.wait(STOP_TIMEOUT_SECONDS)
        self.kill()

    def kill(self) -> None:
        """End the broker as a crash would."""
        for process in (self._broker, self._guard):
            if process:
                process.kill()
                process.communicate()
        if self._broker:
            self._pid_file.unlink(missing_ok=True)
        self._broker = self._guard = None
        self._lock.release()

    def _launch(self) -> None:
        java = [find_java(), *JVM_FLAGS, f"-Xmx{self.heap_mib}m", "-cp", str(kafka_jars() / "*")]
        self._claim_folder()
        self._end_orphan()
        _require_free(self.port)
        self._write_config()
        self.log_file.write_bytes(b"")
        if not (self.folder / "data" / "meta.properties").exists():
            self._format(java)
        with self.log_file.open("ab") as log:
            # A process group of its own keeps Ctrl-C from stopping the broker before its clients.
            self._broker = subprocess.Popen(
                [*java, "kafka.Kafka", str(self._config_file)],
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._pid_file.write_text(f"{self._broker.pid}\n")
        # The pipe closes when this process ends, even by kill -9. The shell then signals its own
        # process group, which holds only itself and the broker.
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "read line; kill -TERM 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=self._broker.pid,
        )

    def _claim_folder(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout:
            raise SetupError(
                f"Another local Kafka is using {self.folder}: stop it, or choose another data folder."
            ) from None
        except OSError as error:
            raise SetupError(
                f"Kafka cannot keep its data in {self.folder} ({error.strerror}): choose another data folder."
            ) from None

    def _end_orphan(self) -> None:
        """End the broker of a parent that was killed. It may still be shutting down."""
        with contextlib.suppress(FileNotFoundError, ValueError, psutil.Error):
            orphan = psutil.Process(int(self._pid_file.read_text()))
            # Process ids are reused, so only this command line proves that it is our broker.
            if orphan.cmdline()[-2:] != ["kafka.Kafka", str(self._config_file)]:
                return
            orphan.terminate()
            deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
            # In a container without an init, an orphan stays a zombie and wait() never returns.
            while orphan.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    orphan.kill()
                time.sleep(0.1)

    def _write_config(self) -> None:
        addresses = node_properties(1, self.port, [self._controller_port])
        properties = {**PROPERTIES, **addresses, **self.properties}
        self._config_file.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))

    def _format(self, java: list[str]) -> None:
        arguments = ["format", f"--cluster-id={self._cluster_id}", "--config", str(self._config_file)]
        with self.log_file.open("ab") as log:
            command = [*java, "kafka.tools.StorageTool", *arguments]
            if subprocess.run(command, cwd=self.folder, stdout=log, stderr=log).returncode:
                raise self._failure("Kafka could not prepare its folder")

    def _failure(self, what: str) -> SetupError:
        # Java indents the frames of a stack trace, and names the deepest cause last.
        lines = [line for line in self.log_file.read_text(errors="replace").splitlines() if line[:1].strip()]
        last_words = f", which ends with {lines[-1]!r}" if lines else ""
        return SetupError(f"{what}: see {self.log_file}{last_words}.")


def node_properties(node_id: int, port: int, controller_ports: list[int]) -> dict[str, str | int]:
    """The addresses of one node, counted from 1. A static quorum lets them change between starts."""
    voters = (f"{node}@{HOST}:{voter}" for node, voter in enumerate(controller_ports, start=1))
    return {
        "node.id": node_id,
        "listeners": f"PLAINTEXT://{HOST}:{port},CONTROLLER://{HOST}:{controller_ports[node_id - 1]}",
        "advertised.listeners": f"PLAINTEXT://{HOST}:{port}",
        "controller.quorum.voters": ",".join(voters),
    }


def new_cluster_id() -> str:
    return base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")


def free_ports(count: int) -> list[int]:
    """Ports that are free now. Unlike with reserve_port(), any program may be given them next."""
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def _require_free(port: int) -> None:
    if not 0 < port < 65536:
        raise SetupError(f"Kafka cannot listen on port {port}: choose one from 1 to 65535.")
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise SetupError(
            f"Kafka cannot listen on port {port} ({os.strerror(error.errno or 0).lower()}): "
            "stop the program that has it, or choose another port."
        ) from None
