"""Other releases of Python packages, beside those that are installed."""

import hashlib
import subprocess
import sys

from filelock import FileLock
from platformdirs import user_cache_path


def folder_with(*requirements):
    """A folder for sys.path, without dependencies. The first call fetches it into the user's cache."""
    cache = user_cache_path("statelog", ensure_exists=True)
    name = hashlib.sha256(" ".join(requirements).encode()).hexdigest()[:12]
    folder = cache / f"packages-{name}-{sys.implementation.cache_tag}"
    with FileLock(cache / "packages.lock"):
        if not (folder / "complete").exists():
            install = [sys.executable, "-m", "uv", "--system-certs", "--quiet", "pip", "install", "--no-deps"]
            subprocess.run(
                [*install, "--python", sys.executable, "--target", folder, *requirements], check=True
            )
            (folder / "complete").touch()
    return folder
