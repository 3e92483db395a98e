"""Python's cycle collector and the allocator, set for a service that handles many records and states."""

import ctypes
import gc
import platform

from statelog_schemas.limits import MIB

# Parameters of glibc's mallopt().
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def collect_seldom(objects: int = 200_000) -> None:
    """Call once after start-up. Records and states hold no cycles, so searching them finds nothing.

    With the default settings, that search takes a third of a busy sink's time. The search starts once the
    process holds this many more objects.
    """
    gc.freeze()
    gc.set_threshold(objects, 20, 20)
    _keep_freed_memory()


def _keep_freed_memory() -> None:
    """glibc gives large blocks back to the kernel, and each batch of records would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 * MIB)
        mallopt(_M_TRIM_THRESHOLD, 128 * MIB)
