"""Liveness, readiness, metrics and the pipeline's status."""

from typing import Literal

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST

from statelog_schemas.api import health as api
from statelog_schemas.errors import Unavailable
from statelog_schemas.times import now_us
from statelog_server.api import lanes
from statelog_server.api.context import CallerDep, LanesDep, SelfLimitedServicesDep, ServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import PUBLIC, READ, RESUME
from statelog_server.auth.grants import expiring
from statelog_server.runtime.metrics import render_metrics

routes = Routes("operations")


@routes.add(PUBLIC)
async def live(request: api.GetLive) -> api.ProbeAnswer:
    """Answers as long as the process does."""
    return {"status": "alive"}


@routes.add(PUBLIC)
def ready(request: api.GetReady, services: SelfLimitedServicesDep) -> api.ProbeAnswer:
    """Answers 200 while the whole pipeline is ready and keeps up. `/v1/status` says why it is not."""
    if services.pipeline.problems():
        raise Unavailable("The pipeline is not ready.")
    return {"status": "ready"}


@routes.add(PUBLIC)
def taking_records(request: api.GetTakingRecords, services: SelfLimitedServicesDep) -> api.ProbeAnswer:
    """Answers 200 while the server can take records, whatever the rules do. For load balancers."""
    if not services.pipeline.takes_records():
        raise Unavailable("The server cannot take records now.")
    return {"status": "ready"}


@routes.add(READ, lanes.HEALTH)
def status(
    request: api.GetStatus, caller: CallerDep, services: SelfLimitedServicesDep, server_lanes: LanesDep
) -> api.ServerStatus:
    """The mode, what is wrong if anything, each part's counters and lag, and the requests in each lane.

    A token that is limited to a team gets no figures, since they count the whole fleet.
    """
    mode: Literal["kafka", "embedded"] = "kafka" if services.settings.kafka else "embedded"
    if caller.team.is_limited:
        behind = "The server is behind or not ready. A token without limits is told why."
        return {
            "mode": mode,
            "problems": [behind] if services.pipeline.problems() else [],
            "parts": {},
            "lanes": {},
        }
    return {
        "mode": mode,
        "problems": services.pipeline.problems(),
        "parts": {
            part: {name: float(figure) for name, figure in figures.items()}
            for part, figures in services.pipeline.stats().items()
        },
        "lanes": server_lanes.loads(),
    }


@routes.add(READ, lanes.HEALTH)
def metrics(request: api.GetMetrics, services: ServicesDep) -> Response:
    """Metrics in Prometheus's text format."""
    pipeline, ending = services.pipeline, len(expiring(services.door.book.all(), now_us()))
    text = render_metrics(not pipeline.problems(), pipeline.stats(), services.dispatcher.stats(), ending)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@routes.add(RESUME, lanes.SYNCS)
def sync(request: api.PostSync, services: SelfLimitedServicesDep) -> None:
    """Answers once every record delivered before this request can be read."""
    if not services.spans.wait_logged(request.timeout_seconds):
        raise Unavailable("Spans are still waiting to be logged.")
    services.pipeline.wait_stored(request.timeout_seconds)
