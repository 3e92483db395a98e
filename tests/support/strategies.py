"""Generated values, and an equality that is independent of the product's own."""

import datetime as dt

from hypothesis import strategies as st

keys = st.sampled_from(["a", "b", "", "a/b", "~0", "-", "0", "$sl:tuple", "$sl:key:1", "é", "\ud800", "\0"])
json_scalars = st.one_of(
    st.sampled_from([None, True, False, 0, 1, 1.0, 0.0, -0.0, "x" * 70, "x" * 80]),
    st.integers(-5, 5),
    st.text(max_size=4),
)
hashables = st.one_of(
    json_scalars,
    st.sampled_from([2**70, -(2**63) - 1, 1e22, float("inf"), "\udc00\ud800", "\ud83d\ude00", (1, 2)]),
    st.binary(max_size=3),
    st.datetimes(timezones=st.sampled_from([None, dt.UTC])),
    st.dates(),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.uuids(),
)
values = st.recursive(
    hashables | st.just(float("nan")) | st.sets(hashables, max_size=3),
    lambda inner: st.one_of(
        st.lists(inner, max_size=5),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(keys | st.integers(0, 2), inner, max_size=4),
    ),
    max_leaves=12,
)


def exact(value):
    """A form that compares equal only if types and values are the same throughout."""
    if isinstance(value, dict):
        return "dict", sorted((repr(key), repr(exact(item))) for key, item in value.items())
    if isinstance(value, set | frozenset):
        return type(value).__name__, sorted(repr(exact(item)) for item in value)
    if isinstance(value, list | tuple):
        return type(value).__name__, [exact(item) for item in value]
    return repr(value)
