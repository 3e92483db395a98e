"""Finding a piece of text in all that agents held, passed to tools or were alerted on, branches included.

ClickHouse scans the log for candidates, and only those are read here, to name the field. There are three
sources: records that hold the text, strings in which appends completed it, and alerts.
"""

import heapq
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any, Literal, NamedTuple

from statelog_history.queries.streamed_text import StreamedMatch, matches_across_appends, streaming_agents_sql
from statelog_history.queries.text_pattern import TextPattern
from statelog_history.reader import NOT_OFF_LINE, PAGE_BYTES, Reader
from statelog_schemas.errors import InvalidInput, Unavailable
from statelog_schemas.record import Record
from statelog_schemas.record.calls import CALLS, causes_of
from statelog_schemas.state import jsontext, pointer
from statelog_schemas.state.jsontext import Json
from statelog_sinks.clickhouse.engine import Engine, QueryFailed, bind
from statelog_sinks.clickhouse.lines import hash_prefix
from statelog_sinks.clickhouse.rows import ENTRY_SQL, entry_of

CANDIDATES_PER_QUERY = 50_000
RECORDS_PER_QUERY = 500
AGENTS_PER_REPLAY = 100

# "removed" is a value as it was taken out of the state. "cause" is a call's kind, name or id. "id" is the
# agent's own id, type or writer, or another agent's id in its parents or its clock.
Part = Literal[
    "state", "removed", "input", "output", "error", "cause", "intent", "tags", "metadata", "id", "alert"
]

# Columns that differ from record to record.
_CONTENT = (
    "anchor_state", "anchor_metadata", "intent", "cause_kind", "cause_name", "cause_id", "cause_input",
    "cause_error", f"ext['{CALLS}']",
)  # fmt: skip
_CONTENT_ARRAYS = "ops.path", "ops.old", "ops.new"
# Those that many records of an agent repeat. Only the first record to have a value is read.
_LABELS = "agent_id", "agent_type", "writer", "trace_id"
_LABEL_ARRAYS = (
    "mapKeys(tags)", "mapValues(tags)", "mapKeys(ext)", "mapValues(ext)", "mapKeys(clock)",
    "parents.agent_id", "mapKeys(anchor_clock)", "mapKeys(anchor_resources)",
)  # fmt: skip
_ALERT_TEXTS = "summary", "path", "intent"
_ALERT_JSON = "values", "cause"
_ALERT_CONTAINERS = "related", "labels", "annotations", "tags"


class Hit(NamedTuple):
    """One place that holds the text. `path` is a JSON Pointer into the `part`, and may be empty."""

    agent_id: str
    version: int
    path: str
    part: Part
    # Whether the record is off the main line.
    on_branch: bool
    excerpt: str


class _Place(NamedTuple):
    part: Part
    path: str
    excerpt: str
    # Whether later records hold it again with no change, as they do tags and the state in an anchor.
    repeats: bool = False


def find_text(reader: Reader, pattern: TextPattern, agents: str = "1", alerts: str = "1") -> Iterator[Hit]:
    """The hits in order of agent and version. It reads on only as far as they are taken.

    `agents` is an SQL condition on `agent_id` alone, and `alerts` a further one on the table `alert_log`.
    A value is a hit at the version that wrote it, and at the one that removed it. Streamed text is a hit
    at the version that completed it. Hashes are not checked, so a damaged record is searched as it is.
    """
    engine = reader.engine
    sources = (
        _in_records(engine, pattern, agents),
        _in_streams(reader, pattern, agents),
        _in_alerts(engine, pattern, f"({agents}) AND ({alerts})"),
    )
    for _, own in groupby(heapq.merge(*sources, key=lambda each: each[0][:2]), lambda each: each[0].agent_id):
        seen: dict[tuple[Part, str, bool], int] = {}
        for hit, repeats in own:
            place = hit.part, hit.path, hit.on_branch
            known = place in seen or (hit.part, hit.path, False) in seen
            if seen.get(place) != hit.version and not (repeats and known):
                seen[place] = hit.version
                yield hit


def _in_records(engine: Engine, pattern: TextPattern, agents: str) -> Iterator[tuple[Hit, bool]]:
    for keys in _batches(_candidates(engine, pattern, agents)):
        names = bind("agent_id IN %(agents)s", {"agents": sorted({name for name, _ in keys})})
        rows = _ask(
            engine,
            f"""SELECT {ENTRY_SQL}, NOT (_wrong_hash = '' AND {NOT_OFF_LINE.format(agents=names)}) AS aside
            FROM records WHERE {names} AND {bind("(agent_id, version) IN %(keys)s", {"keys": keys})}
            ORDER BY agent_id, version, aside LIMIT 1 BY agent_id, version, hash, _wrong_hash""",
        )
        for row in rows:
            record = entry_of(row).record
            for part, path, excerpt, repeats in _places(record, pattern):
                yield Hit(record.agent_id, record.version, path, part, bool(row[-1]), excerpt), repeats


def _candidates(engine: Engine, pattern: TextPattern, agents: str) -> Iterator[list[Any]]:
    """The agent, version and size of each record that may hold the text."""
    held = pattern.held_sql("each")
    content = " OR ".join(
        [*map(pattern.held_sql, _CONTENT), *(f"arrayExists(each -> {held}, {c})" for c in _CONTENT_ARRAYS)]
    )
    labels = ", ".join(f"arrayFilter(each -> {held}, {c})" for c in _LABEL_ARRAYS)
    labels += "".join(f", if({pattern.held_sql(c)}, [toString({c})], [])" for c in _LABELS)
    after = "1"
    while True:
        rows = _ask(
            engine,
            f"""SELECT agent_id, version, bytes FROM (
                SELECT agent_id, version, byteSize(ops, anchor_state, cause_input, ext) AS bytes,
                    {content} AS in_content, arrayConcat({labels}) AS labels
                FROM records WHERE ({agents}) AND {after} AND (in_content OR notEmpty(labels))
            ) ORDER BY agent_id, version
            LIMIT 1 BY agent_id, if(in_content, (version, 0), (-1, sipHash64(labels)))
            LIMIT {CANDIDATES_PER_QUERY}""",
        )
        yield from rows
        if len(rows) < CANDIDATES_PER_QUERY:
            return
        after = bind(
            "(agent_id > %(agent)s OR (agent_id = %(agent)s AND version > %(version)s))",
            {"agent": rows[-1][0], "version": rows[-1][1]},
        )


def _batches(candidates: Iterator[list[Any]]) -> Iterator[list[tuple[str, int]]]:
    keys, total = [], 0
    for agent_id, version, size in candidates:
        keys.append((agent_id, version))
        if (total := total + size) >= PAGE_BYTES or len(keys) >= RECORDS_PER_QUERY:
            yield keys
            keys, total = [], 0
    if keys:
        yield keys


def _places(record: Record, pattern: TextPattern) -> Iterator[_Place]:
    def within(part: Part, value: Json, path: str = "", repeats: bool = False) -> list[_Place]:
        return [_Place(part, path + at, excerpt, repeats) for at, excerpt in _search(value, pattern)]

    for op in record.ops:
        written = within("state", _parsed(op.new), op.path)
        still_there = {place.path for place in written}
        yield from written
        yield from (
            each for each in within("removed", _parsed(op.old), op.path) if each.path not in still_there
        )
        tokens = op.path.split("/")
        if (excerpt := pattern.excerpt(op.path)) is not None:
            depth = next((at for at, token in enumerate(tokens, 1) if pattern.excerpt(token)), len(tokens))
            yield _Place("state", "/".join(tokens[:depth]), excerpt, repeats=True)
    for call in causes_of(record):
        yield from within("input", _parsed(call.input))
        yield from within("output", _parsed(call.output))
        yield from within("error", call.error)
        for name in ("kind", "name", "id"):
            yield from within("cause", getattr(call, name), f"/{name}")
    yield from within("intent", record.intent)
    yield from within("tags", record.tags, repeats=True)
    yield from within(
        "metadata", {name: text for name, text in record.ext.items() if name != CALLS}, repeats=True
    )
    ids = [("agent_id", record.agent_id), ("type", record.agent_type), ("writer", record.writer)]
    ids += [("trace_id", record.trace_id), *(("parents", each.agent_id) for each in record.parents)]
    ids += [("clock", name) for name in record.clock]
    if anchor := record.anchor:
        yield from within("state", _parsed(anchor.state), repeats=True)
        yield from within("metadata", _parsed(anchor.metadata), repeats=True)
        ids += [
            *(("clock", name) for name in anchor.clock),
            *(("resources", name) for name in anchor.resources),
        ]
    for field, name in ids:
        yield from within("id", name, f"/{field}", repeats=True)


def _in_streams(reader: Reader, pattern: TextPattern, agents: str) -> Iterator[tuple[Hit, bool]]:
    names = (name for (name,) in _ask(reader.engine, streaming_agents_sql(pattern, agents)))
    while some := list(islice(names, AGENTS_PER_REPLAY)):
        chosen = bind("agent_id IN %(agents)s", {"agents": some})
        off_line = set(map(tuple, _ask(reader.engine, f"SELECT * FROM off_line WHERE {chosen}")))
        records = (entry.record for entry in reader.entries(some, branches=True))
        for _, own in groupby(records, lambda record: record.agent_id):
            for match in matches_across_appends(own, pattern):
                yield _streamed_hit(match, off_line), False


def _streamed_hit(match: StreamedMatch, off_line: set[tuple[Any, ...]]) -> Hit:
    record = match.record
    on_branch = (record.agent_id, record.version, hash_prefix(record.hash.hex())) in off_line
    return Hit(record.agent_id, record.version, match.path, "state", on_branch, match.excerpt)


def _in_alerts(engine: Engine, pattern: TextPattern, where: str) -> Iterator[tuple[Hit, bool]]:
    """Every stored report of an alert counts, and what people wrote as they acknowledged it."""
    fields = {name: f"`{name}`" for name in (*_ALERT_TEXTS, *_ALERT_JSON)}
    fields |= {name: f"toJSONString({name})" for name in _ALERT_CONTAINERS} | {"acknowledged": "notes"}
    rows = _ask(
        engine,
        f"""SELECT DISTINCT agent_id, version, {", ".join(fields.values())} FROM alert_log LEFT JOIN (
            SELECT alert_id AS id, arrayStringConcat(groupArray(author || ': ' || reason), '\\n') AS notes
            FROM acknowledgement_log GROUP BY alert_id
        ) AS taken USING id
        WHERE {where} AND ({" OR ".join(map(pattern.held_sql, fields.values()))})
        ORDER BY agent_id, version""",
    )
    for agent_id, version, *texts in rows:
        for name, text in zip(fields, texts, strict=True):
            value = _parsed(text) if name in (*_ALERT_JSON, *_ALERT_CONTAINERS) else text
            for path, excerpt in _search(value, pattern):
                yield Hit(agent_id, version, f"/{name}{path}", "alert", False, excerpt), False


def _search(document: Json, pattern: TextPattern) -> Iterator[tuple[str, str]]:
    """The path of each key, string and number that holds the text, with an excerpt."""
    waiting = [("", "", document)]
    while waiting:
        path, key, value = waiting.pop()
        text = value if type(value) is str else jsontext.dumps(value) if type(value) in (int, float) else ""
        if excerpt := pattern.excerpt(text) or pattern.excerpt(key):
            yield path, excerpt
        if type(value) is dict:
            waiting += reversed([(f"{path}/{pointer.escape(k)}", k, each) for k, each in value.items()])
        elif type(value) is list:
            waiting += reversed([(f"{path}/{at}", "", each) for at, each in enumerate(value)])


def _parsed(text: str) -> Json:
    """What is not JSON, such as an input that was cut short, is searched as one string."""
    try:
        return jsontext.loads(text) if text else ""
    except InvalidInput:
        return text


def _ask(engine: Engine, query: str) -> list[list[Any]]:
    """The text may be what somebody wants erased, so it stays out of the query log and out of errors."""
    try:
        return engine.rows(f"{query} SETTINGS log_queries = 0")
    except (QueryFailed, Unavailable) as error:
        if not (reason := error.facts.get("reason")):
            raise
        raise type(error)(f"ClickHouse could not search the log: {reason}.", reason=reason) from None
