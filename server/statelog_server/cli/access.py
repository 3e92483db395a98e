"""`statelog access`."""

from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from statelog_schemas.api.access import GetAccess
from statelog_server.cli.common import DEFAULT_URL, JsonOption, TokenOption, UrlOption, connect
from statelog_server.terminal import print_json, print_table

DETAIL_SHOWN = 100

app = typer.Typer()


class ActionChoice(StrEnum):
    read = "read"
    query = "query"
    export = "export"
    erase = "erase"
    order = "order"
    token = "token"
    write = "write"


@app.command()
def access(
    agent: Annotated[str | None, Argument(help="Only what names this agent.", show_default=False)] = None,
    principal: Annotated[str | None, Option(help="Only what this token or person did.")] = None,
    action: Annotated[ActionChoice | None, Option(help="Only this kind of request.")] = None,
    refused: Annotated[bool, Option("--refused", help="Only requests that were refused.")] = False,
    since: Annotated[str | None, Option(metavar="TIME", help='Such as "1d ago".')] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="The latest time to show.")] = None,
    limit: Annotated[int, Option(min=1, max=10_000, help="How many of the latest rows.")] = 100,
    full: Annotated[bool, Option("--full", help="Do not shorten details.")] = False,
    write_off: Annotated[
        str | None,
        Option(
            metavar="REASON",
            envvar=[],
            help="Accept the damage that `verify` finds here, as after a restore.",
        ),
    ] = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show who read, queried, exported, erased or ordered what. For admins."""
    history = connect(url, token)
    if write_off is not None:
        chains = history.write_off_access(reason=write_off)
        print("The damage is written off, and `verify` notes that." if chains else "There is no damage.")
        return
    request = GetAccess(
        agent=agent,
        principal=principal,
        action=action.value if action else None,
        outcome="refused" if refused else None,
        since=since,
        until=until,
        limit=limit,
    )
    rows = history.ask(request)["rows"][::-1]
    if as_json:
        print_json(rows)
    elif rows:
        print_table(
            ["time", "who", "action", "target", "outcome", "times", "route", "detail"],
            (
                (
                    *(f"{it['time'][:19]}Z", it["principal"] or f"unknown at {it['address']}", it["action"]),
                    *(it["target"], it["outcome"], it["requests"], it["route"], _shown(it["detail"], full)),
                )
                for it in rows
            ),
        )
    else:
        print("No access is logged that fits.")


def _shown(detail: str, full: bool) -> str:
    if detail == "{}":
        return ""
    return detail if full or len(detail) <= DETAIL_SHOWN else f"{detail[: DETAIL_SHOWN - 1]}…"
