"""Consistent snapshots: a version for each agent of a group, none of which has seen beyond another's."""

from typing import Any

from statelog_history.queries import bulk
from statelog_history.queries.browse import time_sql
from statelog_history.queries.reach import first_to_see, seen_by
from statelog_history.queries.states import heads_at
from statelog_history.reader import Reader
from statelog_schemas.api.causality import MessageInFlight, SnapshotAnswer
from statelog_schemas.errors import InvalidInput, UnknownAgent
from statelog_schemas.record import Ref
from statelog_schemas.record.chain import CLOCK_SKEW_US_MAX
from statelog_schemas.record.clocks import RECEIVED, TASK
from statelog_schemas.times import format_us

AGENTS_MAX = 1000
IN_FLIGHT_MAX = 10_000

_CUT = bulk.version_of("versions")


def snapshot(reader: Reader, agents: list[str], moment: int | Ref) -> SnapshotAnswer:
    """The latest such versions at a time, or at the time of a record, which is then part of the snapshot.

    An agent whose clock is behind is moved back to before it heard of the others' future.
    """
    time_us = reader.record(*moment).time_us if isinstance(moment, Ref) else moment
    agents = sorted({*agents, *([moment.agent_id] if isinstance(moment, Ref) else [])})
    if not 0 < len(agents) <= AGENTS_MAX:
        raise InvalidInput(f"A snapshot is of 1 to {AGENTS_MAX:,} agents, and {len(agents):,} were chosen.")
    bounds = _at_time(reader, agents, time_us)
    if isinstance(moment, Ref):
        seen = seen_by(reader, moment)
        bounds = {name: max(version, seen.get(name, -1)) for name, version in bounds.items()}
        bounds[moment.agent_id] = moment.version
    too_late = first_to_see(reader, {name: version + 1 for name, version in bounds.items()})
    cut = {name: too_late[name] - 1 for name in bounds}
    places = [Ref(name, version) for name, version in cut.items() if version >= 0]
    # Where a plain replay fails, the reader names what is wrong.
    heads = {name: head or reader.head(name, cut[name]) for name, head in heads_at(reader, places)}
    return {
        "time": format_us(time_us),
        "agents": [
            {"agent_id": name, "version": head.version, "time": format_us(head.time_us), "state": head.state}
            for name, head in heads.items()
        ],
        "not_started": [name for name in agents if name not in heads],
        "in_flight": _in_flight(reader, cut, time_us),
    }


def _given(cut: dict[str, int]) -> dict[str, Any]:
    return bulk.packed(agents=cut, versions=cut.values())


def _at_time(reader: Reader, agents: list[str], time_us: int) -> dict[str, int]:
    rows = reader.engine.rows(
        f"""WITH time <= {time_sql(time_us)} AS made
        SELECT agent_id, max(if(made, version, -1)) AS before, countIf(NOT made) > 0 AND (
            before > minIf(version, NOT made)
            OR argMinIf(dateDiff('microsecond', _arrival, time), version, NOT made) > {CLOCK_SKEW_US_MAX})
        FROM main_line WHERE agent_id IN {bulk.AGENTS} GROUP BY agent_id""",
        bulk.packed(agents=agents),
    )
    found = {row[0]: row[1] for row in rows}
    if unknown := [name for name in agents if name not in found]:
        raise UnknownAgent(f"No record of agent {unknown[0]!r} is stored.", agent_id=unknown[0])
    # Only for an agent whose clock has jumped does it take more than the records' own times.
    for name in (name for name, _, jumped in rows if jumped):
        before, _ = reader.around_time(name, time_us)
        found[name] = -1 if before is None else before
    return found


def _in_flight(reader: Reader, cut: dict[str, int], time_us: int) -> list[MessageInFlight]:
    """A row for each receiver that a message had yet to reach, or one if it never reached any."""
    rows: list[Any] = reader.engine.dicts(
        f"""SELECT sender, sent AS version, time, intent, task,
            receipt.1 AS receiver, receipt.2 AS received_version
        FROM (
            SELECT agent_id AS sender, version AS sent, time, intent, ext['{TASK}'] AS task FROM main_line
            WHERE agent_id IN {bulk.AGENTS} AND kind = 'send' AND version <= {_CUT}
        ) AS sends
        LEFT JOIN (
            SELECT sender, sent, groupArray((toNullable(receiver), toNullable(first), arrived)) AS receipts
            FROM (
                SELECT parent.1 AS sender, parent.2 AS sent, agent_id AS receiver, min(version) AS first,
                    max(if(agent_id IN {bulk.AGENTS}, version <= {_CUT}, time <= {time_sql(time_us)}))
                        AS arrived
                FROM (
                    SELECT agent_id, version, time, if(kind = 'merge', parents[2], parents[1]) AS parent
                    FROM main_line WHERE arrayExists(name -> name IN {bulk.AGENTS}, parents.agent_id)
                        AND (kind IN ('receive', 'merge') OR mapContains(ext, '{RECEIVED}'))
                ) GROUP BY sender, sent, receiver
            ) GROUP BY sender, sent
        ) AS received USING (sender, sent)
        ARRAY JOIN arrayFilter(each -> NOT each.3, emptyArrayToSingle(receipts)) AS receipt
        ORDER BY sender, version, receiver LIMIT {IN_FLIGHT_MAX + 1}""",
        _given(cut),
    )
    if len(rows) > IN_FLIGHT_MAX:
        raise InvalidInput(f"More than {IN_FLIGHT_MAX:,} messages are in flight. Choose fewer agents.")
    return rows
