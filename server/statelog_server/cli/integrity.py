"""Commands for proofs, erasure, retention and backups."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from statelog.history import integrity
from statelog.history.integrity import Erasure
from statelog_schemas.api.integrity import PolicyOutcome
from statelog_schemas.errors import InvalidInput, NotFound
from statelog_schemas.proofs.audit import Verification
from statelog_schemas.proofs.exports import ExportVerification, read_records
from statelog_schemas.proofs.receipts import Mention
from statelog_schemas.record import Record
from statelog_schemas.times import format_us, from_us, now_us, parse_time
from statelog_server.cli.common import (
    DEFAULT_URL,
    JsonOption,
    TokenOption,
    UrlOption,
    connect,
    pairs,
    server_extra,
)
from statelog_server.cli.services import DEFAULT_DATA
from statelog_server.terminal import print_json, progress, safe

app = typer.Typer()

LINES_SHOWN_MAX = 50
TEXTS_FILE_BYTES_MAX = 64 * 1024

_KEY = typer.Option("--key", metavar="FILE|KEY", help="The log's public key, as you were given it.")
SealOption = Annotated[Path | None, typer.Option("--seal", help="A seal that was kept elsewhere.")]
DataOption = Annotated[Path, typer.Option("--data", help="The server's data folder.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Only show what would be removed.")]
# What removes data has variables of its own, so that one set for another command cannot widen it.
YesOption = Annotated[bool, typer.Option("--yes", envvar="STATELOG_REMOVE_YES", help="Do not ask first.")]


@app.command()
def verify(
    agent: Annotated[str | None, typer.Argument(help="One agent. Without it, the whole log.")] = None,
    seal: SealOption = None,
    key: Annotated[str | None, _KEY] = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check hashes, links, gaps, anchors, divergences and seals. Exits with 1 if anything is wrong."""
    with progress() as bar:
        task = bar.add_task("Agents", total=None)
        result = connect(url, token).verify(
            agent,
            seal=seal,
            key=key,
            progress=lambda step, done, total: bar.update(
                task, description=step, completed=done, total=total
            ),
        )
    notes = (
        [] if seal and key else ["To also check the server itself, give a --seal and --key that you kept."]
    )
    _report(result, as_json, notes)


@app.command()
def seal(
    out: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write it here, not to the screen.")
    ] = None,
    latest: Annotated[bool, typer.Option("--latest", help="Fetch the latest seal; make none.")] = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
) -> None:
    """Sign the log as it is now. Keep the seal where the server cannot reach it."""
    history = connect(url, token)
    made = history.latest_seal() if latest else history.seal()
    if out:
        out.write_bytes(made.text.encode())
        print(safe(f"Wrote a seal of {_count(made.size, 'leaf', 'leaves')} to {out}."))
    else:
        sys.stdout.buffer.write("\n".join(map(safe, made.text.split("\n"))).encode())


@app.command()
def public_key(url: UrlOption = DEFAULT_URL, token: TokenOption = None) -> None:
    """Print the key that checks this log's seals, exports and receipts."""
    print(safe(connect(url, token).public_key()))


@app.command()
def export(
    agent: str,
    out: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
    first: Annotated[
        int | None, typer.Option(min=0, metavar="VERSION", help="Only from this version.")
    ] = None,
    last: Annotated[
        int | None, typer.Option(min=0, metavar="VERSION", help="Only up to this version.")
    ] = None,
    seal: SealOption = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write an agent's history and its proofs as one file, for an auditor to verify offline."""
    result = connect(url, token).export(agent, out, seal=seal, first=first, last=last)
    _report(
        result,
        as_json,
        [*_disclosed(result), f"Wrote {out}. Check it with: statelog verify-export FILE --key KEY"],
    )


@app.command()
def verify_export(
    file: Path,
    key: Annotated[str, _KEY],
    seal: SealOption = None,
    records: Annotated[bool, typer.Option("--records", help="Print the records, as JSON lines.")] = False,
    opening_state: Annotated[
        bool, typer.Option("--opening-state", help="Print the state before the range that it covers.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Check an export, with no server. Exits with 1 if anything is wrong."""

    result = integrity.verify_export(file, key, seal=seal)
    if opening_state and result.ok:
        if records or not (result.disclosure and result.first_version):
            raise InvalidInput(
                "--opening-state is for a range that begins after version 0, without --records."
            )
        print_json(result.opening_state)
        return
    if records and result.ok:
        with file.open("rb") as opened:
            for record in read_records(opened.read):
                if not result.disclosure or result.first_version <= record.version <= result.last_version:
                    print_json(_plain(record), indent=None)
        return
    notes = [f"Agent {result.agent_id!r}, versions {result.first_version} to {result.last_version}."]
    if seal:
        covered = result.earlier_seal_version
        notes.append(f"Your seal covers {'none of them' if covered is None else f'them up to {covered}'}.")
    _report(result, as_json, notes + _disclosed(result))


@app.command()
def erase(
    agents: Annotated[list[str] | None, typer.Argument(help="The ids of agents to erase.")] = None,
    tag: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=VALUE",
            envvar="STATELOG_ERASE_TAG",
            help="Erase the agents that have all these tags.",
        ),
    ] = None,
    look_for: Annotated[
        list[str] | None,
        typer.Option(metavar="TEXT", help="Say where other agents hold this text. Repeatable."),
    ] = None,
    look_for_file: Annotated[
        Path | None,
        typer.Option(help="A file of such texts, one on each line, to keep them out of the shell."),
    ] = None,
    receipt: Annotated[Path | None, typer.Option(help="Where to write the signed receipt.")] = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove agents for good, from every table and from the disk, with a signed receipt."""
    history = connect(url, token)
    tags = pairs(tag, "--tag")
    if len(tags) < len(tag or ()):
        raise InvalidInput("An agent has one value for each tag, so give each tag's name once.")
    texts = [*(look_for or ()), *(_lines(look_for_file) if look_for_file else ())]
    if dry_run or not yes:
        plan = history.erase(agents or (), tags=tags, look_for=texts, dry_run=True)
        _show_erasure(plan, as_json, "Would erase")
        if dry_run:
            return
        _confirm()
        agents, tags = plan.agents, {}
    receipt = receipt or Path(f"erasure-{from_us(now_us()):%Y%m%dT%H%M%S.%f}.receipt")
    # Opened first: only this copy of the receipt names the agents.
    with receipt.open("xb") as file:
        try:
            done = history.erase(agents or (), tags=tags, look_for=texts)
        except BaseException:
            receipt.unlink()
            raise
        file.write((done.receipt or "").encode())
    _show_erasure(done, as_json, "Erased")
    if not as_json:
        print(safe(f"The signed receipt is in {receipt}."))


@app.command()
def verify_receipt(
    file: Path,
    key: Annotated[str, _KEY],
    agent: Annotated[
        str | None,
        typer.Option(envvar="STATELOG_RECEIPT_AGENT", help="Fail unless this id is among the erased ones."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check the receipt for an erasure, with no server."""

    receipt = integrity.verify_receipt(file, key)
    if agent is not None and not receipt.covers(agent):
        raise NotFound(f"The receipt is valid, but does not show that agent {agent!r} was erased.")
    time = format_us(receipt.time_us)
    if as_json:
        facts = {"agents": receipt.agents, "records": receipt.records, "remains": receipt.remains}
        print_json({"ok": True, "time": time, **facts, "mentions": [*map(asdict, receipt.mentions)]})
        return
    print(f"OK: the log erased {_count(len(receipt.subjects), 'agent')} at {time}, and sealed that.")
    _print_list(receipt.agents)
    if receipt.unnamed:
        print(
            f"  Ids left out, as they hold a text that was looked for: {len(receipt.unnamed):,}. Try --agent."
        )
    print("What remains:")
    _print_list(receipt.remains)
    _show_mentions(receipt.mentions)


@app.command()
def expire(
    before: Annotated[
        str | None, typer.Argument(help='Keep every state from this time on, such as "90d ago".')
    ] = None,
    policies: Annotated[
        Path | None,
        typer.Option(
            envvar="STATELOG_EXPIRE_POLICIES", help="A file that says which agents to keep for how long."
        ),
    ] = None,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove old versions and finished agents, by a time, by policies, or else by the server's own."""
    history = connect(url, token)
    moment = None if before is None else from_us(parse_time(before, now_us()))

    def run(verb: str, *, dry: bool) -> None:
        result = history.expire(moment, policies=policies, dry_run=dry)
        if as_json:
            print_json(asdict(result))
            return
        print(f"{verb} {_count(result.records, 'record')} of {_count(result.agents, 'agent')}.")
        for each in result.policies:
            print(safe(f"  {each.name}: {_outcome_words(each)}"))
        if result.removed:
            print("Whole, so that their ids take no more records:")
            _print_list(result.removed)
        if result.skipped:
            print("Left whole, because they do not verify:")
            _print_list(result.skipped)

    if dry_run or not yes:
        run("Would remove", dry=True)
        if dry_run:
            return
        _confirm()
    run("Removed", dry=False)


@app.command()
def backup(
    archive: Annotated[Path, typer.Argument(help="The .tar.gz to write.")], data: DataOption = DEFAULT_DATA
) -> None:
    """Copy a stopped server's data folder, keys included, into one file."""
    with server_extra():
        from statelog_history.admin.backup import back_up

    back_up(data, archive)
    print(
        safe(f"Wrote {archive} ({archive.stat().st_size:,} bytes). It holds the signing key: keep it safe.")
    )


@app.command()
def restore(
    archive: Annotated[Path, typer.Argument(help="A backup.")], data: DataOption = DEFAULT_DATA
) -> None:
    """Unpack a backup into a new or empty data folder."""
    with server_extra():
        from statelog_history.admin import backup

    backup.restore(archive, data)
    print(safe(f"Restored {data}. Start a server on it, and repeat any erasure made since the backup."))


def _report(result: Verification, as_json: bool, notes: list[str]) -> None:
    checked = f"{_count(result.records, 'record')} of {_count(result.agents, 'agent')}"
    if as_json:
        print_json({"ok": result.ok, **asdict(result)})
    elif result.ok:
        print(f"OK: {checked}, against a seal of {_count(result.seal_size, 'leaf', 'leaves')}.")
        counts = {
            "Records not sealed yet": result.unsealed_records,
            "Erased agents": result.erased_agents,
            "Agents removed whole by retention": result.expired_agents,
            "Agents cut by retention": result.cut_agents,
            "Resolved divergences": result.resolved_divergences,
        }
        for line in [f"{name}: {count:,}." for name, count in counts.items() if count] + notes:
            print(safe(line))
    else:
        print(f"FAILED: {_count(len(result.problems), 'problem')} in {checked}.")
        _print_list([f"{problem.kind}: {problem.message}" for problem in result.problems])
    if result.notices and not as_json:
        is_annexed = all(notice.kind in ("access", "principal") for notice in result.notices)
        print("Also note:" if is_annexed else "Since your seal:")
        _print_list([notice.message for notice in result.notices])
    if not result.ok:
        raise typer.Exit(1)


def _disclosed(result: ExportVerification) -> list[str]:
    if result.disclosure is None:
        return []
    first, last = result.first_version, result.last_version
    beyond = (
        f"Beyond {f'version {first}' if first == last else f'versions {first} to {last}'}, the file shows"
    )
    sentences = result.disclosure.sentences()
    return [f"{beyond}:", *(f"  {each}" for each in sentences)] if sentences else [f"{beyond} nothing."]


def _show_erasure(erasure: Erasure, as_json: bool, verb: str) -> None:
    if as_json:
        print_json(asdict(erasure))
        return
    held = f"{_count(erasure.records, 'record')} and {_count(erasure.alerts, 'alert')}"
    print(f"{verb} {_count(len(erasure.agents), 'agent')}, with {held}:")
    _print_list(erasure.agents)
    print("What remains:")
    _print_list(erasure.remains)
    if erasure.forks:
        print("The forks:")
        _print_list(erasure.forks)
    _show_mentions(erasure.mentions)


def _show_mentions(mentions: list[Mention]) -> None:
    def words(each: Mention) -> str:
        holder = f"{each.agent_id}, version {each.version}" if each.agent_id else "the fleet"
        return (
            f"text {each.text}: {holder}{' on a branch' * each.on_branch}, {each.part} {each.path}".rstrip()
        )

    if mentions:
        print("Where the texts remain:")
        _print_list([*map(words, mentions)])


def _lines(file: Path) -> list[str]:
    text = integrity.read_text(file, TEXTS_FILE_BYTES_MAX, "file of texts")
    if not (lines := [line.strip() for line in text.splitlines() if line.strip()]):
        raise InvalidInput(f"{file} holds no text to look for.")
    return lines


def _outcome_words(outcome: PolicyOutcome) -> str:
    if not outcome.agents:
        return "no agent comes under it."
    words = f"of {_count(outcome.agents, 'agent')}, {outcome.removed:,} whole and {outcome.cut:,} cut"
    return words + (f"; {outcome.unfinished:,} old but unfinished or held." if outcome.unfinished else ".")


def _confirm() -> None:
    if not sys.stdin.isatty():
        raise InvalidInput("Nothing was removed. Add --yes to go ahead.")
    typer.confirm("This cannot be undone. Go ahead?", abort=True, err=True)


def _print_list(lines: list[str]) -> None:
    for line in lines[:LINES_SHOWN_MAX]:
        print(f"  {safe(line)}")
    if len(lines) > LINES_SHOWN_MAX:
        print(f"  and {len(lines) - LINES_SHOWN_MAX:,} more, which --json lists")


def _count(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def _plain(record: Record) -> Any:
    def spell(value: Any) -> Any:
        if hasattr(value, "_asdict"):
            return {name: spell(part) for name, part in value._asdict().items()}
        if isinstance(value, list):
            return [spell(part) for part in value]
        return value.hex() if isinstance(value, bytes) else value

    return {name: spell(value) for name, value in asdict(record).items()}
