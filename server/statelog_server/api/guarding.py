"""What agents ask about directives. A request that waits does so in the event loop, and holds no thread."""

import time
from contextlib import suppress

from statelog_history.reader import Reader
from statelog_schemas.api import guarding as api
from statelog_schemas.api.directives import GuardAnswer, PostGuard
from statelog_schemas.errors import BrokenChain, NotFound
from statelog_server.api import lanes
from statelog_server.api.context import CallerDep, ConnectionDep, LanesDep, SelfLimitedServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import WRITE

routes = Routes("directives")


@routes.add(WRITE)
async def watch_marks(
    request: api.WatchMarks,
    services: SelfLimitedServicesDep,
    caller: CallerDep,
    server_lanes: LanesDep,
    client: ConnectionDep,
) -> api.MarksAnswer:
    """The marks of the standing directives, or the changes to them. A mark is a hash of a target."""
    marks, cursor, deadline = (
        services.directives.marks,
        request.cursor,
        time.monotonic() + request.wait_seconds,
    )
    if services.settings.store.url and not marks.knows(cursor):
        # The listener may come from a server that knows more than this one.
        await server_lanes.run(lanes.RULINGS, client, services.directives.rulings.catch_up)
    while True:
        answer, left = marks.since(cursor, caller.team), deadline - time.monotonic()
        if answer["whole"] or answer["marks"] or left <= 0 or marks.is_closed:
            return answer
        await marks.wait(cursor := answer["cursor"], left)


@routes.add(WRITE, lanes.RULINGS, reads_store=False)
def ask_rulings(
    request: api.AskRulings, services: SelfLimitedServicesDep, caller: CallerDep
) -> api.RulingsAnswer:
    """For each of these agents, whether it may go on."""
    return {"rulings": services.directives.rulings.on(request.agents, caller.team)}


@routes.add(WRITE)
async def guard(
    request: PostGuard,
    services: SelfLimitedServicesDep,
    caller: CallerDep,
    server_lanes: LanesDep,
    client: ConnectionDep,
) -> GuardAnswer:
    """Whether one agent may go on. If it is still paused after the wait, ask again."""
    marks, deadline = services.directives.marks, time.monotonic() + request.wait_seconds
    subject: api.Subject = {
        "agent": request.agent,
        "type": request.type,
        "tags": request.tags,
        "family": request.family or request.agent,
    }

    def ask() -> GuardAnswer:
        answer: GuardAnswer = {**services.directives.rulings.on([subject], caller.team)[0]}
        if release := answer["rollback"]:
            with suppress(NotFound, BrokenChain):
                reader = Reader(services.teams.of(caller.team))
                answer["rollback_state"] = reader.head(request.agent, release["rollback_to"]).state
        return answer

    while True:
        cursor = marks.cursor
        ruling = await server_lanes.run(lanes.RULINGS, client, ask)
        left = deadline - time.monotonic()
        if ruling["action"] != "pause" or ruling["rollback"] or left <= 0 or marks.is_closed:
            return ruling
        await marks.wait(cursor, left)
        if await client.is_disconnected():
            return ruling
