"""Records arriving from agents, and what became of those that arrived before."""

from contextlib import suppress

from statelog_history.queries.holdings import shortfall
from statelog_schemas.api.ingest import Accepted, CompareRecords, Comparison, PostRecords
from statelog_schemas.errors import Unavailable, UnreadableRecord
from statelog_schemas.record import decode_batch
from statelog_schemas.record.framing import split_batch
from statelog_server.api.context import ReaderDep, ServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import RESUME, WRITE
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import ERASED

routes = Routes("writing")


@routes.add(WRITE)
def post_records(request: PostRecords, services: ServicesDep) -> Accepted:
    """Take Avro records, each after its length as four big-endian bytes.

    They are durable once this answers, and sending them again does no harm. If one is unreadable,
    none is taken, and the error's `index` names it. Those of the agents in `erased` are dropped.
    """
    records = decode_batch(request.body)
    for index, record in enumerate(records):
        if record.kind == "erase":
            raise UnreadableRecord(f"Record {index}: only the server writes erase records.", index=index)
    agents = {record.agent_id for record in records}
    erased = _known_erased(services.store, agents)
    kept = [
        each
        for each in zip(records, split_batch(request.body), strict=True)
        if each[0].agent_id not in erased
    ]
    if kept:
        services.pipeline.ingest([record for record, _ in kept], [message for _, message in kept])
        # Storing may have read newer tombstones.
        erased |= _known_erased(services.store, agents - erased)
    return {"accepted": len(records), "erased": sorted(erased), "epoch": services.epoch}


@routes.add(RESUME)
def compare_records(request: CompareRecords, services: ServicesDep, reader: ReaderDep) -> Comparison:
    """Say which of these records the store lacks, so that a journal can send them again.

    With an empty request it only gives the epoch, and costs no query.
    """
    first_kept = reader.store.first_kept({*request.agents, *(name["agent_id"] for name in request.records)})
    lacking = shortfall(reader.store, request.records, first_kept)
    return {
        "epoch": services.epoch,
        "erased": sorted(_erased(first_kept)),
        "absent": lacking.absent,
        "gaps": lacking.gaps,
        "diverged": lacking.diverged,
    }


def _known_erased(store: Store, agents: set[str]) -> set[str]:
    """ClickHouse is asked only to confirm an erasure: with Kafka, records are taken while it is away."""
    erased = _erased(store.first_kept(agents, refresh=False))
    with suppress(Unavailable):
        erased = _erased(store.first_kept(erased))
    return erased


def _erased(first_kept: dict[str, int]) -> set[str]:
    return {agent_id for agent_id, version in first_kept.items() if version == ERASED}
