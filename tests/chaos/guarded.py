"""A process of agents that ask before each call. It appends "agent call amount" to its ledger as one runs.

SIGTERM makes it deliver everything and exit.
"""

import json
import os
import random
import signal
import sys
import threading
import uuid
from contextlib import suppress

import statelog
from tests.chaos import script

PAUSE_SECONDS = 0.05


def work(agent, stop, ledger):
    while not stop.wait(PAUSE_SECONDS):
        amount = random.choice(script.AMOUNTS)
        call = statelog.Cause("tool_call", "payout", uuid.uuid4().hex, {"amount": amount, "n": agent.version})
        with suppress(statelog.Denied, statelog.Paused, statelog.Stopped):
            agent.guard(call, wait=True, timeout=0.5)
            os.write(ledger, f"{agent.id} {call.id} {amount}\n".encode())
            with agent.mutate("paid", cause=call) as state:
                state["payouts"] += 1


def main(names, route, journal, ledger, **_):
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    told = os.open(ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    with statelog.Log(journal=journal, resume_timeout_seconds=0.5, verdict_timeout_seconds=2, **route) as log:
        agents = [log.agent(name, type=script.GUARDED, initial={"payouts": 0}) for name in names]
        threads = [threading.Thread(target=work, args=(each, stop, told)) for each in agents]
        for thread in threads:
            thread.start()
        print("writing", flush=True)
        for thread in threads:
            thread.join()
        return 0 if log.flush(timeout=180) else 1


if __name__ == "__main__":
    sys.exit(main(**json.loads(sys.argv[1])))
