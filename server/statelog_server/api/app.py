"""The ASGI application."""

import pkgutil
from importlib import import_module, metadata

from fastapi import FastAPI

from statelog_server import api
from statelog_server.api.console import add_console
from statelog_server.api.errors import ErrorBody, handle_errors
from statelog_server.api.guards import Guards
from statelog_server.runtime.services import Services


def create_app(services: Services) -> FastAPI:
    app = FastAPI(
        title="statelog",
        summary="A state mutation log for AI agents",
        version=metadata.version("statelog"),
        responses={"4XX": {"model": ErrorBody}, 503: {"model": ErrorBody}},
        # FastAPI's own pages load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
    )
    app.state.services = services
    for module in pkgutil.iter_modules(api.__path__):
        if router := getattr(import_module(f"{api.__name__}.{module.name}"), "router", None):
            app.include_router(router)
    add_console(app)
    handle_errors(app)
    app.add_middleware(Guards, settings=services.settings)
    return app
