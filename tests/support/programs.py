"""Programs that tests need, and waiting for what they do."""

import os
import shutil
import time

import pytest

from statelog_infra.ports import reserve_port


def missing(what):
    """Skip the test, or fail it in CI, where everything must be installed."""
    if os.environ.get("CI") == "true":
        pytest.fail(what)
    pytest.skip(what)


def require(*names, install):
    """Return the path of the first of these programs that is on PATH."""
    for name in names:
        if path := shutil.which(name):
            return path
    return missing(f"{names[0]} is missing: install {install}")


def free_port():
    """A port for a server to come, or for one that is down. Tests that run alongside never get it."""
    return reserve_port()


def eventually(check, timeout=90, ignoring=()):
    """Return the first true result of check(). Failed assertions and `ignoring` errors are retried."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            result = check()
            assert result, f"still {result!r} after {timeout} s"
            return result
        except (AssertionError, *ignoring):
            if time.monotonic() > deadline:
                raise
        time.sleep(0.1)
