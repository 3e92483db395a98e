"""Records arriving from agents, and what became of those that arrived before."""

from collections.abc import Mapping
from contextlib import suppress

from statelog_history.queries.holdings import shortfall
from statelog_schemas.api.ingest import Accepted, CompareRecords, Comparison, PostRecords
from statelog_schemas.errors import Unavailable, UnreadableRecord
from statelog_schemas.record import Record, receive_batch
from statelog_server.api.context import CallerDep, ReaderDep, SelfLimitedServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import RESUME, WRITE, Caller
from statelog_server.runtime.services import Services
from statelog_sinks.clickhouse.tombstones import ERASED

routes = Routes("writing")


@routes.add(WRITE, reads_store=False)
def post_records(request: PostRecords, caller: CallerDep, services: SelfLimitedServicesDep) -> Accepted:
    """Take Avro records, each after its length as four big-endian bytes.

    They are durable once this answers, and sending them again does no harm. If one is unreadable,
    none is taken, and the error's `index` names it. Those of the agents in `erased` are dropped.
    None is taken either if one is outside the token's team, and the error's `agent_id` names its agent.
    """
    return take_records(services, caller, written_records(request.body))


def written_records(body: bytes) -> list[tuple[Record, bytes]]:
    """Each record with its plain message."""
    written = receive_batch(body)
    for index, (record, _) in enumerate(written):
        if record.kind == "erase":
            raise UnreadableRecord(f"Record {index}: only the server writes erase records.", index=index)
    return written


def take_records(services: Services, caller: Caller, written: list[tuple[Record, bytes]]) -> Accepted:
    records = [record for record, _ in written]
    lowest: dict[str, int] = {}
    for record in records:
        record.principal = caller.name
        lowest[record.agent_id] = min(record.version, lowest.get(record.agent_id, record.version))
    erased = known_erased(services, lowest)
    kept = [each for each in written if each[0].agent_id not in erased]
    if kept:
        with services.ownership.admitted(taking := [record for record, _ in kept], caller.team):
            services.pipeline.ingest(taking, [message for _, message in kept])
        # An erasure or a removal by retention may have begun meanwhile.
        services.auditor.refuse_closing(lowest.keys() - erased)
        erased |= known_erased(services, {name: lowest[name] for name in lowest.keys() - erased})
    for each in records if erased else ():
        if each.agent_id in erased and caller.team.covers(each.agent_type, each.tags):
            services.expired_ids.report(each.agent_id, each.agent_type, each.tags, each.time_us)
    return {"accepted": len(records), "erased": sorted(erased), "epoch": services.epoch}


@routes.add(RESUME, reads_store=False)
def compare_records(
    request: CompareRecords, services: SelfLimitedServicesDep, reader: ReaderDep
) -> Comparison:
    """Say which of these records the store lacks, so that a journal can send them again.

    With an empty request it only gives the epoch, and costs no query.
    """
    if request.records:
        services.make_readable()
    first_kept = reader.store.first_kept({*request.agents, *(name["agent_id"] for name in request.records)})
    services.auditor.refuse_false_tombstones(first_kept)
    lacking = shortfall(reader.store, request.records, first_kept)
    return {
        "epoch": services.epoch,
        "erased": sorted(_erased(first_kept)),
        "absent": lacking.absent,
        "gaps": lacking.gaps,
        "diverged": lacking.diverged,
    }


def known_erased(services: Services, lowest: Mapping[str, int]) -> set[str]:
    """Those of some agents, each with the lowest version to be written, that were erased.

    ClickHouse is asked only to confirm a tombstone, since records are taken while it is away.
    """
    known = services.store.first_kept(lowest, refresh=False)
    dropping = {agent_id: first for agent_id, first in known.items() if lowest[agent_id] < first}
    with suppress(Unavailable):
        dropping = services.store.first_kept(dropping)
    services.auditor.refuse_false_tombstones(dropping)
    return _erased(dropping)


def _erased(first_kept: dict[str, int]) -> set[str]:
    return {agent_id for agent_id, version in first_kept.items() if version == ERASED}
