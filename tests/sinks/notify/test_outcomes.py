"""Each kind of receiver hears what a rule did, and where to release."""

from dataclasses import replace

from statelog_sinks.notify import Dispatcher, Receivers, Timing
from tests.sinks.notify.test_slack import CONSOLE, render
from tests.support.programs import eventually
from tests.support.receivers import AlertmanagerServer, Inbox, make_alert

PAUSED = {"action": "pause", "outcome": "paused", "outcome_note": "The agent was paused.", "directive": "d1"}
LIMITED = {"action": "pause", "outcome": "limited", "outcome_note": "The rule has reached its limit."}


def texts(message):
    return [(block.get("text") or block["elements"][0])["text"] for block in message["blocks"]]


def test_an_alert_is_told_again_once_it_has_held_its_agent(tmp_path):
    limited = make_alert(**LIMITED)
    paused, timing = replace(limited, **PAUSED), Timing(webhook_group_seconds=0.01)
    with Inbox() as inbox, AlertmanagerServer(tmp_path / "alertmanager") as alertmanager:
        receivers = Receivers(webhook=[inbox.url], alertmanager=[alertmanager.url])
        with Dispatcher(tmp_path, receivers, CONSOLE, timing) as dispatcher:
            dispatcher.submit([limited])
            [first] = eventually(lambda: inbox.alerts and alertmanager.firing())
            dispatcher.submit([paused, paused, limited])
            eventually(lambda: any("directive" in each["annotations"] for each in alertmanager.firing()))
            [second] = alertmanager.firing()
            # The rules resolve it without knowing what came of it.
            dispatcher.submit([replace(limited, status="resolved", outcome="", outcome_note="")])
            eventually(lambda: inbox.alerts[-1]["status"] == "resolved")
    link = paused.link(CONSOLE)
    assert [(it["status"], it["outcome"], it["directive"], it["release_link"]) for it in inbox.alerts] == [
        ("firing", "limited", "", ""),
        ("firing", "paused", "d1", link),
        ("resolved", "paused", "d1", link),
    ]
    assert LIMITED.items() <= first["annotations"].items()
    assert "release_link" not in first["annotations"]
    assert (PAUSED | {"release_link": link}).items() <= second["annotations"].items()
    assert second["fingerprint"] == first["fingerprint"]


def test_slack_says_what_was_done_and_what_was_not():
    paused, limited = make_alert("a", **PAUSED), make_alert("b", **LIMITED)
    title, details, _, release = texts(render(paused))
    assert title == "FIRING: TooFast, a (loan) at version 7 (paused)"
    assert "The agent was paused." in details
    assert release == f"<{paused.link(CONSOLE).replace('&', '&amp;')}|Review and release>"
    assert "release" not in "".join(texts(render(limited)))
    assert render(paused, limited, limited)["text"].endswith("3 alerts (2 not paused, 1 paused)")
    assert render(make_alert(action="deny", outcome="denied"))["text"].endswith("(denied)")
    assert "does not lift that" in texts(render(replace(paused, status="resolved")))[1]


def test_slack_names_an_agent_without_a_type():
    assert render(make_alert("a", agent_type=""))["text"] == "FIRING: TooFast, a at version 7"


def test_a_hold_on_many_agents_links_to_its_directive():
    alert = make_alert("", agent_type="", target_kind="tag", tags={"customer": "c-9"}, **PAUSED)
    title, *_, release = texts(render(alert))
    assert title == "FIRING: TooFast, agents with customer=c-9 (paused)"
    assert release == f"<{CONSOLE}/#/directives?id=d1|Review and release>"
