"""A data folder belongs to one process at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from statelog_schemas.errors import SetupError


@contextmanager
def owned_folder(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / "lock", thread_local=False).acquire(blocking=False)
    except Timeout:
        raise SetupError(f"Another statelog uses {folder}: stop it, or choose another with --data.") from None
    with held:
        yield
