"""A task may be cancelled at any await. Nothing of it is written afterwards, and no thread stays behind."""

import asyncio
import contextlib
import socket
import threading

import pytest

import statelog
from tests.support.journals import replayed
from tests.support.programs import eventually, free_port


class Gate:
    """A validate hook that holds a commit on its thread until it is let go."""

    def __init__(self):
        self.reached, self.opened = threading.Event(), threading.Event()

    def __call__(self, state):
        if state["n"] == "held":
            self.reached.set()
            assert self.opened.wait(60)


def down(tmp_path, **options):
    return statelog.Log(
        f"http://127.0.0.1:{free_port()}", journal=tmp_path, close_timeout_seconds=0, **options
    )


async def cancelled(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def set_n(agent, value):
    async with agent.mutate() as state:
        state["n"] = value


@pytest.mark.parametrize("form", ["with", "async with"])
def test_a_change_never_outlives_its_cancelled_transaction(tmp_path, form):
    async def work(agent):
        async with contextlib.AsyncExitStack() as stack:
            if form == "with":
                stack.enter_context(agent.transaction())
            else:
                await stack.enter_async_context(agent.transaction())
            await set_n(agent, 1)
            await set_n(agent, 2)

    async def cancel_after(agent, steps):
        task = asyncio.create_task(work(agent))
        for _ in range(steps):
            await asyncio.sleep(0.0001 if steps % 2 else 0)
        # Some frameworks repeat a cancellation until the task has ended.
        while task.cancel():
            await asyncio.sleep(0)
        return task.cancelled()

    outcomes = set()
    with statelog.Log(journal=tmp_path, durability="fsync") as log:
        for steps in [*range(40), *range(41, 100_000, 1000)]:
            agent = log.agent(f"a{steps}", initial={"n": 0})
            # run() returns once its threads have ended, so any late write is in by then.
            outcomes.add(was_cancelled := asyncio.run(cancel_after(agent, steps)))
            assert agent.state == replayed(log, agent.id)[-1] == {"n": 0 if was_cancelled else 2}
            if steps > 40 and not was_cancelled:
                break
    assert outcomes == {True, False}


def test_a_block_cancelled_before_its_write_is_not_logged(tmp_path):
    async def main(agent):
        task = asyncio.create_task(set_n(agent, "held"))
        await asyncio.to_thread(gate.reached.wait)
        await cancelled(task)
        gate.opened.set()

    with statelog.Log(journal=tmp_path, durability="fsync") as log:
        agent = log.agent("a", initial={"n": 0}, validate=(gate := Gate()))
        asyncio.run(main(agent))
        assert replayed(log, "a") == [{"n": 0}]
        assert agent.record({"n": 1}) == 1


def test_a_block_that_is_still_open_when_its_transaction_fails_is_refused(log):
    async def straggler(agent, go):
        async with agent.mutate() as state:
            state["late"] = True
            await go.wait()

    async def main(agent):
        go = asyncio.Event()
        with pytest.raises(OSError):
            async with agent.transaction():
                task = asyncio.create_task(straggler(agent, go))
                await asyncio.sleep(0)
                raise OSError
        go.set()
        with pytest.raises(statelog.Conflict, match="transaction that has since failed"):
            await task

    asyncio.run(main(log.agent("a", initial={})))
    assert replayed(log, "a") == [{}]


def test_waiting_for_room_ends_with_the_task_and_the_rollback_still_fits(tmp_path):
    async def fill(agent):
        async with agent.transaction():
            for number in range(1000):
                await set_n(agent, f"{number:04}" * 1000)

    async def main(agent):
        task, version = asyncio.create_task(fill(agent)), -1
        while agent.version < 2 or version != agent.version:
            version = agent.version
            await asyncio.sleep(0.3)
        await cancelled(task)

    with down(tmp_path, when_full="block", journal_bytes_max=200_000) as log:
        agent = log.agent("a", initial={"n": 0})
        asyncio.run(main(agent))
        assert agent.state == replayed(log, "a")[-1] == {"n": 0}


@pytest.mark.timeout(120)
def test_waiting_for_delivery_ends_with_the_task(tmp_path):
    async def work(agent):
        async with agent.transaction():
            await set_n(agent, 1)

    async def main(log):
        agent = await log.aagent("a")
        tasks = [asyncio.create_task(each) for each in (work(agent), log.aflush(None))]
        await asyncio.to_thread(eventually, lambda: agent.version == 2)
        for task in tasks:
            await cancelled(task)

    with statelog.Log(journal=tmp_path) as log:
        log.agent("a", initial={}).record({"n": 0})
    with down(tmp_path, durability="delivered", delivery_timeout_seconds=0) as log:
        with pytest.raises(statelog.NotDelivered):
            log.agent("a")
        object.__setattr__(log._delivery.options, "delivery_timeout_seconds", 3600)
        asyncio.run(main(log))
        assert [state.get("n") for state in replayed(log, "a")] == [None, 0, 1, 0]


def test_a_cancelled_aagent_starts_nothing(tmp_path):
    async def main(log, silent):
        task = asyncio.create_task(log.aagent("a", initial={"by": "cancelled"}))
        asked, _ = await asyncio.to_thread(silent.accept)
        await cancelled(task)
        asked.close()
        silent.close()

    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with statelog.Log(url, journal=tmp_path) as log:
            asyncio.run(main(log, silent))
            with statelog.Log(journal=tmp_path) as other:
                assert other.agent("a", initial={"by": "other"}).state == {"by": "other"}


@pytest.mark.timeout(120)
def test_an_aagent_cancelled_while_it_awaits_delivery_leaves_the_agent_closed(tmp_path):
    async def main(log):
        task = asyncio.create_task(log.aagent("a", initial={}))
        await asyncio.to_thread(eventually, lambda: log.status().open_agents)
        await cancelled(task)

    with down(tmp_path, durability="delivered", delivery_timeout_seconds=3600) as log:
        asyncio.run(main(log))
        with statelog.Log(journal=tmp_path) as other:
            assert other.agent("a").version == 0
