"""Checks that no directive of a chaos run was lost, and that no guarded call ran without a verdict."""

from statelog import History
from statelog_schemas.messages.verdicts import decode_verdict
from statelog_schemas.record.marks import PROPOSAL
from tests.chaos import script
from tests.chaos.checks import SETTLE_SECONDS
from tests.support.programs import eventually
from tests.support.workers import read_topic


def check_orders(stack, given):
    """`given` has the directives that the server acknowledged. This ends the guarded agents."""
    with History(stack.server.url) as history:
        stopped = eventually(lambda: stack.supervise() or _stopped_by_rule(stack, history), SETTLE_SECONDS)
        # An order whose answer was lost counts too, so the server says which came last.
        kept = history.directives(ended=True)
        assert {each["id"] for each in given} <= {each["id"] for each in kept}
        last = {each["target"]: each for each in reversed(kept)}
        for directive in last.values():
            history.wait_until_obeyed(directive["id"], SETTLE_SECONDS)
        ran = [line for agents in stack.guarded for line in agents.stop()]
        history.sync(SETTLE_SECONDS)
        records = {name: list(history.records(name)) for agents in stack.guarded for name in agents.names}
    _all_were_allowed(stack, records, ran)
    for name, directive in last.items():
        _was_obeyed(directive, records[name], {call for _, call, _ in ran})
    return f"{len(given) + len(stopped)} directives, {len(ran)} guarded calls"


def _stopped_by_rule(stack, history):
    found = [each for each in history.directives() if each["rule"] == "TooManyPayouts"]
    assert sorted(each["target"] for each in found) == sorted(agents.names[0] for agents in stack.guarded)
    return found


def _all_were_allowed(stack, records, ran):
    verdicts = [decode_verdict(each.value()) for each in read_topic(stack.kafka, stack.kafka.verdicts)]
    allowed = {each.proposal for each in verdicts if not each.denials}
    proposals = {
        each.cause.id: each.ext[PROPOSAL] for own in records.values() for each in own if PROPOSAL in each.ext
    }
    assert any(each.denials for each in verdicts)
    for name, call, amount in ran:
        assert int(amount) != script.AMOUNTS[-1], f"{name} made a call that the rules refuse"
        assert proposals[call] in allowed, f"{name} made the call {call} without a verdict"


def _was_obeyed(directive, records, ran):
    obeying = [each for each in records if each.cause and each.cause.id == directive["id"]]
    if directive["action"] == "release":
        assert [each.kind for each in obeying] == ["rollback"], obeying
        assert [each for each in records if each.kind == "rollback"] == obeying, "It went back twice."
    else:
        later = {each.cause.id for each in records[obeying[0].version :] if each.cause}
        assert not later & ran, f"{directive['target']} made calls after its {directive['action']}"
