"""Options that commands share. Nothing here needs the `server` extra."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from statelog import History
from statelog.history import Lag
from statelog.http import DEFAULT_URL
from statelog_schemas.errors import InvalidInput, SetupError
from statelog_schemas.topics import DEFAULT_PREFIX, KafkaSettings

__all__ = ["DEFAULT_PREFIX", "DEFAULT_URL"]

KAFKA_OPTION_VARIABLES = "STATELOG_KAFKA_OPTION_"

UrlOption = Annotated[str, typer.Option("--url", help="The statelog server.")]
TokenOption = Annotated[str | None, typer.Option("--token", help="A token, if the server asks for one.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
PricesOption = Annotated[Path | None, typer.Option("--prices", help="A file of your own prices for models.")]
KafkaOption = Annotated[str | None, typer.Option("--kafka", metavar="HOST:PORT", help="Kafka's brokers.")]
KafkaPrefixOption = Annotated[
    str, typer.Option("--kafka-prefix", help="The start of the names of our topics and consumer groups.")
]
KafkaConfigOption = Annotated[
    list[str] | None,
    typer.Option(
        "--kafka-option", metavar="NAME=VALUE", help="A librdkafka setting, as for TLS or SASL. Repeatable."
    ),
]


def connect(url: str, token: str | None) -> History:
    """A History that says once, on standard error, if the store is behind."""
    said = False

    def note(lag: Lag) -> None:
        nonlocal said
        if not said:
            said = True
            typer.echo(f"Note: {_behind(lag)}, so the latest changes may be missing.", err=True)

    return History(url, token, on_behind=note)


def _behind(lag: Lag) -> str:
    if lag.records is None:
        return "the server cannot tell how far the store is behind Kafka"
    records = f"{lag.records:,} record{'s' * (lag.records != 1)}"
    return f"the store was {records} behind Kafka {lag.age_seconds:.1f} s ago"


def pairs(items: Iterable[str] | None, option: str) -> dict[str, str]:
    """The values of a repeated NAME=VALUE option."""
    parts = [item.partition("=") for item in items or ()]
    if not all(name and equals for name, equals, _ in parts):
        raise InvalidInput(f"Each {option} is written NAME=VALUE.")
    return {name: value for name, _, value in parts}


def kafka_settings(bootstrap: str | None, prefix: str, options: Iterable[str] | None) -> KafkaSettings:
    if not bootstrap:
        raise InvalidInput("Say where Kafka is, with --kafka HOST:PORT.")
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,200}", prefix):
        raise InvalidInput("A Kafka prefix may hold only letters, digits, dots, dashes and underscores.")
    # One variable for each option suits PEM text and secrets, which have no place on a command line.
    variables = {
        name.removeprefix(KAFKA_OPTION_VARIABLES).lower().replace("_", "."): value
        for name, value in os.environ.items()
        if name.startswith(KAFKA_OPTION_VARIABLES)
    }
    return KafkaSettings(bootstrap, prefix, variables | pairs(options, "--kafka-option"))


@contextmanager
def server_extra() -> Iterator[None]:
    """Put this around imports that need the `server` extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"This command needs the server extra ({error.name} is missing). "
            'Install it from a checkout of statelog with: pip install ".[server]"'
        ) from None
