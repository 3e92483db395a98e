"""Budgets count each call once, however its records come."""

import json
import random

import pytest

from statelog import Cause, Usage
from statelog_processors.core.agent_stage import AgentStage
from statelog_processors.core.backtest import backtest
from statelog_processors.core.group_stage import GroupStage
from statelog_processors.core.guard import RuleGuard
from statelog_processors.core.stage import NoTable
from statelog_processors.rules.loader import parse_rules
from statelog_processors.rules.source import RulesError
from statelog_schemas.prices import Prices, Tariff
from statelog_schemas.record.cause import Call
from statelog_schemas.record.marks import Family
from tests.processors.calling import Caller
from tests.support.chains import START_US
from tests.support.folding import Folding

MINUTE_US = 60_000_000


def file_for(budget):
    return f"rules: [{{alert: Budget, budget: {budget}}}]"


def fired(budget, *agents, prices=None, until_us=0):
    records = sorted((each for agent in agents for each in agent.records), key=lambda each: each.time_us)
    return backtest(parse_rules(file_for(budget).encode(), prices=prices), records, until_us)


def spend(agent, *tokens, **options):
    for each in tokens:
        agent.log(Call("llm_call", "gpt-4o", usage=Usage(each, 0)), **options)
    return agent


def test_each_owner_has_its_own_budget_and_the_limit_itself_is_allowed():
    agents = [
        spend(Caller("lead", tags={"customer": "c-1"}), 40, 60),
        spend(Caller("helper", tags={"customer": "c-2"}, family=Family("lead", 1)), 50, 51),
        spend(Caller("other", agent_type="lone"), 100),
    ]
    found = {
        by: [
            (each.agent_id, each.version, each.tags, each.summary)
            for each in fired(f"{{tokens: 100, by: {by}}}", *agents)
        ]
        for by in ("agent", "family", "type", "tags.customer")
    }
    over = "tokens, and the budget is 100 tokens."
    assert found == {
        "agent": [("helper", 2, {"customer": "c-2"}, f"It has used 101 {over}")],
        "family": [("lead", 0, {"customer": "c-1"}, f"Its family has used 150 {over}")],
        "type": [("", 0, {}, f"Agents of the type test have used 150 {over}")],
        "tags.customer": [("", 0, {"customer": "c-2"}, f"Agents with customer=c-2 have used 101 {over}")],
    }


def test_a_call_that_several_records_mention_counts_once():
    streamed = Cause("llm_call", "m", "a", usage=Usage(10, 0))
    agent = Caller().user().tools(("search", {}, "found"), ("note", {}, "ok"))
    agent.log(Cause("llm_call", "m", "a")).log(streamed).log(streamed)
    agent.log(Call("llm_call", "m", usage=Usage(10, 0), stage="echo"))
    assert [
        len(fired(budget, agent)) for budget in ("{calls: 4}", "{calls: 3}", "{tokens: 10}", "{tokens: 9}")
    ] == [0, 1, 0, 1]


def test_a_window_slides_and_each_time_over_is_an_alert_of_its_own():
    agent = Caller()
    for minute, tokens in ((0, 60), (61, 60), (90, 60), (100, 1), (300, 101)):
        agent.time_us = START_US + minute * MINUTE_US
        spend(agent, tokens)
    alerts = fired("{tokens: 100, per: 1h}", agent, until_us=agent.time_us + 59 * MINUTE_US)
    assert [(each.version, each.status) for each in alerts] == [(3, "resolved"), (5, "firing")]
    assert abs(alerts[0].updated_us - (START_US + 121 * MINUTE_US)) < MINUTE_US / 4


def test_costs_follow_the_operators_prices_and_a_model_without_one_is_reported():
    agent = spend(Caller(), 1_000_000).log(Call("llm_call", "ours", usage=Usage(1_000_000, 0)))
    [failure] = fired("{cost_usd: 3}", agent)
    assert (failure.rule, "'ours' has no known price" in failure.summary) == ("RuleFailed", True)
    assert fired("{cost_usd: 3, by: tags.customer}", agent) == []
    [alert] = fired("{cost_usd: 3}", agent, prices=Prices([("ours", Tariff(0.75, 0, 0, 0))]))
    assert alert.summary == "It has spent $3.25, and the budget is $3.00."


def test_imports_do_not_use_up_a_live_budget():
    live, imported = spend(Caller("live"), 60), spend(Caller("old", imported=True), 60, 60, imported=True)
    assert [each.notify for each in fired("{tokens: 100, by: type}", live, imported)] == [False]


def test_what_was_spent_outlives_a_restart_and_a_higher_limit(tmp_path):
    agent, folding = spend(Caller(), 60, 60, 60, 60), Folding(tmp_path, file_for("{tokens: 100}"))
    folding.feed(*agent.records[:2])
    folding.restart()
    assert folding.feed(*agent.records[:3]) == [("Budget", "firing", 2)]
    folding.rules.write_text(file_for("{tokens: 200}"))
    folding.restart()
    assert folding.wait(1) == [("Budget", "resolved", 2)]
    assert folding.feed(agent.records[3]) == []
    assert folding.feed(agent.records[4]) == [("Budget", "firing", 4)]
    folding.close()


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("window", ["", "per: 1h,"])
def test_the_sum_is_exact_over_partitions_with_late_repeated_and_rival_records(seed, window):
    """The budget is one token short of the truth, or exactly that."""
    rng, total, partitions = random.Random(seed), 0, [[], [], []]
    for number in range(6):
        amounts = [rng.randrange(1, 1000) for _ in range(12)]
        agent = Caller(f"a{number}", start_us=START_US + rng.randrange(30 * MINUTE_US))
        spend(agent, *amounts[:5]).log(Call("tool_call", "t"), kind="checkpoint")
        records = spend(agent, *amounts[5:10]).records
        if number % 2:
            rival = Caller(f"a{number}", {"anew": True}, start_us=START_US)
            records = [*records, *spend(rival, *amounts[10:]).records]
        total += sum(amounts if number % 2 else amounts[:10])
        late = records.pop(rng.randrange(1, 10))
        partitions[number % 3] += [*records, *rng.sample(records, 3), late, late]

    def alerts(limit):
        rules, guard = parse_rules(file_for(f"{{{window} tokens: {limit}, by: type}}").encode()), RuleGuard()
        groups, now_us, batches = GroupStage(rules, NoTable(), guard), START_US + 40 * MINUTE_US, []
        for source, records in enumerate(partitions):
            stage = AgentStage(rules, NoTable(), guard, source)
            batches.append([])
            for position, record in enumerate(records):
                stage.process(record, position, now_us + position)
                if rng.random() < 0.3 or position == len(records) - 1:
                    # A worker that is killed sends its latest summaries again.
                    batches[-1] += stage.take_summaries() * rng.choice([1, 1, 2])
        while batches := [each for each in batches if each]:
            groups.process(rng.choice(batches).pop(0), 0, now_us)
        return [json.loads(each.values)["spent"] for each in groups.take_alerts()]

    assert (alerts(total), alerts(total - 1)) == ([], [total])


@pytest.mark.parametrize(
    ("budget", "words"),
    [
        ("{per: 1h}", "exactly one of"),
        ("{tokens: 1, calls: 1}", "exactly one of"),
        ("{calls: 1, by: customer}", "tags.NAME"),
        ("{cost_usd: $5}", "without separators or a unit"),
        ("{cost_usd: 1e12}", "too high"),
    ],
)
def test_a_mistake_is_named(budget, words):
    with pytest.raises(RulesError, match=words):
        parse_rules(file_for(budget).encode())
