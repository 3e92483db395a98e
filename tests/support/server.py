"""`statelog serve` as a real process, and the command line against it."""

import contextlib
import itertools
import os
import sys
import urllib.request

import psutil
import pytest

from statelog.http import Http
from statelog_schemas.record.framing import join_batch
from tests.support import forking
from tests.support.programs import eventually, free_port

STATELOG = [sys.executable, "-m", "statelog_server"]


def environment(**extra):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("STATELOG_")}
    return inherited | {"PYTHONFAULTHANDLER": "1"} | extra


def cli(*arguments, input=None, **variables):
    """Run a command to its end. Keywords are environment variables."""
    command = [*STATELOG, *map(str, arguments)]
    return forking.run(command, input=input, env=environment(**variables), timeout=240)


class Service:
    """A command that keeps running and answers /healthz on its port."""

    def __init__(self, folder, port, arguments, variables=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.arguments = [*map(str, arguments)]
        self.port, self.variables = port, variables or {}
        self.url = f"http://127.0.0.1:{port}"
        self.output = folder / f"{self.arguments[0]}-{port}.log"
        self.process, self.quiet, self.launcher, self.program = None, False, [], STATELOG
        # A restart has another hash seed than the run before, as it has outside the tests.
        self._templates = itertools.cycle((0, 1))

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill(children=True)
        if not self.quiet:
            print(self.output.read_text()[-5000:])

    def start(self, wait=True):
        with self.output.open("a") as output:
            command = [*self.launcher, *self.program, *self.arguments]
            self.process = forking.start(
                command,
                stdout=output,
                stderr=output,
                env=environment(**self.variables),
                template=next(self._templates),
            )
        if wait:
            eventually(self.ready, timeout=180)
        return self

    def ready(self):
        if self.process.poll() is not None:
            raise RuntimeError(
                f"{self.arguments[0]} ended with {self.process.poll()}:\n{self.output.read_text()}"
            )
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{self.url}/healthz", timeout=5):
            return True
        return False

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self):
        """Send SIGTERM and return the exit status."""
        self.process.terminate()
        return self.process.wait(120)

    def kill(self, children=False):
        if self.process and self.process.poll() is None:
            for victim in [self.process, *(self.children() if children else ())]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    victim.kill()
            self.process.wait()


class Server(Service):
    """`with Server(tmp_path, "--rules", path, kafka=settings) as server:`"""

    def __init__(self, folder, *options, kafka=None, token=None, quiet=False):
        port = free_port()
        self.data = folder / "data"
        self.kafka = kafka
        if kafka:
            options = (*options, "--kafka", kafka.bootstrap, "--kafka-prefix", kafka.prefix)
        super().__init__(folder, port, ["serve", "--data", self.data, "--port", port, *options])
        self.http, self.quiet = Http(self.url, token), quiet

    def send(self, messages):
        """Post records, and wait until they are in the store."""
        self.http.request("POST", "/v1/records", body=join_batch(messages))
        self.settle()

    def settle(self):
        """Wait until everything delivered so far is in the store."""
        self.http.request("POST", "/v1/sync", params={"timeout_seconds": 120}, timeout=150)

    def cli(self, *arguments, **keywords):
        return cli(*arguments, STATELOG_URL=self.url, **keywords)


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "server") as running:
        yield running


@pytest.fixture(params=["embedded", pytest.param("kafka", marks=pytest.mark.kafka)])
def mode(request):
    """Keywords for Server, for each of the two modes."""
    return {"kafka": request.getfixturevalue("kafka")} if request.param == "kafka" else {}


@pytest.fixture
def pipeline(tmp_path, mode):
    with Server(tmp_path / "server", **mode) as running:
        yield running


@pytest.fixture(scope="module")
def module_server(tmp_path_factory):
    """One embedded server for all tests of a file, which keep apart by their agents' ids."""
    with Server(tmp_path_factory.mktemp("server")) as running:
        yield running
