"""What someone who may only write can do to sealed history, by HTTP or straight through Kafka."""

import uuid

import pytest
from confluent_kafka import Producer

import statelog
from statelog.http import Http
from statelog_schemas.record import encode_record
from statelog_schemas.record.framing import join_batch
from statelog_sinks.clickhouse.store import Store
from statelog_sinks.clickhouse.tombstones import ERASED, Tombstones, digest
from tests.support.chains import Chain, stray
from tests.support.programs import eventually
from tests.support.server import Server

TOKENS = ("--write-token", "writer", "--admin-token", "admin")


def send_as_writer(server, agent_id, messages):
    if server.kafka:
        producer = Producer(server.kafka.producer_config())
        for message in messages:
            producer.produce(server.kafka.mutations.name, message, agent_id.encode())
        assert producer.flush(60) == 0
    else:
        Http(server.url, "writer").request("POST", "/v1/records", body=join_batch(messages))
    server.settle()


def test_a_forged_resolve_and_a_stray_change_nothing_and_are_reported(tmp_path, mode):
    with Server(tmp_path, *TOKENS, token="admin", **mode) as server:
        history = statelog.History(server.url, "admin")
        with statelog.Log(server.url, token="writer", journal=tmp_path / "journal") as log:
            for name in ("payment", "haunted"):
                log.agent(name, initial={"paid": 0}).record({"paid": 9000})
            assert log.flush()
        kept = {"seal": history.seal(), "key": history.public_key()}

        backdated = Chain("payment", {"paid": 0}).add({"paid": 5})
        send_as_writer(
            server, "payment", backdated.add({"paid": 5}, kind="resolve", anchor_reason="resolve").messages
        )
        send_as_writer(server, "haunted", [encode_record(stray(Chain("haunted", {}), 10**12))])
        assert history.expire("1d ago").records == 0
        assert [history.state(name) for name in ("payment", "haunted")] == 2 * [{"paid": 9000}]
        problems = [(each.agent_id, each.kind) for each in history.verify(**kept).problems]
        assert problems == [("haunted", "stray"), ("payment", "divergence")]
        eventually(
            lambda: {"RefusedResolve", "Stray"} <= {each.rule for each in history.alerts(status="firing")}
        )

        # Another machine resumes both on their true lines, and what it writes is sealed.
        with statelog.Log(server.url, token="writer", journal=tmp_path / "elsewhere") as log:
            for name in ("payment", "haunted"):
                agent = log.agent(name, resume="require")
                assert agent.record({**agent.state, "closed": True}) == 2
            assert log.flush()
        history.seal()
        assert history.verify().unsealed_records == 0

        with pytest.raises(statelog.NotAllowed):
            statelog.History(server.url, "writer").resolve("payment", "w1")
        history.resolve("haunted")
        history.resolve("payment", "w1", reason="The payment was 5 after all.")
        assert history.state("payment", 1) == {"paid": 5}
        assert history.verify().ok and history.verify("haunted", **kept).ok
        (seal := tmp_path / "kept.seal").write_text(kept["seal"].text)
        checked = server.cli("verify", "--seal", seal, "--key", kept["key"], "--token", "admin")
        assert checked.returncode == 1
        assert "displaced: From version 0 on, agent 'payment' no longer reads" in checked.stdout
        eventually(lambda: history.alerts(rule="Stray")[0].status == "resolved")


def test_a_false_tombstone_loses_no_write(tmp_path, clickhouse_server):
    with (
        Store.open(clickhouse_server.url, database=(database := f"test_{uuid.uuid4().hex}")) as store,
        Server(tmp_path, "--clickhouse", clickhouse_server.url, "--database", database) as server,
        statelog.Log(server.url, journal=tmp_path / "journal") as log,
    ):
        agent = log.agent("a", initial={"n": 0})
        assert log.flush()
        Tombstones(store).add(bytes(32), {digest(bytes(32), "a").hex(): ERASED})
        # Until the server has seen the tombstone it takes records, and must then store them all the same.
        eventually(
            lambda: (
                agent.record({"n": agent.version + 1})
                and "no seal accounts for" in (log.status().error or "")
            )
        )
        history = statelog.History(server.url)
        assert [each.kind for each in history.verify().problems] == ["tombstone"]
        store.engine.command("TRUNCATE TABLE tombstones")
        assert log.flush() and history.state("a") == {"n": agent.version}
