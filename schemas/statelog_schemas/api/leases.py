"""Leases, which give an agent one writer across machines.

A *holder* is one opening of an agent. Its name is the `writer` of the records that it makes.
"""

from dataclasses import dataclass
from typing import Annotated

from typing_extensions import TypedDict

from statelog_schemas.api.ingest import Accepted
from statelog_schemas.api.request import ApiRequest, Spec

LEASE_SECONDS_MIN, LEASE_SECONDS_MAX = 0.5, 3600.0
POLL_SECONDS_MAX = 5.0
RENEWED_MAX = 1000

_AgentId = Annotated[str, Spec(min_length=1, max_length=512)]
_Holder = Annotated[str, Spec("Random, and new for each lease.", min_length=8, max_length=64)]


class LeaseAnswer(TypedDict):
    granted: bool


@dataclass(kw_only=True)
class TakeLease(ApiRequest[LeaseAnswer]):
    route = "POST /v1/leases"
    sent_as = "json"
    agent: _AgentId
    holder: _Holder
    seconds: Annotated[
        float, Spec("How long it lasts unless it is renewed.", ge=LEASE_SECONDS_MIN, le=LEASE_SECONDS_MAX)
    ] = 10.0
    wait_seconds: Annotated[float, Spec("How long to wait for the turn.", ge=0, le=POLL_SECONDS_MAX)] = 0.0
    waited_seconds: Annotated[
        float, Spec("How long earlier requests have waited. The longest wait is served first.", ge=0, le=1e6)
    ] = 0.0


class LeaseName(TypedDict):
    agent: str
    holder: str


class RenewAnswer(TypedDict):
    # The holders whose lease has passed to another.
    lost: list[str]


@dataclass(kw_only=True)
class RenewLeases(ApiRequest[RenewAnswer]):
    route = "POST /v1/leases/renew"
    sent_as = "json"
    leases: Annotated[list[LeaseName], Spec(max_length=RENEWED_MAX)]


@dataclass(kw_only=True)
class ReleaseLease(ApiRequest[None]):
    route = "POST /v1/leases/release"
    sent_as = "json"
    agent: _AgentId
    holder: _Holder


@dataclass(kw_only=True)
class PostLeasedRecord(ApiRequest[Accepted]):
    route = "POST /v1/leases/records"
    sent_as = "bytes"
    body: bytes
