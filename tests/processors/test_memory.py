"""The limit on a stage's memory holds for all that is kept of an agent, and not only for its state."""

import gc
import tracemalloc

import pytest

from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_processors.rules.loader import load_rules
from statelog_schemas.record import RecordCause, decode_record
from tests.support.chains import START_US, Chain

LIMIT_BYTES = 50_000


def calling(agent_id, calls, notes):
    chain = Chain(agent_id, {"step": 0, "notes": notes})
    for step in range(1, calls + 1):
        cause = RecordCause("tool_call", "read", f"call_{step}", f'{{"page":{step}}}')
        chain.add_logged({"step": step, "notes": notes}, cause=cause)
    return chain.messages


@pytest.mark.parametrize(
    ("calls", "notes"), [(1, ""), (35, ""), (1, "x" * 5000)], ids=["new", "busy", "large"]
)
def test_agents_past_the_limit_leave_memory(calls, notes):
    messages = [each for number in range(60) for each in calling(f"agent-{number}", calls, notes)]
    stages = Stages(load_rules(None), NoTable())
    agents = stages.agents
    tracemalloc.start()
    try:
        for position, message in enumerate(messages):
            agents.process(decode_record(message), position, START_US)
        for key in agents.plan(START_US, everything=True)[0]:
            agents.take_rows(key, START_US)
        agents.evict(START_US, LIMIT_BYTES)
        gc.collect()
        with_agents = tracemalloc.get_traced_memory()[0]
        agents.evict(START_US, 0)
        gc.collect()
        held = with_agents - tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert LIMIT_BYTES / 2 < held < 5 * LIMIT_BYTES
