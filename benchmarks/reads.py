"""What reads cost as the log grows: python -m benchmarks.reads [AGENTS] [FOLDER]

Every agent has 500 records, spread over a day. A hundred agents go through the writer. Their size on
disk is measured, and they are the ones that are read. The rest of the fleet are copies of them made
in SQL, under other ids, times and hashes. A FOLDER keeps the store, to skip the loading next time.
"""

import random
import statistics
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from benchmarks.fleet_load import agent, interleaved
from statelog_history.queries import blame, fields, fleet
from statelog_history.queries.fleet import FleetRange
from statelog_history.reader import Reader
from statelog_sinks.clickhouse.store import Store
from tests.support.chains import START_US
from tests.support.stores import put

RECORDS = 500
WRITTEN = [f"agent-{number:03}" for number in range(100)]
LONG_RECORDS = 100_001
HOUR_US = 3_600_000_000
DAY_US = 24 * HOUR_US
BATCH = 10_000
TABLES = ("records", "timeline", "heads")

COPIES = """INSERT INTO records SELECT * EXCEPT number REPLACE (
    r.agent_id || '-' || toString(number) AS agent_id,
    addMicroseconds(r.time, cityHash64(r.agent_id, number) %% 100000000) AS time,
    if(has_cause, 'call_' || lower(hex(cityHash64(r.cause_id, number))), '') AS cause_id,
    SHA256(r.prev_hash || toString(number)) AS prev_hash, SHA256(r.hash || toString(number)) AS hash)
FROM (SELECT * FROM records WHERE agent_id IN %(written)s) AS r, numbers(%(first)s, %(count)s) AS n"""


def write(store, chains):
    records = [record for record, _ in interleaved(chains)]
    for start in range(0, len(records), BATCH):
        put(store, records[start : start + BATCH])


def count(store, what="count()"):
    return store.engine.rows(f"SELECT {what} FROM records")[0][0]


def settle(store):
    """Wait for the merges that ClickHouse chooses to make, so that they do not count against reads."""
    while store.engine.rows("SELECT count() FROM system.merges")[0][0]:
        time.sleep(1)


def grow(store, agents):
    have = store.engine.rows("SELECT count() FROM agents WHERE agent_id != 'long'")[0][0] // len(WRITTEN)
    for first in range(have, agents // len(WRITTEN), 10):
        copies = min(10, agents // len(WRITTEN) - first)
        store.engine.command(COPIES, {"written": WRITTEN, "first": first, "count": copies})
    settle(store)


def report_size(store):
    for table in TABLES:
        store.engine.command(f"OPTIMIZE TABLE {table} FINAL")
    sizes = store.engine.rows(
        "SELECT table, sum(bytes_on_disk) FROM system.parts "
        "WHERE active AND database = currentDatabase() GROUP BY table ORDER BY 2 DESC"
    )
    each = {table: size / count(store) for table, size in sizes}
    detail = ", ".join(f"{table} {each[table]:.1f}" for table in TABLES)
    print(f"Bytes on disk for each record: {sum(each.values()):.1f} ({detail})")


def measure(name, read, times):
    """Print the medians, and return that of the CPU time, which includes the engine's threads."""
    chance, cpu, wall = random.Random(1), [], []
    for _ in range(times):
        began = time.process_time(), time.perf_counter()
        read(chance)
        cpu.append(1000 * (time.process_time() - began[0]))
        wall.append(1000 * (time.perf_counter() - began[1]))
    print(f"  {name:<36}{statistics.median(cpu):9.1f} ms CPU{statistics.median(wall):9.1f} ms", flush=True)
    return statistics.median(cpu)


def agent_reads(reader):
    def latest_changes(chance):
        name = chance.choice(WRITTEN)
        return list(islice(blame.changes(reader, name, "/risk", reader.latest(name)), 100))

    def at_a_time(chance):
        name = chance.choice(WRITTEN)
        return reader.head(name, reader.version_at(name, START_US + chance.randrange(HOUR_US, DAY_US)))

    reads = {
        "latest state": lambda chance: reader.head(chance.choice(WRITTEN)),
        "state at a version": lambda chance: reader.head(chance.choice(WRITTEN), chance.randrange(RECORDS)),
        "state at a time": at_a_time,
        "blame, latest 100 changes": latest_changes,
        "blame, all 500 versions": lambda chance: list(
            blame.changes(reader, chance.choice(WRITTEN), "/risk", RECORDS - 1)
        ),
    }
    print(f"{count(reader.store):,} records of {count(reader.store, 'uniqExact(agent_id)'):,} agents")
    return {name: measure(name, read, 25) for name, read in reads.items()}


def fleet_reads(reader):
    hour = FleetRange(START_US + DAY_US - HOUR_US, START_US + DAY_US)
    print("The last hour of the fleet")
    measure("rate", lambda _: fleet.rate(reader, hour), 7)
    for view in (fleet.top_mutators, fleet.hot_paths, fleet.delta_sizes, fleet.quiet_agents):
        measure(view.__name__, lambda _, view=view: view(reader, hour, 20), 7)
    call = reader.record(WRITTEN[0], 7).cause.id
    measure("changed by one call", lambda _: fleet.changed_by(reader, call, None, 1000), 3)
    measure("held a value", lambda _: fields.held(reader, "/status", "review", hour, 1000), 1)
    measure("durations", lambda _: fields.durations(reader, "/status", hour), 1)


def long_reads(reader):
    """The cost of a read depends on the distance to its anchor, so each is the median of a neighbourhood."""
    print("One agent with a long history")
    early, late = (
        measure(
            f"state near version {version:,}",
            lambda chance, version=version: reader.head("long", version - chance.randrange(200)),
            25,
        )
        for version in (1000, LONG_RECORDS - 1)
    )
    print(f"  The later read costs {late / early:.2f} times as much.")


def run(store, agents):
    reader, small = Reader(store), {}
    if not count(store):
        write(store, [agent(name, RECORDS, START_US, DAY_US) for name in WRITTEN])
        report_size(store)
        grow(store, agents // 10)
        small = agent_reads(reader)
        write(store, [agent("long", LONG_RECORDS, START_US, DAY_US)])
    grow(store, agents)
    large = agent_reads(reader)
    for name, cost in small.items():
        print(f"  {name} costs {large[name] / cost:.2f} times as much as at a tenth of the size.")
    long_reads(reader)
    fleet_reads(reader)


def main(agents="10000", folder=None):
    with tempfile.TemporaryDirectory() as scratch, Store.open(Path(folder or scratch)) as store:
        run(store, int(agents))


if __name__ == "__main__":
    main(*sys.argv[1:])
