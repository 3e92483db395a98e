"""Ten times the size takes about ten times the work. Work is counted in lines of Python that are run."""

import sys
from contextvars import copy_context
from difflib import SequenceMatcher

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import statelog
from statelog.http import Http
from statelog_schemas.errors import Conflict
from statelog_schemas.merge import three_way
from statelog_schemas.merge.carried import CarriedDifference
from statelog_schemas.state import jsontext, values
from statelog_schemas.state.diff import diff_ops
from statelog_schemas.state.matching import unmatched_spans

RATIO_MAX = 13


def lines_run(call):
    total = 0

    def trace(*_):
        nonlocal total
        total += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(earlier)
    return total


def items(size, version=0):
    return [{"id": number, "score": version * (number % 2)} for number in range(size)]


@pytest.mark.parametrize(
    "change", [lambda size: items(size, 1), lambda size: items(size)[::2], lambda size: items(size)[::-1]]
)
def test_scattered_changes_to_a_list(log, change):
    def work(size):
        agent, after = log.agent(str(size), initial=items(size)), change(size)
        return lines_run(lambda: agent.record(after))

    assert work(5000) < RATIO_MAX * work(500)


@given(*2 * [st.lists(st.integers(0, 4), min_size=1, max_size=40)])
@settings(max_examples=500)
def test_lists_are_matched_as_difflib_does(old, new):
    codes = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
    assert unmatched_spans(old, new) == [code[1:] for code in codes if code[0] != "equal"]


GROWING = {
    "appended": ([], lambda held, item: held.append(item)),
    "prepended": ([], lambda held, item: held.insert(0, item)),
    "keys": ({}, lambda held, item: held.update({str(item): item})),
    "set": (set(), lambda held, item: held.add(item)),
}


@pytest.mark.parametrize("kind", GROWING)
def test_undoing_the_first_of_many_changes(log, kind):
    empty, add = GROWING[kind]

    def work(size):
        agent, expected = log.agent(str(size), initial={"held": empty}), empty.copy()
        for number in range(size):
            with agent.mutate() as state:
                add(state["held"], number)
            if number:
                add(expected, number)
        lines = lines_run(lambda: agent.undo(1))
        assert agent.state == {"held": expected}
        return lines

    assert work(600) < RATIO_MAX * work(60)


def test_changing_every_value_under_keys_that_are_not_strings(log):
    def work(size):
        agent = log.agent(str(size), initial={number: (number, []) for number in range(size)})

        def change():
            with agent.mutate() as state:
                for key in state:
                    state[float(key)][1].append(1)

        lines = lines_run(change)
        assert agent.state == {number: (number, [1]) for number in range(size)}
        return lines

    assert work(2000) < RATIO_MAX * work(200)


def test_a_failed_transaction_beside_many_other_changes(log):
    def work(size):
        agent, outside = log.agent(str(size), initial=[]), copy_context()

        def append(item):
            with agent.mutate() as state:
                state.append({"id": item})

        (transaction := agent.transaction()).__enter__()
        append("failed")
        for number in range(size):
            outside.run(append, number)
        lines = lines_run(lambda: transaction.__exit__(OSError, OSError(), None))
        assert agent.state == [{"id": number} for number in range(size)]
        return lines

    assert work(500) < RATIO_MAX * work(50)


def test_a_long_walk_asks_the_server_seldom(module_server, tmp_path, monkeypatch):
    with statelog.Log(module_server.url, journal=tmp_path, history_versions=0) as log:
        agent = log.agent("long", initial={"first": 0})
        for number in range(3000):
            agent.record({"first": 1, **({"n": number} if number else {})})
        assert log.flush()
        paths, request = [], Http.request
        monkeypatch.setattr(Http, "request", lambda *a, **k: paths.append(a[1:3]) or request(*a, **k))
        agent.undo(1)
        assert agent.state == {"first": 0, "n": 2999}
        assert 0 < paths.count(("GET", "/v1/records")) <= 4


def edited(state, edits, names):
    """Every new value differs from all others, so that there is one way to line two lists up."""
    state = values.decode(state)
    for kind, place in edits:
        held, name = state["list"], next(names)
        if kind == "insert":
            held.insert(place % (len(held) + 1), {"id": name})
        elif kind == "remove" and held:
            del held[place % len(held)]
        elif kind == "field" and held:
            held[place % len(held)][f"field {place % 2}"] = name
        elif kind == "member":
            state["set"] ^= {place}
        else:
            state[f"key {place}"] = name
    return values.encode(state)


def edit(*kinds):
    return st.tuples(st.sampled_from(kinds), st.integers(0, 7))


LIST_EDIT, OTHER_EDIT = edit("insert", "remove", "field"), edit("member", "key")


@given(st.lists(LIST_EDIT | OTHER_EDIT, max_size=3), st.lists(st.tuples(LIST_EDIT, OTHER_EDIT), max_size=6))
@settings(max_examples=500)
def test_carrying_a_difference_agrees_with_merging_at_each_step(undone, later):
    names = iter(range(100, 1000))
    other = values.encode({"list": [{"id": number} for number in range(6)], "set": {1, 2}})
    real = edited(other, undone, names)
    difference = CarriedDifference(real, other)
    for edits in later:
        after = edited(real, edits, names)
        if not difference.carry_past(diff_ops(real, after)):
            assert jsontext.same(difference.applied_to(real), other)
            return
        try:
            other = three_way.merge(real, other, after)
        except Conflict:
            return
        real = after
        assert jsontext.same(difference.applied_to(real), other)
