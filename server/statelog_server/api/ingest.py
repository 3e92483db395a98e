"""Records arriving from agents."""

from statelog_schemas.api.ingest import Accepted, PostRecords
from statelog_schemas.errors import UnreadableRecord
from statelog_schemas.record import decode_batch
from statelog_schemas.record.framing import split_batch
from statelog_server.api.context import ServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import WRITE

routes = Routes("writing")


@routes.add(WRITE)
def post_records(request: PostRecords, services: ServicesDep) -> Accepted:
    """Take Avro records, each after its length as four big-endian bytes.

    They are durable once this answers, and sending them again does no harm. If one is unreadable,
    none is taken, and the error's `index` names it.
    """
    records = decode_batch(request.body)
    for index, record in enumerate(records):
        if record.kind == "erase":
            raise UnreadableRecord(f"Record {index}: only the server writes erase records.", index=index)
    if records:
        services.pipeline.ingest(records, list(split_batch(request.body)))
    return {"accepted": len(records)}
