"""Liveness, readiness, metrics and the pipeline's status."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel

from statelog_schemas.errors import Unavailable
from statelog_server.api.context import READ, RESUME, ServicesDep
from statelog_server.runtime.metrics import render_metrics

router = APIRouter(tags=["operations"])


class Status(BaseModel):
    mode: str
    problems: list[str]
    parts: dict[str, dict[str, float]]


@router.get("/livez")
async def live() -> dict[str, str]:
    """Answers as long as the process does."""
    return {"status": "alive"}


@router.get("/healthz")
def ready(services: ServicesDep) -> dict[str, str]:
    """Answers 200 once the whole pipeline is ready. `/v1/status` says why it is not."""
    if services.pipeline.problems():
        raise Unavailable("The pipeline is not ready.")
    return {"status": "ready"}


@router.get("/v1/status", dependencies=[READ])
def status(services: ServicesDep) -> Status:
    """The mode, what is wrong if anything, and each part's counters and lag."""
    return Status(
        mode="kafka" if services.settings.kafka else "embedded",
        problems=services.pipeline.problems(),
        parts={part: dict(figures) for part, figures in services.pipeline.stats().items()},
    )


@router.get("/metrics", dependencies=[READ], response_class=Response)
def metrics(services: ServicesDep) -> Response:
    """Metrics in Prometheus's text format."""
    pipeline = services.pipeline
    text = render_metrics(not pipeline.problems(), pipeline.stats(), services.dispatcher.stats())
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@router.post("/v1/sync", dependencies=[RESUME], status_code=204)
def sync(services: ServicesDep, timeout_seconds: Annotated[float, Query(ge=0, le=300)] = 30) -> None:
    """Answers once every record delivered before this request can be read."""
    services.pipeline.wait_stored(timeout_seconds)
