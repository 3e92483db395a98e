"""Backing up and restoring a stopped server's data folder, as a .tar.gz file."""

import gzip
import os
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from statelog_history.integrity.files import replacing
from statelog_schemas.errors import InvalidInput, SetupError

LOCK_FILE = "lock"
# The first entry of an archive. It keeps any other archive from being unpacked as a data folder.
MARK = "statelog-backup-1"
_PARTS = ("clickhouse", "keys", "seals")


def back_up(data: Path, archive: Path) -> None:
    """The archive holds the signing key, so only its owner may read it."""
    data = data.resolve()
    if not any((data / part).is_dir() for part in _PARTS):
        raise InvalidInput(f"{data} is not a statelog data folder.")
    if archive.resolve().is_relative_to(data):
        raise InvalidInput("Put the backup outside the data folder.")
    if archive.exists():
        raise InvalidInput(f"{archive} exists already. Choose another name.")

    def portable(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        if entry.issym():
            link = data / entry.name
            if not link.resolve().is_relative_to(data):
                raise InvalidInput(f"{link} leads out of the data folder, so a backup would not be whole.")
            # ClickHouse links to its tables by absolute paths, which would lead back to this folder.
            entry.linkname = os.path.relpath(link.resolve(), link.parent)
        return entry

    # ClickHouse has compressed most of the bytes already.
    with (
        _stopped(data),
        replacing(archive, 0o600) as file,
        tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as tar,
    ):
        tar.addfile(tarfile.TarInfo(MARK))
        for path in sorted(data.iterdir()):
            if path.name != LOCK_FILE:
                tar.add(path, path.name, filter=portable)


def restore(archive: Path, data: Path) -> None:
    """Fill a new or empty folder. A damaged archive leaves it empty."""
    data.mkdir(parents=True, exist_ok=True)
    with _stopped(data):
        if any(path.name not in (LOCK_FILE, "lost+found") for path in data.iterdir()):
            raise InvalidInput(f"{data} is not empty, and a restore overwrites nothing. Choose a new folder.")
        # Inside the folder, because it may be a mounted volume that a rename cannot cross into.
        with tempfile.TemporaryDirectory(dir=data, prefix="restoring-") as staging:
            _unpack(archive, Path(staging))
            for path in Path(staging).iterdir():
                if path.name not in (MARK, LOCK_FILE):
                    path.rename(data / path.name)
        if (data / "keys").is_dir():
            (data / "keys").chmod(0o700)


def _unpack(archive: Path, folder: Path) -> None:
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            if (first := tar.next()) is None or first.name != MARK:
                raise InvalidInput(f"{archive} was not made by `statelog backup`.")
            tar.extractall(folder, filter="data")
            # gzip checks its checksum only at the end, which tar stops short of.
            while stream.read(1 << 20):
                pass
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidInput(f"{archive} is damaged, or is not a backup: {error}") from None


@contextmanager
def _stopped(data: Path) -> Iterator[None]:
    try:
        held = FileLock(data / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise SetupError(
            f"A statelog server uses {data}. Stop it first: agents keep their records until it is back."
        ) from None
    with held:
        yield
