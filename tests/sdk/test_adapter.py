"""The public way for an adapter to write."""

from datetime import UTC, datetime, timedelta

import pytest

import statelog
from statelog import adapter
from statelog.adapter import Details, Encoded
from statelog_schemas.times import to_us
from tests.support.journals import records, replayed

MARCH = datetime(2026, 3, 1, tzinfo=UTC)


def test_details_reach_the_record(log):
    lead, source = log.agent("lead", initial={}), log.agent("source", initial={})
    lead.receive(source.send())
    agent = adapter.open_agent(log, "a", {"n": 0}, Details(time=MARCH, parents=[lead], ext={"x.step": "0"}))
    later = MARCH + timedelta(seconds=5)
    trace = {"trace_id": "ab" * 16, "span_id": "cd" * 8}
    adapter.write(agent, {"n": 1}, Details(intent="counted", time=later, parents=[("other", 4)], **trace))
    adapter.write(agent, details=Details(time=MARCH, ext={"x.step": "2"}), kind="checkpoint")

    first, second, third = records(log, "a")
    assert (first.kind, first.clock, agent.parent) == ("init", {"lead": 1, "source": 1}, ("lead", 1))
    assert (second.intent, second.parents, second.clock) == ("counted", [("other", 4)], {"other": 4})
    assert (second.trace_id, second.span_id) == tuple(trace.values())
    assert [each.time_us for each in (first, second, third)] == [to_us(MARCH), to_us(later), to_us(later)]
    assert (third.kind, third.anchor.state) == ("checkpoint", '{"n":1}')
    family = {"statelog.family": "lead", "statelog.depth": "1"}
    own = [(2, {"x.step": "2"}), (1, {}), (0, {"x.step": "0"})]
    assert list(adapter.recent_extensions(agent)) == [(version, ext | family) for version, ext in own]


def test_an_encoded_state_is_masked_like_any_other(log):
    agent = adapter.open_agent(log, "a", {"n": 0}, secrets="ssn")
    adapter.write(agent, Encoded({**adapter.encoded_state(agent), "ssn": "123-45-6789"}))
    assert agent.state == {"n": 0, "ssn": "123-45-6789"}
    assert replayed(log, "a")[-1] == {"n": 0, "ssn": statelog.Masked()}
    assert adapter.write(agent, agent.state) == 1


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"ext": {"selective": "true"}}, "mutate", "statelog's own"),
        ({"ext": {"step": 1}}, "mutate", "needs a string"),
        ({"trace_id": "ABC"}, "mutate", "hexadecimal"),
        ({"time": 1.5}, "mutate", "datetime"),
        ({"parents": [("b", -1)]}, "mutate", "A parent is"),
        ({}, "resolve", "kind must be"),
    ],
)
def test_bad_details_are_refused_and_nothing_is_logged(log, fields, kind, words):
    agent = adapter.open_agent(log, "a", {})
    with pytest.raises(statelog.InvalidInput, match=words):
        adapter.write(agent, {"n": 1}, Details(**fields), kind)
    assert (agent.version, agent.state) == (0, {})
