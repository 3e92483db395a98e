"""A real ClickHouse HTTP endpoint for tests.

chDB's npm package holds a build of clickhouse-local that can listen, which its Python package cannot.
Run as a program, this file loads that library and hands it its arguments.
"""

import ctypes
import hashlib
import os
import platform
import subprocess
import sys
import tarfile
import tempfile
import threading
from pathlib import Path

import pytest
import urllib3
from filelock import FileLock
from platformdirs import user_cache_path

from tests.support.programs import eventually, free_port, missing, require

PACKAGE = "@chdb/lib-linux-x64-gnu"
VERSION = "26.7.3-stable.1"
WRITER, WRITER_PASSWORD = "writer", "writer-password"
READER, READER_PASSWORD = "reader", "reader-password"
LISTEN = (
    "SYSTEM START LISTEN HTTP; "
    "SELECT sleepEachRow(1) FROM system.numbers SETTINGS max_block_size = 1 FORMAT Null"
)


def user_xml(name, password, grant):
    return f"""
    <{name}>
      <password_sha256_hex>{hashlib.sha256(password.encode()).hexdigest()}</password_sha256_hex>
      <networks><ip>127.0.0.1</ip></networks>
      <profile>default</profile>
      <quota>default</quota>
      <grants><query>{grant}</query></grants>
    </{name}>"""


# clickhouse-local runs its own query as `default`, which therefore has no password.
USERS_XML = f"""<clickhouse>
  <profiles><default/></profiles>
  <quotas><default/></quotas>
  <users>
    <default><password/><profile>default</profile><quota>default</quota></default>
    {user_xml(WRITER, WRITER_PASSWORD, "GRANT ALL ON *.* WITH GRANT OPTION")}
    {user_xml(READER, READER_PASSWORD, "GRANT SELECT ON *.*")}
  </users>
</clickhouse>
"""


def library():
    """The path of libchdb.so, which the first call fetches into the user's cache folder."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        missing("the ClickHouse endpoint for tests needs Linux on x86-64")
    cache = user_cache_path("statelog", ensure_exists=True)
    path = cache / f"libchdb-{VERSION}.so"
    with FileLock(cache / "libchdb.lock"):
        if not path.exists():
            npm = require("npm", install="Node.js and npm")
            with tempfile.TemporaryDirectory(dir=cache) as work:
                subprocess.run([npm, "pack", "--silent", f"{PACKAGE}@{VERSION}"], cwd=work, check=True)
                with tarfile.open(next(Path(work).glob("*.tgz"))) as archive:
                    archive.extract("package/libchdb.so", work, filter="data")
                Path(work, "package/libchdb.so").rename(path)
    return path


class ClickHouseServer:
    """ClickHouse on loopback, keeping its data in `folder` over restarts.

    `users_xml` is the text of a whole users file, and replaces USERS_XML.
    """

    def __init__(self, folder, port=None, users_xml=None):
        self.folder = Path(folder).resolve()
        self.port = port or free_port()
        self.users_xml = users_xml or USERS_XML
        self.url = f"http://{WRITER}:{WRITER_PASSWORD}@127.0.0.1:{self.port}"
        self.reader_url = f"http://{READER}:{READER_PASSWORD}@127.0.0.1:{self.port}"
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def program(self):
        """The module to run, and its arguments."""
        (self.folder / "users.xml").write_text(self.users_xml)
        (self.folder / "config.xml").write_text(
            "<clickhouse><users_config>users.xml</users_config></clickhouse>"
        )
        arguments = [
            f"--config-file={self.folder / 'config.xml'}",
            f"--path={self.folder / 'data'}",
            "--listen_host=127.0.0.1",
            f"--http_port={self.port}",
            f"--query={LISTEN}",
        ]
        return ["tests.support.clickhouse", library(), *arguments]

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        with (self.folder / "server.log").open("ab") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", *self.program()],
                cwd=Path(__file__).parents[2],
                env={**os.environ, "TMPDIR": str(self.folder)},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        try:
            eventually(self._answers, ignoring=(urllib3.exceptions.HTTPError,))
        except BaseException:
            self.kill()
            raise

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None

    # Its query never ends, so it has no clean shutdown. Acknowledged inserts are on disk all the same.
    stop = kill

    def _answers(self):
        if self.process.poll() is not None:
            raise RuntimeError(f"ClickHouse ended: {(self.folder / 'server.log').read_text()}")
        return (
            urllib3.request("GET", f"http://127.0.0.1:{self.port}/ping", retries=False, timeout=5).status
            == 200
        )


@pytest.fixture(scope="session")
def clickhouse_server(tmp_path_factory):
    """The shared server. Give each test a database of its own."""
    with ClickHouseServer(tmp_path_factory.mktemp("clickhouse")) as server:
        yield server


def serve(library_path, *arguments):
    # The standard input closes when the test process ends, however it ends.
    parent = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    threading.Thread(target=lambda: (os.read(parent, 1), os._exit(0)), daemon=True).start()

    chdb = ctypes.CDLL(library_path)
    chdb.chdb_query_cmdline.restype = ctypes.c_void_p
    chdb.chdb_result_error.restype = ctypes.c_char_p
    argv = [os.fsencode(argument) for argument in ("clickhouse", *arguments)]
    result = chdb.chdb_query_cmdline(len(argv), (ctypes.c_char_p * len(argv))(*argv))
    sys.exit(chdb.chdb_result_error(ctypes.c_void_p(result)))


if __name__ == "__main__":
    serve(*sys.argv[1:])
