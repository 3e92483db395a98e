"""The tutorial, followed word for word in a new environment. Only the server's port differs."""

import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

import statelog
from tests.support.programs import eventually, free_port
from tests.support.release import ROOT, UV
from tests.support.server import Service, environment

BLOCKS = re.findall(r"(?ms)^```(\w+)\n(.*?)^```", (ROOT / "docs/tutorial.md").read_text())


def shows(output, sample):
    """A sample leaves out what … stands for, and the lines and spaces that it has no use for."""
    parts = (re.escape(" ".join(part.split())) for part in re.split("[…\n]", sample))
    return re.search(".*?".join(parts), " ".join(output.split()))


@pytest.mark.timeout(900)
def test_the_tutorial(tmp_path):
    (_, setup), *steps = BLOCKS
    [requirement] = re.findall(r'pip install "(.*)"', setup)
    programs, port = tmp_path / "env/bin", free_port()
    subprocess.run([*UV, "venv", "--python", sys.executable, programs.parent], check=True)
    subprocess.run(
        [*UV, "pip", "install", "--python", programs / "python", requirement], cwd=ROOT, check=True
    )
    server = Service(tmp_path, port, ["serve", "--port", port, "--data", tmp_path / "var"])
    server.program = [str(programs / "statelog")]
    env = environment(STATELOG_URL=server.url, LANGSMITH_TRACING="false")
    env["PATH"] = f"{programs}:{env['PATH']}"
    here = {"cwd": tmp_path, "env": env, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}

    def run(script):
        done = subprocess.run(["sh", "-ec", script], **here)
        assert done.returncode == 0, done.stdout
        return done.stdout

    with ExitStack() as running:
        for language, text in steps:
            if language == "py":
                (tmp_path / "support.py").write_text(text.replace("http://127.0.0.1:8470", server.url))
            elif text == "statelog serve\n":
                running.enter_context(server)
            elif text == "python support.py\n":
                agent = running.enter_context(subprocess.Popen(text.split(), **here))
                running.callback(agent.kill)
                eventually(lambda: statelog.History(server.url).alerts(), timeout=180)
            elif language == "sh":
                output = run(text)
            elif text.startswith("Order 7"):
                assert (agent.communicate(timeout=120)[0], agent.returncode) == (text, 0)
            else:
                assert shows(output, text), output
