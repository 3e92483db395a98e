"""The first release, installed from this repository's history with the versions that it locked.

Tests run it as a separate program, to show that its users' code and data still work.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock
from platformdirs import user_cache_path

from tests.support.programs import missing, require
from tests.support.server import Server, environment

COMMIT = "5f26847"
ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--system-certs", "--quiet"]


class Installation:
    """One interpreter, and the statelog that it imports."""

    def __init__(self, python):
        # Without -I, the current folder and PYTHONPATH could put today's code in the place of a release's.
        self.python = [str(python), "-I"]

    def run(self, script, *arguments):
        """Run a script that prints JSON, and return the value."""
        command = [*self.python, *map(str, (script, *arguments))]
        done = subprocess.run(command, env=environment(), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)

    def cli(self, *arguments):
        command = [*self.python, "-m", "statelog_server", *map(str, arguments)]
        return subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=240)

    def server(self, folder, *options, **keywords):
        server = Server(folder, *options, **keywords)
        server.program = [*self.python, "-m", "statelog_server"]
        return server


TODAY = Installation(sys.executable)


def installed_release():
    """Installs it on first use, into the user's cache folder."""
    require("git", install="git")
    if subprocess.run(["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"], cwd=ROOT, check=False).returncode:
        missing(f"commit {COMMIT} is not in this checkout: fetch the whole history")
    cache = user_cache_path("statelog", ensure_exists=True)
    folder = cache / f"release-{COMMIT}-{sys.implementation.cache_tag}"
    with FileLock(cache / "release.lock"):
        if not ((folder / "complete").exists() and (folder / "bin/python").exists()):
            _install(folder)
    return Installation(folder / "bin/python")


def _install(folder):
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as source:
        archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, capture_output=True, check=True)
        subprocess.run(["tar", "-x"], input=archive.stdout, cwd=source, check=True)
        subprocess.run([*UV, "venv", "--python", sys.executable, folder], check=True)
        options = ["--python", folder / "bin/python", "--constraint", "requirements.lock"]
        subprocess.run([*UV, "pip", "install", *options, ".[server,langgraph]"], cwd=source, check=True)
    (folder / "complete").touch()


@pytest.fixture(scope="session")
def release():
    return installed_release()
