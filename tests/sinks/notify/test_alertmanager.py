from dataclasses import replace
from datetime import datetime

import pytest

from statelog_schemas.limits import TIME_US_MAX
from statelog_sinks.notify import Dispatcher, Receivers, Timing
from tests.support.programs import eventually
from tests.support.receivers import AlertmanagerServer, Inbox, make_alert

CONSOLE = "https://statelog.example"


@pytest.fixture
def pager():
    with Inbox() as inbox:
        yield inbox


@pytest.fixture
def alertmanager(tmp_path, pager):
    with AlertmanagerServer(tmp_path / "alertmanager", pager.url) as server:
        yield server


def dispatcher_for(folder, url, resend=60, firing_min=0):
    timing = Timing(
        retry_seconds_max=0.5, alertmanager_resend_seconds=resend, alertmanager_firing_seconds_min=firing_min
    )
    return Dispatcher(folder, Receivers(alertmanager=[url]), CONSOLE, timing)


def pages(pager):
    return [request.json["status"] for request in pager.requests]


def test_resends_keep_an_alert_firing_past_its_first_end(tmp_path, alertmanager):
    alert = make_alert(labels={"severity": "critical"}, path="/risk")
    with dispatcher_for(tmp_path, alertmanager.url, resend=1) as dispatcher:
        dispatcher.submit([alert])
        [first] = eventually(alertmanager.firing)
        first_end = datetime.fromisoformat(first["endsAt"])
        eventually(
            lambda: [a for a in alertmanager.firing() if datetime.fromisoformat(a["updatedAt"]) > first_end]
        )
    assert first["labels"] == {
        "alertname": "TooFast",
        "kind": "rate",
        "agent_id": "loan-17",
        "agent_type": "loan",
        "alert_id": alert.id,
        "severity": "critical",
    }
    assert (first["annotations"]["path"], first["annotations"]["version"]) == ("/risk", "7")
    assert first["generatorURL"] == alert.link(CONSOLE)


def test_an_alert_pages_and_resolves_though_its_labels_changed(tmp_path, alertmanager, pager):
    alert = make_alert(labels={"team": "risk"})
    with dispatcher_for(tmp_path, f"{alertmanager.url}/api/v2/alerts/") as dispatcher:
        dispatcher.submit([alert])
        eventually(lambda: pages(pager) == ["firing"])
        dispatcher.submit([replace(alert, status="resolved", labels={"team": "credit"})])
        eventually(lambda: pages(pager) == ["firing", "resolved"])
    assert alertmanager.firing() == []


def test_a_violation_of_one_version_outlasts_the_group_wait(tmp_path, alertmanager, pager):
    alert = make_alert()
    with dispatcher_for(tmp_path, alertmanager.url, firing_min=5) as dispatcher:
        dispatcher.submit([alert, replace(alert, status="resolved")])
        eventually(lambda: pages(pager) == ["firing", "resolved"])


def test_odd_labels_and_clocks_are_accepted(tmp_path, alertmanager):
    labels = {"on-call": "é\0", "1st": "a", "": "b", "empty": "", "alertname": "Other"}
    alerts = [
        make_alert("", labels=labels, annotations={"run book": "x" * 100_000}),
        make_alert("ahead", started_us=TIME_US_MAX),
        make_alert("a b/ü?#", started_us=0, summary="\ud800"),
    ]
    with dispatcher_for(tmp_path, alertmanager.url) as dispatcher:
        dispatcher.submit(alerts)
        eventually(lambda: [each["labels"]["alertname"] for each in alertmanager.firing()] == ["TooFast"] * 3)
        dispatcher.submit(replace(alert, status="resolved") for alert in alerts)
        eventually(lambda: alertmanager.firing() == [])
        assert dispatcher.stats()["alertmanager"]["failed"] == 0


def test_after_both_restart_alertmanager_learns_the_open_alerts_again(tmp_path):
    server = AlertmanagerServer(tmp_path / "alertmanager")
    with server, dispatcher_for(tmp_path, server.url) as dispatcher:
        dispatcher.submit([make_alert(f"agent-{number}") for number in range(600)])
        dispatcher.submit([make_alert("agent-0", status="resolved")])
        eventually(lambda: dispatcher.stats()["alertmanager"]["delivered"] == 601)
    with server, dispatcher_for(tmp_path, server.url):
        eventually(lambda: len(server.firing()) == 599)
