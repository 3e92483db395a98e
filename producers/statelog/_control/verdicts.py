"""Waiting for the rules to judge a call that has been logged as a proposal."""

import os
import time
from collections.abc import Callable

from statelog import _cancellation
from statelog._control.listener import Listener
from statelog.errors import Denied
from statelog_schemas.api.guarding import AskVerdict, VerdictAnswer
from statelog_schemas.backoff import Backoff
from statelog_schemas.errors import StatelogError, Unavailable

# A short poll lets a cancelled task's thread end soon.
POLL_SECONDS = 1.0
ANSWER_SECONDS = 1.0
RECHECK_SECONDS = 0.1


def new_proposal() -> str:
    return os.urandom(16).hex()


def judge(listener: Listener, agent_id: str, proposal: str, going_unjudged: Callable[[str], object]) -> bool:
    """Raises Denied. Returns whether the proposal has set off a pause or a stop.

    `going_unjudged` is told why, if the call is to be made without a verdict.
    """
    try:
        answer = _verdict(listener, agent_id, proposal)
    except StatelogError as error:
        if listener.delivery.options.when_unanswered == "allow":
            if not _cancellation.is_requested():
                going_unjudged(str(error))
            return False
        raise Denied(f"The call was refused, because it could not be judged. {error}", rules=[]) from None
    if answer["verdict"] == "allow":
        return answer["held"]
    reasons = " ".join(
        f"The rule {each['rule']} refused the call. {each['reason']}" for each in answer["denials"]
    )
    rules = [each["rule"] for each in answer["denials"]]
    raise Denied(reasons or "The call was refused.", rules=rules, held=answer["held"])


def _verdict(listener: Listener, agent_id: str, proposal: str) -> VerdictAnswer:
    http, shipper = listener.connection(), listener.delivery.shipper
    if http is None or shipper is None:
        raise Unavailable(listener.error or "The Log was closed.")
    seconds = listener.delivery.options.verdict_timeout_seconds
    deadline, backoff, trouble = time.monotonic() + seconds, Backoff(0.05, 0.5), ""
    while (left := deadline - time.monotonic()) > 0 and not (
        listener.is_closed or _cancellation.is_requested()
    ):
        shipper.hurry()
        request = AskVerdict(agent=agent_id, proposal=proposal, wait_seconds=min(left, POLL_SECONDS))
        try:
            answer = http.ask(request, timeout=request.wait_seconds + ANSWER_SECONDS)
        except Unavailable as outage:
            trouble = str(outage)
            time.sleep(min(left, backoff.after_failure()))
        else:
            if answer["verdict"] == "allow" and listener.error:
                # After an outage a verdict may be first to arrive, and a pause from before not be known yet.
                trouble = f"Whether a directive holds the agent is not known. {listener.error}"
                time.sleep(min(left, RECHECK_SECONDS))
            elif answer["verdict"] != "unknown":
                return answer
    why = trouble or shipper.error or "The rules may be behind."
    raise Unavailable(f"No verdict came within {seconds:g} s. {why}")
