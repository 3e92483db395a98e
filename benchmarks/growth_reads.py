"""Each public call of History at one size and at ten times that size: python -m benchmarks.growth_reads

Arguments: the smaller size (200), and the names of the shapes to run (all). A shape is one way in which
a log can be large. Each size of each shape gets an embedded server of its own. A call's cost is the CPU
time of the server and the client together, and the least of three runs unless it changes the log.
A ratio near 10 is linear, and one near 100 quadratic. Fixed costs pull every ratio down.
"""

import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import psutil

from statelog import History
from statelog_schemas.api.causality import GetGraph
from statelog_schemas.record import RecordCause
from tests.support import talk
from tests.support.chains import Chain
from tests.support.programs import eventually
from tests.support.server import Server

SINCE = "2023-11-14"
CALL = RecordCause("tool_call", "check", "call_1")
CHANGES_THE_LOG = {"seal", "resolve", "expire", "erase"}
BATCH_RECORDS = 5000
# A ratio above this is marked.
LINEAR_MAX = 15


def one_agent(history, folder, agent, path):
    return {
        "state": lambda: history.state(agent),
        "state before a change": lambda: history.state(agent, before_change="/done"),
        "diff": lambda: history.diff(agent, 0),
        "log": lambda: list(history.log(agent)),
        "blame": lambda: history.blame(agent, path),
        "annotate": lambda: history.annotate(agent),
        "bisect": lambda: history.bisect(agent, "state.done"),
        "follow": lambda: list(history.follow(agent, 0)),
        "fleet.held with *": lambda: history.fleet.held("/items/*/status", "done"),
        "fleet.durations with *": lambda: history.fleet.durations("/items/*/status"),
        "seal": history.seal,
        "verify": lambda: history.verify(agent),
        "export": lambda: history.export(agent, folder / "export"),
    }


def long(size, history, folder):
    """One agent of 10 x size versions, each of which adds an item to a list."""
    chain = Chain("a", {"items": [], "done": False})
    for number in range(10 * size):
        state = chain.head.state
        chain.add_logged(state | {"items": [*state["items"], {"status": "new", "n": number}]})
    chain.add_logged(chain.head.state | {"done": True}, kind="end")
    calls = one_agent(history, folder, "a", "/items/0")
    # Each state that follow() yields is a whole copy, so its answer is itself quadratic here.
    del calls["follow"]
    return [chain], calls | {"expire": lambda: history.expire("now")}


def wide(size, history, folder):
    """A list of 10 x size items, of which one record changes every second."""
    items = [{"status": "new", "n": number} for number in range(10 * size)]
    chain = Chain("a", {"items": items, "done": False})
    items = [item | {"status": "done"} if item["n"] % 2 else item for item in chain.head.state["items"]]
    chain.add_logged({"items": items, "done": True}, kind="end")
    return [chain], one_agent(history, folder, "a", "/items/1")


def many(size, history, folder):
    """10 x size agents of three records. One in a hundred has diverged, and so has an alert."""
    chains = [
        Chain(f"agent-{number}", {"status": "new"}, tags={"team": "a"})
        .add({"status": "busy"}, cause=CALL)
        .add({"status": "done"})
        for number in range(10 * size)
    ]
    chains += [chain.branch(1).add({"status": "lost"}) for chain in chains[: size // 10]]
    fleet, seals = history.fleet, []
    return chains, {
        "agents": history.agents,
        "alerts": history.alerts,
        "records": lambda: list(history.records()),
        "sql": lambda: history.sql("SELECT agent_id, count() FROM changes GROUP BY 1"),
        "sql_bytes": lambda: history.sql_bytes("SELECT * FROM changes", "csv"),
        "schema, cookbook, status, sync": lambda: (
            history.schema(),
            history.cookbook(),
            history.status(),
            history.sync(),
        ),
        "tail, tail_alerts": lambda: (history.tail(), history.tail_alerts()),
        "fleet.rate": lambda: fleet.rate(SINCE),
        "fleet.top_mutators": lambda: fleet.top_mutators(SINCE),
        "fleet.hot_paths": lambda: fleet.hot_paths(SINCE),
        "fleet.delta_sizes": lambda: fleet.delta_sizes(SINCE),
        "fleet.quiet": fleet.quiet,
        "fleet.held": lambda: fleet.held("/status", "busy", limit=10**6),
        "fleet.durations": lambda: fleet.durations("/status"),
        "fleet.changed": lambda: fleet.changed(cause=CALL.id),
        "seal": lambda: seals.append(history.seal()),
        "latest_seal, public_key, seal_extends": lambda: history.seal_extends(
            seals[0], history.latest_seal(), key=history.public_key()
        ),
        "verify": history.verify,
        "export": lambda: history.export(f"agent-{size}", folder / "export"),
        "erase": lambda: history.erase(tags={"team": "a"}),
    }


def talking(shape):
    def build(size, history, folder):
        chains, end = shape("talk", size)
        names = [chain.common["agent_id"] for chain in chains]
        start = (names[0], 1)
        return chains, {
            "why": lambda: history.why(*end, limit=5000),
            "why, default limit": lambda: history.why(*end),
            "impact": lambda: history.impact(*start, limit=5000),
            "graph": lambda: history.ask(GetGraph(agent=end.agent_id, limit=5000)),
            "happened_before": lambda: history.happened_before(start, end),
            "snapshot": lambda: history.snapshot(names[: max(2, size // 3)], at=tuple(end)),
            "verify": history.verify,
        }

    return build


def shared(size, history, folder):
    """Two replicas that never merge make `size` writes each. Only their last ones overlap."""
    chains = []
    for name in ("east", "west"):
        chain = Chain(name, {"doc": {"east": 0, "west": 0, "both": ""}})
        chain.add_logged(chain.head.state, resources={"doc": "/doc"})
        for change in [*({name: number + 1} for number in range(size)), {"both": name}]:
            chain.add_logged({"doc": chain.head.state["doc"] | change})
        chains.append(chain)
    return chains, {"conflicts": lambda: history.conflicts("doc")}


def diverged(size, history, folder):
    """Two writers went on from version 0, for 10 x size versions each."""
    main = Chain("a", {"n": 0})
    rival = main.branch(0)
    for number in range(1, 10 * size):
        main.add_logged({"n": number})
        rival.add_logged({"n": -number})
    return [main, rival], {
        "state": lambda: history.state("a"),
        "log": lambda: list(history.log("a")),
        "follow": lambda: list(islice(history.follow("a", 0), 10 * size)),
        "seal": history.seal,
        "verify": lambda: history.verify("a"),
        "resolve": lambda: history.resolve("a", merge=True),
    }


SHAPES = {
    "long": long,
    "wide": wide,
    "many": many,
    "rally": talking(talk.rally),
    "fan": talking(talk.fan),
    # In a relay each agent's clock names all before it, so the log itself grows with the square.
    "relay": lambda size, *others: talking(talk.relay)(size // 3, *others),
    "shared": shared,
    "diverged": diverged,
}


def cpu_seconds(server):
    process = psutil.Process(server.process.pid)
    return time.process_time() + sum(sum(each.cpu_times()[:4]) for each in [process, *server.children()])


def costs(shape, size):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (rules := folder / "rules.yml").write_text("rules: []\n")
        with Server(folder, "--rules", rules, "--seal-every", "0s", quiet=True) as server:
            history = History(server.url)
            chains, calls = shape(size, history, folder)
            messages = [message for chain in chains for message in chain.messages]
            for start in range(0, len(messages), BATCH_RECORDS):
                server.send(messages[start : start + BATCH_RECORDS])
            eventually(lambda: not history.status()["parts"]["worker"]["lag"], timeout=600)
            found = {}
            for name, call in calls.items():
                runs = []
                while not runs or (len(runs) < 3 and name not in CHANGES_THE_LOG and sum(runs) < 3):
                    before = cpu_seconds(server)
                    call()
                    runs.append(cpu_seconds(server) - before)
                found[name] = min(runs)
            return found


def main(size="200", *names):
    for name in names or SHAPES:
        small, large = (costs(SHAPES[name], each) for each in (int(size), 10 * int(size)))
        print(name)
        for call, cost in small.items():
            ratio = large[call] / cost
            mark = "  more than linear" if ratio > LINEAR_MAX else ""
            print(
                f"  {call:<38}{1000 * cost:8,.0f} ms{1000 * large[call]:9,.0f} ms{ratio:7.1f} x{mark}",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
