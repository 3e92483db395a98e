"""What each agent of a chaos run does. A version's change follows from the seed, so a checker can redo it."""

import random

from statelog import Cause

RULES = """\
rules:
  - alert: RiskOutOfRange
    agents: {type: chaos}
    invariant: "state.risk <= 1.0"
  - alert: Looping
    agents: {type: chaos}
    loop: {repeats: 3}
  - alert: BigPayout
    agents: {type: guarded}
    call: "call.name != 'payout' || call.input.amount <= 500"
    action: deny
  - alert: TooManyPayouts
    agents: {type: guarded, id: "*-0"}
    invariant: "state.payouts < 40"
    action: stop
"""
# Guarded agents propose these amounts by chance. The rules refuse the last, and stop each agent "...-0".
GUARDED, AMOUNTS = "guarded", (*range(100, 110), 900)
# Each agent breaks the invariant for one version in so many, and loops once in so many.
RISK_EVERY, LOOP_EVERY = 37, 50
# One agent of each process holds more than a topic takes, and replaces it once in so many versions.
LARGE_EVERY, LARGE_BYTES = 40, 1_200_000


def initial():
    return {"risk": 0.0, "steps": 0, "notes": "", "recent": []}


def change(state, seed, agent_id, version):
    chance = random.Random(f"{seed} {agent_id} {version}")
    state["steps"] += 1
    state["risk"] = 2.0 if version % RISK_EVERY == 0 else chance.random()
    if chance.random() < 0.3:
        state["notes"] += f" {chance.getrandbits(64):x}"
    if chance.random() < 0.5:
        state["recent"].append({"version": version, "text": chance.randbytes(chance.randrange(200)).hex()})
    if agent_id.endswith("-0") and version % LARGE_EVERY == 1:
        state["large"] = chance.randbytes(LARGE_BYTES // 2).hex()
    if len(state["recent"]) > 8:
        del state["recent"][0]


def cause(version):
    repeating = version > LOOP_EVERY and version % LOOP_EVERY in (1, 2)
    query = version - version % LOOP_EVERY if repeating else version
    return Cause(kind="tool_call", name="search", id=f"call-{version}", input={"query": query})


def planted(last):
    """How often each rule must fire on an agent that got as far as a version."""
    return {"RiskOutOfRange": last // RISK_EVERY, "Looping": max(0, (last - 2) // LOOP_EVERY)}
