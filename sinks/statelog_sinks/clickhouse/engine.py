"""One way to talk to ClickHouse, whether it is a server or embedded in this process."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from urllib.parse import urlsplit

import clickhouse_connect
import orjson
from clickhouse_connect.driver.binding import finalize_query
from clickhouse_connect.driver.exceptions import ClickHouseError, OperationalError
from clickhouse_connect.driver.httputil import get_pool_manager

from statelog_schemas.backoff import Backoff
from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.errors import InvalidInput, SetupError, StatelogError, Unavailable
from statelog_schemas.state import jsontext

T = TypeVar("T")
Settings = Mapping[str, str | int]
Parameters = Mapping[str, Any]

SETTINGS: Settings = {
    "session_timezone": "UTC",
    "date_time_output_format": "iso",
    "output_format_json_quote_64bit_integers": 0,
    "output_format_json_named_tuples_as_objects": 0,
    "input_format_json_named_tuples_as_objects": 0,
    "output_format_json_escape_forward_slashes": 0,
    # An insert returns once it is on disk, and is never taken for a repeat of an earlier one.
    "async_insert": 0,
    "deduplicate_insert": "disable",
    # The parallel parser refuses a row as large as our largest record.
    "input_format_parallel_parsing": 0,
    # A query may name every agent of a batch.
    "max_query_size": 1 << 28,
    "max_ast_elements": 5_000_000,
    "max_expanded_ast_elements": 5_000_000,
}

VERSION_MIN = 26, 3
# These do nothing on tables that are not replicated. On those that are, an insert returns once most replicas
# have it, and a read from any replica sees every such insert or fails. The second needs inserts one by one.
REPLICA_SETTINGS: Settings = {
    "insert_quorum": "auto",
    "insert_quorum_parallel": 0,
    "insert_quorum_timeout": 30_000,
    "select_sequential_consistency": 1,
}
REPLICA_WAIT_SECONDS = 10.0
# Settings for what the oldest supported release cannot do anyway.
_LATER_SETTINGS = {"max_bytes_ratio_before_external_join"}

# Another insert is waiting for its quorum, or this replica lacks the last one. Both pass in a moment.
_REPLICA_BEHIND = {"REPLICA_IS_NOT_IN_QUORUM", "UNSATISFIED_QUORUM_FOR_PREVIOUS_WRITE"}
_TRANSIENT = _REPLICA_BEHIND | {
    "ABORTED", "CANNOT_SCHEDULE_TASK", "CANNOT_WRITE_TO_FILE_DESCRIPTOR", "KEEPER_EXCEPTION",
    "MEMORY_LIMIT_EXCEEDED", "NETWORK_ERROR", "NOT_ENOUGH_SPACE", "NO_ZOOKEEPER", "QUERY_WAS_CANCELLED",
    "SOCKET_TIMEOUT", "TABLE_IS_READ_ONLY", "TIMEOUT_EXCEEDED", "TOO_MANY_PARTS",
    "TOO_FEW_LIVE_REPLICAS", "TOO_MANY_SIMULTANEOUS_QUERIES", "UNKNOWN_STATUS_OF_INSERT",
}  # fmt: skip
_DENIED = {"ACCESS_DENIED", "AUTHENTICATION_FAILED", "REQUIRED_PASSWORD"}
_ERROR_NAME = re.compile(r"\(([A-Z][A-Z0-9_]{4,})\)")
_ERROR_FRAME = re.compile(r"^.*?DB::Exception: | \(version [0-9].*$| \(for url .*$", re.DOTALL)


class QueryFailed(StatelogError):
    """ClickHouse refused a statement. `reason` is its name for the error, such as SYNTAX_ERROR."""


def failure(text: str) -> StatelogError:
    """Our error for ClickHouse's message. Each has the fact `reason`."""
    reason = (_ERROR_NAME.findall(text) or [""])[-1]
    message = _ERROR_FRAME.sub("", text).strip()[:2000]
    if reason in _TRANSIENT:
        return Unavailable(f"ClickHouse cannot answer now: {message}", reason=reason)
    if reason in _DENIED:
        return SetupError(f"ClickHouse refused the user: {message}", reason=reason)
    return QueryFailed(message, reason=reason)


def bind(sql: str, parameters: Parameters | None) -> str:
    """Put values into SQL as literals, where it says %(name)s. A list is an array, a tuple a tuple."""
    bound = finalize_query(sql, dict(parameters or {}))
    try:
        bound.encode()
    except UnicodeEncodeError:
        raise InvalidInput("The text holds a lone surrogate, which is not Unicode.") from None
    return bound


def insert_target(table: str, columns: Sequence[str]) -> str:
    return f"{table} ({', '.join(f'`{column}`' for column in columns)})"


class Engine(ABC):
    """A connection to one database, safe to share between threads."""

    @abstractmethod
    def raw(self, sql: str, output_format: str | None = None) -> bytes:
        """Run one statement, and return its result in one of ClickHouse's formats."""

    @abstractmethod
    def raw_under(self, settings: Settings, sql: str, output_format: str | None = None) -> bytes:
        """As raw(), with further settings. They may stay, so give the same names for each statement."""

    @abstractmethod
    def insert_formatted(
        self, table: str, columns: Sequence[str], input_format: str, pieces: Sequence[bytes]
    ) -> None:
        """Insert rows in one of ClickHouse's formats. The pieces, joined, are the data."""

    @abstractmethod
    def close(self) -> None: ...

    def command(self, sql: str, parameters: Parameters | None = None) -> None:
        self.raw(bind(sql, parameters))

    def rows(self, sql: str, parameters: Parameters | None = None) -> list[list[Any]]:
        """Rows of JSON values. Select hashes with hex() and times with toUnixTimestamp64Micro()."""
        rows: list[list[Any]] = self._document(sql, parameters)["data"]
        return rows

    def dicts(self, sql: str, parameters: Parameters | None = None) -> list[dict[str, Any]]:
        document = self._document(sql, parameters)
        names = [column["name"] for column in document["meta"]]
        return [dict(zip(names, row, strict=True)) for row in document["data"]]

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Any]) -> None:
        """Rows are lists or plain tuples of JSON values."""
        if rows:
            # Without its outer brackets, an array of rows is in the format JSONCompactEachRow.
            self.insert_formatted(table, columns, "JSONCompactEachRow", [orjson.dumps(rows)[1:-1]])

    def _document(self, sql: str, parameters: Parameters | None) -> Any:
        check_cancelled()
        return parse_result(self.raw(bind(sql, parameters), "JSONCompact"))


def parse_result(result: bytes) -> Any:
    """Read the format JSONCompact."""
    try:
        document = jsontext.loads(result)
    except InvalidInput:
        raise Unavailable("ClickHouse broke off its answer.", reason="") from None
    if "exception" in document:
        raise failure(document["exception"])
    return document


class ServerEngine(Engine):
    """ClickHouse over HTTP, at http[s]://user:password@host:port."""

    def __init__(self, url: str, database: str | None, settings: Settings = SETTINGS) -> None:
        try:
            address = urlsplit(url)
            usable = address.scheme in ("http", "https") and address.hostname and address.port != 0
        except ValueError:
            usable = False
        if not usable:
            raise SetupError("A ClickHouse address looks like http://user:password@host:8123.")
        self._name = address.netloc.rpartition("@")[2]
        self._pool = get_pool_manager(maxsize=32)
        try:
            self._client = clickhouse_connect.get_client(
                dsn=url,
                interface=address.scheme,
                autogenerate_session_id=False,
                pool_mgr=self._pool,
                connect_timeout=5,
                query_retries=1,
            )
            self._check_version()
            # Buffering makes an error in mid-query an HTTP error rather than a cut result.
            buffered = {"wait_end_of_query": 1, "http_write_exception_in_output_format": 0}
            for name, value in {**settings, **REPLICA_SETTINGS, **buffered}.items():
                if name not in _LATER_SETTINGS or name in self._client.server_settings:
                    self._client.set_client_setting(name, value)
        except ClickHouseError as error:
            raise self._failure(error) from None
        self._client.database = database

    def raw(self, sql: str, output_format: str | None = None) -> bytes:
        return self.raw_under({}, sql, output_format)

    def raw_under(self, settings: Settings, sql: str, output_format: str | None = None) -> bytes:
        statement = f"{sql}\nFORMAT {output_format}" if output_format else sql
        return self._once_in_step(lambda: self._client.raw_query(statement, settings=dict(settings)))

    def insert_formatted(
        self, table: str, columns: Sequence[str], input_format: str, pieces: Sequence[bytes]
    ) -> None:
        target, data = insert_target(table, columns), b"".join(pieces)
        self._once_in_step(lambda: self._client.raw_insert(target, insert_block=data, fmt=input_format))

    def close(self) -> None:
        self._client.close()
        self._pool.clear()

    def _check_version(self) -> None:
        version = str(self._client.server_version)
        if tuple(map(int, re.findall("[0-9]+", version)[:2])) < VERSION_MIN:
            self.close()
            raise SetupError(
                f"ClickHouse at {self._name} is version {version}, "
                f"and statelog needs {'.'.join(map(str, VERSION_MIN))} or later.",
                reason="",
            )

    def _once_in_step(self, request: Callable[[], T]) -> T:
        """Send a request, and again for as long as the replica that gets it is a moment behind."""
        backoff, deadline = Backoff(0.02, 0.5), time.monotonic() + REPLICA_WAIT_SECONDS
        while True:
            try:
                return request()
            except ClickHouseError as error:
                explained = self._failure(error)
                if explained.reason not in _REPLICA_BEHIND or time.monotonic() > deadline:
                    raise explained from None
            check_cancelled()
            time.sleep(backoff.after_failure())

    def _failure(self, error: ClickHouseError) -> StatelogError:
        if "DB::Exception" in str(error):
            return failure(str(error))
        if isinstance(error, OperationalError) or "HTTP status" in str(error):
            return Unavailable(f"ClickHouse at {self._name} does not answer.", reason="")
        return SetupError(f"ClickHouse at {self._name} cannot be used: {error}", reason="")
