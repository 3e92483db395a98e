import json
import threading
from contextlib import ExitStack

import pytest

import statelog
from statelog import Cause
from tests.support.chains import Chain
from tests.support.programs import eventually
from tests.support.server import Server
from tests.support.workers import read_topic, workers


def test_why_and_impact_cross_agents(module_server, tmp_path):
    with statelog.Log(module_server.url, journal=tmp_path) as log:
        lead, other = log.agent("lead", initial={}), log.agent("bystander", initial={})
        lead.record({"goal": "old"}, cause=Cause("user_input", "chat", input="An older question"))
        other.receive(lead.send())
        lead.record({"goal": "refund"}, cause=Cause("user_input", "chat", input="Refund order 7"))
        lookup = lead.spawn("lookup", initial={})
        lookup.record({"amount": 9000}, "found_order", cause=Cause("tool_call", "find_order"))
        payer = log.agent("payer", initial={}, parent=lookup.send())
        payer.record({"paid": 9000}, "paid")
        assert log.flush()
    history = statelog.History(module_server.url)
    trail = history.why("payer", 1)
    assert trail.ends == [("lead", 3)]
    assert [(step.agent_id, step.version) for step in trail.steps] == [
        ("lead", 3), ("lookup", 0), ("lookup", 1), ("lookup", 2), ("payer", 0), ("payer", 1),
    ]  # fmt: skip
    assert history.impact("lookup", 1).ends == [("lookup", 1), ("payer", 0)]
    assert history.snapshot(["lookup", "payer"], ("lookup", 2)).in_flight == [
        (("lookup", 2), "", ("payer", 0))
    ]
    for command, words in (
        ("why payer 1", "Refund order 7"),
        ("impact lead 3", "/paid"),
        ("snapshot lookup payer --at-record lookup 2", "In flight: from lookup v2 to payer v0"),
    ):
        assert words in module_server.cli(*command.split()).stdout
    with pytest.raises(statelog.UnknownVersion):
        history.happened_before(("lead", 99), ("payer", 1))


def test_replicas_catch_up_from_the_log_while_an_observer_follows(module_server, tmp_path):
    history, followed = statelog.History(module_server.url), []
    observer = threading.Thread(target=lambda: followed.extend(history.follow("east", 0, idle_seconds=60)))
    observer.start()
    with ExitStack() as stack:
        logs = [stack.enter_context(statelog.Log(module_server.url, journal=tmp_path / n)) for n in "ab"]
        sites = [log.agent(n, initial={"n": 10}) for log, n in zip(logs, ("east", "west"), strict=True)]
        replicas = [site.share("stock", "/n", merge={"": "counter"}) for site in sites]
        for log, site, left in zip(logs, sites, (7, 6), strict=True):
            site.record({"n": left})
            assert log.flush()
        assert [replica.catch_up() for replica in 2 * replicas] == [3, 3, 3, 3]
        assert [site.state for site in sites] == 2 * [{"n": 3}]
        sites[0].end()
    observer.join()
    assert [(version, state["n"]) for version, state in followed] == [
        (0, 10),
        (1, 10),
        (2, 7),
        (3, 3),
        (4, 3),
    ]
    assert "west v2" in module_server.cli("conflicts", "stock").stdout
    [conflict] = eventually(lambda: module_server.http.json("/v1/graph", agent="west")["conflicts"])
    assert conflict["first"] == {"agent_id": "east", "version": 2}


def test_a_divergence_is_settled_by_keeping_or_merging_a_branch(pipeline, tmp_path):
    history = statelog.History(pipeline.url)
    for name in ("kept", "merged"):
        first = Chain(name, {"items": [], "n": 0, "status": "new"})
        second = first.branch(0).add({"items": ["b"], "n": 2, "status": "b"})
        first.add({"items": ["a"], "n": 1, "status": "a"}).add({"items": ["a", "a"], "n": 1, "status": "a"})
        pipeline.send(first.messages + second.messages)
    assert not history.verify().ok
    with pytest.raises(statelog.InvalidInput, match="writer w2"):
        history.resolve("kept", "w3")
    assert history.resolve("kept", "w2", reason="The first was replaced.").version == 2
    done = pipeline.cli("resolve", "merged", "--strategy", "/n=counter", "--json")
    assert json.loads(done.stdout) == {"version": 3, "overlaps": ["/n", "/status"]}
    assert history.state("kept") == {"items": ["b"], "n": 2, "status": "b"}
    assert history.state("merged") == {"items": ["a", "a", "b"], "n": 3, "status": "a"}
    with statelog.Log(pipeline.url, journal=tmp_path / "journal") as log:
        log.agent("kept").record({"n": "goes on"})
        assert log.flush()
    history.sync()
    assert history.verify().ok
    eventually(
        lambda: [(each.rule, each.status) for each in history.alerts()] == 2 * [("Divergence", "resolved")]
    )
    with pytest.raises(statelog.InvalidInput, match="no open divergence"):
        history.resolve("kept")


def test_a_writer_can_claim_the_main_line_and_the_loser_resumes_on_it(module_server, tmp_path):
    def machine(name):
        return statelog.Log(module_server.url, journal=tmp_path / name)

    with machine("one") as one, machine("two") as two:
        loser = one.agent("twin", initial={"n": 0})
        assert one.flush()
        winner = two.agent("twin")
        for n in range(1, 9):
            loser.record({"n": n})
        assert one.flush()
        winner.record({"n": "winner"})
        winner.resolve()
        assert two.flush()
        loser.close()
        assert one.agent("twin").state == {"n": "winner"}


@pytest.mark.kafka
def test_a_conflict_across_partitions_and_two_workers(tmp_path, kafka):
    names = [f"site-{number}" for number in range(8)]
    with Server(tmp_path, "--no-worker", kafka=kafka) as server, workers(kafka, tmp_path) as start:
        pair = [start(name) for name in "ab"]
        [worker.wait_ready(2) for worker in pair]
        history = statelog.History(server.url)
        with statelog.Log(
            journal=tmp_path / "journal", kafka=kafka.bootstrap, kafka_prefix=kafka.prefix
        ) as log:
            sites = [log.agent(name, initial={"stock": {"a": 9, "b": 9}}, resume="never") for name in names]
            replicas = [site.share("inventory", "/stock", merge={"": "counter"}) for site in sites]
            for number, site in enumerate(sites):
                if number:
                    site.receive(sites[number - 1].send())
                site.record({"stock": {"a": 8, "b": 9}})
            for site in sites:
                site.record({"stock": {"a": 8, "b": 8}})
            assert log.flush(60)
            eventually(lambda: len(history.alerts(status="firing")) == 28)
            for replica in replicas[1:]:
                replicas[0].merge(replica.deltas())
        eventually(
            lambda: [(each.path, each.status) for each in history.alerts()] == 28 * [("/b", "resolved")]
        )
        assert sites[0].state == {"stock": {"a": 1, "b": 1}}
        assert len({message.partition() for message in read_topic(kafka, kafka.mutations)}) > 2
        assert all(worker.status["records"] for worker in pair)
