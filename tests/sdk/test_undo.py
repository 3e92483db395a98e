import copy
import json
import tempfile
import time

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import statelog
from statelog_schemas.times import from_us
from tests.support import strategies
from tests.support.journals import records, replayed
from tests.support.strategies import exact


class Model:
    """One agent as plain lists: each version's state, and the stacks that an editor would keep."""

    def __init__(self, state):
        self.states, self.undos, self.redos = [state], [], []

    def change(self, state):
        if exact(state) != exact(self.states[-1]):
            self.undos.append(self.states[-1])
            self.redos.clear()
            self.states.append(state)

    def step(self, source, target):
        target.append(self.states[-1])
        self.states.append(source.pop())


class Agents(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.log = statelog.Log(journal=self.folder.name, crash_records=False)
        self.agent = self.log.agent("0", initial={})
        self.models = {"0": Model({})}

    def teardown(self):
        for name, model in self.models.items():
            assert exact(replayed(self.log, name)) == exact(model.states)
        self.log.close()
        self.folder.cleanup()

    @property
    def model(self):
        return self.models[self.agent.id]

    @rule(key=strategies.keys, value=strategies.values)
    def mutate(self, key, value):
        with self.agent.mutate() as state:
            state[key] = value
        self.model.change({**self.model.states[-1], key: value})

    @rule(state=st.dictionaries(strategies.keys, strategies.values, max_size=3))
    def record(self, state):
        self.agent.record(state)
        self.model.change(state)

    @rule()
    def checkpoint(self):
        self.agent.checkpoint("here")
        self.model.states.append(self.model.states[-1])

    @rule(back=st.booleans())
    def undo_or_redo(self, back):
        model = self.model
        call, stacks = (self.agent.undo, (model.undos, model.redos))
        if not back:
            call, stacks = self.agent.redo, stacks[::-1]
        if stacks[0]:
            call()
            model.step(*stacks)
        else:
            with pytest.raises(statelog.NothingToUndo):
                call()

    @rule(place=st.integers(0, 1000))
    def rollback(self, place):
        version = place % len(self.model.states)
        self.agent.rollback(version)
        self.model.change(self.model.states[version])

    @precondition(lambda self: len(self.models) < 4)
    @rule(place=st.integers(0, 1000))
    def fork(self, place):
        name, version = str(len(self.models)), place % len(self.model.states)
        self.models[name] = Model(self.model.states[version])
        assert self.agent.fork(name, version).parent == (self.agent.id, version)

    @rule(place=st.integers(0, 3))
    def restart(self, place):
        self.log.close()
        self.log = statelog.Log(journal=self.folder.name, crash_records=False)
        self.agent = self.log.agent(str(place % len(self.models)))

    @invariant()
    def agrees(self):
        assert self.agent.version == len(self.model.states) - 1
        assert exact(copy.deepcopy(self.agent.state)) == exact(self.model.states[-1])


TestAgainstAModel = Agents.TestCase
TestAgainstAModel.settings = settings(max_examples=40, stateful_step_count=30)


def test_one_past_change_is_undone_unless_a_later_one_is_in_the_way(log):
    agent = log.agent("a", initial={"items": ["a"], "status": "new"})
    agent.record({"items": ["a", "wrong"], "status": "new"})
    agent.record({"items": ["first", "a", "wrong"], "status": "open"})
    agent.record({"items": ["first", "a", "wrong"], "status": "shut"})
    agent.undo(1)
    assert agent.state == {"items": ["first", "a"], "status": "shut"}
    with pytest.raises(statelog.Conflict) as refusal:
        agent.undo(2)
    assert (refusal.value.path, refusal.value.version) == ("/status", 3)


def test_rollback_to_a_time_or_a_checkpoint(log):
    agent = log.agent("a", initial={"n": 0})
    agent.record({"n": 1})
    agent.checkpoint("safe")
    time.sleep(0.002)
    agent.record({"n": 2})
    time.sleep(0.002)
    agent.record({"n": 3})
    agent.rollback(at=from_us(records(log, "a")[3].time_us))
    assert agent.state == {"n": 2}
    agent.rollback(checkpoint="safe")
    assert agent.state == {"n": 1}
    for point in ({"checkpoint": "absent"}, {"at": "2001-01-01"}, {"version": 99}):
        with pytest.raises(statelog.UnknownVersion):
            agent.rollback(**point)


def test_a_failed_transaction_is_rolled_back_in_the_log(log):
    agent = log.agent("a", initial={"n": 0})
    with pytest.raises(OSError), agent.transaction():
        agent.record({"n": 1})
        agent.record({"n": 2})
        raise OSError("The payment failed.")
    assert [state["n"] for state in replayed(log, "a")] == [0, 1, 2, 0]
    assert "payment failed" in records(log, "a")[-1].cause.error


def test_anchors_by_count_time_and_intent_carry_their_metadata(log, monkeypatch):
    clock = [time.time_ns()]
    monkeypatch.setattr(time, "time_ns", lambda: clock[0])
    policy = statelog.Checkpoints(every=3, interval=0.3, intents=["paid"])
    agent = log.agent("a", initial={}, checkpoints=policy, metadata=lambda: {"model": "m", "tokens": 7})
    agent.fork("child")
    for number, intent in enumerate(["", "", "", "paid"]):
        agent.record({"n": number}, intent)
    clock[0] += 310_000_000
    agent.record({})
    anchors = {record.version: record.anchor for record in records(log, "a") if record.anchor}
    assert [(each.reason, each.previous_version) for each in anchors.values()] == [
        ("init", -1), ("count", 0), ("intent", 3), ("time", 4),
    ]  # fmt: skip
    metadata = json.loads(anchors[3].metadata)
    assert metadata.items() >= {"model": "m", "tokens": 7, "children": ["child"]}.items()
    assert metadata["cpu_seconds"] > 0


def test_an_old_state_is_migrated_on_resume_as_a_logged_change(log):
    log.agent("a", initial={"name": "A B"}).close()
    migrations = {0: lambda state: {"names": state["name"].split()}, 1: lambda state: state.update(n=0)}
    reopened = []
    agent = log.agent("a", migrations=migrations, on_resume=reopened.append)
    assert (agent.state, reopened) == ({"names": ["A", "B"], "n": 0}, [agent])
    assert [(each.kind, each.anchor.schema_version) for each in records(log, "a")] == [
        ("init", 0),
        ("migrate", 2),
    ]
    agent.close()
    with pytest.raises(statelog.InvalidState, match="schema version 2"):
        log.agent("a", schema_version=1)
