"""The tests of the LangGraph adapter again, on the oldest release that it supports."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.packages import folder_with
from tests.support.server import environment

OLDEST = (
    "langgraph==1.0.0",
    "langgraph-prebuilt==1.0.0",
    "langgraph-checkpoint==2.1.2",
    "langchain-core==1.0.0",
)
HERE = Path(__file__).parent


@pytest.mark.timeout(600)
def test_langgraph_1_0():
    variables = environment(PYTHONPATH=str(folder_with(*OLDEST)))
    probe = [sys.executable, "-c", "import langgraph.channels as c; assert not hasattr(c, 'DeltaChannel')"]
    subprocess.run(probe, env=variables, check=True)

    chosen = "(exact_rows and langgraph) or (test_langgraph_runs and not both and not photos)"
    chosen += " or (test_langgraph_directives and not real_checkpointer)"
    files = [HERE / f"test_{each}.py" for each in ("scenarios", "langgraph_runs", "langgraph_directives")]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "--tb=short",
        "-k",
        chosen,
        *files,
    ]
    done = subprocess.run(command, cwd=HERE.parents[1], env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:]
