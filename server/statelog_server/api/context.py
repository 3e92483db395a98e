"""What a route can ask for: the running services, and a token of some scope."""

import hmac
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from statelog_schemas.errors import NotAllowed
from statelog_server.runtime.services import Services
from statelog_server.runtime.settings import Scope

_BEARER = HTTPBearer(auto_error=False, description="Needed if the server was started with tokens.")


async def _services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


ServicesDep = Annotated[Services, Depends(_services)]


def _needs(*scopes: Scope) -> Any:
    async def check(
        services: ServicesDep, bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(_BEARER)]
    ) -> None:
        tokens = services.settings.tokens
        if not tokens:
            return
        given = bearer.credentials.encode() if bearer else b""
        held = {scope for scope, token in tokens if hmac.compare_digest(given, token.encode())}
        if not held:
            raise NotAllowed("The token is missing or wrong. Pass one with --token or token=.", known=False)
        if held.isdisjoint({*scopes, "admin"}):
            raise NotAllowed(f"This needs a token with the {scopes[0]} scope.", known=True)

    return Depends(check)


READ = _needs("read")
WRITE = _needs("write")
ADMIN = _needs("admin")
# An agent must read its own records to resume, so a writer may read those of an agent whose id it knows.
RESUME = _needs("read", "write")
