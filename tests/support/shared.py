"""Public data sets, read in place from a `shared` folder beside the checkout."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"


def data(name):
    path = SHARED / "data" / name
    if not path.exists():
        pytest.skip(f"the data set {path} is absent")
    return path


def recorded_runs():
    """The loader of the recorded agent runs: runs(), initial_state(run) and steps(run)."""
    data("runs")
    return SimpleNamespace(**runpy.run_path(str(SHARED / "recorded_runs.py")))
