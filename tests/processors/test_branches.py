"""An agent on a losing branch is still acting, so its rules still run."""

from contextlib import closing

import pytest

from statelog_schemas.record import RecordCause
from tests.support.audited import counting
from tests.support.chains import Chain
from tests.support.folding import Folding

RULES = """rules:
  - {alert: Small, invariant: state.n < 100}
  - {alert: Loop, loop: {repeats: 3}}
  - {alert: Stall, stall: 5m}
"""


@pytest.fixture(params=["running", "restarted after each record"])
def fold(request, tmp_path):
    with closing(Folding(tmp_path, RULES)) as made:
        if request.param != "running":
            feed = made.feed

            def feed_and_restart(*records):
                changes = []
                for record in records:
                    changes += feed(record)
                    made.restart()
                return changes

            made.feed = feed_and_restart
        yield made


def overwritten(fold, agent, count=1):
    """An operator writes to the live agent, whose next record will lose."""
    operator = agent.branch(agent.head.version, "operator")
    for number in range(count):
        operator.add({"n": -1 - number})
    assert fold.feed(*operator.records) == []
    return operator


@pytest.mark.parametrize("writes", [1, 40])
def test_an_agent_that_an_operator_wrote_to_is_judged_on_its_own_state(fold, writes):
    agent = counting("a", 2)
    overwritten(fold, agent, writes)
    assert fold.feed(agent.add({"n": 3}).records[-1]) == [("Divergence", "firing", 3)]
    assert fold.feed(agent.add({"n": 500}).records[-1]) == [("Small", "firing", 4)]
    assert '"off_main_line":true' in fold.alerts[-1].values
    assert fold.feed(*agent.records) == []
    assert fold.feed(agent.add({"n": 5}).records[-1]) == [("Small", "resolved", 4)]
    assert fold.state() == {"n": -writes}


def test_its_rules_remember_what_it_did_before_the_operator_wrote(fold):
    def search(chain):
        return chain.add({"n": 0}, cause=RecordCause("tool_call", "search", f"{chain.head.version}", "1"))

    agent = search(search(Chain("a", {"n": 0})))
    overwritten(fold, agent)
    assert fold.feed(search(agent).records[-1]) == [("Divergence", "firing", 3), ("Loop", "firing", 3)]


def test_a_second_process_that_resumed_an_earlier_version_is_judged_too(fold):
    first = counting("a", 12, anchors=[8])
    second = first.branch(5).add({"n": 200}).add({"n": 201}, anchor_reason="checkpoint")
    assert fold.feed(*first.records, *second.records) == [("Divergence", "firing", 6), ("Small", "firing", 6)]


def test_a_branch_from_long_ago_is_judged_from_its_next_anchor(fold):
    first = counting("a", 40)
    second = first.branch(1).add({"n": 200}).add({"n": 201}, anchor_reason="checkpoint")
    assert fold.feed(*first.records, *second.records) == [("Divergence", "firing", 2), ("Small", "firing", 3)]


def test_two_lines_that_break_a_rule_at_one_version_get_an_alert_each(fold):
    first = counting("a", 2)
    second = first.branch(2).add({"n": 300})
    fold.feed(*first.add({"n": 200}).records, second.records[-1])
    assert len({alert.id for alert in fold.alerts if (alert.rule, alert.version) == ("Small", 3)}) == 2


def test_an_agent_that_is_busy_on_a_branch_has_not_stalled_and_a_quiet_branch_lets_go(fold):
    agent = counting("a", 2)
    overwritten(fold, agent)
    for number in range(3):
        fold.wait(200)
        fold.feed(agent.add({"n": 500 + number}, time_us=fold.now_us).records[-1])
    assert {alert.rule for alert in fold.alerts} == {"Divergence", "Small"}
    assert fold.wait(301) == [("Stall", "firing", 3)]
    assert fold.wait(3600) == [("Small", "resolved", 3)]


def test_a_resolve_by_another_writer_does_not_hide_the_true_agent(fold):
    agent = counting("a", 5)
    forger = agent.branch(1, "forger").add({"n": -1}).add({"n": -2}, kind="resolve", anchor_reason="resolve")
    fold.feed(*agent.records, *forger.records[2:])
    assert fold.state() == {"n": -2}
    changes = fold.feed(agent.add({"n": 500}).records[-1])
    assert changes == [("Divergence", "firing", 6), ("Small", "firing", 6)]


def test_a_branch_that_a_resolve_keeps_brings_its_open_alerts_along(fold):
    agent = counting("a", 2)
    overwritten(fold, agent)
    fold.feed(agent.add({"n": 500}).records[-1])
    agent.add({"n": 500}, kind="resolve", anchor_reason="resolve")
    assert fold.feed(agent.records[-1]) == [("Divergence", "resolved", 3)]
    assert fold.feed(agent.add({"n": 1}).records[-1]) == [("Small", "resolved", 3)]


def test_endless_rivals_take_bounded_room(tmp_path):
    agent = counting("a", 3)
    with closing(Folding(tmp_path, RULES)) as fold:
        fold.feed(*agent.records)
        fold.feed(
            *(agent.branch(2, f"rival{number}").add({"n": -number}).records[-1] for number in range(300))
        )
        assert (len(fold.agent().fold.others), len(fold.agent().side_watches)) == (32, 8)
        assert ("Small", "firing", 4) in fold.feed(agent.add({"n": 500}).records[-1])
