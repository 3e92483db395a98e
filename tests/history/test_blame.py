"""Blame against a plain replay, on records held in memory."""

import copy
from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from statelog_history.queries import blame
from statelog_history.reader import Span
from statelog_schemas.record import chain as chains
from statelog_schemas.state import pointer
from statelog_schemas.state.pointer import MISSING
from tests.support.chains import Chain


class InMemory:
    def __init__(self, chain):
        self.records = chain.records

    def walk_back(self, _, version):
        return chains.replay(self.records[: version + 1]), reversed(self.records[: version + 1])

    def span(self, _):
        return Span(0, len(self.records) - 1)

    def walk(self, _, first, last):
        return ((self.records[at], chains.replay(self.records[: at + 1])) for at in range(first, last + 1))


def found(chain, path):
    changes = blame.changes(InMemory(chain), "a", path, len(chain.records) - 1)
    return [(change.record.version, change.old, change.new) for change in changes][::-1]


def differences(values):
    pairs = enumerate(zip([MISSING, *values], values, strict=False))
    return [(version, old, new) for version, (old, new) in pairs if old != new]


names = st.sampled_from(["a", "b", "c/d"])
leaves = st.integers(0, 2) | st.sampled_from(["x" * 70, "x" * 75])
trees = st.recursive(leaves, lambda inner: st.dictionaries(names, inner), max_leaves=6)


@given(
    st.lists(st.tuples(st.dictionaries(names, trees), st.booleans()), min_size=1, max_size=8),
    st.lists(names, max_size=3),
)
def test_blame_lists_each_version_at_which_the_value_differs(steps, tokens):
    chain = Chain("a", steps[0][0])
    for state, anchored in steps[1:]:
        chain.add(state, anchor_reason="checkpoint" if anchored else "")
    values = [pointer.lookup(state, tokens) for state in chain.states]
    assert found(chain, pointer.join(tokens)) == differences(values)
    for field in blame.annotate(InMemory(chain), "a", len(steps) - 1):
        values = [pointer.lookup(state, pointer.parse(field["path"])) for state in chain.states]
        assert field["change"]["version"] == differences(values)[-1][0]


@given(st.lists(st.tuples(st.sampled_from(["insert", "remove", "edit"]), st.integers(0, 9)), max_size=12))
def test_blame_follows_an_item_as_its_list_shifts(edits):
    ids, items = count(1), [{"id": 0, "n": 0}]
    chain = Chain("a", {"items": items})
    for edit, place in edits:
        items = copy.deepcopy(items)
        if edit == "insert" or len(items) < 2:
            items.insert(place, {"id": next(ids), "n": 0})
        elif edit == "remove":
            del items[place % len(items)]
        else:
            items[place % len(items)]["n"] += 1
        chain.add({"items": items})
    for place, item in enumerate(items):
        values = [
            next((each["n"] for each in state["items"] if each["id"] == item["id"]), MISSING)
            for state in chain.states
        ]
        assert found(chain, f"/items/{place}/n") == differences(values)
