"""Three loan agents that began half an hour ago, with one of everything that an audit looks for."""

from statelog_schemas.record import RecordCause
from statelog_schemas.times import now_us
from tests.support.chains import Chain

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"


def loans():
    common = {"agent_type": "loan", "start_us": now_us() - 1800_000_000}
    check = RecordCause("tool_call", "credit_check", "call_1", '{"bureau":"a"}')
    reviewed = Chain("loan-17", {"risk": 0.1, "status": "new"}, tags={"customer": "c-9"}, **common)
    reviewed.add({"risk": 0.9, "status": "review"}, intent="scored", cause=check, trace_id=TRACE)
    reviewed.add({"risk": 0.9, "status": "review"}, kind="checkpoint", intent="before_payout")
    reviewed.add(
        {"risk": 0.8, "status": "review"}, cause=RecordCause("tool_call", "payout", "call_2", "", "No.")
    )
    reviewed.add({"risk": 0.9, "status": "review"}, kind="undo")
    reviewed.add({"risk": 0.9, "status": "approved"}).add({"risk": 0.9, "status": "approved"}, kind="end")

    hasty = Chain("loan-18", {"status": "new"}, **common).add({"status": "approved"})
    hasty.add({"status": "approved", "n": 1})
    holed = Chain("loan-19", {"status": "new"}, step_us=2_000_000, **common)
    holed.add({"status": "new", "n": 1}).add({"status": "new", "n": 2})
    del holed.records[1], holed.messages[1]
    return [reviewed, hasty, hasty.branch(0).add({"status": "declined"}), holed]
