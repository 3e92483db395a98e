"""The access log on a real server: what it holds, and what it must not."""

import pytest
import urllib3

import statelog
from statelog_schemas.api.fleet import GetTailRecords
from statelog_schemas.api.reading import GetLog, GetRecords
from statelog_schemas.errors import NotAllowed, StatelogError, UnknownAgent
from statelog_schemas.record import decode_batch
from statelog_schemas.record.masking import Patterns
from statelog_server.api.app import GROUPS
from statelog_server.auth import visits
from statelog_server.auth.callers import READ, Caller
from tests.support.chains import Chain
from tests.support.tokens import ADMIN_TOKEN, admin_of, guarded_server, history_as, make_token


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with guarded_server(tmp_path_factory.mktemp("access")) as running:
        running.send(Chain("loan-1", {"n": 0}).add({"n": 1}).messages)
        yield running


def done_by(server, principal):
    return [
        (it["action"], it["target"], it["outcome"]) for it in admin_of(server).access(principal=principal)
    ]


def test_it_shows_who_read_queried_exported_and_ordered_what(server, tmp_path):
    ana = history_as(server, "operate", "ana")
    ana.state("loan-1")
    ana.sql(query := "SELECT count() FROM mutations WHERE agent_id = 'loan-1'")
    ana.export("loan-1", tmp_path / "export")
    ana.pause("loan-1", reason="A look")
    ana.silence("1h", reason="Known", type="loans")
    with pytest.raises(UnknownAgent):
        ana.state("nobody")
    with pytest.raises(NotAllowed):
        ana.erase("loan-1")
    assert [each for each in done_by(server, "ana") if each != ("read", "", "ok")] == [
        ("read", "loan-1", "ok"),
        ("query", "", "ok"),
        ("export", "loan-1", "ok"),
        ("order", "loan-1", "ok"),
        ("order", "type loans", "ok"),
        ("read", "nobody", "failed"),
        ("erase", "", "refused"),
    ]
    admin = admin_of(server)
    read, queried, _, paused = admin.access("loan-1", principal="ana")
    assert (read["address"], queried["detail"], paused["detail"]["action"]) == (
        "127.0.0.1",
        {"sql": query},
        "pause",
    )
    assert admin.access(action="token")[-1]["target"] == "ana"
    assert admin.access(since="1h ago", until=read["time"], principal="ana") == [read]
    assert "POST /v1/erase" in server.cli("access", "--refused", STATELOG_TOKEN=ADMIN_TOKEN).stdout
    assert [each["agent_id"] for each in admin.agents()] == ["loan-1"]


def test_only_an_admin_of_the_whole_fleet_reads_it(server):
    queries = [
        "SELECT * FROM access",
        "SELECT (SELECT count() FROM statelog.access)",
        "WITH access AS (SELECT * FROM access) SELECT * FROM access",
        "SELECT * FROM access_log",
        "SELECT 1 IN access",
    ]
    for other in (history_as(server, "operate"), history_as(server, "admin", types="loans")):
        assert "access" not in [view["name"] for view in other.schema()]
        with pytest.raises(NotAllowed):
            other.access()
        for query in queries:
            with pytest.raises(StatelogError, match=r"for admins|no table|After IN"):
                other.sql(query)
    admin = admin_of(server)
    assert "access" in [view["name"] for view in admin.schema()]
    [row] = admin.sql("SELECT count() AS n FROM access WHERE outcome = 'refused' AND action = 'query'")
    assert row["n"] == 6


def test_a_writers_routine_is_not_logged_but_its_reads_and_refusals_are(server, tmp_path):
    token = make_token(server, "write", "agents")
    with statelog.Log(server.url, token=token, journal=tmp_path) as log:
        for agent in (log.agent("busy", initial={}), log.agent("leased", initial={}, exclusive=True)):
            agent.record({"n": 1})
            agent.guard()
        assert log.flush(timeout=60)
    assert done_by(server, "agents") == []
    writer = statelog.History(server.url, token)
    assert len(decode_batch(writer.ask(GetRecords(agent="loan-1")))) == 2
    with pytest.raises(NotAllowed):
        writer.state("loan-1")
    assert done_by(server, "agents") == [("read", "loan-1", "ok"), ("read", "loan-1", "refused")]


def test_only_deliveries_and_listed_routines_go_unlogged():
    routes = {
        route.handler.__annotations__["request"].route: route.access
        for group in GROUPS
        for route in group.listed
        if not route.access.public and route.access.roles != ("write",)
    }
    assert {route for route, access in routes.items() if not visits.is_logged(route, access, 200)} == {
        *("POST /v1/sync", "POST /v1/heads", "POST /v1/records/compare"),
        *("GET /v1/whoami", "GET /v1/status", "GET /metrics"),
    }


def test_padding_hides_no_part_of_a_query():
    sql = "/*" + "\x01" * 65_000 + "*/ SELECT 'the point'"
    visit = visits.visit_of("POST /v1/sql", READ, Caller(frozenset(), "ana"), "", {"sql": sql}, 200, str)
    assert "the point" in visit.row.detail


def test_masking_hides_no_part_of_a_query():
    sql = '-- password=" -----BEGIN PRIVATE KEY-----\nSELECT * FROM records'
    caller, patterns = Caller(frozenset(), "ana"), Patterns(["provider_key"])
    visit = visits.visit_of("POST /v1/sql", READ, caller, "", {"sql": sql}, 200, str, patterns)
    assert "SELECT * FROM records" in visit.row.detail


def test_a_period_that_may_mean_months_is_not_taken_silently(server, tmp_path):
    refusal = server.cli("serve", "--data", tmp_path, "--access-retention", "6m")
    assert (refusal.returncode, "minutes or months" in refusal.stderr) == (1, True)
    options = "--retention", "6m", "--retention-policies", tmp_path / "absent.yml"
    assert "m means minutes" in server.cli("serve", "--data", tmp_path, *options).stderr


def test_polling_is_counted_and_a_kill_loses_no_row(server):
    console = history_as(server, "read", "console")
    for number in range(20):
        console.ask(GetLog(agent="loan-1", first=number % 2))
        console.ask(GetTailRecords(cursor=f"-1:{number}"))
        assert urllib3.request("GET", f"{server.url}/v1/state?agent=a{number}").status == 401
    server.stop()
    server.start()
    counts = [(row["route"], row["requests"]) for row in admin_of(server).access(principal="console")]
    assert [count for _, count in counts] == [1, 1, 19, 19]
    assert [(row["target"], row["requests"]) for row in admin_of(server).access(principal="")] == [
        ("", 1),
        ("", 19),
    ]

    console.sql("SELECT 'just before'")
    server.kill()
    server.start()
    admin = admin_of(server)
    assert admin.access(principal="console")[-1]["detail"] == {"sql": "SELECT 'just before'"}
    assert admin.verify(seal=admin.seal()).problems == []


def test_an_erasure_leaves_who_asked_and_nothing_of_the_agent(server):
    marks = ("zqxwvid77", "zqxwvtag88", "zqxwvmail99")
    state = {"note": "Write to\nzqxwvmail99@example.com"}
    server.send(Chain("zqxwvid77", state, tags={"customer": "zqxwvtag88"}).messages)
    admin, lee = admin_of(server), history_as(server, "operate", "lee")

    def look():
        lee.sql("SELECT count() FROM changes WHERE new ILIKE '%ZQXWVMAIL99@%' AND agent_id != 'zqxwvid77'")
        lee.agents("zqxwvtag88", tags={"customer": "zqxwvtag88"})
        lee.fleet.held("/note", state["note"])

    look()
    lee.state("zqxwvid77")
    lee.state("loan-1")
    lee.sql("SELECT 'xwvmail9', 'unrelated'")
    admin.erase(tags={"customer": "zqxwvtag88"}, dry_run=True)
    seal = admin.seal()
    admin.erase(tags={"customer": "zqxwvtag88"})
    # As whoever has ordered an erasure does, to see that it worked.
    lee.sql("SELECT count() FROM records WHERE anchor_state LIKE '%zqxwvmail99%'")
    with pytest.raises(UnknownAgent):
        lee.state("zqxwvid77")
    look()

    assert [(row["action"], row["outcome"]) for row in admin.access("zqxwvid77")] == [
        ("query", "ok"),
        ("read", "ok"),
        ("erase", "ok"),
        ("read", "failed"),
    ]
    assert ("read", "loan-1", "ok") in done_by(server, "lee")
    assert admin.verify(seal=seal).problems == []
    server.stop()
    for path in server.data.glob("access.sqlite*"):
        assert not any(mark.encode() in path.read_bytes() for mark in marks)
    server.start()
    rows = str(admin.access()).lower()
    assert "xwv" not in rows
    assert "select '[erased]', 'unrelated'" in rows
    assert "select count() from changes where new ilike '%[erased]@%'" in rows
