"""History for backtests. The rules stay with the client, so the server runs nobody's code or expressions."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from statelog_history.queries.backtest import page, records_by_time
from statelog_history.reader import Reader
from statelog_schemas.limits import AGENT_ID_BYTES_MAX, TIME_US_MAX
from statelog_schemas.record.framing import BATCH_MEDIA_TYPE, join_batch
from statelog_server.api.context import READ, ServicesDep

router = APIRouter(prefix="/v1", dependencies=[READ], tags=["rules"])

Time = Annotated[int, Query(ge=0, le=TIME_US_MAX, description="UTC microseconds, inclusive.")]


@router.get(
    "/backtest/records", response_class=Response, responses={200: {"content": {BATCH_MEDIA_TYPE: {}}}}
)
def backtest_records(
    services: ServicesDep,
    agent: Annotated[list[str] | None, Query(max_length=100)] = None,
    agent_type: Annotated[str | None, Query(alias="type", max_length=AGENT_ID_BYTES_MAX)] = None,
    since_us: Time = 0,
    until_us: Time = TIME_US_MAX,
    skip: Annotated[int, Query(ge=0, le=10**9)] = 0,
) -> Response:
    """A page of the main lines' records by time, agent and version. An empty one is the end.

    For the next page, set `since_us` to the last record's time, and `skip` to the records seen at that time.
    """
    records = records_by_time(
        Reader(services.store), agents=agent, agent_type=agent_type, since_us=since_us, until_us=until_us
    )
    return Response(join_batch(page(records, skip)), media_type=BATCH_MEDIA_TYPE)
