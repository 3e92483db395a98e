"""Public data sets, read in place from a `shared` folder beside the checkout."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.programs import missing

SHARED = Path(__file__).resolve().parents[3] / "shared"


def data(name):
    path = SHARED / "data" / name
    if not SHARED.exists():
        pytest.skip(f"this needs the public data set {path}, and the folder {SHARED} is absent")
    if not path.exists():
        missing(f"the data set {path} is absent")
    return path


def recorded_runs():
    """The loader of the recorded agent runs: runs(), initial_state(run) and steps(run)."""
    data("runs")
    return SimpleNamespace(**runpy.run_path(str(SHARED / "recorded_runs.py")))
