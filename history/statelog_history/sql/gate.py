"""Runs the SQL that clients send, checked and within limits that keep ingestion going."""

import copy
import json
import re
import threading
import time
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson

from statelog_history.queries.states import refresh_states
from statelog_history.sql import allow_list, fence, parameters
from statelog_history.sql.allow_list import SqlRefused
from statelog_schemas.api.sql import SqlView
from statelog_schemas.cancellation import Cancelled, check_cancelled
from statelog_schemas.errors import InvalidInput, LimitExceeded, StatelogError, Unavailable
from statelog_schemas.limits import MIB
from statelog_schemas.times import now_us
from statelog_sinks.clickhouse.embedded import ask_locally
from statelog_sinks.clickhouse.engine import Engine, QueryFailed, bind
from statelog_sinks.clickhouse.limited import LimitedStore
from statelog_sinks.clickhouse.store import Store

SQL_BYTES_MAX = 64 * 1024
_GRACE_SECONDS = 3.0
_CHECK_SECONDS = 0.1
_STATES = re.compile(r"\bstates\b")


@dataclass(frozen=True)
class Limits:
    seconds: int = 30
    memory_bytes: int = 2048 * MIB
    result_rows: int = 1_000_000
    result_bytes: int = 256 * MIB
    # Each query gets one thread, so this is also the number of cores that clients can take.
    concurrent: int = 2
    wait_seconds: float = 5.0


class Gate:
    """Keep one for each store: it counts the queries that are running."""

    def __init__(self, store: Store, limits: Limits | None = None) -> None:
        self._store = store
        self._limits = limits or Limits()
        self._slots = threading.Semaphore(self._limits.concurrent)
        self._lock = threading.Lock()
        self._reader: Engine | None = None
        self._columns: dict[str, list[tuple[str, str]]] = {}

    def seeing(self, store: Store) -> "Gate":
        """This gate, with the same count of running queries, on a team's view of its store."""
        if store is self._store:
            return self
        limited = copy.copy(self)
        limited._store, limited._reader = store, None
        return limited

    def run(
        self, sql: str, output_format: str, *, values: Mapping[str, Any] | None = None, is_admin: bool = False
    ) -> bytes:
        """The result of one SELECT, in one of ClickHouse's formats. Cancelling the caller ends it.

        `values` are those of its parameters.
        """
        if len(sql.encode(errors="replace")) > SQL_BYTES_MAX:
            raise LimitExceeded(f"SQL may be at most {SQL_BYTES_MAX:,} bytes long.")
        limits = self._limits
        if _STATES.search(sql):
            refresh_states(self._store)
        if not self._slots.acquire(timeout=limits.wait_seconds):
            raise Unavailable(f"{limits.concurrent} queries are running, which is the limit. Try again.")
        # ClickHouse looks at the clock only between steps. If it overruns, the caller gets an answer all
        # the same, while the query keeps its slot, so that overruns cannot pile up.
        done: Future[bytes] = Future()
        mark = uuid.uuid4().hex
        work = (partial(self._checked, sql, is_admin, values), mark, output_format, done)
        threading.Thread(target=self._work, args=work, name="sql", daemon=True).start()
        deadline = time.monotonic() + limits.seconds + _GRACE_SECONDS
        try:
            while not wait([done], _CHECK_SECONDS).done and time.monotonic() < deadline:
                check_cancelled()
            return done.result(0)
        except Cancelled:
            self._kill(mark, done, deadline)
            raise
        except TimeoutError:
            raise self._explained(QueryFailed("", reason="TIMEOUT_EXCEEDED")) from None
        except (QueryFailed, Unavailable) as error:
            raise self._explained(error) from None

    def schema(self, *, is_admin: bool = False) -> list[SqlView]:
        """What SQL may read: each view with its comment, its parameters and its columns."""
        engine = self._store.engine
        found = engine.rows(
            "SELECT name, comment, parameterized_view_parameters FROM system.tables "
            "WHERE database = currentDatabase()"
        )
        about = {name: (comment, parameters) for name, comment, parameters in found}
        tables: list[SqlView] = []
        for_admins = allow_list.ADMIN_VIEWS if is_admin else ()
        for name in (*allow_list.VIEWS, *for_admins, *allow_list.VIEWS_WITH_PARAMETERS, "records"):
            comment, parameters = about[name]
            samples = ", ".join(
                f"{key} = CAST('1970-01-01' AS {kind})" if "Date" in kind else f"{key} = '1'"
                for key, kind in parameters
            )
            columns = engine.rows(f"DESCRIBE (SELECT * FROM {name}{f'({samples})' if samples else ''})")
            tables.append(
                {
                    "name": name,
                    "comment": comment or "Every stored copy of every record, as verification reads it.",
                    "parameters": [{"name": key, "type": kind} for key, kind in sorted(parameters)],
                    "columns": [
                        {"name": column[0], "type": " ".join(column[1].split())} for column in columns
                    ],
                }
            )
        return tables

    def _kill(self, mark: str, done: Future[bytes], deadline: float) -> None:
        """Ask repeatedly, since the query may not have begun. If ClickHouse refuses, its limit ends it."""
        # The mark is in two parts here, or this statement would find itself.
        kill = f"KILL QUERY WHERE position(query, '{mark[:16]}' || '{mark[16:]}') > 0 ASYNC"
        with suppress(StatelogError):
            while not done.done() and time.monotonic() < deadline:
                self._engine().command(kill)
                wait([done], 5 * _CHECK_SECONDS)

    def _work(self, check: Callable[[], str], mark: str, output_format: str, done: Future[bytes]) -> None:
        try:
            checked = check()
            done.set_result(self._engine().raw(f"/* {mark} */ {checked}", output_format))
        except Exception as error:
            done.set_exception(error)
        finally:
            self._slots.release()

    def _checked(self, sql: str, is_admin: bool = False, values: Mapping[str, Any] | None = None) -> str:
        # ClickHouse's own spelling of the statement is what gets checked and run: it has no comments and
        # no semicolon. Parsing is local, because older servers lack parseQueryToJSON().
        try:
            text: str = ask_locally(bind("SELECT formatQuery(%(sql)s)", {"sql": sql.removeprefix("\ufeff")}))
            if parameters.put_in(tree := _parsed(text), values or {}, now_us(), _parsed):
                text = _spelled(tree)
            allow_list.check(tree, self._store.database, is_admin=is_admin)
            if isinstance(self._store, LimitedStore):
                fence.put_up(tree, self._known_columns(), _parsed)
                text = _spelled(tree)
        except QueryFailed as error:
            if "Multi-statements" in str(error):
                raise SqlRefused("Send one statement at a time.") from None
            raise SqlRefused(str(error).partition(": In scope SELECT ")[0].strip()) from None
        except (orjson.JSONDecodeError, RecursionError):
            raise SqlRefused("The SQL is nested too deeply, or holds text that is not Unicode.") from None
        return text

    def _known_columns(self) -> fence.Columns:
        if not self._columns:
            views = self.schema()
            self._columns.update(
                {view["name"]: [(each["name"], each["type"]) for each in view["columns"]] for view in views}
            )
        return self._columns

    def _engine(self) -> Engine:
        limits = self._limits
        with self._lock:
            self._reader = self._reader or self._store.open_reader(
                {
                    "session_timezone": "UTC",
                    "date_time_output_format": "iso",
                    "output_format_json_quote_64bit_integers": 0,
                    "output_format_json_escape_forward_slashes": 0,
                    "max_query_size": 16 * SQL_BYTES_MAX,
                    "max_threads": 1,
                    "max_execution_time": limits.seconds,
                    "max_memory_usage": limits.memory_bytes,
                    "max_result_rows": limits.result_rows,
                    "max_result_bytes": limits.result_bytes,
                    # A query that spills could fill the disk that the log needs.
                    "max_bytes_ratio_before_external_group_by": 0,
                    "max_bytes_ratio_before_external_sort": 0,
                    "max_bytes_ratio_before_external_join": 0,
                    "readonly": 2,
                }
            )
            return self._reader

    def _explained(self, error: StatelogError) -> StatelogError:
        limits, reason = self._limits, error.reason
        message = {
            "TIMEOUT_EXCEEDED": f"The query ran for more than {limits.seconds} s",
            "MEMORY_LIMIT_EXCEEDED": f"The query needs over {limits.memory_bytes // MIB:,} MiB of memory",
            "TOO_MANY_ROWS_OR_BYTES": (
                f"The result has more than {limits.result_rows:,} rows or {limits.result_bytes // MIB} MiB"
            ),
        }.get(reason)
        if message:
            return LimitExceeded(f"{message}. Narrow it by agent or time, or add a LIMIT.", reason=reason)
        if not isinstance(error, QueryFailed):
            return error
        return InvalidInput(fence.without_fences(str(error)), reason=reason)


def _parsed(sql: str) -> allow_list.Node:
    tree: allow_list.Node = orjson.loads(ask_locally(bind("SELECT parseQueryToJSON(%(sql)s)", {"sql": sql})))
    return tree


def _spelled(tree: allow_list.Node) -> str:
    text: str = ask_locally(bind("SELECT formatQueryFromJSON(%(tree)s)", {"tree": json.dumps(tree)}))
    return text
