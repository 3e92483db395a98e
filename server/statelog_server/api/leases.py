"""Leases: one writer for an agent, across machines."""

import time
from functools import partial

from statelog_history.queries.holdings import shortfall
from statelog_schemas.api import leases as api
from statelog_schemas.api.ingest import Accepted, RecordName
from statelog_schemas.errors import InvalidInput, LeaseLost
from statelog_schemas.record import Record
from statelog_server.api import lanes
from statelog_server.api.context import (
    FRESH_SECONDS_MAX,
    CallerDep,
    ConnectionDep,
    LanesDep,
    SelfLimitedServicesDep,
)
from statelog_server.api.ingest import known_erased, take_records, written_records
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import WRITE
from statelog_server.auth.ownership import taken
from statelog_server.runtime.services import Services

routes = Routes("leases")


@routes.add(WRITE)
async def take_lease(
    request: api.TakeLease,
    caller: CallerDep,
    services: SelfLimitedServicesDep,
    server_lanes: LanesDep,
    client: ConnectionDep,
) -> api.LeaseAnswer:
    """Wait briefly for an agent's lease. If it is not `granted`, ask again. Asking twice does no harm."""
    leases, began = services.leases, time.monotonic()
    is_foreign = partial(services.ownership.is_foreign, request.agent, caller.team)
    if caller.team.is_limited and await server_lanes.run(lanes.RESUMES, client, is_foreign):
        raise taken(request.agent)
    take = partial(leases.take, request.agent, request.holder, request.seconds)
    with services.waiting.join(request.agent, began - request.waited_seconds) as waiter:
        while True:
            busy_seconds = leases.seconds_until_free(request.agent, request.holder)
            # A holder whose answer got lost asks again, and must not queue behind those who wait for it.
            if not busy_seconds and (waiter.is_first or leases.renew(request.agent, request.holder)):
                # A lease for a client that has left would hold up the others for its whole term.
                if await client.is_disconnected():
                    return {"granted": False}
                if await server_lanes.run(lanes.LEASES, client, take):
                    return {"granted": True}
            if (left := began + request.wait_seconds - time.monotonic()) <= 0:
                return {"granted": False}
            await waiter.sleep(min(left, max(busy_seconds, 0.01)) if waiter.is_first else left)


@routes.add(WRITE)
async def renew_leases(
    request: api.RenewLeases, caller: CallerDep, services: SelfLimitedServicesDep
) -> api.RenewAnswer:
    """Begin the terms of these leases anew. One that has run out is renewed too, unless it was taken."""

    def renew(agent_id: str, holder: str) -> bool:
        # The id may have been free when the lease was taken.
        is_foreign = services.ownership.is_known_foreign(agent_id, caller.team)
        return not is_foreign and services.leases.renew(agent_id, holder)

    return {"lost": [each["holder"] for each in request.leases if not renew(each["agent"], each["holder"])]}


@routes.add(WRITE)
async def release_lease(
    request: api.ReleaseLease,
    caller: CallerDep,
    services: SelfLimitedServicesDep,
    server_lanes: LanesDep,
    client: ConnectionDep,
) -> None:
    """Let the next writer have its turn. For anybody but the holder, this does nothing."""
    if services.ownership.is_known_foreign(request.agent, caller.team):
        return
    await server_lanes.run(
        lanes.LEASES, client, partial(services.leases.release, request.agent, request.holder)
    )
    services.waiting.call_first(request.agent)


@routes.add(WRITE, reads_store=False)
def post_leased_record(
    request: api.PostLeasedRecord, caller: CallerDep, services: SelfLimitedServicesDep
) -> Accepted:
    """Take a batch of one record, as `/v1/records` does, if its `writer` holds its agent's lease.

    Otherwise the answer is 409, and the record is not in the log. A repeat of one that is gets 200.
    """
    if len(written := written_records(request.body)) != 1:
        raise InvalidInput("Under a lease, send one record at a time.")
    [(record, _)] = written
    if services.ownership.is_foreign(record.agent_id, caller.team):
        raise taken(record.agent_id)
    with services.leases.fenced(record.agent_id, record.writer) as holds:
        if holds:
            return take_records(services, caller, written)
    erased = known_erased(services, {record.agent_id: record.version})
    if erased or _is_stored(services, record):
        return {"accepted": 1, "erased": sorted(erased), "epoch": services.epoch}
    raise LeaseLost(
        f"The lease on agent {record.agent_id!r} ran out and has passed to another writer, "
        "so this change was not logged. Open the agent again.",
        agent_id=record.agent_id,
    )


def _is_stored(services: Services, record: Record) -> bool:
    services.pipeline.wait_stored(FRESH_SECONDS_MAX, record.agent_id)
    name = RecordName(agent_id=record.agent_id, version=record.version, hash=record.hash.hex())
    return not shortfall(services.store, [name], {}).absent
