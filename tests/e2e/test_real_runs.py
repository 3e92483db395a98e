"""Every recorded run, through the whole pipeline, with its processes killed on the way.

By default each mode takes every fourth run, and reads it back at its last version and one more. With
STATELOG_TEST_EVERY_VERSION=1 both take all runs, and read all versions.
"""

import os
import random

import statelog
from statelog_infra.reading import latest_snapshots
from statelog_processors.core import chain_alerts
from statelog_schemas.state.jsontext import state_hash
from tests.support import shared
from tests.support.programs import eventually
from tests.support.runs import cause_of
from tests.support.server import Server
from tests.support.strategies import exact


def snapshot_heads(kafka):
    return {name: (found.version, found.state_hash) for name, found in latest_snapshots(kafka).items()}


def kill_worker(server):
    [worker] = [child for child in server.children() if "process" in child.cmdline()]
    worker.kill()


def kill_server(server):
    server.kill()
    server.start(wait=False)


def test_real_runs_read_back_exactly_after_kills(tmp_path, mode):
    recorded = shared.recorded_runs()
    runs = list(recorded.runs())
    kafka, is_thorough = mode.get("kafka"), os.environ.get("STATELOG_TEST_EVERY_VERSION")
    runs = runs if is_thorough else runs[bool(kafka) :: 4]
    route = {"kafka": kafka.bootstrap, "kafka_prefix": kafka.prefix} if kafka else {}
    faults = {len(runs) // 3: kill_worker if kafka else kill_server, 2 * len(runs) // 3: kill_server}
    held = {}

    with Server(tmp_path, **mode) as server:
        with statelog.Log(server.url, journal=tmp_path / "journal", **route) as log:
            for count, run in enumerate(runs):
                if count in faults:
                    eventually(server.ready, timeout=180)
                states = held[run["run"]] = [recorded.initial_state(run)]
                agent = log.agent(
                    run["run"], type=run["run"].split("/")[0], initial=states[0], resume="never"
                )
                for number, step in enumerate(recorded.steps(run)):
                    agent.record(step.state, intent=step.kind, cause=cause_of(step, number))
                    states.append(step.state)
                if count in faults:
                    faults[count](server)
                agent.end()
                states.append(states[-1])
            assert log.flush(timeout=240)
        eventually(server.ready, timeout=180)
        server.settle()

        history = statelog.History(server.url)
        rows = history.sql("SELECT agent_id, count() AS n FROM mutations GROUP BY agent_id")
        assert {row["agent_id"]: row["n"] for row in rows} == {
            name: len(states) for name, states in held.items()
        }
        assert history.sql("SELECT count() AS n FROM branches") == [{"n": 0}]
        chance = random.Random(1)
        for name, states in held.items():
            sample = (chance.randrange(len(states)), len(states) - 1)
            for version in range(len(states)) if is_thorough else sample:
                assert exact(history.state(name, version=version)) == exact(states[version]), (name, version)
        assert history.verify().ok

        if kafka:
            final = {name: (len(states) - 1, state_hash(states[-1])) for name, states in held.items()}
            eventually(lambda: snapshot_heads(kafka) == final, timeout=180)
        else:
            eventually(lambda: server.http.json("/v1/status")["parts"]["worker"]["lag"] == 0)
        # The loops show that alerts are stored by now, and that they can be found by their rule.
        assert eventually(lambda: history.alerts(rule="Loop"))
        assert [alert for alert in history.alerts() if alert.rule in chain_alerts.NAMES] == []
