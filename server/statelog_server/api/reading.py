"""One agent's history: its states, its records, and what changed a value.

States and values are in logged form: plain JSON, with a tagged object for each other type.
"""

from typing import Annotated, Any

import orjson
from fastapi import APIRouter, Depends, Query, Response

from statelog_history.queries import blame, browse, fields
from statelog_history.queries.bisect import bisect
from statelog_history.queries.describe import attribution, described
from statelog_history.queries.points import Point
from statelog_history.queries.travel import locate
from statelog_history.reader import PAGE_BYTES, VERSION_MAX, Reader, hash_problem
from statelog_schemas.errors import NotFound
from statelog_schemas.record import Record, chain, encode_record
from statelog_schemas.record.framing import BATCH_MEDIA_TYPE, join_batch
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.diff import diff_ops
from statelog_schemas.state.patch import diff_logged
from statelog_schemas.state.pointer import MISSING
from statelog_schemas.times import format_us
from statelog_server.api.context import READ, RESUME, ServicesDep

FRESH_SECONDS_MAX = 30.0

router = APIRouter(prefix="/v1", tags=["reading"])

Agent = Annotated[str, Query(description="The agent's id.")]
Path = Annotated[str, Query(description="A JSON Pointer, such as /risk. Empty for the whole state.")]
Version = Annotated[int, Query(ge=0, le=VERSION_MAX)]
OptionalVersion = Annotated[int | None, Query(ge=0, le=VERSION_MAX)]
_POINT_TEXT = (
    "A version, a time, latest, checkpoint:NAME, before-alert:ID, before-cause:ID or before-change:PATH."
)
_BATCH: dict[int | str, Any] = {
    200: {"content": {BATCH_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}}
}


def _reader(
    services: ServicesDep,
    fresh: Annotated[bool, Query(description="First wait until all that was delivered is stored.")] = False,
) -> Reader:
    if fresh:
        services.pipeline.wait_stored(FRESH_SECONDS_MAX)
    return Reader(services.store)


async def _point(
    version: OptionalVersion = None,
    at: Annotated[str | None, Query(description='ISO 8601, or as in "10m ago". Inclusive.')] = None,
    checkpoint: str | None = None,
    before_alert: Annotated[str | None, Query(description="An alert's id.")] = None,
    before_cause: Annotated[str | None, Query(description="A cause's id.")] = None,
    before_change: Annotated[str | None, Query(description="A path: before its first change.")] = None,
) -> Point:
    return Point(version, at, checkpoint, before_alert, before_cause, before_change)


ReaderDep = Annotated[Reader, Depends(_reader)]
PointDep = Annotated[Point, Depends(_point)]


def as_json(body: Any) -> Response:
    """Written in one step, because FastAPI would walk a large state in Python first."""
    return Response(orjson.dumps(body), media_type="application/json")


def _batch(records: list[Record]) -> Response:
    return Response(join_batch(map(encode_record, records)), media_type=BATCH_MEDIA_TYPE)


@router.get("/replay", dependencies=[RESUME], response_class=Response, responses=_BATCH)
def get_replay(agent: Agent, point: PointDep, reader: ReaderDep) -> Response:
    """The nearest anchored record and those after it, up to a point, as a batch of Avro records."""
    records = reader.replay_records(agent, locate(reader, agent, point))
    chain.replay(records)
    return _batch(records)


@router.get("/records", dependencies=[RESUME], response_class=Response, responses=_BATCH)
def get_records(agent: Agent, reader: ReaderDep, first: Version = 0, last: Version = VERSION_MAX) -> Response:
    """The stored records of a range, as a batch of Avro records. Ask again from where a long one stops."""
    if not (records := reader.page(agent, first, last)):
        reader.latest(agent)
    for record in records:
        if problem := hash_problem(record):
            raise problem
    return _batch(records)


@router.get("/state", dependencies=[READ])
def get_state(agent: Agent, point: PointDep, reader: ReaderDep, path: Path = "") -> Response:
    """The state at a point, or one value in it. Without a point, the latest."""
    tokens = pointer.parse(path)
    head = reader.head(agent, locate(reader, agent, point))
    if (value := pointer.lookup(head.state, tokens)) is MISSING:
        raise NotFound(f"Version {head.version} of agent {agent!r} has nothing at {path!r}.", path=path)
    about = {"agent_id": agent, "version": head.version, "time": format_us(head.time_us)}
    return as_json({**about, "hash": head.hash.hex(), "path": path, "state": value})


@router.get("/diff", dependencies=[READ])
def get_diff(
    agent: Agent,
    reader: ReaderDep,
    start: Annotated[str, Query(alias="from", description=_POINT_TEXT)],
    end: Annotated[str, Query(alias="to", description=_POINT_TEXT)] = "latest",
    old: Annotated[bool, Query(description="Add the value that each step replaces or removes.")] = False,
) -> Response:
    """The RFC 6902 patch from one point to another."""
    before, after = (reader.head(agent, locate(reader, agent, Point.parse(text))) for text in (start, end))
    patch = diff_logged(before.state, after.state)
    if old:
        for step, op in zip(patch, diff_ops(before.state, after.state, portable=True), strict=True):
            step.update({"old": jsontext.loads(op.old)} if op.old else {})
    return as_json({"agent_id": agent, "from": before.version, "to": after.version, "patch": patch})


@router.get("/log", dependencies=[READ])
def get_log(
    agent: Agent,
    reader: ReaderDep,
    first: Version = 0,
    last: Version = VERSION_MAX,
    limit: Annotated[int, Query(ge=1, le=5000)] = 100,
    newest: Annotated[bool, Query(description="Take the end of the range rather than its start.")] = True,
) -> Response:
    """A page of records, in order of version. `next` is the next page's `last`, or its `first`.

    Old and new values and a cause's input are JSON text. A damaged record has a `problem`.
    """
    return as_json(browse.log(reader, agent, first, last, limit, newest))


@router.get("/blame", dependencies=[READ])
def get_blame(
    agent: Agent,
    path: Path,
    point: PointDep,
    reader: ReaderDep,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
) -> Response:
    """The changes to the value that lies at a path at that point, newest first.

    `old` or `new` is left out where there was no value. `next` holds the `version` and `path` of the
    next page.
    """
    version = locate(reader, agent, point)
    found, following, size = [], None, 0
    for change in blame.changes(reader, agent, path, version):
        entry = {**attribution(change.record), "path": change.path}
        for name, value in (("old", change.old), ("new", change.new)):
            if value is not MISSING:
                entry[name] = orjson.Fragment(text := orjson.dumps(value))
                size += len(text)
        found.append(entry)
        if len(found) == limit or size > PAGE_BYTES:
            if change.earlier_path is not None and change.record.version > reader.span(agent).first:
                following = {"version": change.record.version - 1, "path": change.earlier_path}
            break
    return as_json({"agent_id": agent, "version": version, "changes": found, "next": following})


@router.get("/annotate", dependencies=[READ])
def get_annotate(
    agent: Agent,
    point: PointDep,
    reader: ReaderDep,
    depth: Annotated[int | None, Query(ge=0, le=1000)] = None,
) -> Response:
    """Each field of the state at a point, with the last change to it. This replays the whole history."""
    version = locate(reader, agent, point)
    return as_json(
        {"agent_id": agent, "version": version, "fields": blame.annotate(reader, agent, version, depth)}
    )


@router.get("/bisect", dependencies=[READ])
def get_bisect(
    agent: Agent,
    expression: Annotated[str, Query(description="CEL, such as state.risk > 0.8.")],
    reader: ReaderDep,
    first: OptionalVersion = None,
    last: OptionalVersion = None,
) -> Response:
    """The first record after which an expression holds, or null."""
    record = bisect(reader, agent, expression, first, last)
    return as_json({"record": record and described(record)})


@router.get("/series", dependencies=[READ])
def get_series(
    agent: Agent,
    path: Path,
    reader: ReaderDep,
    first: Version = 0,
    last: Version = VERSION_MAX,
    points: Annotated[int, Query(ge=1, le=10_000)] = 500,
) -> Response:
    """A number over a range of versions. Each point has the extremes and the last value of its bucket."""
    return as_json(fields.series(reader, agent, path, first, last, points))


@router.get("/agent", dependencies=[READ])
def get_agent(agent: Agent, reader: ReaderDep) -> Response:
    """One agent's latest record, the extent of its history, its checkpoints and its branches."""
    return as_json(browse.summary(reader, agent))
