"""The `statelog` command. Each module with an `app` holds a group of its commands."""

import io
import logging
import pkgutil
import sys
from importlib import import_module, metadata
from typing import Any

import typer

from statelog_schemas.errors import StatelogError
from statelog_server.cli.common import safe
from statelog_server.runtime.logs import logs_as_json


def build() -> Any:
    root = typer.Typer(
        help="A state mutation log for AI agents.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @root.command()
    def version() -> None:
        """Print the installed version."""
        print(metadata.version("statelog"))

    for module in pkgutil.iter_modules(__path__):
        if commands := getattr(import_module(f"{__name__}.{module.name}"), "app", None):
            root.add_typer(commands)
    command = typer.main.get_command(root)
    _name_variables(command)
    return command


def _name_variables(command: Any) -> None:
    """Let STATELOG_SOME_NAME stand for --some-name, in every command."""
    for option in command.params:
        if option.param_type_name == "option" and option.envvar is None:
            option.envvar = "STATELOG_" + max(option.opts, key=len).lstrip("-").replace("-", "_").upper()
    for subcommand in getattr(command, "commands", {}).values():
        _name_variables(subcommand)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        build()(prog_name="statelog")
    except (StatelogError, OSError) as error:
        if logs_as_json():
            logging.getLogger("statelog").error("%s", error)
        else:
            print("\n".join(map(safe, f"statelog: {error}".split("\n"))), file=sys.stderr)
        sys.exit(1)
