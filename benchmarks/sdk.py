"""What the SDK costs an agent: python -m benchmarks.sdk [LARGE_STATE.json]

The floor is the least that a durable mutation takes: Avro-encoding one such record, hashing it and
inserting it into SQLite in WAL mode. Rounds of all contenders alternate, and each figure is the median
of its rounds, in CPU time. Anchors fall where they fall, so a last line gives the mean of a run long
enough to hold those of the large state.
"""

import hashlib
import io
import json
import sqlite3
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path
from statistics import median

import fastavro
import jsonpatch

import statelog
from statelog_schemas.record import MUTATION
from tests.support.shared import data

ROUNDS = 15
CALLS = 1_000
IMPORT = "import time; t = time.process_time(); import statelog; print(time.process_time() - t)"


def cpu_seconds(action, calls):
    started = time.process_time()
    for _ in range(calls):
        action()
    return (time.process_time() - started) / calls


def rounds(contenders, repeats):
    """For each name, the seconds for one call in each round."""
    found = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, (action, calls) in contenders.items():
            found[name].append(cpu_seconds(action, calls))
    return found


def floor(folder, message):
    fields, schema = MUTATION.read(message), MUTATION.schema
    database = sqlite3.connect(folder / "floor.db", isolation_level=None)
    database.executescript(
        "PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL;"
        "CREATE TABLE records (seq INTEGER PRIMARY KEY, hash BLOB, message BLOB)"
    )

    def write():
        buffer = io.BytesIO()
        fastavro.schemaless_writer(buffer, schema, fields)
        body = buffer.getvalue()
        database.execute("INSERT INTO records VALUES (NULL, ?, ?)", (hashlib.sha256(body).digest(), body))

    return write


def mutating(agent, *path):
    """Set one value, at the end of a path of keys."""
    *parents, key = path
    numbers = count(1)

    def mutate():
        with agent.mutate("step") as state:
            for parent in parents:
                state = state[parent]
            state[key] = next(numbers)

    return mutate


def report(name, seconds, ratio=""):
    print(f"{name:<48}{seconds * 1e6:>12,.0f} µs   {ratio}")


def mutations(log, folder, large):
    order = next(iter(large["orders"]))
    small = {"step": 0, "orders": {order: large["orders"][order]}}
    small["notes"] = "x" * max(0, 1000 - len(json.dumps(small, separators=(",", ":"))))
    contenders = {}
    for size, state in (("1 KB", small), ("large", {"step": 0, **large})):
        for depth, path in (("top", ["step"]), ("nested", ["orders", order, "status"])):
            agent = log.agent(f"{size} {depth}", type="shop", initial=state)
            contenders[size, depth] = mutating(agent, *path), CALLS
    contenders["1 KB", "top"][0]()
    contenders["1 KB", "top"][0]()
    contenders["floor"] = floor(folder, log._delivery.journal.message("1 KB top", 2)), CALLS
    found = rounds(contenders, ROUNDS)
    typical = {name: median(seconds) for name, seconds in found.items()}
    report("floor", typical["floor"])
    for depth in ("top", "nested"):
        on_small, on_large = typical["1 KB", depth], typical["large", depth]
        report(f"mutate(), {depth} key, 1 KB", on_small, f"{on_small / typical['floor']:.2f} x the floor")
        report(f"mutate(), {depth} key, large", on_large, f"{on_large / on_small:.2f} x the 1 KB state")
    on_small, on_large = (sum(found[size, "nested"]) / ROUNDS for size in ("1 KB", "large"))
    report("the same, mean with anchors", on_large, f"{on_large / on_small:.2f} x the 1 KB state")


def whole_documents(log, large):
    agent = log.agent("whole", initial=large)
    before = json.loads(json.dumps(large))
    order = list(large["orders"].values())[len(large["orders"]) // 2]
    numbers = count(1)

    def record():
        order["status"] = f"status {next(numbers)}"
        agent.record(large)

    found = rounds({"record": (record, 20), "peer": (lambda: jsonpatch.make_patch(before, large), 1)}, 7)
    ours, theirs = median(found["record"]), median(found["peer"])
    report("jsonpatch.make_patch, one change, large", theirs)
    report("record(), one change, large", ours, f"{theirs / ours:.1f} x faster")


def main():
    path = Path(sys.argv[1]) if sys.argv[1:] else data("large_state.json")
    large = json.loads(path.read_bytes())
    with tempfile.TemporaryDirectory() as folder, statelog.Log(journal=folder) as log:
        mutations(log, Path(folder), large)
        whole_documents(log, large)
    imports = [float(subprocess.check_output([sys.executable, "-E", "-c", IMPORT])) for _ in range(7)]
    report("import statelog", median(imports))


if __name__ == "__main__":
    main()
