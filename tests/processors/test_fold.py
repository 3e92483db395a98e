"""The fold on records that come twice, late, damaged or from two writers, and across a restart."""

from contextlib import closing
from dataclasses import replace

import pytest

from statelog_processors.local import LocalProcessor
from statelog_schemas.record import record_hash
from statelog_schemas.state.ops import Op
from tests.support.audited import counting
from tests.support.chains import START_US

SECOND_US = 1_000_000


class Fold:
    """A processor with a clock that the test moves."""

    def __init__(self, folder, rules=None):
        self.folder, self.rules, self.position, self.now_us = folder, folder / "rules.yml", 0, START_US
        self.rules.write_text(rules or "rules: []")
        self.processor = LocalProcessor(folder, self.rules)
        self.wait(0)

    def feed(self, *records):
        for record in records:
            self.position += 1
            self.processor.process(record, self.position, self.now_us)
        return self.wait(0)

    def wait(self, seconds):
        self.now_us += round(seconds * SECOND_US)
        self.processor.tick(self.now_us, True)
        return [(alert.rule, alert.status, alert.version) for alert in self.processor.take_alerts()]

    def state(self):
        return self.processor._agents.find("a").fold.head.state

    def restart(self):
        self.processor.save(everything=True)
        self.close()
        self.processor = LocalProcessor(self.folder, self.rules)

    def close(self):
        self.processor.close()


@pytest.fixture
def fold(tmp_path):
    with closing(Fold(tmp_path)) as made:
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
    with closing(Fold(tmp_path, "rules: [{alert: Fast, rate: {above: 5, per: 10s}}]")) as fold:
        records = counting("a", 7, step_us=1000).records
        assert fold.feed(*records[:4]) == []
        fold.restart()
        assert fold.feed(*records[4:6]) == [("Fast", "firing", 5)]
        fold.restart()
        assert fold.feed(*records[6:]) == []
        assert fold.wait(11) == [("Fast", "resolved", 5)]


def test_a_backlog_raises_no_stall(tmp_path):
    with closing(Fold(tmp_path, "rules: [{alert: Stall, stall: 5s}]")) as fold:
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
