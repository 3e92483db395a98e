"""Runs the fleet, then asks the log what went wrong."""

import time
from pathlib import Path
from typing import Any

from statelog import History, Log
from statelog_schemas.errors import Unavailable
from statelog_server.demo.fleet import WAREHOUSES, run_fleet
from statelog_server.terminal import print_json, print_table

WAIT_SECONDS_MAX = 120

AUDIT = """\
SELECT agent_id, intent, count() AS changes, argMax(new, version) AS last_value
FROM changes WHERE path = '/risk' AND version > 0
GROUP BY agent_id, intent ORDER BY changes DESC, agent_id, intent LIMIT 3"""


def run_tour(url: str, journal: Path, kafka: str | None, kafka_prefix: str) -> None:
    print("Running a fleet of loan, support and warehouse agents...")
    with Log(url, journal=journal, kafka=kafka, kafka_prefix=kafka_prefix) as log:
        run_fleet(log)
        if not log.flush(timeout=WAIT_SECONDS_MAX):
            raise Unavailable("The demo's records were not delivered.")
    history = History(url)
    history.sync(WAIT_SECONDS_MAX)
    alerts = [_await_alert(history, rule) for rule in ("TooFast", "RiskOutOfRange")]

    _heading("Alerts")
    print_table(
        ["rule", "status", "agent", "version", "summary"],
        [(alert.rule, alert.status, alert.agent_id, alert.version, alert.summary) for alert in alerts],
    )
    alert = alerts[-1]
    _heading(f"The state of {alert.agent_id} just before {alert.rule} (version {alert.version - 1})")
    print_json(history.state(alert.agent_id, version=alert.version - 1), indent=None)

    _heading(f"What changed {alert.agent_id}'s /risk at version {alert.version}")
    changes = [change for change in history.blame(alert.agent_id, "/risk") if change.version == alert.version]
    print_table(
        ["old", "new", "intent", "tool", "input"],
        [
            (change.old, change.new, change.intent, change.cause.name, change.cause.input)
            for change in changes
            if change.cause
        ],
    )

    _heading("A conflict between two warehouses, and its repair")
    print(_await_alert(history, "Conflict").summary, end="\n\n")
    print_table(
        ["agent", "version", "valves", "intent"],
        [
            (site, change.version, change.new, change.intent or "started")
            for site in WAREHOUSES
            for change in history.blame(site, "/stock/valves")
        ],
    )

    _heading("An audit in SQL: who changes risk scores most")
    print(AUDIT, end="\n\n")
    rows = history.sql(AUDIT)
    print_table(list(rows[0]), [list(row.values()) for row in rows])


def _await_alert(history: History, rule: str) -> Any:
    deadline = time.monotonic() + WAIT_SECONDS_MAX
    while time.monotonic() < deadline:
        for alert in history.alerts():
            if alert.rule == rule:
                return alert
        time.sleep(0.2)
    raise Unavailable(f"The demo expected a {rule} alert, and none came.")


def _heading(text: str) -> None:
    print(f"\n== {text} ==\n")
