"""Records of a made-up fleet, for the store's benchmarks.

Each mutation changes two or three scalar fields, and has an intent and a cause with a random id and
an input.
"""

import random

from statelog_schemas.record import RecordCause
from tests.support.chains import Chain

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
