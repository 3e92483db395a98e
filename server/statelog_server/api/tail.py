"""Following the log and the alerts as they grow."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from statelog_history.queries import tail
from statelog_schemas.limits import TIME_US_MAX
from statelog_server.api.analytics import AgentType
from statelog_server.api.context import READ
from statelog_server.api.reading import ReaderDep, as_json

router = APIRouter(prefix="/v1/tail", dependencies=[READ], tags=["fleet"])

_CURSOR = "From the previous answer. Leave it out to start now."


@router.get("/records")
def tail_records(
    reader: ReaderDep,
    cursor: Annotated[str | None, Query(description=_CURSOR, max_length=50_000)] = None,
    agent: str | None = None,
    agent_type: AgentType = None,
) -> Response:
    """The records stored since the cursor, and the next cursor. If `more` is true, ask again at once."""
    return as_json(tail.records(reader, cursor, {"agent_id": agent, "agent_type": agent_type}))


@router.get("/alerts")
def tail_alerts(
    reader: ReaderDep,
    cursor: Annotated[int | None, Query(description=_CURSOR, ge=0, le=TIME_US_MAX)] = None,
    agent: str | None = None,
    agent_type: AgentType = None,
) -> Response:
    """The alerts that began or changed since the cursor. Answers overlap: skip a known id and status."""
    return as_json(tail.alerts(reader, cursor, {"agent_id": agent, "agent_type": agent_type}))
