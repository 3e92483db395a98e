"""How the cost of each SDK call grows: python -m benchmarks.growth_sdk [WORD ...]

Each case is set up at one size and at ten times that size, and the CPU time of its call is taken, as the
least of a few fresh runs. A ratio near 10 is linear, one near 1 does not depend on the size, and one near
100 is quadratic. Words choose the cases whose names hold them. The server's own time is not counted.
"""

import gc
import sys
import tempfile
import time
from contextlib import suppress
from contextvars import copy_context
from itertools import count
from pathlib import Path

from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver

import statelog
from statelog.integrations.langgraph import LoggedSaver
from tests.support.server import Server

RUNS = 3
# A case is not run again once it has taken this long.
REPEAT_SECONDS_MAX = 1.0
RATIO_MAX = 20

CASES = []
names = (f"agent-{number}" for number in count())


def case(name, size, served=False):
    """The function takes a Log and a size, and returns the call to measure."""
    return lambda prepare: CASES.append((name, size, served, prepare))


def start(log, state, **options):
    return log.agent(next(names), initial=state, resume="never", **options)


def items(size, version=0):
    """Every second item depends on `version`."""
    return [{"id": number, "score": version * (number % 2)} for number in range(size)]


def with_history(log, size, appending=False):
    agent = start(log, {"first": 0, "n": 0, "items": []})
    with agent.mutate() as state:
        state["first"] = 1
        state["items"].append("first")
    agent.checkpoint("early")
    for number in range(size):
        with agent.mutate() as state:
            state["n"] = number + 1
            if appending:
                state["items"].append(number)
    return agent


def repeated(call, times):
    return lambda: [call(number) for number in range(times)]


@case("mutate: every second item of a list", 1_000)
def _(log, size):
    agent = start(log, {"items": items(size)})

    def call():
        with agent.mutate() as state:
            for item in state["items"][1::2]:
                item["score"] = 1

    return call


@case("mutate: 100 appends to a long list", 1_000)
def _(log, size):
    agent = start(log, {"items": items(size)})

    def call(number):
        with agent.mutate() as state:
            state["items"].append(number)

    return repeated(call, 100)


@case("mutate: every key of a dict", 1_000)
def _(log, size):
    agent = start(log, {str(number): 0 for number in range(size)})

    def call():
        with agent.mutate() as state:
            for key in state:
                state[key] = 1

    return call


@case("mutate: every value under integer keys", 1_000)
def _(log, size):
    agent = start(log, {number: (number, []) for number in range(size)})

    def call():
        with agent.mutate() as state:
            for key in state:
                state[key][1].append(1)

    return call


@case("mutate: every key removed and put back", 1_000)
def _(log, size):
    agent = start(log, {str(number): 0 for number in range(size)})

    def call():
        with agent.mutate() as state:
            for key in list(state):
                state[key] = state.pop(key)

    return call


@case("mutate: half of a set", 1_000)
def _(log, size):
    agent = start(log, {"seen": set(range(0, 2 * size, 2))})

    def call():
        with agent.mutate() as state:
            state["seen"] |= set(range(1, 2 * size, 4))

    return call


@case("mutate: a list, with a change under the block", 1_000)
def _(log, size):
    agent = start(log, {"items": items(size)})

    def call():
        with agent.mutate() as state:
            state["items"].append("ours")
            agent.record({"items": items(size, 1)})

    return call


for what, changed in {
    "every second item changed": lambda size: items(size, 1),
    "every second item removed": lambda size: items(size)[::2],
    "a list reversed": lambda size: items(size)[::-1],
    "a secret in every item": lambda size: [{**item, "password": "hunter2"} for item in items(size)],
}.items():

    @case(f"record: {what}", 1_000)
    def _(log, size, changed=changed):
        agent, after = start(log, {"items": items(size)}), {"items": changed(size)}
        return lambda: agent.record(after)


@case("record: 100 after a long history", 1_000)
def _(log, size):
    agent = with_history(log, size)
    return repeated(lambda number: agent.record({"n": -number}), 100)


@case("diff: every second item changed", 1_000)
def _(_log, size):
    before, after = items(size), items(size, 1)
    return lambda: statelog.diff(before, after)


@case("apply: a step for every second item", 1_000)
def _(_log, size):
    before, patch = items(size), statelog.diff(items(size), items(size, 1))
    return lambda: statelog.apply(before, patch)


@case("undo and redo: a wide change", 1_000)
def _(log, size):
    agent = start(log, items(size))
    agent.record(items(size, 1))
    return lambda: (agent.undo(), agent.redo())


@case("undo and redo: each version in turn", 100)
def _(log, size):
    agent = with_history(log, size)
    return lambda: [step() for step in (agent.undo, agent.redo) for _ in range(size)]


@case("undo(version=1): versions", 10_000)
def _(log, size):
    agent = with_history(log, size)
    return lambda: agent.undo(1)


@case("undo(version=1): versions that append", 1_000)
def _(log, size):
    agent = with_history(log, size, appending=True)
    return lambda: agent.undo(1)


@case("undo(version=1): versions on the server", 1_000, served=True)
def _(log, size):
    agent = with_history(log, size)
    assert log.flush(300)
    return lambda: agent.undo(1)


@case("rollback and fork: by version, checkpoint and time", 1_000)
def _(log, size):
    agent = with_history(log, size)
    points = [{"version": size // 2}, {"checkpoint": "early"}, {"at": "20ms ago"}]
    return lambda: [(agent.fork(next(names), **point), agent.rollback(**point)) for point in points]


@case("rollback and fork: items", 1_000)
def _(log, size):
    agent = start(log, items(size))
    agent.record(items(size, 1))
    return lambda: (agent.fork(next(names), 0), agent.rollback(0))


@case("spawn and end: children", 100)
def _(log, size):
    agent = start(log, {})
    return repeated(lambda _: agent.spawn(next(names), initial={}).end(), size)


for where in ("journal", "server"):

    @case(f"resume: versions, from the {where}", 1_000, served=where == "server")
    def _(log, size):
        (agent := with_history(log, size)).close()
        log.flush(300)
        return repeated(lambda _: log.agent(agent.id).close(), 5)


@case("resume: among other open agents", 300)
def _(log, size):
    agents = [start(log, {}) for _ in range(size)]
    return repeated(lambda number: (agents[number].close(), log.agent(agents[number].id)), 100)


@case("transaction: its own changes taken back", 300)
def _(log, size):
    agent = start(log, {"n": 0})

    def call():
        with suppress(OSError), agent.transaction():
            repeated(lambda number: agent.record({"n": number}), size)()
            raise OSError

    return call


@case("transaction: its rollback, after others appended", 300)
def _(log, size):
    agent, outside = start(log, {"items": []}), copy_context()

    def append(item):
        with agent.mutate() as state:
            state["items"].append({"id": item})

    # Only the rollback is measured.
    (transaction := agent.transaction()).__enter__()
    append("failed")
    repeated(lambda number: outside.run(append, number), size)()
    return lambda: transaction.__exit__(OSError, OSError(), None)


@case("send and receive: messages between two", 300)
def _(log, size):
    one, other = start(log, {}), start(log, {})
    return repeated(lambda _: one.receive(other.send()), size)


def replicas(log, writes):
    resource, agents = next(names), [start(log, {"board": {}}) for _ in range(2)]
    shared = [agent.share(resource, "/board") for agent in agents]
    for number in range(writes):
        with agents[0].mutate() as state:
            state["board"][str(number % 50)] = number
    return agents, shared


@case("deltas and merge: writes", 300)
def _(log, size):
    _, (one, other) = replicas(log, size)
    return lambda: other.merge(one.deltas(other.seen))


@case("merge: 10 more after many writes", 300)
def _(log, size):
    (agent, _), (one, other) = replicas(log, size)
    other.merge(one.deltas(other.seen))
    return repeated(lambda n: (agent.record({"board": {"0": n}}), other.merge(one.deltas(other.seen))), 10)


@case("share: after a resume", 300)
def _(log, size):
    (agent, _), (one, _) = replicas(log, size)
    agent.close()
    return lambda: log.agent(agent.id).share(one.resource, "/board").seen


@case("catch_up: writes", 300, served=True)
def _(log, size):
    _, (_, other) = replicas(log, size)
    assert log.flush(300)
    return other.catch_up


@case("record and flush: records", 500, served=True)
def _(log, size):
    return lambda: (with_history(log, size), log.flush(300))


@case("flush and status: 100 each, among agents", 100, served=True)
def _(log, size):
    repeated(lambda _: start(log, {}), size)()
    assert log.flush(300)
    return repeated(lambda _: (log.flush(), log.status()), 100)


@case("ship: agents compared with the server", 100, served=True)
def _(log, size):
    repeated(lambda _: start(log, {}).end(), size)()
    assert log.flush(300)
    return log.ship


@case("status: 100, with records pending", 1_000)
def _(log, size):
    with_history(log, size)
    return repeated(lambda _: log.status(), 100)


class Forgetful(InMemorySaver):
    """Saves nothing, so that only the logging is measured."""

    def put(self, config, checkpoint, *_):
        return {"configurable": {**config["configurable"], "checkpoint_id": checkpoint["id"]}}


@case("LoggedSaver: 10 steps of a long chat", 100)
def _(log, size):
    saver, config = LoggedSaver(Forgetful(), log), {"configurable": {"thread_id": next(names)}}
    messages = [AIMessage(f"Message {number}. " * 20, id=str(number)) for number in range(size + 11)]

    def step(number):
        checkpoint = {**empty_checkpoint(), "channel_values": {"messages": messages[: size + 1 + number]}}
        config.update(saver.put(config, checkpoint, {"source": "loop"}, {}))

    step(-1)
    return repeated(step, 10)


def cpu_seconds(prepare, size, url):
    found, started = [], time.process_time()
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as folder, statelog.Log(url, journal=folder) as log:
            call = prepare(log, size)
            gc.collect()
            began = time.process_time()
            call()
            found.append(time.process_time() - began)
        if time.process_time() - started > REPEAT_SECONDS_MAX:
            break
    return min(found)


def main():
    # The cases' few objects should not pay for collections that walk all of LangGraph's.
    gc.freeze()
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder), quiet=True) as server:
        print(f"{'':<54}{'size':>8}{'ms':>10}{'ms at 10 x':>12}{'ratio':>7}")
        for name, size, served, prepare in CASES:
            if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
                small, large = (
                    cpu_seconds(prepare, each, server.url if served else None) for each in (size, 10 * size)
                )
                mark = "  grows too fast" if large > RATIO_MAX * small else ""
                print(
                    f"{name:<54}{size:>8,}{small * 1e3:>10.1f}{large * 1e3:>12.1f}{large / small:>7.1f}{mark}"
                )


if __name__ == "__main__":
    main()
