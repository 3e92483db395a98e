"""The second half of the demo: a rule pauses an agent, and an operator rolls it back."""

import threading

from statelog import History, Log
from statelog_schemas.api.directives import HeldAgent
from statelog_schemas.errors import Unavailable
from statelog_schemas.record import Record, RecordCause
from statelog_server.demo import claims
from statelog_server.demo.telling import WAIT_SECONDS_MAX, awaited, heading
from statelog_server.terminal import print_json, print_table


def run_intervention(log: Log, history: History) -> None:
    heading(f"{claims.AGENT_ID} runs away, and a rule pauses it")
    bank, agent = claims.Bank(), claims.open_claims(log)
    good_version = agent.version
    working = threading.Thread(target=claims.pay_claims, args=(agent, bank), daemon=True)
    working.start()
    held = awaited("a paused agent", lambda: _obeying(history))
    _show_pause(history, held)

    heading(f"The bank is back. An operator releases the agent, with a rollback to version {good_version}")
    bank.is_down = False
    history.release(claims.AGENT_ID, rollback_to=good_version, reason="The bank is back.")
    working.join(WAIT_SECONDS_MAX)
    if working.is_alive():
        raise Unavailable(f"The demo expected {claims.AGENT_ID} to finish, and it has not.")
    history.sync(WAIT_SECONDS_MAX)
    assert held["version"] is not None
    later = [each for each in history.records(claims.AGENT_ID) if each.version > held["version"]]
    print_table(["version", "kind", "intent", "cause"], [_row(each) for each in later])
    print(*(f"\n{each.cause.error}" for each in later if each.cause and each.cause.error))
    print("\nIt has finished with this state:")
    print_json(history.state(claims.AGENT_ID), indent=None)
    print(f"The bank has paid {bank.paid}. The large payout was refused before it was made.")


def _row(record: Record) -> tuple[object, ...]:
    cause = record.cause or RecordCause("", "", "", "", "")
    shown = f"{cause.name} {cause.input}" if cause.kind == "tool_call" else cause.name
    return record.version, record.kind, record.intent, shown


def _obeying(history: History) -> list[HeldAgent]:
    return [each for each in history.held_agents() if each["status"] == "obeyed"]


def _show_pause(history: History, held: HeldAgent) -> None:
    directive = held["directive"]
    alert = awaited("an alert", lambda: [each for each in history.alerts() if each.id == directive["alert"]])
    times = {each.version: each.time_us for each in history.records(claims.AGENT_ID)}
    assert held["version"] is not None
    seconds = (times[held["version"]] - times[alert.version]) / 1e6
    print(f"Version {alert.version} broke the rule {directive['rule']}: {alert.summary}")
    print(f"The agent stood still {seconds:.1f} s later, at version {held['version']}, with this state:")
    print_json(history.state(claims.AGENT_ID), indent=None)
