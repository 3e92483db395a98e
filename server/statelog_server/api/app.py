"""The ASGI application."""

from functools import cache
from importlib import metadata

from fastapi import FastAPI

from statelog_schemas.api.errors import ErrorBody
from statelog_server.api import (
    access,
    alerts,
    causality,
    comparing,
    console,
    conversation,
    directives,
    fleet,
    guarding,
    health,
    ingest,
    integrity,
    leases,
    mutations,
    on_call,
    reading,
    search,
    sql,
    tokens,
    traces,
    verdicts,
)
from statelog_server.api.guards import Guards
from statelog_server.api.routing import install, refuse_unguarded_routes
from statelog_server.runtime.services import Services

GROUPS = (
    ingest.routes,
    mutations.routes,
    traces.routes,
    leases.routes,
    reading.routes,
    conversation.routes,
    comparing.routes,
    fleet.routes,
    search.routes,
    alerts.routes,
    on_call.routes,
    directives.routes,
    guarding.routes,
    verdicts.routes,
    sql.routes,
    causality.routes,
    integrity.routes,
    tokens.routes,
    access.routes,
    health.routes,
)
OPENAPI_PATH = "/openapi.json"


def create_app(services: Services) -> FastAPI:
    app = _app(services, describes_answers=False)
    # Only OpenAPI needs models of the answers, and building them would take a fifth of the server's start.
    app.openapi = cache(lambda: _app(services, describes_answers=True).openapi())  # type: ignore[method-assign]
    return app


def _app(services: Services, *, describes_answers: bool) -> FastAPI:
    app = FastAPI(
        title="statelog",
        summary="A state mutation log for AI agents",
        version=metadata.version("statelog"),
        responses={"4XX": {"model": ErrorBody}, 503: {"model": ErrorBody}} if describes_answers else None,
        openapi_url=OPENAPI_PATH,
        # FastAPI's own pages load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
    )
    install(app, services, GROUPS, services.settings.read_seconds, describes_answers=describes_answers)
    console.add_console(app)
    refuse_unguarded_routes(app, public_paths={OPENAPI_PATH, *console.PATHS})
    app.add_middleware(Guards, settings=services.settings, door=services.door)
    app.add_middleware(traces.OtlpErrors)
    return app
