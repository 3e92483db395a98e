"""Changes as JSON, from agents in any language. The server writes their records."""

import hashlib
import os
import threading
from functools import cache
from typing import Annotated

from fastapi import Header

from statelog.cause import Cause, Usage
from statelog_history.reader import Reader
from statelog_schemas.api.mutations import GivenCause, PostHeads, PostMutation, StoredHead, Written
from statelog_schemas.errors import Conflict, InvalidInput, UnknownAgent
from statelog_schemas.record import Record
from statelog_schemas.record.marks import PROPOSAL, RunMark
from statelog_schemas.record.masking import DEFAULT_SECRETS, SecretMemories, Secrets, WideSecrets, masker_for
from statelog_schemas.state import values
from statelog_schemas.state.pointer import MISSING
from statelog_server.api import lanes
from statelog_server.api.context import FRESH_SECONDS_MAX, CallerDep, ReaderDep, SelfLimitedServicesDep
from statelog_server.api.ingest import known_erased
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import RESUME, WRITE
from statelog_server.auth.ownership import taken
from statelog_server.ingest.active import KEY
from statelog_server.ingest.changes import JsonChange, Tip, extended
from statelog_server.runtime.services import Services

routes = Routes("writing")

# The key in a record's `ext` for the digest of the request that had an idempotency key.
REQUEST = "request"

_MEMORIES = SecretMemories()
_WRITER = os.urandom(8).hex()
_TURNS = [threading.Lock() for _ in range(256)]


@routes.add(WRITE, lanes.MUTATIONS, reads_store=False)
def post_mutation(
    request: PostMutation,
    caller: CallerDep,
    services: SelfLimitedServicesDep,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=200)] = None,
) -> Written:
    """Log a whole state or a patch. It is durable once this answers.

    A repeat of a request with the same idempotency key gets the first one's answer. Another version than
    the expected one gets 409, with the agent's `version`.
    """
    has_state, key = request.state is not MISSING, request.idempotency_key or idempotency_key
    if has_state and request.patch is not None:
        raise InvalidInput("Send a state or a patch, not both.")
    secrets = services.settings.secrets.with_marks(request.secrets)
    keys = _stored_forms(key, secrets, services) if key else []
    ext = {KEY: keys[0], REQUEST: _digest(request, secrets)} if keys else {}
    if request.proposal:
        if not request.cause:
            raise InvalidInput("A proposal needs a cause: the call that is to be judged.")
        ext[PROPOSAL] = request.proposal
    agent_id, active = request.agent, services.active

    @cache
    def wait_stored() -> None:
        services.pipeline.wait_stored(FRESH_SECONDS_MAX, agent_id)

    def refuse_foreign() -> None:
        if services.ownership.is_foreign(agent_id, caller.team):
            _check(request, Tip(), has_state, erased=False)
            raise taken(agent_id)

    refuse_foreign()
    with _TURNS[hash(agent_id) % len(_TURNS)], services.leases.unleased(agent_id):
        head, records = active.latest(agent_id, wait_stored)
        if records:
            refuse_foreign()  # The id may have been free a moment ago.
        for form in keys:
            if active.may_have_key(agent_id, form, wait_stored):
                wait_stored()
                if first := _earlier(Reader(services.store), request, ext | {KEY: form}):
                    return Written(version=first.version, hash=first.hash.hex(), logged=False)
        tip = Tip(head, records[-1]) if records else Tip()
        _check(request, tip, has_state, bool(known_erased(services, {agent_id: head.version + 1})))
        run = RunMark(**request.run) if request.run else None
        causes = request.cause if isinstance(request.cause, list | None) else [request.cause]
        given = request.type, request.tags
        agent_type, tags = given if records else caller.team.filled(*given)
        change = JsonChange(
            agent_id=request.agent,
            state=request.state,
            patch=request.patch,
            kind=request.kind,
            intent=request.intent,
            cause=[*map(_cause, causes or ())],
            agent_type=agent_type,
            tags=tags,
            fields={"trace_id": request.trace_id, "span_id": request.span_id, "ext": ext, "run": run},
        )
        after = extended(tip, change, secrets, _WRITER, _MEMORIES.of(agent_id))
        if after is not tip and after.record is not None:
            after.record.principal = caller.name
            with services.ownership.admitted([after.record], caller.team):
                services.pipeline.ingest([after.record], [after.message])
            # A repeat of a patch would be applied twice, so this waits for retention's decision.
            services.auditor.refuse_closing([agent_id], wait_seconds=FRESH_SECONDS_MAX)
            if services.store.has_expired(agent_id):
                raise _closed(agent_id)
    return Written(version=after.head.version, hash=after.head.hash.hex(), logged=after is not tip)


@routes.add(RESUME)
def post_heads(request: PostHeads, reader: ReaderDep) -> dict[str, StoredHead]:
    """The latest version and hash of each of these agents that is stored."""
    query = "SELECT agent_id, version, hash FROM agents WHERE agent_id IN %(agents)s"
    rows = reader.engine.rows(query, {"agents": ["", *request.agents]})
    return {name: {"version": version, "hash": digest} for name, version, digest in rows}


def _cause(given: GivenCause) -> Cause:
    kind, name, call_id = given.get("kind", ""), given.get("name", ""), given.get("id", "")
    usage = Usage(**given["usage"]) if "usage" in given else None
    return Cause(kind, name, call_id, given.get("input"), given.get("error", ""), given.get("output"), usage)


def _closed(agent_id: str) -> Conflict:
    return Conflict(f"Agent {agent_id!r} was erased or has expired, and its id takes no more records.")


def _check(request: PostMutation, tip: Tip, has_state: bool, erased: bool) -> None:
    version = tip.head.version
    if erased:
        raise _closed(request.agent)
    if request.expected_version not in (None, version):
        found = f"is at version {version}" if tip.record else "has no record, so its version is -1"
        raise Conflict(f"Agent {request.agent!r} {found}, not {request.expected_version}.", version=version)
    if tip.record is None and (not has_state or request.kind != "mutate"):
        raise UnknownAgent(
            f"Agent {request.agent!r} has no record. Begin with its whole state.", agent_id=request.agent
        )


def _stored_forms(key: str, secrets: Secrets, services: Services) -> list[str]:
    """The form to store an idempotency key in, and then the other that an earlier try may have got.

    One that holds what is to be masked becomes a keyed hash, since with a marker two keys would be one.
    """
    if masker_for(secrets).text(key) == key:
        return [key]
    return [f"[key {services.auditor.keyed_hash(f'{KEY}:{key}')}]", key]


def _digest(request: PostMutation, secrets: Secrets) -> str:
    """Without the patch's values and with secrets masked, since a hash of a weak secret gives it away."""
    steps = [(step.get("op"), step.get("path")) for step in request.patch or ()]
    parts = (None if request.state is MISSING else request.state, steps, request.kind, request.intent)
    masker = masker_for(secrets)
    text = "\n".join(masker.value(values.encode(part)) for part in parts)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _earlier(reader: Reader, request: PostMutation, ext: dict[str, str]) -> Record | None:
    agent_id, marks = request.agent, [*DEFAULT_SECRETS, *request.secrets]
    if (version := reader.first_version(agent_id, f"ext['{KEY}'] = %(key)s", key=ext[KEY])) is None:
        return None
    record = reader.record(agent_id, version)
    # The first try may have reached a server that masked less: one without today's options, or release 0.1.
    older = (_digest(request, kind(marks)) for kind in (WideSecrets, Secrets))
    if (digest := record.ext.get(REQUEST, "")) != ext[REQUEST] and digest not in older:
        raise Conflict(
            f"The idempotency key was used for another request, at version {version}.", version=version
        )
    return record
