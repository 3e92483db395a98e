"""A service's start: it waits for Kafka and ClickHouse, and says meanwhile that it is alive but not ready."""

import json
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TypeVar

from statelog_schemas.backoff import Backoff
from statelog_schemas.errors import SetupError, Unavailable

T = TypeVar("T")
# A status, a media type and a body.
ProbeReply = tuple[int, str, bytes]

RETRY_SECONDS_MIN, RETRY_SECONDS_MAX = 0.5, 5.0
REMINDER_SECONDS = 60.0

logger = logging.getLogger(__name__)


def once_available(start: Callable[[], T]) -> T:
    """Call `start` until it does not raise Unavailable."""
    backoff, remind_at = Backoff(RETRY_SECONDS_MIN, RETRY_SECONDS_MAX), 0.0
    while True:
        try:
            return start()
        except Unavailable as outage:
            if time.monotonic() >= remind_at:
                logger.warning("Waiting to start. %s", outage)
                remind_at = time.monotonic() + REMINDER_SECONDS
        time.sleep(backoff.after_failure())


@contextmanager
def until_interrupted() -> Iterator[None]:
    """Leave the block quietly at Ctrl-C or SIGTERM, unless it has put handlers of its own in place."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        logger.info("Stopped.")
    finally:
        signal.signal(signal.SIGTERM, previous)


def bind(host: str, port: int, option: str) -> socket.socket:
    """Take a port, which `option` chooses. Connections are refused until somebody listens."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise SetupError(
            f"Cannot listen on port {port} of {host} ({error.strerror}): "
            f"stop what uses it, or choose another with {option}."
        ) from None
    return listener


@contextmanager
def answering(listener: socket.socket, reply: Callable[[str], ProbeReply]) -> Iterator[None]:
    """Answer each request by its path alone. The listener stays open afterwards."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            status, media_type, body = reply(self.path.partition("?")[0])
            self.send_response(status)
            self.send_header("Content-Type", media_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *_: object) -> None:
            """A probe every few seconds is not worth a line."""

    with ThreadingHTTPServer(("", 0), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener.dup()
        server.server_activate()
        threading.Thread(target=server.serve_forever, args=(0.05,), name="probes", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


def reply_while_starting(path: str) -> ProbeReply:
    """What the server says before its API is up. Anybody may ask, so the reason is only in the log."""
    if path == "/livez":
        return 200, "application/json", b'{"status":"alive"}'
    message = "The server is starting, or waits for Kafka or ClickHouse. Its log says which."
    return (
        503,
        "application/json",
        json.dumps({"error": {"code": "Unavailable", "message": message}}).encode(),
    )
