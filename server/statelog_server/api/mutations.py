"""Changes as JSON, from agents in any language. The server writes their records."""

import hashlib
import os
import threading
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Response
from pydantic import BaseModel, ConfigDict, Field

from statelog.cause import Cause
from statelog_history.reader import VERSION_MAX, Reader
from statelog_schemas.errors import Conflict, InvalidInput, UnknownAgent
from statelog_schemas.record import Record, chain
from statelog_schemas.record.masking import DEFAULT_SECRETS, Masker, Secrets
from statelog_schemas.state import values
from statelog_schemas.state.pointer import MISSING
from statelog_server.api.context import RESUME, WRITE, ServicesDep
from statelog_server.api.reading import FRESH_SECONDS_MAX, ReaderDep, as_json
from statelog_server.ingest.changes import JsonChange, Tip, extended

router = APIRouter(prefix="/v1", tags=["writing"])

# Keys of a record's `ext`.
KEY, REQUEST = "idempotency_key", "request"

_WRITER = os.urandom(8).hex()
_TURNS = [threading.Lock() for _ in range(256)]


class JsonCause(BaseModel):
    model_config = ConfigDict(extra="forbid")

    kind: str = ""
    name: str = ""
    id: str = ""
    input: Any = None
    error: str = ""


class Mutation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    agent: str = Field(min_length=1, max_length=512)
    state: Any = Field(None, description="The whole state after the change.")
    patch: list[dict[str, Any]] | None = Field(None, description="Or else an RFC 6902 patch.")
    expected_version: int | None = Field(
        None, ge=-1, le=VERSION_MAX, strict=True, description="The version that this builds on. -1 for none."
    )
    idempotency_key: str | None = Field(None, min_length=1, max_length=200)
    kind: Literal["mutate", "checkpoint", "crash", "end"] = "mutate"
    intent: str = ""
    cause: JsonCause | None = None
    type: str = ""
    tags: dict[str, str] = {}
    trace_id: str = Field("", pattern="^([0-9a-f]{32})?$")
    span_id: str = Field("", pattern="^([0-9a-f]{16})?$")
    secrets: list[str] = Field(
        [], max_length=100, description="Key names and paths to mask, beside the usual."
    )


class Written(BaseModel):
    version: int
    hash: str
    # False if the request changed nothing, or was a repeat.
    logged: bool


class HeadsRequest(BaseModel):
    agents: list[str] = Field(max_length=10_000)


@router.post("/mutations", dependencies=[WRITE])
def post_mutation(
    body: Mutation,
    services: ServicesDep,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=200)] = None,
) -> Written:
    """Log a whole state or a patch. It is durable once this answers.

    A repeat of a request with the same idempotency key gets the first one's answer. Another version than
    the expected one gets 409, with the agent's `version`.
    """
    has_state, key = "state" in body.model_fields_set, body.idempotency_key or idempotency_key
    if has_state and body.patch is not None:
        raise InvalidInput("Send a state or a patch, not both.")
    secrets, reader = Secrets([*DEFAULT_SECRETS, *body.secrets]), Reader(services.store)
    ext = {KEY: key, REQUEST: _digest(body, secrets)} if key else {}
    with _TURNS[hash(body.agent) % len(_TURNS)]:
        services.pipeline.wait_stored(FRESH_SECONDS_MAX)
        if key and (first := _earlier(reader, body.agent, ext)):
            return Written(version=first.version, hash=first.hash.hex(), logged=False)
        tip = _tip(reader, body.agent)
        _check(body, tip, has_state, services.store.is_erased(body.agent))
        fields = {"trace_id": body.trace_id, "span_id": body.span_id}
        change = JsonChange(
            agent_id=body.agent,
            state=body.state if has_state else MISSING,
            patch=body.patch,
            kind=body.kind,
            intent=body.intent,
            cause=Cause(**dict(body.cause)) if body.cause else None,
            agent_type=body.type,
            tags=body.tags,
            fields=fields | {"ext": ext},
        )
        after = extended(tip, change, secrets, _WRITER)
        if after is not tip and after.record is not None:
            services.pipeline.ingest([after.record], [after.message])
    return Written(version=after.head.version, hash=after.head.hash.hex(), logged=after is not tip)


@router.post("/heads", dependencies=[RESUME])
def post_heads(body: HeadsRequest, reader: ReaderDep) -> Response:
    """The latest version and hash of each of these agents that is stored."""
    query = "SELECT agent_id, version, hash FROM agents WHERE agent_id IN %(agents)s"
    rows = reader.engine.rows(query, {"agents": ["", *body.agents]})
    return as_json({name: {"version": version, "hash": digest} for name, version, digest in rows})


def _check(body: Mutation, tip: Tip, has_state: bool, erased: bool) -> None:
    version = tip.head.version
    if erased:
        raise Conflict(f"Agent {body.agent!r} was erased, and its id takes no more records.")
    if body.expected_version not in (None, version):
        found = f"is at version {version}" if tip.record else "has no record, so its version is -1"
        raise Conflict(f"Agent {body.agent!r} {found}, not {body.expected_version}.", version=version)
    if tip.record is None and (not has_state or body.kind != "mutate"):
        raise UnknownAgent(
            f"Agent {body.agent!r} has no record. Begin with its whole state.", agent_id=body.agent
        )


def _digest(body: Mutation, secrets: Secrets) -> str:
    """Without the patch's values and with secrets masked, since a hash of a weak secret gives it away."""
    steps = [(step.get("op"), step.get("path")) for step in body.patch or ()]
    parts = (body.state, steps, body.kind, body.intent)
    masker = Masker(secrets)
    text = "\n".join(masker.value(values.encode(part)) for part in parts)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _earlier(reader: Reader, agent_id: str, ext: dict[str, str]) -> Record | None:
    if (version := reader.first_version(agent_id, f"ext['{KEY}'] = %(key)s", key=ext[KEY])) is None:
        return None
    if (record := reader.record(agent_id, version)).ext != ext:
        raise Conflict(
            f"The idempotency key was used for another request, at version {version}.", version=version
        )
    return record


def _tip(reader: Reader, agent_id: str) -> Tip:
    try:
        records = reader.replay_records(agent_id, reader.latest(agent_id))
    except UnknownAgent:
        return Tip()
    return Tip(chain.replay(records), records[-1])
