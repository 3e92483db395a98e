"""Clients' own SQL, and what helps to write it."""

from typing import Annotated

from fastapi import Depends, Request, Response

from statelog_history.sql.cookbook import recipes
from statelog_history.sql.gate import Gate
from statelog_history.sql.spreadsheet import to_csv
from statelog_schemas.api import sql as api
from statelog_server.api import lanes
from statelog_server.api.context import CallerDep, ReaderDep, SelfLimitedServicesDep, StoreDep
from statelog_server.api.routing import Routes
from statelog_server.auth.callers import READ

routes = Routes("sql")


async def _gate(request: Request, services: SelfLimitedServicesDep, store: StoreDep) -> Gate:
    """The application's one gate, which counts the running queries, on the rows that the caller may see."""
    gate = request.app.state.gate = getattr(request.app.state, "gate", None) or Gate(services.store)
    return gate.seeing(store)


GateDep = Annotated[Gate, Depends(_gate)]


@routes.add(READ, lanes.SQL)
def post_sql(
    request: api.PostSql, caller: CallerDep, services: SelfLimitedServicesDep, gate: GateDep, _: ReaderDep
) -> Response:
    """Run one SELECT. JSON has `meta`, with the columns' names and types, and `data`, with the rows."""
    if caller.runs_the_server and "access" in request.sql:
        services.access_log.move()
    output_format = "Parquet" if request.format == "parquet" else "JSONCompact"
    result = gate.run(request.sql, output_format, values=request.parameters, is_admin=caller.runs_the_server)
    content = to_csv(result) if request.format == "csv" else result
    return Response(content, media_type=api.SQL_MEDIA_TYPES[request.format])


@routes.add(READ)
def get_schema(request: api.GetSchema, caller: CallerDep, gate: GateDep) -> api.SchemaAnswer:
    """What SQL may read: each view with its comment, parameters and columns."""
    return {"tables": gate.schema(is_admin=caller.runs_the_server)}


@routes.add(READ)
def get_cookbook(request: api.GetCookbook) -> api.CookbookAnswer:
    """Audit queries to start from."""
    return {"recipes": recipes()}
