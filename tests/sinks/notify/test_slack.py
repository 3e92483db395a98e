import json

from statelog_sinks.notify import Dispatcher, Receivers, Timing
from statelog_sinks.notify.slack import Slack
from tests.support.programs import eventually
from tests.support.receivers import Inbox, make_alert

CONSOLE = "https://statelog.example"


def render(*alerts):
    body, _ = Slack("http://127.0.0.1/unused", CONSOLE, Timing()).render("id", alerts, 0)
    return json.loads(body)


def test_a_thousand_alerts_make_two_messages_a_second_apart(tmp_path):
    timing = Timing(slack_group_seconds_min=0.1)
    with Inbox() as slack, Dispatcher(tmp_path, Receivers(slack=[slack.url]), CONSOLE, timing) as dispatcher:
        dispatcher.submit([make_alert("agent-0")])
        eventually(lambda: slack.requests)
        dispatcher.submit([make_alert(f"agent-{number}") for number in range(1000)])
        eventually(lambda: dispatcher.stats()["slack"]["delivered"] == 1000)
    first, digest = slack.requests
    assert first.json["text"] == "FIRING: TooFast, agent-0 (loan) at version 7"
    assert digest.json["text"] == "FIRING: TooFast, 999 alerts"
    assert digest.json["blocks"][-1]["elements"][0]["text"] == f"<{CONSOLE}|and 994 more>"
    assert digest.arrived - first.arrived >= 1


def test_an_agents_text_stays_text():
    message = render(make_alert("<!channel>|*a*", summary="<https://a.example|click> & <@U1>"))
    title, details, link = message["blocks"]
    assert title["text"]["type"] == details["text"]["type"] == "plain_text"
    assert "&lt;https://a.example|click&gt; &amp; &lt;@U1&gt;" in details["text"]["text"]
    assert "<" not in message["text"] + title["text"]["text"]
    assert [link["elements"][0]["text"].count(mark) for mark in "<|>*"] == [1, 1, 1, 0]


def test_long_text_fits_a_section():
    long = "&" * 100_000
    message = render(make_alert(summary=long, values=long, cause=long, annotations={"runbook": long}))
    assert max(len(block["text"]["text"]) for block in message["blocks"] if "text" in block) == 3000


def test_an_alert_on_a_whole_type_names_the_type():
    assert render(make_alert("", status="resolved"))["text"] == "RESOLVED: TooFast, agents of type loan"
