"""Commands that read one agent's history."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, cast

import typer
from typer import Argument, Option

from statelog_schemas.api import reading as api
from statelog_schemas.api.reading import POINT_TEXT
from statelog_schemas.api.records import AttributionJson, CauseJson, RecordJson
from statelog_schemas.api.request import given
from statelog_schemas.errors import BrokenChain, NotFound
from statelog_schemas.messages.principals import DIRECT
from statelog_schemas.record.marks import UNLOGGED
from statelog_server.auth.callers import ANONYMOUS
from statelog_server.cli.common import DEFAULT_URL, JsonOption, TokenOption, UrlOption, connect
from statelog_server.terminal import print_json, print_table, safe

app = typer.Typer()

CHARACTERS_SHOWN = 100
OPS_SHOWN = 12

Agent = Annotated[str, Argument(help="The agent's id.")]
# STATELOG_VERSION often names the release to install, which must not choose a state.
Version = Annotated[int | None, Option("--version", envvar="STATELOG_AT_VERSION", help="At this version.")]
At = Annotated[str | None, Option("--at", metavar="TIME", help='At this time: ISO 8601, or as in "10m ago".')]
Checkpoint = Annotated[str | None, Option("--checkpoint", metavar="NAME", help="At this checkpoint.")]
BeforeAlert = Annotated[
    str | None, Option("--before-alert", metavar="ID", help="Just before this alert began.")
]
BeforeCause = Annotated[str | None, Option("--before-cause", metavar="ID", help="Just before this call.")]
BeforeChange = Annotated[
    str | None, Option("--before-change", metavar="PATH", help="Just before this path first changed.")
]
First = Annotated[int | None, Option("--first", metavar="VERSION", help="From this version.")]
Last = Annotated[int | None, Option("--last", metavar="VERSION", help="Up to this version.")]
Full = Annotated[bool, Option("--full", help="Do not shorten long values.")]


def shortened(text: str | None, full: bool = False) -> str | None:
    if full or text is None or len(text) <= CHARACTERS_SHOWN:
        return text
    # The end is where a string or a list has grown.
    return f"{text[: CHARACTERS_SHOWN // 2]} … {text[-CHARACTERS_SHOWN // 2 :]}"


def short_time(time: str) -> str:
    """To the millisecond."""
    return f"{time[:23]}Z" if len(time) > 24 else time


@app.command()
def state(
    agent: Agent,
    path: Annotated[str, Argument(help="A JSON Pointer, such as /risk. Without it, the whole state.")] = "",
    version: Version = None,
    at: At = None,
    checkpoint: Checkpoint = None,
    before_alert: BeforeAlert = None,
    before_cause: BeforeCause = None,
    before_change: BeforeChange = None,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print what an agent held at some moment, by default its latest."""
    before = given(before_alert=before_alert, before_cause=before_cause, before_change=before_change)
    request = api.GetState(agent=agent, path=path, version=version, at=at, checkpoint=checkpoint, **before)
    found = connect(url, token).ask(request)
    if not as_json:
        typer.echo(safe(f"{agent} at version {found['version']}, {found['time']}"), err=True)
    print_json(found["state"])


@app.command()
def diff(
    agent: Agent,
    start: Annotated[str, Argument(metavar="FROM", help=POINT_TEXT)],
    end: Annotated[str, Argument(metavar="TO", help="The same.")] = "latest",
    full: Full = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what changed between two points. With --json, it is an RFC 6902 patch."""
    found = connect(url, token).ask(api.GetDiff(agent=agent, start=start, end=end, old=not as_json))
    if as_json:
        print_json(found["patch"])
    elif not found["patch"]:
        print(f"Versions {found['from']} and {found['to']} hold the same state.")
    else:
        print_table(
            ["op", "path", f"version {found['from']}", f"version {found['to']}"],
            ([s["op"], s["path"], cell(s, "old", full), cell(s, "value", full)] for s in found["patch"]),
        )


@app.command()
def log(
    agent: Agent,
    first: First = None,
    last: Last = None,
    limit: Annotated[int | None, Option("--limit", "-n", min=1, help="Only the latest so many.")] = None,
    full: Full = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """List an agent's records, oldest first. It fails after the list if one is damaged or missing."""
    records = connect(url, token).ask_all(api.GetLog(agent=agent, **given(first=first, last=last)), limit)
    if as_json:
        print_json(records)
    else:
        for record in records:
            print_record(record, full)
    if problem := next((record["problem"] for record in records if record["problem"]), None):
        raise BrokenChain(**problem)


@app.command()
def blame(
    agent: Agent,
    path: Annotated[str | None, Argument(help="A JSON Pointer, such as /risk.")] = None,
    version: Version = None,
    at: At = None,
    checkpoint: Checkpoint = None,
    before_alert: BeforeAlert = None,
    before_cause: BeforeCause = None,
    before_change: BeforeChange = None,
    limit: Annotated[
        int | None, Option("--limit", "-n", min=1, help="Only the latest so many changes.")
    ] = None,
    depth: Annotated[int | None, Option(min=0, help="Without a path: how far to open the state.")] = None,
    full: Full = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show every change to a value. Without a path, show each field with the last change to it."""
    history = connect(url, token)
    when = given(version=version, at=at, checkpoint=checkpoint, before_alert=before_alert)
    when |= given(before_cause=before_cause, before_change=before_change)
    found: list[Any]
    why = ["version", "time", "intent", "cause", "trace"]
    if path is None:
        found = history.ask(api.GetAnnotate(agent=agent, depth=depth, **when))["fields"]
        columns = ["path", "value", *why]
        rows = [[field["path"], cell(field, "value", full), *_why(field["change"])] for field in found]
    else:
        found = history.ask_all(api.GetBlame(agent=agent, path=path, **when), limit)
        if not found and not as_json:
            raise NotFound(f"No stored record of agent {agent!r} changed {path!r}.")
        columns = ["path", "old", "new", *why]
        rows = [[c["path"], cell(c, "old", full), cell(c, "new", full), *_why(c)] for c in found]
    if as_json:
        print_json(found)
    else:
        print_table(columns, rows)


@app.command()
def bisect(
    agent: Agent,
    expression: Annotated[str, Argument(help="CEL, as in an invariant rule: 'state.risk > 0.8'.")],
    first: First = None,
    last: Last = None,
    full: Full = False,
    url: UrlOption = DEFAULT_URL,
    token: TokenOption = None,
    as_json: JsonOption = False,
) -> None:
    """Find the first version at which an expression holds. If there is none, the exit status is 1."""
    found = connect(url, token).ask(api.GetBisect(agent=agent, expression=expression, first=first, last=last))
    if as_json:
        print_json(found["record"])
    elif found["record"]:
        print_record(found["record"], full)
    if not found["record"]:
        raise NotFound(f"The expression holds at no version of agent {agent!r}.")


def cell(holder: Mapping[str, Any], name: str, full: bool) -> str | None:
    return shortened(json.dumps(holder[name], ensure_ascii=False), full) if name in holder else None


def cause_text(cause: CauseJson | None) -> str:
    if cause is None:
        return ""
    name = " ".join(filter(None, (cause["name"] or cause["kind"], cause["id"] and f"({cause['id']})")))
    return f"{name} failed: {shortened(cause['error'])}" if cause["error"] else name


def _causes_text(record: AttributionJson) -> str:
    return ", ".join(map(cause_text, [record["cause"], *record.get("other_causes", ())]))


def _why(change: AttributionJson | None) -> list[Any]:
    if change is None:
        return ["expired", None, None, None, None]
    intent = change["intent"] or change["kind"]
    return [
        change["version"],
        short_time(change["time"]),
        intent,
        _causes_text(change),
        change["trace_id"],
    ]


def print_record(record: RecordJson, full: bool, agent: str = "") -> None:
    kind = "" if record["kind"] == "mutate" else f"[{record['kind']}]"
    cause = f"<- {_causes_text(record)}" if record["cause"] else ""
    trace = record["trace_id"] and f"trace {record['trace_id']}"
    title = (agent, f"v{record['version']}", short_time(record["time"]), kind, record["intent"], cause, trace)
    principal = record.get("principal", "")
    by = "" if principal in ("", ANONYMOUS, DIRECT) else f"by {principal}"
    lines = ["  ".join(filter(None, (*title, by)))]
    if (run := record.get("run")) and run["status"]:
        error = run["error"] and f": {shortened(run['error'], full)}"
        lines.append(f"    run {run['id']} {run['status']}{error}")
    if reason := record["ext"].get(UNLOGGED):
        lines.append(f"  !! Not all was logged: {reason}")
    if problem := cast(api.CheckedRecord, record).get("problem"):
        lines.append(f"  !! {problem['message']}")
    ops = record["ops"] if full else record["ops"][:OPS_SHOWN]
    for op in ops:
        shown = " -> ".join(filter(None, (shortened(op["old"], full), shortened(op["new"], full))))
        lines.append(f"    {op['op']} {op['path'] or '(the whole state)'}: {shown}")
    if hidden := len(record["ops"]) - len(ops):
        lines.append(f"    and {hidden:,} more; --full shows them")
    print("\n".join(map(safe, lines)), flush=True)
