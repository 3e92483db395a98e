"""Retention, an erasure's search and a range's export, as a user runs them against `statelog serve`."""

import json

import pytest

import statelog
from statelog_schemas.errors import Conflict, NotAllowed
from statelog_schemas.record.marks import FAMILY
from statelog_schemas.times import now_us
from tests.support import spans
from tests.support.audited import counting
from tests.support.chains import Chain
from tests.support.disk import files_holding
from tests.support.programs import eventually
from tests.support.receivers import Inbox
from tests.support.server import Server, cli
from tests.support.workers import read_topic

MAIL = "zq7.wintermute@example.com"


def output(done, status=0):
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def ended(agent_id, **fields):
    return counting(agent_id, 1, **fields).add({"n": 2}, kind="end")


def test_finished_agents_go_and_their_ids_raise_an_alert(mode, tmp_path):
    hold = "policies: [{name: hold, agents: {tags: {hlod: legal}}, keep: forever}]\n"
    (policies := tmp_path / "retention.yml").write_text(hold + "default: {keep: 1s, remove: idle}")
    with Inbox() as inbox, Server(tmp_path, "--webhook", inbox.url, **mode) as server:
        history, gone = statelog.History(server.url), ["by-sdk", "by-spans", "redelivered", "stopped"]
        staying = [
            *map(ended, ("paused", "leased", "root")),
            ended("paused-by-tag", tags={"customer": "c"}),
            counting("child", 1, ext={FAMILY: "root"}),
        ]
        messages = [message for each in (*map(ended, gone), *staying) for message in each.messages]
        server.send(messages)
        history.pause("paused", reason="test")
        history.pause(tag="customer=c", reason="test")
        history.stop("stopped", reason="test")
        history.stop("root", family=True, reason="test")
        lease = {"agent": "leased", "holder": "a-program", "seconds": 600}
        server.http.request("POST", "/v1/leases", json=lease)
        kept = {"seal": history.seal(), "key": history.public_key()}
        if server.kafka:
            eventually(lambda: snapshots(server) >= set(gone))

        eventually(lambda: history.expire(policies=policies, dry_run=True).removed == gone)
        said = output(server.cli("expire", "--policies", policies, "--yes"))
        assert "default: of 9 agents, 4 whole and 0 cut; 5 old but unfinished or held." in said
        assert "hold: no agent comes under it." in said
        assert {each["agent_id"] for each in history.sql("SELECT agent_id FROM agents")} == {
            each.records[0].agent_id for each in staying
        }
        if server.kafka:
            eventually(lambda: snapshots(server).isdisjoint(gone))

        server.send(messages)
        with statelog.Log(server.url, journal=tmp_path / "journal") as log:
            log.agent("by-sdk", initial={}).record({"back": True})
            assert not log.flush() and "has expired" in log.status().error
        spans.post(server, spans.export(spans.span("c", None, 0, 1, spans.chat(conversation="by-spans"))))
        with pytest.raises(Conflict, match="has expired"):
            server.http.request("POST", "/v1/mutations", json={"agent": "redelivered", "state": {}})
        alerted = {"by-sdk", "by-spans"}
        if server.kafka:
            options = {"kafka": server.kafka.bootstrap, "kafka_prefix": server.kafka.prefix}
            with statelog.Log(**options, journal=tmp_path / "direct") as log:
                log.agent("stopped", initial={}).record({"back": True})
            alerted.add("stopped")
        eventually(lambda: {it["agent_id"] for it in inbox.alerts if it["rule"] == "ExpiredId"} == alerted)
        server.settle()
        assert {each.agent_id for each in history.alerts() if each.rule == "ExpiredId"} == alerted

        result = history.verify(**kept)
        assert (result.problems, result.agents, result.expired_agents) == ([], 5, 4)
        assert [each.kind for each in result.notices] == ["expiry"]
        history.release("paused")
        assert history.expire(policies=policies, dry_run=True).removed == ["paused"]


def snapshots(server):
    """The agents that the compacted topic holds."""
    latest = {each.key(): each.value() for each in read_topic(server.kafka, server.kafka.snapshots)}
    return {key.decode(errors="replace") for key, value in latest.items() if value}


def test_a_text_is_looked_for_and_a_range_is_checked_offline(tmp_path):
    key, seal, export, receipt, texts = (tmp_path / name for name in ("key", "seal", "export", "r", "texts"))
    with Server(tmp_path, "--admin-token", "a", token="a") as server:
        history, admin = statelog.History(server.url, token="a"), ("--token", "a")
        chat = Chain("chat", {}, tags={"customer": MAIL}, start_us=now_us())
        mailer = Chain("mailer", {"outbox": []}).add({"outbox": [{"to": MAIL}]})
        server.send(chat.messages + mailer.messages + counting("loan", 9, anchors=[5]).messages)
        team = history.create_token("team", role="operate", tags={"customer": "c"})["token"]
        with pytest.raises(NotAllowed):
            statelog.History(server.url, token=team).erase("chat", look_for=MAIL, dry_run=True)

        texts.write_bytes(f"\ufeff{MAIL}\r\n\r\nAbsent Name\r\n".encode())
        erase = ("erase", "--tag", f"customer={MAIL}", "--look-for-file", texts, *admin)
        place = "text 1: mailer, version 1, state /outbox/0/to"
        assert place in output(server.cli(*erase, "--dry-run"))
        rows = history.access(action="erase")
        assert len(rows) == 2 and MAIL not in str(rows)
        output(server.cli(*erase, "--yes", "--receipt", receipt))
        assert MAIL not in receipt.read_text() + server.output.read_text()
        assert files_holding(server.data, "Absent Name") == []

        key.write_text(str(history.public_key()))
        seal.write_text(history.seal().text)
        range_ = ("--first", 6, "--last", 7, "--seal", seal)
        said = output(server.cli("export", "loan", *range_, "--output", export, *admin))
        assert "The whole state at version 5" in said and "Versions 8 to 9 in full" in said

    assert place in output(cli("verify-receipt", receipt, "--key", key))
    check = ("verify-export", export, "--key", key, "--seal", seal)
    said = output(cli(*check))
    assert "Your seal covers them up to 7" in said and "The whole state at version 5" in said
    assert json.loads(output(cli(*check, "--opening-state"))) == {"n": 5}
    assert [json.loads(line)["version"] for line in output(cli(*check, "--records")).splitlines()] == [6, 7]
