"""Lists of agents and of one agent's records, a page at a time."""

from collections.abc import Mapping
from typing import Any, cast

from statelog_history.queries.describe import described
from statelog_history.reader import MAIN, Reader, hash_problem, link_problem
from statelog_schemas.api.fleet import AgentOrder, AgentsAnswer
from statelog_schemas.api.reading import AgentDetails, ChainProblem, CheckedRecord, LogAnswer
from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.errors import BrokenChain
from statelog_schemas.limits import TIME_US_MAX, VERSION_MAX
from statelog_schemas.record.chain import missing
from statelog_sinks.clickhouse.engine import bind

CHECKPOINTS_MAX = 1000
BRANCHES_MAX = 100
WORDS_MAX = 20

_TAG_PAIRS = "arrayMap((k, v) -> k || '=' || v, mapKeys(tags), mapValues(tags))"
_AGENT_ORDERS = {"recent": "time DESC, agent_id", "id": "agent_id", "versions": "version DESC, agent_id"}


def time_sql(time_us: int) -> str:
    """A time as SQL, moved into the range that records can have."""
    return f"fromUnixTimestamp64Micro(toInt64({min(max(time_us, 0), TIME_US_MAX)}), 'UTC')"


def equal_to(filters: Mapping[str, object]) -> str:
    """A condition that each column equals the parameter of its name. None means any value."""
    return " AND ".join(f"{name} = %({name})s" for name, value in filters.items() if value is not None) or "1"


def has_tags(tags: Mapping[str, str]) -> str:
    """A condition that the column `tags` has all of these."""
    condition = "hasAll(arrayZip(mapKeys(tags), mapValues(tags)), %(tags)s)"
    return bind(condition, {"tags": list(tags.items())}) if tags else "1"


def has_text(search: str, *columns: str) -> str:
    """A condition that one of the columns or of the tags' values holds what a person has typed, in any case.

    Space around the text is dropped. Text with a "=" is also looked for in the tags as NAME=VALUE, and its
    words may then be found apart, as in `loan customer=c-9`.
    """
    if not (search := search.strip()):
        return "1"
    names_tag = "=" in search
    texts = ", ".join(f"toString({column})" for column in columns)
    tags = _TAG_PAIRS if names_tag else "mapValues(tags)"
    within = f"arrayStringConcat(arrayConcat([{texts}], {tags}), '\\0')"
    words = search.split(maxsplit=WORDS_MAX) if names_tag else [search]
    return " AND ".join(
        bind(f"positionCaseInsensitiveUTF8({within}, %(word)s) > 0", {"word": word}) for word in words
    )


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
    """`search` is looked for in ids, types and tags. Among the recent, exact hits come first."""
    given = {"agent_type": agent_type, "ended": ended}
    where = [bind(equal_to(given), given), has_tags(tags or {}), has_text(search, "agent_id", "agent_type")]
    source, ordering = f"agents WHERE {' AND '.join(where)}", _AGENT_ORDERS[order]
    if order == "recent" and (text := search.strip()):
        is_exact = bind(f"(agent_id = %(text)s OR has({_TAG_PAIRS}, %(text)s))", {"text": text})
        ordering = f"{is_exact} DESC, {ordering}"
    page: list[Any] = reader.engine.dicts(
        f"SELECT * EXCEPT hash FROM {source} ORDER BY {ordering} LIMIT {limit:d} OFFSET {offset:d}"
    )
    return {"agents": page, "total": total_of(reader, source, len(page), limit, offset)}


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
        entries.append({**described(record), "problem": problem_json(problem) if problem else None})
    if newest:
        if end < last:
            reader.record(agent_id, last)
        return {"records": entries, "next": start - 1 if start > max(first, span.first) else None}
    return {"records": entries, "next": end + 1 if end < last else None}


def total_of(reader: Reader, source: str, shown: int, limit: int, offset: int) -> int:
    """How many rows a source has, of which a page has shown some."""
    if not offset and shown < limit:
        return shown
    return int(reader.engine.rows(f"SELECT count() FROM {source}")[0][0])


def problem_json(problem: BrokenChain) -> ChainProblem:
    return cast(ChainProblem, {"message": str(problem), **problem.facts})
