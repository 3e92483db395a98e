"""All that an agent holds, as one typed state: python examples/full_agent.py [URL]

Without a URL it keeps only its journal. Run it twice, and it resumes.
"""

import hashlib
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import statelog
from statelog import Cause


@dataclass
class Artifact:
    """Something too large for the state, which is kept elsewhere."""

    sha256: str
    uri: str


@dataclass
class Task:
    goal: str
    status: str = "pending"


@dataclass
class State:
    conversation: list[dict[str, str]] = field(default_factory=list)
    tool_calls: dict[str, dict[str, Any]] = field(default_factory=dict)
    context: list[dict[str, Any]] = field(default_factory=list)
    plan: list[Task] = field(default_factory=list)
    reasoning: str = ""
    model: dict[str, Any] = field(
        default_factory=lambda: {"name": "small", "temperature": 0.2, "api_key": None}
    )
    workflow: dict[str, Any] = field(default_factory=lambda: {"node": "start", "turn": 0})
    locks: dict[str, set[str]] = field(default_factory=lambda: {"held": set(), "waiting": set()})
    outbox: deque[str] = field(default_factory=lambda: deque(maxlen=100))
    kv_cache: Artifact | None = None


def take_turn(agent: statelog.Agent, question: str) -> None:
    with agent.mutate("planned", cause=Cause("user_input", "chat", input=question)) as state:
        state.model["api_key"] = "sk-never-logged"
        state.conversation.append({"role": "user", "content": question})
        state.plan = [Task("find the policy", "running"), Task("refund")]
        state.reasoning += "The policy decides, so read it first. "
        state.workflow.update(node="retrieve", turn=state.workflow["turn"] + 1)

    call = Cause("tool_call", "search", id=f"call-{agent.version}", input={"query": question})
    with agent.mutate("retrieved", cause=call) as state:
        state.tool_calls[call.id] = {"name": call.name, "status": "complete"}
        state.context = [{"source": "policies/refunds", "score": 0.91, "text": "Refunds take 30 days."}]
        state.plan[0].status = "complete"
        state.kv_cache = Artifact(hashlib.sha256(b"many gigabytes").hexdigest(), "s3://caches/support-1")

    agent.checkpoint("before_refund")
    with agent.transaction():
        with agent.mutate("locked_order") as state:
            state.locks["held"].add("order-7")
        with agent.mutate("refunded", cause=Cause("tool_call", "refund", input={"order": 7})) as state:
            state.plan[1].status, state.workflow["node"] = "complete", "done"
            state.outbox.append("Your refund is on its way.")
            state.locks["held"].clear()


with statelog.Log(*sys.argv[1:2], metadata={"agent_version": "1.4.0", "deployment": "canary"}) as log:
    support = log.agent(
        "support-1",
        type="support",
        initial=State(),
        validate=lambda state: sum(task.status == "running" for task in state.plan) <= 1,
        checkpoints=statelog.Checkpoints(every=100, intents=["refunded"]),
        on_resume=lambda agent: print(f"Resumed at version {agent.version}."),
    )
    take_turn(support, "Can I get a refund for order 7?")
    print(f"Version {support.version}, turn {support.state.workflow['turn']}: {support.state.outbox[-1]}")
