"""Runs the fleet, then asks the log what went wrong. intervention.py tells the rest."""

from pathlib import Path

from statelog import History, Log
from statelog.history.results import StoredAlert
from statelog_schemas.errors import Unavailable
from statelog_server.demo.fleet import WAREHOUSES, run_fleet
from statelog_server.demo.intervention import run_intervention
from statelog_server.demo.telling import WAIT_SECONDS_MAX, awaited, heading
from statelog_server.terminal import print_json, print_table

AUDIT = """\
SELECT agent_id, intent, count() AS changes, argMax(new, version) AS last_value
FROM changes WHERE path = '/risk' AND version > 0
GROUP BY agent_id, intent ORDER BY changes DESC, agent_id, intent LIMIT 3"""


def run_tour(url: str, journal: Path, kafka: str | None, kafka_prefix: str) -> None:
    print("Running a fleet of loan, support and warehouse agents...")
    with (
        Log(url, journal=journal, kafka=kafka, kafka_prefix=kafka_prefix) as log,
        History(url) as history,
    ):
        run_fleet(log)
        if not log.flush(timeout=WAIT_SECONDS_MAX):
            raise Unavailable("The demo's records were not delivered.")
        history.sync(WAIT_SECONDS_MAX)
        _investigate(history)
        run_intervention(log, history)


def _investigate(history: History) -> None:
    alerts = [_await_alert(history, rule) for rule in ("TooFast", "RiskOutOfRange")]

    heading("Alerts")
    print_table(
        ["rule", "status", "agent", "version", "summary"],
        [(alert.rule, alert.status, alert.agent_id, alert.version, alert.summary) for alert in alerts],
    )
    alert = alerts[-1]
    heading(f"The state of {alert.agent_id} just before {alert.rule} (version {alert.version - 1})")
    print_json(history.state(alert.agent_id, version=alert.version - 1), indent=None)

    heading(f"What changed {alert.agent_id}'s /risk at version {alert.version}")
    changes = [change for change in history.blame(alert.agent_id, "/risk") if change.version == alert.version]
    print_table(
        ["old", "new", "intent", "tool", "input"],
        [
            (change.old, change.new, change.intent, change.cause.name, change.cause.input)
            for change in changes
            if change.cause
        ],
    )

    heading("A conflict between two warehouses, and its repair")
    print(_await_alert(history, "Conflict").summary, end="\n\n")
    print_table(
        ["agent", "version", "valves", "intent"],
        [
            (site, change.version, change.new, change.intent or "started")
            for site in WAREHOUSES
            for change in history.blame(site, "/stock/valves")
        ],
    )

    heading("An audit in SQL: who changes risk scores most")
    print(AUDIT, end="\n\n")
    rows = history.sql(AUDIT)
    print_table(list(rows[0]), [list(row.values()) for row in rows])


def _await_alert(history: History, rule: str) -> StoredAlert:
    return awaited(f"a {rule} alert", lambda: [each for each in history.alerts() if each.rule == rule])
