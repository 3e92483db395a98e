"""The server that the demo runs against, as a process of its own."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from statelog.http import Http
from statelog_infra.ports import HOST, reserve_port
from statelog_schemas.errors import SetupError, Unavailable
from statelog_server.runtime.folders import owned_folder

MARKER = "made-by-statelog-demo"
# Long enough for the first start of a local Kafka, which downloads it.
START_SECONDS_MAX = 900


def free_port(preferred: int = 0) -> int:
    if preferred:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((HOST, preferred))
            return preferred
    return reserve_port()


def fresh_folder(folder: Path) -> None:
    """Empty an earlier demo's folder. Any other folder with files in it is refused."""
    if (folder / MARKER).exists():
        with owned_folder(folder):
            shutil.rmtree(folder)
    elif folder.exists() and any(folder.iterdir()):
        raise SetupError(f"{folder} holds files that are not a demo's: choose another folder with --data.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()


@contextlib.contextmanager
def running_server(folder: Path, port: int, options: list[str]) -> Iterator[subprocess.Popen[bytes]]:
    output = folder / "server.log"
    command = [sys.executable, "-m", "statelog_server", "serve", "--data", str(folder), "--port", str(port)]
    # Variables meant for a real deployment must not send the demo's records or alerts there.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STATELOG_")}
    with output.open("wb") as stream:
        server = subprocess.Popen(
            [*command, *options], stdout=stream, stderr=stream, env=environment, start_new_session=True
        )
    try:
        _wait_until_ready(server, Http(f"http://127.0.0.1:{port}"), output)
        yield server
    finally:
        server.terminate()
        server.wait()


def _wait_until_ready(server: subprocess.Popen[bytes], http: Http, output: Path) -> None:
    deadline = time.monotonic() + START_SECONDS_MAX
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(Unavailable):
            http.request("GET", "/healthz", timeout=5)
            return
        time.sleep(0.2)
    last_line = output.read_text(errors="replace").strip().rpartition("\n")[2]
    raise SetupError(f"The server did not start. {last_line.removeprefix('statelog: ')} (See {output}.)")
