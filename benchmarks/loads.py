"""The records that the benchmarks run on. A load is a list of agent ids and messages, in order of time.

Small records come from a made-up fleet. Each changes two or three scalar fields, and has an intent and a
cause with a random id and an input. Real ones are the steps of the recorded runs, and what the adapters
write.
"""

import json
import random
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import statelog
from statelog_schemas.record import RecordCause, encode_record, record_hash
from statelog_schemas.record.model import ZERO_HASH
from statelog_schemas.times import now_us
from tests.support import journals, shared
from tests.support.chains import Chain
from tests.support.frameworks import FRAMEWORKS, Say, Use, driver
from tests.support.runs import chain_of
from tests.support.server import Server

SPAN_US = 50_000_000

TYPES = ("loan", "support", "warehouse")
STATUSES = ("new", "scoring", "review", "approved", "declined")
STEPS = (
    ("scored_applicant", "credit_check"),
    ("checked_income", "payroll_lookup"),
    ("compared_offers", "rate_table"),
    ("asked_customer", "send_message"),
)


def agent(agent_id, records, start_us, span_us, extra=None):
    """One agent whose records are spread evenly over a span of time, give or take a little."""
    chance = random.Random(agent_id)
    state = {"step": 0, "risk": 0.5, "status": "new", "goal": "Decide on the application.", **(extra or {})}
    step_us = span_us // records
    writer = f"{chance.getrandbits(64):016x}"
    chain = Chain(agent_id, state, start_us=start_us, agent_type=chance.choice(TYPES), writer=writer)
    for version in range(1, records):
        state = {**chain.head.state, "step": version, "risk": round(chance.random(), 3)}
        if chance.random() < 0.5:
            state["status"] = chance.choice(STATUSES)
        intent, tool = chance.choice(STEPS)
        cause = RecordCause("tool_call", tool, f"call_{chance.getrandbits(64):016x}", f'{{"page":{version}}}')
        time_us = start_us + version * step_us + chance.randrange(step_us)
        chain.add_logged(state, intent=intent, cause=cause, time_us=time_us)
    return chain


def interleaved(chains):
    """Each record with its message, in order of time."""
    pairs = (pair for chain in chains for pair in zip(chain.records, chain.messages, strict=True))
    return sorted(pairs, key=lambda pair: pair[0].time_us)


def keyed(chains):
    """Each agent's id and message, in order of time. Only these are kept, to spare memory."""
    timed = [
        (record.time_us, record.agent_id, message)
        for each in chains
        for record, message in interleaved([each])
    ]
    return [(key, message) for _, key, message in sorted(timed, key=lambda each: each[0])]


def small(agents, records, padding=0, prefix="agent"):
    def extra(number):
        return {"notes": random.Random(number).randbytes(padding // 2).hex()} if padding else {}

    start_us = now_us() - SPAN_US
    return keyed(agent(f"{prefix}-{n}", records, start_us, SPAN_US, extra(n)) for n in range(agents))


def large(agents, records):
    """The same changes, in agents that each also hold the 1 MB document."""
    document, start_us = json.loads(shared.data("large_state.json").read_bytes()), now_us() - SPAN_US
    return keyed(agent(f"large-{n}", records, start_us, SPAN_US, document) for n in range(agents))


def real(copies):
    runs, start_us = list(shared.recorded_runs().runs()), now_us() - SPAN_US
    named = ({**run, "run": f"{run['run']}#{copy}"} for copy in range(copies) for run in runs)
    return keyed(chain_of(run, start_us=start_us, step_us=300_000) for run in named)


@cache
def pages():
    """The recorded runs' text in pieces of 1 KB, without repeated prompts, which would compress well."""
    runs = shared.recorded_runs().runs(source="who-and-when")
    text = "\n".join(dict.fromkeys(step["message"]["content"] for run in runs for step in run["steps"]))
    return [text[at : at + 1000] for at in range(0, len(text) - 1000, 1000)]


def read(page: int) -> str:
    """Read a page."""
    return pages()[page]


def adapters(copies, runs=5, calls=20):
    """In each framework, a scripted model has a tool read some pages. The runs are copied under other ids."""
    written = []
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), quiet=True) as server,
        statelog.Log(server.url, journal=Path(folder, "journal")) as log,
    ):
        for number, framework in enumerate(FRAMEWORKS * runs):
            uses = [Use(("read", {"page": number * calls + page})) for page in range(calls)]
            driver(framework, log, f"run-{number}", [*uses, Say("Done.")], tools=[read]).say("Read it all.")
            written.append(journals.records(log, f"run-{number}"))
    start_us = now_us() - SPAN_US
    copied = [each for copy in range(copies) for run in written for each in _copied(run, copy, start_us)]
    return [(each.agent_id, encode_record(each)) for each in sorted(copied, key=lambda each: each.time_us)]


def _copied(records, copy, start_us):
    hashes = {ZERO_HASH: ZERO_HASH}
    for old in records:
        new = replace(old, agent_id=f"{copy}-{old.agent_id}", prev_hash=hashes[old.prev_hash])
        new.time_us = start_us + 300_000 * old.version
        if old.anchor:
            new.anchor = old.anchor._replace(previous_hash=hashes[old.anchor.previous_hash])
        new.hash = hashes[old.hash] = record_hash(new)
        yield new


def compared():
    """The name and the records of each load on which releases and peers are compared."""
    for name, make in (
        ("small", lambda: small(2000, 100)),
        ("real runs", lambda: real(3)),
        ("adapters", lambda: adapters(30)),
    ):
        load = make()
        print(f"{len(load):,} records, {name}, of {sum(len(each) for _, each in load) // len(load):,} bytes")
        yield load
