"""Commands that look at the whole fleet."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from statelog.history import Fleet
from statelog_schemas.api.fleet import GetAgents, GetAlerts, GetHeld
from statelog_schemas.api.request import given
from statelog_schemas.errors import InvalidInput, NotFound
from statelog_schemas.state import jsontext
from statelog_schemas.times import parse_duration
from statelog_server.cli.common import DEFAULT_URL, JsonOption, TokenOption, UrlOption, connect, pairs
from statelog_server.cli.reading import Full, shortened
from statelog_server.terminal import print_json, print_table, safe

app = typer.Typer()
fleet = typer.Typer(help="Rates, cost, hot spots and field values across all agents.", no_args_is_help=True)
app.add_typer(fleet, name="fleet")

SQL_BYTES_READ_MAX = 1024 * 1024

_TIME = 'ISO 8601, or as in "10m ago".'
Since = Annotated[str | None, Option("--since", metavar="TIME", help=f"From this time: {_TIME}")]
Until = Annotated[str | None, Option("--until", metavar="TIME", help="Up to this time.")]
Type = Annotated[str | None, Option("--type", help="Only agents of this type.")]
Tag = Annotated[
    list[str] | None, Option("--tag", metavar="NAME=VALUE", help="Only with this tag. Repeatable.")
]
Limit = Annotated[int, Option("--limit", "-n", min=1, help="At most so many.")]
FieldPath = Annotated[str, Argument(help="A JSON Pointer, such as /status. A * matches any key.")]


class ResultFormat(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"
    parquet = "parquet"


def _show(
    rows: Sequence[Mapping[str, Any]], as_json: bool, columns: list[str] | None = None, full: bool = True
) -> None:
    if as_json:
        print_json(rows)
    elif rows:
        names = columns or list(rows[0])
        print_table(names, ([shortened(_text(row[name]), full) for name in names] for row in rows))
    else:
        print("Nothing was found.")


def _text(cell: Any) -> str | None:
    return cell if cell is None or isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)


def _note(text: str) -> None:
    typer.echo(safe(text), err=True)


def _limited(rows: list[Any], limit: int) -> list[Any]:
    if len(rows) > limit:
        _note(f"There are more than these {limit:,}. Raise --limit to see them.")
    return rows[:limit]


@app.command()
def sql(
    query: Annotated[str, Argument(help="One SELECT, or - to read it from standard input.")],
    output_format: Annotated[
        ResultFormat | None, Option("--format", help="By default a table, or what the name of --output says.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Write to this file.")] = None,
    param: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="The value of a {NAME:Type} in the query. Repeatable."),
    ] = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Query the log. `statelog cookbook` has examples, and `statelog schema` the views."""
    chosen = output_format or (ResultFormat.json if as_json else _format_of(output))
    if output and chosen is ResultFormat.table:
        raise InvalidInput("Name the file .json, .csv or .parquet, or choose one of these with --format.")
    if not output and chosen is ResultFormat.parquet and sys.stdout.isatty():
        raise InvalidInput("Parquet is binary. Write it to a file with --output.")
    history, query = connect(url, token), _read_query() if query == "-" else query
    parameters = pairs(param, "--param")
    if chosen in (ResultFormat.csv, ResultFormat.parquet):
        content = history.sql_bytes(query, "csv" if chosen is ResultFormat.csv else "parquet", parameters)
        if output:
            output.write_bytes(content)
        elif sys.stdout.isatty():
            print("\n".join(map(safe, content.decode().removesuffix("\r\n").split("\r\n"))))
        else:
            sys.stdout.buffer.write(content)
        return
    result = json.loads(history.sql_bytes(query, "json", parameters))
    names = [column["name"] for column in result["meta"]]
    if chosen is ResultFormat.table:
        print_table(
            names, (["NULL" if cell is None else _text(cell) for cell in row] for row in result["data"])
        )
        return
    rows = [dict(zip(names, row, strict=True)) for row in result["data"]]
    if output:
        output.write_text(json.dumps(rows, ensure_ascii=False, indent=2) + "\n", encoding="utf-8")
    else:
        print_json(rows)


def _format_of(output: Path | None) -> ResultFormat:
    return ResultFormat.__members__.get(
        output.suffix.lower().lstrip(".") if output else "", ResultFormat.table
    )


def _read_query() -> str:
    content = sys.stdin.buffer.read(SQL_BYTES_READ_MAX + 1)
    if len(content) > SQL_BYTES_READ_MAX:
        raise InvalidInput("The input is too long to be one query.")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidInput("The SQL is not UTF-8. Save the file in that encoding.") from None


@app.command()
def schema(url: UrlOption = DEFAULT_URL, token: TokenOption = None, as_json: JsonOption = False) -> None:
    """List the views that SQL can read, with their columns."""
    tables = connect(url, token).schema()
    if as_json:
        print_json(tables)
        return
    for table in tables:
        parameters = ", ".join(f"{parameter['name']} = ..." for parameter in table["parameters"])
        print(safe(f"{table['name']}{parameters and f'({parameters})'}: {table['comment']}"))
        print(safe(f"    {', '.join(column['name'] for column in table['columns'])}"), end="\n\n")


@app.command()
def cookbook(
    name: Annotated[str | None, Argument(help="Print this query. Without it, list them all.")] = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show audit queries to start from. Run one with: statelog cookbook NAME | statelog sql -"""
    recipes = connect(url, token).cookbook()
    chosen = [recipe for recipe in recipes if name in (None, recipe["name"])]
    if not chosen:
        raise NotFound(f"There is no query named {name!r}. `statelog cookbook` lists them.")
    if name is None or as_json:
        _show(chosen, as_json, ["name", "question"])
    else:
        print("\n".join(map(safe, f"-- {chosen[0]['question']}\n{chosen[0]['sql']}".split("\n"))))


@app.command()
def agents(
    search: Annotated[str, Argument(help="Looked for in ids, types and the values of tags.")] = "",
    agent_type: Type = None,
    tag: Tag = None,
    limit: Limit = 100,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """List agents, the latest to write first."""
    found = connect(url, token).ask_all(GetAgents(search=search, agent_type=agent_type, tag=tag), limit + 1)
    _show(
        _limited(found, limit),
        as_json,
        ["agent_id", "agent_type", "version", "time", "kind", "intent", "tags"],
    )


@app.command()
def alerts(
    agent: Annotated[str | None, Argument(help="Only those on this agent.")] = None,
    rule: Annotated[str | None, Option(help="Only those of this rule.")] = None,
    status: Annotated[str | None, Option(help="Only those that are pending, firing or resolved.")] = None,
    agent_type: Type = None,
    since: Since = None,
    until: Until = None,
    limit: Limit = 1000,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """List alerts, the latest to begin first."""
    filters = given(agent=agent, rule=rule, status=status, agent_type=agent_type, since=since, until=until)
    found = _limited(connect(url, token).ask_all(GetAlerts(**filters), limit + 1), limit)
    for alert in () if as_json else found:
        if outcome := alert.get("outcome"):
            alert["status"] += f", {outcome.replace('_', ' ')}"
        alert["status"] += ", silenced" * bool(alert.get("silenced_by"))
        if alert.get("acknowledged_by"):
            alert["status"] += f", acknowledged by {alert['acknowledged_by']}"
    _show(found, as_json, ["started", "rule", "status", "agent_id", "version", "summary", "id"])


@fleet.command()
def rate(
    since: Since = "1h ago",
    until: Until = None,
    step: Annotated[str | None, Option(metavar="DURATION", help="Such as 10s or 1m.")] = None,
    agent_type: Type = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Count the records in each step of time, by agent type."""
    seconds, rest = divmod(parse_duration(step), 1_000_000) if step else (None, 0)
    if rest or seconds == 0:
        raise InvalidInput("A step is a whole number of seconds.")
    found = connect(url, token).fleet.rate(since, until, type=agent_type, step_seconds=seconds)
    _show(found["rows"], as_json)


def _ranking(name: str, view: Callable[..., Sequence[Mapping[str, Any]]], summary: str) -> None:
    @fleet.command(name, help=summary)
    def command(
        since: Since = "1h ago",
        until: Until = None,
        agent_type: Type = None,
        limit: Limit = 20,
        url: UrlOption = DEFAULT_URL,
        token: TokenOption = None,
        as_json: JsonOption = False,
    ) -> None:
        _show(view(connect(url, token).fleet, since, until, type=agent_type, limit=limit), as_json)


_ranking("top", Fleet.top_mutators, "List the agents that wrote the most records.")
_ranking("paths", Fleet.hot_paths, "List the paths that changed most often.")
_ranking("sizes", Fleet.delta_sizes, "Show how large changes are, in bytes, by agent type.")


@fleet.command()
def usage(
    by: Annotated[str, Option(help="model, type, family, agent, tag for all tags, or tags.NAME.")] = "model",
    since: Since = None,
    until: Until = None,
    agent_type: Type = None,
    limit: Limit = 100,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Sum calls, tokens and cost, over all time unless a range is given."""
    found = connect(url, token).fleet.usage(since, until, by=by, type=agent_type, limit=limit + 1)
    rows: list[Any] = _limited(found, limit)
    if not as_json:
        rows = [{by: row.pop("key"), **row, "cost_usd": _dollars(row["cost_usd"])} for row in rows]
    _show(rows, as_json)
    if not as_json and any(row["unpriced"] for row in rows):
        _note("An unpriced call lacks its tokens, or its model's price. `serve --prices` adds prices.")


def _dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"{amount:,.6f}"


@fleet.command()
def quiet(
    since: Annotated[str, Option(metavar="TIME", help=f"Silent since this time: {_TIME}")] = "10m ago",
    agent_type: Type = None,
    limit: Limit = 100,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the agents that have not ended and have gone silent."""
    _show(connect(url, token).fleet.quiet(since, type=agent_type, limit=limit), as_json)


@fleet.command()
def held(
    path: FieldPath,
    value: Annotated[str, Argument(help="JSON, or else a string: review, 0.9, true, '\"42\"'.")],
    at: Annotated[str | None, Option(metavar="TIME", help="At this time, rather than at any.")] = None,
    since: Since = None,
    until: Until = None,
    agent_type: Type = None,
    limit: Limit = 1000,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """List every agent whose field held a value at some time, with the first such stretch of each."""
    try:
        jsontext.loads(value)
    except InvalidInput:
        value = json.dumps(value)
    filters = given(since=at or since, until=at or until, agent_type=agent_type)
    found = connect(url, token).ask(GetHeld(path=path, value=value, limit=limit + 1, **filters))
    _show(_limited(found["rows"], limit), as_json)
    _note_skipped(found["skipped"])


@fleet.command()
def durations(
    path: FieldPath = "/status",
    since: Since = None,
    until: Until = None,
    agent_type: Type = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the time spent in each status, and before each transition.

    It counts the stretches that began in the range and have ended. For agents that are still in a status,
    use: statelog fleet held PATH VALUE --at now
    """
    found = connect(url, token).fleet.durations(path, since, until, type=agent_type)
    if as_json:
        print_json(found)
        return
    _show(found["statuses"], False, full=False)
    if found["transitions"]:
        print()
        _show(found["transitions"], False, full=False)
    _note_skipped(found["skipped"])


@fleet.command()
def changed(
    cause: Annotated[
        str | None, Option(metavar="ID", help="A cause's id, such as that of a tool call.")
    ] = None,
    trace: Annotated[str | None, Option(metavar="ID", help="An OpenTelemetry trace.")] = None,
    full: Full = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """List everything that one call or one trace changed, in any agent."""
    found = connect(url, token).fleet.changed(cause=cause, trace=trace)
    _show(found, as_json, full=full)


def _note_skipped(skipped: list[str]) -> None:
    if skipped:
        _note(
            f"{len(skipped):,} agents are left out because their history is broken, such as {skipped[0]!r}."
        )
