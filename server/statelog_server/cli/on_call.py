"""`statelog ack` and `statelog silence`."""

from typing import Annotated

import typer
from typer import Argument, Option

from statelog_schemas.api.fleet import GetAlerts
from statelog_schemas.api.on_call import SilenceJson
from statelog_schemas.errors import InvalidInput
from statelog_server.cli.common import DEFAULT_URL, JsonOption, TokenOption, UrlOption, connect, pairs
from statelog_server.terminal import print_json, print_table, safe

ByOption = Annotated[str | None, Option("--by", help="Who you are. By default, your user name.")]
ReasonOption = Annotated[str, Option("--reason", help="Why.")]

app = typer.Typer()
silence = typer.Typer(help="Hold back notifications for a time. Nothing is hidden.", no_args_is_help=True)
app.add_typer(silence, name="silence")


@app.command()
def ack(
    reason: ReasonOption,
    alerts: Annotated[list[str] | None, Argument(help="The ids of alerts.", show_default=False)] = None,
    rule: Annotated[str | None, Option(help="Or else every firing alert of this rule.")] = None,
    withdraw: Annotated[bool, Option("--withdraw", help="Take the acknowledgement back.")] = False,
    by: ByOption = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
) -> None:
    """Say that you are dealing with an alert."""
    if bool(alerts) == bool(rule):
        raise InvalidInput("Give either the ids of alerts, or --rule.")
    with connect(url, token) as history:
        ids = alerts or [each.id for each in history.alerts(rule=rule, status="firing")]
        count = history.acknowledge(ids, reason=reason, by=by, withdraw=withdraw)
    print(f"{'Gave back' if withdraw else 'Acknowledged'} {count:,} alert{'s' * (count != 1)}.")


@silence.command()
def add(
    duration: Annotated[str, Option("--for", metavar="DURATION", help="How long, such as 2h.")],
    reason: ReasonOption,
    rule: Annotated[str, Option(help="Only alerts of this rule.", show_default=False)] = "",
    agent: Annotated[str, Option(help="Only alerts on this agent.", show_default=False)] = "",
    agent_type: Annotated[
        str, Option("--type", help="Only alerts on agents of this type.", show_default=False)
    ] = "",
    tag: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="Only alerts on agents with this tag. Repeatable."),
    ] = None,
    starts: Annotated[str | None, Option(metavar="TIME", help="When it begins. By default, now.")] = None,
    by: ByOption = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Silence the alerts that fit all of --rule, --agent, --type and --tag."""
    tags = pairs(tag, "--tag")
    with connect(url, token) as history:
        made = history.silence(
            duration, reason=reason, rule=rule, agent=agent, type=agent_type, tags=tags, starts=starts, by=by
        )
        is_familiar = bool(
            history.ask(GetAlerts(rule=rule or None, agent_type=agent_type or None, limit=1))["total"]
        )
        covered = sum(made["id"] in each.silenced_by for each in history.alerts(status="firing"))
    if as_json:
        print_json(made)
        return
    print(f"Silence {made['id']} holds back {safe(_scope(made))} until {made['ends']}.")
    if made["active"]:
        print(f"It covers {covered:,} of the alerts that fire now.")
    if (rule or agent_type) and not is_familiar:
        print("No alert has had that rule or type so far. Names must match exactly, in case too.")


@silence.command("list")
def list_silences(
    ended: Annotated[bool, Option("--ended", help="Also those that are over.")] = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the silences that are in force or still to come."""
    found = connect(url, token).silences(ended=ended)
    if as_json:
        print_json(found)
    elif found:
        print_table(
            ["id", "alerts", "starts", "ends", "by", "reason", "ended by"],
            (
                (it["id"], _scope(it), it["starts"], it["ends"], it["author"], it["reason"], it["ended_by"])
                for it in found
            ),
        )
    else:
        print("There are no silences.")


@silence.command()
def end(
    silence_id: Annotated[str, Argument(metavar="ID")],
    by: ByOption = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
) -> None:
    """End a silence early. The alerts that it held back, and that still fire, are notified now."""
    ended = connect(url, token).end_silence(silence_id, by=by)
    print(f"Silence {ended['id']} ended at {ended['ends']}.")


def _scope(found: SilenceJson) -> str:
    named = {"rule": found["rule"], "agent": found["agent_id"], "type": found["agent_type"]}
    parts = [f"{name} {value}" for name, value in named.items() if value]
    return ", ".join(parts + [f"tag {name}={value}" for name, value in found["tags"].items()])
