import json

import jsonpatch
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from statelog_schemas.errors import PatchError
from statelog_schemas.state import patch, values
from statelog_schemas.state.diff import diff_ops
from statelog_schemas.state.jsontext import canonical
from statelog_schemas.state.ops import Op, apply_ops, invert
from tests.support import shared, strategies
from tests.support.strategies import exact

lists = st.lists(st.integers(0, 4) | st.fixed_dictionaries({"a": st.integers(0, 2)}), max_size=25)


@settings(max_examples=400)
@given(st.tuples(strategies.values, strategies.values) | st.tuples(lists, lists))
def test_diff_apply_and_invert_round_trip(pair):
    before = values.encode(pair[0])
    after = values.encode(pair[1], like=before)
    untouched = canonical(before)
    ops = diff_ops(before, after)
    assert exact(values.decode(apply_ops(before, ops))) == exact(pair[1])
    assert exact(values.decode(apply_ops(after, invert(ops)))) == exact(pair[0])
    assert canonical(before) == untouched
    assert exact(patch.apply(pair[0], patch.diff(*pair))) == exact(pair[1])


@given(lists, lists)
def test_another_library_applies_our_patches(before, after):
    assert jsonpatch.apply_patch({"k": before}, patch.diff({"k": before}, {"k": after})) == {"k": after}


@pytest.mark.parametrize("name", ["tests.json", "spec_tests.json"])
def test_the_public_json_patch_cases(name):
    cases = [
        case for case in json.loads(shared.data(f"json-patch/{name}").read_text()) if not case.get("disabled")
    ]
    assert cases
    for case in cases:
        if "error" in case:
            with pytest.raises(PatchError):
                patch.apply(case["doc"], case["patch"])
        else:
            assert exact(patch.apply(case["doc"], case["patch"])) == exact(case["expected"]), case


@pytest.mark.parametrize("distinct", [500, 2])
def test_a_sliding_window_is_two_ops(distinct):
    messages = [{"text": n % distinct} for n in range(500)]
    ops = diff_ops(messages, [*messages[1:], {"text": "new"}])
    assert [(op.op, op.path) for op in ops] == [("remove", "/0"), ("add", "/499")]


def test_an_edited_item_is_paired_with_its_former_self():
    before = [{"id": 1, "text": "a"}, {"id": 2, "text": "b"}]
    assert [op[:2] for op in diff_ops(before, [{"id": 2, "text": "c"}])] == [
        ("remove", "/0"),
        ("replace", "/0/text"),
    ]


def test_a_long_string_logs_only_its_new_end():
    assert diff_ops({"s": "x" * 100}, {"s": "x" * 100 + "yz"}) == [Op("append", "/s", "", '"yz"')]


def test_a_new_embedding_is_one_op():
    assert len(diff_ops([n / 7 for n in range(1, 500)], [-n / 7 for n in range(1, 500)])) == 1


def test_a_reorder_of_keys_is_no_change():
    assert diff_ops({"a": 1, "b": {"c": 1, "d": 2}}, {"b": {"d": 2, "c": 1}, "a": 1}) == []


@pytest.mark.parametrize(
    "op",
    [
        Op("add", "/n", "", "2"),
        Op("add", "/items/3", "", "2"),
        Op("add", "/n/x", "", "2"),
        Op("add", "/deep", "", "[" * 300 + "]" * 300),
        Op("replace", "/n", "1.0", "2"),
        Op("replace", "/n", "1", "{"),
        Op("replace", "n", "1", "2"),
        Op("remove", "/absent", "1", ""),
        Op("remove", "/n", "", ""),
        Op("append", "/n", "", '"x"'),
        Op("trim", "/s", '"x"', ""),
    ],
)
def test_an_op_that_does_not_fit_is_refused_with_its_path(op):
    with pytest.raises(PatchError) as refusal:
        apply_ops({"n": 1, "items": [], "s": "abc"}, [op])
    assert refusal.value.path == op.path
