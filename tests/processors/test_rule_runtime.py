"""Rules that fail, run out of time, or meet a memory that an earlier release saved."""

import json
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field

import pytest

from statelog_processors.core.guard import TIMEOUT_BURST_SECONDS, TIMEOUT_SHARE
from statelog_processors.core.rule import GroupRule, Rule, RuleTimedOut
from statelog_processors.rules import loader
from statelog_schemas.messages.snapshots import decode_snapshot, encode_snapshot
from tests.support.audited import counting
from tests.support.chains import Chain
from tests.support.folding import Folding

RULES = "rules: [{alert: Probe, probe: {}}, {alert: Rises, monotonic: /n}]"


class Everyone(GroupRule):
    @dataclass
    class Memory:
        agents: list = field(default_factory=list)

    def on_facts(self, step, memory, facts):
        memory.agents += [fact for _, _, fact in facts]

    def forget(self, memory, agent_id):
        memory.agents = [each for each in memory.agents if each != agent_id]

    def due_us(self, memory):
        return 0


class Probe(Rule):
    """Alerts on an agent's third record, and uses every method that a kind can have."""

    kind, timed = "probe", True

    @dataclass
    class Memory:
        count: int = 0

    def __init__(self, settings):
        self.group_rule = Everyone()

    def on_record(self, step, memory):
        memory.count += 1
        step.tell("everyone", step.agent.key, names_agent=True)
        if memory.count == 3:
            step.violate("The third record.", {})

    def due_us(self, step, memory):
        return 0


@pytest.fixture
def fold(tmp_path, monkeypatch):
    monkeypatch.setitem(loader.KINDS, "probe", Probe)
    with closing(Folding(tmp_path, RULES)) as made:
        yield made


def failures(fold):
    return [alert for alert in fold.alerts if (alert.rule, alert.status) == ("RuleFailed", "firing")]


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Probe, name) for name in ("on_record", "on_timer", "due_us", "save", "restore")]
    + [(Everyone, name) for name in ("on_facts", "on_timer", "due_us", "save", "restore", "forget")],
)
def test_a_failure_in_any_method_is_reported_and_stops_nothing(fold, monkeypatch, owner, method):
    def fail(*_):
        raise ValueError("it broke")

    monkeypatch.setattr(owner, method, fail)
    agent = counting("a", 1).add({"n": 0})
    fold.feed(*agent.records[:2], *counting("gone", 0).records)
    fold.processor.erase("gone")
    fold.wait(1)
    fold.restart()
    assert ("Rises", "firing", 2) in fold.feed(agent.records[2]) + fold.wait(120)
    first = failures(fold)[0]
    assert first.notify
    assert json.loads(first.values) == {
        "rule": "Probe",
        "error": "ValueError: it broke" if owner is Probe else "ValueError",
    }
    assert (first.agent_id, first.agent_type) == (("a", "test") if owner is Probe else ("", "everyone"))
    assert b"gone" not in (fold.folder / "snapshots.sqlite").read_bytes()


def test_a_memory_that_is_not_json_is_reported_and_the_state_is_saved(fold, monkeypatch):
    monkeypatch.setattr(Probe, "save", lambda self, memory: {"count": object()})
    fold.feed(*counting("a", 1).records)
    fold.restart()
    assert "failed to save its memory" in failures(fold)[0].summary
    assert fold.state() == {"n": 1}


def test_every_agent_that_a_rule_fails_on_gets_an_alert_and_one_of_them_notifies(fold, monkeypatch):
    monkeypatch.setattr(Probe, "on_record", lambda *_: 1 / 0)
    fold.feed(*(record for number in range(50) for record in counting(f"a{number}", 3).records))
    assert [alert.agent_id for alert in failures(fold)] == [f"a{number}" for number in range(50)]
    assert [alert.agent_id for alert in failures(fold) if alert.notify] == ["a0"]


class Renamed(Probe):
    """The next release of Probe, which calls its count something else."""

    @dataclass
    class Memory:
        records: int = 0

    def on_record(self, step, memory):
        memory.records += 1
        if memory.records == 3:
            step.violate("The third record.", {})


class Versioned(Renamed):
    memory_version = 2


class Migrated(Versioned):
    def migrate(self, saved, version):
        return {"records": saved["count"]}


@pytest.mark.parametrize(
    ("release", "third", "reported"), [(Migrated, 2, 0), (Versioned, 4, 0), (Renamed, 4, 1)]
)
def test_a_renamed_field_is_migrated_or_starts_anew(fold, monkeypatch, release, third, reported):
    records = counting("a", 4).records
    fold.feed(*records[:2])
    monkeypatch.setitem(loader.KINDS, "probe", release)
    for record in records[2:]:
        fold.restart()
        fold.feed(record)
    assert [alert.version for alert in fold.alerts if alert.rule == "Probe"] == [third]
    assert len(failures(fold)) == reported


def test_a_memory_from_a_later_release_starts_anew(fold, monkeypatch):
    records = counting("a", 4).records
    monkeypatch.setitem(loader.KINDS, "probe", Migrated)
    fold.restart()
    fold.feed(*records[:2])
    monkeypatch.setitem(loader.KINDS, "probe", Probe)
    fold.restart()
    assert fold.feed(*records[2:]) == [("Probe", "firing", 4)]


def rewrite_row(fold, change):
    """Change the agent's saved row, as another release or a damaged disk would, and start again."""
    fold.restart()
    value = fold.processor._agents.table.get(0, "a")
    with closing(sqlite3.connect(fold.folder / "snapshots.sqlite")) as db, db:
        db.execute("UPDATE entries SET value = ? WHERE key = 'a'", (change(value),))
    fold.restart(save=False)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"format":2', '"format":3'),
        ('"main"', '"trunk"'),
        ('"fire_time_us"', '"fires_us"'),
        ('"intent"', '"why"'),
    ],
)
def test_bookkeeping_in_another_form_keeps_the_state_and_the_open_alerts(fold, old, new):
    def renamed(value):
        snapshot = decode_snapshot(value)
        assert old in snapshot.memory
        return encode_snapshot(snapshot._replace(memory=snapshot.memory.replace(old, new)))

    agent = Chain("a", {"n": 1}).add({"n": 0})
    assert fold.feed(*agent.records) == [("Rises", "firing", 1)]
    rewrite_row(fold, renamed)
    assert ("Rises", "resolved", 1) in fold.feed(agent.add({"n": 2}, anchor_reason="size").records[-1])
    assert fold.state() == {"n": 2}
    assert {alert.rule for alert in fold.alerts} <= {"Rises", "Probe"}


def test_an_unreadable_row_heals_at_the_next_anchor_and_its_revision_counts_on(fold):
    records = counting("a", 4, anchors=[4]).records
    fold.feed(*records[:3])
    rewrite_row(fold, lambda value: value[:40])
    fold.feed(*records[3:])
    assert (fold.state(), fold.agent().revision) == ({"n": 4}, 5)


class Slow(Rule):
    """Runs into a time limit of two seconds, on the test's own clock, for a state that says so."""

    kind, seconds, tried = "probe", 0.0, ()

    def __init__(self, settings):
        pass

    def on_record(self, step, memory):
        Slow.tried += (step.agent.key,)
        if step.head.state.get("hangs"):
            Slow.seconds += 2
            raise RuleTimedOut("it ran for more than 2 s")
        if step.head.state.get("wrong"):
            step.violate("It is wrong.", {})


@pytest.fixture
def slow(fold, monkeypatch):
    monkeypatch.setitem(loader.KINDS, "probe", Slow)
    monkeypatch.setattr(Slow, "tried", ())
    fold.restart()
    fold.processor._stages.guard.clock = lambda: Slow.seconds
    return fold


def test_an_agent_costs_the_time_limit_once_an_hour_and_again_when_the_rule_changes(slow):
    agent = Chain("a", {"hangs": True, "n": 1, "large": "x" * 1_000_000})
    state = agent.states[0]
    assert slow.feed(agent.records[0]) == [("RuleFailed", "firing", 0)]
    assert slow.processor.urgent
    slow.processor.save()
    slow.restart(save=False)
    assert slow.feed(agent.records[0], agent.add(state | {"n": 0}).records[-1]) == [("Rises", "firing", 1)]
    assert Slow.tried == ("a",)
    slow.rules.write_text(RULES.replace("probe: {}", "probe: {changed: 1}"))
    slow.wait(1), slow.wait(1)
    slow.feed(agent.add(state).records[-1], agent.add(state | {"hangs": False}).records[-1])
    assert Slow.tried == ("a", "a")
    slow.wait(3600)
    changes = slow.feed(agent.add({"wrong": True}, time_us=slow.now_us).records[-1])
    assert changes == [("Probe", "firing", 4), ("RuleFailed", "resolved", 2)]


def test_many_such_agents_take_a_bounded_share_and_the_rest_are_judged_in_the_end(slow):
    hanging = [Chain(f"a{number:02}", {"hangs": True}).records[0] for number in range(20)]
    other = Chain("other", {"n": 1}).add({"n": 0, "wrong": True}).add({"n": 0, "wrong": True}, kind="end")
    started = Slow.seconds
    assert ("Rises", "firing", 1) in slow.feed(*hanging, *other.records)
    assert Slow.seconds - started <= TIMEOUT_BURST_SECONDS + 2
    assert slow.processor.stats()["rules_paused"] == 1
    assert {alert.agent_id for alert in failures(slow)} == {"other", *(each.agent_id for each in hanging)}
    slow.restart()
    slow.processor._stages.guard.clock = lambda: Slow.seconds
    resumed, tried = Slow.seconds, len(Slow.tried)
    while "other" not in Slow.tried:
        Slow.seconds += 1
        slow.wait(1)
        lost = 2 * sum(name != "other" for name in Slow.tried[tried:])
        assert lost <= TIMEOUT_BURST_SECONDS + 2 + TIMEOUT_SHARE * (Slow.seconds - resumed)
        assert Slow.seconds - resumed < 300
    assert [(each.agent_id, each.version) for each in slow.alerts if each.rule == "Probe"] == [("other", 2)]
    assert len(Slow.tried) == len(set(Slow.tried))
    assert sum(alert.notify for alert in failures(slow)) <= 4  # Cut off and paused, once for each start.
