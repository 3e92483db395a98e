"""The embedded server on a small file system of its own, which the test fills."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import statelog
from tests.support.programs import eventually, require
from tests.support.server import Server


@pytest.fixture
def cramped(tmp_path):
    """A server, and the path by which this process reaches its disk."""
    unshare = [require("unshare", install="util-linux"), "--map-root-user", "--mount"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("this kernel allows no user namespace, in which to mount a small disk")
    server = Server(tmp_path)
    server.data.mkdir()
    server.launcher = [*unshare, "sh", "-c", 'mount -t tmpfs -o size=96m none "$0" && exec "$@"', server.data]
    with server:
        yield server, Path(f"/proc/{server.process.pid}/root{server.data}")


@pytest.mark.parametrize("free", [1_500_000, 20_000_000])
def test_a_record_that_does_not_fit_is_never_acknowledged(cramped, tmp_path, free):
    (server, disk), state = cramped, {"text": os.urandom(2_000_000).hex()}
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - free))
    with statelog.Log(server.url, journal=tmp_path / "journal") as log:
        log.agent("large", initial=state)
        assert "No space left" in eventually(lambda: log.status().error)
        assert (server.ready(), log.status().pending) == (False, 1)
        (disk / "filler").unlink()
        assert log.flush(60)
    assert server.ready()
    assert statelog.History(server.url).state("large") == state
