"""Following the log, or the alerts, as they grow."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer import Argument, Option

from statelog_schemas.api.records import AlertJson
from statelog_schemas.errors import Unavailable
from statelog_server.cli.common import DEFAULT_URL, JsonOption, TokenOption, UrlOption, connect
from statelog_server.cli.reading import Full, print_record, short_time
from statelog_server.terminal import print_json, safe

app = typer.Typer()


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
    history = connect(url, token)
    follow = history.tail_alerts if alerts else history.tail
    items: Iterator[Any] = follow(agent, type=agent_type, on_outage=_note_outage)
    typer.echo(f"Following {'alerts' if alerts else 'records'}. Press Ctrl-C to stop.", err=True)
    with suppress(KeyboardInterrupt):
        for item in items:
            if as_json:
                print_json(item, indent=None)
            elif alerts:
                _print_alert(item)
            else:
                print_record(item, full, item["agent_id"])


def _note_outage(outage: Unavailable) -> None:
    typer.echo(safe(f"Waiting for the server. {outage}"), err=True)


def _print_alert(alert: AlertJson) -> None:
    who = f"{alert['agent_id']} v{alert['version']}" if alert["agent_id"] else f"all {alert['agent_type']}"
    parts = (short_time(alert["updated"]), alert["status"], alert["rule"], who, alert["summary"])
    print(safe("  ".join(parts)), flush=True)
