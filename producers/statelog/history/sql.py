"""History's methods for SQL."""

import json
import re
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal, overload
from uuid import UUID

from statelog.history import results
from statelog.http import Http
from statelog_schemas.api.sql import GetCookbook, GetSchema, PostSql, Recipe, SqlAnswer, SqlFormat, SqlView
from statelog_schemas.errors import InvalidInput

if TYPE_CHECKING:
    from pandas import DataFrame

Parameters = Mapping[str, Any] | None


class SqlMethods:
    _http: Http

    @overload
    def sql(
        self, query: str, parameters: Parameters = None, *, frame: Literal[False] = False
    ) -> list[dict[str, Any]]: ...

    @overload
    def sql(self, query: str, parameters: Parameters = None, *, frame: Literal[True]) -> "DataFrame": ...

    def sql(
        self, query: str, parameters: Parameters = None, *, frame: bool = False
    ) -> "list[dict[str, Any]] | DataFrame":
        """Run one SELECT on the store's views. Dates and times come back as Python's.

        `parameters` has a value for each {name:Type} in the query. With `frame`, the rows come as a
        pandas DataFrame.
        """
        answer: SqlAnswer = json.loads(self.sql_bytes(query, "json", parameters))
        return _frame_of(answer) if frame else results.sql_rows(answer)

    def sql_bytes(self, query: str, format: SqlFormat, parameters: Parameters = None) -> bytes:
        """The result of one SELECT as the content of a file."""
        try:
            query.encode()
        except UnicodeEncodeError:
            raise InvalidInput("SQL must be valid Unicode.") from None
        return self._http.ask_bytes(PostSql(sql=query, format=format, parameters=_as_json(parameters)))

    def schema(self) -> list[SqlView]:
        """What SQL may read: each view with its comment, parameters and columns."""
        return self._http.ask(GetSchema())["tables"]

    def cookbook(self) -> list[Recipe]:
        """Audit queries to start from, each with its name and the question that it answers."""
        return self._http.ask(GetCookbook())["recipes"]


def _as_json(parameters: Parameters) -> dict[str, Any] | None:
    if not parameters:
        return None
    if not isinstance(parameters, Mapping):
        raise InvalidInput('Give parameters by name: "... = {id:String}" takes {"id": "loan-17"}.')
    try:
        text = json.dumps(dict(parameters), default=_plain, allow_nan=False, ensure_ascii=False)
        plain: dict[str, Any] = json.loads(text.encode())
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"A parameter cannot be sent: {error}") from None
    return plain


def _plain(value: Any) -> Any:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, Decimal | UUID):
        return str(value)
    if isinstance(value, set | frozenset):
        return list(value)
    if hasattr(value, "tolist"):  # A number or a column taken from a data frame.
        return value.tolist()
    raise TypeError(f"SQL has no type for a {type(value).__name__}.")


def _frame_of(answer: SqlAnswer) -> "DataFrame":
    try:
        import pandas
    except ImportError:
        raise InvalidInput("A data frame needs pandas. Install it with: pip install pandas") from None
    rows = results.sql_rows(answer)
    columns = {}
    for column in answer["meta"]:
        values = [row[column["name"]] for row in rows]
        columns[column["name"]] = pandas.Series(values, dtype=_dtype_of(column["type"], values))
    return pandas.DataFrame(columns)


def _dtype_of(column_type: str, values: list[Any]) -> Any:
    """Left to guess, pandas rounds integers beside a NULL, and gives no type to a column without values."""
    inner = results.inner_type(column_type)
    is_nullable = "Nullable(" in column_type.removesuffix(inner)
    if re.match(r"U?Int(8|16|32|64)\b", inner):
        # Signed where the values allow it, so that the difference of two counts can be negative.
        if inner.startswith("UInt64") and any(value and value >= 2**63 for value in values):
            return "UInt64" if is_nullable else "uint64"
        return "Int64" if is_nullable else "int64"
    if inner.startswith("Bool"):
        return "boolean" if is_nullable else "bool"
    if inner.startswith("Float"):
        return "float64"
    return "datetime64[us, UTC]" if inner.startswith("DateTime") else None
