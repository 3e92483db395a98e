"""Seals, verification, exports, erasure and retention."""

from collections.abc import Iterable, Iterator
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from statelog_history.admin.selection import Erasure, Expiry
from statelog_history.integrity.verify import Page
from statelog_schemas.limits import AGENT_ID_BYTES_MAX, MIB
from statelog_schemas.proofs import exports
from statelog_schemas.proofs.audit import Problem
from statelog_schemas.proofs.notes import to_base64
from statelog_schemas.proofs.receipts import ERASURE_AGENTS_MAX
from statelog_schemas.times import now_us, parse_time
from statelog_server.api.context import ADMIN, READ, ServicesDep
from statelog_server.api.kafka_copies import kafka_copies

router = APIRouter(prefix="/v1", tags=["integrity"])

LEAVES_MAX = 100_000
STORED_SECONDS_MAX = 120.0
_SIZE_MAX = 2**62

AgentId = Annotated[str, Field(min_length=1, max_length=AGENT_ID_BYTES_MAX)]
Size = Annotated[int, Query(ge=0, le=_SIZE_MAX)]


class SealAnswer(BaseModel):
    seal: str = Field(description="A C2SP checkpoint: the text of the file to keep.")
    size: int
    public_key: str


class ConsistencyAnswer(BaseModel):
    proof: list[str]


class DerivedAnswer(BaseModel):
    problems: list[Problem]


class EraseRequest(BaseModel):
    # A misspelled dry_run must not erase.
    model_config = ConfigDict(extra="forbid", strict=True)

    agents: list[AgentId] = Field([], max_length=ERASURE_AGENTS_MAX)
    tags: dict[str, str] = Field(
        {}, max_length=100, description="Also erase the agents that have all of these."
    )
    dry_run: bool = False


class ExpireRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    before: str = Field(max_length=100, examples=["90d ago"])
    dry_run: bool = False


def _binary(media_type: str) -> dict[int | str, dict[str, object]]:
    return {200: {"content": {media_type: {}}}}


@router.get("/seal", dependencies=[READ])
def latest_seal(services: ServicesDep) -> SealAnswer:
    seal = services.auditor.tree.seal
    return SealAnswer(seal=seal.text, size=seal.size, public_key=str(services.auditor.public_key))


@router.post("/seal", dependencies=[ADMIN])
def make_seal(services: ServicesDep) -> SealAnswer:
    """Seal all that was delivered before this call."""
    services.pipeline.wait_stored(STORED_SECONDS_MAX)
    services.auditor.seal()
    return latest_seal(services)


@router.get(
    "/seal/leaves",
    dependencies=[READ],
    response_class=Response,
    responses=_binary("application/octet-stream"),
)
def leaves(
    services: ServicesDep, start: Size = 0, count: Annotated[int, Query(ge=1, le=LEAVES_MAX)] = 1000
) -> Response:
    """The tree's leaves from `start` on, 81 bytes each."""
    with services.auditor.tree.reading() as tree:
        return Response(b"".join(tree.leaves(start, count)), media_type="application/octet-stream")


@router.get("/seal/consistency", dependencies=[READ])
def consistency(services: ServicesDep, earlier: Size, later: Size) -> ConsistencyAnswer:
    """The RFC 6962 proof that the tree of `later` leaves begins with that of `earlier`."""
    with services.auditor.tree.reading() as tree:
        return ConsistencyAnswer(proof=[to_base64(node) for node in tree.consistency_proof(earlier, later)])


@router.get("/verify", dependencies=[READ])
def verify(
    services: ServicesDep,
    agent: AgentId | None = None,
    after: Annotated[str | None, Query(pattern="^([0-9A-Fa-f]{2})*$", max_length=8192)] = None,
) -> Page:
    """Check one agent's records, or a page of agents: pass a page's `next` as `after`.

    This is one part of `statelog verify`, which also checks the derived tables, and holds the claims
    against the leaves to find agents that are gone.
    """
    return services.auditor.verify(agent, after)


@router.get("/verify/derived", dependencies=[READ])
def verify_derived(services: ServicesDep, agent: AgentId | None = None) -> DerivedAnswer:
    """Work out the derived tables again, and name the rows that differ."""
    return DerivedAnswer(problems=services.auditor.verify_derived(agent))


@router.get("/export", dependencies=[READ], response_class=Response, responses=_binary(exports.MEDIA_TYPE))
def export(services: ServicesDep, agent: AgentId, earlier: Size = 0) -> Response:
    """An agent's records and proofs. `earlier` is the size of a seal to prove consistency with."""
    services.pipeline.wait_stored(STORED_SECONDS_MAX)
    return StreamingResponse(
        _in_blocks(services.auditor.export(agent, earlier)),
        media_type=exports.MEDIA_TYPE,
        headers={"Content-Disposition": 'attachment; filename="agent.statelog"'},
    )


@router.post("/erase", dependencies=[ADMIN])
def erase(services: ServicesDep, request: EraseRequest) -> Erasure:
    """Remove agents for good. It answers once their bytes are off the store's disk."""
    services.pipeline.wait_stored(STORED_SECONDS_MAX)
    return services.auditor.erase(
        request.agents,
        request.tags,
        services.pipeline.forget,
        dry_run=request.dry_run,
        elsewhere=kafka_copies(services.pipeline),
    )


@router.post("/expire", dependencies=[ADMIN])
def expire(services: ServicesDep, request: ExpireRequest) -> Expiry:
    """Remove the records that no state from `before` on needs."""
    return services.auditor.expire(parse_time(request.before, now_us()), dry_run=request.dry_run)


def _in_blocks(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Each item of a streamed body costs a switch of threads, which is more than a record does."""
    block = bytearray()
    for part in parts:
        block += part
        if len(block) >= MIB:
            yield bytes(block)
            block.clear()
    yield bytes(block)
