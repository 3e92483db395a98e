"""The views `calls`, `runs` and `states`, on each kind of ClickHouse."""

import json
import random

import pytest

from statelog import Cause, Usage
from statelog_history.integrity.derived import _check_states
from statelog_history.queries import fleet, travel
from statelog_history.queries.points import Point
from statelog_history.reader import Reader
from statelog_history.sql.gate import Gate
from statelog_processors.rules.prices_file import load_prices
from statelog_processors.rules.source import RulesError
from statelog_schemas.limits import TIME_US_MAX
from statelog_schemas.prices import Prices
from statelog_schemas.record.builder import RecordBuilder
from statelog_schemas.record.calls import calls_of
from statelog_schemas.record.cause import Call
from statelog_schemas.record.marks import Family, RunMark
from statelog_schemas.record.masking import Secrets
from statelog_schemas.times import from_us
from tests.support.chains import START_US
from tests.support.stores import put, tamper

ALL_TIME = fleet.FleetRange(0, TIME_US_MAX)
LONG = "Fees are 2%, in \u20ac or \U0001f4b6. " * 5


class Script:
    def __init__(self, agent_id, state=None, tags=None, **first):
        self.builder, self.records = RecordBuilder(agent_id, "w", Secrets([]), "bot", tags), []
        self.add(state or {}, **first)

    def add(self, state=None, cause=None, **options):
        options.setdefault("time_us", START_US + len(self.records) * 10**6)
        built = self.builder.build(self.builder.live if state is None else state, cause=cause, **options)
        self.builder.accept(built)
        self.records.append(built.record)
        return self


def ask(store, query):
    return json.loads(Gate(store).run(query, "JSONCompact"))["data"]


def test_a_call_is_one_row_however_many_records_mention_it(store):
    pay = Call("tool_call", "pay", "0", {"n": 5}, stage="begun", key="a")
    note = Call("tool_call", "note", "0", {}, stage="begun", key="b")
    script = Script("a", {"q": LONG}, cause=Cause("user_input", output=LONG))
    script.add(cause=pay).add(cause=note).add(cause=Call("tool_call", "hang", stage="begun", key="c"))
    ended = [
        Call("tool_call", "pay", "0", {"n": 5}, "declined", stage="ended", key="a"),
        Call("tool_call", "note", "0", {}, None, LONG, Usage(seconds=0.5), stage="ended", key="b"),
    ]
    script.add({"said": {"text": LONG}}, ended)
    script.add({"x": 1}, Cause("tool", "plain", "p", 1)).add({"x": 2}, Cause("tool", "plain", "p", output=2))
    script.add({"x": 3}, Call("llm_call", "m", usage=Usage(9, 9), stage="echo")).add({"x": 4}, Cause("timer"))
    put(store, script)
    put(store, script)

    rows = ask(
        store, "SELECT version, kind, name, input, output, error, pending, seconds FROM calls ORDER BY 1"
    )
    assert rows == [
        [0, "user_input", "", "", f'"{LONG}"', "", False, None],
        [1, "tool_call", "pay", '{"n":5}', "", "declined", False, None],
        [2, "tool_call", "note", "{}", f'"{LONG}"', "", False, 0.5],
        [3, "tool_call", "hang", "", "", "", True, None],
        [5, "tool_call", "plain", "1", "2", "", False, None],
    ]
    assert [call.output for call in calls_of(script.records[4])] == ["", f'"{LONG}"']
    assert "Fees" not in "".join(script.records[0].ext.values()) + "".join(script.records[4].ext.values())


def test_each_of_several_calls_is_found_by_its_id(store):
    both = [Cause("tool_call", "note", "c1"), Cause("tool_call", "pay", "c2")]
    joined = Cause("tool_call", "note, pay", "d1, d2", [{"a": 1}, {"b": 2}])
    script = Script("a").add({"x": 1}).add({"x": 2}, both).add({"x": 3}, joined, ext={"checkpoint": "1"})
    put(store, script)
    reader = Reader(store)

    for call_id, version in (("c2", 2), ("d2", 3)):
        assert travel.locate(reader, "a", Point(before_cause=call_id)) == version - 1
        assert [row["version"] for row in fleet.changed_by(reader, call_id, None, 10)] == [version]
    rows = ask(store, "SELECT name, id, input FROM calls WHERE version = 3 ORDER BY id")
    assert rows == [["note", "d1", '{"a":1}'], ["pay", "d2", '{"b":2}']]
    assert [[call.name, call.id, call.input] for call in calls_of(script.records[3])] == rows


def test_costs_in_sql_and_in_python_are_those_of_the_price_library(store):
    from genai_prices import Usage as Tokens
    from genai_prices import calc_price

    rng, script, expected = random.Random(1), Script("a"), []
    for model in ("gpt-4o", "claude-sonnet-4-5", "gemini-2.5-pro", "deepseek-chat", "o3") * 4:
        prompt = rng.choice([1000, 300_000])
        tokens = {"input_tokens": prompt, "output_tokens": rng.randrange(999)}
        tokens["cache_read_tokens"] = rng.randrange(prompt)
        time_us = script.records[-1].time_us + rng.randrange(86_400 * 10**6)
        script.add(cause=Cause("llm_call", model, usage=Usage(**tokens)), time_us=time_us)
        price = calc_price(Tokens(**tokens), model, genai_request_timestamp=from_us(time_us))
        expected.append(float(price.total_price))
        assert Prices().cost_usd(model, Usage(**tokens), time_us) == pytest.approx(expected[-1])
    put(store, script)

    assert [cost for (cost,) in ask(store, "SELECT cost_usd FROM calls ORDER BY version")] == pytest.approx(
        expected
    )


def test_an_unknown_price_is_null_until_the_operator_gives_one(store, tmp_path):
    script = Script("a", tags={"team": "x"})
    for model, usage in (
        ("ours-7b", Usage(1_000_000, 500_000)),
        ("ollama/gpt-4o", Usage(10, 10)),
        ("gpt-4o", None),
        ("ours-7b", Usage(1, 1, cost_usd=0.25)),
    ):
        script.add(cause=Cause("llm_call", model, usage=usage))
    child = Script("b", family=Family("a", 1)).add(cause=Cause("tool_call", "pay", error="no"))
    put(store, script, child)
    costs = "SELECT cost_usd FROM calls WHERE agent_id = 'a' ORDER BY version"
    assert ask(store, costs) == [[None], [None], [None], [0.25]]

    (tmp_path / "prices.yml").write_text('prices:\n  "ours-*": {input: 1, output: 4}\n')
    store.prices.set_own(load_prices(tmp_path / "prices.yml"))

    assert ask(store, costs) == [[3], [None], [None], [0.25]]
    sums = {by: fleet.usage(Reader(store), ALL_TIME, by, 9) for by in ("model", "family", "tag", "tags.team")}
    assert [(row["key"], row["cost_usd"], row["unpriced"]) for row in sums["model"]] == [
        ("ours-7b", 3.25, 0),
        ("ollama/gpt-4o", None, 1),
        ("gpt-4o", None, 1),
    ]
    assert sums["family"] == [
        {"key": "a", "agents": 2, "llm_calls": 4, "tool_calls": 1, "errors": 1}
        | {"input_tokens": 1_000_011, "output_tokens": 500_011, "cost_usd": 3.25, "unpriced": 2}
        | {"runs": 0, "failed_runs": 0}
    ]
    assert [[row["key"] for row in sums[by]] for by in ("tag", "tags.team")] == [["team=x", ""], ["x", ""]]
    store.prices.set_own(Prices())
    assert ask(store, costs)[0] == [None]


def test_a_mistake_in_a_prices_file_is_shown_with_its_place(tmp_path):
    (tmp_path / "prices.yml").write_text("prices:\n  m: {input: 1, outptu: 4}\n")
    with pytest.raises(RulesError, match=r'prices.yml:2:\d+: model "m".*outptu'):
        load_prices(tmp_path / "prices.yml")


def test_runs_have_their_latest_status_and_an_agent_between_them_is_not_quiet(store):
    script = Script("a", run=RunMark("1", "running")).add({"x": 1}, run=RunMark("1"))
    script.add(run=RunMark("1", "failed", ValueError("no"))).add(run=RunMark("2", "running"))
    script.add(run=RunMark("2", "waiting"))
    put(store, script, Script("b", run=RunMark("1", "running")))

    assert ask(store, "SELECT agent_id, run_id, status, error, seconds FROM runs ORDER BY 1, 2") == [
        ["a", "1", "failed", "ValueError: no", 2],
        ["a", "2", "waiting", "", None],
        ["b", "1", "running", "", None],
    ]
    silent = fleet.quiet_agents(Reader(store), fleet.FleetRange(START_US + 10**9, TIME_US_MAX), 9)
    assert [row["agent_id"] for row in silent] == ["b"]


def test_states_follows_the_log_and_verification_notices_an_edit(store):
    script, broken = (
        Script("a", {"n": 0}).add({"n": 1.0}),
        Script("b", {"pad": LONG}).add({"pad": LONG, "n": 1}),
    )
    broken.add({"pad": LONG, "n": 2})
    put(store, script, broken.records[::2])
    query = "SELECT agent_id, version, state FROM states ORDER BY 1"
    assert ask(store, query) == [["a", 1, '{"n":1.0}'], ["b", 2, None]]

    put(store, script.add({"n": 2}))
    assert ask(store, query)[0] == ["a", 2, '{"n":2}']
    assert not _check_states(store, "1")
    tamper(store, "ALTER TABLE replayed_states UPDATE state = '{}' WHERE 1")
    assert [problem.agent_id for problem in _check_states(store, "1")] == ["a"]
