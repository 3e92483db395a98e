"""The quick ways to write and measure JSON give what the plain ones do."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from statelog_schemas.state import jsontext

floats = st.floats(allow_nan=False, allow_infinity=False) | st.floats(-1e-3, 1e-3)
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | floats | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=500)
@given(documents)
@example({"\uffff": 1e-7, "\U00010000": [1.5e-9], "a": "(1e-8, 2)", "b": -9.9e-5})
@example("".join(map(chr, range(300))))
@example(1e-7)
def test_canonical_text_is_the_standard_librarys(value):
    expected = json.dumps(value, sort_keys=True, ensure_ascii=False, separators=(",", ":"))
    assert jsontext.canonical(value) == expected.encode()


@pytest.mark.parametrize("digits", ["1", "-1.5", "9.999999999999999"])
def test_a_float_of_each_magnitude_has_its_canonical_spelling(digits):
    for number in (float(f"{digits}e{exponent}") for exponent in range(-323, 308)):
        assert jsontext.canonical([number, {"a": 1}]) == f'[{number!r},{{"a":1}}]'.encode()


def depth(value):
    if type(value) not in (dict, list):
        return 0
    return 1 + max(map(depth, value.values() if type(value) is dict else value), default=0)


@given(documents, st.integers(0, 4))
def test_nesting_is_measured_exactly(value, levels):
    assert jsontext.nests_deeper(value, levels) == (depth(value) > levels)
