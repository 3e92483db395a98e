from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import pytest

import statelog
from tests.support.server import Server

ODD = [
    "o'brien",
    "back\\slash\\",
    "'); DROP TABLE records; --",
    "{id:String}",
    "100%s %(x)s",
    "é\n\t\0😀",
    "",
]


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parameters")
    with Server(folder) as server, statelog.History(server.url) as history:
        with statelog.Log(server.url, journal=folder / "journal") as log:
            for name in ("o'brien", "plain"):
                log.agent(name, initial={"n": 0}).record({"n": 1})
        yield history


def test_text_stays_text(history):
    for text in ODD:
        query = "SELECT {id:String} AS one, {ids:Array(String)} AS all, {id:Nullable(String)} AS cast"
        assert history.sql(query, {"id": text, "ids": ODD}) == [{"one": text, "all": ODD, "cast": text}]
    assert history.sql("SELECT '{id:String}' AS kept -- {other:String}") == [{"kept": "{id:String}"}]


@pytest.mark.parametrize(
    ("kind", "value", "wanted"),
    [
        ("Int64", -3, -3),
        ("UInt8", "7", 7),
        ("Float64", 0.1, 0.1),
        ("Bool", True, True),
        ("String", 17, "17"),
        ("Nullable(String)", None, None),
        ("Decimal(9, 2)", Decimal("1.25"), 1.25),
        ("Array(UInt8)", (1, 2), [1, 2]),
        ("Array(String)", [], []),
        ("Array(String)", "['a', 'b']", ["a", "b"]),
        ("Date", date(2026, 3, 1), date(2026, 3, 1)),
        ("DateTime", "2026/03/01 09:30", datetime(2026, 3, 1, 9, 30, tzinfo=UTC)),
        (
            "DateTime64(6)",
            datetime(2026, 3, 1, 11, 30, 0, 5, timezone(timedelta(hours=2))),
            datetime(2026, 3, 1, 9, 30, 0, 5, UTC),
        ),
        ("Nullable(DateTime)", datetime(2026, 3, 1), datetime(2026, 3, 1, tzinfo=UTC)),
    ],
)
def test_a_value_takes_its_type(history, kind, value, wanted):
    assert history.sql(f"SELECT {{x:{kind}}} AS x", {"x": value}) == [{"x": wanted}]


def test_parameters_work_in_lists_limits_and_views(history):
    query = "SELECT agent_id FROM mutations WHERE agent_id IN {ids:Array(String)} LIMIT {n:UInt8}"
    assert history.sql(query, {"ids": {"o'brien"}, "n": 1}) == [{"agent_id": "o'brien"}]
    assert history.sql(query, {"ids": [], "n": 9}) == []
    query = "SELECT * FROM top_mutators(since = {since:DateTime64(6)}, until = {until:DateTime64(6)})"
    assert len(history.sql(query, {"since": "1h ago", "until": "now"})) == 2


@pytest.mark.parametrize(
    ("query", "values", "cause"),
    [
        ("SELECT {a:String}", {"b": 1}, "parameter a has no value"),
        ("SELECT * FROM {a:Identifier}", {"a": "tombstones"}, "not for a table"),
        ("SELECT {a:UInt8}", {"a": 300}, "UInt8"),
        ("SELECT {a:DateTime}", {"a": "03/01/2026"}, "year first"),
        ("SELECT {a:DateTime}", {"a": datetime(1960, 1, 1)}, "from 1970-01-01"),
        ("SELECT {a:Array(DateTime64(6))}", {"a": [datetime(2500, 1, 1)]}, "to 2299-12-31"),
        ("SELECT {a:Nullable(Date)}", {"a": date(1960, 1, 1)}, "from 1970-01-01"),
        ("SELECT {a:Date}", {"a": "2026-02-30"}, "no date"),
        ("SELECT {a:String}", {"a": {"b": 1}}, "parameter a must be"),
        ("SELECT {a:String}", {"a": object()}, "no type for"),
        ("SELECT {a:String}", {"a": "\ud800"}, "cannot be sent"),
        ("SELECT {a:String}", ["a"], "by name"),
        ("SELECT {a:String}, {a:String}", {"a": 40_000 * "x"}, "65,536 bytes"),
    ],
)
def test_a_mistake_is_named(history, query, values, cause):
    with pytest.raises(statelog.StatelogError, match=cause):
        history.sql(query, values)


def test_a_data_frame_has_typed_columns_even_when_empty(history):
    query = "SELECT agent_id, version, time FROM mutations WHERE agent_id IN {ids:Array(String)}"
    frame = history.sql(query, {"ids": ["plain"]}, frame=True)
    assert (frame.version.sum(), str(frame.time.dt.tz)) == (1, "UTC")
    assert len(history.sql(query, {"ids": frame.agent_id})) == 2
    empty = history.sql(query, {"ids": []}, frame=True)
    assert list(empty.columns) == ["agent_id", "version", "time"]
    assert (empty.version.dtype, empty.time.dtype) == (frame.version.dtype, frame.time.dtype)


def test_a_data_frame_keeps_integers_exact_beside_a_null(history):
    query = """SELECT arrayJoin([9007199254740993, NULL]) AS n, 18446744073709551615 AS most, nan AS odd,
        CAST(NULL, 'Nullable(Float64)') AS cost, CAST(NULL, 'Nullable(DateTime)') AS ended, [n] AS list"""
    frame = history.sql(query, frame=True)
    assert (int(frame.n[0]), int(frame.most[0]), frame.n.isna().sum()) == (2**53 + 1, 2**64 - 1, 1)
    assert (frame.cost.dtype, str(frame.ended.dt.tz), frame.list[1]) == ("float64", "UTC", [None])
