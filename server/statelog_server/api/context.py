"""What a handler can ask for beside its request: the running services, its caller, and a reader.

routing.py says which of these heed a team's limits.
"""

from typing import Annotated

from fastapi import Depends, Query, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from statelog_history.reader import Reader
from statelog_schemas.api.lag import Lag
from statelog_schemas.errors import NotAllowed
from statelog_server.api.lanes import SYNCS, Lanes
from statelog_server.auth.callers import Caller
from statelog_server.auth.doorkeeper import Credentials
from statelog_server.auth.proxy import groups_in, person_in
from statelog_server.runtime.services import Services
from statelog_sinks.clickhouse.store import Store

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
SelfLimitedServicesDep = Annotated[Services, Depends(_services)]
LanesDep = Annotated[Lanes, Depends(_lanes)]


async def _caller(
    connection: Request,
    services: SelfLimitedServicesDep,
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


CallerDep = Annotated[Caller, Depends(_caller)]


async def _whole_services(
    connection: Request, caller: CallerDep, services: SelfLimitedServicesDep
) -> Services:
    refuse_limited(caller, f"{connection.method} {connection.url.path}")
    return services


def refuse_limited(caller: Caller, what: str) -> None:
    if caller.team.is_limited:
        raise NotAllowed(
            f"{what} is about the whole fleet, and this token is limited to agents with "
            f"{caller.team.spelled()}. Use a token without limits.",
            known=True,
        )


async def _store(caller: CallerDep, services: SelfLimitedServicesDep) -> Store:
    return services.teams.of(caller.team)


ServicesDep = Annotated[Services, Depends(_whole_services)]
StoreDep = Annotated[Store, Depends(_store)]


async def _reader(
    connection: Request,
    lanes: LanesDep,
    services: SelfLimitedServicesDep,
    store: StoreDep,
    fresh: Annotated[bool, Query(description="First wait until all that was delivered is stored.")] = False,
) -> Reader:
    if fresh and services.pipeline.reads_lag:
        await lanes.run(SYNCS, connection, lambda: services.pipeline.wait_stored(FRESH_SECONDS_MAX))
    # An error gets these headers too: "no such agent" may only mean that the store is behind.
    connection.state.answer_headers = (Lag(0) if fresh else services.pipeline.store_lag()).headers()
    return Reader(store)


ReaderDep = Annotated[Reader, Depends(_reader)]
