"""The options that say what `serve` and `import` mask, and `statelog pseudonym`."""

from collections.abc import Sequence
from typing import Annotated

import typer
from typer import Argument, Option

from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.masking import DEFAULT_SECRETS, Detector, Patterns, WideSecrets, pseudonym

app = typer.Typer()

_PATTERN = "email, card, provider_key or NAME=REGEX"

SecretOption = Annotated[list[str] | None, Option("--secret", help="A key name or path to mask. Repeatable.")]
NotSecretOption = Annotated[
    list[str] | None, Option("--not-secret", help="A key name that only looks like a secret's. Repeatable.")
]
MaskOption = Annotated[
    list[str] | None, Option("--mask", metavar="PATTERN", help=f"Text to mask: {_PATTERN}. Repeatable.")
]
PseudonymOption = Annotated[
    list[str] | None,
    Option("--pseudonym", metavar="PATTERN", help="As --mask, but each match gets a pseudonym. Repeatable."),
]
KeyOption = Annotated[
    str | None, Option("--pseudonym-key", help="The key for pseudonyms. Best set as STATELOG_PSEUDONYM_KEY.")
]
WideOption = Annotated[
    bool,
    Option(
        "--wide-masking/--no-wide-masking",
        help="Whether states on the JSON route are searched for more than the marked names.",
    ),
]


@app.command("pseudonym")
def print_pseudonym(
    pattern: Annotated[str, Argument(help=f"{_PATTERN}.")],
    value: Annotated[str, Argument(help="Such as ada@example.com.")],
    key: KeyOption = None,
) -> None:
    """Print what the log has in the place of a value, to search for it."""
    print(pseudonym(_pattern(pattern), value, key or ""))


def secrets_from(
    secret: Sequence[str] | None,
    not_secret: Sequence[str] | None,
    mask: Sequence[str] | None,
    pseudonyms: Sequence[str] | None,
    key: str | None,
    in_state: bool = True,
) -> WideSecrets:
    """A key without patterns is passed over, since it may be in the environment for another command."""
    patterns = Patterns(
        map(_pattern, mask or ()), map(_pattern, pseudonyms or ()), key if pseudonyms else None
    )
    if patterns and not in_state:
        raise InvalidInput("--mask and --pseudonym need wide masking. Leave out --no-wide-masking.")
    marks = [*DEFAULT_SECRETS, *(secret or ())]
    return WideSecrets(marks, exempt=not_secret or (), patterns=patterns, in_state=in_state)


def _pattern(given: str) -> str | Detector:
    name, is_own, expression = given.partition("=")
    return Detector(name, expression) if is_own else name
