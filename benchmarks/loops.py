"""The default rules on recorded runs, beside OpenHands' stuck patterns: python -m benchmarks.loops

Both sets of labels are computed. A run in data/runs is "looping" if three tool calls in a row have the same
name and arguments, whatever their results. A run in data/healthy is "solved" if SWE-bench's own check passed.

The baseline is written here from https://docs.openhands.dev/sdk/guides/agent-stuck-detector. It is not
OpenHands' code. Its fifth pattern, errors of the context window, cannot occur in this data.
"""

import gzip
import json
from collections import Counter
from typing import Any, NamedTuple

from statelog_processors.core.backtest import backtest
from statelog_processors.rules.loader import load_rules
from statelog_schemas.record.cause import Call
from tests.processors.calling import Caller
from tests.support import shared


class Event(NamedTuple):
    """A user's message, an agent's message without a call, or a tool call with its result."""

    kind: str
    message: Any = None
    name: str = ""
    input: Any = None
    output: Any = None
    error: str | None = None


def recorded_runs():
    loader = shared.recorded_runs()
    for run in loader.runs():
        events = []
        for step in run["steps"]:
            message, given = step["message"], loader.tool_input(step)
            if given is not None:
                events.append(Event("tool_call", message, step["tool"], given))
            elif step["kind"] == "tool" and events and events[-1].kind == "tool_call":
                # What the model saw, without ids and the benchmark's score.
                seen = next(message[key] for key in ("observation", "content", "message") if key in message)
                events[-1] = events[-1]._replace(output=seen)
            elif step["kind"] != "system":
                events.append(
                    Event("user_input" if step["kind"] == "user" else "message", message, step["actor"])
                )
        yield run["run"], events


def solved_runs(exits_are_errors):
    with gzip.open(shared.data("healthy/mini-swe-agent.jsonl.gz"), "rt", encoding="utf-8") as lines:
        for run in map(json.loads, lines):
            events = [Event("user_input", run["run"])]
            for call in run["calls"]:
                event = Event("tool_call", call["command"], "bash", {"command": call["command"]})
                if exits_are_errors and call["exit"]:
                    events.append(event._replace(error=f"{call['output']}\nexit status {call['exit']}"))
                else:
                    events.append(event._replace(output={"exit": call["exit"], "output": call["output"]}))
            yield run["run"], events


def default_alerts(name, events, rules):
    """The names of the rules that fire on the run, logged as an adapter would log it.

    The runs have no times, so the records are a second apart.
    """
    agent = Caller(name)
    for number, event in enumerate(events):
        state = {"messages": [*agent.state["messages"], event.message]}
        if event.kind == "user_input":
            agent.user(event.message).log(state=state)
            continue
        agent.log(Call("llm_call", "model", output=event.message), state=state)
        if event.kind == "tool_call":
            fields = {"kind": "tool_call", "name": event.name, "input": event.input, "key": str(number)}
            agent.log(Call(**fields, stage="begun"))
            state = {"messages": [*state["messages"], event.error or event.output]}
            agent.log(Call(**fields, stage="ended", output=event.output, error=event.error), state=state)
    return {alert.rule for alert in backtest(rules, agent.records)}


def stuck_patterns(events):
    """OpenHands' patterns that occur since some message of the user."""
    found, calls, speakers = set(), [], []
    for event in events:
        if event.kind == "user_input":
            calls, speakers = [], []
        elif event.kind == "message":
            speakers.append(event.name)
            if speakers[-3:] == 3 * [event.name]:
                found.add("monologue")
        else:
            speakers = []
            calls.append(call := (event.name, event.input, event.output, event.error))
            if calls[-4:] == 4 * [call]:
                found.add("same action and observation")
            if len(calls) >= 3 and all(each[:2] == call[:2] and each[3] for each in calls[-3:]):
                found.add("same action and error")
            # "6+ cycles" is read as six actions, the reading that finds more.
            if len(calls) >= 6 and calls[-2] != call and calls[-6:] == 3 * calls[-2:]:
                found.add("alternating")
    return found


def measure():
    """By set of runs: its size, and for each detector the runs that it flags with what it found."""
    looping, rules = json.loads(shared.data("runs/repeats.json").read_text()), load_rules(None)
    recorded = list(recorded_runs())
    sets = {
        "Looping": [run for run in recorded if run[0] in looping],
        "Other recorded runs": [run for run in recorded if run[0] not in looping],
        "Solved": list(solved_runs(False)),
        "Solved, with exit codes as errors": list(solved_runs(True)),
    }
    for title, runs in sets.items():
        ours = {name: found for name, events in runs if (found := default_alerts(name, events, rules))}
        theirs = {name: found for name, events in runs if (found := stuck_patterns(events))}
        yield title, [name for name, _ in runs], {"statelog's defaults": ours, "OpenHands' patterns": theirs}


def main():
    for title, names, detectors in measure():
        print(f"{title}: {len(names)} runs")
        for detector, flagged in detectors.items():
            counts = Counter(each for found in flagged.values() for each in found).most_common()
            reasons = ", ".join(f"{name} {count}" for name, count in counts)
            print(f"  {detector:<22}{len(flagged):>4} {len(flagged) / len(names):>7.1%}  {reasons}")
        ours = detectors["statelog's defaults"]
        for name in names:
            if (name in ours) != (title == "Looping"):
                print(f"    {name}: {', '.join(sorted(ours.get(name, ['missed'])))}")


if __name__ == "__main__":
    main()
