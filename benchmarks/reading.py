"""Fills or reads a store with whichever release is installed. reads.py starts this, and explains it."""

import json
import random
import statistics
import sys
import time
from itertools import islice
from pathlib import Path

from statelog_history.reader import Reader
from statelog_schemas.record import decode_record
from statelog_sinks.kafka_sink import Entry, Store

try:
    from statelog_history.queries import blame, fields, fleet
    from statelog_history.queries.fleet import FleetRange
    from statelog_schemas.record import chain
except ImportError:
    from statelog_history.fleet import Scope as FleetRange

    from statelog_history import blame, fields, fleet

RECORDS = 500
WRITTEN = [f"agent-{number:03}" for number in range(100)]
LONG_RECORDS = 100_001
START_US = 1_700_000_000_000_000
HOUR_US = 3_600_000_000
DAY_US = 24 * HOUR_US
BATCH = 10_000

COPIES = """INSERT INTO records SELECT * EXCEPT number REPLACE (
    r.agent_id || '-' || toString(number) AS agent_id,
    addMicroseconds(r.time, cityHash64(r.agent_id, number) %% 100000000) AS time,
    if(has_cause, 'call_' || lower(hex(cityHash64(r.cause_id, number))), '') AS cause_id,
    SHA256(r.prev_hash || toString(number)) AS prev_hash, SHA256(r.hash || toString(number)) AS hash)
FROM (SELECT * FROM records WHERE agent_id IN %(written)s) AS r, numbers(%(first)s, %(count)s) AS n"""


def write(store, file):
    """The file has a message on each line, in hexadecimal."""
    records = (decode_record(bytes.fromhex(line)) for line in Path(file).read_text().split())
    entries = [Entry(record, -1, position, record.time_us) for position, record in enumerate(records)]
    for start in range(0, len(entries), BATCH):
        store.insert(entries[start : start + BATCH])


def fill(store, file, agents):
    write(store, file)
    for first in range(1, agents // len(WRITTEN), 10):
        copies = min(10, agents // len(WRITTEN) - first)
        store.engine.command(COPIES, {"written": WRITTEN, "first": first, "count": copies})


def size(store, file):
    """The bytes on disk for each record, by table."""
    write(store, file)
    for table in ("records", "timeline", "heads"):
        store.engine.command(f"OPTIMIZE TABLE {table} FINAL")
    sizes = store.engine.rows(
        "SELECT table, sum(bytes_on_disk) FROM system.parts "
        "WHERE active AND database = currentDatabase() GROUP BY table ORDER BY 2 DESC"
    )
    return {table: total / (RECORDS * len(WRITTEN)) for table, total in sizes}


def agent_reads(reader):
    def changes(chance, limit):
        name = chance.choice(WRITTEN)
        return list(islice(blame.changes(reader, name, "/risk", reader.latest(name)), limit))

    def at_a_time(chance):
        name, time_us = chance.choice(WRITTEN), START_US + chance.randrange(HOUR_US, DAY_US)
        if hasattr(reader, "replay_records_at"):
            return chain.replay(reader.replay_records_at(name, time_us))
        return reader.head(name, reader.version_at(name, time_us))

    return {
        "latest state": lambda chance: reader.head(chance.choice(WRITTEN)),
        "state at a version": lambda chance: reader.head(chance.choice(WRITTEN), chance.randrange(RECORDS)),
        "state at a time": at_a_time,
        "blame, latest 100 changes": lambda chance: changes(chance, 100),
        "blame, all 500 versions": lambda chance: changes(chance, None),
    }


def long_reads(reader):
    """The cost of a read depends on the distance to its anchor, so each is the median of a neighbourhood."""
    return {
        f"state near version {version:,}": lambda chance, version=version: reader.head(
            "long", version - chance.randrange(200)
        )
        for version in (1000, LONG_RECORDS - 1)
    }


def fleet_reads(reader):
    hour, day = (FleetRange(START_US + DAY_US - span, START_US + DAY_US) for span in (HOUR_US, DAY_US))
    call = reader.record(WRITTEN[0], 7).cause.id
    views = (fleet.top_mutators, fleet.hot_paths, fleet.delta_sizes, fleet.quiet_agents)
    return {
        "rate, an hour": lambda _: fleet.rate(reader, hour),
        **{f"{view.__name__}, an hour": lambda _, view=view: view(reader, hour, 20) for view in views},
        "changed by one call": lambda _: fleet.changed_by(reader, call, None, 1000),
        "held a value, an hour": lambda _: fields.held(reader, "/status", "review", hour, 1000),
        "held a value, a day": lambda _: fields.held(reader, "/status", "review", day, 1000),
        "held a value that none did, an hour": lambda _: fields.held(reader, "/status", "lost", hour, 1000),
        "durations, an hour": lambda _: fields.durations(reader, "/status", hour),
        "durations, a day": lambda _: fields.durations(reader, "/status", day),
    }


def settle(store):
    """Wait for the merges that ClickHouse chooses to make, so that they do not count against reads."""
    while store.engine.rows("SELECT count() FROM system.merges")[0][0]:
        time.sleep(1)


def timed(read, times):
    """The median milliseconds of CPU, with the engine's threads, and of waiting."""
    chance, cpu, wall = random.Random(1), [], []
    for _ in range(times):
        began = time.process_time(), time.perf_counter()
        read(chance)
        cpu.append(1000 * (time.process_time() - began[0]))
        wall.append(1000 * (time.perf_counter() - began[1]))
    return statistics.median(cpu), statistics.median(wall)


def measure(store):
    settle(store)
    reader = Reader(store)
    quick = {name: timed(read, 25) for name, read in (agent_reads(reader) | long_reads(reader)).items()}
    return quick | {name: timed(read, 3) for name, read in fleet_reads(reader).items()}


if __name__ == "__main__":
    part, folder, *arguments = json.loads(sys.argv[1])
    with Store.open(Path(folder)) as opened:
        print(json.dumps({"size": size, "fill": fill, "measure": measure}[part](opened, *arguments)))
