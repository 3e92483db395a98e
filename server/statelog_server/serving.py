"""Runs the HTTP server over the services, until a signal or a failure stops it."""

import logging
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from statelog_schemas.errors import SetupError
from statelog_schemas.garbage import collect_seldom
from statelog_server.api.app import create_app
from statelog_server.runtime.services import running_services
from statelog_server.runtime.settings import Settings

logger = logging.getLogger(__name__)

REQUESTS_FINISH_SECONDS = 10


def serve(settings: Settings) -> int:
    """Return the exit status: 0 after SIGTERM or Ctrl-C, 1 if a part failed."""
    failed = threading.Event()
    try:
        with (
            _interrupt_on_sigterm(),
            _bind(settings) as listener,
            running_services(settings, failed) as services,
        ):
            config = uvicorn.Config(
                create_app(services),
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=REQUESTS_FINISH_SECONDS,
            )
            server = uvicorn.Server(config)

            def stop_on_failure() -> None:
                failed.wait()
                server.should_exit = True

            threading.Thread(target=stop_on_failure, daemon=True).start()
            logger.info("The console and the API are at %s", settings.console_url)
            collect_seldom()
            server.run([listener])
    except KeyboardInterrupt:
        logger.info("Stopped.")
    return int(failed.is_set())


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Unwind as for Ctrl-C, during start-up too. uvicorn passes a signal on once it has stopped."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _bind(settings: Settings) -> socket.socket:
    """Take the port before anything slow starts. Connections are refused until the server listens."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise SetupError(
            f"Cannot listen on port {settings.port} of {settings.host} ({error.strerror}): "
            "stop what uses it, or choose another with --port."
        ) from None
    return listener
