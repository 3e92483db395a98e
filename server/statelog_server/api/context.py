"""What a handler can ask for beside its request: the running services, its caller, and a reader."""

from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from statelog_history.reader import Reader
from statelog_schemas.api.lag import Lag
from statelog_server.api.lanes import SYNCS, Lanes
from statelog_server.auth.callers import Caller
from statelog_server.auth.doorkeeper import Credentials
from statelog_server.auth.proxy import groups_in, person_in
from statelog_server.runtime.services import Services

FRESH_SECONDS_MAX = 30.0

_BEARER = HTTPBearer(auto_error=False, description="Needed unless the server is open.")


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


async def _lanes(request: Request) -> Lanes:
    lanes: Lanes = request.app.state.lanes
    return lanes


async def _connection(request: Request) -> Request:
    return request


ConnectionDep = Annotated[Request, Depends(_connection)]
ServicesDep = Annotated[Services, Depends(_services)]
LanesDep = Annotated[Lanes, Depends(_lanes)]


async def _caller(
    connection: Request,
    services: ServicesDep,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)],
) -> Caller:
    presented, proxy = Credentials(bearer.credentials if bearer else ""), services.settings.proxy
    if proxy and connection.client and proxy.is_at(connection.client.host):
        groups = connection.headers.getlist(proxy.groups_header) if proxy.groups_header else ()
        person = person_in(connection.headers.getlist(proxy.person_header))
        presented = presented._replace(person=person, groups=groups_in(groups))
    # A request that waits is checked again by this, in case its token has ended meanwhile.
    connection.state.credentials = presented
    return services.door.identify(presented, connection.scope["endpoint"].access)


async def _reader(
    connection: Request,
    lanes: LanesDep,
    services: ServicesDep,
    fresh: Annotated[bool, Query(description="First wait until all that was delivered is stored.")] = False,
) -> Reader:
    if fresh and services.pipeline.reads_lag:
        await lanes.run(SYNCS, connection, lambda: services.pipeline.wait_stored(FRESH_SECONDS_MAX))
    # An error gets these headers too: "no such agent" may only mean that the store is behind.
    connection.state.answer_headers = (Lag(0) if fresh else services.pipeline.store_lag()).headers()
    return Reader(services.store)


CallerDep = Annotated[Caller, Depends(_caller)]
ReaderDep = Annotated[Reader, Depends(_reader)]
