"""Python's cycle collector, set for a process that holds many records and states."""

import gc


def collect_seldom(objects: int = 200_000) -> None:
    """Call once after start-up. Records and states hold no cycles, so searching them finds nothing.

    With the default settings, that search takes a third of a busy sink's time. The search starts once the
    process holds this many more objects.
    """
    gc.freeze()
    gc.set_threshold(objects, 20, 20)
