"""The demo's guarded agent. It pays insurance claims, and would retry a failed one for ever."""

import time

from statelog import Agent, Cause, Denied, Log

AGENT_ID = "claims-1"
BEFORE_PAYING = "before_paying"
STEP_SECONDS = 0.3
CLAIMS = {"claim-a": 120, "claim-b": 9000, "claim-c": 340}


class Bank:
    """Stands for the world outside the agent, which no rollback undoes."""

    def __init__(self) -> None:
        self.is_down = True
        self.paid: list[int] = []

    def pay(self, amount: int) -> None:
        if self.is_down:
            raise ConnectionError("The bank does not answer.")
        self.paid.append(amount)


def open_claims(log: Log) -> Agent:
    initial = {"to_pay": CLAIMS, "paid": [], "for_a_person": [], "failed_attempts": []}
    agent = log.agent(AGENT_ID, type="claims", initial=initial, resume="never")
    agent.checkpoint(BEFORE_PAYING)
    return agent


def pay_claims(agent: Agent, bank: Bank) -> None:
    with agent:
        while agent.state["to_pay"]:
            time.sleep(STEP_SECONDS)  # A model would think here.
            agent.guard()
            _pay_next(agent, bank)


def _pay_next(agent: Agent, bank: Bank) -> None:
    claim, amount = next(iter(agent.state["to_pay"].items()))
    call = {"claim": claim, "amount": amount}
    try:
        agent.guard(Cause("tool_call", "payout", input=call), wait=True)
        bank.pay(amount)
    except Denied as refusal:
        if refusal.rules:
            with agent.mutate("passed_to_a_person") as state:
                del state["to_pay"][claim]
                state["for_a_person"].append(claim)
    except ConnectionError as error:
        with agent.mutate("payout_failed", cause=Cause("tool_call", "payout", error=error)) as state:
            state["failed_attempts"].append(claim)
    else:
        with agent.mutate("paid", cause=Cause("tool_call", "payout", output="paid")) as state:
            del state["to_pay"][claim]
            state["paid"].append(claim)
