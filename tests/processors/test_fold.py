"""The fold on records that come twice, late, damaged or from two writers, and across a restart."""

import hashlib
from contextlib import closing
from dataclasses import replace

import pytest

from statelog_schemas.record import record_hash
from statelog_schemas.state.ops import Op
from tests.support.audited import counting
from tests.support.chains import START_US, Chain
from tests.support.folding import Folding

SECOND_US = 1_000_000


@pytest.fixture
def fold(tmp_path):
    with closing(Folding(tmp_path)) as made:
        yield made


def test_duplicates_and_late_records_raise_nothing(fold):
    records = counting("a", 4).records
    assert fold.feed(*(records[at] for at in (0, 1, 1, 3, 4, 0))) + fold.wait(10) == []
    assert fold.feed(records[2]) + fold.wait(60) == []
    assert fold.state() == {"n": 4}


def test_a_gap_alerts_after_its_grace_and_heals_when_it_fills(fold):
    records = counting("a", 3).records
    fold.feed(records[0], *records[2:])
    assert fold.wait(16) == [("Gap", "firing", 1)]
    fold.restart()
    assert fold.feed(records[1]) == [("Gap", "resolved", 1)]
    assert fold.state() == {"n": 3}


@pytest.mark.parametrize("rehashed", [False, True])
def test_a_wrong_hash_or_an_op_that_does_not_fit_alerts_until_the_next_anchor(fold, rehashed):
    records = counting("a", 3, anchors=[3]).records
    wrong = replace(records[1], ops=[Op("replace", "/n", "7", "8")])
    wrong.hash = record_hash(wrong) if rehashed else wrong.hash
    assert fold.feed(records[0], wrong, records[2]) == [("BrokenChain", "firing", 1)]
    assert fold.state() == {"n": 0}
    assert fold.feed(records[3]) == [("BrokenChain", "resolved", 1)]
    assert fold.state() == {"n": 3}


def test_a_second_writer_is_one_alert_and_never_moves_the_state(fold):
    first = counting("a", 40)
    second = first.branch(2).add({"n": "rival"}).add({"n": "again"})
    assert fold.feed(*first.records, *second.records) == [("Divergence", "firing", 3)]
    assert fold.state() == {"n": 40}


def test_windows_and_open_alerts_survive_a_restart(tmp_path):
    with closing(Folding(tmp_path, "rules: [{alert: Fast, rate: {above: 5, per: 10s}}]")) as fold:
        records = counting("a", 7, step_us=1000).records
        assert fold.feed(*records[:4]) == []
        fold.restart()
        assert fold.feed(*records[4:6]) == [("Fast", "firing", 5)]
        fold.restart()
        assert fold.feed(*records[6:]) == []
        assert fold.wait(11) == [("Fast", "resolved", 5)]


def test_a_backlog_raises_no_stall(tmp_path):
    with closing(Folding(tmp_path, "rules: [{alert: Stall, stall: 5s}]")) as fold:
        records = counting("a", 1).records
        fold.feed(records[0])
        fold.now_us += 3600 * SECOND_US
        fold.processor.tick(fold.now_us, False)
        assert fold.feed(records[1]) == []
        assert fold.wait(6) == [("Stall", "firing", 1)]


def test_ended_and_idle_agents_leave_memory_and_are_followed_again(fold):
    idle, ended = counting("a", 1), counting("b", 1).add({"n": 1}, kind="end")
    fold.feed(idle.records[0], *ended.records)
    for seconds, left in ((0, 1), (700, 0)):
        fold.wait(seconds)
        fold.processor.save()
        assert fold.processor.stats()["agents_in_memory"] == left
    assert fold.feed(idle.records[1]) + fold.wait(60) == []
    assert fold.state() == {"n": 1}


def test_rules_reload_and_a_bad_file_leaves_the_old_ones(fold):
    records = counting("a", 3).records
    fold.feed(*records[:2])
    for text, record, expected in (
        ("rules: [{alert: Small, invariant: state.n != 2}]", records[2], ("Small", "firing", 2)),
        ("rules: [{alert: Small, invarient: x}]", records[3], ("Small", "resolved", 2)),
    ):
        fold.rules.write_text(text)
        assert fold.wait(1) + fold.wait(1) + fold.feed(record) == [expected]
    assert fold.processor.stats()["rules_rejected"] == 1


def forged(version, count, writer="stranger"):
    """Linked records that follow from nothing. The first has an anchor."""
    stranger = Chain("a", {}, writer=writer)
    stranger.head = replace(stranger.head, version=version - 1, hash=b"?" * 32)
    for number in range(count):
        stranger.add({"n": -number}, anchor_reason="" if number else "checkpoint")
    return stranger.records[1:]


@pytest.mark.parametrize("anchored", [True, False])
@pytest.mark.parametrize(("version", "count", "writer"), [(10**12, 3, "w1"), (50, 1, "x"), (50, 3, "x")])
def test_a_stray_leaves_the_head_the_gap_alert_and_the_rules_to_the_true_line(
    tmp_path, version, count, writer, anchored
):
    with closing(Folding(tmp_path, "rules: [{alert: Small, invariant: state.n < 4}]")) as fold:
        records = counting("a", 4).records
        fold.feed(*records[:3], *forged(version, count + (not anchored), writer)[not anchored :])
        fold.wait(20)
        fold.restart()
        assert ("Small", "firing", 4) in fold.feed(*records[3:])
        fold.wait(600)
        assert (fold.state(), fold.agent().fold.top) == ({"n": 4}, 4)
        assert [found.alert.rule for found in fold.agent().alerts.values()] == ["Small"]
        assert {alert.rule for alert in fold.alerts} <= {"Small", "Gap"}
        assert (version, count) == (50, 3) or {alert.rule for alert in fold.alerts} == {"Small"}


def test_records_that_fill_a_gap_late_are_judged_too(tmp_path):
    with closing(Folding(tmp_path, "rules: [{alert: Small, invariant: state.n != 2}]")) as fold:
        records = counting("a", 5, anchors=[4]).records
        assert fold.feed(records[0], *records[4:]) == []
        assert fold.feed(*records[1:4]) == [("Small", "firing", 2), ("Small", "resolved", 2)]
        assert (fold.wait(60), fold.state(), fold.agent().fold.others) == ([], {"n": 5}, [])


LASTING = "rules: [{alert: High, invariant: state.n < 1, for: 10s}, {alert: Fixed, immutable: /goal}]"


@pytest.mark.parametrize("jump_us", [365 * 86_400 * SECOND_US, -365 * 86_400 * SECOND_US])
@pytest.mark.parametrize("wrong", [1, 2])
def test_one_record_from_a_wrong_clock_moves_no_deadline_and_dates_no_alert(tmp_path, jump_us, wrong):
    """Version 1 begins two alerts. Either it has the wrong time, or the record after it."""
    chain, seen = Chain("a", {"n": 0, "goal": "x"}), {}
    with closing(Folding(tmp_path, LASTING)) as fold:
        fold.feed(chain.records[0])
        for second in (*range(1, 13), 300, 302):
            fold.now_us = START_US + second * SECOND_US
            chain.head = replace(chain.head, time_us=0)  # Or the chain would keep the time from going back.
            chain.add({"n": second, "goal": "y"}, time_us=fold.now_us + jump_us * (second == wrong))
            seen |= {
                change[:2]: second for change in fold.feed(chain.records[-1]) if change[0] != "ClockSkew"
            }
            fold.restart()
    assert chain.records[wrong].time_us == START_US + wrong * SECOND_US + jump_us
    assert seen == {
        ("High", "pending"): 1,
        ("High", "firing"): 11,
        ("Fixed", "firing"): 1,
        ("Fixed", "resolved"): 302,
    }
    assert all(START_US < each.started_us <= each.updated_us <= fold.now_us for each in fold.alerts)


def test_an_alert_that_began_before_the_clock_was_first_set_waits_its_full_time(tmp_path):
    chain = Chain("a", {"n": 1}, start_us=START_US - 365 * 86_400 * SECOND_US)
    with closing(Folding(tmp_path, LASTING)) as fold:
        assert fold.feed(chain.records[0]) + fold.wait(1) == [("High", "pending", 0)]
        assert fold.feed(chain.add({"n": 2}, time_us=fold.now_us).records[-1]) + fold.wait(8) == []
        assert fold.wait(1) == [("High", "firing", 0)]


def test_an_erased_agent_leaves_no_id_and_no_plain_hash_of_it_and_stays_away(fold):
    records = counting("erased-agent", 2).records
    fold.feed(*records[:2])
    fold.processor.save()
    fold.processor.erase("erased-agent")
    fold.restart()
    fold.feed(*records)
    fold.restart()
    assert fold.agent("erased-agent") is None
    stored = b"".join(file.read_bytes() for file in fold.folder.glob("snapshots.*"))
    assert b"erased-agent" not in stored
    assert hashlib.sha256(b"erased-agent").hexdigest().encode() not in stored


def test_an_ended_agent_takes_little_room_and_can_be_reopened(fold):
    text = " ".join(f"word{number % 500}" for number in range(20_000))
    chains = [Chain(f"a{number}", {"text": text}).add({"text": text}, kind="end") for number in range(20)]
    fold.feed(*(record for chain in chains for record in chain.records))
    fold.restart()
    assert sum(file.stat().st_size for file in fold.folder.glob("snapshots.*")) < 20 * len(text) / 10
    assert fold.feed(chains[0].add({"text": text + "!"}).records[-1]) == []
    assert fold.state("a0") == {"text": text + "!"}
