"""The Compose file's own commands and settings, run without containers.

Only what a container would supply is replaced: host names, ports and mounted paths.
"""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
import urllib3

import statelog
from statelog_schemas.errors import StatelogError
from statelog_sinks.clickhouse.engine import ServerEngine
from tests.support.clickhouse import ClickHouseServer
from tests.support.programs import eventually, free_port, require
from tests.support.receivers import AlertmanagerServer
from tests.support.server import Service, cli, environment

ROOT = Path(__file__).parents[2]
INFRA = ROOT / "infra"
OURS = ("server", "worker", "sink")
# What the image's own configuration holds, with a `default` user that can run clickhouse-local.
BASE = {"<profiles>": "<default/>", "<users>": "<default><password/><profile>default</profile></default>"}


@pytest.fixture(scope="module")
def compose():
    command = [require("docker-compose", install="docker-compose 2.23 or later"), "--env-file", os.devnull]
    return json.loads(
        subprocess.check_output([*command, "config", "--format", "json"], cwd=ROOT, env=environment())
    )


def replaced(text, places):
    return re.sub("|".join(map(re.escape, places)), lambda match: str(places[match[0]]), text)


def test_images_are_pinned_probed_and_on_loopback(compose):
    for name, service in compose["services"].items():
        assert re.search(r":v?\d+\.\d+\.\d+", service["image"]), name
        assert service["healthcheck"]["test"], name
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}, name
        assert all(
            Path(each["source"]).exists() for each in service.get("volumes", ()) if each["type"] == "bind"
        )
    assert re.search(r"(?m)^USER [1-9]", (INFRA / "Dockerfile").read_text())


def test_our_image_is_built_once_and_never_pulled(compose):
    ours = [compose["services"][name] for name in OURS]
    assert len({each["image"] for each in ours}) == 1
    assert [("build" in each, each["pull_policy"]) for each in ours] == [
        (True, "build"),
        *2 * [(False, "never")],
    ]


def test_promtool_and_amtool_accept_their_files():
    promtool, amtool = (
        require("promtool", install="prometheus"),
        require("amtool", install="prometheus-alertmanager"),
    )
    for command in (
        [promtool, "check", "config", "--syntax-only", INFRA / "prometheus/prometheus.yml"],
        [promtool, "check", "rules", INFRA / "prometheus/alerts.yml"],
        [amtool, "check-config", INFRA / "alertmanager/alertmanager.yml"],
    ):
        assert "SUCCESS" in subprocess.check_output(command, text=True)


def start_clickhouse(stack, compose, folder, monkeypatch):
    for name, value in compose["services"]["clickhouse"]["environment"].items():
        monkeypatch.setenv(name, value)
    users = replaced(
        (INFRA / "clickhouse/users.xml").read_text(), {tag: tag + more for tag, more in BASE.items()}
    )
    return stack.enter_context(ClickHouseServer(folder / "clickhouse", users_xml=users))


def start_prometheus(stack, compose, folder, places, ports):
    (folder / "token").write_text(compose["configs"]["read-token"]["content"])
    places = places | {
        "15s": "1s",
        "/run/statelog-token": folder / "token",
        "alerts.yml": INFRA / "prometheus/alerts.yml",
    }
    places["server:8470"] = f"127.0.0.1:{ports['server']}"
    for name in ("worker", "sink"):
        discovery = f"dns_sd_configs: [{{names: [{name}], type: A, port: 9470}}]"
        places[discovery] = f'static_configs: [{{targets: ["127.0.0.1:{ports[name]}"]}}]'
    (folder / "prometheus.yml").write_text(
        replaced((INFRA / "prometheus/prometheus.yml").read_text(), places)
    )
    address = f"127.0.0.1:{free_port()}"
    command = [
        require("prometheus", install="prometheus"),
        f"--web.listen-address={address}",
        "--log.level=warn",
    ]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=prometheus"]
    stack.callback(stack.enter_context(subprocess.Popen(command, cwd=folder)).kill)

    def query(expression):
        answer = urllib3.request(
            "GET", f"http://{address}/api/v1/query", fields={"query": expression}, retries=False
        )
        assert answer.status == 200, answer.data
        return [float(each["value"][1]) for each in answer.json()["data"]["result"]]

    return query


@pytest.fixture
def deployed(compose, tmp_path, kafka_without_topics, monkeypatch):
    with ExitStack() as stack:
        clickhouse = start_clickhouse(stack, compose, tmp_path, monkeypatch)
        manager = stack.enter_context(AlertmanagerServer(tmp_path / "alertmanager"))
        places = {
            "kafka:19092": kafka_without_topics.bootstrap,
            "clickhouse:8123": f"127.0.0.1:{clickhouse.port}",
        }
        places |= {
            "alertmanager:9093": manager.address,
            "0.0.0.0": "127.0.0.1",
            "/etc/statelog": INFRA / "rules",
        }
        ports, running = {name: free_port() for name in OURS}, {}
        for name, port in ports.items():
            own = places | {"8470": port, "9470": port, "/var/lib/statelog": tmp_path / name}
            given = json.loads(replaced(json.dumps(compose["services"][name]), own))
            variables = given["environment"] | {"STATELOG_KAFKA_PREFIX": kafka_without_topics.prefix}
            running[name] = stack.enter_context(Service(tmp_path, port, given["command"], variables))
            subprocess.run([sys.executable, *given["healthcheck"]["test"][2:]], check=True)
        query = start_prometheus(stack, compose, tmp_path, places, ports)
        yield SimpleNamespace(**running, clickhouse=clickhouse, manager=manager, query=query)


@pytest.mark.kafka
def test_the_services_run_together_and_every_dashboard_query_answers(deployed, tmp_path):
    server, settings = deployed.server, deployed.server.variables
    with statelog.Log(
        server.url, token=settings["STATELOG_WRITE_TOKEN"], journal=tmp_path / "journal"
    ) as log:
        stuck = log.agent("stuck", type="support", initial={"n": 0})
        for n in range(1, 4):
            stuck.record({"n": n}, cause=statelog.Cause("tool_call", "search"))
        log.agent("erased", initial={"name": "x"})
        assert log.flush()
    assert eventually(deployed.manager.firing)[0]["labels"]["alertname"] == "Loop"
    history = statelog.History(server.url, settings["STATELOG_ADMIN_TOKEN"])
    eventually(history.alerts)
    assert history.sql("SELECT count() AS n FROM mutations") == [{"n": 5}]
    assert cli("erase", "erased", "--yes", "--receipt", tmp_path / "receipt", "--url", server.url,
               "--token", settings["STATELOG_ADMIN_TOKEN"]).returncode == 0  # fmt: skip
    assert history.verify().ok
    checked = cli(
        "doctor", "--json", "--url", server.url, "--token", settings["STATELOG_READ_TOKEN"], **settings
    )
    assert checked.returncode == 0, checked.stdout
    assert {"kafka", "topics", "clickhouse", "migrations", "sink lag"} < {
        each["check"] for each in json.loads(checked.stdout)
    }

    reader_url = settings["STATELOG_CLICKHOUSE_READER"]
    with pytest.raises(StatelogError, match="refused the user|readonly"):
        ServerEngine(reader_url, "statelog").command("TRUNCATE TABLE records")
    eventually(
        lambda: deployed.query("statelog_ready") == [1, 1, 1], ignoring=(urllib3.exceptions.HTTPError,)
    )
    # The macros expand as Grafana's ClickHouse plugin expands them.
    now = int(time.time())
    macros = {
        "$__fromTime": f"toDateTime({now - 3600})",
        "$__toTime": f"toDateTime({now + 1})",
        "$__interval_s": 20,
    }
    login = reader_url.partition("@")[0].rpartition(":")[2]
    for panel in json.loads((INFRA / "grafana/dashboards/fleet.json").read_text())["panels"]:
        [target] = panel["targets"]
        if "expr" in target:
            eventually(lambda target=target: deployed.query(target["expr"]))
            continue
        fields = {
            "user": "grafana",
            "password": login,
            "max_execution_time": "30",
            "query": replaced(target["rawSql"], macros),
        }
        answer = urllib3.request("GET", f"http://127.0.0.1:{deployed.clickhouse.port}/", fields=fields)
        assert answer.status == 200, answer.data
        assert answer.data or "Quiet" in panel["title"], panel["title"]
    assert {"action": "erase"} in history.sql("SELECT action FROM access")
    private = ("grant_log", "vouching_keys")
    for user, tables in (("reader", private), ("grafana", (*private, "access"))):
        for table in tables:
            fields = {"user": user, "password": login, "query": f"SELECT * FROM statelog.{table}"}
            answer = urllib3.request("GET", f"http://127.0.0.1:{deployed.clickhouse.port}/", fields=fields)
            assert b"ACCESS_DENIED" in answer.data, (user, table)
    assert [each.stop() for each in (deployed.worker, deployed.sink, server)] == [0, 0, 0]
    assert all(
        json.loads(line) for name in OURS for line in getattr(deployed, name).output.read_text().splitlines()
    )
