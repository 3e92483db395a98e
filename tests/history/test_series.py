"""A number's series, a branch's states, and damage in the graph: what the console draws."""

from decimal import Decimal

import pytest

from statelog_history.queries import blame, causality
from statelog_history.queries.branches import BranchReader
from statelog_history.queries.series import series
from statelog_history.reader import Reader
from statelog_history.sql.spreadsheet import to_csv
from statelog_schemas.errors import BrokenChain, NotFound, UnknownAgent, UnknownVersion
from statelog_schemas.limits import VERSION_MAX
from statelog_schemas.record import Ref
from tests.support.chains import Chain
from tests.support.stores import put, tamper


def counting(agent_id, values):
    chain = Chain(agent_id, {"n": values[0]})
    for value in values[1:]:
        chain.add({"n": value})
    return chain


def plotted(store, path, first=0, last=VERSION_MAX, version=None):
    points = series(Reader(store), "a", path, first, last, 500, version)["points"]
    return [(point["version"], point["path"], point["value"]) for point in points]


def test_a_bucket_names_the_versions_of_its_extremes(chdb_store):
    put(chdb_store, counting("a", [1, 9, -4, 2, 2, "none", Decimal("0.25"), 3]))
    first, second = series(Reader(chdb_store), "a", "/n", 0, VERSION_MAX, 2)["points"]
    assert (first["max"], first["max_at"]["version"], first["min"], first["min_at"]["version"]) == (
        9,
        1,
        -4,
        2,
    )
    assert (second["min"], second["min_at"]["version"], second["value"]) == (0.25, 6, 3)
    assert plotted(chdb_store, "/n", 4, 5) == [(4, "/n", 2), (5, "/n", None)]
    assert plotted(chdb_store, "/n", 50) == []


def test_an_item_is_followed_both_ways_as_its_list_shifts(chdb_store):
    def state(**prices):
        return {"cart": [{"sku": sku, "note": sku * 9, "price": price} for sku, price in prices.items()]}

    chain = Chain("a", state(x=100))
    for prices in (
        {"x": 100, "y": 1},
        {"x": 100, "y": 2},
        {"y": 2},
        {"y": 3},
        {"z": 50, "y": 3},
        {"z": 50, "y": 4},
    ):
        chain.add(state(**prices))
    put(chdb_store, chain.add(state(z=50)))
    whole = [
        (1, "/cart/1/price", 1),
        (2, "/cart/1/price", 2),
        (4, "/cart/0/price", 3),
        (6, "/cart/1/price", 4),
    ]
    whole.append((7, "/cart/1/price", None))
    assert plotted(chdb_store, "/cart/0/price", version=3) == whole
    assert plotted(chdb_store, "/cart/1/price", version=6) == whole
    assert plotted(chdb_store, "/cart/1/price", 3, 4, version=1) == [(3, "/cart/0/price", 2), whole[2]]
    assert plotted(chdb_store, "/cart/1/price", 1, 2, version=6) == whole[:2]
    assert [value for *_, value in plotted(chdb_store, "/cart/0/price")] == [100, 2, 3, 50]


def test_an_edited_row_breaks_the_series_and_shows_in_the_graph(store):
    spiked = counting("a", [1, 99, 1])
    put(store, spiked, Chain("b", {}, parents=[Ref("a", 1)]))
    reader = Reader(store)
    assert causality.around(reader, None, 0, 10)["problems"] == []
    smoothed = "ops = [('replace', '/n', '1', '1')]"
    tamper(store, f"ALTER TABLE records UPDATE {smoothed} WHERE agent_id = 'a' AND version = 1")
    message = "Version 1 of agent 'a' does not match its hash."
    with pytest.raises(BrokenChain, match=message):
        plotted(store, "/n")
    for point in (None, Ref("a", 2), Ref("b", 0)):
        assert [each["message"] for each in causality.around(reader, point, 0, 10)["problems"]] == [message]


def test_a_branch_reads_as_its_writer_saw_it(store):
    main = counting("a", [0, 1, 2, 3, 4, 5])
    second = main.branch(1, "w%2").add({"n": 20}).add({"n": 30})
    third = second.branch(2, "w3").add({"n": 300}).add({"n": 400})
    put(store, main)
    put(store, second.records[2:], third.records[3:])
    for writer, chain in (("w%2", second), ("w3", third)):
        reader = BranchReader(Reader(store), "a", writer)
        assert [reader.head("a", at).state for at in range(reader.latest("a") + 1)] == chain.states
        changes = blame.changes(reader, "a", "/n", reader.latest("a"))
        assert [{"n": change.new} for change in changes] == chain.states[::-1]
        with pytest.raises(UnknownVersion):
            reader.head("a", 5)
    with pytest.raises(NotFound, match="no branch by writer 'w1'"):
        BranchReader(Reader(store), "a", "w1")
    with pytest.raises(UnknownAgent):
        BranchReader(Reader(store), "nobody", "w1")


def test_csv_keeps_every_digit():
    digits = "-12345678901234567890.123456789"
    result = f'{{"meta": [{{"name": "a"}}, {{"name": "b"}}], "data": [[{digits}, [{{"k": {digits}}}]]]}}'
    assert to_csv(result.encode()).decode() == f'a,b\r\n{digits},"[{{""k"": {digits}}}]"\r\n'
