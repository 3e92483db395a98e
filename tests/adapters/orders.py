"""What the tests of directives share: the rules, and an operator who gives orders at exact moments."""

import asyncio
import traceback
from concurrent.futures import Future
from contextlib import suppress
from threading import Thread

import statelog
from statelog import adapter
from tests.support.frameworks import Use
from tests.support.programs import eventually
from tests.support.server import Server

RULES = """
defaults: {actions: {Loop: pause}}
action_limit: none
rules:
  - alert: BigTransfer
    call: "!(call.name in ['wire', 'payout']) || call.input.amount <= 500"
    summary: "That is too much."
    action: deny
"""
BIG, SMALL = ("wire", {"amount": 900}), ("wire", {"amount": 5})
WIRE = Use(SMALL)


def server_with_rules(folder, **mode):
    (folder / "rules.yml").write_text(RULES)
    return Server(folder, "--rules", folder / "rules.yml", **mode)


class Bank:
    """`tools` do what cannot be undone, and `wired` has each amount. `during` is called inside a transfer."""

    def __init__(self):
        self.wired, self.during = [], lambda: None

        def wire(amount: int = 1000) -> str:
            """Send money."""
            self.wired.append(amount)
            self.during()
            return f"Sent {amount}."

        def payout(amount: int) -> str:
            """Send money, once a person has approved."""
            return wire(amount)

        self.tools = [wire, payout]


class Operator:
    def __init__(self, log, history, agent_id):
        self.log, self.history, self.agent_id = log, history, agent_id

    def order(self, action, agent_id=None, **options):
        """Returns once the Log has heard of it, so that the next guard is sure to obey."""
        agent_id = agent_id or self.agent_id
        probe = adapter.guard_for(self.log, agent_id, note=lambda *_: None)

        def marks():
            with suppress(statelog.Paused, statelog.Stopped):
                probe.wait(0)
            with probe._listener.lock:  # It tells its guards one after another.
                return probe._standing.marks

        before = marks()
        given = getattr(self.history, action)(agent_id, reason="Checking.", **options)
        eventually(lambda: marks() != before, 30)
        return given

    def obeyed(self, agent_id=None):
        """The directives in the log, each as its action, or its error if it was refused."""
        query = f"""SELECT cause_name AS name, cause_error AS error FROM mutations
            WHERE agent_id = '{agent_id or self.agent_id}' AND cause_kind = 'directive' ORDER BY version"""
        return [row["error"] or row["name"] for row in self.history.sql(query)]

    def wait_until_paused(self, times=1):
        eventually(lambda: self.obeyed().count("pause") == times, 30)

    def select(self, columns, view, where="1"):
        self.log.flush()
        order = "started" if view == "runs" else "agent_id, version"
        query = f"SELECT {columns} FROM {view} WHERE family = '{self.agent_id}' AND {where} ORDER BY {order}"
        return [tuple(row.values()) for row in self.history.sql(query)]

    def check_all_is_closed(self):
        assert self.select("name", "calls", "pending") == []
        assert self.log.status().open_agents == 0
        alerts = f"""SELECT rule, summary FROM alerts WHERE startsWith(agent_id, '{self.agent_id}')
            AND kind IN ('crash', 'divergence', 'unlogged')"""
        assert self.history.sql(alerts) == []


def in_background(function, *arguments):
    """A Future. Its thread cannot keep a failed test from ending."""
    future = Future()

    def work():
        try:
            result = function(*arguments)
            future.set_result(asyncio.run(result) if asyncio.iscoroutine(result) else result)
        except BaseException as error:
            traceback.print_exc()  # The test may fail elsewhere first.
            future.set_exception(error)

    Thread(target=work, daemon=True).start()
    return future
