"""Searching all agents for a text."""

from statelog_history.queries.search import SearchFilter, search
from statelog_schemas.api.search import PostSearch, SearchAnswer
from statelog_schemas.limits import TIME_US_MAX
from statelog_schemas.times import now_us, parse_time
from statelog_server.api import lanes
from statelog_server.api.context import ReaderDep
from statelog_server.api.fleet import tag_filter
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import READ

routes = Routes("fleet")


@routes.add(READ, lanes.SCANS)
def search_text(request: PostSearch, reader: ReaderDep) -> SearchAnswer:
    """Where agents held a text or had it in a call, in order of agent and version.

    Ask again with `next` as the cursor, until it is null. The text is kept in no log.
    """
    now = now_us()
    only = SearchFilter(
        agent_id=request.agent,
        agent_type=request.agent_type,
        tags=tag_filter(request.tag),
        since_us=parse_time(request.since, now) if request.since else 0,
        until_us=parse_time(request.until, now) if request.until else TIME_US_MAX,
        parts=request.part or (),
    )
    return search(reader, request.text, only, request.limit, request.cursor)
