"""One agent's history: its states, its records, and what changed a value.

States and values are in logged form: plain JSON, with a tagged object for each other type.
"""

from typing import Any

from statelog_history.queries import blame, browse
from statelog_history.queries.bisect import bisect
from statelog_history.queries.branches import line_of
from statelog_history.queries.describe import described
from statelog_history.queries.points import LATEST, Point
from statelog_history.queries.series import series
from statelog_history.queries.travel import locate, records_to
from statelog_history.reader import Reader, hash_problem, unknown_agent
from statelog_schemas.api import reading as api
from statelog_schemas.errors import NotFound
from statelog_schemas.record import chain, encode_record
from statelog_schemas.record.framing import join_batch
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.diff import diff_ops
from statelog_schemas.state.patch import diff_logged
from statelog_schemas.state.pointer import MISSING
from statelog_schemas.times import format_us
from statelog_server.api import lanes
from statelog_server.api.context import CallerDep, ReaderDep, SelfLimitedServicesDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import READ, RESUME
from statelog_server.conversation.traits import traits_of

routes = Routes("reading")


def _point(request: api.PointRequest[Any]) -> Point:
    return Point(
        request.version,
        request.at,
        request.checkpoint,
        request.before_alert,
        request.before_cause,
        request.before_change,
    )


def _version(reader: Reader, request: api.PointRequest[Any]) -> int:
    return locate(reader, request.agent, _point(request))


@routes.add(RESUME, reads_store=False)
def get_replay(
    request: api.GetReplay, caller: CallerDep, services: SelfLimitedServicesDep, reader: ReaderDep
) -> bytes:
    """The nearest anchored record and those after it, up to a point, as a batch of Avro records."""
    if _point(request) == LATEST:
        if not services.ownership.may_read(request.agent, caller.team):
            raise unknown_agent(request.agent)
        records = services.active.latest(request.agent, lambda: services.make_readable(request.agent)).records
        if not records:
            raise unknown_agent(request.agent)
    else:
        services.make_readable(request.agent)
        chain.replay(records := records_to(reader, request.agent, _point(request)))
    return join_batch(map(encode_record, records))


@routes.add(RESUME)
def get_records(request: api.GetRecords, reader: ReaderDep) -> bytes:
    """The stored records of a range, as a batch of Avro records. Ask again from where a long one stops."""
    if not (records := reader.page(request.agent, request.first, request.last)):
        reader.latest(request.agent)
    for record in records:
        if problem := hash_problem(record):
            raise problem
    return join_batch(map(encode_record, records))


@routes.add(READ)
def get_state(request: api.GetState, reader: ReaderDep) -> api.StateAnswer:
    """The state at a point, or one value in it. Without a point, the latest."""
    reader = line_of(reader, request.agent, request.writer)
    agent, path = request.agent, request.path
    tokens = pointer.parse(path)
    head = chain.replay(records_to(reader, agent, _point(request)))
    if (value := pointer.lookup(head.state, tokens)) is MISSING:
        raise NotFound(f"Version {head.version} of agent {agent!r} has nothing at {path!r}.", path=path)
    return {
        "agent_id": agent,
        "version": head.version,
        "time": format_us(head.time_us),
        "hash": head.hash.hex(),
        "path": path,
        "state": value,
    }


@routes.add(READ)
def get_diff(request: api.GetDiff, reader: ReaderDep) -> api.DiffAnswer:
    """The RFC 6902 patch from one point to another."""
    reader = line_of(reader, request.agent, request.writer)
    agent, points = request.agent, (request.start, request.end)
    before, after = (chain.replay(records_to(reader, agent, Point.parse(text))) for text in points)
    patch: list[Any] = diff_logged(before.state, after.state)
    if request.old:
        for step, op in zip(patch, diff_ops(before.state, after.state, portable=True), strict=True):
            step.update({"old": jsontext.loads(op.old)} if op.old else {})
    return {"agent_id": agent, "from": before.version, "to": after.version, "patch": patch}


@routes.add(READ)
def get_log(request: api.GetLog, reader: ReaderDep) -> api.LogAnswer:
    """A page of records, in order of version. `next` is the next page's `last`, or its `first`.

    Old and new values and a cause's input are JSON text. A damaged record has a `problem`.
    """
    reader = line_of(reader, request.agent, request.writer)
    return browse.log(reader, request.agent, request.first, request.last, request.limit, request.newest)


@routes.add(READ, lanes.SCANS)
def get_blame(request: api.GetBlame, reader: ReaderDep) -> api.BlameAnswer:
    """The changes to the value that lies at a path at that point, newest first.

    `old` or `new` is left out where there was no value. `next` holds the `version` and `path` of the
    next page.
    """
    reader = line_of(reader, request.agent, request.writer)
    return blame.page(reader, request.agent, request.path, _version(reader, request), request.limit)


@routes.add(READ, lanes.SCANS)
def get_annotate(request: api.GetAnnotate, reader: ReaderDep) -> api.AnnotateAnswer:
    """Each field of the state at a point, with the last change to it. This replays the whole history."""
    version = _version(reader, request)
    found = blame.annotate(reader, request.agent, version, request.depth)
    return {"agent_id": request.agent, "version": version, "fields": found}


@routes.add(READ, lanes.SCANS)
def get_bisect(request: api.GetBisect, reader: ReaderDep) -> api.BisectAnswer:
    """The first record after which an expression holds, or null."""
    record = bisect(reader, request.agent, request.expression, request.first, request.last)
    return {"record": described(record) if record else None}


@routes.add(READ, lanes.SCANS)
def get_series(request: api.GetSeries, reader: ReaderDep) -> api.SeriesAnswer:
    """A number over a range of versions. Each point has the extremes and the last value of its bucket."""
    reader = line_of(reader, request.agent, request.writer)
    return series(
        reader, request.agent, request.path, request.first, request.last, request.points, request.version
    )


@routes.add(READ)
def get_agent(request: api.GetAgent, reader: ReaderDep) -> api.AgentDetails:
    """One agent's latest record, the extent of its history, its checkpoints and its branches."""
    found = browse.summary(reader, request.agent)
    found["has_calls"], found["has_messages"] = traits_of(reader, request.agent, found["version"])
    return found
