"""The CPU time that each adapter adds to a step: python -m benchmarks.adapters

A scripted model calls a tool 50 times in one run, and the tool answers with 1 KB of the recorded runs' text.
A step is one model call or one tool call. The graphs that only chat take 200 steps of one such message.
Each figure is the difference between medians of alternating rounds. It includes the SDK's shipper, which
sends to a server whose own time is not counted.
"""

import gc
import itertools
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import MessagesState

import statelog
from benchmarks import langgraph as chats
from benchmarks.loads import pages, read
from statelog.integrations.langgraph import LoggedSaver, logged
from tests.support.frameworks import FRAMEWORKS, Say, Use, driver
from tests.support.server import Server

CALLS, ROUNDS = 50, 9
names = (f"run-{number}" for number in itertools.count())


def tool_loop(framework):
    def prepare(log):
        replies = [*(Use(("read", {"page": page})) for page in range(CALLS)), Say("Done.")]
        agent = driver(framework, log, next(names), replies, tools=[read])
        return lambda: agent.say("Read it all.")

    return prepare, 2 * CALLS + 1


def chat(schema, saver_only):
    def prepare(log):
        def run():
            with SqliteSaver.from_conn_string(":memory:") as saver:
                wrapped = LoggedSaver(saver, log) if log and saver_only else saver
                graph = chats.builder_for(pages(), schema).compile(checkpointer=wrapped)
                graph = logged(graph, log) if log and not saver_only else graph
                graph.invoke(
                    {"messages": []}, {"configurable": {"thread_id": next(names)}, "recursion_limit": 999}
                )

        return run

    return prepare, chats.STEPS


CASES = {name: tool_loop(name) for name in FRAMEWORKS} | {
    f"{way}, {channel}": chat(schema, way == "LoggedSaver")
    for way in ("logged()", "LoggedSaver")
    for channel, schema in (("a chat", MessagesState), ("a chat on a DeltaChannel", chats.DeltaState))
}


def cpu_seconds(run, log):
    gc.collect()
    began = time.process_time()
    run()
    log.flush()
    return time.process_time() - began


def main(folder):
    with Server(folder, quiet=True) as server, statelog.Log(server.url, journal=folder / "journal") as log:
        for name, (prepare, steps) in CASES.items():
            if sys.argv[1:] and sys.argv[1] not in name:
                continue
            rounds = [[cpu_seconds(prepare(each), log) for each in (None, log)] for _ in range(ROUNDS)]
            plain, added = (1000 * median(each) / steps for each in zip(*rounds, strict=True))
            print(f"{name:<40}{plain:5.2f} ms a step, {added - plain:+.2f} ms logged: {added / plain:.2f} x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
