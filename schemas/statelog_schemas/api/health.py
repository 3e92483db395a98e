"""Liveness, readiness, metrics and the pipeline's status."""

from dataclasses import dataclass
from typing import Annotated, Literal

from typing_extensions import TypedDict

from statelog_schemas.api.request import ApiRequest, Spec


class ProbeAnswer(TypedDict):
    status: str


@dataclass(kw_only=True)
class GetLive(ApiRequest[ProbeAnswer]):
    route = "GET /livez"


@dataclass(kw_only=True)
class GetReady(ApiRequest[ProbeAnswer]):
    route = "GET /healthz"


@dataclass(kw_only=True)
class GetTakingRecords(ApiRequest[ProbeAnswer]):
    route = "GET /readyz"


class LaneLoad(TypedDict):
    """One kind of request. `refused` and `cancelled` count from the server's start."""

    running: int
    waiting: int
    refused: int
    cancelled: int


class ServerStatus(TypedDict):
    """`problems` say why the pipeline is not ready. `parts` has the counters and the lag of each part."""

    mode: Literal["embedded", "kafka"]
    problems: list[str]
    parts: dict[str, dict[str, float]]
    lanes: dict[str, LaneLoad]


@dataclass(kw_only=True)
class GetStatus(ApiRequest[ServerStatus]):
    route = "GET /v1/status"


@dataclass(kw_only=True)
class GetMetrics(ApiRequest[bytes]):
    route = "GET /metrics"
    media_types = ("text/plain",)


@dataclass(kw_only=True)
class PostSync(ApiRequest[None]):
    route = "POST /v1/sync"
    timeout_seconds: Annotated[float, Spec(ge=0, le=300)] = 30
