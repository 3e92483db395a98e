"""Run one with `python -m benchmarks.NAME`. docs/reference/performance.md has their results."""

import sys

import pytest


def _explain(kind, error, traceback):
    """The tests' helpers skip when a program or a data set is missing. Say which, and stop."""
    if kind is pytest.skip.Exception:
        sys.exit(f"This benchmark cannot run: {error}.")
    sys.__excepthook__(kind, error, traceback)


sys.excepthook = _explain
