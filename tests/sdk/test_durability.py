import multiprocessing
import random
import subprocess
import sys
import time

import pytest

import statelog
from tests.support import journals
from tests.support.programs import free_port
from tests.support.server import Server, cli
from tests.support.workers import read_topic

COUNTER = """
import os, sys, statelog
log = statelog.Log(journal=sys.argv[1], kafka=sys.argv[2], kafka_prefix=sys.argv[3])
agent = log.agent("a", initial={"n": 0})
while True:
    with agent.mutate() as state:
        state["n"] += 1
    os.write(1, b"%d\\n" % agent.version)
"""


@pytest.mark.kafka
def test_kill_9_loses_no_change_whose_call_returned(tmp_path, kafka):
    journal, chance, told = tmp_path / "journal", random.Random(1), 0
    down = f"127.0.0.1:{free_port()}"
    for bootstrap, seconds in 2 * [(down, 0.1), (kafka.bootstrap, 1.5), (down, 0.02)]:
        with (tmp_path / "told").open("w") as ledger:
            agent = subprocess.Popen(
                [sys.executable, "-c", COUNTER, journal, bootstrap, kafka.prefix], stdout=ledger
            )
        while not (tmp_path / "told").stat().st_size:
            assert agent.poll() is None
            time.sleep(0.005)
        time.sleep(chance.uniform(0, seconds))
        agent.kill()
        agent.wait()
        versions = [int(line) for line in (tmp_path / "told").read_text().split()]
        assert told + 1 <= versions[0] <= told + 2
        told = versions[-1]
    assert cli("ship", journal, "--kafka", kafka.bootstrap, "--kafka-prefix", kafka.prefix).returncode == 0
    with Server(tmp_path, "--no-worker", kafka=kafka) as server:
        server.settle()
        history = statelog.History(server.url)
        assert history.state("a", told) == {"n": told}
        assert history.verify().ok


def test_a_journal_without_an_address_is_shipped_later(module_server, tmp_path):
    with statelog.Log(journal=tmp_path) as log:
        log.agent("later", initial={"n": 0}).record({"n": 1})
    refused = cli("ship", tmp_path, "--url", f"http://127.0.0.1:{free_port()}", "--timeout", 0)
    assert (refused.returncode, "2 records stay" in refused.stderr) == (1, True)
    assert "Shipped 2 records" in module_server.cli("ship", tmp_path).stdout
    assert statelog.History(module_server.url).state("later") == {"n": 1}


def test_a_full_journal_is_an_error_that_changes_nothing(tmp_path):
    with statelog.Log(journal=tmp_path, journal_bytes_max=100_000) as log:
        agent = log.agent("a", initial={})
        with pytest.raises(statelog.JournalFull, match="journal_bytes_max"):
            for number in range(100):
                agent.record({"text": f"{number:02}" * 1000})
        assert journals.replayed(log, "a")[-1] == agent.state


def test_a_small_journal_is_trimmed_and_blocks_if_asked_to(module_server, tmp_path):
    with statelog.Log(
        module_server.url, journal=tmp_path, journal_bytes_max=300_000, when_full="block"
    ) as log:
        agent = log.agent("trimmed", initial={})
        for number in range(500):
            agent.record({"text": f"{number:03}" * 500})
        assert log.flush()
        assert len(journals.messages(log, "trimmed")) < 100
        agent.rollback(1)
        assert agent.state == {"text": "000" * 500}


@pytest.mark.parametrize("durability", ["fsync", "delivered"])
def test_stronger_durability(module_server, tmp_path, durability):
    with statelog.Log(module_server.url, journal=tmp_path, durability=durability) as log:
        log.agent(durability, initial={}).record({"n": 1})
        if durability == "delivered":
            assert statelog.History(module_server.url).state(durability) == {"n": 1}
        else:
            assert log._delivery.journal.database.rows("PRAGMA synchronous") == [(2,)]


def test_waiting_for_delivery_says_when_it_did_not_happen(tmp_path):
    options = {"durability": "delivered", "delivery_timeout_seconds": 0.1, "close_timeout_seconds": 0}
    with statelog.Log(f"http://127.0.0.1:{free_port()}", journal=tmp_path, **options) as log:
        with pytest.raises(statelog.NotDelivered):
            log.agent("a", initial={})
        assert log.status().pending == 1


def write_in_child(log, name):
    log.agent(name, initial={}, resume="never").record({"by": name})
    sys.exit(not log.flush(60))


@pytest.mark.kafka
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_processes_share_one_log(tmp_path, kafka):
    with statelog.Log(journal=tmp_path, kafka=kafka.bootstrap, kafka_prefix=kafka.prefix) as log:
        parent = log.agent("parent", initial={}, resume="never")
        assert log.flush(60)
        forking = multiprocessing.get_context("fork")
        children = [forking.Process(target=write_in_child, args=(log, f"child-{n}")) for n in range(3)]
        [child.start() for child in children]
        [child.join() for child in children]
        parent.record({"by": "parent"})
        assert log.flush(60)
    assert [child.exitcode for child in children] == [0, 0, 0]
    assert len({message.value() for message in read_topic(kafka, kafka.mutations)}) == 8


CRASH = """
import sys, threading, time, statelog
threading.Thread(target=time.sleep, args=[60], name="watcher", daemon=True).start()
agent = statelog.Log(sys.argv[1]).agent("crashing", initial={"api_key": "sk-live-123456", "step": 3})
raise RuntimeError("rejected " + agent.state["api_key"])
"""


def test_an_unhandled_exception_leaves_a_crash_record(module_server, tmp_path):
    ended = subprocess.run(
        [sys.executable, "-c", CRASH, module_server.url], cwd=tmp_path, capture_output=True
    )
    assert (ended.returncode, b"RuntimeError" in ended.stderr) == (1, True)
    history = statelog.History(module_server.url)
    crash = list(history.log("crashing"))[-1]
    assert crash.kind == "crash"
    assert "Traceback" in crash.cause.error
    assert "rejected [masked]" in crash.cause.error
    assert any(name.startswith("watcher") for name in crash.cause.input["threads"])
    assert history.state("crashing") == {"api_key": statelog.Masked(), "step": 3}
