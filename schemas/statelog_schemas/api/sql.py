"""Clients' own SQL, and what helps to write it."""

from dataclasses import dataclass
from typing import Any, Literal, NotRequired

from typing_extensions import TypedDict

from statelog_schemas.api.request import JSON_MEDIA_TYPE, ApiRequest

SqlFormat = Literal["json", "csv", "parquet"]
SQL_MEDIA_TYPES: dict[SqlFormat, str] = {
    "json": JSON_MEDIA_TYPE,
    "csv": "text/csv",
    "parquet": "application/vnd.apache.parquet",
}


class SqlColumn(TypedDict):
    name: str
    type: str


class SqlAnswer(TypedDict):
    """ClickHouse's format JSONCompact: `meta` has the columns, and `data` the rows."""

    meta: list[SqlColumn]
    data: list[list[Any]]
    rows: int
    rows_before_limit_at_least: NotRequired[int]
    totals: NotRequired[list[Any]]
    statistics: NotRequired[dict[str, float]]


@dataclass(kw_only=True)
class PostSql(ApiRequest[SqlAnswer]):
    route = "POST /v1/sql"
    sent_as = "json"
    media_types = tuple(SQL_MEDIA_TYPES.values())
    sql: str
    format: SqlFormat = "json"
    # A value for each {name:Type} in the SQL.
    parameters: dict[str, Any] | None = None


class SqlView(TypedDict):
    name: str
    comment: str
    parameters: list[SqlColumn]
    columns: list[SqlColumn]


class SchemaAnswer(TypedDict):
    tables: list[SqlView]


@dataclass(kw_only=True)
class GetSchema(ApiRequest[SchemaAnswer]):
    route = "GET /v1/schema"


class Recipe(TypedDict):
    name: str
    question: str
    sql: str


class CookbookAnswer(TypedDict):
    recipes: list[Recipe]


@dataclass(kw_only=True)
class GetCookbook(ApiRequest[CookbookAnswer]):
    route = "GET /v1/cookbook"
