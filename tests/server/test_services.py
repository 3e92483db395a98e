"""Starting, refusing to start, and stopping."""

import json
import urllib.request
from contextlib import ExitStack

import pytest
import urllib3
from prometheus_client.parser import text_string_to_metric_families

from statelog import History
from statelog_infra.local_kafka import LocalKafka
from statelog_schemas.errors import Unavailable
from statelog_schemas.topics import KafkaSettings
from tests.support.chains import Chain
from tests.support.clickhouse import ClickHouseServer
from tests.support.kafka import NO_FSYNC, require_kafka
from tests.support.programs import eventually, free_port
from tests.support.server import Server, Service, cli

RULES = "rules:\n  - alert: TooFast\n    rate: {above: 5, per: 10s}\n"


def metrics(service):
    with urllib.request.urlopen(f"{service.url}/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def runaway():
    chain = Chain("runaway", {"n": 0}, step_us=1000)
    for count in range(1, 10):
        chain.add({"n": count})
    return chain


def assert_one_sentence(refusal, *words):
    assert refusal.returncode == 1
    assert len(refusal.stderr.splitlines()) == 1, refusal.stderr
    assert all(word in refusal.stderr for word in words), refusal.stderr


def test_what_stops_a_start_is_said_in_one_sentence(server, tmp_path):
    assert_one_sentence(cli("serve", "--data", tmp_path / "other", "--port", server.port), "--port")
    assert_one_sentence(cli("serve", "--data", server.data, STATELOG_PORT=str(free_port())), "--data")
    (tmp_path / "rules.yml").write_text(RULES.replace("above", "abov"))
    assert_one_sentence(cli("serve", "--rules", tmp_path / "rules.yml"), "rules.yml:3:")
    assert_one_sentence(cli("alerts", "--url", f"http://127.0.0.1:{free_port()}"), "statelog serve")


def test_an_alert_is_stored_once_across_a_clean_stop_and_a_redelivery(tmp_path, mode):
    (tmp_path / "rules.yml").write_text(RULES)
    with Server(tmp_path, "--rules", tmp_path / "rules.yml", "--log-format", "json", **mode) as server:
        history = History(server.url)
        server.send(runaway().messages)
        [alert] = eventually(lambda: history.alerts(rule="TooFast"))
        eventually(lambda: metrics(server)["statelog_records_total", "sink"] == 10)
        children = server.children()
        assert server.stop() == 0
        assert not any(child.is_running() for child in children)
        assert all(json.loads(line)["level"] for line in server.output.read_text().splitlines())

        server.start()
        server.send(runaway().messages)
        eventually(lambda: metrics(server)["statelog_duplicates_total", "worker"] >= 10)
        assert [again.id for again in history.alerts(rule="TooFast")] == [alert.id]
        assert history.sql("SELECT count() AS n FROM mutations") == [{"n": 10}]


@pytest.mark.kafka
def test_a_worker_a_sink_and_a_server_as_separate_processes(tmp_path, kafka, clickhouse_server):
    (tmp_path / "rules.yml").write_text(RULES)
    store = ["--clickhouse", clickhouse_server.url, "--database", "separate_processes"]

    def service(command, *options):
        port = free_port()
        common = ["--kafka", kafka.bootstrap, "--kafka-prefix", kafka.prefix, "--data", tmp_path / command]
        return Service(tmp_path, port, [command, *common, "--metrics-port", port, *options])

    with (
        Server(tmp_path, *store, "--no-worker", "--no-sink", kafka=kafka) as server,
        service("process", "--rules", tmp_path / "rules.yml") as worker,
        service("sink", *store) as sink,
    ):
        server.send(runaway().messages)
        assert History(server.url).state("runaway") == {"n": 9}
        assert eventually(lambda: History(server.url).alerts(rule="TooFast"))[0].agent_id == "runaway"
        assert metrics(worker)["statelog_records_total", "worker"] == 10
        assert metrics(sink)["statelog_records_total", "sink"] == 10
        eventually(lambda: metrics(server).get(("statelog_lag_records", "worker")) == 0)
        assert not any("runaway" in label for labels in metrics(worker) for label in labels)
        assert (worker.stop(), sink.stop(), server.stop()) == (0, 0, 0)


def answer(service, path):
    return urllib3.request("GET", service.url + path, retries=False, timeout=10).status


@pytest.mark.kafka
def test_services_that_start_before_kafka_and_clickhouse_wait_for_them(tmp_path):
    require_kafka()
    broker = LocalKafka(tmp_path / "kafka", free_port(), properties=NO_FSYNC)
    clickhouse = ClickHouseServer(tmp_path / "clickhouse")

    def service(command, *options):
        port = free_port()
        common = ["--kafka", broker.bootstrap, "--data", tmp_path / str(port), "--metrics-port", port]
        return Service(tmp_path, port, [command, *common, *options])

    store = ["--clickhouse", clickhouse.url]
    embedded = Server(tmp_path / "embedded", *store, "--database", "embedded")
    server = Server(tmp_path / "server", "--no-worker", kafka=KafkaSettings(broker.bootstrap))
    parts, stopped = (
        [embedded, server, service("process"), service("sink", *store, "--kafka-prefix", "other")],
        service("sink", *store),
    )
    with ExitStack() as stack:
        for part in (*parts, stopped):
            stack.push(part.start(wait=False))
        for part in (*parts, stopped):
            eventually(lambda part=part: "Waiting to start" in part.output.read_text())
            assert (answer(part, "/livez"), answer(part, "/healthz")) == (200, 503)
        with pytest.raises(Unavailable, match="waits for Kafka or ClickHouse"):
            History(embedded.url).agents()
        assert stopped.stop() == 0
        stack.enter_context(clickhouse)
        broker.start()
        stack.callback(broker.kill)
        eventually(lambda: all(part.ready() for part in parts))
        for part in (embedded, server):
            part.send(runaway().messages)
            assert History(part.url).state("runaway") == {"n": 9}
