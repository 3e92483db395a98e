"""Rules that hang, crawl or are missing, on real servers: storing goes on, and health tells the truth."""

import urllib.error
import urllib.request

import pytest

import statelog
from statelog_infra.reading import latest_snapshots
from statelog_infra.topics import admin_client, ensure_topics, group_lag
from statelog_schemas.messages.dead_letters import decode_dead_letter
from statelog_schemas.record import Record, encode_record
from statelog_schemas.times import now_us
from tests.support.audited import counting
from tests.support.chains import Chain
from tests.support.programs import eventually
from tests.support.server import Server
from tests.support.workers import produce, read_topic, workers

HANGING = r"""
time_limit: 0.5s
rules:
  - {alert: Name, schema: {properties: {name: {pattern: '^(\w+\s?)*$'}}}}
  - {alert: Unique, time_limit: 20s, schema: {properties: {items: {uniqueItems: true}}}}
  - {alert: Small, invariant: "!has(state.n) || state.n < 100"}
"""
LONG_NAME = "Wolfeschlegelsteinhausenbergerdorff the Third!"
# It waits while a file exists, and notes each version that it has seen.
GATE = """
import pathlib, time

def check(state, previous, mutation):
    folder = pathlib.Path(__file__).parent
    while (folder / "closed").exists():
        time.sleep(0.05)
    time.sleep(state.get("seconds", 0))
    with (folder / "seen").open("a") as seen:
        print(mutation["agent_id"], mutation["version"], file=seen)
"""


def rules_file(folder, text):
    (folder / "rules.yml").write_text(text)
    return folder / "rules.yml"


def gated_rules(folder):
    (folder / "gate.py").write_text(GATE)
    (folder / "seen").touch()
    return rules_file(folder, "rules: [{alert: Gate, python: 'gate:check', time_limit: 30s}]")


def code(server, path):
    try:
        with urllib.request.urlopen(server.url + path) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def status(server):
    return server.http.json("/v1/status")


def fired(history):
    return {(alert.rule, alert.agent_id) for alert in history.alerts() if alert.rule != "ClockSkew"}


def test_a_record_that_hangs_a_rule_costs_its_limit_once_even_across_a_kill(tmp_path, mode):
    rules, items = rules_file(tmp_path, HANGING), [{"id": number} for number in range(20_000)]
    hanging = Chain("hanging", {"name": LONG_NAME}, start_us=now_us())
    with Server(tmp_path, "--rules", rules, **mode) as server:
        history = statelog.History(server.url)
        server.send(hanging.messages)
        server.send(Chain("misnamed", {"name": "!"}).messages)
        server.send(Chain("doubled", {"items": [*items, {"id": 7}]}).messages)
        expected = {("RuleFailed", "hanging"), ("Name", "misnamed"), ("Unique", "doubled")}
        eventually(lambda: fired(history) == expected)
        eventually(lambda: status(server)["parts"]["worker"].get("rule_timeouts") == 1)
        if server.kafka:
            eventually(lambda: "hanging" in latest_snapshots(server.kafka))
        server.kill(children=True)

        server.start()
        server.send(hanging.add({"name": "A" + LONG_NAME}).add({"name": LONG_NAME, "n": 100}).messages)
        eventually(lambda: fired(history) == expected | {("Small", "hanging")})
        eventually(lambda: status(server)["parts"]["worker"]["records"] >= 3)
        assert status(server)["parts"]["worker"]["rule_timeouts"] == 0
        unchecked = "SELECT agent_id FROM alerts WHERE rule = 'RuleFailed' AND status = 'firing'"
        assert history.sql(unchecked) == [{"agent_id": "hanging"}]

        rules.write_text(HANGING.replace("time_limit: 0.5s", "time_limit: 0.6s"))

        def tried_again():
            server.send(hanging.add({"name": LONG_NAME, "n": hanging.head.version}).messages[-1:])
            return status(server)["parts"]["worker"]["rule_timeouts"] == 1

        eventually(tried_again)


def test_an_agent_that_an_operator_wrote_to_still_raises_its_alerts(tmp_path, mode):
    with (
        Server(tmp_path, "--rules", rules_file(tmp_path, HANGING), **mode) as server,
        statelog.Log(server.url, journal=tmp_path / "journal") as log,
    ):
        agent = log.agent("live", initial={"n": 1})
        log.flush()
        server.http.request("POST", "/v1/mutations", json={"agent": "live", "state": {"n": 2}})
        agent.record({"n": 3})
        agent.record({"n": 500})
        history = statelog.History(server.url)
        eventually(lambda: fired(history) == {("Divergence", "live"), ("Small", "live")})
        assert history.state("live") == {"n": 2}


def test_embedded_mode_stores_while_the_rules_are_stuck_and_they_catch_up_from_the_store(tmp_path):
    with Server(tmp_path, "--rules", gated_rules(tmp_path)) as server:
        history = statelog.History(server.url)
        (tmp_path / "closed").touch()
        agent, erased = counting("a", 40), counting("erased-agent", 3)
        server.send(agent.messages[:1])
        for number in range(4):  # These fill the rules' queue.
            server.send(Chain(f"large-{number}", {"text": "x" * 9_000_000}).messages)
        server.send(counting("bulk", 99).messages)  # It waits for room, but not for ever.
        for message in (*agent.messages[1:], *erased.messages, agent.branch(1).add({"n": -1}).messages[-1]):
            server.send([message])
        assert (history.state("a"), fired(history)) == ({"n": 40}, {("Divergence", "a")})
        eventually(lambda: code(server, "/healthz") == 503)
        assert code(server, "/readyz") == 200
        found = status(server)
        assert "150 records behind" in found["problems"][0]
        assert found["parts"]["worker"]["behind_seconds"] > 15

        (tmp_path / "closed").unlink()
        history.erase("erased-agent")
        eventually(lambda: status(server)["parts"]["worker"]["lag"] == 0 and server.ready())
        seen = [line for line in (tmp_path / "seen").read_text().splitlines() if line.startswith("a ")]
        assert seen == [f"a {version}" for version in range(41)]
        assert server.stop() == 0
    assert b"erased-agent" not in (server.data / "fold/snapshots.sqlite").read_bytes()


@pytest.mark.kafka
def test_a_server_says_that_its_separate_workers_are_gone_and_a_slow_one_saves_as_it_goes(tmp_path, kafka):
    slow = Chain("slow", {"seconds": 0.2})
    for number in range(1, 150):
        slow.add({"seconds": 0.2, "n": number})
    with Server(tmp_path, "--no-worker", kafka=kafka) as server, workers(kafka, tmp_path) as start:
        server.send(slow.messages)
        worker = start(rules=gated_rules(tmp_path))
        # All its records come in one fetch, which takes 30 s.
        assert eventually(lambda: latest_snapshots(kafka).get("slow")).version < 100
        eventually(lambda: worker.status["records"] > 50 and not worker.status["ready"])
        worker.kill()
        eventually(lambda: code(server, "/healthz") == 503)
        assert code(server, "/readyz") == 200
        assert "Check that enough workers run" in status(server)["problems"][0]
        start("b")
        eventually(server.ready)
        assert latest_snapshots(kafka)["slow"].version == 149


@pytest.mark.kafka
@pytest.mark.timeout(900)
def test_real_erasures_outlast_an_upgrade_and_a_rebuild_and_a_forged_one_does_nothing(
    release, tmp_path, kafka
):
    def settled_agents():
        return group_lag(kafka, "workers", kafka.mutations) == 0 and set(latest_snapshots(kafka))

    def markers():
        latest = {each.key().decode(): each.value() for each in read_topic(kafka, kafka.groups)}
        return sorted(
            key.partition("/")[0] for key, value in latest.items() if value and key.startswith("erased")
        )

    old, new, kept = (counting(name, 2) for name in ("old", "new", "kept"))
    with release.server(tmp_path, kafka=kafka) as server:
        server.send(old.messages + new.messages + kept.messages)
        release.cli(
            "erase", "old", "--yes", "--receipt", tmp_path / "r", "--url", server.url
        ).check_returncode()
        assert server.stop() == 0
    assert markers() == ["erased"]

    with Server(tmp_path, kafka=kafka) as server:
        statelog.History(server.url).erase("new")
        forged = encode_record(Record(agent_id="kept", kind="erase", time_us=1, ext={"tombstone": "00"}))
        produce(kafka, [("kept", forged), ("old", old.messages[0]), ("new", new.messages[0])])
        eventually(lambda: settled_agents() == {"kept"} and markers() == 2 * ["erased-keyed"])
        assert [decode_dead_letter(each.value()).value for each in read_topic(kafka, kafka.dead_letters)] == [
            forged
        ]
        assert server.stop() == 0

        admin, lost = admin_client(kafka), [kafka.snapshots.name, kafka.groups.name]
        assert all(done.result() is None for done in admin.delete_topics(lost).values())
        eventually(lambda: admin.list_topics(timeout=30).topics.keys().isdisjoint(lost))
        ensure_topics(kafka)
        server.start()
        eventually(lambda: settled_agents() == {"kept"} and markers() == 2 * ["erased-keyed"])
        assert latest_snapshots(kafka)["kept"].version == 2
