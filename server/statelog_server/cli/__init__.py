"""The `statelog` command. To add a command, write it in one of MODULES, and name it in HELP_GROUPS."""

import io
import logging
import sys
from importlib import metadata
from typing import Any

import typer
from typer.core import TyperGroup

from statelog_schemas.errors import StatelogError
from statelog_server.cli import (
    access,
    analytics,
    assistant,
    causality,
    comparing,
    demo,
    directives,
    importing,
    integrity,
    masking,
    on_call,
    operations,
    reading,
    rules,
    search,
    services,
    ship,
    tail,
    tokens,
)
from statelog_server.runtime.logs import logs_as_json
from statelog_server.terminal import safe

MODULES = (
    access,
    analytics,
    assistant,
    causality,
    comparing,
    demo,
    directives,
    importing,
    integrity,
    masking,
    on_call,
    operations,
    reading,
    rules,
    search,
    services,
    ship,
    tail,
    tokens,
)
# The commands as --help shows them, by what a person wants to do.
HELP_GROUPS = {
    "Get started": ("demo", "serve", "import"),
    "Watch the fleet": ("agents", "search", "alerts", "ack", "silence", "tail", "fleet", "rules"),
    "Hold agents, and let them go on": ("pause", "stop", "release", "directives"),
    "Look into one agent": ("state", "log", "diff", "blame", "bisect", "compare"),
    "Follow what agents did to each other": ("why", "impact", "snapshot", "conflicts", "resolve"),
    "Let a coding assistant investigate": ("mcp",),
    "Query with SQL": ("sql", "schema", "cookbook", "pseudonym"),
    "Prove that nothing was rewritten": ("verify", "seal", "public-key", "export", "verify-export"),
    "Say who may do what": ("token", "whoami", "access"),
    "Remove data": ("erase", "verify-receipt", "expire"),
    "Run and repair": ("process", "sink", "doctor", "dead-letters", "ship", "backup", "restore", "version"),
}


class _GroupedHelp(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in HELP_GROUPS.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names]
                )


def build() -> Any:
    root = typer.Typer(
        cls=_GroupedHelp,
        help="A state mutation log for AI agents.",
        no_args_is_help=True,
        add_completion=False,
        context_settings={"help_option_names": ["-h", "--help"]},
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )

    @root.command()
    def version() -> None:
        """Print the installed version."""
        print(metadata.version("statelog"))

    for module in MODULES:
        root.add_typer(module.app)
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
