"""Reading two runs from the store, with every hash checked, and comparing them."""

import re
from typing import NamedTuple

from statelog_history.reader import MAIN, Reader
from statelog_schemas.api import comparing as api
from statelog_schemas.errors import InvalidInput, LimitExceeded, NotFound
from statelog_schemas.limits import MIB
from statelog_schemas.prices import Prices
from statelog_schemas.record.calls import CALLS
from statelog_schemas.record.marks import RUN
from statelog_schemas.state.jsontext import Json
from statelog_server.comparing import showing
from statelog_server.comparing.alignment import align, parting_of
from statelog_server.comparing.calls import RunCall, own_ids, run_calls
from statelog_server.comparing.incidentals import Incidentals
from statelog_server.conversation.content import untagged
from statelog_server.conversation.message_list import system_prompt
from statelog_server.conversation.paging import storyline_of
from statelog_sinks.clickhouse.derived import DELTA_BYTES_SQL

# How many rows come before the parting, unless an offset is given.
ROWS_BEFORE = 3


class _Stretch(NamedTuple):
    agent_id: str
    first: int
    last: int
    is_earliest: bool
    runs: int
    run: int | None


class _Side(NamedTuple):
    stretch: _Stretch
    calls: list[RunCall]
    ids: set[str]


def compare(reader: Reader, request: api.GetCompare, prices: Prices) -> api.CompareAnswer:
    chosen = zip(request.agents, (request.run_a, request.run_b), strict=True)
    # Both are measured before either is read.
    stretches = [_stretch(reader, agent_id, run) for agent_id, run in chosen]
    a, b = sides = [_side(reader, each, request) for each in stretches]
    rows = align(a.calls, b.calls)
    incidentals = None if request.exact else Incidentals(a.ids | b.ids)

    def gap(versions: list[int]) -> api.StateGap:
        states = [
            _state(reader, it, version, incidentals) for it, version in zip(sides, versions, strict=True)
        ]
        return showing.state_gap(versions, states[0], states[1], request.text_max)

    end_state = gap([a.stretch.last, b.stretch.last])
    parting: api.Parting | None = None
    if place := parting_of(rows):
        found = zip((place.version_a, place.version_b), end_state["versions"], strict=True)
        versions = [last if version is None else version for version, last in found]
        state = end_state if versions == end_state["versions"] else gap(versions)
        parting = {"row": place.row, "reason": place.reason, "state": state}
    offset = max(0, place.row - ROWS_BEFORE) if place and request.offset is None else request.offset or 0
    return {
        "a": _shown(a, prices),
        "b": _shown(b, prices),
        "parted_at": parting["state"]["versions"] if parting else None,
        "summary": showing.summary(rows, place),
        "parting": parting,
        "end_state": end_state,
        "total_rows": len(rows),
        "differing_rows": sum(not row.is_same for row in rows),
        "offset": offset,
        "rows": showing.shown_rows(rows[offset : offset + request.limit], prices, request.text_max),
    }


def _stretch(reader: Reader, agent_id: str, run: str | None) -> _Stretch:
    earliest, latest = reader.span(agent_id)
    runs = reader.engine.rows(
        f"""SELECT ext['{RUN}'] AS run, min(version) AS first, max(version) FROM records
        WHERE {MAIN} AND run != '' AND version <= %(last)s GROUP BY run ORDER BY first""",
        {"agent": agent_id, "last": latest},
    )
    first, last, number = earliest, latest, None
    if run and (versions := re.fullmatch(r"([0-9]{1,18})?\.\.([0-9]{1,18})?", run)):
        first, last = int(versions[1] or earliest), int(versions[2] or latest)
        for version in {first, last} - {earliest, latest}:
            reader.record(agent_id, version)  # It raises if that version has expired, or is yet to come.
        if first > last:
            raise InvalidInput(f"The versions {run} end before they begin.")
    elif run:
        number = _run_number(agent_id, [each[0] for each in runs], run)
        _, first, last = runs[number - 1]
    _refuse_too_long(reader, agent_id, first, last)
    return _Stretch(agent_id, first, last, first == earliest, len(runs), number)


def _run_number(agent_id: str, ids: list[str], run: str) -> int:
    if run in ids:
        return ids.index(run) + 1
    if re.fullmatch(r"-?[0-9]{1,9}", run) and 1 <= abs(number := int(run)) <= len(ids):
        return number if number > 0 else len(ids) + 1 + number
    known = f"Its runs are numbered 1 to {len(ids):,}." if ids else "It has logged no runs."
    raise NotFound(f"Agent {agent_id!r} has no run {run!r}. {known} Versions are written as in 10..40.")


def _refuse_too_long(reader: Reader, agent_id: str, first: int, last: int) -> None:
    if last - first >= api.COMPARED_VERSIONS_MAX:
        raise _too_long(agent_id, f"{last - first + 1:,} versions", f"{api.COMPARED_VERSIONS_MAX:,}")
    [[size]] = reader.engine.rows(
        f"""SELECT sum(size) FROM (
            SELECT max({DELTA_BYTES_SQL} + length(cause_input) + length(ext['{CALLS}'])) AS size FROM records
            WHERE {MAIN} AND version BETWEEN %(first)s AND %(last)s GROUP BY version)""",
        {"agent": agent_id, "first": first, "last": last},
    )
    if size > api.COMPARED_BYTES_MAX:
        raise _too_long(agent_id, f"{size / MIB:,.1f} MiB of records", f"{api.COMPARED_BYTES_MAX // MIB} MiB")


def _too_long(agent_id: str, found: str, limit: str) -> LimitExceeded:
    return LimitExceeded(
        f"Agent {agent_id!r} has {found} to compare, and the limit is {limit}. "
        "Choose one of its runs, or versions as in 10..40."
    )


def _side(reader: Reader, stretch: _Stretch, request: api.GetCompare) -> _Side:
    agent_id, first, last, is_earliest, *_ = stretch
    steps = storyline_of(reader, agent_id, first, last, is_earliest=is_earliest).steps
    system = "" if is_earliest else system_prompt(reader.head(agent_id, first - 1).state)
    ids = own_ids(agent_id, steps)
    incidentals = None if request.exact else Incidentals(ids)
    calls = run_calls(steps, system, incidentals, tools_only=request.tools_only)
    if len(calls) > api.COMPARED_CALLS_MAX:
        raise _too_long(agent_id, f"{len(calls):,} calls", f"{api.COMPARED_CALLS_MAX:,}")
    return _Side(stretch, calls, ids)


def _state(reader: Reader, side: _Side, version: int, incidentals: Incidentals | None) -> Json:
    state = untagged(reader.head(side.stretch.agent_id, version).state)
    return incidentals.without(state) if incidentals else state


def _shown(side: _Side, prices: Prices) -> api.ComparedSide:
    stretch, calls = side.stretch, [call for call in side.calls if call.kind != "system"]
    return {
        "agent_id": stretch.agent_id,
        "first": stretch.first,
        "last": stretch.last,
        "runs": stretch.runs,
        "run": stretch.run,
        "calls": len(calls),
        "failed_calls": sum(bool(call.source.error) for call in calls),
        "usage": showing.total_usage(calls, prices),
    }
