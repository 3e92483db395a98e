import base64
import logging
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import standardwebhooks

from statelog_schemas.errors import InvalidInput, Unavailable
from statelog_schemas.messages.silences import Silence
from statelog_sinks.notify import Dispatcher, Receivers, Timing, outbox
from statelog_sinks.notify.courier import Rests
from statelog_sinks.notify.receiver import Pace
from tests.support.programs import eventually, free_port
from tests.support.receivers import Inbox, make_alert

CONSOLE = "https://statelog.example"
SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
QUICK = Timing(retry_seconds_min=0.02, retry_seconds_max=0.2, webhook_group_seconds=0.05)


@pytest.fixture
def inbox():
    with Inbox() as inbox:
        yield inbox


def to_webhooks(folder, *urls, timing=QUICK):
    return Dispatcher(folder, Receivers(webhook=urls, webhook_secret=SECRET), CONSOLE, timing)


def drain(dispatcher):
    eventually(lambda: not any(kind["waiting"] for kind in dispatcher.stats().values()))


def heard(inbox):
    return [(alert["agent_id"], alert["status"]) for alert in inbox.alerts]


def resolved(alert):
    return replace(alert, status="resolved")


def test_a_webhook_is_signed_and_carries_the_whole_alert(tmp_path, inbox):
    alert = make_alert("ü/17", path="/risk\ud800", values='{"new": 1.5}', cause='{"name": "credit_check"}')
    with to_webhooks(tmp_path, inbox.url) as dispatcher:
        dispatcher.submit([alert])
        drain(dispatcher)
        eventually(lambda: dispatcher.stats() == {"webhook": {"delivered": 1, "failed": 0, "waiting": 0}})
    [request] = inbox.requests
    event = standardwebhooks.Webhook(SECRET).verify(request.body, request.headers)
    [entry] = event["data"]["alerts"]
    assert event["type"] == "alerts.firing"
    assert (entry["agent_id"], entry["version"], entry["path"]) == ("ü/17", 7, "/risk\ud800")
    assert (entry["values"], entry["cause"]) == ({"new": 1.5}, {"name": "credit_check"})
    assert entry["link"] == alert.link(CONSOLE)
    with pytest.raises(standardwebhooks.WebhookVerificationError):
        standardwebhooks.Webhook(SECRET).verify(request.body.replace(b"1.5", b"0.5"), request.headers)


def test_redelivery_pages_once_even_after_a_restart(tmp_path, inbox):
    alert = make_alert()
    for _ in range(2):
        with to_webhooks(tmp_path, inbox.url, inbox.url) as dispatcher:
            dispatcher.submit([alert, alert, resolved(alert), alert, resolved(alert)])
            drain(dispatcher)
    assert heard(inbox) == [("loan-17", "firing"), ("loan-17", "resolved")]


def test_what_never_fired_or_is_imported_tells_nobody(tmp_path, inbox):
    pending = make_alert("pending", status="pending")
    with to_webhooks(tmp_path, inbox.url) as dispatcher:
        dispatcher.submit(
            [pending, resolved(pending), make_alert("imported", notify=False), make_alert("real")]
        )
        drain(dispatcher)
    assert heard(inbox) == [("real", "firing")]


def test_a_firing_that_arrives_after_its_resolution_is_still_told(tmp_path, inbox):
    with to_webhooks(tmp_path, inbox.url) as dispatcher:
        dispatcher.submit([resolved(make_alert()), make_alert()])
        drain(dispatcher)
    assert heard(inbox) == [("loan-17", "firing"), ("loan-17", "resolved")]


def test_the_first_of_a_thousand_goes_at_once_and_another_rule_does_not_wait_for_the_rest(tmp_path, inbox):
    with to_webhooks(tmp_path, inbox.url, timing=Timing(webhook_group_seconds=3600)) as dispatcher:
        dispatcher.submit([make_alert("agent-0")])
        drain(dispatcher)
        for number in range(1, 1000):
            dispatcher.submit([make_alert(f"agent-{number}")])
        dispatcher.submit([make_alert("other", rule="Looping")])
        eventually(lambda: heard(inbox) == [("agent-0", "firing"), ("other", "firing")])
    with to_webhooks(tmp_path, inbox.url) as dispatcher:
        drain(dispatcher)
    assert len(set(heard(inbox))) == 1001
    assert len(inbox.requests) == 4


def test_a_group_rests_longer_while_it_keeps_sending():
    rests = Rests(Pace(batch_alerts_max=1, batch_bytes_max=1, group_seconds_min=5, group_seconds_max=30))
    lengths = []
    for now in (0, 5, 15, 35, 65, 500):
        rests.begin("group", now)
        lengths.append(rests.remaining(now)["group"])
    assert lengths == [5, 10, 20, 30, 30, 5]


@pytest.mark.parametrize("status", [302, 400, 401, 404, 500, 503])
def test_a_retry_has_the_same_id_and_body(tmp_path, inbox, status):
    inbox.answer = lambda _: (status, {"Location": inbox.url}) if len(inbox.requests) < 3 else 204
    with to_webhooks(tmp_path, inbox.url) as dispatcher:
        dispatcher.submit([make_alert()])
        drain(dispatcher)
        assert dispatcher.stats()["webhook"]["failed"] == 2
    assert len(inbox.requests) == 3
    assert len({(request.headers["webhook-id"], request.body) for request in inbox.requests}) == 1


@pytest.mark.parametrize(("header", "pause"), [("1", 1), ("soon", 0)])
def test_retry_after_is_honoured(tmp_path, inbox, header, pause):
    inbox.answer = lambda _: (429, {"Retry-After": header}) if len(inbox.requests) == 1 else 200
    with to_webhooks(tmp_path, inbox.url) as dispatcher:
        dispatcher.submit([make_alert()])
        drain(dispatcher)
    first, second = inbox.requests
    assert second.arrived - first.arrived >= pause


def test_dead_and_hanging_receivers_lose_nothing_and_hold_up_no_other(tmp_path, inbox):
    port, released = free_port(), threading.Event()
    patient = replace(QUICK, request_timeout_seconds=300)
    with (
        Inbox(lambda _: released.wait() and 200) as hanging,
        to_webhooks(
            tmp_path, f"http://127.0.0.1:{port}", hanging.url, inbox.url, timing=patient
        ) as dispatcher,
    ):
        dispatcher.submit([make_alert(), resolved(make_alert())])
        eventually(lambda: len(inbox.alerts) == 2 and dispatcher.stats()["webhook"]["waiting"] == 4)
        released.set()
        with Inbox(port=port) as revived:
            drain(dispatcher)
    assert (
        heard(revived) == heard(hanging) == heard(inbox) == [("loan-17", "firing"), ("loan-17", "resolved")]
    )


def test_a_refused_or_malformed_alert_is_kept_and_lets_others_pass(tmp_path, inbox):
    inbox.answer = lambda request: 400 if b"refused" in request.body else 200
    with to_webhooks(tmp_path, inbox.url) as dispatcher:
        dispatcher.submit([make_alert("refused"), make_alert("malformed", rule="Other", values="{")])
        eventually(lambda: dispatcher.stats()["webhook"]["failed"] >= 2)
        dispatcher.submit([make_alert("fine")])
        eventually(
            lambda: heard(inbox) == [("fine", "firing")] and dispatcher.stats()["webhook"]["waiting"] == 2
        )


def test_a_message_that_is_too_large_is_split(tmp_path, inbox):
    inbox.answer = lambda request: 413 if len(request.body) > 10_000 else 200
    with to_webhooks(tmp_path, inbox.url) as dispatcher:
        dispatcher.submit([make_alert(f"agent-{number}") for number in range(100)])
        drain(dispatcher)
    assert heard(inbox) == [(f"agent-{number}", "firing") for number in range(100)]


def test_a_gone_endpoint_is_left_alone_and_its_replacement_gets_the_backlog(tmp_path, inbox, caplog):
    with Inbox(lambda _: 410) as gone, to_webhooks(tmp_path, gone.url) as dispatcher:
        dispatcher.submit([make_alert("first")])
        eventually(lambda: "is gone" in caplog.text)
        dispatcher.submit([make_alert("second")])
    with to_webhooks(tmp_path, inbox.url) as dispatcher:
        drain(dispatcher)
    assert len(gone.requests) == 1
    assert heard(inbox) == [("first", "firing"), ("second", "firing")]


def test_a_submitted_alert_survives_kill_9(tmp_path, inbox):
    program = f"""
import os
from statelog_sinks.notify import Dispatcher, Receivers
from tests.support.receivers import make_alert
Dispatcher({str(tmp_path)!r}, Receivers(webhook=[{inbox.url!r}]), {CONSOLE!r}).submit([make_alert()])
os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[3]).returncode == -9
    with to_webhooks(tmp_path, inbox.url) as dispatcher:
        drain(dispatcher)
    assert heard(inbox) == [("loan-17", "firing")]


def test_forgetting_leaves_no_bytes_and_a_redelivery_brings_none_back(tmp_path, inbox):
    def stored():
        return b"".join(path.read_bytes() for path in tmp_path.iterdir())

    private = [
        make_alert(f"erased-{number}", values=f'{{"a": "{"private " * number}"}}')
        for number in range(1, 700, 7)
    ]
    private.append(make_alert("neighbour", related=["erased-1"], summary="It waits for erased-1."))
    dispatcher = to_webhooks(tmp_path, inbox.url)
    dispatcher.submit([*private, *map(resolved, private[::2]), make_alert("kept")])
    assert b"private" in stored()

    dispatcher.forget(alert.agent_id for alert in private[:-1])
    dispatcher.submit([*private, *map(resolved, private)])
    assert b"private" not in stored()
    assert b"erased-" not in stored()

    dispatcher.submit([make_alert("erased-1", started_us=1)])
    with dispatcher:
        drain(dispatcher)
    assert heard(inbox) == [("kept", "firing"), ("erased-1", "firing")]


def test_only_closed_alerts_leave_the_memory(tmp_path, inbox, monkeypatch):
    monkeypatch.setattr(outbox, "MEMORY_SECONDS", -1)
    with to_webhooks(tmp_path, inbox.url) as dispatcher:
        dispatcher.submit([make_alert("open"), make_alert("closed"), resolved(make_alert("closed"))])
        drain(dispatcher)
        inbox.requests.clear()
        dispatcher.submit([make_alert("open"), make_alert("closed")])
        drain(dispatcher)
    assert heard(inbox) == [("closed", "firing")]


def test_the_secret_parts_of_a_url_are_sent_but_never_logged_or_stored(tmp_path, inbox, caplog):
    caplog.set_level(logging.DEBUG)
    inbox.answer = lambda _: 500
    urls = [f"http://me:hush%40@{host}/hush?key=hush" for host in (inbox.url[7:], f"127.0.0.1:{free_port()}")]
    with to_webhooks(tmp_path, *urls) as dispatcher:
        dispatcher.submit([make_alert()])
        eventually(lambda: "HTTP 500" in caplog.text and "no answer" in caplog.text)
    assert inbox.requests[0].path == "/hush?key=hush"
    assert inbox.requests[0].headers["authorization"] == "Basic " + base64.b64encode(b"me:hush@").decode()
    assert "hush" not in caplog.text + repr(Receivers(urls, urls, "hush", urls))
    assert b"hush" not in (tmp_path / "outbox.sqlite").read_bytes()


@pytest.mark.parametrize(
    "url",
    ["", "127.0.0.1:9093/hush", "ftp://127.0.0.1/hush", "http://127.0.0.1:hush", "http://127.0.0.1/a hush"],
)
def test_a_malformed_url_is_refused_without_quoting_it(tmp_path, url):
    with pytest.raises(InvalidInput, match="The slack URL must") as refusal:
        Dispatcher(tmp_path, Receivers(slack=[url]), CONSOLE)
    assert "hush" not in str(refusal.value)


@pytest.mark.parametrize("secret", ["", "whsec_", "correct horse!", "abcde"])
def test_a_secret_that_is_not_base64_is_refused(tmp_path, inbox, secret):
    with pytest.raises(InvalidInput, match="openssl rand"):
        Dispatcher(tmp_path, Receivers(webhook=[inbox.url], webhook_secret=secret), CONSOLE)


def test_a_public_url_without_a_scheme_is_refused(tmp_path, inbox):
    with pytest.raises(InvalidInput, match="public URL"):
        Dispatcher(tmp_path, Receivers(slack=[inbox.url]), "statelog.example")


def test_a_damaged_outbox_is_named(tmp_path, inbox):
    (tmp_path / "outbox.sqlite").write_text("not a database" * 100)
    with pytest.raises(Unavailable, match="outbox.sqlite"):
        to_webhooks(tmp_path, inbox.url)


def test_a_silence_holds_what_a_receiver_is_still_owed_and_what_alertmanager_is_resent(tmp_path, inbox):
    silence = Silence(id="s", rule="TooFast", starts_us=0, ends_us=2**62, author="ops", reason="A storm")
    timing = replace(QUICK, alertmanager_resend_seconds=0.05)
    dispatcher = Dispatcher(tmp_path, Receivers(alertmanager=[inbox.url]), CONSOLE, timing)
    dispatcher.submit([make_alert("held"), make_alert("gone"), resolved(make_alert("gone"))])
    dispatcher.silence([silence])

    def sent():
        return [each["labels"]["agent_id"] for request in inbox.accepted for each in request.json]

    with dispatcher:
        dispatcher.submit([make_alert("other", rule="Other")])
        eventually(lambda: len(sent()) >= 3)
        assert (set(sent()), dispatcher.stats()["alertmanager"]["waiting"]) == ({"other"}, 0)
        dispatcher.silence([])
        eventually(lambda: set(sent()) == {"other", "held"})
