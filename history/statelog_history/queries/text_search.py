"""Finding a piece of text in the log, branches included.

ClickHouse scans for candidates, and only those are read here, to name the field. There are three sources:
records that hold the text, strings in which appends completed it, and alerts. An erasure looks through all
that is stored, with find_text(). A search looks through states and calls, with find_content(), and only
where the word index sends it.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby, islice
from typing import Any, NamedTuple

from statelog_history.queries.streamed_text import matches_across_appends, streaming_agents_sql
from statelog_history.queries.text_pattern import TextPattern, ask_privately
from statelog_history.queries.text_places import (
    Part,
    TextPlace,
    all_places,
    anchor_places,
    content_places,
    leaves,
    parsed,
)
from statelog_history.queries.word_index import CONTENT, CONTENT_ARRAYS, opening_anchors_sql
from statelog_history.reader import NOT_OFF_LINE, PAGE_BYTES, Reader
from statelog_schemas.errors import BrokenChain, NotFound, PatchError
from statelog_schemas.record import Record
from statelog_schemas.record.calls import StoredCall
from statelog_schemas.state import pointer
from statelog_sinks.clickhouse.engine import Engine, bind
from statelog_sinks.clickhouse.lines import hash_prefix
from statelog_sinks.clickhouse.rows import ENTRY_SQL, entry_of

CANDIDATES_PER_QUERY = 50_000
# The first query is small, since a page of hits often needs no more.
RECORDS_AT_FIRST, RECORDS_PER_QUERY = 60, 500
AGENTS_PER_REPLAY = 100

# Beside the content, the columns that differ from record to record.
_DETAILS = "anchor_state", "anchor_metadata", "intent", "cause_kind", "cause_name", "cause_id"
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
    # Those of the record. An alert has none of them.
    agent_type: str = ""
    writer: str = ""
    time_us: int = 0
    call: StoredCall | None = None


# A hit, and whether it may only repeat an earlier one.
_Found = tuple[Hit, bool]


def find_text(reader: Reader, pattern: TextPattern, agents: str = "1", alerts: str = "1") -> Iterator[Hit]:
    """The hits in all that is stored, in order of agent and version. It reads on as far as they are taken.

    `agents` is an SQL condition on `agent_id` alone, and `alerts` a further one on the table `alert_log`.
    A value is a hit at the version that wrote it, and at the one that removed it. Streamed text is a hit
    at the version that completed it. Hashes are not checked, so a damaged record is searched as it is.
    """
    engine = reader.engine
    held = " OR ".join([_content_sql(pattern), *map(pattern.held_sql, _DETAILS)])
    labels = [f"arrayFilter(each -> {pattern.held_sql('each')}, {column})" for column in _LABEL_ARRAYS]
    labels += [f"if({pattern.held_sql(column)}, [toString({column})], [])" for column in _LABELS]
    candidates = _candidates(engine, agents, held, f"arrayConcat({', '.join(labels)})")
    return _merged(
        _in_records(engine, candidates, "1", lambda record: all_places(record, pattern)),
        _in_streams(reader, pattern, agents),
        _in_alerts(engine, pattern, f"({agents}) AND ({alerts})"),
    )


def find_content(
    reader: Reader, pattern: TextPattern, agents: list[str], records: str, streaming: list[str]
) -> Iterator[Hit]:
    """As find_text(), for states and calls alone, and without the records that have a wrong hash.

    `records` is an SQL condition for the records of `agents` to look in. Appends are joined for the agents
    in `streaming`, whatever that condition says.
    """
    engine, chosen = reader.engine, bind("agent_id IN %(agents)s", {"agents": agents})
    opening = {(name, version) for name, version in engine.rows(opening_anchors_sql(chosen))}
    is_list = _ListFinder(reader)

    def places(record: Record) -> Iterator[TextPlace]:
        yield from content_places(record, pattern, is_list)
        if (record.agent_id, record.version) in opening:
            yield from anchor_places(record, pattern, repeats=False)

    opens = bind("(agent_id, version) IN %(keys)s", {"keys": sorted(opening)}) if opening else "0"
    held = f"{_content_sql(pattern)} OR ({opens} AND {pattern.held_sql('anchor_state')})"
    sound = "_wrong_hash = ''"
    candidates = _candidates(engine, f"{chosen} AND {records} AND {sound}", held)
    sources = [_in_records(engine, candidates, sound, places)]
    if streaming:
        sources.append(_in_streams(reader, pattern, bind("agent_id IN %(agents)s", {"agents": streaming})))
    return _merged(*sources)


def _merged(*sources: Iterable[_Found]) -> Iterator[Hit]:
    for _, own in groupby(heapq.merge(*sources, key=lambda each: each[0][:2]), lambda each: each[0].agent_id):
        seen: dict[tuple[Any, ...], int] = {}
        for hit, repeats in own:
            place = hit.part, hit.path, hit.on_branch, hit.call and hit.call[:3]
            known = place in seen or (hit.part, hit.path, False, None) in seen
            if seen.get(place) != hit.version and not (repeats and known):
                seen[place] = hit.version
                yield hit


def _content_sql(pattern: TextPattern) -> str:
    arrays = (f"arrayExists(each -> {pattern.held_sql('each')}, {column})" for column in CONTENT_ARRAYS)
    return " OR ".join([*map(pattern.held_sql, CONTENT), *arrays])


def _candidates(
    engine: Engine, where: str, held: str, labels: str = "emptyArrayString()"
) -> Iterator[list[Any]]:
    """The agent, version and size of each record that may hold the text, or is the first with its labels."""
    after = "1"
    while True:
        rows = ask_privately(
            engine,
            f"""SELECT agent_id, version, bytes FROM (
                SELECT agent_id, version, byteSize(ops, anchor_state, cause_input, ext) AS bytes,
                    {held} AS in_content, {labels} AS labels
                FROM records WHERE ({where}) AND {after} AND (in_content OR notEmpty(labels))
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
    keys, total, most = [], 0, RECORDS_AT_FIRST
    for agent_id, version, size in candidates:
        keys.append((agent_id, version))
        if (total := total + size) >= PAGE_BYTES or len(keys) >= most:
            yield keys
            keys, total, most = [], 0, RECORDS_PER_QUERY
    if keys:
        yield keys


def _in_records(
    engine: Engine,
    candidates: Iterator[list[Any]],
    where: str,
    places: Callable[[Record], Iterable[TextPlace]],
) -> Iterator[_Found]:
    for keys in _batches(candidates):
        names = bind("agent_id IN %(agents)s", {"agents": sorted({name for name, _ in keys})})
        rows = ask_privately(
            engine,
            f"""SELECT {ENTRY_SQL}, NOT (_wrong_hash = '' AND {NOT_OFF_LINE.format(agents=names)}) AS aside
            FROM records
            WHERE {names} AND {bind("(agent_id, version) IN %(keys)s", {"keys": keys})} AND {where}
            ORDER BY agent_id, version, aside, hash LIMIT 1 BY agent_id, version, hash, _wrong_hash""",
        )
        for row in rows:
            record = entry_of(row).record
            yield from (_found(record, place, bool(row[-1])) for place in places(record))


def _found(record: Record, place: TextPlace, on_branch: bool) -> _Found:
    where = record.agent_id, record.version, place.path, place.part, on_branch
    hit = Hit(*where, place.excerpt, record.agent_type, record.writer, record.time_us, place.call)
    return hit, place.repeats


class _ListFinder:
    """Whether a path is a list after a record. The last state that it replayed answers while it says yes."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._replayed: tuple[str, int] | None = None
        self._state: Any = None

    def __call__(self, record: Record, path: str) -> bool:
        if self._replayed and self._replayed[0] == record.agent_id and self._has_list(path):
            return True
        if self._replayed != (record.agent_id, record.version):
            self._replayed = record.agent_id, record.version
            try:
                self._state = self._reader.head(*self._replayed).state
            except (BrokenChain, NotFound):
                self._state = None
        return self._has_list(path)

    def _has_list(self, path: str) -> bool:
        try:
            return type(pointer.lookup(self._state, pointer.parse(path))) is list
        except PatchError:
            return False


def _in_streams(reader: Reader, pattern: TextPattern, agents: str) -> Iterator[_Found]:
    names = (name for (name,) in ask_privately(reader.engine, streaming_agents_sql(pattern, agents)))
    while some := list(islice(names, AGENTS_PER_REPLAY)):
        chosen = bind("agent_id IN %(agents)s", {"agents": some})
        off_line = set(map(tuple, ask_privately(reader.engine, f"SELECT * FROM off_line WHERE {chosen}")))
        records = (entry.record for entry in reader.entries(some, branches=True))
        for _, own in groupby(records, lambda record: record.agent_id):
            for record, path, excerpt in matches_across_appends(own, pattern):
                on_branch = (record.agent_id, record.version, hash_prefix(record.hash.hex())) in off_line
                yield _found(record, TextPlace("state", path, excerpt), on_branch)


def _in_alerts(engine: Engine, pattern: TextPattern, where: str) -> Iterator[_Found]:
    """Every stored report of an alert counts, and what people wrote as they acknowledged it."""
    fields = {name: f"`{name}`" for name in (*_ALERT_TEXTS, *_ALERT_JSON)}
    fields |= {name: f"toJSONString({name})" for name in _ALERT_CONTAINERS} | {"acknowledged": "notes"}
    rows = ask_privately(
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
            value = parsed(text) if name in (*_ALERT_JSON, *_ALERT_CONTAINERS) else text
            for path, excerpt, _ in leaves(value, pattern):
                yield Hit(agent_id, version, f"/{name}{path}", "alert", False, excerpt), False
