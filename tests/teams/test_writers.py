"""Two teams' writers on one real server, in both modes: ids, groups of rules, spans and causal walks."""

import json
import uuid

import pytest

import statelog
from statelog.http import Http
from statelog_schemas.errors import Conflict, InvalidInput, NotAllowed, UnknownAgent
from statelog_schemas.record.framing import join_batch
from statelog_schemas.topics import KafkaSettings
from tests.support import spans
from tests.support.chains import Chain
from tests.support.kafka import delete_topics
from tests.support.programs import eventually
from tests.support.tokens import admin_of, guarded_server, make_token

RULES = """
rules:
  - {alert: Conflict, conflict: {}}
  - {alert: Deadlock, deadlock: {}}
  - {alert: Spend, agents: {type: spender}, budget: {calls: 2, by: type}, action: pause}
  - {alert: FamilySpend, agents: {type: member}, budget: {calls: 1, by: family}}
"""


class Side:
    """One team's tokens and clients."""

    def __init__(self, server, name, folder):
        self.name, self.tags, self.server, self.folder = name, {"team": name}, server, folder
        self.token = make_token(server, "write", tags=self.tags)
        self.reading_token = make_token(server, "operate", tags=self.tags)
        self.history = statelog.History(server.url, self.reading_token)
        self.http = Http(server.url, self.token)
        self.log = statelog.Log(server.url, token=self.token, journal=folder / name)

    def agent(self, name, initial=None, **options):
        return self.log.agent(name, initial=initial or {}, tags=self.tags, **options)

    def settle(self):
        self.log.flush()
        self.history.sync()

    def alerts(self, rule):
        return self.history.sql(f"SELECT agent_id, related, tags FROM alerts WHERE rule = '{rule}'")


@pytest.fixture(scope="module", params=["embedded", pytest.param("kafka", marks=pytest.mark.kafka)])
def sides(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teams")
    (folder / "rules.yml").write_text(RULES)
    kafka = None
    if request.param == "kafka":
        bootstrap = request.getfixturevalue("broker").bootstrap
        kafka = KafkaSettings(bootstrap, prefix=f"test-{uuid.uuid4().hex[:12]}")
        request.addfinalizer(lambda: delete_topics(kafka))
    with guarded_server(folder, "--rules", folder / "rules.yml", "--partitions", 2, kafka=kafka) as server:
        a, b = Side(server, "a", folder), Side(server, "b", folder)
        with a.log, b.log:
            yield a, b


def test_a_taken_id_is_refused_by_every_way_in_even_before_it_is_stored(sides):
    a, b = sides
    a.http.request("POST", "/v1/records", body=join_batch(Chain("prize", {"n": 1}, tags=a.tags).messages))
    rival = join_batch(Chain("prize", {"n": 2}, tags=b.tags, writer="the-holder").messages)
    for path, given in (
        ("/v1/records", {"body": rival}),
        ("/v1/leases/records", {"body": rival}),
        ("/v1/leases", {"json": {"agent": "prize", "holder": "the-holder"}}),
        ("/v1/mutations", {"json": {"agent": "prize", "state": {"n": 2}}}),
    ):
        with pytest.raises(Conflict, match="taken by an agent outside"):
            b.http.request("POST", path, **given)
    with pytest.raises(UnknownAgent):
        b.http.request("POST", "/v1/mutations", json={"agent": "prize", "patch": []})
    with pytest.raises(InvalidInput, match="only agents with the tag team=b"):
        b.http.request("POST", "/v1/records", body=join_batch(Chain("prize", {}, tags=a.tags).messages))
    a.settle()
    assert a.history.sql("SELECT count() AS n FROM records WHERE agent_id = 'prize'") == [{"n": 1}]


def test_a_refused_agent_stays_in_the_journal_and_holds_up_no_other(sides, tmp_path):
    a, b = sides
    a.agent("shared-id", {"secret": "of a"})
    a.settle()
    with statelog.Log(b.server.url, token=b.token, journal=tmp_path) as log:
        clashing = log.agent("shared-id", initial={"n": 0}, tags=b.tags)
        assert clashing.state == {"n": 0}
        agents = [clashing, log.agent("untagged", initial={}), log.agent("fine", initial={}, tags=b.tags)]
        for number in range(1, 6):
            for agent in agents:
                agent.record({"n": number})
        eventually(lambda: not log.status().pending)
        assert len(log.status().rejected) == 12
    b.settle()
    assert b.history.state("fine") == {"n": 5}
    assert a.history.state("shared-id") == {"secret": "of a"}


def test_the_json_route_gives_a_new_agent_the_teams_tags(sides):
    a, _ = sides
    for state in ({"n": 1}, {"n": 2}):
        a.http.request("POST", "/v1/mutations", json={"agent": "posted", "state": state})
    with pytest.raises(InvalidInput, match="only agents with"):
        a.http.request("POST", "/v1/mutations", json={"agent": "posted", "state": {}, "tags": {"team": "b"}})
    a.settle()
    assert a.history.state("posted") == {"n": 2}


def test_spans_with_one_trace_id_and_one_conversation_stay_with_their_teams(sides):
    for side in (*sides, *sides):
        call = spans.span("same-span", None, 0, 1, spans.chat(f"from {side.name}", "ok", "chat-1"))
        answer = spans.post(side.server, spans.export(call), Authorization=f"Bearer {side.token}")
        assert (answer.status, answer.json()) == (200, {})
    for side in sides:
        side.settle()
        [found] = side.history.sql("SELECT agent_id, input, trace_id FROM calls WHERE kind = 'user_input'")
        assert json.loads(found["input"]) == f"from {side.name}"
        assert found["trace_id"] == spans.hex_id("trace", 32)
        assert (found["agent_id"] == "chat-1") == (side.name == "a")


def test_an_import_goes_through_the_same_door(sides, tmp_path):
    a, b = sides
    path = tmp_path / "talk.json"
    path.write_text(
        json.dumps([{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}])
    )

    def run(side, *options):
        return side.server.cli("import", path, "--token", side.token, *options)

    assert "only agents with the tag team=a" in run(a).stderr
    assert run(a, "--tag", "team=a").returncode == 0
    assert "outside this token's team" in run(b, "--tag", "team=b").stderr


def test_locks_and_resources_of_one_name_meet_only_within_a_team(sides):
    a, b = sides

    def work(side, name, held, waiting):
        agent = side.agent(name, {"stock": {"n": ""}})
        agent.share("stock", "/stock")
        agent.record({"stock": {"n": name}, "locks": {"held": held, "waiting": waiting}})
        side.settle()

    work(a, "a-1", "left", "right")
    work(b, "b-1", "right", "left")
    # Once the alerts of this later pair are there, one across the teams would be too.
    work(a, "a-2", "right", "left")
    with admin_of(a.server) as admin:
        for rule in ("Conflict", "Deadlock"):
            eventually(lambda rule=rule: a.alerts(rule))
            [alert] = admin.sql(f"SELECT agent_id, related FROM alerts WHERE rule = '{rule}'")
            assert {alert["agent_id"], *alert["related"]} == {"a-1", "a-2"}
        assert len(admin.conflicts("stock")) == len(a.history.conflicts("stock")) == 1
    assert b.http.json("/v1/replicas", resource="stock") == {"agents": ["b-1"]}
    assert a.server.http.json("/v1/replicas", resource="stock") == {"agents": []}


def test_one_teams_spending_neither_counts_against_another_nor_pauses_it(sides):
    a, b = sides
    for side, calls in ((b, 2), (a, 3)):
        agent = side.agent(f"spender-{side.name}", type="spender")
        for number in range(calls):
            agent.record({"n": number}, cause=statelog.Cause("tool_call", "search", id=f"call-{number}"))
        side.settle()

    def ruling(side):
        return json.loads(
            side.http.request(
                "POST",
                "/v1/guard",
                json={"agent": f"spender-{side.name}", "type": "spender", "tags": side.tags},
            )
        )["action"]

    eventually(lambda: ruling(a) == "pause")
    assert ruling(b) != "pause"
    assert (eventually(lambda: a.alerts("Spend"))[0]["tags"], b.alerts("Spend")) == (a.tags, [])


def test_a_silence_covers_only_its_authors_team(sides):
    a, b = sides
    with pytest.raises(NotAllowed, match="only agents with the tag team=a"):
        a.history.silence(duration="1h", reason="Not ours", tags=b.tags)
    assert a.history.silence(duration="1h", reason="Known", rule="Anything")["tags"] == a.tags


def test_a_walk_shows_that_it_leaves_the_team_and_names_nothing_there(sides):
    a, b = sides
    lead = a.agent("lead")
    helper = b.agent("helper", type="member", parent=lead.send())
    for number in range(2):
        helper.record({"n": number}, cause=statelog.Cause("tool_call", "search", id=f"call-{number}"))
    lead.receive(helper.send())
    for side in sides:
        side.settle()
    reading = Http(a.server.url, a.reading_token)

    why, impact = (
        reading.json("/v1/why", agent="lead", version=2),
        reading.json("/v1/impact", agent="lead", version=0),
    )
    assert why["outside"] == [{"agent_id": "lead", "version": 2, "direction": "from"}]
    assert {"agent_id": "lead", "version": 1, "direction": "to"} in impact["outside"]
    assert "helper" not in json.dumps(
        [why, impact, reading.json("/v1/graph"), reading.json("/v1/snapshot", member="lead")]
    )
    assert "outside" not in a.server.http.json("/v1/why", agent="lead", version=2)
    # The alert on the family is put on its root, but tells of the other team's spending.
    eventually(lambda: b.alerts("FamilySpend"))
    assert a.alerts("FamilySpend") == []


def test_a_team_verifies_and_exports_its_own_agents(sides, tmp_path):
    a, b = sides
    a.agent("audited").record({"n": 1})
    a.settle()
    assert a.history.verify("audited").ok
    kept = {"seal": admin_of(a.server).seal(), "key": a.history.public_key()}
    a.agent("begun-later")
    a.settle()
    assert a.history.verify("audited", **kept).ok
    assert [each.kind for each in a.history.verify("begun-later", **kept).problems] == ["unsealed"]
    assert a.history.export("audited", tmp_path / "audited.statelog").ok
    with pytest.raises(NotAllowed, match="whole fleet"):
        a.history.verify()
    with pytest.raises(UnknownAgent):
        b.history.export("audited", tmp_path / "stolen.statelog")
