"""The processes of one chaos run: agents, workers, sinks and the server, on a given cluster and store."""

import json
import subprocess
import sys
import uuid
from contextlib import ExitStack
from pathlib import Path

from statelog_infra.topics import ensure_topics
from statelog_schemas.topics import KafkaSettings
from tests.chaos import script
from tests.support.kafka import cap_topics, delete_topics
from tests.support.programs import eventually, free_port
from tests.support.receivers import Inbox
from tests.support.server import Server, Service

PARTITIONS = 6
AGENTS_EACH = 12
SESSION_SECONDS = 6
WEBHOOK_SECRET = "whsec_Y2hhb3MgcnVucyBzaWduIHdpdGggdGhpcyBrZXk="


class Agents:
    module, count = "tests.chaos.agents", AGENTS_EACH

    def __init__(self, folder, seed, name, route):
        self.ledger, self.output = folder / f"{name}.ledger", folder / f"{name}.log"
        self.names = names = [f"{name}-{number}" for number in range(self.count)]
        self.job = {"seed": seed, "names": names, "route": route}
        self.job |= {"journal": str(folder / name), "ledger": str(self.ledger)}

    def start(self):
        with self.output.open("a") as output:
            command = [sys.executable, "-m", self.module, json.dumps(self.job)]
            root = Path(__file__).parents[2]
            self.process = subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, stderr=output)
        assert self.process.stdout.readline(), self.output.read_text()

    def kill(self):
        self.process.kill()
        self.process.communicate()

    def stop(self):
        """Returns the words of each line of the ledger."""
        self.process.terminate()
        assert self.process.wait(240) == 0, self.output.read_text()
        return [line.split() for line in self.ledger.read_text().splitlines()]

    def finish(self):
        """Stop writing, and return the last version of each agent that a call returned from."""
        told = {}
        for name, version in self.stop():
            assert int(version) >= told.get(name, 0), f"{name} resumed at {version}, behind {told[name]}"
            told[name] = int(version)
        return told


class GuardedAgents(Agents):
    module, count = "tests.chaos.guarded", 4


class Stack(ExitStack):
    def __init__(self, folder, seed, cluster, clickhouse):
        super().__init__()
        self.folder, self.seed, self.cluster, self.clickhouse = folder, seed, cluster, clickhouse
        name = f"chaos_{uuid.uuid4().hex[:8]}"
        self.kafka = KafkaSettings(cluster.bootstrap, name)
        self.rules = folder / "rules.yml"
        self._store = ["--clickhouse", clickhouse.url, "--database", name]
        self.workers, self.sinks, self.agents, self.guarded = [], [], [], []
        # Services that a fault holds down, and the ends of those that stopped by themselves.
        self.held, self.exits = set(), []

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.rules.write_text(script.RULES)
        ensure_topics(self.kafka, PARTITIONS, 3)
        cap_topics(self.kafka)
        self.callback(delete_topics, self.kafka)
        self.pager = self.enter_context(Inbox())
        options = ["--no-worker", "--no-sink", "--clickhouse-reader", self.clickhouse.reader_url]
        options += ["--webhook", self.pager.url, "--webhook-secret", WEBHOOK_SECRET]
        self.server = self._launch(Server(self.folder, *self._store, *options, kafka=self.kafka))
        for _ in range(2):
            self.add_worker()
            self.sinks.append(self._service("sink", *self._store))
        self.wait_until_ready()
        direct = {"kafka": self.kafka.bootstrap, "kafka_prefix": self.kafka.prefix}
        for name, route in (("direct", direct), ("also-direct", direct), ("http", {"url": self.server.url})):
            self.agents.append(agents := Agents(self.folder, self.seed, name, route))
            agents.start()
            self.callback(agents.kill)
        http = {"url": self.server.url}
        for name, route in (("guarded-direct", direct | http), ("guarded-http", http)):
            self.guarded.append(agents := GuardedAgents(self.folder, self.seed, name, route))
            agents.start()
            self.callback(agents.kill)

    def add_worker(self):
        self.workers.append(self._service("process", "--rules", self.rules))

    def supervise(self):
        """Restart what has stopped by itself, as an orchestrator would."""
        for service in self._services():
            if service not in self.held and (status := service.process.poll()) is not None:
                self.exits.append(f"{service.output.name} with status {status}")
                service.start(wait=False)

    def wait_until_ready(self):
        def ready():
            self.supervise()
            return all(service.ready() for service in self._services())

        eventually(ready, timeout=240, ignoring=(RuntimeError,))

    def _services(self):
        return [self.server, *self.workers, *self.sinks]

    def _service(self, command, *options):
        port = free_port()
        common = ["--kafka", self.kafka.bootstrap, "--kafka-prefix", self.kafka.prefix]
        common += ["--kafka-option", f"session.timeout.ms={SESSION_SECONDS * 1000}"]
        common += ["--data", self.folder / f"{command}-{port}", "--metrics-port", port]
        return self._launch(Service(self.folder, port, [command, *common, *options]))

    def _launch(self, service):
        self.callback(service.kill)
        return service.start(wait=False)
