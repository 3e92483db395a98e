"""What both halves of the demo need to tell their story."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from statelog_schemas.errors import Unavailable

WAIT_SECONDS_MAX = 120

T = TypeVar("T")


def awaited(what: str, find: Callable[[], Sequence[T]]) -> T:
    """The first thing that `find` gives, once it gives any."""
    deadline = time.monotonic() + WAIT_SECONDS_MAX
    while time.monotonic() < deadline:
        if found := find():
            return found[0]
        time.sleep(0.2)
    raise Unavailable(f"The demo expected {what}, and none came.")


def heading(text: str) -> None:
    print(f"\n== {text} ==\n", flush=True)
