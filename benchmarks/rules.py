"""What a rule adds to the cost of a record: python -m benchmarks.rules

CPU time, that of the child process included. Each record changes what the rule reads.
"""

import tempfile
import time
from pathlib import Path

import psutil

from statelog_processors.core.backtest import backtest
from statelog_processors.rules.loader import load_rules
from statelog_schemas.record.cause import Call
from tests.processors.calling import Caller
from tests.support.chains import Chain

RECORDS = 10_000
RULES = {
    "An expression, in process": "invariant: state.n >= 0",
    "The same, mixing integers and doubles": "invariant: state.n * 0.5 >= 0",
    "An expression with a loop over 10 items": "invariant: 'state.items.all(x, x >= 0) && state.n >= 0'",
    "An expression on each call": "call: call.input.n >= 0",
    "A loop rule, on a new call with its result": "loop: {}",
    "A repeated_failure rule, on the same": "repeated_failure: {}",
    "A schema for one field": "schema: {properties: {n: {type: integer}}}",
    "A Python function": "python: checks:check",
}


def cpu_seconds():
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def cost_us(folder, rule, records):
    (folder / "rules.yml").write_text(f"rules: [{rule and f'{{alert: Measured, {rule}}}'}]")
    rules = load_rules(folder / "rules.yml")
    began = cpu_seconds()
    assert backtest(rules, records) == []
    return (cpu_seconds() - began) / len(records) * 1e6


def main(folder):
    (folder / "checks.py").write_text("def check(state, previous, mutation): pass")
    chain = Chain("a", {"n": 0, "items": list(range(10))})
    caller = Caller()
    for n in range(1, RECORDS):
        chain.add_logged(chain.head.state | {"n": n})
        caller.log(Call("tool_call", "search", f"call_{n}", {"n": n}, output="Nothing was found."))
    bare, bare_calls = (cost_us(folder, "", each.records) for each in (chain, caller))
    print(f"{'The fold and the rules that are always on':<45}{bare:>6,.0f} µs")
    for name, rule in RULES.items():
        is_on_calls = rule.startswith(("call", "loop", "repeated_failure"))
        records, base = (caller.records, bare_calls) if is_on_calls else (chain.records, bare)
        print(f"{name:<45}{cost_us(folder, rule, records) - base:>+6,.0f} µs")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
