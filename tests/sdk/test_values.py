import dataclasses
import datetime as dt
import enum
import random
from collections import Counter, defaultdict, deque
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import statelog
from tests.support import strategies
from tests.support.journals import replayed
from tests.support.strategies import exact

STATES = [
    [1], [True], [1.0], [0.0], [-0.0],
    [float("nan"), float("inf"), -float("inf"), 2**70, -(2**70), 1e22, "a\0b", "\ud800"],
    {"": 1, "a/b": 2, "~0": 3, "-": 4, "0": 5, "$sl:tuple": [1]},
    {"$sl:bytes": "AAE="},
    {"tuple": (1, (2,)), "set": {(1, 2)}, 1: "one", "bytes": b"\0\xff", "queue": deque([1, 2], 3)},
    [dt.datetime(2026, 3, 1, 9, 30), dt.datetime(2026, 3, 1, 9, 30, tzinfo=ZoneInfo("Europe/Paris"))],
    [Decimal("1.50"), UUID(int=7), dt.date(2026, 3, 1), dt.timedelta(days=-1, microseconds=5)],
]  # fmt: skip


def test_exact_values_and_a_large_result_come_back_through_the_pipeline(pipeline, tmp_path):
    kafka = pipeline.kafka
    route = {"kafka": kafka.bootstrap, "kafka_prefix": kafka.prefix} if kafka else {}
    large = {"result": random.Random(1).randbytes(6_000_000).hex()}
    with statelog.Log(pipeline.url, journal=tmp_path / "journal", **route) as log:
        log.agent("large", initial={}).record(large)
        # Enough agents that some share the large one's partition.
        for name in range(8):
            agent = log.agent(f"odd-{name}", initial=STATES[0])
            assert [agent.record(state) for state in STATES[1:]] == list(range(1, len(STATES)))
        assert log.flush(60)
    history = statelog.History(pipeline.url)
    history.sync(60)
    assert history.state("large") == large
    assert exact([history.state("odd-0", version) for version in range(len(STATES))]) == exact(STATES)
    assert {row["version"] for row in history.agents("odd")} == {len(STATES) - 1}


@dataclasses.dataclass
class Task:
    name: str
    tries: int = dataclasses.field(init=False, default=0)


class Stage(enum.Enum):
    NEW = "new"
    DONE = "done"


class Plan(pydantic.BaseModel):
    stage: Stage = Stage.NEW
    tasks: list[Task] = []
    counts: Counter[str] = Counter()


def test_other_containers_come_back_as_documented(log):
    task = Task("a")
    task.tries = 2
    log.agent("a", initial={"lists": defaultdict(list, a=[1]), "counts": Counter("aab"), "task": task})
    expected = {"lists": {"a": [1]}, "counts": {"a": 2, "b": 1}, "task": {"name": "a", "tries": 2}}
    assert exact(replayed(log, "a")) == exact([expected])


def test_a_value_without_a_logged_form_is_refused_with_its_path(log):
    agent = log.agent("a", initial={})
    with pytest.raises(statelog.UnsupportedValue) as refusal:
        agent.record({"tools": [1, object()]})
    assert (refusal.value.path, agent.version) == ("/tools/1", 0)


def test_a_resumed_agent_gets_its_type_back(log):
    agent = log.agent("a", initial=Plan())
    with agent.mutate() as plan:
        plan.stage = Stage.DONE
        plan.tasks.append(Task("write"))
        plan.tasks[0].tries += 1
        plan.counts["write"] += 1
    held = agent.state
    agent.close()
    resumed = log.agent("a", state_type=Plan).state
    assert resumed == held
    assert (resumed.stage, resumed.tasks[0].tries, type(resumed.counts)) == (Stage.DONE, 1, Counter)


def test_a_codec_logs_a_type_of_ones_own(log):
    class Embedding(numpy.ndarray):
        pass

    statelog.register_codec(
        Embedding,
        "test-embedding",
        encode=lambda array: array.astype("<f4").tobytes(),
        decode=lambda data: numpy.frombuffer(data, "<f4").copy().view(Embedding),
    )
    agent = log.agent("a", initial={"vector": numpy.array([1, 2], "f4").view(Embedding)})
    with agent.mutate() as state:
        state["vector"][0] = 5
    agent.state["vector"][1] = 9
    assert [state["vector"].tolist() for state in (*replayed(log, "a"), agent.state)] == [
        [1, 2],
        [5, 2],
        [5, 2],
    ]


@given(st.lists(st.tuples(st.integers(0, 3), strategies.values), max_size=6))
def test_a_large_state_that_is_recorded_whole_stays_exact(tmp_path_factory, edits):
    state = {"rows": [{"n": n % 2, "text": "x" * 4500} for n in range(4)], "by": {"a": "y" * 9000, "b": 1}}
    with statelog.Log(journal=tmp_path_factory.mktemp("journal"), crash_records=False) as log:
        agent = log.agent("a", initial=state)
        for place, value in [*edits, (1, 1), (1, True), (1, 1.0), (3, 1.0), (3, [1]), (3, (1,))]:
            if place < 2:
                state["rows"][place]["n"] = value
            elif place == 2:
                state["rows"] = [*state["rows"][1:], {"n": value, "text": "z" * 4500}]
            else:
                state["by"]["b"] = value
            agent.record(state)
            assert exact(replayed(log, "a")[-1]) == exact(state)
