"""What agents ask about directives. A request that waits does so in the event loop, and holds no thread."""

import time
from collections.abc import Collection
from contextlib import suppress
from typing import cast

from statelog_history.reader import Reader
from statelog_schemas.api import guarding as api
from statelog_schemas.api.directives import GuardAnswer, PostGuard
from statelog_schemas.errors import BrokenChain, NotFound
from statelog_schemas.messages.rulings import Subject
from statelog_schemas.teams import Team
from statelog_server.api import lanes
from statelog_server.api.context import CallerDep, ConnectionDep, LanesDep, SelfLimitedServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import WRITE
from statelog_server.control.directives.marks import MarkFeed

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
    marks, deadline = services.directives.marks, time.monotonic() + request.wait_seconds
    if services.settings.store.url and not marks.knows(request.cursor):
        # The listener may come from a server that knows more than this one.
        await server_lanes.run(lanes.RULINGS, client, services.directives.rulings.catch_up)
    return await _news(marks, request.cursor, caller.team, deadline)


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
    subject: Subject = {
        "agent": request.agent,
        "type": request.type,
        "tags": request.tags,
        "family": request.family or request.agent,
    }

    def ask() -> GuardAnswer:
        answer = cast(GuardAnswer, services.directives.rulings.on([subject], caller.team)[0])
        if release := answer["rollback"]:
            with suppress(NotFound, BrokenChain):
                reader = Reader(services.teams.of(caller.team))
                answer["rollback_state"] = reader.head(request.agent, release["rollback_to"]).state
        return answer

    while True:
        cursor = marks.cursor
        answer = await server_lanes.run(lanes.RULINGS, client, ask)
        if answer["action"] != "pause" or answer["rollback"]:
            return answer
        own = services.directives.rulings.marks_of(subject, caller.team)
        news = await _news(marks, cursor, caller.team, deadline, own)
        if (
            not (news["whole"] or news["marks"])
            or time.monotonic() >= deadline
            or await client.is_disconnected()
        ):
            return answer


async def _news(
    marks: MarkFeed, cursor: str, team: Team, deadline: float, among: Collection[str] | None = None
) -> api.MarksAnswer:
    """Wait for a change that the team may see, to any mark or to one of these."""
    while True:
        answer, left = marks.since(cursor, team), deadline - time.monotonic()
        if among is not None:
            answer["marks"] = {name: state for name, state in answer["marks"].items() if name in among}
        if answer["whole"] or answer["marks"] or left <= 0 or marks.is_closed:
            return answer
        await marks.wait(cursor := answer["cursor"], left)
