"""Valid chains of records, written without a journal or a network."""

from dataclasses import replace

from statelog_schemas.record import Record, chain
from statelog_schemas.state import values
from statelog_schemas.state.diff import diff_ops

START_US = 1_700_000_000_000_000


class Chain:
    """`Chain("a", {"n": 0}).add({"n": 1}, intent="counted")`. Keywords are fields of the record."""

    def __init__(self, agent_id, initial, *, step_us=1_000_000, start_us=START_US, **common):
        self.common = {"agent_id": agent_id, "agent_type": "test", "writer": "w1", **common}
        self.step_us = step_us
        self.head = chain.Head(time_us=start_us - step_us)
        self.records, self.messages, self.states = [], [], []
        self.add(initial, kind="init")

    def add(self, state, **fields):
        self.add_logged(values.encode(state, like=self.head.state), **fields)
        self.states.append(values.decode(self.head.state))
        return self

    def add_logged(self, logged, *, anchor_reason="", resources=None, **fields):
        """Costs the size of the change, and keeps no copy in `states`."""
        ops = diff_ops(self.head.state, logged) if self.records else []
        record = Record(**{**self.common, "time_us": self.head.time_us + self.step_us, "ops": ops, **fields})
        self.head, message = chain.extend(
            self.head, record, logged, anchor_reason=anchor_reason, resources=resources
        )
        self.records.append(record)
        self.messages.append(message)

    def branch(self, version, writer="w2"):
        """A second writer that resumed this agent at a version."""
        other = object.__new__(Chain)
        other.common, other.step_us = {**self.common, "writer": writer}, self.step_us
        other.records, other.messages = self.records[: version + 1], self.messages[: version + 1]
        other.states = self.states[: version + 1]
        other.head = chain.replay(other.records)
        return other


def stray(source, version, writer="stranger", anchored=True, **fields):
    """A sound record for the agent of a Chain, which follows none of its records."""
    ghost = source.branch(0, writer)
    ghost.head = replace(ghost.head, version=version - 1, hash=b"\x07" * 32)
    return ghost.add({"n": "stray"}, anchor_reason="size" * anchored, **fields).records[-1]
