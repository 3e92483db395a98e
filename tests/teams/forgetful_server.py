"""`statelog`, with two more routes of the kind that somebody might add without a thought for teams."""

import sys
from dataclasses import dataclass

from statelog_schemas.api.request import ApiRequest
from statelog_server.api import app
from statelog_server.api.context import SelfLimitedServicesDep, ServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import READ
from statelog_server.cli import main

routes = Routes("careless")


@dataclass(kw_only=True)
class GetThoughtless(ApiRequest[list[str]]):
    route = "GET /careless/thoughtless"


@dataclass(kw_only=True)
class GetForgetful(ApiRequest[list[str]]):
    route = "GET /careless/forgetful"


@routes.add(READ)
def thoughtless(request: GetThoughtless, services: ServicesDep) -> list[str]:
    """It asks for the usual services."""
    return [name for (name,) in services.store.engine.rows("SELECT agent_id FROM agents")]


@routes.add(READ)
def forgetful(request: GetForgetful, services: SelfLimitedServicesDep) -> list[str]:
    """It says that it limits its callers itself, and does not."""
    return [name for (name,) in services.store.engine.rows("SELECT agent_id FROM agents")]


if __name__ == "__main__":
    app.GROUPS = (*app.GROUPS, routes)
    sys.exit(main())
