"""Embedded mode acknowledges before it inserts, and answers for active agents from memory."""

import json
import random
from dataclasses import replace

import pytest

import statelog
from statelog_history.reader import Reader
from statelog_schemas.errors import BrokenChain, UnknownAgent
from statelog_schemas.record import chain as chain_module
from statelog_schemas.record import decode_batch
from statelog_schemas.record.framing import join_batch
from statelog_server.ingest import active as active_module
from statelog_server.ingest.active import ActiveAgents
from tests.support.audited import counting
from tests.support.chains import Chain, stray
from tests.support.clickhouse import ClickHouseServer
from tests.support.programs import eventually
from tests.support.server import Server
from tests.support.stores import put


def post(server, **body):
    return json.loads(server.http.request("POST", "/v1/mutations", json=body))


def deliver(server, messages):
    server.http.request("POST", "/v1/records", body=join_batch(messages))


def test_every_kind_of_read_sees_what_was_just_acknowledged(module_server):
    history, chain = statelog.History(module_server.url), counting("fresh", 8)
    reads = [
        lambda: history.state("fresh")["n"],
        lambda: history.sql("SELECT max(version) AS v FROM mutations WHERE agent_id = 'fresh'")[0]["v"],
        lambda: next(each["version"] for each in history.agents() if each["agent_id"] == "fresh"),
        lambda: decode_batch(module_server.http.request("GET", "/v1/replay?agent=fresh"))[-1].version,
        lambda: decode_batch(module_server.http.request("GET", "/v1/replay?agent=fresh"))[-1].version,
        lambda: (
            decode_batch(module_server.http.request("GET", "/v1/replay?agent=fresh&version=5"))[-1].version
        ),
        lambda: history.blame("fresh", "/n")[-1].version,
        lambda: history.verify("fresh").records - 1,
    ]
    for version, read in enumerate(reads):
        deliver(module_server, chain.messages[version : version + 1])
        assert read() == version


def test_what_was_acknowledged_and_not_inserted_survives_a_kill_and_an_outage(tmp_path):
    with (
        ClickHouseServer(tmp_path / "clickhouse") as clickhouse,
        Server(tmp_path, "--clickhouse", clickhouse.url) as server,
    ):
        history = statelog.History(server.url)
        post(server, agent="json", state={"n": 0}, idempotency_key="first")
        clickhouse.kill()
        deliver(server, counting("sent", 3).messages)
        assert post(server, agent="json", state={"n": 1}, idempotency_key="second")["version"] == 1
        with pytest.raises(statelog.Unavailable):
            history.state("sent")
        assert not server.ready()
        server.kill()
        clickhouse.start()
        server.start()
        assert (history.state("sent"), history.state("json")) == ({"n": 3}, {"n": 1})
        for version, key in enumerate(("first", "second")):
            repeat = post(server, agent="json", state={"n": version}, idempotency_key=key)
            assert (repeat["version"], repeat["logged"]) == (version, False)
        assert history.sql("SELECT count() AS n FROM mutations") == [{"n": 6}]
        eventually(lambda: history.status()["parts"]["worker"]["lag"] == 0)
        assert history.verify().ok


def test_records_are_inserted_though_nobody_reads(module_server):
    def inserted():
        return module_server.http.json("/v1/status")["parts"]["sink"]["records"]

    module_server.settle()
    before = inserted()
    deliver(module_server, counting("unread", 2).messages)
    eventually(lambda: inserted() == before + 3)


def outcome(read):
    try:
        return [record.hash for record in read()]
    except UnknownAgent:
        return []
    except BrokenChain as error:
        return error.problem


@pytest.mark.parametrize(("seed", "sees_all"), [(0, True), (1, True), (2, True), (3, True), (4, False)])
def test_memory_answers_as_the_store_does_whatever_arrives(chdb_store, monkeypatch, seed, sees_all):
    monkeypatch.setattr(active_module, "ACTIVE_BYTES_MAX", 9000)
    chance, reader, active = random.Random(seed), Reader(chdb_store), ActiveAgents(chdb_store, sees_all)
    chains = {name: counting(name, 10, anchors=[4, 8]) for name in "abç"}
    put(chdb_store, counting("ç", 0).records)
    if sees_all and seed:
        active.learn_ids()
    unsent = {name: list(chain.records) for name, chain in chains.items()}

    def stored(name):
        records = reader.replay_records(name, reader.latest(name))
        chain_module.replay(records)
        return records

    while name := chance.choice([name for name in unsent if unsent[name]] or [""]):
        chain, left, roll = chains[name], unsent[name], chance.random()
        done = len(chain.records) - len(left)
        if roll < 0.04:
            arriving = [stray(chain, 10**6)]
        elif roll < 0.08 and done:
            arriving = chain.branch(done - 1).add({"n": "rival"}).records[-1:]
        elif roll < 0.14:
            arriving = [chance.choice(chain.records)]
        elif roll < 0.18:
            arriving = [replace(left[0], intent="forged")]
        else:
            arriving = [left.pop(0)]
        put(chdb_store, arriving)
        if sees_all:
            active.note(arriving)
        if chance.random() < 0.7:
            found = outcome(lambda name=name: active.latest(name, lambda: None).records)
            assert found == outcome(lambda name=name: stored(name))


def test_an_active_agent_costs_no_query_and_a_record_that_arrives_during_a_read_is_not_missed(
    chdb_store, monkeypatch
):
    active, chain = (
        ActiveAgents(chdb_store, sees_all=True),
        Chain("a", {}).add({"n": 1}, ext={"idempotency_key": "k"}),
    )
    assert active.latest("a", lambda: active.note(chain.records[:1])).records == []
    put(chdb_store, chain.records[:1])
    assert active.latest("a", lambda: None).head.version == 0
    assert not active.may_have_key("a", "k", lambda: None)
    monkeypatch.setattr(chdb_store.engine, "rows", None)
    active.note(chain.records[1:])
    assert active.latest("a", None).head.state == {"n": 1}
    assert (active.may_have_key("a", "k", None), active.may_have_key("a", "other", None)) == (True, False)


def test_a_new_agent_costs_no_query_and_a_stored_one_is_never_taken_for_new(store, monkeypatch):
    put(store, counting("sto\N{RED APPLE}red", 1))
    (active := ActiveAgents(store, sees_all=True)).learn_ids()
    assert active.latest("sto\N{RED APPLE}red", lambda: None).head.version == 1
    with monkeypatch.context() as patch:
        patch.setattr(store.engine, "rows", None)
        assert (active.latest("new", None).records, active.may_have_key("new", "k", None)) == ([], False)
        active.note(counting("new", 2).records)
        assert active.latest("new", None).head.version == 2
