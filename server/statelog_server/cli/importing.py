"""`statelog import`: load runs that were recorded elsewhere."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from statelog.http import Http
from statelog_schemas.errors import InvalidInput
from statelog_schemas.record.masking import DEFAULT_SECRETS, Secrets
from statelog_server import terminal
from statelog_server.cli import common
from statelog_server.ingest.importing.formats import Format
from statelog_server.ingest.importing.importer import Builder, Options, Uploader

app = typer.Typer()

SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj")
STDIN = Path("-")
AGENTS_SHOWN = 5
ANSWER_SECONDS_MAX = 600.0


@app.command("import")
def import_files(
    paths: Annotated[
        list[Path], Argument(metavar="FILE...", help="Files, folders, or - for standard input.")
    ],
    chosen: Annotated[
        Format | None,
        Option("--format", envvar="STATELOG_IMPORT_FORMAT", help="By default, what the file shows."),
    ] = None,
    agent: Annotated[str | None, Option(help="The id to use in the place of the file's name.")] = None,
    prefix: Annotated[str, Option(help="Put this before every agent's id.")] = "",
    agent_type: Annotated[str, Option("--type", help="The type of every agent.")] = "",
    tag: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="A tag for every agent. Repeatable.")
    ] = None,
    secret: Annotated[list[str] | None, Option(help="A key name or path to mask. Repeatable.")] = None,
    url: common.UrlOption = common.DEFAULT_URL,
    token: common.TokenOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Load states, patches, chat transcripts, SWE-agent and tau-bench runs, or AG-UI events.

    Importing a file again adds nothing. A bad line is skipped, and makes the exit status 1.
    """
    sources = [each for path in paths for each in _sources(path)]
    options = Options(
        Secrets([*DEFAULT_SECRETS, *(secret or ())]), chosen, prefix, agent_type, common.pairs(tag, "--tag")
    )
    problems: list[str] = []
    http = Http(url, token, ANSWER_SECONDS_MAX)
    with terminal.progress() as bar:

        def report(problem: str) -> None:
            problems.append(problem)
            bar.console.print(terminal.safe(problem))

        uploader = Uploader(http, report)
        builder = Builder(options, uploader.take, report)
        total = None if STDIN in paths else sum(path.stat().st_size for path, _ in sources)
        task = bar.add_task("Importing bytes", total=total)
        for path, stem in sources:
            with sys.stdin.buffer if path == STDIN else path.open("rb") as source:
                name = "standard input" if path == STDIN else str(path)
                builder.read(source, name, agent or stem, lambda size: bar.advance(task, size))
        uploader.flush()
    http.request("POST", "/v1/sync", params={"timeout_seconds": 120})
    agents = list(uploader.agents)
    if as_json:
        terminal.print_json(
            {"added": uploader.added, "known": uploader.known, "agents": agents, "problems": problems}
        )
    else:
        more = f" and {len(agents) - AGENTS_SHOWN:,} more" if len(agents) > AGENTS_SHOWN else ""
        print(f"Added {uploader.added:,} records; {uploader.known:,} were there already.")
        print(terminal.safe(f"Agents: {', '.join(agents[:AGENTS_SHOWN]) or 'none'}{more}"))
    if problems:
        raise InvalidInput(f"The import had {len(problems):,} problem{'s' * (len(problems) > 1)}.")


def _sources(path: Path) -> Iterator[tuple[Path, str]]:
    """Each file, with the name for its agents: its path inside the folder, without suffixes."""
    if path == STDIN:
        yield path, "stdin"
    elif path.is_dir():
        found = [
            each for each in sorted(path.rglob("[!.]*")) if each.is_file() and _stem(each) != _unzipped(each)
        ]
        if not found:
            raise InvalidInput(
                f"{path} holds no file that ends in {', '.join(SUFFIXES)}, with or without .gz."
            )
        yield from ((each, _stem(each.relative_to(path)).as_posix()) for each in found)
    elif path.exists():
        yield path, _stem(path).name
    else:
        raise InvalidInput(f"There is no {path}.")


def _unzipped(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def _stem(path: Path) -> Path:
    plain = _unzipped(path)
    return plain.with_suffix("") if plain.suffix.lower() in SUFFIXES else plain
