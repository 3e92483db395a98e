"""Schemathesis against a server that holds data. STATELOG_FUZZ_EXAMPLES sets the depth of a run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from statelog_schemas.record import RecordCause
from tests.support.chains import Chain
from tests.support.server import Server

CONFIG = Path(__file__).with_name("schemathesis.toml")
EXAMPLES = os.environ.get("STATELOG_FUZZ_EXAMPLES", "6")
START_US = 1_600_000_000_000_000
REMOVING = "^/v1/(erase|expire)$"


def messages():
    def loan(agent_id):
        tasks, call = [{"status": "pending"}], RecordCause("tool_call", "check", "call-1", '{"a":1}', "")
        chain = Chain(agent_id, {"risk": 0.1}, agent_type="loan", start_us=START_US, tags={"customer": "c"})
        chain.add({"risk": 0.9, "tasks": tasks, "note": "a"}, intent="scored", cause=call)
        chain.add({"risk": 0.9, "tasks": tasks, "note": "a"}, kind="checkpoint", intent="reviewed")
        return chain.add({"risk": 2, "tasks": [{"status": "done"}], "note": "ab"})

    odd = Chain("odd", {"risk": float("nan"), "a/b": (1, 2), "note": "\0\ud800"}, start_us=START_US)
    odd.add({"risk": 2**70, "tasks": b"bytes"}).add(["no", "object"])
    forked, gap = loan("forked"), loan("gap")
    del gap.messages[1]
    rival = forked.branch(1).add({"risk": 0.5})
    return [message for chain in (loan("loan-1"), odd, forked, rival, gap) for message in chain.messages]


def fuzz(server, *options):
    command = [sys.executable, "-m", "schemathesis.cli", "--config-file", CONFIG, "--no-color", "run"]
    command += [f"{server.url}/openapi.json", "--checks=not_a_server_error", f"--max-examples={EXAMPLES}"]
    command += ["--phases=examples,fuzzing", "--generation-database=none", "--suppress-health-check=all"]
    run = subprocess.run([*command, *options], cwd=server.data.parent, capture_output=True, text=True)
    print(run.stdout)
    assert run.returncode == 0, run.stderr


@pytest.mark.timeout(1200)
def test_no_request_causes_a_server_error(tmp_path):
    with Server(tmp_path) as server:
        server.send(messages())
        assert server.http.json("/v1/state", agent="loan-1")["version"] == 3
        fuzz(server, "--exclude-path-regex", REMOVING)
        fuzz(server, "--include-path-regex", REMOVING)
        assert server.ready()
        assert "Traceback" not in server.output.read_text()
