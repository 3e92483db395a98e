"""statelog as a user gets it: installed outside the checkout, with no lock file."""

import subprocess
import sys

import pytest

from tests.support.kafka import require_kafka
from tests.support.programs import require
from tests.support.release import UV
from tests.support.server import environment

pytestmark = pytest.mark.timeout(900)

AGENT = """
import sys, statelog
with statelog.Log(sys.argv[1], journal="journal") as log:
    log.agent("a", initial={"n": 1}).record({"n": 2})
    assert log.flush(timeout=60)
"""


def run(folder, *command, check=True):
    done = subprocess.run([*map(str, command)], cwd=folder, env=environment(), capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def install(folder, requirement):
    run(folder, *UV, "venv", "--python", sys.executable, "env")
    run(folder, *UV, "pip", "install", "--python", "env/bin/python", requirement)
    return folder / "env/bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("dist")
    run(folder, sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", ".", pytestconfig.rootpath)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.kafka)])
def test_the_demo_runs_embedded_from_a_wheel_and_on_kafka_from_git(source, wheel, tmp_path, pytestconfig):
    origin, options = wheel.as_uri(), []
    if source == "git":
        require_kafka()
        require("git", install="git")
        origin, options = f"git+{pytestconfig.rootpath.as_uri()}", ["--kafka", "local"]
    programs = install(tmp_path, f"statelog[server] @ {origin}")
    output = run(tmp_path, programs / "statelog", "demo", *options).stdout
    for expected in (
        "RiskOutOfRange",
        "just before",
        '"status": "checking"',
        "rescored_applicant",
        "broke the rule TooManyRetries",
        '"failed_attempts": []',
        "The bank has paid [120, 340]",
        "serve",
    ):
        assert expected in output


def test_without_the_server_extra(wheel, tmp_path, server):
    programs = install(tmp_path, wheel)
    statelog = programs / "statelog"
    run(tmp_path, programs / "python", "-c", AGENT, server.url)
    assert '"n": 2' in run(tmp_path, statelog, "state", "a", "--url", server.url).stdout
    for command in (
        ["log", "a"],
        ["diff", "a", 0, 1],
        ["blame", "a"],
        ["sql", "SELECT 1"],
        ["alerts"],
        ["verify"],
    ):
        run(tmp_path, statelog, *command, "--url", server.url)
    run(tmp_path, statelog, "export", "a", "--output", "a.export", "--url", server.url)
    for command in ("serve", "process", "sink", "demo"):
        refusal = run(tmp_path, statelog, command, check=False)
        assert refusal.returncode == 1
        assert "[server]" in refusal.stderr
        assert "Traceback" not in refusal.stderr
