"""The table `word_index`, which spares a search most of the log.

An agent's versions fall into *blocks* of 64. A block's row has each distinct word of its records once, and
the text that they streamed. A search scans those, and reads only the blocks that may hold its text.

The index is a cache, and a search is right however far it lags. A row's *fingerprint* is the sum of the
hashes of the records that it was made from. Wherever the stored records add up to something else, as after
a late record, a branch or a retention cut, they are *backlog*. A search reads the backlog itself, and the
server works it off in the background. So storing a record costs no more than it would without the index.

ClickHouse's own text index would be simpler. But it is built with each insert, and again with each merge.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from statelog_history.queries.streamed_text import completing_agents_sql, stretches_sql
from statelog_history.queries.text_pattern import TextPattern, ask_privately, words_sql
from statelog_schemas.record.calls import CALLS
from statelog_sinks.clickhouse.derived import HASH_PREFIX_SQL
from statelog_sinks.clickhouse.engine import Engine, bind
from statelog_sinks.clickhouse.store import Store

# Stored rows depend on this.
BLOCK_VERSIONS = 64
# Beside the state in an opening anchor, the columns of `records` that a search looks in.
CONTENT = "cause_input", "cause_error", f"ext['{CALLS}']"
CONTENT_ARRAYS = "ops.path", "ops.old", "ops.new"

AGENTS_PER_SLICE = 100_000
RECORDS_PER_BATCH = 10_000
# A search reads a backlog of this size in about the time that it takes to ask the index.
BACKLOG_RECORDS_MIN = 1_000
ROUND_SECONDS = 10.0
# Finding the backlog costs more as the log grows. The pause after a round is this many times that cost.
PAUSE_FACTOR = 20

_BLOCK = f"intDiv(version, {BLOCK_VERSIONS})"
_COLUMNS = "agent_id", "block", "version", "last", "fingerprint", "words", "streamed", "trimmed"


class VersionRange(NamedTuple):
    """Some of an agent's versions, all in one block."""

    agent_id: str
    first: int
    last: int

    @property
    def size(self) -> int:
        return self.last - self.first + 1

    @property
    def key(self) -> tuple[str, int]:
        return self.agent_id, self.first // BLOCK_VERSIONS


class _Row(NamedTuple):
    agent_id: str
    block: int
    version: int
    last: int
    fingerprint: int
    words: str
    streamed: list[str]
    trimmed: bool

    def extended(self, later: "_Row") -> "_Row":
        return self._replace(
            last=later.last,
            fingerprint=(self.fingerprint + later.fingerprint) % 2**64,
            words=" ".join(dict.fromkeys(f"{self.words} {later.words}".split(" "))),
            streamed=self.streamed + later.streamed,
            trimmed=self.trimmed or later.trimmed,
        )


def within(ranges: Sequence[VersionRange]) -> str:
    """The SQL condition for the records in these ranges."""
    if not ranges:
        return "0"
    return bind(
        """(agent_id, version) IN (SELECT name, toInt64(first) + toInt64(arrayJoin(range(size)))
            FROM system.one ARRAY JOIN %(names)s AS name, %(firsts)s AS first, %(sizes)s AS size)""",
        {
            "names": [each.agent_id for each in ranges],
            "firsts": [each.first for each in ranges],
            "sizes": [each.size for each in ranges],
        },
    )


def opening_anchors_sql(agents: str) -> str:
    """A query for the anchors with which a stored history begins, or goes on after a gap.

    Only these can hold what no stored op wrote.
    """
    return f"""SELECT agent_id, minIf(version, has_anchor) FROM (
            SELECT agent_id, version, has_anchor,
                version - toInt64(dense_rank() OVER (PARTITION BY agent_id ORDER BY version)) AS unbroken
            FROM records WHERE ({agents}) AND _wrong_hash = ''
        ) GROUP BY agent_id, unbroken HAVING max(has_anchor)"""


def slices(engine: Engine, start: str = "") -> Iterator[str]:
    """SQL conditions that share out the agents from `start` on, in order, so that no query has too many."""
    query = "SELECT agent_id FROM heads WHERE agent_id > %(start)s ORDER BY agent_id LIMIT 1 OFFSET %(skip)s"
    while found := engine.rows(query, {"start": start, "skip": AGENTS_PER_SLICE}):
        yield bind("agent_id >= %(start)s AND agent_id < %(end)s", {"start": start, "end": found[0][0]})
        start = found[0][0]
    yield bind("agent_id >= %(start)s", {"start": start})


def backlog(engine: Engine, agents: str) -> list[VersionRange]:
    """The records that the index does not speak for, in order. `agents` is a condition on `agent_id`."""
    rows = engine.rows(
        f"""SELECT agent_id, lowest, highest, last, fingerprint FROM (
            SELECT agent_id, {_BLOCK} AS block, min(version) AS lowest, max(version) AS highest,
                sum({HASH_PREFIX_SQL}) AS stored
            FROM records WHERE ({agents}) AND _wrong_hash = '' GROUP BY agent_id, block
        ) AS blocks LEFT JOIN (
            SELECT agent_id, block, last, fingerprint FROM word_index FINAL WHERE {agents}
        ) AS indexed USING (agent_id, block)
        WHERE stored != fingerprint ORDER BY agent_id, block"""
    )
    # Most often a block has only grown, and its row still speaks for its beginning.
    grown = {
        VersionRange(name, lowest, last): fingerprint
        for name, lowest, highest, last, fingerprint in rows
        if fingerprint and lowest <= last < highest
    }
    query = f"""SELECT agent_id, min(version), max(version), sum({HASH_PREFIX_SQL}) FROM records
        WHERE {within(list(grown))} AND _wrong_hash = '' GROUP BY agent_id, {_BLOCK}"""
    intact = {
        beginning
        for *where, stored in (engine.rows(query) if grown else ())
        if grown.get(beginning := VersionRange(*where)) == stored
    }
    return [
        VersionRange(name, last + 1 if (name, lowest, last) in intact else lowest, highest)
        for name, lowest, highest, last, _ in rows
    ]


def candidates(engine: Engine, pattern: TextPattern, agents: str) -> tuple[list[VersionRange], set[str]]:
    """The records that may hold the text, in order, and the agents whose appends may have completed it."""
    # The backlog comes first. A row that is written after it was read then only adds to what is found.
    unknown = backlog(engine, agents)
    query = f"""SELECT agent_id, version, last FROM word_index
        WHERE ({agents}) AND {pattern.among_words_sql("words")}"""
    ranges = sorted({*unknown, *map(VersionRange._make, ask_privately(engine, query))})

    stretches = f"SELECT agent_id, trimmed, arrayJoin(streamed) AS joined FROM word_index WHERE {agents}"
    lagging = bind("agent_id IN %(agents)s", {"agents": sorted({each.agent_id for each in unknown})})
    lagging = lagging if unknown else "0"
    completing = f"agent_id IN (SELECT agent_id FROM ({stretches}) WHERE {pattern.completed_sql('joined')})"
    first_half = f"""SELECT agent_id FROM word_index
        WHERE {completing} AND ({lagging} OR {pattern.first_half_among_words_sql("words")})"""
    # A branch may have come since a row was made, and then its pieces were joined wrongly.
    query = f"""SELECT agent_id FROM ({completing_agents_sql(pattern, stretches, first_half)})
        UNION ALL SELECT DISTINCT agent_id FROM off_line WHERE {agents}
        UNION ALL SELECT DISTINCT agent_id FROM records WHERE {lagging} AND has(ops.op, 'append')"""
    return ranges, {name for (name,) in ask_privately(engine, query)}


class WordIndexer:
    """Works off the backlog, on one of ClickHouse's threads. Several servers may do so at once."""

    def __init__(self, store: Store) -> None:
        self._store, self._engine = store, store.engine
        self._records_seen = 0
        self._next_round = 0.0

    def tick(self, is_stopping: Callable[[], bool]) -> None:
        """Call every ROUND_SECONDS. It does nothing while the log stands still."""
        if time.monotonic() < self._next_round:
            return
        [[records]] = self._engine.rows("SELECT count() FROM records")
        if records != self._records_seen and records >= BACKLOG_RECORDS_MIN:
            seconds = self.catch_up(BACKLOG_RECORDS_MIN, is_stopping)
            self._records_seen, self._next_round = records, time.monotonic() + PAUSE_FACTOR * seconds

    def catch_up(self, records_min: int = 0, is_stopping: Callable[[], bool] = lambda: False) -> float:
        """Index the backlog, unless it is small. Returns the seconds that it took to find."""
        seconds = 0.0
        for agents in slices(self._engine):
            began = time.monotonic()
            ranges = backlog(self._engine, agents)
            seconds += time.monotonic() - began
            if sum(each.size for each in ranges) < records_min:
                continue
            for batch in _batches(ranges):
                if is_stopping():
                    return seconds
                self._write(self._rows(batch))
        return seconds

    def _rows(self, ranges: list[VersionRange]) -> list[_Row]:
        """The new row of each range's block."""
        agents = bind("agent_id IN %(agents)s", {"agents": sorted({each.agent_id for each in ranges})})
        records = f"{agents} AND {within(ranges)} AND _wrong_hash = ''"
        # A retention cut makes an anchor an opening one. At a block's start that changes no fingerprint.
        opens = f"version % {BLOCK_VERSIONS} = 0 OR (agent_id, version) IN ({opening_anchors_sql(agents)})"
        texts = [*CONTENT, *(f"arrayStringConcat({column}, ' ')" for column in CONTENT_ARRAYS)]
        words = words_sql(f"concatWithSeparator(' ', {', '.join(texts)}, if({opens}, anchor_state, ''))")
        found = self._ask(
            f"""SELECT agent_id, {_BLOCK} AS block, min(version), max(version), sum({HASH_PREFIX_SQL}),
                arrayStringConcat(groupUniqArrayArray(arrayDistinct({words})), ' '),
                [], toBool(max(hasAny(ops.op, ['append', 'trim'])))
            FROM records WHERE {records} GROUP BY agent_id, block"""
        )
        streaming = {(row[0], row[1]) for row in found if row[-1]}
        rows = {(row[0], row[1]): _Row._make(row)._replace(trimmed=False) for row in found}
        if streaming:
            some = f"{within([each for each in ranges if each.key in streaming])} AND _wrong_hash = ''"
            for name, block, streamed, trimmed in self._ask(
                f"""SELECT agent_id, section, groupUniqArray(joined), toBool(max(trimmed))
                FROM ({stretches_sql(some, _BLOCK)}) GROUP BY agent_id, section"""
            ):
                rows[name, block] = rows[name, block]._replace(streamed=streamed, trimmed=trimmed)
        if following := [(each.agent_id, each.first - 1) for each in ranges if each.first % BLOCK_VERSIONS]:
            ends = bind("(agent_id, last) IN %(keys)s", {"keys": following})
            query = f"SELECT {', '.join(_COLUMNS)} FROM word_index FINAL WHERE {agents} AND {ends}"
            for earlier in map(_Row._make, self._ask(query)):
                if later := rows.get(key := (earlier.agent_id, earlier.block)):
                    rows[key] = earlier.extended(later)
        return list(rows.values())

    def _write(self, rows: list[_Row]) -> None:
        """As with records, the lock and the tombstones keep an erasure from missing what is under way."""
        with self._store.write_lock:
            kept = self._store.first_kept({row.agent_id for row in rows})
            allowed = [tuple(row) for row in rows if row.version >= kept.get(row.agent_id, 0)]
            self._engine.insert("word_index", _COLUMNS, allowed)

    def _ask(self, query: str) -> list[list[Any]]:
        return self._engine.rows(f"{query} SETTINGS max_threads = 1, log_queries = 0")


def _batches(ranges: Iterable[VersionRange]) -> Iterator[list[VersionRange]]:
    batch, size = [], 0
    for each in ranges:
        batch.append(each)
        if (size := size + each.size) >= RECORDS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
