"""The demo's agents. They need no model: their choices come from a seeded generator."""

import random
import time
from collections.abc import Iterator
from itertools import zip_longest

from statelog import Agent, Cause, Log, Replica

RUNAWAY = "loan-17"
WAREHOUSES = ("warehouse-east", "warehouse-west")
STEP_SECONDS = 0.25

Script = Iterator[None]


def run_fleet(log: Log) -> None:
    """Let the agents take turns, each one step at a time."""
    chance = random.Random(17)
    scripts = [
        *(_loan(log, f"loan-{number}", chance) for number in range(10, 20)),
        *(_support(log, f"support-{number}", chance) for number in range(1, 7)),
        _warehouses(log, chance),
    ]
    for _ in zip_longest(*scripts):
        time.sleep(STEP_SECONDS)


def _tool(name: str, call_id: str, **arguments: object) -> Cause:
    return Cause(kind="tool_call", name=name, id=call_id, input=arguments)


def _loan(log: Log, agent_id: str, chance: random.Random) -> Script:
    initial = {"status": "received", "amount": chance.randrange(5, 60) * 1000, "risk": 0.0, "checks": []}
    tags = {"customer": f"c-{chance.randrange(100, 999)}"}
    agent = log.agent(agent_id, type="loan", initial=initial, tags=tags, resume="never")
    for check in ("identity", "income", "credit"):
        yield
        with agent.mutate(f"checked_{check}", cause=_tool(f"{check}_check", f"{agent_id}/{check}")) as state:
            state["status"] = "checking"
            state["checks"].append(check)
            state["risk"] = round(state["risk"] + chance.uniform(0.02, 0.2), 3)
    yield
    agent.checkpoint("before_decision")
    if agent_id == RUNAWAY:
        # The fault: it takes each stale answer for a new finding, and asks again at once.
        for attempt in range(1, 181):
            cause = _tool("credit_check", f"{agent_id}/retry-{attempt}", bureau="b", attempt=attempt)
            with agent.mutate("rescored_applicant", cause=cause) as state:
                state["risk"] = round(state["risk"] + 0.005, 3)
            if attempt % 30 == 0:
                yield
        return
    with agent.mutate("decided", cause=Cause(kind="llm_call", name="underwriter")) as state:
        state["status"] = "approved" if state["risk"] < 0.35 else "review"
    yield
    agent.end()


def _support(log: Log, agent_id: str, chance: random.Random) -> Script:
    order = f"order-{chance.randrange(1000, 9999)}"
    agent = log.agent(agent_id, type="support", initial={"status": "open", "messages": []}, resume="never")
    turns = [
        ("heard_customer", Cause(kind="user_input", name="chat"), "user", f"Where is {order}?"),
        ("looked_up_order", _tool("find_order", f"{agent_id}/find", order=order), "tool", "Shipped today."),
        ("answered", Cause(kind="llm_call", name="assistant"), "assistant", "It left the warehouse today."),
    ]
    for intent, cause, role, text in turns:
        yield
        with agent.mutate(intent, cause=cause) as state:
            state["messages"].append({"role": role, "content": text})
        yield
    agent.record({**agent.state, "status": "solved"}, intent="closed_ticket")
    agent.end()


def _warehouses(log: Log, chance: random.Random) -> Script:
    """Two sites pick from one inventory. They tell each other of every pick, until their link fails."""
    initial = {"stock": {"bolts": 400, "panels": 120, "valves": 60}, "picked": 0}
    sites = [log.agent(name, type="warehouse", initial=initial, resume="never") for name in WAREHOUSES]
    east, west = (site.share("inventory", "/stock", merge={"/*": "counter"}) for site in sites)
    for pick in range(6):
        yield
        _pick(sites[pick % 2], chance.choice(["bolts", "panels"]), chance.randint(1, 5))
        _exchange(east, west)
    for site, count in zip(sites, (25, 30), strict=True):
        yield
        _pick(site, "valves", count)
    yield
    _exchange(east, west)
    for site in sites:
        site.end()


def _pick(site: Agent, item: str, count: int) -> None:
    with site.mutate(
        "picked", cause=_tool("pick", f"{site.id}/{site.version}", item=item, count=count)
    ) as state:
        state["stock"][item] -= count
        state["picked"] += count


def _exchange(one: Replica, other: Replica) -> None:
    one.merge(other.deltas(one.seen))
    other.merge(one.deltas(other.seen))
