"""Seals, verification, exports, erasure and retention."""

import json
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from fastapi import Response
from fastapi.responses import StreamingResponse

from statelog_history.admin.policies import Policies, parse_policies
from statelog_history.auditor import Auditor
from statelog_history.reader import unknown_agent
from statelog_schemas.api import integrity as api
from statelog_schemas.errors import InvalidInput
from statelog_schemas.limits import MIB
from statelog_schemas.proofs import exports
from statelog_schemas.proofs.notes import to_base64
from statelog_schemas.proofs.seals import AnnexHead
from statelog_schemas.times import now_us, parse_time
from statelog_server.api import lanes
from statelog_server.api.attendant import log_also
from statelog_server.api.context import (
    CallerDep,
    ConnectionDep,
    SelfLimitedServicesDep,
    ServicesDep,
    refuse_limited,
)
from statelog_server.api.kafka_copies import kafka_copies
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import ADMIN, READ, Caller
from statelog_server.runtime.services import STORED_SECONDS_MAX, Services

routes = Routes("integrity")


@routes.add(READ)
def latest_seal(request: api.GetSeal, services: SelfLimitedServicesDep) -> api.SealAnswer:
    """The latest seal, and the key that checks it. It names no agent, so teams get it for their proofs."""
    return _seal_answer(services.auditor)


@routes.add(ADMIN)
def make_seal(request: api.PostSeal, services: ServicesDep) -> api.SealAnswer:
    """Seal all that was delivered before this call."""
    services.pipeline.wait_stored(STORED_SECONDS_MAX)
    services.auditor.seal()
    return _seal_answer(services.auditor)


@routes.add(READ)
def leaves(request: api.GetLeaves, services: ServicesDep) -> bytes:
    """The tree's leaves from `start` on, 81 bytes each."""
    with services.auditor.tree.reading() as tree:
        return b"".join(tree.leaves(request.start, request.count))


@routes.add(READ)
def consistency(request: api.GetConsistency, services: ServicesDep) -> api.ConsistencyAnswer:
    """The RFC 6962 proof that the tree of `later` leaves begins with that of `earlier`."""
    with services.auditor.tree.reading() as tree:
        return {"proof": [to_base64(node) for node in tree.consistency_proof(request.earlier, request.later)]}


@routes.add(READ, lanes.AUDITS)
def verify(request: api.GetVerify, caller: CallerDep, services: SelfLimitedServicesDep) -> api.VerifyPage:
    """Check one agent's records, or a page of agents: pass a page's `next` as `after`.

    This is one part of `statelog verify`, which also checks the derived tables, and holds the claims
    against the leaves to find agents that are gone.
    """
    _check_own(request.agent, caller, services)
    return services.auditor.verify(request.agent, request.after, request.earlier)


@routes.add(READ, lanes.AUDITS)
def verify_derived(
    request: api.GetVerifyDerived, caller: CallerDep, services: SelfLimitedServicesDep
) -> api.DerivedAnswer:
    """Work out the derived tables again, and name the rows that differ. Also check the access log."""
    _check_own(request.agent, caller, services)
    annexed, notices = services.auditor.verify_annexed(request.agent, AnnexHead.stated_in(request.annex))
    problems = services.auditor.verify_derived(request.agent) + annexed
    if caller.team.is_limited:
        problems = [each for each in problems if each.agent_id == request.agent]
    return api.DerivedAnswer(problems, notices)


@routes.add(READ, lanes.AUDITS)
def export(request: api.GetExport, caller: CallerDep, services: SelfLimitedServicesDep) -> Response:
    """An agent's records and proofs.

    With `first` or `last` it covers a range of versions, and the file's header says what else it shows.
    """
    services.pipeline.wait_stored(STORED_SECONDS_MAX)
    _check_own(request.agent, caller, services)
    return StreamingResponse(
        _in_blocks(services.auditor.export(request.agent, request.earlier, request.first, request.last)),
        media_type=exports.MEDIA_TYPE,
        headers={"Content-Disposition": 'attachment; filename="agent.statelog"'},
    )


@routes.add(ADMIN)
def erase(
    request: api.PostErase, services: ServicesDep, asked: ConnectionDep
) -> api.Erasure | dict[str, Any]:
    """Remove agents for good. It answers once their bytes are off the store's disk."""
    services.pipeline.wait_stored(STORED_SECONDS_MAX)
    erasure = services.auditor.erase(
        request.agents,
        request.tags,
        services.forget,
        dry_run=request.dry_run,
        elsewhere=kafka_copies(services.pipeline),
        look_for=request.look_for or (),
    )
    if not request.dry_run:
        log_also(asked, agents=erasure.agents)
    return erasure if request.look_for else _without(erasure, "mentions")


@routes.add(ADMIN)
def expire(request: api.PostExpire, services: ServicesDep) -> api.Expiry | dict[str, Any]:
    """Run retention once: by the time or the policies given, or with neither by the server's own.

    Agents that one of the server's own policies keeps for ever always stay.
    """
    standing = services.settings.retention
    if request.before is None and request.policies is None:
        if not standing:
            raise InvalidInput(
                'The server has no retention of its own. Give a time, such as "90d ago", or policies.'
            )
        policies = standing.policies()
    else:
        policies = _given_policies(request).respecting(standing.policies())
    wait_stored = partial(services.pipeline.wait_stored, STORED_SECONDS_MAX)
    expiry = services.auditor.expire(
        policies, services.forget, wait_stored, services.in_use, dry_run=request.dry_run
    )
    is_plain = request.before is not None and request.policies is None
    return _without(expiry, "removed", "policies") if is_plain else expiry


def _without(answer: api.Erasure | api.Expiry, *names: str) -> dict[str, Any]:
    """Release 0.1's client fails on a member that it does not know, so its kind of request gets none."""
    return {name: value for name, value in vars(answer).items() if name not in names}


def _given_policies(request: api.PostExpire) -> Policies:
    now, given, policies = now_us(), request.policies, Policies()
    if given is not None:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        policies = parse_policies(text.encode(errors="surrogatepass"), "policies", now)
    return policies.with_default(None if request.before is None else parse_time(request.before, now))


def _check_own(agent_id: str | None, caller: Caller, services: Services) -> None:
    """The auditor reads the whole store, so a team gets to it only for one of its own agents."""
    if agent_id is None:
        refuse_limited(caller, "Verifying without an agent")
    elif not services.ownership.may_read(agent_id, caller.team):
        raise unknown_agent(agent_id)


def _seal_answer(auditor: Auditor) -> api.SealAnswer:
    seal = auditor.tree.seal
    return {"seal": seal.text, "size": seal.size, "public_key": str(auditor.public_key)}


def _in_blocks(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Each item of a streamed body costs a switch of threads, which is more than a record does."""
    block = bytearray()
    for part in parts:
        block += part
        if len(block) >= MIB:
            yield bytes(block)
            block.clear()
    yield bytes(block)
