"""The recorded agent runs as causes and as chains of records."""

import json

from statelog_schemas.record import RecordCause
from tests.support.chains import Chain
from tests.support.shared import recorded_runs

_KINDS = {"assistant": "llm_call", "tool": "tool_result", "user": "user_input", "system": "system"}


def cause_of(step, number):
    """The statelog.Cause of a run's step. `number` is the step's place, and makes the id of a call."""
    from statelog import Cause

    return Cause(**_fields(step, number))


def chain_of(run, **options):
    loader = recorded_runs()
    chain = Chain(run["run"], loader.initial_state(run), agent_type=run["run"].partition("/")[0], **options)
    for number, step in enumerate(loader.steps(run), 1):
        fields = _fields(step, number)
        arguments = json.dumps(fields.pop("input")) if "input" in fields else ""
        chain.add(step.state, intent=step.kind, cause=RecordCause(**fields, input=arguments))
    return chain


def _fields(step, number):
    if step.tool_input is None:
        return {"kind": _KINDS[step.kind], "name": step.tool or step.actor}
    return {"kind": "tool_call", "name": step.tool, "id": f"call-{number}", "input": step.tool_input}
