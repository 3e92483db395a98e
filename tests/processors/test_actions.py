"""What rules order, when they order again after a release, and their verdicts. No server is needed."""

import pytest

from statelog_processors.core.agent_format import decode_agent
from statelog_processors.core.backtest import backtest
from statelog_processors.core.guard import RuleGuard
from statelog_processors.core.stage import NoTable
from statelog_processors.core.stages import Stages
from statelog_processors.rules.kinds.queries import RowAlerts, scheduled
from statelog_processors.rules.loader import parse_rules
from statelog_processors.rules.preview import Prevented, UnjudgedCalls, count_stopped, effects_of
from statelog_processors.rules.scripts import run_scripts
from statelog_processors.rules.source import RulesError
from statelog_schemas.errors import InvalidInput
from statelog_schemas.messages.verdicts import decode_verdict, encode_verdict
from statelog_schemas.prices import Prices
from statelog_schemas.record import Ref, decode_record
from statelog_schemas.record.cause import Call, Cause, Usage
from statelog_schemas.record.marks import PROPOSAL, Family
from tests.processors.calling import Caller
from tests.support.chains import START_US

SECOND = 1_000_000
PAYOUT = "call.name != 'payout' || call.input.amount <= 500"
DENY = f'{{alert: Big, call: "{PAYOUT}", action: deny}}'
SLOW = "call.input.items.all(a, call.input.items.all(b, call.input.items.all(c, a + b + c >= 0)))"
TOO_SLOW = f"""{{alert: Slow, call: "call.name != 'check' || {SLOW}", action: deny, time_limit: 0.1s}}"""


def rules_of(*rules):
    return parse_rules(f"rules: [{', '.join(rules)}]".encode())


class Engine:
    """Both stages. Every record meets agents that were saved and loaded again since the last."""

    def __init__(self, *rules, guard=None):
        self.stages = Stages(rules_of(*rules), NoTable(), guard)
        self.position, self.fed, self.alerts, self.verdicts = 0, {}, [], []

    def take(self, record, late_us=0):
        agents, self.position = self.stages.agents, self.position + 1
        agents.process(record, self.position, record.time_us + late_us)
        self.stages.run_until(record.time_us + late_us)
        self.alerts += (alerts := self.stages.take_alerts())
        self.verdicts += (verdicts := self.stages.take_verdicts(alerts))
        assert [decode_verdict(encode_verdict(each)) for each in verdicts] == verdicts
        agents.live = {key: decode_agent(agents.encode(each).value) for key, each in agents.live.items()}
        return verdicts

    def feed(self, agent, late_us=0):
        """The agent's new records. Returns how many alerts have ordered something so far."""
        for record in agent.records[self.fed.get(agent, 0) :]:
            self.take(record, late_us)
        self.fed[agent] = len(agent.records)
        return len(self.orders)

    def judge(self, agent, *calls):
        self.feed(propose(agent, *calls))
        assert self.verdicts[-1].proposal == f"p{agent.version}"
        return [each["reason"] for each in self.verdicts[-1].denials]

    def use(self, *rules):
        ruleset = rules_of(*rules)
        for stage in self.stages.both:
            stage.use(ruleset)

    @property
    def orders(self):
        return list({each.id: each for each in self.alerts if each.orders}.values())


def propose(agent, *calls):
    return agent.log(list(calls), ext={PROPOSAL: f"p{agent.version + 1}"})


def payout(amount, key="k", stage="begun", name="payout"):
    return Call("tool_call", name, "call_0", input={"amount": amount}, stage=stage, key=key)


def held_and_released(agent, **release):
    agent.log(Cause("directive", "pause", f"d{agent.version}"))
    return agent.log(Cause("directive", "release", f"d{agent.version}"), **release)


def search(agent, times=1):
    for _ in range(times):
        agent.tools(("search", {"q": 1}, "nothing"))
    return agent


def spend(agent, times=1):
    for _ in range(times):
        agent.log(Call("llm_call", "some-model"))
    return agent


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rules: [{alert: A, loop: {}, action: deny}]", '1:38: rule "A": only a call rule can deny'),
        ("rules: [{alert: A, loop: {}, action: pasue}]", 'did you mean "pause"'),
        ("rules: [{alert: A, call: 'true', for: 1m, action: deny}]", 'leave out "for"'),
        ("rules: [{alert: A, deadlock: {}, action: stop}]", "a deadlock rule can only alert"),
        ("rules: [{alert: A, loop: {}, action_limit: none}]", "only a rule with the action pause or stop"),
        ("rules: [{alert: A, loop: {}, action: stop, action_limit: 5}]", "expected a limit such as"),
        ("rules: [{alert: A, loop: {}, action: stop, action_limit: {agents: 0, per: 1m}}]", "at least 1"),
        ("defaults: {actions: {Loop: deny}}", '1:28: rule "Loop": only a call rule can deny'),
        ("defaults: {actions: {Lop: pause}}", 'did you mean "Loop"'),
        ("defaults: {actions: {Gap: pause}}", "can only alert"),
        ("defaults: {except: Loop, actions: {Loop: pause}}", "switched off"),
        ("{defaults: {actions: {Loop: pause}}, rules: [{alert: Loop, loop: {}}]}", "give it the action"),
    ],
)
def test_an_action_that_could_never_be_taken_is_refused(text, message):
    with pytest.raises(RulesError) as refusal:
        parse_rules(text.encode())
    assert message in str(refusal.value)


def test_default_rules_take_actions_and_a_limit_without_a_new_key():
    plain = parse_rules(b"defaults: true")
    acting = parse_rules(b"{defaults: {actions: {Loop: stop}}, action_limit: {agents: 3, per: 1h}}")
    assert plain.by_key.keys() == acting.by_key.keys()
    [action] = [acting.by_key[key].identity.action for key in acting.holding]
    assert (action.name, action.limit, action.limit_us) == ("stop", 3, 3600 * SECOND)


@pytest.mark.parametrize("extra", ["", ", keep_firing_for: 1h"])
def test_a_loop_is_held_again_only_once_it_has_looped_again(extra):
    engine, agent = Engine(f"{{alert: Loop, loop: {{}}, action: pause{extra}}}"), Caller()
    assert engine.feed(search(agent, 2)) == 0
    assert engine.feed(search(agent, 3)) == 1
    [order] = engine.orders
    assert (order.action, order.target, order.action_limit) == ("pause", "a", 10)
    engine.feed(agent.log(Cause("directive", "pause", "d")))
    assert engine.alerts[-1].status == "firing"
    assert engine.feed(search(held_and_released(agent), 2)) == 1
    assert engine.feed(search(agent)) == 2


def test_a_rate_is_counted_anew_after_a_release():
    engine, agent = Engine("{alert: Fast, rate: {above: 5, per: 1h}, action: stop}"), Caller()
    assert engine.feed(spend(agent, 6)) == 1
    assert engine.feed(spend(held_and_released(agent), 4)) == 1
    assert engine.feed(spend(agent)) == 2


def test_a_release_accepts_a_false_invariant_until_its_values_change():
    engine = Engine("{alert: Risk, invariant: state.risk < 1 && state.n >= 0, action: pause}")
    agent = Caller(state={"risk": 0, "n": 0})
    assert engine.feed(agent.log(state={"risk": 2, "n": 0}).log(state={"risk": 3, "n": 0})) == 1
    assert engine.feed(held_and_released(agent).log(state={"risk": 3, "n": 0, "other": 1})) == 1
    assert engine.alerts[-1].status == "firing"
    assert engine.feed(agent.log(state={"risk": 4, "n": 0})) == 2
    # A refused rollback frees nobody, and so accepts nothing.
    agent.log(Cause("directive", "release", "d", error="It cannot go back."))
    assert engine.feed(agent.log(state={"risk": 5, "n": 0})) == 2


def test_a_state_that_is_too_large_is_held_again_at_the_next_multiple():
    engine, agent = Engine("{alert: Big, growth: {above: 1000}, action: pause}"), Caller()
    assert engine.feed(agent.log(state={"text": "x" * 1100})) == 1
    assert engine.feed(held_and_released(agent).log(state={"text": "x" * 1900})) == 1
    assert engine.feed(agent.log(state={"text": "x" * 2100})) == 2


def test_a_rollback_that_was_ordered_alerts_and_holds_nobody():
    engine, agent = Engine("{alert: Up, monotonic: /n, action: pause}"), Caller(state={"n": 5})
    assert engine.feed(held_and_released(agent, state={"n": 1}, kind="rollback")) == 0
    assert [each.outcome for each in engine.alerts] == ["skipped"]
    assert engine.feed(agent.log(state={"n": 0})) == 1


@pytest.mark.parametrize(
    ("by", "target"),
    [("agent", ("agent", "a")), ("family", ("family", "a")), ("type", ("type", "test")),
     ("tags.customer", ("tag", "customer=kim"))],
)  # fmt: skip
@pytest.mark.parametrize("per", ["", ", per: 1d"])
def test_a_budget_acts_again_once_its_limit_is_spent_again(by, target, per):
    engine = Engine(f"{{alert: Spend, budget: {{calls: 4, by: {by}{per}}}, action: pause}}")
    agent = Caller(tags={"customer": "kim", "site": "x"})
    assert engine.feed(spend(agent, 4)) == 0
    assert engine.feed(spend(agent)) == 1
    assert (engine.orders[0].target_kind, engine.orders[0].target) == target
    agent.time_us += 7200 * SECOND  # The alert of a total has run out by then.
    assert engine.feed(spend(held_and_released(agent), 4)) == 1
    assert engine.feed(spend(agent)) == 2


def test_a_raised_budget_acts_at_its_new_limit():
    engine, agent = Engine("{alert: Spend, budget: {calls: 4}, action: pause}"), Caller()
    assert engine.feed(spend(agent, 5)) == 1
    engine.use("{alert: Spend, budget: {calls: 6}, action: pause}")
    assert engine.feed(spend(held_and_released(agent))) == 1
    assert engine.feed(spend(agent)) == 2


def test_a_family_that_spawns_too_much_is_held_as_one_and_again_after_a_release():
    engine, root = Engine("{alert: Many, spawning: {agents: 2}, action: stop}"), Caller("root")

    def spawn(*names):
        for name in names:
            engine.feed(Caller(name, start_us=root.time_us, ext=Family("root", 1).as_ext()))
        return len(engine.orders)

    assert spawn("a", "b", "c", "d") == 1
    assert (engine.orders[0].target_kind, engine.orders[0].target) == ("family", "root")
    engine.feed(held_and_released(root))
    assert spawn("e", "f") == 1
    assert spawn("g") == 2


@pytest.mark.parametrize("kind", ["loop: {}", "budget: {calls: 5}"])
def test_a_new_action_keeps_the_count_and_reaches_an_open_alert(kind):
    engine, early, late = Engine(f"{{alert: A, {kind}}}"), Caller("early"), Caller("late")
    engine.feed(search(early, 3))
    engine.feed(search(late, 2))
    [before] = engine.alerts
    engine.use(f"{{alert: A, {kind}, action: pause}}")
    assert engine.feed(search(late)) == 1
    assert engine.feed(search(early)) == 2
    assert engine.orders[1].id == before.id


def test_a_pending_alert_orders_nothing_until_it_fires():
    engine = Engine("{alert: Risk, invariant: state.risk < 1, for: 10s, action: pause}")
    agent = Caller(state={"risk": 2})
    assert engine.feed(spend(agent, 8)) == 0
    assert engine.feed(spend(agent, 3)) == 1


@pytest.mark.parametrize("kind", ["loop: {}", "budget: {calls: 5}"])
def test_a_backlog_orders_nothing_until_the_agent_is_live(kind):
    engine, agent = Engine(f"{{alert: A, {kind}, action: pause}}"), Caller()
    arrival_us = search(agent, 8).time_us + 3600 * SECOND
    for record in agent.records:
        engine.take(record, arrival_us - record.time_us)
    assert [(each.status, each.outcome) for each in engine.alerts] == [("firing", "skipped")]
    engine.fed[agent], agent.time_us = len(agent.records), arrival_us
    assert engine.feed(search(agent)) == 1


def test_a_clock_that_is_behind_is_no_backlog():
    engine, agent = Engine("{alert: A, loop: {}, action: pause}"), Caller()
    assert engine.feed(search(agent, 6), late_us=3600 * SECOND) == 1


@pytest.mark.parametrize("kind", ["loop: {}", "budget: {calls: 5}"])
def test_imports_order_nothing(kind):
    class Imported(Caller):
        def log(self, *given, **options):
            return super().log(*given, imported=True, **options)

    engine = Engine(f"{{alert: A, {kind}, action: pause}}")
    assert engine.feed(search(Imported(), 4)) == 0
    assert [each.outcome for each in engine.alerts] == ["skipped"]


def test_every_proposed_call_is_judged_however_often_it_was_seen():
    engine, agent = Engine(DENY), Caller()
    assert engine.judge(agent, payout(10)) == []
    for call in (payout(900), payout(900), payout(900, stage="echo"), payout(900, stage="whole")):
        [reason] = engine.judge(agent, call)
        assert "call.input.amount is 900" in reason
        assert engine.verdicts[-1].denials[0]["alert"] == engine.alerts[-1].id
    plain = Cause("tool", "payout", "same", input={"amount": 900})
    assert engine.judge(agent, plain) and engine.judge(agent, plain)
    assert len(engine.judge(agent, payout(1, "x"), payout(900, "y"), payout(901, "z"))) == 2
    # The end of a denied call may share a record with the next proposal.
    assert engine.judge(agent, payout(900, "y", "ended"), payout(5, "new")) == []
    assert {each.outcome for each in engine.alerts} == {"denied"}


def test_a_call_that_did_not_wait_only_alerts_and_says_so():
    engine = Engine(DENY)
    engine.feed(Caller().log(payout(900)))
    [alert] = engine.alerts
    assert (alert.outcome, engine.verdicts) == ("not_refused", []) and "not refused" in alert.outcome_note


def test_a_rule_that_cannot_be_evaluated_denies_only_the_calls_that_it_is_about():
    for expression in (PAYOUT, "call.input.amount <= 500 || call.name != 'payout'"):
        engine, agent = Engine(f'{{alert: Big, call: "{expression}", action: deny}}'), Caller()
        [reason] = engine.judge(agent, Call("tool_call", "payout", input={"sum": 1}, stage="begun", key="a"))
        assert "could not judge" in reason and "amount" in reason
        assert engine.verdicts[-1].denials[0]["alert"] == engine.alerts[-1].id
        assert engine.judge(agent, payout("ten"))
        assert engine.judge(agent, Call("tool_call", "search", input="text", stage="begun", key="b")) == []
        assert engine.judge(agent, payout(10, "c")) == []


def test_a_rule_that_timed_out_or_is_paused_denies_only_the_calls_that_it_is_about():
    def check(size):
        return Call("tool_call", "check", input={"items": [*range(size)]}, stage="begun", key=f"k{size}")

    guard = RuleGuard()
    engine, agent, other = Engine(TOO_SLOW, guard=guard), Caller(), Caller("other")
    assert engine.judge(agent, check(2)) == []
    assert "run out of time" in engine.judge(agent, check(900))[0]
    assert "run out of time" in engine.judge(agent, check(2))[0]
    assert engine.judge(agent, payout(1)) == []
    guard.charge(engine.stages.agents.rules.rules[-1].identity, guard.clock() - 600)
    assert "is paused" in engine.judge(other, check(2))[0]
    assert engine.judge(other, payout(1)) == []


def test_a_record_behind_a_gap_damaged_or_erased_gets_no_allow():
    engine, agent = Engine(DENY), Caller(state={"text": "x" * 5000})
    first, missing, proposed = propose(agent.log(state=agent.state | {"n": 1}), payout(1)).records
    assert engine.take(first) == engine.take(proposed) == []
    assert [each.denials for each in engine.take(missing)] == [[]]
    damaged = decode_record(propose(agent, payout(1)).messages[-1])
    damaged.intent = "changed"
    assert engine.take(damaged) == []
    engine.stages.agents.erase("a")
    assert engine.take(agent.records[-1]) == engine.take(proposed) == []


def test_a_branch_is_judged_on_its_own_state():
    engine = Engine("{alert: Funds, call: call.input.amount <= state.funds, action: deny}")
    main, branch = Caller(state={"funds": 100}), Caller(state={"funds": 100})
    engine.feed(main.log(state={"funds": 1000}))
    engine.feed(branch.log(state={"funds": 5}))
    assert engine.judge(main, payout(50)) == []
    assert "state.funds is 5" in engine.judge(branch, payout(50))[0]


def test_a_record_that_comes_again_gets_its_first_verdict_even_under_new_rules():
    engine, agent = Engine(DENY), Caller()
    engine.judge(agent, payout(900))
    engine.judge(agent, payout(1))
    engine.use("{alert: Nothing, call: 'false', action: deny}")
    again = [each for record in agent.records for each in engine.take(record)]
    assert again == engine.verdicts[:2] and [bool(each.denials) for each in again] == [True, False]


@pytest.mark.parametrize("kind", ["loop: {}", "budget: {calls: 6, by: type}", f'call: "{PAYOUT}"'])
def test_a_verdict_carries_the_orders_that_it_must_not_overtake(kind):
    engine, agent = Engine(f"{{alert: A, {kind}, action: pause}}"), Caller()
    if "loop" in kind:
        search(agent, 3)
    else:
        spend(agent, 6)
    call = payout(900) if "call:" in kind else Call("tool_call", "search", input={"q": 1}, stage="begun")
    assert engine.judge(agent, call) == []
    assert [each.id for each in engine.verdicts[-1].orders] == [engine.orders[0].id]
    engine.judge(held_and_released(agent), payout(1, "next"))
    assert engine.verdicts[-1].orders == []


def test_a_preview_counts_what_came_after_each_hold_and_applies_the_limit():
    rules = rules_of("{alert: Loop, loop: {}, action: stop, action_limit: {agents: 2, per: 1m}}", DENY)
    starts = {"a": 0, "b": 10, "c": 20, "d": 65}
    agents = [search(Caller(name, start_us=START_US + at * SECOND), 5) for name, at in starts.items()]
    usage = Usage(input_tokens=90, output_tokens=10, cost_usd=0.25)
    agents[0].log(Call("llm_call", "some-model", usage=usage))
    agents[0].log(Call("llm_call", "unknown-model", usage=Usage(input_tokens=7)))
    agents.append(propose(Caller("payer").log(payout(900)), payout(901, "other")))
    records = sorted((each for agent in agents for each in agent.records), key=lambda each: each.time_us)
    effects = effects_of(backtest(rules, records))
    count_stopped(effects, records, Prices())
    assert [(each.alert.agent_id, each.alert.version, each.would, each.after.calls) for each in effects] == [
        ("payer", 1, "unguarded", 0),
        ("payer", 2, "deny", 0),
        ("a", 9, "stop", 6),
        ("b", 9, "stop", 4),
        ("c", 9, "limited", 0),
        ("d", 9, "stop", 4),
    ]
    assert effects[2].after == Prevented(agents=1, records=8, calls=6, tokens=107, cost_usd=0.25, unpriced=1)


def test_a_backtest_lists_each_call_that_a_failing_rule_denies():
    agent, unjudged = Caller("payer"), UnjudgedCalls()
    for number, amount in enumerate(["900", 5, 900, None]):
        propose(agent, payout(amount, f"call-{number}"))
    alerts = backtest(rules_of(DENY), agent.records, on_verdict=unjudged.note)
    effects = effects_of(alerts) + unjudged.effects(alerts)
    assert sorted((each.alert.version, each.alert.rule, each.would) for each in effects) == [
        (version, "Big", "deny") for version in (1, 3, 4)
    ]
    assert "and denies guarded calls wherever it does" in alerts[0].summary


def test_a_scripted_test_can_expect_an_action(tmp_path):
    (tmp_path / "rules.yml").write_text(f"{{defaults: {{actions: {{Loop: pause}}}}, rules: [{DENY}]}}")
    script = """
    rules: rules.yml
    tests:
      - name: both
        agents:
          - id: a
            steps:
              - {cause: {name: payout, input: {amount: 900}}, guarded: true}
              - {cause: {name: payout, input: {amount: 901}}}
              - {cause: {name: search, output: nothing}, repeat: 3}
        expect:
          - {alert: Big, version: 1, action: deny}
          - {alert: Big, version: 2, action: none}
          - {alert: Loop, action: %s}
    """
    (path := tmp_path / "test.yml").write_text(script % "pause")
    assert run_scripts(path)[0].problems == []
    path.write_text(script % "stop")
    missing, unexpected = run_scripts(path)[0].problems
    assert "action stop" in missing and "action pause" in unexpected
    (tmp_path / "rules.yml").write_text("rules: [{alert: Q, sql: {every: 1m, query: SELECT 1}}]")
    path.write_text("{rules: rules.yml, tests: [{name: t, agents: [{id: a}], expect: []}]}")
    with pytest.raises(RulesError, match='the sql rule "Q" needs a store'):
        run_scripts(path)


@pytest.mark.parametrize("extra", ["", ", keep_firing_for: 1h"])
def test_a_stalled_agent_is_held_again_by_its_next_stall(extra):
    engine, agent = Engine(f"{{alert: Quiet, stall: 1m, action: pause{extra}}}"), Caller()
    for stalls in (1, 2):
        engine.feed(spend(agent))
        agent.time_us += 120 * SECOND
        engine.stages.run_until(agent.time_us)
        assert engine.feed(held_and_released(agent)) == stalls


@pytest.mark.parametrize(
    ("answers", "stalls"),
    [
        (["pause"], False),
        (["stop"], False),
        (["pause", "release"], True),
        (["pause", "refusal"], False),
        (["refusal"], True),
    ],
)
def test_an_agent_is_not_stalled_while_it_is_held(answers, stalls):
    engine, agent = Engine("{alert: Quiet, stall: 1m}"), Caller()
    for name in answers:
        refusal = Cause("directive", "release", "d", error="It cannot go back.")
        engine.feed(agent.log(refusal if name == "refusal" else Cause("directive", name, "d")))
    engine.stages.run_until(agent.time_us + 3600 * SECOND)
    assert [each.rule for each in engine.stages.take_alerts()] == ["Quiet"] * stalls


def test_two_agents_that_play_ping_pong_are_held_again_only_after_as_many_rounds():
    engine, pair = Engine("{alert: Pong, ping_pong: {}, action: pause}"), (Caller("a"), Caller("b"))

    def play(rounds):
        for sender, receiver in [pair, pair[::-1]] * rounds:
            sender.time_us = receiver.time_us = max(sender.time_us, receiver.time_us)
            engine.feed(sender.log(kind="send"))
            engine.feed(receiver.log(kind="receive", parents=[Ref(sender.builder.agent_id, sender.version)]))
        return len(engine.orders)

    assert play(5) == 1
    engine.feed(held_and_released(pair[engine.orders[0].agent_id == "b"]))
    assert play(2) == 1
    assert play(3) == 2


def test_a_row_orders_for_the_agent_type_or_tag_that_it_names():
    [rule] = scheduled(rules_of("{alert: Q, sql: {every: 1m, query: SELECT 1}, action: stop}"))

    def ordered(**row):
        alerts = RowAlerts()
        alerts.judge(rule, dict.fromkeys(row, "String"), [[*row.values()]], START_US)
        return [(each.target_kind, each.target) for each in alerts.outbox if each.orders]

    assert ordered(agent_id="a", agent_type="loan") == [("agent", "a")]
    assert ordered(agent_type="loan") == [("type", "loan")]
    assert ordered(tags={"release": "2"}) == [("tag", "release=2")]
    assert ordered(agent_id=None, agent_type="loan") == ordered(agent_type="loan", tags={"a": "b"}) == []
    assert ordered(agent_type="") == ordered(tags={"a": "b", "c": "d"}) == []
    with pytest.raises(InvalidInput, match="needs a column that says whom"):
        ordered(name="a")
