"""Runs the HTTP server over the services, until a signal or a failure stops it."""

import logging
import socket
import threading
from contextlib import ExitStack

import uvicorn

from statelog_schemas.garbage import collect_seldom
from statelog_schemas.limits import MIB
from statelog_server.api.app import create_app
from statelog_server.runtime.services import Services, running_services
from statelog_server.runtime.settings import Settings
from statelog_server.runtime.starting import (
    answering,
    bind,
    once_available,
    reply_while_starting,
    until_interrupted,
)

logger = logging.getLogger(__name__)

REQUESTS_FINISH_SECONDS = 10
IDLE_CONNECTION_SECONDS = 620


class _PromptServer(uvicorn.Server):
    """Answers the requests that wait for news as soon as it begins to stop, or they would delay that."""

    def __init__(self, config: uvicorn.Config, services: Services) -> None:
        super().__init__(config)
        self._services = services

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._services.directives.marks.close()
        await super().shutdown(sockets)


def serve(settings: Settings) -> int:
    """Return the exit status: 0 after SIGTERM or Ctrl-C, 1 if a part failed."""
    failed = threading.Event()
    # uvicorn passes a signal on once it has stopped. The port is taken before anything slow starts.
    with until_interrupted(), bind(settings.host, settings.port, "--port") as listener, ExitStack() as stack:
        services = _start_services(stack, settings, listener, failed)
        config = uvicorn.Config(
            create_app(services),
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            # Or X-Forwarded-For would stand in for the connection's own address, by which a proxy is trusted.
            proxy_headers=False,
            # Longer than load balancers keep an idle connection, so that none is closed as it is used again.
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            # Beyond this the connection is cut. Below it, a parameter that is too long gets an error.
            h11_max_incomplete_event_size=MIB,
            timeout_graceful_shutdown=REQUESTS_FINISH_SECONDS,
        )
        server = _PromptServer(config, services)

        def stop_on_failure() -> None:
            failed.wait()
            server.should_exit = True

        threading.Thread(target=stop_on_failure, daemon=True).start()
        logger.info("The console and the API are at %s", settings.console_url)
        collect_seldom()
        server.run([listener])
    return int(failed.is_set())


def _start_services(
    stack: ExitStack, settings: Settings, listener: socket.socket, failed: threading.Event
) -> Services:
    def start() -> Services:
        return stack.enter_context(running_services(settings, failed))

    if not settings.needs_others:
        return start()
    with answering(listener, reply_while_starting):
        return once_available(start)
