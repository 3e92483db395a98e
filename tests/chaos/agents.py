"""A process of agents. After each call has returned, it appends "agent version" to its ledger.

SIGTERM makes it deliver everything and exit. It picks up from its journal after any other end.
"""

import json
import os
import random
import signal
import sys
import threading

import statelog
from tests.chaos import script

PAUSE_SECONDS = 0.008


def main(seed, names, route, journal, ledger):
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    told = os.open(ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    with statelog.Log(journal=journal, resume_timeout_seconds=0.5, **route) as log:
        agents = [log.agent(name, type="chaos", initial=script.initial()) for name in names]
        for agent in agents:
            os.write(told, f"{agent.id} {agent.version}\n".encode())
        print("writing", flush=True)
        while not stop.wait(PAUSE_SECONDS):
            agent = random.choice(agents)
            version = agent.version + 1
            with agent.mutate("stepped", cause=script.cause(version)) as state:
                script.change(state, seed, agent.id, version)
            os.write(told, f"{agent.id} {agent.version}\n".encode())
        return 0 if log.flush(timeout=180) else 1


if __name__ == "__main__":
    sys.exit(main(**json.loads(sys.argv[1])))
