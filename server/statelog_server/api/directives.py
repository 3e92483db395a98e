"""Pausing, stopping and releasing agents, and seeing whether they obey."""

from statelog_schemas.api import directives as api
from statelog_server.api import lanes
from statelog_server.api.context import CallerDep, SelfLimitedServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import OPERATE, READ

routes = Routes("directives")


# An order must get through while the store is away, and while reads that wait for it fill their lanes.
@routes.add(OPERATE, lanes.ORDERS, reads_store=False)
def give_directive(
    request: api.PostDirective, services: SelfLimitedServicesDep, caller: CallerDep
) -> api.GivenDirective:
    """Pause, stop or release an agent, its family, a type or a tag. It is durable once this answers.

    A release with neither a hold to lift nor a rollback gets 409. A refused rollback lifts nothing.
    """
    return services.directives.orders.give(request, caller.author(request.author), caller.team)


@routes.add(READ, lanes.SCANS)
def get_directives(
    request: api.GetDirectives, services: SelfLimitedServicesDep, caller: CallerDep
) -> api.DirectivesAnswer:
    """The standing directives, each with what its agents have done about it."""
    return services.directives.report(caller.team).directives(request)


@routes.add(READ, lanes.SCANS)
def get_held_agents(
    request: api.GetHeldAgents, services: SelfLimitedServicesDep, caller: CallerDep
) -> api.HeldAgentsAnswer:
    """The agents that are paused or stopped, the latest first. Wide holds list none that have ended."""
    return services.directives.report(caller.team).held_agents(request.limit)
