"""Python's cycle collector, set for a process that holds many records and states."""

import gc


def collect_seldom() -> None:
    """Call once after start-up. Records and states hold no cycles, so searching them finds nothing.

    With the default settings, that search takes a third of a busy sink's time.
    """
    gc.freeze()
    gc.set_threshold(200_000, 20, 20)
