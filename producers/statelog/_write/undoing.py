"""What undo and redo take back. Their stacks are read from the log, so they outlive the process.

An undo names the change that it took back, and a redo the undo. Walking back from the head, each lets
the walk jump over all that it cancelled.
"""

from collections.abc import Iterator

from statelog._delivery.past import Past
from statelog.errors import NothingToUndo
from statelog_schemas.errors import Conflict
from statelog_schemas.merge import three_way
from statelog_schemas.merge.carried import CarriedDifference
from statelog_schemas.record import Record, chain
from statelog_schemas.state.jsontext import Json

# In `ext`, marks the undo of one past change. To the stacks it is a change like any other.
SELECTIVE = "selective"


def undo_target(past: Past, agent_id: str, version: int) -> Record:
    record_of = past.backwards(agent_id)
    while version > 0:
        record = record_of(version)
        if record.kind == "migrate":
            break
        if record.ops and not _is_undo(record):
            return record
        version = _before(record, _is_undo(record))
    raise NothingToUndo(f"Agent {agent_id!r} has no change to undo.")


def redo_target(past: Past, agent_id: str, version: int) -> Record:
    record_of = past.backwards(agent_id)
    while version > 0:
        record = record_of(version)
        if _is_undo(record):
            return record
        if record.kind == "migrate" or (record.ops and record.kind != "redo"):
            break
        version = _before(record, record.kind == "redo")
    raise NothingToUndo(f"Agent {agent_id!r} has no undo to redo.")


def without(past: Past, agent_id: str, version: int, latest: int) -> Json:
    """The logged state at `latest`, had the change of `version` not been made."""
    records = past.forwards(agent_id, version, latest)
    undone = chain.checked(next(records))
    if version == 0 or not undone.ops or undone.kind == "migrate":
        raise NothingToUndo(f"Version {version} of agent {agent_id!r} is not a change that can be undone.")
    before = past.at_version(agent_id, version - 1)
    head, state = chain.advance(before, undone), before.state
    while True:
        difference, in_the_way = CarriedDifference(head.state, state), list[Record]()
        head = chain.replay(_while_clear_of(difference, records, in_the_way), head)
        state = difference.applied_to(head.state)
        if not in_the_way:
            return state
        before, head = head, chain.advance(head, in_the_way[0])
        try:
            state = three_way.merge(before.state, state, head.state)
        except Conflict as overlap:
            raise Conflict(
                f"Version {version} of agent {agent_id!r} cannot be undone: "
                f"version {head.version} changed {overlap.path or 'the whole state'} too.",
                path=overlap.path,
                version=head.version,
            ) from None


def _while_clear_of(
    difference: CarriedDifference, records: Iterator[Record], in_the_way: list[Record]
) -> Iterator[Record]:
    """The next records, until one touches the difference. That one is put in `in_the_way`."""
    for record in records:
        if not difference.carry_past(record.ops):
            in_the_way.append(record)
            return
        yield record


def _is_undo(record: Record) -> bool:
    return record.kind == "undo" and SELECTIVE not in record.ext


def _before(record: Record, jump: bool) -> int:
    return min(record.version, record.parents[0].version if jump and record.parents else record.version) - 1
