"""Ten times the log costs a read about ten times the work, or less. Work is counted, and never timed."""

import itertools
import sys

import pytest

from statelog_history.queries import blame, causality, fields, group_snapshot, sharing
from statelog_history.queries.fleet import FleetRange
from statelog_history.queries.why import why
from statelog_history.reader import Reader
from statelog_schemas.limits import TIME_US_MAX
from statelog_schemas.record import Ref
from tests.support import talk
from tests.support.chains import Chain
from tests.support.stores import put


class Meter:
    """Counts a read's queries, the bytes that they return, its Python calls, and the items that it copies."""

    def __init__(self, store, read):
        self.queries = self.bytes = self.calls = self.copied = 0
        raw = store.engine.raw

        def counted(*arguments):
            self.queries += 1
            self.bytes += len(result := raw(*arguments))
            return result

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(store.engine, "raw", counted)
            sys.setprofile(self._step)
            try:
                self.answer = read(Reader(store))
            finally:
                sys.setprofile(None)

    def _step(self, frame, event, function):
        self.calls += 1
        if event == "c_call" and function.__name__ == "copy" and type(function.__self__) in (list, dict):
            self.copied += len(function.__self__)


def assert_linear(small, large, counts=("bytes", "calls", "copied")):
    """A quadratic cost would come near 100. Anchors take a larger share of a longer log, so 10 is too few."""
    for name in counts:
        assert getattr(large, name) <= 15 * getattr(small, name), name


@pytest.mark.parametrize(("shape", "records"), [(talk.rally, 2001), (talk.relay, 3001), (talk.fan, 5001)])
def test_why_crosses_a_thousand_messages_in_a_few_queries(shape, records, chdb_store):
    def measured(name, size):
        chains, end = shape(name, size)
        put(chdb_store, *chains)
        return Meter(chdb_store, lambda reader: why(reader, end, 6000)), chains[0].common["agent_id"]

    (small, _), (large, first) = measured("few", 100), measured("lot", 1000)
    assert large.answer["origins"] == [{"agent_id": first, "version": 1}]
    assert not large.answer["truncated"]
    assert len(large.answer["nodes"]) >= records
    assert large.queries <= 12
    assert_linear(small, large)


def test_reads_of_a_lead_that_hears_from_two_thousand_helpers(chdb_store):
    def measured(name, size):
        chains, end = talk.fan(name, size)
        put(chdb_store, *chains)
        group = [chain.common["agent_id"] for chain in chains[: size // 2]]
        reads = (
            lambda reader: causality.impact(reader, Ref(end.agent_id, 1), 5000),
            lambda reader: causality.around(reader, end, 0, size),
            lambda reader: group_snapshot.snapshot(reader, group, end),
        )
        return [Meter(chdb_store, read) for read in reads]

    small, large = measured("few", 200), measured("lot", 2000)
    impact, graph, snapshot = (each.answer for each in large)
    assert (len(impact["reached"]), len(snapshot["agents"])) == (2001, 1000)
    assert len(graph["nodes"]) > 4000
    for few, lot in zip(small, large, strict=True):
        assert lot.queries <= 30
        assert_linear(few, lot)


def test_ordering_a_graph_whose_clocks_run_backward(chdb_store):
    def measured(name, size):
        line = [Chain(f"{name}-{n}", {}, start_us=10**15 - n * 10**8) for n in range(size)]
        for sender, receiver in itertools.pairwise(line):
            end = talk.step(
                receiver, kind="receive", parents=[talk.step(sender, kind="send")], clock={f"{name}-0": 1}
            )
        put(chdb_store, *line)
        meter = Meter(chdb_store, lambda reader: causality.impact(reader, Ref(f"{name}-0", 1), 5000))
        assert meter.answer["nodes"][-1]["agent_id"] == end.agent_id
        return meter

    assert_linear(measured("few", 30), measured("lot", 300))


def items(count):
    return [{"status": "new", "n": number} for number in range(count)]


def test_blame_and_annotate_where_one_record_changes_every_second_item(chdb_store):
    def measured(name, size):
        changed = [item | {"status": "done"} if item["n"] % 2 else item for item in items(size)]
        put(chdb_store, Chain(name, {"items": items(size)}).add({"items": changed}))
        blamed = Meter(chdb_store, lambda reader: list(blame.changes(reader, name, "/items/1/status", 1)))
        assert [(change.record.version, change.new) for change in blamed.answer] == [(1, "done"), (0, "new")]
        return blamed, Meter(chdb_store, lambda reader: blame.annotate(reader, name, 1))

    for small, large in zip(measured("few", 300), measured("lot", 3000), strict=True):
        assert_linear(small, large)


def test_reads_of_a_list_that_grows_at_every_version(chdb_store):
    def measured(name, size):
        chain = Chain(name, {"items": []}, agent_type=name)
        for item in items(size):
            chain.add_logged({"items": [*chain.head.state["items"], item]})
        put(chdb_store, chain)
        fleet = FleetRange(0, TIME_US_MAX, name)
        held = Meter(chdb_store, lambda reader: fields.held(reader, "/items/*/n", size - 1, fleet, 10))
        assert [row["version"] for row in held.answer["rows"]] == [size]
        return held, Meter(chdb_store, lambda reader: list(blame.changes(reader, name, "/items/0", size)))

    (few_held, few_blamed), (held, blamed) = measured("few", 300), measured("lot", 3000)
    assert_linear(few_blamed, blamed)
    # Walking forward keeps each version's state intact, and so copies the list for each.
    assert_linear(few_held, held, ("bytes", "calls"))


def test_conflicts_between_replicas_that_never_merge(chdb_store):
    def measured(resource, size):
        for name in ("east", "west"):
            chain = Chain(f"{resource}-{name}", {"doc": {"east": 0, "west": 0, "both": ""}})
            chain.add_logged(chain.head.state, resources={resource: "/doc"})
            for change in [*({name: number + 1} for number in range(size)), {"both": name}]:
                chain.add_logged({"doc": chain.head.state["doc"] | change})
            put(chdb_store, chain)
        meter = Meter(chdb_store, lambda reader: list(sharing.conflicts(reader, resource)))
        assert [pair["first"]["path"] for pair in meter.answer] == ["/both"]
        return meter

    assert_linear(measured("few", 50), measured("lot", 500))
