"""Reading the access log. attendant.py writes it."""

from typing import Any

import orjson

from statelog_history.access import table
from statelog_schemas.api import access as api
from statelog_schemas.times import now_us, parse_time
from statelog_server.api import lanes
from statelog_server.api.context import CallerDep, ServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import ADMIN

routes = Routes("access")


@routes.add(ADMIN, lanes.SCANS, reads_store=False)
def get_access(request: api.GetAccess, services: ServicesDep) -> api.AccessAnswer:
    """Who read, queried, exported, erased or ordered what, newest first."""
    services.access_log.move()
    since, until = (
        None if each is None else parse_time(each, now_us()) for each in (request.since, request.until)
    )
    names = [request.agent, services.auditor.access.stand_in(request.agent)] if request.agent else []
    # In the detail an id is a whole JSON string, or a literal inside SQL.
    quoted = [orjson.dumps(name).decode() for name in names]
    spellings = [*quoted, *(f"'{each[1:-1]}'" for each in quoted)]
    conditions = {
        "principal = %(value)s": request.principal,
        "action = %(value)s": request.action,
        "outcome = %(value)s": request.outcome,
        "time >= fromUnixTimestamp64Micro(toInt64(%(value)s))": since,
        "time <= fromUnixTimestamp64Micro(toInt64(%(value)s))": until,
        "(has((%(value)s).1, target) OR multiSearchAny(detail, (%(value)s).2))": (names, spellings)
        if names
        else None,
    }
    rows: list[Any] = table.newest(services.store.engine, conditions, request.limit, request.offset)
    return {"rows": rows}


@routes.add(ADMIN, reads_store=False)
def write_off_access(
    request: api.PostAccessWriteOff, caller: CallerDep, services: ServicesDep
) -> api.WrittenOff:
    """Accept the damage that verification finds in the access log. It names this for good, as a notice."""
    return {"chains": services.auditor.write_off_access(caller.author())}
