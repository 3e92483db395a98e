"""Seeded chaos runs on three brokers: python -m tests.chaos.run FIRST [LAST]

A seed fixes the faults, their order and their timing, and what each agent writes. It cannot fix how
the operating system schedules the processes.
"""

import argparse
import random
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from statelog_infra.local_cluster import LocalCluster
from tests.chaos.checks import check
from tests.chaos.faults import Faults
from tests.chaos.orders import check_orders
from tests.chaos.stack import Stack
from tests.support.clickhouse import ClickHouseServer


def run_seed(seed, folder, cluster):
    """Raises AssertionError if anything was lost or doubled, and otherwise returns a line of figures."""
    folder.mkdir(parents=True)
    with (
        (folder / "faults.log").open("w", buffering=1) as diary,
        ClickHouseServer(folder / "clickhouse") as clickhouse,
        Stack(folder, seed, cluster, clickhouse) as stack,
    ):
        stack.start()
        faults = Faults(stack, random.Random(seed))
        faults.run(lambda line: print(time.strftime("%X"), line, file=diary))
        cluster.start()
        stack.wait_until_ready()
        orders = check_orders(stack, faults.directives)
        told = {name: last for agents in stack.agents for name, last in agents.finish().items()}
        alerts = check(stack, told, faults.garbage)
        figures = f"{sum(told.values()) + len(told):,} records, {alerts} alerts, {orders}"
        return figures + "".join(f"; restarted {each}" for each in stack.exits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, nargs="?")
    arguments = parser.parse_args()
    folder, failed = Path(tempfile.mkdtemp(prefix="statelog-chaos-")), []
    with LocalCluster(folder / "kafka") as cluster:
        for seed in range(arguments.first, (arguments.last or arguments.first) + 1):
            began = time.monotonic()
            try:
                outcome = f"passed: {run_seed(seed, folder / f'seed-{seed}', cluster)}"
            except Exception:
                failed.append(seed)
                outcome = f"FAILED, with its logs in {folder / f'seed-{seed}'}\n{traceback.format_exc()}"
                cluster.start()
            print(f"Seed {seed} ({time.monotonic() - began:.0f} s) {outcome}", flush=True)
    if failed:
        sys.exit(f"These seeds failed: {failed}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
