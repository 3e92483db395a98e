"""What the rules say of a call that an agent has proposed."""

from statelog_schemas.api import guarding as api
from statelog_server.api.context import CallerDep, SelfLimitedServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import WRITE

routes = Routes("directives")


@routes.add(WRITE)
async def ask_verdict(
    request: api.AskVerdict, services: SelfLimitedServicesDep, caller: CallerDep
) -> api.VerdictAnswer:
    """Whether the calls of a record with this proposal may run. While it is `unknown`, ask again."""
    return await services.verdicts.wait((request.agent, request.proposal), caller.team, request.wait_seconds)
