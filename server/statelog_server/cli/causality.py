"""Commands about what agents did to each other."""

from typing import Annotated

import typer
from typer import Argument, Option

from statelog_schemas.api import causality as api
from statelog_schemas.api.records import CauseJson, RefJson
from statelog_schemas.api.request import given
from statelog_server.cli.analytics import Tag, Type
from statelog_server.cli.common import DEFAULT_URL, JsonOption, TokenOption, UrlOption, connect, pairs
from statelog_server.cli.reading import Agent, At, Full, cause_text, cell, short_time, shortened
from statelog_server.terminal import print_json, print_table, safe

app = typer.Typer()

Number = Annotated[int, Argument(metavar="VERSION", help="One of its versions.")]
Limit = Annotated[int | None, Option("--limit", "-n", min=1, help="About how many records to show.")]


def _name(place: RefJson) -> str:
    return f"{place['agent_id']} v{place['version']}"


def _print_graph(graph: api.Graph) -> None:
    sources: dict[str, list[str]] = {}
    for edge in graph["edges"]:
        if edge["kind"] != "next":
            sources.setdefault(_name(edge["to"]), []).append(f"{edge['kind']} from {_name(edge['from'])}")
    print_table(
        ["record", "time", "what", "because of", "changed"],
        (
            [
                _name(node),
                short_time(node["time"]),
                node["intent"] or node["kind"],
                ", ".join([*sources.get(_name(node), ()), *filter(None, [_with_input(node["cause"])])]),
                " ".join(node["paths"]),
            ]
            for node in graph["nodes"]
        ),
    )
    for each in graph.get("outside", ()):
        how = "came from" if each["direction"] == "from" else "went"
        print(safe(f"At {_name(each)}, something {how} outside your team."))
    if graph["truncated"]:
        typer.echo("There is more. Raise --limit to see it.", err=True)


def _with_input(cause: CauseJson | None) -> str:
    return f"{cause_text(cause)} {shortened(cause['input'])}".strip() if cause else ""


@app.command()
def why(
    agent: Agent,
    version: Number,
    limit: Limit = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Walk back from a record, through causes and messages, to the input that started it."""
    graph = connect(url, token).ask(api.GetWhy(agent=agent, version=version, **given(limit=limit)))
    if as_json:
        print_json(graph)
        return
    _print_graph(graph)
    if graph["origins"]:
        print(safe(f"It started at {', '.join(map(_name, graph['origins']))}."))


@app.command()
def impact(
    agent: Agent,
    version: Number,
    limit: Limit = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Walk forward from a record, to every agent and version that it could have reached."""
    graph = connect(url, token).ask(api.GetImpact(agent=agent, version=version, **given(limit=limit)))
    if as_json:
        print_json(graph)
        return
    _print_graph(graph)
    print()
    print_table(
        ["reached", "versions", "paths changed since"],
        (
            [each["agent_id"], f"{each['first_version']} to {each['last_version']}", " ".join(each["paths"])]
            for each in graph["reached"]
        ),
    )


@app.command()
def snapshot(
    agents: Annotated[list[str] | None, Argument(help="The group. Or choose it by type or tag.")] = None,
    agent_type: Type = None,
    tag: Tag = None,
    at: At = None,
    at_record: Annotated[
        tuple[str, int] | None, Option(metavar="AGENT VERSION", help="At this record, rather than at a time.")
    ] = None,
    full: Full = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a group's states at one consistent moment, and the messages in flight."""
    agent, version = at_record or (None, None)
    request = api.GetSnapshot(
        member=agents, agent_type=agent_type, tag=tag, at=at, agent=agent, version=version
    )
    found = connect(url, token).ask(request)
    if as_json:
        print_json(found)
        return
    rows = [[_name(each), short_time(each["time"]), cell(each, "state", full)] for each in found["agents"]]
    print_table(
        ["record", "time", "state"], rows + [[name, None, "not started"] for name in found["not_started"]]
    )
    for each in found["in_flight"]:
        fate = f"{each['receiver']} v{each['received_version']}" if each["receiver"] else "nobody so far"
        print(safe(f"In flight: from {each['sender']} v{each['version']} to {fate}"))


@app.command()
def conflicts(
    resource: Annotated[str, Argument(help="The name that its replicas declared.")],
    limit: Limit = None,
    full: Full = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """List each pair of writes to a shared resource of which neither saw the other."""
    found = connect(url, token).ask(api.GetConflicts(resource=resource, **given(limit=limit)))
    if as_json:
        print_json(found["conflicts"])
    else:
        print_table(
            2 * ["record", "path", "wrote"],
            (
                [
                    text
                    for side in (pair["first"], pair["second"])
                    for text in (_name(side), side["path"], cell(side, "new", full))
                ]
                for pair in found["conflicts"]
            ),
        )
    if found["more"]:
        typer.echo("There are more. Raise --limit to see them.", err=True)


@app.command()
def resolve(
    agent: Agent,
    keep: Annotated[
        str,
        Option(
            envvar="STATELOG_KEEP_BRANCH", help="main, a writer's id, or the start of a branch's last hash."
        ),
    ] = "main",
    merge: Annotated[bool, Option("--merge", help="Carry the other branches' changes over.")] = False,
    strategy: Annotated[
        list[str] | None, Option(metavar="PATH=counter|set", help="Where both changed a path. Repeatable.")
    ] = None,
    reason: Annotated[str, Option(help="Logged as the record's intent.")] = "",
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Settle a divergence with a logged record. Stop the agent's writers first."""
    strategies = pairs(strategy, "--strategy")
    done = connect(url, token).resolve(agent, keep, merge=strategies or merge, reason=reason)
    if as_json:
        print_json(done._asdict())
        return
    print(safe(f"Version {done.version} of {agent} settles the divergence. No record was removed."))
    if done.overlaps:
        print(safe(f"Both sides had changed: {', '.join(done.overlaps)}"))
