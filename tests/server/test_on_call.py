"""Acknowledgements and silences, from the commands to the receivers."""

import json
import time

import pytest

import statelog
from tests.support.disk import files_holding
from tests.support.programs import eventually
from tests.support.receivers import Inbox
from tests.support.server import Server

RULES = "rules: [{alert: Risk, invariant: state.risk < 5}]"


def post(server, agent_id, risk, **more):
    server.http.request("POST", "/v1/mutations", json={"agent": agent_id, "state": {"risk": risk}, **more})


@pytest.fixture
def paging(tmp_path, mode):
    (tmp_path / "rules.yml").write_text(RULES)
    with (
        Inbox() as inbox,
        Server(tmp_path, "--rules", tmp_path / "rules.yml", "--webhook", inbox.url, **mode) as server,
    ):
        yield server, lambda: sorted((each["agent_id"], each["status"]) for each in inbox.alerts)


def test_a_silence_holds_back_notifications_and_hides_nothing(paging):
    server, heard = paging
    history = statelog.History(server.url)
    post(server, "told", 9, tags={"team": "a"})
    eventually(heard)
    eventually(history.alerts)
    made = server.cli(
        "silence", "add", "--tag", "team=a", "--for", "1h", "--reason", "A deploy", "--by", "ops"
    )
    assert "It covers 1 of the alerts that fire now." in made.stdout
    [silence] = history.silences()
    assert (silence["author"], silence["reason"], silence["active"]) == ("ops", "A deploy", True)

    for agent_id, team in (("lasting", "a"), ("brief", "a"), ("other", "b")):
        post(server, agent_id, 9, tags={"team": team})
    post(server, "brief", 0)
    post(server, "told", 0)
    before = [("other", "firing"), ("told", "firing"), ("told", "resolved")]
    eventually(lambda: heard() == before and len(history.alerts(status="resolved")) == 2)
    firing = {each.agent_id: each.silenced_by for each in history.alerts(status="firing")}
    assert firing == {"lasting": [silence["id"]], "other": []}
    assert "firing, silenced" in server.cli("alerts").stdout

    if not server.kafka:
        server.kill()
        server.start()
        time.sleep(1.5)
        assert heard() == before
    assert server.cli("silence", "end", silence["id"], "--by", "lead").returncode == 0
    eventually(lambda: heard() == [("lasting", "firing"), *before])
    assert history.silences() == []
    assert [
        each["ended_by"] for each in json.loads(server.cli("silence", "list", "--ended", "--json").stdout)
    ] == ["lead"]

    history.silence("2s", reason="Soon over", rule="Risk", type="loan")
    post(server, "later", 9, type="loan")
    eventually(lambda: ("later", "firing") in heard())
    assert history.silences() == []


def test_an_acknowledgement_says_who_and_why_and_goes_with_its_agent(tmp_path):
    (tmp_path / "rules.yml").write_text(RULES)
    with Server(tmp_path, "--rules", tmp_path / "rules.yml") as server:
        history = statelog.History(server.url)
        post(server, "a", 9)
        post(server, "b", 9)
        eventually(lambda: len(history.alerts()) == 2)
        done = server.cli("ack", "--rule", "Risk", "--reason", "Calling kim-0001\x1b[2J'", "--by", "ops")
        assert done.stdout == "Acknowledged 2 alerts.\n"
        first, second = history.alerts()
        assert (first.status, first.acknowledged_by, first.acknowledged_reason) == (
            "firing",
            "ops",
            "Calling kim-0001\x1b[2J'",
        )
        assert "acknowledged by ops" in server.cli("alerts").stdout

        with pytest.raises(statelog.StatelogError, match="no alert with the id 'nope'"):
            history.acknowledge([second.id, "nope"], reason="Oops", withdraw=True)
        history.acknowledge(first, reason="Not mine", withdraw=True)
        assert [each.acknowledged_at is not None for each in history.alerts()] == [False, True]

        for mistake, words in (
            ({"duration": "1h"}, "what to silence"),
            ({"duration": "999d", "rule": "Risk"}, "366 days"),
        ):
            with pytest.raises(statelog.InvalidInput, match=words):
                history.silence(reason="Quiet", **mistake)
        assert server.cli("erase", "a", "b", "--yes", "--receipt", tmp_path / "receipt").returncode == 0
        assert files_holding(server.data, "kim-0001") == []
