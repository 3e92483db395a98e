"""A process that takes turns at one agent: python -m tests.sdk.turn_taker URL JOURNAL LEDGER

Each turn adds a new name to the state. Once that call has returned, the name goes into the ledger.
"""

import os
import sys
import time
from contextlib import closing

import statelog

url, journal, ledger = sys.argv[1:]
told = os.open(ledger, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
with statelog.Log(url, journal=journal or None, resume_timeout_seconds=60) as log:
    while True:
        name = os.urandom(6).hex()
        try:
            with closing(log.agent("shared", initial={"turns": []}, exclusive=statelog.Lease(0.5))) as agent:
                with agent.mutate() as state:
                    os.write(told, f"began {name} {os.getpid()}\n".encode())
                    time.sleep(0.005)
                    state["turns"].append(name)
                os.write(told, f"done {name} {os.getpid()}\n".encode())
        except statelog.Unavailable:
            time.sleep(0.1)
        except statelog.LeaseLost:
            os.write(told, f"refused {name} {os.getpid()}\n".encode())
