"""One way to talk to ClickHouse, whether it is a server or embedded in this process."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlsplit

import clickhouse_connect
import orjson
from clickhouse_connect.driver.binding import finalize_query
from clickhouse_connect.driver.exceptions import ClickHouseError, OperationalError
from clickhouse_connect.driver.httputil import get_pool_manager

from statelog_schemas.cancellation import check_cancelled
from statelog_schemas.errors import InvalidInput, SetupError, StatelogError, Unavailable
from statelog_schemas.state import jsontext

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
    "insert_deduplicate": 0,
    # The parallel parser refuses a row as large as our largest record.
    "input_format_parallel_parsing": 0,
    # A query may name every agent of a batch.
    "max_query_size": 1 << 28,
    "max_ast_elements": 5_000_000,
    "max_expanded_ast_elements": 5_000_000,
}

_TRANSIENT = {
    "ABORTED", "CANNOT_SCHEDULE_TASK", "CANNOT_WRITE_TO_FILE_DESCRIPTOR", "KEEPER_EXCEPTION",
    "MEMORY_LIMIT_EXCEEDED", "NETWORK_ERROR", "NOT_ENOUGH_SPACE", "NO_ZOOKEEPER", "QUERY_WAS_CANCELLED",
    "SOCKET_TIMEOUT", "TABLE_IS_READ_ONLY", "TIMEOUT_EXCEEDED", "TOO_MANY_PARTS",
    "TOO_MANY_SIMULTANEOUS_QUERIES", "UNKNOWN_STATUS_OF_INSERT",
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


class Engine(ABC):
    """A connection to one database, safe to share between threads."""

    @abstractmethod
    def raw(self, sql: str, output_format: str | None = None) -> bytes:
        """Run one statement, and return its result in one of ClickHouse's formats."""

    @abstractmethod
    def _insert(self, target: str, lines: bytes) -> None: ...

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
            names = ", ".join(f"`{column}`" for column in columns)
            # Without its outer brackets, an array of rows is in the format JSONCompactEachRow.
            self._insert(f"{table} ({names})", orjson.dumps(rows)[1:-1])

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
                # Buffering makes an error in mid-query an HTTP error rather than a cut result.
                settings={**settings, "wait_end_of_query": 1, "http_write_exception_in_output_format": 0},
                autogenerate_session_id=False,
                pool_mgr=self._pool,
                connect_timeout=5,
                query_retries=1,
            )
        except ClickHouseError as error:
            raise self._failure(error) from None
        self._client.database = database

    def raw(self, sql: str, output_format: str | None = None) -> bytes:
        try:
            return self._client.raw_query(f"{sql}\nFORMAT {output_format}" if output_format else sql)
        except ClickHouseError as error:
            raise self._failure(error) from None

    def _insert(self, target: str, lines: bytes) -> None:
        try:
            self._client.raw_insert(target, insert_block=lines, fmt="JSONCompactEachRow")
        except ClickHouseError as error:
            raise self._failure(error) from None

    def close(self) -> None:
        self._client.close()
        self._pool.clear()

    def _failure(self, error: ClickHouseError) -> StatelogError:
        if "DB::Exception" in str(error):
            return failure(str(error))
        if isinstance(error, OperationalError) or "HTTP status" in str(error):
            return Unavailable(f"ClickHouse at {self._name} does not answer.", reason="")
        return SetupError(f"ClickHouse at {self._name} cannot be used: {error}", reason="")
