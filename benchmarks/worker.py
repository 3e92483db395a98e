"""A worker's records per CPU-second, beside its peers: python -m benchmarks.worker [peers|large|scale]

Each contender reads the same full topic, and the time runs until its last checkpoint is committed. The
broker's own time is not counted. The first run installs Quix Streams into var/quix.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks import loads
from benchmarks.broker import broker, contend, topics
from statelog_infra.topics import group_lag
from tests.support.release import TODAY, installed_release
from tests.support.workers import ROOT, read_topic

QUIX = ["quixstreams==3.28.*", "fastavro", "orjson", "ruamel.yaml"]


def ours(bootstrap, folder, load, installation=TODAY, per_record=False):
    """The rate, the peak memory and the bytes of the changelog."""
    with topics(bootstrap, load) as settings:
        rate, peak = contend(installation, "worker", settings, folder, len(load), per_record)
        assert group_lag(settings, "workers", settings.mutations) == 0
        return rate, peak, sum(len(each.value() or b"") for each in read_topic(settings, settings.snapshots))


def quix(bootstrap, folder, load, durable):
    python = ROOT / "var/quix/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *QUIX], check=True)
    environment = os.environ | {"PYTHONPATH": f"{ROOT / 'schemas'}{os.pathsep}{ROOT / 'stream_processors'}"}
    with topics(bootstrap, load) as settings:
        job = [bootstrap, settings.prefix, len(load), str(folder / settings.prefix), durable]
        command = [python, "-P", "-Wignore", Path(__file__).with_name("quix_worker.py"), json.dumps(job)]
        rate = float(subprocess.check_output(command, env=environment))
        saved = {each.key().decode() for each in read_topic(settings, settings.snapshots)}
        assert saved == ({key for key, _ in load} if durable else set())
        return rate


def peers(bootstrap, folder):
    for load in loads.compared():
        rate = ours(bootstrap, folder, load)[0]
        print(f"  {'statelog':<40}{rate:>9,.0f}", flush=True)
        for peer, run in (
            (
                "Release 0.1",
                lambda load: ours(bootstrap, folder, load, installed_release())[0],
            ),
            ("Quix Streams, saving at checkpoints", lambda load: quix(bootstrap, folder, load, True)),
            ("Quix Streams, nothing saved", lambda load: quix(bootstrap, folder, load, False)),
            ("Faust, record by record", lambda load: ours(bootstrap, folder, load, per_record=True)[0]),
        ):
            print(f"  {peer:<40}{(theirs := run(load)):>9,.0f}   we do {rate / theirs:.2f} x", flush=True)


def large(bootstrap, folder):
    usual, load = ours(bootstrap, folder, loads.small(20, 10_000))[0], loads.large(20, 10_000)
    rate, _, written = ours(bootstrap, folder, load)
    print(
        f"20 agents with small states: {usual:,.0f}. With 1 MB states: {rate:,.0f}, or {rate / usual:.2f} x."
    )
    print(f"  Their changelog is {written / sum(len(each) for _, each in load):.2f} x their records' bytes.")


def scale(bootstrap, folder):
    """Each agent gets its records at the same pace, so a tenth of the fleet is a tenth of the load."""
    rates = []
    for agents in (10_000, 100_000):
        rate, peak, _ = ours(bootstrap, folder, loads.small(agents, 5, padding=900))
        print(f"{agents:,} agents with 1 KB states: {rate:,.0f}, at {peak / 1e6:,.0f} MB", flush=True)
        rates.append(rate)
    print(f"  A record costs {rates[0] / rates[1]:.2f} x as much in the larger fleet.")


if __name__ == "__main__":
    with broker() as (address, scratch):
        for part in sys.argv[1:] or ("peers", "large", "scale"):
            {"peers": peers, "large": large, "scale": scale}[part](address, scratch)
