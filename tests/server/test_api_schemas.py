"""Each route says who may call it and what it answers, and its real answers are what it says."""

import subprocess
import sys

import jsonschema
import orjson
import pytest
from fastapi import FastAPI

import statelog
from statelog_schemas.api import (
    access,
    alerts,
    causality,
    comparing,
    conversation,
    directives,
    fleet,
    guarding,
    health,
    ingest,
    integrity,
    leases,
    mutations,
    on_call,
    reading,
    search,
    sql,
    tokens,
    traces,
)
from statelog_schemas.errors import SetupError
from statelog_schemas.record.framing import join_batch
from statelog_server.api.routing import Routes, refuse_unguarded_routes
from statelog_server.cli import HELP_GROUPS, build
from tests.support.chains import Chain
from tests.support.programs import eventually
from tests.support.server import cli
from tests.support.spans import export, post

SINCE = "2001-01-01"
MAY_BE_EMPTY = {
    "GET /v1/verify/derived",
    "GET /v1/status",
    "POST /v1/expire",
    "POST /v1/directives",
    "GET /v1/guard/verdict",
    "POST /v1/records",
    "POST /v1/leases/records",
}


@pytest.fixture(scope="module")
def server(module_server, tmp_path_factory):
    """With something for every list of every answer."""
    with statelog.Log(module_server.url, journal=tmp_path_factory.mktemp("journal")) as log:
        lead = log.agent("lead", type="boss", initial={"status": "new", "n": 0}, tags={"team": "a"})
        helper = log.agent("helper", initial={})
        lead.record(
            {"status": "busy", "n": 1.5}, "began", cause=statelog.Cause("user_input", "ask", "c1", [1])
        )
        lead.checkpoint("half")
        helper.receive(lead.send("task"))
        helper.record({}, cause=statelog.Cause("llm_call", "gpt-4o", usage=statelog.Usage(900, 40)))
        lead.send("never received")
        lead.record({"n": (1, 2)}, "dropped its status")
        for name in ("one", "two"):
            editor = log.agent(name, initial={"doc": {"title": "a"}})
            editor.share("doc", "/doc")
            editor.record({"doc": {"title": name}})
        assert log.flush(timeout=60)
    forked, gap = Chain("forked", {"n": 0}).add({"n": 1}), Chain("gap", {"n": 0}).add({"n": 1}).add({"n": 2})
    module_server.send([*forked.messages, *forked.branch(0).add({"n": 2}).messages, *gap.messages[::2]])
    eventually(
        lambda: "conflict" in [each["kind"] for each in module_server.http.json("/v1/alerts")["alerts"]]
    )
    return module_server


@pytest.fixture(scope="module")
def document(server):
    return server.http.json("/openapi.json")


REQUESTS = [
    ingest.PostRecords(body=join_batch(Chain("sent", {}).messages)),
    ingest.CompareRecords(records=[{"agent_id": "lead", "version": 99, "hash": "0" * 64}]),
    leases.TakeLease(agent="leased", holder="holder-1"),
    leases.RenewLeases(leases=[{"agent": "leased", "holder": "holder-2"}]),
    leases.PostLeasedRecord(body=join_batch(Chain("leased", {}, writer="holder-1").messages)),
    leases.ReleaseLease(agent="leased", holder="holder-1"),
    mutations.PostMutation(agent="posted", state={"n": 1}, cause={"name": "x"}),
    mutations.PostHeads(agents=["lead"]),
    traces.PostTraces(body=orjson.dumps(export({"name": "It has no ids."}))),
    reading.GetReplay(agent="lead"),
    reading.GetRecords(agent="lead"),
    reading.GetState(agent="lead"),
    reading.GetDiff(agent="lead", start="0", old=True),
    reading.GetLog(agent="helper"),
    reading.GetLog(agent="gap"),
    reading.GetBlame(agent="lead", path="/status", limit=2),
    reading.GetAnnotate(agent="lead"),
    reading.GetBisect(agent="lead", expression="state.status == 'busy'"),
    reading.GetSeries(agent="lead", path="/n"),
    reading.GetAgent(agent="lead"),
    reading.GetAgent(agent="forked"),
    conversation.GetConversation(agent="lead"),
    comparing.GetCompare(agents=["lead", "helper"]),
    search.PostSearch(text="busy"),
    directives.PostDirective(action="pause", agent="one", reason="A look"),
    directives.GetDirectives(),
    directives.GetHeldAgents(),
    directives.PostGuard(agent="one"),
    guarding.WatchMarks(),
    guarding.AskRulings(agents=[{"agent": "one", "family": "one", "type": "", "tags": {}}]),
    guarding.AskVerdict(agent="one", proposal="0" * 32),
    fleet.GetAgents(),
    ACKNOWLEDGEMENT := on_call.PostAcknowledgement(alerts=[], author="ops", reason="Seen"),
    on_call.PostSilence(duration="1h", author="ops", reason="Known", rule="Conflict"),
    SILENCE_END := on_call.PostSilenceEnd(id="", author="ops"),
    on_call.GetSilences(),
    fleet.GetAlerts(),
    alerts.GetAlertGroups(),
    alerts.GetRules(),
    on_call.PostMatchingAcknowledgement(rule="Conflict", reason="Seen"),
    fleet.GetTypes(),
    fleet.GetRate(),
    fleet.GetTopMutators(),
    fleet.GetHotPaths(),
    fleet.GetDeltaSizes(),
    fleet.GetUsage(),
    fleet.GetQuiet(since="now"),
    fleet.GetHeld(path="/status", value='"busy"'),
    fleet.GetDurations(path="/status"),
    fleet.GetChanged(cause="c1"),
    fleet.GetTailRecords(cursor=""),
    fleet.GetTailAlerts(cursor=0),
    fleet.GetRecordsByTime(),
    sql.PostSql(sql="SELECT kind, count() FROM agents GROUP BY kind WITH TOTALS ORDER BY kind LIMIT 2"),
    sql.GetSchema(),
    sql.GetCookbook(),
    causality.GetHappenedBefore(agent="lead", version=1, other="helper", other_version=1),
    causality.GetWhy(agent="helper", version=1),
    causality.GetImpact(agent="lead", version=1),
    causality.GetGraph(),
    causality.GetSnapshot(member=["lead", "helper"]),
    causality.GetReplicas(resource="doc"),
    causality.GetConflicts(resource="doc"),
    integrity.GetVerify(),
    causality.PostResolve(agent="forked", merge=True),
    integrity.PostSeal(),
    integrity.GetSeal(),
    integrity.GetLeaves(),
    integrity.GetConsistency(earlier=1, later=3),
    integrity.GetVerifyDerived(),
    integrity.GetExport(agent="lead"),
    integrity.PostErase(agents=["sent"], dry_run=True),
    integrity.PostExpire(before="now", dry_run=True),
    tokens.PostToken(name="reader", role="read", types=["boss"], tags=["team=a"]),
    tokens.PostTokenRotation(name="reader"),
    tokens.GetTokens(),
    tokens.PostTokenRevocation(name="reader"),
    tokens.GetWhoami(),
    access.GetAccess(),
    access.PostAccessWriteOff(reason="There is no damage."),
    health.GetLive(),
    health.GetReady(),
    health.GetTakingRecords(),
    health.GetStatus(),
    health.GetMetrics(),
    health.PostSync(),
]


def successes(document):
    """For each operation: the media types of its answer, each with its schema. None if it has no body."""
    return {
        f"{method.upper()} {path}": None if "204" in answers else answers["200"].get("content", {})
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
        if (answers := operation["responses"])
    }


def test_every_operation_has_a_response_schema(document):
    found = successes(document)
    assert [route for route, content in found.items() if content is None] == [
        "POST /v1/leases/release",
        "POST /v1/sync",
    ]
    for route, content in found.items():
        schemas = [each.get("schema", {}) for each in (content or {}).values()]
        assert content is None or schemas, route
        for schema in schemas:
            fields = schema.get("additionalProperties")
            assert "$ref" in schema or schema.get("format") == "binary" or "$ref" in fields, route


def test_real_answers_have_the_declared_members_and_no_others(server, document):
    declared, history = successes(document), statelog.History(server.url)
    ACKNOWLEDGEMENT.alerts = [history.alerts()[0].id]
    SILENCE_END.id = history.silence("1h", reason="A test", type="boss")["id"]
    assert {request.route for request in REQUESTS} == declared.keys()
    closed = {
        name: {"additionalProperties": False, **schema}
        for name, schema in document["components"]["schemas"].items()
    }
    for request in REQUESTS:
        is_otlp = isinstance(request, traces.PostTraces)
        content = declared[request.route]
        answer = post(server, request.body).data if is_otlp else server.http.ask_bytes(request)
        assert bool(answer) == bool(content), request
        if content and "application/json" in content:
            schema = content["application/json"]["schema"] | {"components": {"schemas": closed}}
            jsonschema.Draft202012Validator(schema).validate(found := orjson.loads(answer))
            lists = [value for value in found.values() if type(value) is list]
            assert any(lists) or not lists or request.route in MAY_BE_EMPTY, request


def test_history_has_the_views_of_the_fleet(server):
    history = statelog.History(server.url)
    assert [row["agent_id"] for row in history.fleet.held("/n", (1, 2))["rows"]] == ["lead"]
    assert [row["mutations"] for row in history.fleet.top_mutators(SINCE, type="boss")] == [6]
    assert sum(row["mutations"] for row in history.fleet.rate(type="boss")["rows"]) == 6
    assert {row["path"] for row in history.fleet.hot_paths(type="boss")} == {"/n", "/status"}
    assert [row["largest_agent_id"] for row in history.fleet.delta_sizes(type="boss")] == ["lead"]
    assert [row["agent_id"] for row in history.fleet.quiet("now", type="boss")] == ["lead"]
    assert {row["value"] for row in history.fleet.durations("/status")["statuses"]} == {'"new"', '"busy"'}
    assert {row["path"] for row in history.fleet.changed(cause="c1")} == {"/n", "/status"}
    assert [record.version for record in history.records("lead")] == list(range(6))
    assert history.status()["mode"] == "embedded"


def test_a_tail_begins_when_it_is_called(server):
    history = statelog.History(server.url)
    records, alerts = history.tail(), history.tail_alerts("late")
    late = Chain("late", {"n": 0}).add({"n": 1})
    server.send([*late.messages, *late.branch(0).add({"n": 2}).messages])
    assert [(each["agent_id"], each["version"]) for each in (next(records), next(records))] == [
        ("late", 0),
        ("late", 1),
    ]
    assert next(alerts)["kind"] == "divergence"


def test_a_route_that_names_no_role_stops_the_start():
    with pytest.raises(TypeError, match="who may call it"):
        Routes("forgetful").add(lambda request: None)
    app = FastAPI(openapi_url=None)
    app.get("/v1/secrets")(lambda: "everything")
    with pytest.raises(SetupError, match="/v1/secrets names no role"):
        refuse_unguarded_routes(app, public_paths=())


def test_neither_an_agent_nor_a_reader_imports_the_servers_libraries(server, tmp_path):
    script = """
import sys, statelog
with statelog.Log(sys.argv[1], journal=sys.argv[2]) as log:
    log.agent("light", initial={"n": 1}).record({"n": 2})
    assert log.flush(timeout=60)
assert "statelog.history" not in sys.modules
assert statelog.History(sys.argv[1]).sql("SELECT 1 AS n") == [{"n": 1}]
assert not {"pydantic", "fastapi"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, server.url, tmp_path], check=True)


def test_help_shows_each_command_in_one_group():
    assert sorted(name for names in HELP_GROUPS.values() for name in names) == sorted(build().commands)
    assert "Look into one agent:\n  state " in cli("--help").stdout
