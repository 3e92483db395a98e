"""How a function becomes a route.

Describe the request and its answer in statelog_schemas.api. Then write a handler, and say who may call it:

    @routes.add(READ)
    def get_agent(request: GetAgent, reader: ReaderDep) -> AgentDetails:
        "The docstring goes into OpenAPI."

The first parameter is the request, whose class gives the method and the path. The others come from
context.py. The handler returns the answer, or a Response where it must stream or set a header.
Unless it is `async`, it runs in a thread of a lane (see lanes.py). Its role has a usual lane, and
`@routes.add(READ, lanes.SCANS)` names another.
The store holds all that embedded mode has acknowledged before a handler runs. That may take an insert, so a
handler that can often do without says `reads_store=False`, and calls `services.make_readable()` itself.
Each request goes into the access log by itself (see attendant.py and auth/visits.py).

A caller may be limited to a team. What the handler asks for decides what becomes of such a caller:

    ReaderDep, StoreDep, GateDep   These show only the team's rows, so the handler has nothing to do.
    ServicesDep                    This is the whole fleet, so a limited caller is refused with 403.
    SelfLimitedServicesDep         The whole fleet too, and any caller gets in. The handler must hold it to
                                   `caller.team`: ask `services.ownership.may_read()` before it shows anything
                                   from memory, and write inside `services.ownership.admitted()`.

Another team's agent must read exactly as an unknown one. A new table is empty for a team until it has a line
in statelog_sinks.clickhouse.limited.filters(). A new route or view needs a line in tests/teams/visits.py.
"""

import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple, TypeVar

import orjson
from fastapi import Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from statelog_schemas.api.request import JSON_MEDIA_TYPE
from statelog_schemas.errors import SetupError
from statelog_server.api import binding, lanes
from statelog_server.api.attendant import Attendant
from statelog_server.api.context import ReaderDep
from statelog_server.api.errors import handle_errors
from statelog_server.api.lanes import Lane, Lanes
from statelog_server.auth.callers import ADMIN, OPERATE, PUBLIC, READ, RESUME, WRITE, Access
from statelog_server.runtime.services import Services

HandlerT = TypeVar("HandlerT", bound=Callable[..., Any])

_USUAL_LANES = {
    PUBLIC: lanes.HEALTH,
    WRITE: lanes.RECORDS,
    RESUME: lanes.RESUMES,
    READ: lanes.LOOKUPS,
    OPERATE: lanes.LOOKUPS,
    ADMIN: lanes.ADMINISTRATION,
}


class Route(NamedTuple):
    handler: Callable[..., Any]
    access: Access
    lane: Lane
    reads_store: bool


class Routes:
    """One group of routes. `tag` is its heading in OpenAPI."""

    def __init__(self, tag: str) -> None:
        self.tag = tag
        self.listed: list[Route] = []

    def add(
        self, access: Access, lane: Lane | None = None, *, reads_store: bool = True
    ) -> Callable[[HandlerT], HandlerT]:
        if not isinstance(access, Access):
            raise TypeError("A route must say who may call it, as in @routes.add(READ).")
        chosen = lane or _USUAL_LANES[access]

        def register(handler: HandlerT) -> HandlerT:
            self.listed.append(Route(handler, access, chosen, reads_store and chosen is not lanes.HEALTH))
            return handler

        return register


def install(
    app: FastAPI,
    services: Services,
    groups: Iterable[Routes],
    read_seconds: float = lanes.READ_SECONDS_DEFAULT,
    *,
    describes_answers: bool = False,
) -> None:
    app.state.lanes = Lanes(read_seconds)
    app.state.services = services
    handle_errors(app)
    for group in groups:
        for route in group.listed:
            _add(app, route, group.tag, describes_answers)


def refuse_unguarded_routes(app: FastAPI, public_paths: Collection[str]) -> None:
    """Stop the start if a route was added in some other way than through Routes, and so checks no token."""
    for route in app.routes:
        path = getattr(route, "path", repr(route))
        if path not in public_paths and not hasattr(getattr(route, "endpoint", None), "access"):
            raise SetupError(f"The route {path} names no role. Add it with @routes.add(ROLE).")


def _add(app: FastAPI, route: Route, tag: str, describes_answers: bool) -> None:
    handler, access, lane, reads_store = route
    server_lanes: Lanes = app.state.lanes
    first, *others = inspect.signature(handler).parameters.values()
    kind: binding.RequestClass = first.annotation

    is_async = inspect.iscoroutinefunction(handler)
    may_wait = is_async or lane.waiting_max is not None
    attendant = Attendant(app.state.services, kind.route, access, may_wait=may_wait)

    def work(arguments: dict[str, Any]) -> Response:
        if reads_store:
            app.state.services.make_readable()
        return _response(kind, handler(**arguments))

    async def answer(connection: Request, arguments: dict[str, Any]) -> Response:
        if is_async:
            return _response(kind, await handler(**arguments))
        response = await server_lanes.run(lane, connection, lambda: work(arguments))
        if isinstance(response, StreamingResponse):
            response.body_iterator = server_lanes.stream(lane, response.body_iterator)
        return response

    async def endpoint(connection: Request, **arguments: Any) -> Response:
        return await attendant.attend(
            connection, arguments[first.name], lambda: answer(connection, arguments)
        )

    connection = first.replace(name="connection", annotation=Request)
    signature = inspect.Signature([connection, first.replace(annotation=binding.parsed(kind)), *others])
    vars(endpoint).update(__signature__=signature, access=access)
    described = binding.described(kind, tells_lag=any(each.annotation is ReaderDep for each in others))
    app.add_api_route(
        endpoint=endpoint,
        name=handler.__name__,
        description=inspect.getdoc(handler),
        tags=[tag],
        dependencies=[] if access.public else [Depends(attendant.admit, scope="function")],
        response_class=JSONResponse if JSON_MEDIA_TYPE in kind.media_types else Response,
        **(described if describes_answers else described | {"response_model": None}),
    )


def _response(kind: binding.RequestClass, answer: Any) -> Response:
    """JSON is written in one step, because FastAPI would walk a large state in Python first."""
    if isinstance(answer, Response):
        return answer
    if answer is None:
        return Response(status_code=204)
    content = answer if isinstance(answer, bytes) else orjson.dumps(answer)
    return Response(content, media_type=kind.media_types[0])
