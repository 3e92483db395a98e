"""A plain read says how far behind the store is."""

import pytest
import urllib3

import statelog
from statelog.history import Lag
from statelog_schemas.api.ingest import PostRecords
from statelog_schemas.record.framing import join_batch
from tests.support.chains import Chain
from tests.support.programs import eventually, free_port
from tests.support.server import Server, Service


def test_the_embedded_store_is_never_behind(server):
    server.send(Chain("a", {"n": 0}).messages)
    history = statelog.History(server.url, on_behind=pytest.fail)
    assert history.lag is None
    assert (history.state("a"), history.lag) == ({"n": 0}, Lag(0, 0.0))
    assert server.cli("state", "a", "--json").stderr == ""


@pytest.mark.kafka
def test_a_read_says_what_the_sink_has_yet_to_store(kafka, clickhouse_server, tmp_path):
    store = ["--clickhouse", clickhouse_server.url, "--database", "lagging"]
    port, brokers = free_port(), ["--kafka", kafka.bootstrap, "--kafka-prefix", kafka.prefix]
    sink = Service(
        tmp_path, port, ["sink", *brokers, *store, "--data", tmp_path / "sink", "--metrics-port", port]
    )
    with Server(tmp_path, "--no-sink", "--no-worker", *store, kafka=kafka) as server:
        heard = []
        history = statelog.History(server.url, on_behind=heard.append)
        server.http.ask(
            PostRecords(body=join_batch(Chain("a", {"n": 0}).add({"n": 1}).add({"n": 2}).messages))
        )
        eventually(lambda: history.agents() == [] and history.lag.records == 3)
        assert heard[-1] == history.lag
        unknown = urllib3.request("GET", f"{server.url}/v1/state?agent=a")
        assert (unknown.status, unknown.headers["Statelog-Lag-Records"]) == (404, "3")
        listed = server.cli("agents", "--json")
        assert (listed.stdout, listed.returncode) == ("[]\n", 0)
        assert "the store was 3 records behind Kafka" in listed.stderr
        with sink:
            history.sync(timeout=120)
            assert (history.state("a"), history.lag.records) == ({"n": 2}, 0)
            assert server.cli("agents").stderr == ""


def test_a_lag_that_is_not_known_is_not_taken_for_none():
    assert Lag.from_headers(Lag(None, 12.0).headers()) == Lag(None, 12.0)
    assert Lag.from_headers({}) is None
