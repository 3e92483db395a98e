"""Lists of agents, of one agent's records, and of alerts, a page at a time."""

from collections.abc import Mapping
from typing import Any, cast

from statelog_history.queries.describe import described
from statelog_history.reader import MAIN, Reader, hash_problem, link_problem
from statelog_schemas.api.fleet import AgentOrder, AgentsAnswer, AlertsAnswer
from statelog_schemas.api.reading import AgentDetails, ChainProblem, CheckedRecord, LogAnswer
from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.errors import BrokenChain
from statelog_schemas.limits import TIME_US_MAX, VERSION_MAX
from statelog_schemas.record.chain import missing

CHECKPOINTS_MAX = 1000
BRANCHES_MAX = 100

_AGENT_ORDERS = {"recent": "time DESC, agent_id", "id": "agent_id", "versions": "version DESC, agent_id"}


def time_sql(time_us: int) -> str:
    """A time as SQL, moved into the range that records can have."""
    return f"fromUnixTimestamp64Micro(toInt64({min(max(time_us, 0), TIME_US_MAX)}), 'UTC')"


def equal_to(filters: Mapping[str, object]) -> str:
    """A condition that each column equals the parameter of its name. None means any value."""
    return " AND ".join(f"{name} = %({name})s" for name, value in filters.items() if value is not None) or "1"


def agents(
    reader: Reader,
    *,
    search: str = "",
    agent_type: str | None = None,
    tags: Mapping[str, str] | None = None,
    ended: bool | None = None,
    order: AgentOrder = "recent",
    limit: int = 100,
    offset: int = 0,
) -> AgentsAnswer:
    """`search` is looked for in ids, types and the values of tags, in any case."""
    given: dict[str, Any] = {"agent_type": agent_type, "ended": ended}
    where = equal_to(given)
    if search:
        text = "arrayStringConcat(arrayConcat([agent_id, toString(agent_type)], mapValues(tags)), '\\0')"
        where += f" AND positionCaseInsensitiveUTF8({text}, %(search)s) > 0"
    if tags:
        where += " AND hasAll(arrayZip(mapKeys(tags), mapValues(tags)), %(tags)s)"
    given.update(search=search, tags=list((tags or {}).items()), limit=limit, offset=offset)
    page: list[Any] = reader.engine.dicts(
        f"""SELECT * EXCEPT hash FROM agents WHERE {where}
        ORDER BY {_AGENT_ORDERS[order]} LIMIT %(limit)s OFFSET %(offset)s""",
        given,
    )
    return {"agents": page, "total": _total(reader, f"agents WHERE {where}", given, len(page))}


def summary(reader: Reader, agent_id: str) -> AgentDetails:
    """One agent's latest record, with its extent, its latest checkpoints and its branches."""
    first, last = reader.span(agent_id)
    given = {"agent": agent_id, "first": first}
    found = reader.engine.dicts("SELECT * FROM agents WHERE agent_id = %(agent)s", given)
    started = reader.engine.rows(f"SELECT min(time) FROM records WHERE {MAIN} AND version = %(first)s", given)
    checkpoints = reader.engine.dicts(
        f"""SELECT DISTINCT version, time, intent AS name FROM records WHERE {MAIN} AND kind = 'checkpoint'
        ORDER BY version DESC LIMIT {CHECKPOINTS_MAX}""",
        given,
    )
    branches = reader.engine.dicts(
        f"""SELECT writer, reason, min(version) AS first_version, max(version) AS last_version,
            count() AS records, argMax(hash, version) AS tip_hash, max(time) AS last_time
        FROM branches WHERE agent_id = %(agent)s
        GROUP BY writer, reason ORDER BY first_version, writer LIMIT {BRANCHES_MAX}""",
        given,
    )
    details = {
        **(found[0] if found else {"agent_id": agent_id}),
        "first_version": first,
        "version": last,
        "started": started[0][0],
        "checkpoints": checkpoints[::-1],
        "branches": branches,
    }
    return cast(AgentDetails, details)


def log(
    reader: Reader,
    agent_id: str,
    first: int = 0,
    last: int = VERSION_MAX,
    limit: int = 100,
    newest: bool = True,
) -> LogAnswer:
    """A page of records in order of version: the newest ones of a range, or its oldest.

    Damage does not hide the rest: a record's `problem` says that it fails its hash, or what is wrong
    between it and the version before. `next` is the `last` (or `first`) of the following page.
    """
    span = reader.span(agent_id)
    last = min(last, span.last)
    page = reader.page(agent_id, first, last, limit, from_end=newest)
    if not page:
        if span.first <= last >= first:
            reader.record(agent_id, last)  # The whole range is a gap, and this says so.
        return {"records": [], "next": None}
    start, end = page[0].version, page[-1].version
    earlier = reader.page(agent_id, 0, start - 1, 1, from_end=True) if start > span.first else []
    entries: list[CheckedRecord] = []
    for before, record in zip([earlier[0] if earlier else None, *page], page, strict=False):
        check_cancelled()
        problem = hash_problem(record) or (link_problem(before, record) if before else None)
        if not problem and before is None and record.anchor is None:
            problem = missing(agent_id, record.version - 1)
        entries.append({**described(record), "problem": _shown(problem)})
    if newest:
        if end < last:
            reader.record(agent_id, last)
        return {"records": entries, "next": start - 1 if start > max(first, span.first) else None}
    return {"records": entries, "next": end + 1 if end < last else None}


def alerts(
    reader: Reader,
    filters: Mapping[str, str | None],
    *,
    since_us: int = 0,
    until_us: int = TIME_US_MAX,
    limit: int = 100,
    offset: int = 0,
) -> AlertsAnswer:
    """Alerts that began in a range of time, newest first. `filters` are columns of the view `alerts`."""
    where = f"{equal_to(filters)} AND started BETWEEN {time_sql(since_us)} AND {time_sql(until_us)}"
    given = {**filters, "limit": limit, "offset": offset}
    page: list[Any] = reader.engine.dicts(
        f"SELECT * FROM alerts WHERE {where} ORDER BY started DESC, id LIMIT %(limit)s OFFSET %(offset)s",
        given,
    )
    return {"alerts": page, "total": _total(reader, f"alerts WHERE {where}", given, len(page))}


def _total(reader: Reader, source: str, given: dict[str, Any], shown: int) -> int:
    if not given["offset"] and shown < given["limit"]:
        return shown
    return int(reader.engine.rows(f"SELECT count() FROM {source}", given)[0][0])


def _shown(problem: BrokenChain | None) -> ChainProblem | None:
    return cast(ChainProblem, {"message": str(problem), **problem.facts}) if problem else None
