"""What a search costs, beside a plain scan in SQL: python -m benchmarks.search [RECORDS] [FOLDER]

The real runs go through the writer once. The rest of the log is copies of them made in SQL, under other ids
and hashes. A copy's id begins with its number, so like records do not lie side by side and compress unduly.
A second log, a fifth as long, has agents that stream the same text six characters at a time.
A FOLDER keeps the stores, to skip the loading next time.
"""

import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from benchmarks.reading import settle, timed
from statelog_history.queries.search import SearchFilter, search
from statelog_history.queries.word_index import WordIndexer
from statelog_history.reader import Reader
from statelog_sinks.clickhouse.engine import SETTINGS
from statelog_sinks.clickhouse.store import Store
from tests.support import shared
from tests.support.chains import Chain
from tests.support.runs import chain_of
from tests.support.stores import put

COPIED_PER_INSERT = 100_000
STREAMING_AGENTS, PIECES, PIECE_LENGTH = 20, 500, 6
RARE = {"a rare word": "Quetzalcoatl", "an address": "kim@example.com", "a Cyrillic word": "Пётр"}
OTHER = {"a word that is nowhere": "xylophonist", "a common word": "error", "a phrase": "has been cancelled"}

COPIES = """INSERT INTO records SELECT * EXCEPT number REPLACE (
    leftPad(toString(number), 4, '0') || '/' || r.agent_id AS agent_id,
    SHA256(r.prev_hash || toString(number)) AS prev_hash, SHA256(r.hash || toString(number)) AS hash)
FROM (SELECT * FROM records WHERE agent_id IN %(written)s) AS r, numbers(%(first)s, %(count)s) AS n"""
# It reads no anchor, names no field, and misses streamed text.
PLAIN_SCAN = """SELECT agent_id, version FROM records
WHERE arrayExists(new -> positionCaseInsensitive(new, %(text)s) > 0, ops.new)
    OR positionCaseInsensitive(cause_input, %(text)s) > 0
SETTINGS use_query_condition_cache = 0"""


def count(store, what="count()"):
    return store.engine.rows(f"SELECT {what} FROM records")[0][0]


def measure(name, read, times):
    cpu, wall = timed(read, times)
    print(f"  {name}{cpu:9.1f} ms CPU{wall:9.1f} ms", flush=True)
    return cpu


def real_runs():
    return [chain_of(run) for run in shared.recorded_runs().runs()]


def streamed(name, text):
    agent = Chain(name, {"said": "The answer, as the model streams it, follows here in full: " * 2})
    for at in range(0, len(text), PIECE_LENGTH):
        agent.add_logged({"said": agent.head.state["said"] + text[at : at + PIECE_LENGTH]})
    return agent


def streaming_runs():
    said = (step["message"].get("content") for run in shared.recorded_runs().runs() for step in run["steps"])
    text, length = " ".join(each for each in said if isinstance(each, str)), PIECES * PIECE_LENGTH
    starts = range(0, len(text), len(text) // STREAMING_AGENTS)[:STREAMING_AGENTS]
    return [streamed(f"streaming-{at}", text[at : at + length]) for at in starts]


def needles():
    """Each rare text is in an initial state, in a value that is removed, and in a stream."""
    text = f"Write to {', '.join(RARE.values())} today."
    removed = Chain("0050-removed", {}).add({"note": text}).add({})
    return [Chain("0001-initial", {"note": text}), removed, streamed("zz-streamed", text)]


def cpu_seconds(work):
    began = time.process_time()
    work()
    return time.process_time() - began


def load(store, chains, records):
    written = sum(len(each.records) for each in chains)
    size = sum(len(message) for each in chains for message in each.messages) // written
    insert_us = 1e6 * cpu_seconds(lambda: put(store, *chains)) / written
    names = [each.records[0].agent_id for each in chains]
    copies, step = -(-records // written), max(1, COPIED_PER_INSERT // written)
    for first in range(1, copies, step):
        store.engine.command(COPIES, {"written": names, "first": first, "count": min(step, copies - first)})
    put(store, *needles())
    settle(store)
    index_us = 1e6 * cpu_seconds(lambda: (WordIndexer(store).catch_up(), settle(store))) / count(store)
    print(f"  A record has {size:,} bytes, and takes {insert_us:.0f} µs of CPU to insert.")
    print(f"  The index adds nothing to an insert, and {index_us:.0f} µs a record in the background.")


@contextmanager
def megabytes_read(store):
    """Gives a list, which afterwards holds what ClickHouse has read, uncompressed."""
    query, read = "SELECT sum(value) FROM system.events WHERE event = 'CompressedReadBufferBytes'", []
    before = store.engine.rows(query)[0][0]
    yield read
    read.append((store.engine.rows(query)[0][0] - before) / 1e6)


def report(store):
    query = "SELECT table, sum(bytes_on_disk) FROM system.parts WHERE active AND database = %(it)s GROUP BY 1"
    disk = {table: size / count(store) for table, size in store.engine.rows(query, {"it": store.database})}
    print(f"  On disk a record takes {disk['records']:.0f} bytes, and {disk['word_index']:.0f} in the index.")
    # This cache would remember where a text is not, and so make each search but the first look cheap.
    reader, costs = Reader(store), {}
    reader.engine = store.open_reader({**SETTINGS, "use_query_condition_cache": 0})
    for name, text in (RARE | OTHER).items():
        with megabytes_read(store) as read:
            hits = search(reader, text, SearchFilter(), 100)["hits"]
        if name in RARE:
            assert [hit["part"] for hit in hits] == ["state", "state", "removed", "state"], hits
        label = f"{name}: {len(hits)} hits, {read[0]:,.0f} MB"
        costs[name] = measure(f"{label:<44}", lambda _, it=text: search(reader, it, SearchFilter(), 100), 3)

    def scan(_):
        return store.engine.rows(PLAIN_SCAN, {"text": RARE["a rare word"]})

    with megabytes_read(store) as read:
        cost = measure(f"{'a plain scan in SQL for the rare word':<44}", scan, 1)
    print(
        f"  The scan reads {read[0]:,.0f} MB, and takes {cost / costs['a rare word']:.1f} x a search's CPU."
    )


def main(records="1000000", folder=None):
    with tempfile.TemporaryDirectory() as scratch:
        for name, chains, share in (("real", real_runs, 1), ("streaming", streaming_runs, 5)):
            with Store.open(Path(folder or scratch), database=name) as store:
                print(f"The {name} runs", flush=True)
                if not count(store):
                    load(store, chains(), int(records) // share)
                print(f"  {count(store):,} records of {count(store, 'uniqExact(agent_id)'):,} agents")
                report(store)


if __name__ == "__main__":
    main(*sys.argv[1:])
