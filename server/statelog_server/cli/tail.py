"""Following the log, or the alerts, as they grow."""

import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer import Argument, Option

from statelog.http import Http
from statelog_schemas.errors import Unavailable
from statelog_server.cli.common import DEFAULT_URL, JsonOption, TokenOption, UrlOption, print_json, safe
from statelog_server.cli.reading import Full, print_record, short_time

app = typer.Typer()

POLL_SECONDS = 0.3


@app.command()
def tail(
    agent: Annotated[str | None, Argument(help="Only this agent.")] = None,
    alerts: Annotated[bool, Option("--alerts", help="Follow alerts instead of mutations.")] = False,
    agent_type: Annotated[str | None, Option("--type", help="Only agents of this type.")] = None,
    full: Full = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print mutations or alerts as they arrive, until Ctrl-C. With --json, one object on each line."""
    what = "alerts" if alerts else "records"
    pages = _pages(Http(url, token), what, {"agent": agent, "type": agent_type})
    # Pages of alerts overlap, and the first holds only what came before the start.
    known = {_occasion(alert) for alert in next(pages)}
    typer.echo(f"Following {what}. Press Ctrl-C to stop.", err=True)
    with suppress(KeyboardInterrupt):
        for page in pages:
            for item in page:
                if alerts and _occasion(item) in known:
                    continue
                if as_json:
                    print_json(item, indent=None)
                elif alerts:
                    _print_alert(item)
                else:
                    print_record(item, full, item["agent_id"])
            known = {_occasion(alert) for alert in page} if alerts else known


def _pages(http: Http, what: str, filters: dict[str, str | None]) -> Iterator[list[dict[str, Any]]]:
    """Once the first page has come, an outage is waited out and nothing is skipped."""
    cursor, answering = None, True
    while True:
        try:
            page = http.json(f"/v1/tail/{what}", cursor=cursor, **filters)
        except Unavailable as outage:
            if cursor is None:
                raise
            if answering:
                typer.echo(safe(f"Waiting for the server. {outage}"), err=True)
            answering, page = False, {}
        else:
            answering, cursor = True, page["cursor"]
            yield page[what]
        if not page.get("more"):
            time.sleep(POLL_SECONDS)


def _occasion(alert: dict[str, Any]) -> tuple[str, str]:
    return alert["id"], alert["status"]


def _print_alert(alert: dict[str, Any]) -> None:
    who = f"{alert['agent_id']} v{alert['version']}" if alert["agent_id"] else f"all {alert['agent_type']}"
    parts = (short_time(alert["updated"]), alert["status"], alert["rule"], who, alert["summary"])
    print(safe("  ".join(parts)), flush=True)
