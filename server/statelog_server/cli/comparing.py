"""The command that compares two runs."""

from typing import Annotated

import typer
from typer import Argument, Option

from statelog_schemas.api import comparing as api
from statelog_server.cli.common import DEFAULT_URL, JsonOption, TokenOption, UrlOption, connect
from statelog_server.terminal import print_json, safe

app = typer.Typer()

ROWS_SHOWN = 15
CHANGES_SHOWN = 10
CHARACTERS_SHOWN = 100
CHARACTERS_IN_FULL = 100_000

_MARKS = {"same": "=", "changed": "~", "only_a": "A", "only_b": "B"}
_COLOURS = {"changed": "yellow", "only_a": "red", "only_b": "green"}


@app.command()
def compare(
    a: Annotated[str, Argument(metavar="A", help="One agent's id.")],
    b: Annotated[
        str, Argument(metavar="B", help="The other's, or the same again to compare two of its runs.")
    ],
    run_a: Annotated[str | None, Option("--run-a", metavar="RUN", help=api.RUN_TEXT)] = None,
    run_b: Annotated[str | None, Option("--run-b", metavar="RUN", help="The same for B.")] = None,
    tools_only: Annotated[bool, Option("--tools-only", help="Leave out what models and users said.")] = False,
    exact: Annotated[bool, Option("--exact", help="Count ids and times inside values too.")] = False,
    every_row: Annotated[
        bool, Option("--all", help="Show all calls, and not only those at the parting.")
    ] = False,
    full: Annotated[bool, Option("--full", help="Do not shorten values.")] = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Line up the calls of two runs, and show where they parted and how their states then differed."""
    request = api.GetCompare(agents=[a, b], run_a=run_a, run_b=run_b, tools_only=tools_only, exact=exact)
    request.offset, request.limit = (
        (0, 2 * api.COMPARED_CALLS_MAX) if every_row or as_json else (None, ROWS_SHOWN)
    )
    if full or not as_json:
        request.text_max = CHARACTERS_IN_FULL if full else CHARACTERS_SHOWN
    found = connect(url, token).ask(request)
    if as_json:
        print_json(found)
    else:
        _print(found, request.text_max, every_row)


def _print(found: api.CompareAnswer, text_max: int, every_row: bool) -> None:
    parting, end = found["parting"], found["end_state"]
    print(f"A  {_side(found['a'])}\nB  {_side(found['b'])}\n")
    opening = f"They part at {_versions(parting['state'])}. " if parting else ""
    print(opening + safe(found["summary"]))
    if found["rows"] and (parting or every_row):
        print(f"\n  {'A':>6} {'B':>6}")
        for at, row in enumerate(found["rows"], found["offset"]):
            _print_row(row, text_max, is_parting=bool(parting and at == parting["row"]))
        counts = f"{found['differing_rows']:,} of {found['total_rows']:,} rows differ"
        rest = " --all shows every row." if len(found["rows"]) < found["total_rows"] else ""
        print(f"\n{counts} (= same, ~ changed, A or B only there).{rest}")
    if parting and parting["state"]["versions"] != end["versions"]:
        _print_states("When they parted", parting["state"], text_max)
    _print_states("At the end", end, text_max)


def _side(side: api.ComparedSide) -> str:
    cost = side["usage"].get("cost_usd")
    facts = (
        safe(side["agent_id"]),
        side["run"] and f"run {side['run']} of {side['runs']}",
        f"versions {side['first']} to {side['last']}",
        f"{side['calls']:,} call{'s' * (side['calls'] != 1)}",
        side["failed_calls"] and f"{side['failed_calls']:,} failed",
        cost and f"${cost:.4f}",
    )
    return ", ".join(str(each) for each in facts if each)


def _versions(gap: api.StateGap) -> str:
    return "version {} of A and version {} of B".format(*gap["versions"])


def _print_row(row: api.ComparedRow, text_max: int, *, is_parting: bool) -> None:
    a, b = row["a"], row["b"]
    calls = [call for call in (a, b) if call]
    names = dict.fromkeys(f"{call['kind']} {call['name']}".strip() for call in calls)
    versions = " ".join(f"{'v' + str(call['version']) if call else '':>6}" for call in (a, b))
    gist = "" if "input" in row["differs"] else calls[0].get("input", "")
    gist = gist or ("" if row["differs"] else calls[0].get("output", ""))
    line = f"{_MARKS[row['status']]} {versions}  {' / '.join(names)}  {_cut(gist, text_max // 2)}".rstrip()
    typer.secho(safe(line) + ("  <- they part here" if is_parting else ""), fg=_COLOURS.get(row["status"]))
    for part in row["differs"]:
        if part != "name":
            texts = (call.get(part, "(pending)" if call.get("pending") else None) for call in calls)
            _print_pair(f"{'':17}{part:<7}", *texts, text_max=text_max)


def _print_states(title: str, gap: api.StateGap, text_max: int) -> None:
    count = len(gap["changes"]) + gap["changes_left_out"]
    verdict = f"differ in {count:,} place{'s' * (count != 1)}:" if count else "are the same."
    print(f"\n{title}, at {_versions(gap)}, the states {verdict}")
    shown = gap["changes"][: None if text_max == CHARACTERS_IN_FULL else CHANGES_SHOWN]
    for change in shown:
        print(f"  {safe(change['path']) or 'The whole state'}")
        _print_pair("    ", change.get("old"), change.get("new"), text_max=text_max)
    if count > len(shown):
        print(f"  and {count - len(shown):,} more")


def _print_pair(label: str, a: str | None, b: str | None, *, text_max: int) -> None:
    for margin, name, text, colour in ((label, "A", a, "red"), (" " * len(label), "B", b, "green")):
        typer.secho(f"{margin}{name}  {'(none)' if text is None else safe(_cut(text, text_max))}", fg=colour)


def _cut(text: str, length: int) -> str:
    return text if len(text) < length else f"{text[: length - 1]}…"
