"""Machines that take turns at one agent: by close(), by leases, and without a disk."""

import asyncio
import os
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import statelog
from statelog import Lease
from statelog_schemas.api.leases import PostLeasedRecord, ReleaseLease, TakeLease
from statelog_schemas.record.framing import join_batch
from tests.support.chains import Chain
from tests.support.disk import files_holding
from tests.support.programs import eventually, free_port
from tests.support.server import Server

AT_ONCE = Lease(wait_seconds=0)


@pytest.fixture
def machine(tmp_path):
    """Makes Logs with journals of their own."""
    with ExitStack() as stack:

        def make(url, name=None, **options):
            options = {"journal": tmp_path / (name or os.urandom(4).hex()), "crash_records": False} | options
            return stack.enter_context(statelog.Log(url, **options))

        yield make


def freeze(log):
    """As if its process stood still: nothing renews its leases."""
    log._delivery._leases._held.clear()


def assert_one_line(server, agent_id, state):
    history = statelog.History(server.url)
    history.sync()
    assert history.state(agent_id) == state
    assert history.sql(f"SELECT count() AS n FROM branches WHERE agent_id = '{agent_id}'") == [{"n": 0}]


def test_every_turn_of_machines_that_close_or_end_stays_on_the_main_line(pipeline, machine):
    direct = (
        {"kafka": pipeline.kafka.bootstrap, "kafka_prefix": pipeline.kafka.prefix} if pipeline.kafka else {}
    )
    logs = [machine(pipeline.url), machine(pipeline.url, **direct), machine(pipeline.url, journal=None)]
    for turn in range(24):
        agent = logs[turn % 3].agent("chat", initial={"turns": []})
        with agent.mutate() as state:
            state["turns"].append(turn)
        assert agent.close() if turn % 2 else agent.end()
    assert_one_line(pipeline, "chat", {"turns": list(range(24))})


def test_close_waits_once_for_a_hung_server_and_not_again_until_it_answers(machine, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as hung:
        log = machine(f"http://127.0.0.1:{hung.getsockname()[1]}", close_timeout_seconds=0.2)
        assert log.agent("a", initial={}, resume="never").close() is False
        with monkeypatch.context() as patch:
            patch.setattr(log._delivery.shipper, "wait", lambda *_, **__: pytest.fail("it waited"))
            assert log.agent("b", initial={}, resume="never").close() is False
        assert log.status().pending == 2


def test_close_waits_again_once_the_server_is_back(tmp_path, machine):
    server = Server(tmp_path / "server")
    log = machine(server.url)
    assert log.agent("a", initial={"n": 0}).close() is False
    with server:
        assert log.flush(60)
        (agent := log.agent("a")).record({"n": 1})
        assert agent.close() is True
        assert statelog.History(server.url).state("a") == {"n": 1}


@pytest.mark.timeout(600)
def test_400_overlapping_turns_with_kills_and_freezes_lose_and_double_nothing(server, tmp_path):
    chance, ledger = random.Random(1), tmp_path / "ledger"
    ledger.touch()

    def start(number):
        command = [sys.executable, "-m", "tests.sdk.turn_taker", server.url, tmp_path / str(number), ledger]
        return subprocess.Popen(command, cwd=Path(__file__).parents[2])

    def lines(word):
        return [line.split()[1:] for line in ledger.read_text().split("\n")[:-1] if line.startswith(word)]

    def stop_in_a_turn():
        """Freeze the process that has just begun one."""
        with ledger.open() as added:
            added.seek(0, os.SEEK_END)
            while not (began := re.findall(r"(?m)^began \S+ (\d+)\n", added.read())):
                assert all(each.poll() is None for each in takers)
                time.sleep(0.001)
        os.kill(pid := int(began[-1]), signal.SIGSTOP)
        return [each.pid for each in takers].index(pid)

    takers = [start(number) for number in range(4)]
    try:
        faults = 0
        while len(lines("done")) < 400 or not lines("refused"):
            # By progress and not by time, or a slow machine would spend its time on restarts.
            due = len(lines("done")) + chance.randrange(5, 25)
            eventually(lambda due=due: len(lines("done")) >= due, timeout=120)
            number, faults = stop_in_a_turn(), faults + 1
            if faults % 2:
                takers[number].kill()
                takers[number].wait()
                takers[number] = start(number)
            else:
                time.sleep(0.8)
                takers[number].send_signal(signal.SIGCONT)
            if faults == 3:
                server.kill()
                server.start()
    finally:
        for each in takers:
            each.kill()
            each.wait()
    logged = statelog.History(server.url).state("shared")["turns"]
    done, refused = ([name for name, _ in lines(word)] for word in ("done", "refused"))
    assert len(logged) == len(set(logged)) and set(done) <= set(logged) and not set(refused) & set(logged)
    assert len(logged) - len(done) <= faults + 4
    assert_one_line(server, "shared", {"turns": logged})


@pytest.mark.parametrize("journals", [("one", "two"), ("same", "same")])
def test_a_holder_that_wakes_late_is_refused_and_has_changed_nothing(module_server, machine, journals):
    name = "-".join(journals)
    sleeper, other = (machine(module_server.url, each) for each in journals)
    late = sleeper.agent(name, initial={"n": 0}, exclusive=Lease(0.5))
    with pytest.raises(statelog.AgentBusy, match="open as exclusive elsewhere"):
        other.agent(name, exclusive=Lease(wait_seconds=1))
    late.renew_lease()
    freeze(sleeper)
    successor = other.agent(name, exclusive=True)
    with pytest.raises(statelog.LeaseLost):
        late.record({"n": "late"})
    assert (late.state, late.version, sleeper.status().pending) == ({"n": 0}, 0, 0)
    with pytest.raises(statelog.LeaseLost):
        late.renew_lease()
    late.close()
    successor.record({"n": 1})
    successor.close()
    again = sleeper.agent(name, exclusive=AT_ONCE)
    again.undo()
    assert_one_line(module_server, name, {"n": 0})


def test_a_lease_that_ran_out_untaken_still_serves(module_server, machine):
    agent = (log := machine(module_server.url)).agent("patient", initial={}, exclusive=Lease(0.5))
    freeze(log)
    time.sleep(0.7)
    assert agent.record({"n": 1}) == 1


def test_threads_of_one_log_take_turns_too(pipeline, machine):
    log = machine(pipeline.url)

    def turn(_):
        with closing(log.agent("threads", initial={"n": 0}, exclusive=True)) as agent:
            seen = agent.state["n"]
            time.sleep(0.002)
            agent.record({"n": seen + 1})

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(turn, range(18)))
    assert_one_line(pipeline, "threads", {"n": 18})


def test_more_waiting_tasks_than_the_loop_has_threads_and_some_cancelled(module_server, machine):
    log = machine(module_server.url, journal=None)

    async def turn():
        async with (
            await log.aagent("tasks", initial={"n": 0}, exclusive=True) as agent,
            agent.mutate() as state,
        ):
            state["n"] += 1

    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(2))
        first = await log.aagent("tasks", initial={"n": 0}, exclusive=True)
        tasks = [asyncio.create_task(turn()) for _ in range(20)]
        await asyncio.sleep(0.2)
        for task in tasks[::4]:
            task.cancel()
        await first.aclose()
        await asyncio.gather(*tasks, return_exceptions=True)

    asyncio.run(main())
    assert log.agent("tasks", exclusive=Lease(wait_seconds=5)).state == {"n": 15}


def test_the_longest_wait_is_served_first(module_server):
    http, order = module_server.http, []

    def wait(holder, waited):
        assert http.ask(TakeLease(agent="line", holder=holder, wait_seconds=5, waited_seconds=waited))[
            "granted"
        ]
        order.append(holder)
        http.ask(ReleaseLease(agent="line", holder=holder))

    http.ask(TakeLease(agent="line", holder="holder-0"))
    threads = [threading.Thread(target=wait, args=(f"holder-{n}", 100 * n)) for n in (1, 3, 2)]
    for thread in threads:
        thread.start()
    time.sleep(1)
    http.ask(ReleaseLease(agent="line", holder="holder-0"))
    for thread in threads:
        thread.join()
    assert order == ["holder-3", "holder-2", "holder-1"]


def test_a_repeat_after_a_lost_answer_is_told_the_truth_even_once_the_lease_is_gone(module_server):
    http, chain = module_server.http, Chain("repeated", {}, writer="holder-1").add({"n": 1})
    first, second = (PostLeasedRecord(body=join_batch([each])) for each in chain.messages)
    http.ask(TakeLease(agent="repeated", holder="holder-1"))
    http.ask(first)
    http.ask(ReleaseLease(agent="repeated", holder="holder-1"))
    assert http.ask(first)["accepted"] == 1
    with pytest.raises(statelog.LeaseLost):
        http.ask(second)


def test_a_lease_outlives_a_restart_and_an_outage_closes_the_writer(server, machine):
    log = machine(server.url, delivery_timeout_seconds=0.3)
    kept, doubtful = (log.agent(name, initial={}, exclusive=Lease(60)) for name in ("kept", "doubtful-id"))
    server.kill()
    with pytest.raises(statelog.NotDelivered, match="may or may not"):
        doubtful.record({"n": 1})
    with pytest.raises(statelog.Closed):
        doubtful.record({"n": 2})
    with pytest.raises(statelog.Unavailable):
        machine(server.url, resume_timeout_seconds=0.1).agent("new", initial={}, exclusive=True)
    server.start()
    with pytest.raises(statelog.AgentBusy):
        machine(server.url).agent("kept", exclusive=AT_ONCE)
    with pytest.raises(statelog.Conflict, match="open as exclusive"):
        server.http.request("POST", "/v1/mutations", json={"agent": "kept", "state": {"n": 0}})
    assert kept.record({"n": 1}) == 1
    assert log.flush(60) and statelog.History(server.url).state("doubtful-id") == {}
    statelog.History(server.url).erase(["doubtful-id"])
    assert files_holding(server.data, "doubtful-id") == []
    with pytest.raises(statelog.AgentErased):
        log.agent("doubtful-id", initial={}, exclusive=AT_ONCE)


def test_the_child_of_a_fork_neither_writes_under_a_lease_nor_gives_it_back(module_server, machine):
    log = machine(module_server.url, journal=None)
    agent = log.agent("parent", initial={}, exclusive=True)
    if (pid := os.fork()) == 0:
        try:
            with pytest.raises(statelog.Closed):
                agent.record({"by": "child"})
            log.agent("child", initial={}).record({"n": 1})
            log.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == 0
    agent.record({"by": "parent"})
    assert_one_line(module_server, "child", {"n": 1})


def test_without_a_journal_a_call_returns_once_it_is_delivered(module_server, machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    with statelog.Log(module_server.url, journal=None) as log:
        agent = log.agent("diskless", initial={"n": 0})
        agent.record({"n": 1})
        assert statelog.History(module_server.url).state("diskless") == {"n": 1}
    with statelog.Log(module_server.url, journal=None) as log:
        (agent := log.agent("diskless")).undo()
        assert (agent.version, agent.state, log.durability) == (2, {"n": 0}, "delivered")
    assert list(tmp_path.iterdir()) == []


def test_without_a_journal_an_absent_server_is_an_error_and_never_a_fresh_start(caplog):
    with statelog.Log(f"http://127.0.0.1:{free_port()}", journal=None, delivery_timeout_seconds=0.2) as log:
        with pytest.raises(statelog.Unavailable, match="did not answer"):
            log.agent("a", initial={})
        with pytest.raises(statelog.NotDelivered):
            log.agent("a", initial={}, resume="never")
    assert eventually(lambda: "lost with a Log that has no journal" in caplog.text)


def test_what_cannot_work_is_refused(log, module_server, machine):
    for attempt, words in [
        (lambda: statelog.Log(journal=None), "needs a url or kafka"),
        (lambda: statelog.Log(module_server.url, journal=None, durability="fsync"), "no disk"),
        (lambda: log.agent("a", initial={}, exclusive=True), "server's URL"),
        (lambda: log.agent("a", initial={}, exclusive="yes"), "True, False or"),
        (lambda: log.agent("a", initial={}).renew_lease(), "no lease"),
        (lambda: Lease(0), "lasts from"),
    ]:
        with pytest.raises(statelog.InvalidInput, match=words):
            attempt()
    (online := machine(module_server.url)).agent("plain", initial={})
    with pytest.raises(statelog.AgentBusy, match="without exclusive="):
        online.agent("plain", exclusive=True)
    with pytest.raises(statelog.UnknownAgent):
        online.agent("absent", exclusive=True)
    for name in ("plain", "absent"):
        assert module_server.http.ask(TakeLease(agent=name, holder="holder-1"))["granted"]
