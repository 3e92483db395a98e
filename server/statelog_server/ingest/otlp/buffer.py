"""The SQLite file that holds spans from their acknowledgement until they are records, and knows repeats.

Once a span is logged, only its outline stays. That goes too when its trace has long been quiet.
"""

import sqlite3
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from statelog_schemas.errors import SetupError, Unavailable
from statelog_schemas.limits import MIB
from statelog_schemas.state import jsontext
from statelog_schemas.teams import Team
from statelog_server.ingest.otlp.placing import TraceMemory
from statelog_server.ingest.otlp.spans import TracedSpan
from statelog_server.ingest.otlp.team_traces import plain_id, team_of_trace

BUFFER_BYTES_MAX = 1024 * MIB
# How long after its last span a trace is remembered. One that has no run is needed only for a late one.
REMEMBERED_US = 24 * 3600 * 10**6
RUNLESS_REMEMBERED_US = 3600 * 10**6
# How much is logged in one round.
ROUND_TRACES_MAX = 200
ROUND_BYTES_MAX = 16 * MIB

_SCHEMA = """
PRAGMA auto_vacuum = FULL;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA secure_delete = ON;
PRAGMA foreign_keys = ON;
PRAGMA journal_size_limit = 4194304;
-- `due_us` is when to look at it next, if ever. `memory` is a TraceMemory, once there is a run.
CREATE TABLE IF NOT EXISTS traces (id TEXT PRIMARY KEY, touched_us INTEGER, due_us INTEGER, memory TEXT);
CREATE INDEX IF NOT EXISTS due ON traces (due_us) WHERE due_us IS NOT NULL;
CREATE INDEX IF NOT EXISTS quiet ON traces (memory IS NOT NULL, touched_us);
-- `arrival_us` is NULL once the span is logged.
CREATE TABLE IF NOT EXISTS spans (
    number INTEGER PRIMARY KEY, trace_id TEXT REFERENCES traces ON DELETE CASCADE, id TEXT,
    arrival_us INTEGER, body TEXT, UNIQUE (trace_id, id));
CREATE INDEX IF NOT EXISTS unlogged ON spans (trace_id, number) WHERE arrival_us IS NOT NULL;
-- The traces that an erasure of each agent must look at.
CREATE TABLE IF NOT EXISTS agents (
    trace_id TEXT REFERENCES traces ON DELETE CASCADE, id TEXT, PRIMARY KEY (trace_id, id)) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS by_agent ON agents (id);
-- Records that were made, and that the pipeline may not have taken yet.
CREATE TABLE IF NOT EXISTS outbox (number INTEGER PRIMARY KEY, message BLOB);
-- The key of the team that those records are of, while there are any.
CREATE TABLE IF NOT EXISTS outbox_team (key TEXT);
"""


@dataclass(kw_only=True)
class BufferedTrace:
    """A trace as it was when a round began."""

    id: str
    touched_us: int
    memory: TraceMemory
    unlogged: list[TracedSpan]
    arrivals_us: dict[str, int]
    # Spans with a higher number count as not having come.
    last_number: int
    # Whether more were waiting than a round takes.
    is_cut: bool
    # The round sets these.
    logged: Sequence[TracedSpan] = ()
    due_us: int | None = None


class SpanBuffer:
    """Thread-safe, as long as one thread at a time does all but add()."""

    def __init__(self, path: Path, bytes_max: int = BUFFER_BYTES_MAX) -> None:
        self._path, self._bytes_max, self._lock = path, bytes_max, threading.Lock()
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            self._db.executescript(_SCHEMA)
            if "principal" not in (row[1] for row in self._db.execute("PRAGMA table_info(outbox)")):
                self._db.execute("ALTER TABLE outbox ADD COLUMN principal TEXT DEFAULT ''")
        except sqlite3.DatabaseError as error:
            raise SetupError(
                f"{path} cannot be used ({error}). Free some space. If it is damaged, move it away, "
                "which loses the spans that were not logged yet."
            ) from None

    def add(self, spans: Sequence[TracedSpan], now_us: int) -> None:
        """They are on disk on return. One that came before is passed over."""
        rows = [(span.trace_id, span.id, now_us, jsontext.dumps(span.as_json())) for span in spans]
        with self._using() as db:
            if self._used_bytes() > self._bytes_max:
                raise Unavailable("Too many spans are waiting to be logged. Try again.", busy=True)
            db.executemany(
                """INSERT INTO traces VALUES (?1, ?2, ?2, NULL) ON CONFLICT (id) DO UPDATE
                SET touched_us = max(?2, touched_us + 1), due_us = min(?2, ifnull(due_us, ?2))""",
                [(trace_id, now_us) for trace_id in {span.trace_id for span in spans}],
            )
            db.executemany("INSERT OR IGNORE INTO spans VALUES (NULL, ?, ?, ?, ?)", rows)
            named = {(span.trace_id, span.conversation) for span in spans if span.conversation}
            named |= {
                (span.trace_id, own) for span in spans if (own := plain_id(span.trace_id)) != span.trace_id
            }
            db.executemany("INSERT OR IGNORE INTO agents VALUES (?, ?)", named)

    def due(self, now_us: int) -> list[str]:
        with self._using() as db:
            query = "SELECT id FROM traces WHERE due_us <= ? ORDER BY due_us LIMIT ?"
            return [trace_id for (trace_id,) in db.execute(query, (now_us, ROUND_TRACES_MAX))]

    def traces(self, trace_ids: Sequence[str]) -> list[BufferedTrace]:
        """As many of the first ones as a round takes."""
        found, size_bytes = [], 0
        with self._using() as db:
            for trace_id in trace_ids:
                query = "SELECT touched_us, memory FROM traces WHERE id = ?"
                touched_us, memory = db.execute(query, (trace_id,)).fetchone()
                trace = BufferedTrace(
                    id=trace_id,
                    touched_us=touched_us,
                    memory=TraceMemory.from_json(jsontext.loads(memory)) if memory else TraceMemory(),
                    unlogged=[],
                    arrivals_us={},
                    last_number=db.execute("SELECT ifnull(max(number), 0) FROM spans").fetchone()[0],
                    is_cut=False,
                )
                found.append(trace)
                query = """SELECT number, arrival_us, body FROM spans
                    WHERE trace_id = ? AND arrival_us IS NOT NULL ORDER BY number"""
                for number, arrival_us, body in db.execute(query, (trace_id,)):
                    # Even the last trace of a round is taken whole, unless it is very large itself.
                    if size_bytes > 5 * ROUND_BYTES_MAX:
                        trace.last_number, trace.is_cut = number - 1, True
                        break
                    trace.unlogged.append(span := TracedSpan(**jsontext.loads(body)))
                    trace.arrivals_us[span.id] = arrival_us
                    size_bytes += len(body)
                if size_bytes > ROUND_BYTES_MAX:
                    break
        return found

    def span(self, trace: BufferedTrace, span_id: str) -> TracedSpan | None:
        with self._using() as db:
            query = "SELECT body FROM spans WHERE trace_id = ? AND id = ? AND number <= ?"
            row = db.execute(query, (trace.id, span_id, trace.last_number)).fetchone()
        return TracedSpan(**jsontext.loads(row[0])) if row else None

    def settle(
        self, traces: Sequence[BufferedTrace], messages: Sequence[bytes], principals: Sequence[str] = ()
    ) -> None:
        """In one step, spans count as logged and their records enter the outbox."""
        with self._using() as db:
            for trace in traces:
                db.executemany(
                    "UPDATE spans SET arrival_us = NULL, body = ? WHERE trace_id = ? AND id = ?",
                    [(jsontext.dumps(span.outline().as_json()), trace.id, span.id) for span in trace.logged],
                )
                named = {(trace.id, run.agent_id) for run in trace.memory.runs.values() if run.agent_id}
                db.executemany("INSERT OR IGNORE INTO agents VALUES (?, ?)", named)
                is_kept = trace.memory != TraceMemory()
                # A trace that has got more spans meanwhile stays due.
                db.execute(
                    "UPDATE traces SET memory = ?, due_us = iif(touched_us = ?, ?, touched_us) WHERE id = ?",
                    (
                        jsontext.dumps(trace.memory.as_json()) if is_kept else None,
                        *(trace.touched_us, trace.due_us, trace.id),
                    ),
                )
            db.executemany(
                "INSERT INTO outbox VALUES (NULL, ?, ?)", zip_longest(messages, principals, fillvalue="")
            )
            if messages and traces and (team := team_of_trace(traces[0].id)).is_limited:
                db.execute("INSERT INTO outbox_team VALUES (?)", (team.key,))

    def outbox(self) -> list[tuple[bytes, str]]:
        """Each message with its principal."""
        with self._using() as db:
            return db.execute("SELECT message, principal FROM outbox ORDER BY number").fetchall()

    def outbox_team(self) -> Team:
        with self._using() as db:
            return Team.from_key(db.execute("SELECT ifnull(max(key), '') FROM outbox_team").fetchone()[0])

    def clear_outbox(self) -> None:
        with self._using() as db:
            db.execute("DELETE FROM outbox_team")
            db.execute("DELETE FROM outbox")

    def prune(self, now_us: int) -> None:
        """Drop traces that have long been quiet, and the quietest ones while the file is nearly full."""
        drop = """DELETE FROM traces WHERE id IN (
            SELECT id FROM traces WHERE (memory IS NOT NULL) = ? AND touched_us < ?
            AND NOT EXISTS (SELECT 1 FROM spans WHERE trace_id = traces.id AND arrival_us IS NOT NULL)
            AND (? OR due_us IS NULL) ORDER BY touched_us LIMIT 100)"""
        for has_run, kept_us in ((False, RUNLESS_REMEMBERED_US), (True, REMEMBERED_US)):
            while True:
                with self._using() as db:
                    is_full = self._used_bytes() > self._bytes_max * 3 // 4
                    before_us = now_us if is_full else now_us - kept_us
                    if not db.execute(drop, (has_run, before_us, is_full)).rowcount:
                        break

    def traces_of(self, agent_ids: Collection[str]) -> list[str]:
        query = "SELECT trace_id FROM agents WHERE id = ?1 UNION SELECT id FROM traces WHERE id = ?1"
        with self._using() as db:
            return sorted({found for agent_id in agent_ids for (found,) in db.execute(query, (agent_id,))})

    def erase(self, agent_ids: Collection[str], trace_ids: Sequence[str]) -> None:
        """Leave only the shape of these traces, by which their repeats and late spans are known."""
        with self._using() as db:
            for trace_id in trace_ids:
                query = "SELECT number, body FROM spans WHERE trace_id = ? AND arrival_us IS NULL"
                for number, body in db.execute(query, (trace_id,)).fetchall():
                    blank = jsontext.dumps(TracedSpan(**jsontext.loads(body)).erased(agent_ids).as_json())
                    db.execute("UPDATE spans SET body = ? WHERE number = ?", (blank, number))
                (text,) = db.execute("SELECT memory FROM traces WHERE id = ?", (trace_id,)).fetchone()
                if text:
                    (memory := TraceMemory.from_json(jsontext.loads(text))).erase(agent_ids)
                    text = jsontext.dumps(memory.as_json())
                    db.execute("UPDATE traces SET memory = ? WHERE id = ?", (text, trace_id))
            db.executemany("DELETE FROM agents WHERE id = ?", [(agent_id,) for agent_id in agent_ids])
        with self._using() as db:
            # The write-ahead log holds earlier copies.
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _used_bytes(self) -> int:
        query = """SELECT (page_count - freelist_count) * page_size
            FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
        return int(self._db.execute(query).fetchone()[0])

    @contextmanager
    def _using(self) -> Iterator[sqlite3.Connection]:
        """One transaction."""
        with self._lock:
            try:
                with self._db:
                    yield self._db
            except (sqlite3.Error, OSError) as error:
                raise Unavailable(f"{self._path} cannot be used: {error}.") from None
