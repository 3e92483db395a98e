"""`statelog token` and `statelog whoami`."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated

import typer
from typer import Argument, Option

from statelog_schemas.api.tokens import (
    EXPIRES_DEFAULT,
    GRACE_DEFAULT,
    GetTokens,
    NewToken,
    PostToken,
    PostTokenRevocation,
    PostTokenRotation,
    TokenJson,
    WhoamiAnswer,
)
from statelog_server.cli.common import DEFAULT_URL, JsonOption, TokenOption, UrlOption, connect, pairs
from statelog_server.terminal import print_json, print_table, safe


class RoleChoice(StrEnum):
    read = "read"
    write = "write"
    operate = "operate"
    admin = "admin"


NameArgument = Annotated[
    str, Argument(metavar="NAME", help="A token's name. Behind a proxy, also person:NAME or group:NAME.")
]
EXPIRES_HELP = "A duration such as 30d, a date, or `never`."

app = typer.Typer()
tokens = typer.Typer(help="Make, list, rotate and revoke named tokens.", no_args_is_help=True)
app.add_typer(tokens, name="token")


@tokens.command()
def create(
    name: NameArgument,
    role: Annotated[RoleChoice, Option(help="What it may do.")],
    agent_type: Annotated[
        list[str] | None, Option("--type", metavar="TYPE", help="Only agents of this type. Repeatable.")
    ] = None,
    tag: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Only agents with this tag. Repeatable.")
    ] = None,
    expires: Annotated[str, Option(help=EXPIRES_HELP)] = EXPIRES_DEFAULT,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Make a token, and print it. It cannot be shown again."""
    pairs(tag, "--tag")
    request = PostToken(name=name, role=role.value, types=agent_type or [], tags=tag or [], expires=expires)
    _print_new(connect(url, token).ask(request), as_json)


@tokens.command()
def rotate(
    name: NameArgument,
    grace: Annotated[str, Option(help="How long the old secret still works.")] = GRACE_DEFAULT,
    expires: Annotated[str | None, Option(help=f"{EXPIRES_HELP} By default, as long as before.")] = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Give a token a new secret, and print it. Its name, role and team stay."""
    _print_new(connect(url, token).ask(PostTokenRotation(name=name, grace=grace, expires=expires)), as_json)


@tokens.command()
def revoke(name: NameArgument, url: UrlOption = DEFAULT_URL, token: TokenOption = None) -> None:
    """End a token now, or take away the roles of a person or a group."""
    answer = connect(url, token).ask(PostTokenRevocation(name=name))
    print(f"Revoked {safe(answer['tokens'][0]['name'])}.")
    _tell(answer["notes"])


@tokens.command("list")
def list_tokens(
    ended: Annotated[bool, Option("--ended", help="Also those that have expired or were revoked.")] = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the tokens, people and groups of your team. No secret is shown."""
    answer = connect(url, token).ask(GetTokens(ended=ended))
    if as_json:
        print_json(answer["tokens"])
    elif answer["tokens"]:
        print_table(
            ["name", "role", "team", "status", "expires", "created", "by"],
            (
                (
                    *(it["name"], it["role"], _team(it), it["status"], _to_seconds(it["expires"])),
                    *(_to_seconds(it["created"]), it["created_by"]),
                )
                for it in answer["tokens"]
            ),
        )
    else:
        print("There are no named tokens.")
    _tell(answer["notes"])


@app.command()
def whoami(url: UrlOption = DEFAULT_URL, token: TokenOption = None, as_json: JsonOption = False) -> None:
    """Show your name, role and team, as the server sees them."""
    found = connect(url, token).whoami()
    if as_json:
        print_json(found)
        return
    print(safe(_described(found, " and ".join(found["roles"]))))
    if found["open"]:
        _tell(["This server is open: whoever reaches its port without a token may do anything."])


def _print_new(made: NewToken, as_json: bool) -> None:
    """Standard output gets the secret alone, for a script to take."""
    if as_json:
        print_json(made)
    elif made["token"]:
        print(made["token"])
    _tell([_described(made, made["role"]), *made["notes"]])


def _described(found: TokenJson | WhoamiAnswer, role: str) -> str:
    until = f"until {_to_seconds(found['expires'])}" if found["expires"] else "with no expiry"
    return f"{found['name']} has the role {role} for {_team(found)}, {until}."


def _team(found: TokenJson | WhoamiAnswer) -> str:
    parts = [f"type {' or '.join(found['types'])}"] if found["types"] else []
    parts += [f"tag {name}={' or '.join(values)}" for name, values in found["tags"].items()]
    return ", ".join(parts) or "the whole fleet"


def _to_seconds(time: str | None) -> str:
    return f"{time[:19]}Z" if time else "never"


def _tell(notes: Iterable[str]) -> None:
    for note in notes:
        typer.echo(safe(note), err=True)
