"""Sorting through a storm of alerts, and the rules in force, on one server with tokens."""

import pytest

import statelog
from statelog_schemas.api.fleet import GetAlerts
from statelog_schemas.times import now_us
from tests.support.chains import Chain
from tests.support.disk import files_holding
from tests.support.programs import eventually
from tests.support.receivers import Inbox
from tests.support.tokens import admin_of, guarded_server, history_as

RULES = """
rules:
  - alert: Slow
    invariant: state.slow < 5
    labels: {severity: warning}

  # Only loans have a risk.
  - alert: Risk
    agents: {type: loan}
    invariant: state.risk < 5
    labels: {severity: critical}
    action: pause
    action_limit: none
  - {alert: Odd, invariant: state.odd < 5}
"""
CALM = {"slow": 0, "risk": 0, "odd": 0}


def agent(name, agent_type, customer, *changes):
    chain = Chain(
        name, CALM, start_us=now_us(), step_us=1, agent_type=agent_type, tags={"customer": customer}
    )
    for change in changes:
        chain.add(CALM | change)
    return chain.messages


@pytest.fixture(scope="module")
def storm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triage")
    (rules := folder / "rules.yml").write_text(RULES)
    with Inbox() as inbox, guarded_server(folder, "--rules", rules, "--webhook", inbox.url) as server:
        agents = [
            *(agent(f"chat-{n}", "chat", f"c-{n % 10}", {"slow": 9}) for n in range(60)),
            *(agent(f"loan-{n}", "loan", f"c-9{n or ''}", {"risk": 9}) for n in range(3)),
            agent("odd%'", "chat", "c-1", {"odd": 9}),
            agent("healed", "chat", "c-1", {"odd": 9}, {}),
        ]
        server.send([message for each in agents for message in each])
        expected = {"firing": 64, "resolved": 1, "acted": 3}
        with admin_of(server) as admin:
            eventually(lambda: expected.items() <= admin.alert_groups()["counts"].items())
        server.rules_file, server.inbox = rules, inbox
        yield server


def test_groups_come_worst_first_and_agree_with_the_list_under_every_filter(storm):
    history = history_as(storm, "read")
    groups = history.alert_groups()["groups"]
    assert [(it["rule"], it["severity"], it["alerts"], it["unhandled"], it["types"]) for it in groups] == [
        ("Risk", "critical", 3, 3, ["loan"]),
        ("Slow", "warning", 60, 60, ["chat"]),
        ("Odd", "", 2, 1, ["chat"]),
    ]
    for filters, count in (
        ({"severity": "critical"}, 3),
        ({"severity": ""}, 2),
        ({"tags": {"customer": "c-9"}}, 7),
        ({"search": " slow CUSTOMER=c-9 "}, 6),
        ({"search": "odd%'"}, 1),
        ({"type": "chat", "status": "resolved"}, 1),
        ({"since": "now"}, 0),
        ({"open_since": "now"}, 64),
        ({"handled": True}, 0),
    ):
        assert len(history.alerts(**filters)) == history.alert_groups(**filters)["counts"]["alerts"] == count
    pages = [history.ask(GetAlerts(rule="Slow", limit=25, offset=first)) for first in (0, 25, 50)]
    assert {page["total"] for page in pages} == {60}
    assert len({alert["id"] for page in pages for alert in page["alerts"]}) == 60
    with pytest.raises(TypeError, match="sevrity"):
        history.alerts(sevrity="critical")


def test_agents_are_found_as_the_console_prints_them(storm):
    history = history_as(storm, "read")

    def found(search):
        return [each["agent_id"] for each in storm.http.json("/v1/agents", search=search)["agents"]]

    assert found("loan-1 ") == ["loan-1"]
    assert found("loan customer=c-9") == ["loan-2", "loan-1", "loan-0"]
    assert found("customer=c-9")[-2:] == ["loan-2", "loan-1"]
    assert found("chat-1")[0] == "chat-1"
    assert found("customer") == []
    assert [(row["agent_type"], row["agents"]) for row in history.fleet.types()] == [
        ("chat", 62),
        ("loan", 3),
    ]


def test_acknowledging_all_that_match_spares_later_alerts_and_those_of_others(storm):
    kim, lee = (history_as(storm, "operate", name) for name in ("kim", "lee"))
    assert kim.acknowledge_matching("chat-3", reason="Mine", by="kim") == 1
    seen = lee.alert_groups(rule="Slow")
    storm.send(agent("chat-late", "chat", "c-0", {"slow": 9}))
    eventually(lambda: lee.alerts("chat-late"))

    assert lee.acknowledge_matching(rule="Slow", reason="A deploy", by="lee", as_of=seen["as_of"]) == 59
    assert [each.agent_id for each in lee.alerts(rule="Slow", handled=False)] == ["chat-late"]
    assert [lee.alerts(name)[0].acknowledged_by for name in ("chat-3", "chat-4")] == ["kim", "lee"]
    assert lee.acknowledge_matching(type="chat", reason="Not over", withdraw=True) == 60
    with pytest.raises(statelog.NotAllowed, match="operate"):
        history_as(storm, "read").acknowledge_matching(reason="Mine")


def test_a_silence_on_one_agent_spares_the_others_and_goes_with_its_agent(storm):
    team = history_as(storm, "operate", types=["chat", "voice"])
    chains = [
        Chain(name, CALM, start_us=now_us(), step_us=1, agent_type="chat") for name in ("kim-0001", "loud")
    ]
    storm.send([chain.messages[0] for chain in chains])
    silence = team.silence("1h", agent="kim-0001", rule="Odd", reason="It flaps")
    with pytest.raises(statelog.NotFound, match="no agent"):
        team.silence("1h", agent="loan-1", reason="Another team's")
    assert history_as(storm, "read", types=["loan"]).silences() == []

    storm.send([chain.add(CALM | {"odd": 9}).messages[-1] for chain in chains])
    eventually(lambda: team.alerts("loud") and "loud" in [each["agent_id"] for each in storm.inbox.alerts])
    assert "kim-0001" not in [each["agent_id"] for each in storm.inbox.alerts]
    assert [(it.agent_id, it.silenced_by) for it in team.alerts(handled=True)] == [
        ("kim-0001", [silence["id"]])
    ]

    admin_of(storm).erase(["kim-0001"])
    assert team.silences(ended=True) == []
    assert files_holding(storm.data / "clickhouse", "kim-0001") == []


def test_a_rules_file_with_a_mistake_is_reported_beside_the_rules_that_stay(storm):
    history, team = history_as(storm, "read"), history_as(storm, "read", types=["chat"])
    before = history.rules()
    slow, risk, odd, *others = before["rules"]
    assert slow["definition"] == "alert: Slow\ninvariant: state.slow < 5\nlabels: {severity: warning}"
    assert (risk["severity"], risk["action"]) == ("critical", "pause the agent (no limit)")
    assert odd["definition"] == "{alert: Odd, invariant: state.odd < 5}"
    assert {"Crash", "Gap"} <= {each["alert"] for each in others if each["built_in"]}

    storm.rules_file.write_text(RULES.replace("invariant: state.risk", "invarient: state.risk"))
    assert "rules.yml:10:5" in eventually(lambda: history.rules()["error"])
    assert history.rules() | {"error": ""} == before
    shown = team.rules()
    assert "has a mistake" in shown["error"] and "Risk" not in str(shown) and "state.slow" not in str(shown)

    storm.rules_file.write_text(RULES.replace("Odd", "Strange"))
    eventually(lambda: not history.rules()["error"])
    after = history.rules()
    assert after["rules"][2]["alert"] == "Strange" and after["loaded"] > before["loaded"]
