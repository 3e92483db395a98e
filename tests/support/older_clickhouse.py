"""Older releases of ClickHouse behind HTTP.

They come as chDB's Python package, which cannot listen. So this file, run as a program with that package on
its path, passes ClickHouse's HTTP requests on to the real engine. It knows no users and no grants.
"""

import os
import re
import sys
import tempfile
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.support.clickhouse import ClickHouseServer
from tests.support.packages import folder_with

LONG_TERM, TOO_OLD = "26.3.0", "26.1.0"
HTTP_PARAMETERS = {"client_protocol_version", "database", "query", "query_id", "wait_end_of_query"}


class OlderClickHouse(ClickHouseServer):
    def __init__(self, folder, version):
        super().__init__(folder)
        self.version = version

    def program(self):
        return [
            "tests.support.older_clickhouse",
            folder_with(f"chdb-core=={self.version}"),
            self.folder / "data",
            str(self.port),
        ]


@pytest.fixture(scope="session")
def long_term_clickhouse(tmp_path_factory):
    with OlderClickHouse(tmp_path_factory.mktemp("long-term"), LONG_TERM) as server:
        yield server


def quoted(text):
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def statement_of(query, body, file):
    """Rows in a binary format cannot be a part of the statement, so they go through the file."""
    request = f"{query}\n".encode() + body
    if not (insert := re.fullmatch(rb"(?s)\s*(INSERT INTO [^\n]*) FORMAT Avro\n(.*)", request)):
        return request.decode().strip()
    file.write(insert[2])
    file.flush()
    return f"{insert[1].decode()} FROM INFILE '{file.name}' FORMAT Avro"


def serve(packages, folder, port):
    sys.path.insert(0, packages)
    import chdb

    Path(folder).mkdir(exist_ok=True)
    # By the statements that set them up. One connection stays open, or the engine would stop.
    idle, _first = defaultdict(list), chdb.connect(folder)

    def run(setup, statement):
        try:
            connection = idle[setup].pop()
        except IndexError:
            connection = chdb.connect(folder)
            for each in setup:
                connection.query(each)
        # These packages never finish a DROP that waits, and mix a failed query's output into the next one's.
        statement = statement.removesuffix(" SYNC") if statement.startswith("DROP") else statement
        answer = bytes(connection.query(statement, "TabSeparated").bytes())
        idle[setup].append(connection)
        return answer

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, b"Ok.\n")

        def do_POST(self):
            given = dict(parse_qsl(urlsplit(self.path).query))
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            settings = ", ".join(
                f"{name} = {quoted(given[name])}" for name in sorted(given.keys() - HTTP_PARAMETERS)
            )
            setup = (f"USE `{given.get('database', 'default')}`", *([f"SET {settings}"] if settings else ()))
            try:
                with tempfile.NamedTemporaryFile() as file:
                    self.answer(200, run(setup, statement_of(given.get("query", ""), body, file)))
            except RuntimeError as error:
                self.answer(500, str(error).encode())

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    serve(*sys.argv[1:])
