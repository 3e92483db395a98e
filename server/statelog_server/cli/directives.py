"""`statelog pause`, `stop`, `release` and `directives`."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer
from typer import Argument, Option

from statelog import History
from statelog_schemas.api.directives import (
    AgentObedience,
    DirectiveStatus,
    GetDirectives,
    GetHeldAgents,
    GivenDirective,
)
from statelog_schemas.errors import InvalidInput
from statelog_schemas.messages.directives import Target
from statelog_schemas.messages.rulings import DirectiveJson
from statelog_schemas.times import parse_duration
from statelog_server.cli.common import DEFAULT_URL, JsonOption, TokenOption, UrlOption, connect
from statelog_server.terminal import print_json, print_table, safe

STILL_HELD_SHOWN_MAX = 10


def _chosen(name: str, meaning: str, metavar: str | None = None, least: int | None = None) -> object:
    """An option that says whom an order is for, or how far back. No environment variable stands for it."""
    return Option(
        name, help=meaning, metavar=metavar, min=least, envvar=[], show_envvar=False, show_default=False
    )


AgentArgument = Annotated[str, Argument(metavar="[AGENT]", help="The agent's id.", show_default=False)]
FamilyOption = Annotated[bool, _chosen("--family", "The agent's whole family.")]
TypeOption = Annotated[list[str] | None, _chosen("--type", "Or else every agent of this type.", "TYPE")]
TagOption = Annotated[list[str] | None, _chosen("--tag", "Or else every agent with this tag.", "NAME=VALUE")]
WhyOption = Annotated[str, Option("--reason", help="Why. The agent logs it.", show_default=False)]
WaitOption = Annotated[
    str | None,
    Option("--wait", metavar="DURATION", help="Wait until it is obeyed, and fail after this long."),
]
SaidOption = Annotated[str | None, Option("--by", help="Who you are. By default, your user name.")]

app = typer.Typer()


@app.command()
def pause(
    reason: WhyOption,
    agent: AgentArgument = "",
    family: FamilyOption = False,
    agent_type: TypeOption = None,
    tag: TagOption = None,
    wait: WaitOption = None,
    by: SaidOption = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Have agents wait at their next guard, until they are released."""

    def give(history: History) -> GivenDirective:
        return history.pause(agent, reason=reason, family=family, type=_one(agent_type), tag=_one(tag), by=by)

    _order(connect(url, token), give, wait, as_json)


@app.command()
def stop(
    reason: WhyOption,
    agent: AgentArgument = "",
    family: FamilyOption = False,
    agent_type: TypeOption = None,
    tag: TagOption = None,
    wait: WaitOption = None,
    by: SaidOption = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """End agents' runs at their next guard, and refuse new ones until they are released."""

    def give(history: History) -> GivenDirective:
        return history.stop(agent, reason=reason, family=family, type=_one(agent_type), tag=_one(tag), by=by)

    _order(connect(url, token), give, wait, as_json)


@app.command()
def release(
    agent: AgentArgument = "",
    family: FamilyOption = False,
    agent_type: TypeOption = None,
    tag: TagOption = None,
    rollback_to: Annotated[
        int | None,
        _chosen(
            "--rollback-to", "First restore this state. Effects in the world are not undone.", "VERSION", 0
        ),
    ] = None,
    reason: WhyOption = "",
    wait: WaitOption = None,
    by: SaidOption = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Let paused or stopped agents go on, perhaps from an earlier version."""

    def give(history: History) -> GivenDirective:
        kind, pair = _one(agent_type), _one(tag)
        return history.release(
            agent, reason=reason, rollback_to=rollback_to, family=family, type=kind, tag=pair, by=by
        )

    _order(connect(url, token), give, wait, as_json)


@app.command()
def directives(
    agent: Annotated[
        str, Argument(metavar="[AGENT]", help="Only those that bind this agent.", show_default=False)
    ] = "",
    agent_type: Annotated[
        list[str] | None, _chosen("--type", "Only those given for this type.", "TYPE")
    ] = None,
    tag: Annotated[list[str] | None, _chosen("--tag", "Only those given for this tag.", "NAME=VALUE")] = None,
    directive_id: Annotated[str, _chosen("--id", "One directive, with each of its agents.")] = "",
    held: Annotated[bool, Option("--held", help="List the paused and stopped agents instead.")] = False,
    ended: Annotated[bool, Option("--ended", help="Also releases, and what they have ended.")] = False,
    limit: Annotated[int, Option(min=1, max=10_000, help="How many lines at most.")] = 100,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the standing directives, and whether they are obeyed."""
    if (held or directive_id) and sum(map(bool, (agent, agent_type, tag, directive_id, held, ended))) > 1:
        raise InvalidInput("Give --held or --id alone.")
    with connect(url, token) as history:
        if held:
            _show_held(history, limit, as_json)
        elif directive_id:
            _show_one(history.directive(directive_id, agents_limit=limit), as_json)
        else:
            request = GetDirectives(
                agent=agent, type=_one(agent_type), tag=_one(tag), ended=ended, limit=limit
            )
            answer = history.ask(request)
            _show_all(answer["directives"], as_json)
            _say_rest(len(answer["directives"]), answer["total"])


def _one(values: list[str] | None) -> str:
    if len(values or ()) > 1:
        raise InvalidInput("A directive has one target. Give a command for each type or tag.")
    return values[0] if values else ""


def _order(
    history: History, give: Callable[[History], GivenDirective], wait: str | None, as_json: bool
) -> None:
    seconds = parse_duration(wait) / 1e6 if wait else 0
    with history:
        given = give(history)
        remaining, goes_back = given["still_held_by"], given["rollback_to"] is not None
        if as_json:
            print_json(given)
        else:
            print(
                safe(
                    f"Ordered the {given['action']} of {_target(given)}. The directive's id is {given['id']}."
                )
            )
            if goes_back:
                print(f"Its state goes back to version {given['rollback_to']}.")
                print("Effects in the world are not undone.")
            for each in remaining[:STILL_HELD_SHOWN_MAX]:
                said = f"the {each['action']} of {_target(each)}, by {each['author']}: {each['reason']}"
                print(safe(f"Still held by {said}"))
            if (more := len(remaining) - STILL_HELD_SHOWN_MAX) > 0:
                print(f"Still held by {more:,} more. `statelog directives` lists them.")
        sys.stdout.flush()
        for note in given["notes"]:
            typer.echo(f"Note: {safe(note)}", err=True)
        if seconds and (goes_back or not remaining):
            status = history.wait_until_obeyed(given["id"], seconds)
            typer.echo(f"Status: {safe(_summary(status)) or 'it binds no agent now'}.", err=as_json)


def _show_all(found: list[DirectiveStatus], as_json: bool) -> None:
    if as_json:
        print_json(found)
    elif found:
        print_table(
            ["id", "order", "for", "given", "by", "reason", "status"],
            (
                (
                    it["id"],
                    _action(it),
                    _target(it),
                    it["time"][:19],
                    it["author"],
                    it["reason"],
                    _summary(it),
                )
                for it in found
            ),
        )
    else:
        print("There are no such directives.")


def _show_one(status: DirectiveStatus, as_json: bool) -> None:
    if as_json:
        print_json(status)
        return
    _show_all([status], as_json=False)
    if agents := status["agents"]:
        print()
        print_table(["agent", "type", "status"], ((it["agent"], it["type"], _obedience(it)) for it in agents))
    _say_rest(len(agents), sum(status["counts"].values()))


def _show_held(history: History, limit: int, as_json: bool) -> None:
    answer = history.ask(GetHeldAgents(limit=limit))
    if as_json:
        print_json(answer["agents"])
    elif answer["agents"]:
        rows = (
            (it["agent"], it["type"], by["action"], _obedience(it), _target(by), by["author"], by["reason"])
            for it in answer["agents"]
            for by in [it["directive"]]
        )
        print_table(["agent", "type", "order", "status", "given for", "by", "reason"], rows)
    else:
        print("No agent is paused or stopped.")
    _say_rest(len(answer["agents"]), answer["total"])


def _say_rest(shown: int, total: int) -> None:
    if total > shown:
        typer.echo(f"Note: these are {shown:,} of {total:,}. Raise --limit for more.", err=True)


def _target(directive: DirectiveJson) -> str:
    return str(Target(directive["target_kind"], directive["target"]))


def _action(directive: DirectiveJson) -> str:
    version = directive["rollback_to"]
    return directive["action"] if version is None else f"release, back to {version}"


def _summary(status: DirectiveStatus) -> str:
    if status["target_kind"] == "agent":
        parts = [*map(_obedience, status["agents"])]
    else:
        parts = [f"{count:,} {name.replace('_', ' ')}" for name, count in status["counts"].items()]
    return ", ".join([*parts, *(["since released"] if status["ended_by"] else [])])


def _obedience(agent: AgentObedience) -> str:
    at = "" if agent["version"] is None else f" at version {agent['version']}"
    return agent["status"].replace("_", " ") + at + (f" ({agent['detail']})" if agent["detail"] else "")
