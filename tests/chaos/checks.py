"""Compares what the pipeline holds after a run with what the agents were told was written."""

import copy
import json
import random
from collections import Counter

from statelog import History
from statelog_infra.reading import latest_snapshots
from statelog_schemas.messages.alerts import decode_alert
from statelog_schemas.messages.dead_letters import decode_dead_letter
from statelog_schemas.record import chain
from statelog_schemas.state import values
from statelog_schemas.state.jsontext import state_hash
from tests.chaos import script
from tests.support.programs import eventually
from tests.support.workers import read_topic

SETTLE_SECONDS = 90


def check(stack, told, garbage):
    """`told` has each agent's last version. Returns the number of alerts."""
    held = {name: _states(stack.seed, name, last) for name, last in told.items()}
    with History(stack.server.url) as history:
        history.sync(SETTLE_SECONDS)
        _counts(history, told)
        _states_equal(stack, history, held)
        assert history.verify().ok
        for each in (
            lambda: _snapshots(stack, held),
            lambda: _dead_letters(stack, garbage),
            lambda: _alerts(stack, history, told),
        ):
            found = eventually(lambda each=each: stack.supervise() or each(), SETTLE_SECONDS)
    return found


def same(found, wanted, what):
    found, wanted = dict(found), dict(wanted)
    pairs = {key: (found.get(key), wanted.get(key)) for key in found | wanted}
    wrong = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
    assert not wrong, f"{what}, as (found, wanted): {wrong}"
    return True


def _states(seed, name, last):
    states = [script.initial()]
    for version in range(1, last + 1):
        states.append(copy.deepcopy(states[-1]))
        script.change(states[-1], seed, name, version)
    return states


def _counts(history, told):
    for view, count in (("mutations", "count()"), ("activity", "count()"), ("agents", "sum(version + 1)")):
        rows = history.sql(
            f"SELECT agent_id, {count} AS n FROM {view} WHERE agent_type = 'chaos' GROUP BY agent_id"
        )
        same({row["agent_id"]: row["n"] for row in rows}, {name: told[name] + 1 for name in told}, view)
    assert history.sql("SELECT count() AS n FROM branches") == [{"n": 0}]


def _states_equal(stack, history, held):
    chance = random.Random(stack.seed)
    for name, states in held.items():
        records = history.records(name)
        head = chain.Head()
        for record, state in zip(records, states, strict=True):
            head = chain.advance(head, record)
            assert values.decode(head.state) == state, (name, record.version)
        version = chance.randrange(len(states))
        assert history.state(name, version) == states[version], (name, version)


def _snapshots(stack, held):
    found = {
        name: (each.version, each.state_hash, state_hash(json.loads(each.state)))
        for name, each in latest_snapshots(stack.kafka).items()
        if not name.startswith(script.GUARDED)
    }
    wanted = {name: (len(states) - 1, *2 * [state_hash(states[-1])]) for name, states in held.items()}
    return same(found, wanted, "snapshots")


def _dead_letters(stack, garbage):
    letters = [decode_dead_letter(each.value()) for each in read_topic(stack.kafka, stack.kafka.dead_letters)]
    found = dict.fromkeys(((letter.partition, letter.offset) for letter in letters), True)
    return same(found, dict.fromkeys(garbage, True), "dead letters")


def _alerts(stack, history, told):
    stored = history.alerts()
    wanted = {(name, rule): n for name, last in told.items() for rule, n in script.planted(last).items() if n}
    planted = [alert for alert in stored if alert.agent_type != script.GUARDED]
    same(Counter((alert.agent_id, alert.rule) for alert in planted), wanted, "stored alerts")
    for alert in stored:
        if alert.rule == "RiskOutOfRange":
            assert alert.version % script.RISK_EVERY == 0, alert
            assert alert.status == ("firing" if alert.version == told[alert.agent_id] else "resolved"), alert
    published = {decode_alert(each.value()).id for each in read_topic(stack.kafka, stack.kafka.alerts)}
    assert published == {alert.id for alert in stored}
    paged = {alert["id"] for alert in stack.pager.alerts}
    assert paged == published, f"{len(paged)} of {len(published)} alerts reached the webhook"
    return len(stored)
