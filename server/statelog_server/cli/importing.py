"""`statelog import`: load runs that were recorded elsewhere."""

import re
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Annotated

import typer
from typer import Argument, Option

from statelog import History
from statelog.http import Http
from statelog_schemas.errors import InvalidInput
from statelog_schemas.wording import first_few
from statelog_server import terminal
from statelog_server.cli import common, masking
from statelog_server.ingest.importing import files
from statelog_server.ingest.importing.formats import Format
from statelog_server.ingest.importing.importer import Builder, FileOutcome, Options
from statelog_server.ingest.importing.readers.openhands import OpenHandsReader
from statelog_server.ingest.importing.uploader import Uploader

app = typer.Typer()

SUFFIXES = (".json", ".jsonl", ".ndjson", ".traj", ".pb", ".binpb")
STDIN = Path("-")
AGENTS_SHOWN = 5
ANSWER_SECONDS_MAX = 600.0

# Claude Code keeps these beside its sessions, and they hold no run.
_SIDE_FILE = re.compile(r"agent-.*\.meta\.json|sessions-index\.json")
# OpenHands keeps a conversation as a folder named "events", with one such file for each event.
_EVENT_FILE = re.compile(r"(?:event-)?([0-9]{1,18})(?:-[0-9a-f-]+)?\.json")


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
    secret: masking.SecretOption = None,
    not_secret: masking.NotSecretOption = None,
    mask: masking.MaskOption = None,
    pseudonyms: masking.PseudonymOption = None,
    pseudonym_key: masking.KeyOption = None,
    url: common.UrlOption = common.DEFAULT_URL,
    token: common.TokenOption = None,
    as_json: common.JsonOption = False,
) -> None:
    """Load runs that were recorded elsewhere: transcripts, sessions of agents, traces, states or patches.

    Importing a file again adds nothing. A bad line is skipped, and makes the exit status 1.
    """
    sources = [each for path in paths for each in _sources(path)]
    secrets = masking.secrets_from(secret, not_secret, mask, pseudonyms, pseudonym_key)
    options = Options(secrets, chosen, prefix, agent_type, common.pairs(tag, "--tag"))
    problems: list[str] = []
    outcomes: dict[str, FileOutcome] = {}
    http = Http(url, token, ANSWER_SECONDS_MAX)
    with terminal.progress() as bar:

        def report(problem: str) -> None:
            problems.append(problem)
            bar.console.print(terminal.safe(problem))

        uploader = Uploader(http, History(url, token), report)
        builder = Builder(options, uploader.take, report, uploader)
        total = None if STDIN in paths else sum(_size(path) for path, _ in sources)
        task = bar.add_task("Importing bytes", total=total)
        for path, stem in sources:
            with _opened(path) as source:
                name = "standard input" if path == STDIN else str(path)
                outcomes[name] = builder.read(
                    source, name, agent or stem, lambda size: bar.advance(task, size)
                )
        uploader.flush()
    uploader.sync()
    agents = list(uploader.agents)
    formats = {name: outcome.format for name, outcome in outcomes.items()}
    notes = [f"{name}: {note}" for name, outcome in outcomes.items() for note in outcome.notes]
    if as_json:
        counts = {"added": uploader.added, "known": uploader.known}
        terminal.print_json(
            {**counts, "agents": agents, "problems": problems, "formats": formats, "notes": notes}
        )
    else:
        for note in notes:
            typer.echo(terminal.safe(note), err=True)
        if taken := Counter(filter(None, formats.values())):
            listed = (f"{count:,} file{'s' * (count > 1)} as {name}" for name, count in taken.most_common())
            print(f"Read {', '.join(listed)}.")
        print(f"Added {uploader.added:,} records; {uploader.known:,} were there already.")
        print(terminal.safe(f"Agents: {first_few(agents, AGENTS_SHOWN) or 'none'}"))
    if problems:
        raise InvalidInput(f"The import had {len(problems):,} problem{'s' * (len(problems) > 1)}.")


def _sources(path: Path) -> Iterator[tuple[Path, str]]:
    """Each file, with the name for its agents: its path inside the folder, without suffixes."""
    if path == STDIN:
        yield path, "stdin"
    elif _event_files(path):
        yield path, path.resolve().parent.name or path.name
    elif path.is_dir():
        inside = sorted(path.rglob("[!.]*"))
        folders = {each for each in inside if _event_files(each)}
        found = [each for each in inside if each in folders or (each.parent not in folders and _is_run(each))]
        if not found:
            raise InvalidInput(
                f"{path} holds no file that ends in {', '.join(SUFFIXES)}, with or without .gz."
            )
        for each in found:
            name = each.relative_to(path).parent if each in folders else _stem(each.relative_to(path))
            yield each, name.as_posix() if name.name else path.resolve().name
    elif path.exists():
        yield path, _stem(path).name
    else:
        raise InvalidInput(f"There is no {path}.")


def _is_run(path: Path) -> bool:
    return path.is_file() and _stem(path) != _unzipped(path) and not _SIDE_FILE.fullmatch(path.name)


def _event_files(path: Path) -> list[Path]:
    """The files of a folder of OpenHands events, in order. Any other path has none."""
    if path.name != "events" or not path.is_dir():
        return []
    numbers = {each: _EVENT_FILE.fullmatch(each.name) for each in path.glob("[!.]*.json")}
    numbered = sorted((int(found[1]), each) for each, found in numbers.items() if found)
    if not numbered or len(numbered) < len(numbers):
        return []
    with numbered[0][1].open("rb") as first:
        try:
            is_event = OpenHandsReader.recognises(next(files.items(first)).value)
        except InvalidInput:
            is_event = False
    return [each for _, each in numbered] if is_event else []


def _size(path: Path) -> int:
    return sum(each.stat().st_size for each in _event_files(path) or [path])


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    if path == STDIN:
        yield sys.stdin.buffer
    elif events := _event_files(path):
        with TemporaryFile() as lines:
            # In JSON, a line break can only be white space.
            lines.writelines(b" ".join(each.read_bytes().splitlines()) + b"\n" for each in events)
            lines.seek(0)
            yield lines
    else:
        with path.open("rb") as source:
            yield source


def _unzipped(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def _stem(path: Path) -> Path:
    plain = _unzipped(path)
    return plain.with_suffix("") if plain.suffix.lower() in SUFFIXES else plain
