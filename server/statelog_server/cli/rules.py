"""`statelog rules`: check a rules file, test it, try it on stored history, and make a test of an alert."""

import json
import os
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from statelog import History
from statelog_schemas.api.fleet import GetAlerts
from statelog_schemas.api.records import AlertJson
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record import Record
from statelog_schemas.record.marks import FAMILY
from statelog_schemas.times import format_us, now_us, parse_time
from statelog_server.cli.action_report import print_effects
from statelog_server.cli.common import (
    DEFAULT_URL,
    JsonOption,
    PricesOption,
    TokenOption,
    UrlOption,
    connect,
    server_extra,
)
from statelog_server.terminal import print_json, print_table, safe

# History.records() takes this many agents at a time.
AGENTS_PER_REQUEST = 100

app = typer.Typer()
rules = typer.Typer(
    help="Check, test and backtest alert rules, and make tests of alerts.", no_args_is_help=True
)
app.add_typer(rules, name="rules")


@rules.command()
def check(file: Annotated[Path, typer.Argument(help="A rules file.")], as_json: JsonOption = False) -> None:
    """List the rules that a file puts in force, or name the line and column of its mistake."""
    with server_extra():
        from statelog_history.sql import scheduled
        from statelog_processors.rules.loader import load_rules

        scheduled.check(ruleset := load_rules(file))
    found = [rule.identity for rule in ruleset.rules]
    if as_json:
        print_json(
            [
                {"alert": each.name, "kind": each.kind} | (each.action.fields() if each.action.name else {})
                for each in found
            ]
        )
    else:
        columns = ["alert", "kind", "action"][: 2 + any(each.action.name for each in found)]
        print_table(
            columns, [(each.name, each.kind, each.action.spelled())[: len(columns)] for each in found]
        )
        print(f"The file is valid. {len(found)} rules would be in force, beside the integrity alerts.")


@rules.command()
def test(
    files: Annotated[list[Path], typer.Argument(help="Files of scripted histories.")],
    as_json: JsonOption = False,
) -> None:
    """Run rules on scripted histories, with no server. Exits with 1 if a test fails."""
    with server_extra():
        from statelog_history.sql import scheduled
        from statelog_processors.rules.scripts import run_scripts

        results = [result for file in files for result in run_scripts(file, scheduled.backtest)]
    failed = sum(bool(result.problems) for result in results)
    if as_json:
        print_json([result._asdict() for result in results])
    else:
        for name, problems in results:
            print(f"{'FAIL' if problems else 'ok  '} {safe(name)}", *map(safe, problems), sep="\n       ")
        print(f"{len(results) - failed} passed, {failed} failed.")
    raise typer.Exit(1 if failed else 0)


@rules.command()
def backtest(
    file: Annotated[Path | None, typer.Argument(help="A rules file. Without one, the default rules.")] = None,
    agent: Annotated[list[str] | None, typer.Option(help="Only this agent. Repeatable.")] = None,
    agent_type: Annotated[str | None, typer.Option("--type", help="Only agents of this type.")] = None,
    since: Annotated[
        str | None, typer.Option(help='Only alerts that began from this time, as in "1d ago".')
    ] = None,
    until: Annotated[str, typer.Option(help="Stop at this time.")] = "now",
    prices: PricesOption = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a rules file would have fired and stopped on stored history. It notifies and holds nobody."""
    with server_extra():
        from statelog_history.sql import scheduled
        from statelog_processors.core.backtest import backtest as run
        from statelog_processors.rules import preview
        from statelog_processors.rules.loader import load_rules
        from statelog_processors.rules.prices_file import load_prices

        ruleset = load_rules(file, own_prices := load_prices(prices))
    since_us, until_us = parse_time(since, now_us()) if since else 0, parse_time(until, now_us())
    with connect(url, token) as history:
        # From each agent's start, whatever `since` says: states and baselines come from what went before.
        records = partial(history.records, agent or (), type=agent_type, until=until)
        unjudged = preview.UnjudgedCalls(since_us)
        found = run(ruleset, records(), until_us, unjudged.note)
        found += scheduled.backtest(ruleset, records(), since_us, until_us)
        # Expired history looks like a gap. Real ones are for `statelog verify` to find.
        alerts = [each for each in found if each.started_us >= since_us and each.kind != "gap"]
        alerts.sort(key=lambda each: (each.started_us, each.agent_id, each.rule))
        effects = preview.effects_of(alerts) + unjudged.effects(found)
        preview.count_stopped(effects, records(), own_prices)
    if as_json:
        would = {each.alert.id: {"would": each.would, "after": vars(each.after)} for each in effects}
        print_json([vars(alert) | would.get(alert.id, {}) for alert in alerts])
        return
    if alerts:
        print_table(
            ["began", "alert", "agent", "version", "status", "summary"],
            (
                (
                    format_us(each.started_us),
                    each.rule,
                    each.agent_id or (each.agent_type and f"all of type {each.agent_type}"),
                    each.version,
                    each.status,
                    each.summary,
                )
                for each in alerts
            ),
        )
    counts = ", ".join(
        f"{name} {count:,}" for name, count in Counter(each.rule for each in alerts).most_common()
    )
    print(f"Would have fired: {safe(counts) or 'nothing'}.")
    if effects:
        print_effects(effects)


@rules.command()
def extract(
    alert_id: Annotated[str, typer.Argument(metavar="ALERT", help="An alert's id, from `statelog alerts`.")],
    file: Annotated[
        Path | None, typer.Option("--rules", help="The rules file in force. Without one, the default rules.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new file to write. Without one, standard output.")
    ] = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
) -> None:
    """Write a test for `statelog rules test` that gives an alert again, from the history that led to it."""
    with server_extra():
        from statelog_processors.rules import extraction
        from statelog_processors.rules.loader import load_rules

        ruleset = load_rules(file)
    # A test finds its rules from its own folder, which is not known for standard output.
    named = None if file is None else str(file.resolve())
    if named and output:
        named = os.path.relpath(named, output.resolve().parent)
    with connect(url, token) as history:
        if not (found := history.ask_all(GetAlerts(alert_id=alert_id)) if alert_id else []):
            raise InvalidInput(f"No alert has the id {alert_id[:80]!r}. `statelog alerts` lists them.")
        alert = found[0]
        incident = extraction.Incident(
            alert["id"],
            alert["rule"],
            alert["agent_id"],
            alert["version"],
            alert["summary"],
            parse_time(alert["started"], 0),
            json.loads(alert["values"]),
        )
        records = _records_behind(history, alert, incident.started_us, extraction.RECORDS_MAX)
        text = extraction.extract(incident, records, ruleset, named)
    if output is None:
        typer.echo(text.encode(), nl=False)
        return
    try:
        with output.open("x", encoding="utf-8") as written:
            written.write(text)
    except OSError as error:
        raise InvalidInput(f"{output} cannot be made: {error.strerror}.") from None
    print(f"Wrote {safe(str(output))}. Run it with `statelog rules test`.")


def _records_behind(history: History, alert: AlertJson, started_us: int, agents_max: int) -> Iterator[Record]:
    """The records of the agents that an alert is about."""
    if alert["kind"] == "spawning":
        rows = history.sql(
            f"SELECT agent_id FROM mutations WHERE version = 0 AND ext['{FAMILY}'] = {{root:String}} "
            f"ORDER BY abs(toUnixTimestamp64Micro(time) - {started_us}) LIMIT {agents_max}",
            {"root": alert["agent_id"]},
        )
        yield from (record for record in _records_of(history, rows) if not record.version)
    elif alert["kind"] == "budget" and (by := json.loads(alert["values"]).get("by")) != "agent":
        name = alert["agent_id"] if by == "family" else alert["agent_type"]
        column, tag = "family" if by == "family" else "agent_type", ""
        if by.startswith("tags."):
            [(tag, name)] = alert["tags"].items()
            column = "tags[{tag:String}]"
        per_us = round(json.loads(alert["values"]).get("per_seconds", 0) * 1e6) or started_us
        rows = history.sql(
            f"SELECT DISTINCT agent_id FROM calls WHERE {column} = {{name:String}} "
            f"AND toUnixTimestamp64Micro(time) BETWEEN {started_us - per_us} AND {started_us + per_us} "
            f"LIMIT {agents_max}",
            {"name": name, "tag": tag},
        )
        yield from _records_of(history, rows)
    elif alert["kind"] == "spike" and json.loads(alert["values"]).get("against") != "its past":
        yield from history.records(type=alert["agent_type"])
    else:
        yield from history.records([alert["agent_id"], *alert["related"]][:AGENTS_PER_REQUEST])


def _records_of(history: History, rows: list[dict[str, Any]]) -> Iterator[Record]:
    for first in range(0, len(rows), AGENTS_PER_REQUEST):
        yield from history.records([row["agent_id"] for row in rows[first : first + AGENTS_PER_REQUEST]])
