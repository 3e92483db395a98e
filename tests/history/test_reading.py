"""Time travel, blame and fleet views, through the client and the commands."""

import json
from datetime import timedelta

import pytest

import statelog
from tests.support.chains import Chain
from tests.support.loans import TRACE, loans
from tests.support.programs import eventually

LOANS = loans()


@pytest.fixture(scope="module")
def history(module_server):
    for _ in range(2):
        module_server.send([message for chain in LOANS for message in chain.messages])
    return statelog.History(module_server.url)


def test_a_moment_is_named_in_any_of_several_ways(history):
    moment = history.blame("loan-17", "/risk")[1].time
    for version, when in [
        (1, {"at": moment}),
        (0, {"at": moment - timedelta(microseconds=1)}),
        (1, {"at": moment.replace(tzinfo=None).isoformat(" ")}),
        (6, {"at": "10m ago"}),
        (2, {"checkpoint": "before_payout"}),
        (2, {"before_cause": "call_2"}),
        (0, {"before_change": "/status"}),
    ]:
        assert history.state("loan-17", **when) == LOANS[0].states[version], when
    [divergence] = eventually(lambda: history.alerts("loan-18"))
    assert history.state("loan-18", path="/status", before_alert=divergence) == "new"
    patch = history.diff("loan-17", "checkpoint:before_payout")
    assert patch == [{"op": "replace", "path": "/status", "value": "approved"}]


@pytest.mark.parametrize(
    ("agent", "when", "error", "words"),
    [
        ("nobody", {}, statelog.UnknownAgent, "No record of agent"),
        ("loan-17", {"version": 7}, statelog.UnknownVersion, "not stored yet"),
        ("loan-17", {"at": "2001-01-01"}, statelog.UnknownVersion, "before the first"),
        ("loan-17", {"at": "01/02/2026"}, statelog.InvalidInput, "01/02/2026"),
        ("loan-17", {"path": "/absent"}, statelog.NotFound, "nothing at"),
        ("loan-19", {}, statelog.BrokenChain, "Version 1 .* is missing"),
    ],
)
def test_what_cannot_be_read_is_an_error_that_says_why(history, agent, when, error, words):
    with pytest.raises(error, match=words):
        history.state(agent, **when)


def test_blame_annotate_and_bisect(history):
    changes = history.blame("loan-17", "/risk")
    assert [(each.version, each.old, each.new) for each in changes] == [
        (0, None, 0.1), (1, 0.1, 0.9), (3, 0.9, 0.8), (4, 0.8, 0.9),
    ]  # fmt: skip
    assert (changes[1].intent, changes[1].cause.input, changes[1].trace_id) == (
        "scored",
        {"bureau": "a"},
        TRACE,
    )
    assert {field.path: field.change.version for field in history.annotate("loan-17")} == {
        "/risk": 4,
        "/status": 5,
    }
    assert history.bisect("loan-17", "state.risk == 0.8").version == 3
    assert history.bisect("loan-17", "state.risk > 2.0") is None


def test_fleet_views_are_exact_under_redelivery(history, module_server):
    def view(name, **options):
        return module_server.http.json(f"/v1/fleet/{name}", **options)

    assert sum(row["mutations"] for row in view("rate")["rows"]) == 12
    assert [row["mutations"] for row in view("top-mutators")["rows"]] == [7, 3, 2]
    assert {row["path"]: row["changes"] for row in view("hot-paths")["rows"]} == {
        "/risk": 3,
        "/status": 3,
        "/n": 2,
    }
    assert view("delta-sizes")["rows"][0]["mutations"] == 7
    assert [row["agent_id"] for row in view("quiet")["rows"]] == ["loan-19", "loan-18"]
    for path in ("/status", "/*"):
        assert [row["version"] for row in view("held", path=path, value='"approved"')["rows"]] == [5, 1]
    spent = {row["value"]: row["p50_seconds"] for row in view("durations", path="/status")["statuses"]}
    assert spent == {'"new"': 1.0, '"review"': 4.0}
    assert {row["path"] for row in view("changed", trace=TRACE)["rows"]} == {"/risk", "/status"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("state loan-17 /risk --checkpoint before_payout", "0.9"),
        ("diff loan-17 0 1", "review"),
        ("log loan-17", "payout (call_2) failed: No."),
        ("blame loan-17 /risk", "credit_check"),
        ("blame loan-17", "undo"),
        ("bisect loan-17 state.risk>0.5", "v1"),
        ("agents --tag customer=c-9", "loan-17"),
        ("fleet held /status review", "loan-17"),
        ("fleet durations", "p99_seconds"),
        ("fleet changed --cause call_1", "/risk"),
        ("fleet top", "loan-18"),
        ("schema", "field_spans(path = ...)"),
        ("cookbook gaps", "HAVING"),
    ],
)
def test_a_command_prints_its_answer(history, module_server, arguments, words):
    assert words in module_server.cli(*arguments.split()).stdout


def test_sql_prints_json_csv_and_parquet(history, module_server, tmp_path):
    query = "SELECT agent_id, version FROM agents WHERE ended"
    assert json.loads(module_server.cli("sql", "-", "--json", input=query).stdout) == history.sql(query)
    assert module_server.cli("sql", query, "--format", "csv").stdout.splitlines()[1] == "loan-17,6"
    module_server.cli("sql", query, "-o", tmp_path / "out.parquet")
    assert (tmp_path / "out.parquet").read_bytes()[:4] == b"PAR1"


def test_a_terminal_shows_control_characters_as_text(module_server):
    module_server.send(Chain("escape", {}).add({"a": 1}, intent="\x1b[2J[bold]").messages)
    for command in (["log", "escape"], ["blame", "escape"]):
        assert "\\u001b[2J[bold]" in module_server.cli(*command).stdout
