"""The CPU time that a team's limits add to a read, on chDB: python -m benchmarks.teams [AGENTS]"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from statelog_history.queries import browse
from statelog_history.reader import Reader
from statelog_history.sql.gate import Gate
from statelog_schemas.record.masking import Secrets
from statelog_schemas.teams import WHOLE_FLEET, Team
from statelog_server.ingest.changes import JsonChange, Tip, extended
from statelog_sinks.clickhouse.limited import TeamStores
from statelog_sinks.clickhouse.store import Entry, Store

TEAMS, VERSIONS, REPEATS, BATCH_RECORDS = 4, 2, 5, 20_000


def fill(store: Store, agents: int) -> None:
    batch: list[Entry] = []
    for number in range(agents):
        tip, tags = Tip(), {"team": f"team-{number % TEAMS}"}
        for version in range(VERSIONS):
            change = JsonChange(agent_id=f"agent-{number}", state={"step": version}, tags=tags)
            tip = extended(tip, change, Secrets(()), "writer")
            assert tip.record is not None
            batch.append(Entry(tip.record, -1, number * VERSIONS + version, tip.record.time_us))
        if len(batch) >= BATCH_RECORDS or number == agents - 1:
            store.insert(batch)
            batch = []
    for table in ("records", "timeline", "heads", "owners"):
        store.engine.command(f"OPTIMIZE TABLE {table} FINAL")


def cpu_ms(work: Callable[[], object]) -> float:
    spent = []
    for _ in range(REPEATS + 1):
        began = time.process_time()
        work()
        spent.append(time.process_time() - began)
    return 1000 * median(spent[1:])


def measure(store: Store, gate: Gate) -> dict[str, float]:
    reader, one = Reader(store), "SELECT * FROM mutations WHERE agent_id = 'agent-8'"
    return {
        "One agent's state": cpu_ms(lambda: reader.head("agent-8")),
        "A page of agents": cpu_ms(lambda: browse.agents(reader)),
        "SQL on one agent": cpu_ms(lambda: gate.run(one, "JSONCompact")),
        "SQL on all records": cpu_ms(lambda: gate.run("SELECT sum(op_count) FROM mutations", "JSONCompact")),
    }


def main(agents: int) -> None:
    with tempfile.TemporaryDirectory() as folder, Store.open(Path(folder)) as store:
        fill(store, agents)
        stores, gate = TeamStores(store), Gate(store)
        seen = (stores.of(team) for team in (WHOLE_FLEET, Team.of(tags=[("team", "team-0")])))
        whole, limited = (measure(each, gate.seeing(each)) for each in seen)
    for name in whole:
        print(f"{name}: {whole[name]:.0f} ms without limits, {limited[name]:.0f} ms for one of {TEAMS} teams")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
