"""The command that searches all agents for a text."""

from typing import Annotated, cast

import typer
from rich.text import Text
from typer import Argument, Option

from statelog_schemas.api.search import PostSearch, SearchHitJson, SearchPart
from statelog_server.cli.common import DEFAULT_URL, JsonOption, TokenOption, UrlOption, connect
from statelog_server.cli.reading import short_time
from statelog_server.terminal import print_json, print_table, safe

app = typer.Typer()

_TIME = 'ISO 8601, or as in "10m ago".'
_UNKNOWN_TIME = "1970-01-01T00:00:00"


@app.command()
def search(
    text: Annotated[str, Argument(help="Found in any case, also inside a word.")],
    agent: Annotated[str | None, Option("--agent", metavar="ID", help="Only this agent.")] = None,
    agent_type: Annotated[str | None, Option("--type", help="Only agents of this type.")] = None,
    tag: Annotated[
        list[str] | None, Option("--tag", metavar="NAME=VALUE", help="Only agents with this tag. Repeatable.")
    ] = None,
    since: Annotated[str | None, Option("--since", metavar="TIME", help=_TIME)] = None,
    until: Annotated[str | None, Option("--until", metavar="TIME", help=_TIME)] = None,
    part: Annotated[
        list[str] | None, Option("--part", help="Only in state, removed, input, output or error. Repeatable.")
    ] = None,
    limit: Annotated[int, Option("--limit", "-n", min=1, help="At most so many hits.")] = 100,
    cursor: Annotated[str | None, Option("--cursor", help="Go on where an earlier search stopped.")] = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find where agents held a text, or had it in a call."""
    parts = cast(list[SearchPart] | None, part)
    request = PostSearch(
        text=text, agent=agent, agent_type=agent_type, tag=tag, since=since, until=until, part=parts,
        cursor=cursor,
    )  # fmt: skip
    found = connect(url, token).ask_search(request, limit)
    if as_json:
        print_json(found["hits"])
    elif found["hits"]:
        print_table(["agent", "version", "time", "in", "path", "text"], map(_row, found["hits"]))
    else:
        print("The text was not found.")
    if found["next"]:
        typer.echo(
            safe(f"There may be more. Raise --limit, or go on with --cursor {found['next']}"), err=True
        )


def _row(hit: SearchHitJson) -> list[object]:
    call = hit["call_name"] or hit["call_kind"]
    where = f"{hit['part']} of {call}" if call else hit["part"]
    before, matched, after = map(safe, hit["snippet"].partition(hit["matched"]))
    snippet = Text.assemble(before, (matched, "bold"), after)
    version = f"{hit['version']}{' (branch)' * hit['on_branch']}"
    time = None if hit["time"].startswith(_UNKNOWN_TIME) else short_time(hit["time"])
    return [hit["agent_id"], version, time, where, hit["path"], snippet]
