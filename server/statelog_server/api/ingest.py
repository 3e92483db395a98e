"""Records arriving from agents."""

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel

from statelog_schemas.errors import UnreadableRecord
from statelog_schemas.record import decode_batch
from statelog_schemas.record.framing import split_batch
from statelog_server.api.context import WRITE, ServicesDep
from statelog_server.runtime.pipeline import Pipeline

router = APIRouter(prefix="/v1", dependencies=[WRITE], tags=["writing"])

_BINARY_BODY = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class Accepted(BaseModel):
    accepted: int


@router.post("/records", openapi_extra={"requestBody": _BINARY_BODY})
async def post_records(request: Request, services: ServicesDep) -> Accepted:
    """Take Avro records, each after its length as four big-endian bytes.

    They are durable once this answers, and sending them again does no harm. If one is unreadable,
    none is taken, and the error's `index` names it.
    """
    return Accepted(accepted=await run_in_threadpool(_ingest, services.pipeline, await request.body()))


def _ingest(pipeline: Pipeline, batch: bytes) -> int:
    records = decode_batch(batch)
    for index, record in enumerate(records):
        if record.kind == "erase":
            raise UnreadableRecord(f"Record {index}: only the server writes erase records.", index=index)
    if records:
        pipeline.ingest(records, list(split_batch(batch)))
    return len(records)
