"""Finding the version that a point names."""

from statelog_history.queries.points import Point
from statelog_history.reader import Reader
from statelog_schemas.errors import InvalidInput, NotFound, UnknownVersion
from statelog_schemas.record import Record
from statelog_schemas.record.calls import CALLS
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.times import now_us, parse_time

# SQL for a record of which any cause has the parameter `id`. The second part is spelled as the index
# by_other_cause is. The third finds the calls that release 0.1 logged as one, with an id such as "a, b".
HAS_CAUSE_ID = f"""%(id)s != '' AND (cause_id = %(id)s
    OR has(arrayMap(c -> c.1, JSONExtract(ext['{CALLS}'], 'Array(Tuple(id String))')), %(id)s)
    OR (position(cause_id, ', ') > 0 AND has(splitByString(', ', cause_id), %(id)s)))"""


def locate(reader: Reader, agent_id: str, point: Point) -> int:
    """The version of a point. One given by its number may yet turn out not to be stored."""
    if point.version is not None:
        return point.version
    if point.at is not None:
        return reader.version_at(agent_id, parse_time(point.at, now_us()))
    if point.checkpoint is not None:
        found = reader.last_version(
            agent_id, "kind = 'checkpoint' AND intent = %(name)s", name=point.checkpoint
        )
        return _found(reader, agent_id, found, f"no checkpoint named {point.checkpoint!r}")
    if point.before_alert is not None:
        return _before(agent_id, _alert_version(reader, agent_id, point.before_alert))
    if point.before_cause is not None:
        found = reader.first_version(agent_id, HAS_CAUSE_ID, id=point.before_cause)
        version = _found(reader, agent_id, found, f"no record with the cause id {point.before_cause!r}")
        return _before(agent_id, reader.record(agent_id, version).version)
    if point.before_change is not None:
        found = _first_change(reader, agent_id, point.before_change)
        return _before(agent_id, _found(reader, agent_id, found, f"never changed {point.before_change!r}"))
    return reader.latest(agent_id)


def records_to(reader: Reader, agent_id: str, point: Point) -> list[Record]:
    """What chain.replay() needs to reach a point."""
    if point.at is not None:
        return reader.replay_records_at(agent_id, parse_time(point.at, now_us()))
    return reader.replay_records(agent_id, locate(reader, agent_id, point))


def _first_change(reader: Reader, agent_id: str, path: str) -> int | None:
    tokens = pointer.parse(path)
    span = reader.span(agent_id)
    steps = reader.walk(agent_id, span.first, span.last)
    initial = pointer.lookup(next(steps)[1].state, tokens)
    for record, head in steps:
        value = pointer.lookup(head.state, tokens)
        if not jsontext.same(initial, value):
            return record.version
        # After an anchor it is an equal copy, and comparing with the copy is free.
        initial = value
    return None


def _alert_version(reader: Reader, agent_id: str, alert_id: str) -> int:
    found = reader.engine.rows("SELECT agent_id, version FROM alerts WHERE id = %(id)s", {"id": alert_id})
    if not found:
        raise NotFound(f"There is no alert with the id {alert_id!r}.")
    owner, version = found[0]
    if owner != agent_id:
        about = f"agent {owner!r}" if owner else "a whole type"
        raise InvalidInput(f"The alert {alert_id} is about {about}, not about {agent_id!r}.")
    return int(version)


def _found(reader: Reader, agent_id: str, version: int | None, lack: str) -> int:
    if version is None:
        reader.latest(agent_id)  # An unknown agent has an error of its own.
        raise UnknownVersion(f"Agent {agent_id!r} has {lack}.", agent_id=agent_id)
    return version


def _before(agent_id: str, version: int) -> int:
    if version <= 0:
        raise UnknownVersion(
            f"That was at version 0, and agent {agent_id!r} had no state before.", agent_id=agent_id
        )
    return version - 1
