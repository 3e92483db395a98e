"""Reads have limits, end with their client, and never hold up a write."""

import http.client
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlencode

import orjson
import pytest
import urllib3

import statelog
from statelog_schemas.api.health import GetLive, GetReady
from statelog_schemas.api.mutations import PostMutation
from statelog_server.api import lanes, pacing
from tests.support.chains import Chain
from tests.support.programs import eventually
from tests.support.server import Server

VERSIONS = 3000
# Well within the limit for one version, and minutes over all of them.
SLOW = "state.items.exists(a, state.items.exists(b, a + b + state.n < 0))"
BISECT = f"/v1/bisect?{urlencode({'agent': 'long', 'expression': SLOW})}"
ENDLESS_SQL = """SELECT sum(cityHash64(a.version, b.version, c.version))
    FROM mutations AS a, mutations AS b, mutations AS c"""


def long_agent():
    items = list(range(150))
    chain = Chain("long", {"items": items, "n": 0})
    for n in range(1, VERSIONS):
        chain.add_logged({**chain.head.state, "n": n})
    return chain.messages


@pytest.fixture(scope="module")
def loaded(module_server):
    module_server.send(long_agent())
    return module_server


def begin(clients, server, path, body=None):
    """Send a request, and do not wait for its answer."""
    connection = clients.enter_context(closing(http.client.HTTPConnection("127.0.0.1", server.port)))
    connection.request("POST" if body else "GET", path, body, {"Content-Type": "application/json"})
    return connection


def wait_for_load(server, lane, running, waiting, timeout=60):
    def load():
        found = statelog.History(server.url).status()["lanes"][lane.name]
        return found["running"], found["waiting"]

    eventually(lambda: load() == (running, waiting), timeout=timeout)


def test_storing_health_and_resuming_go_on_while_reads_fill_their_lane(pipeline, tmp_path):
    server, scans = pipeline, lanes.SCANS
    server.send(long_agent())
    with ExitStack() as clients:
        for _ in range(scans.at_once + scans.waiting_max):
            begin(clients, server, BISECT)
        wait_for_load(server, scans, scans.at_once, scans.waiting_max)
        refusal = urllib3.request("GET", server.url + BISECT, retries=False)
        assert (refusal.status, refusal.headers["Retry-After"]) == (503, "1")
        assert "busy with scans: 4 are running and 64 are waiting" in refusal.json()["error"]["message"]

        assert server.http.ask(GetLive()) == {"status": "alive"}
        assert server.http.ask(GetReady()) == {"status": "ready"}
        assert server.http.ask(PostMutation(agent="posted", state={"n": 1}))["logged"]
        with statelog.Log(server.url, journal=tmp_path / "journal") as log:
            assert log.agent("posted").state == {"n": 1}
            log.agent("new", initial={"n": 2})
            assert log.flush(timeout=60)
        server.settle()
        assert statelog.History(server.url).state("new") == {"n": 2}
        assert statelog.History(server.url).status()["lanes"]["scans"]["running"] == scans.at_once
    wait_for_load(server, scans, 0, 0)
    load = statelog.History(server.url).status()["lanes"]["scans"]
    assert load["cancelled"] + load["refused"] == scans.at_once + scans.waiting_max + 1
    assert "Traceback" not in server.output.read_text()


def test_of_a_hundred_verifications_at_once_each_that_waits_gets_its_answer(loaded):
    loaded.send(Chain("short", {"n": 0}).messages)
    history = statelog.History(loaded.url)
    leaving = lanes.AUDITS.at_once + lanes.AUDITS.waiting_max
    patient = 100 - leaving
    with ThreadPoolExecutor(patient) as pool:
        with ExitStack() as clients:
            for _ in range(leaving):
                begin(clients, loaded, "/v1/verify?agent=long")
            results = [pool.submit(history.verify, "short") for _ in range(patient)]
            eventually(lambda: history.status()["lanes"]["audits"]["refused"])
            assert loaded.http.ask(PostMutation(agent="meanwhile", state={}))["logged"]
        assert [(each.result().ok, each.result().records) for each in results] == [(True, 1)] * patient


def test_sql_ends_in_clickhouse_when_its_client_leaves(loaded):
    with ExitStack() as clients:
        for _ in range(lanes.SQL.at_once):
            begin(clients, loaded, "/v1/sql", orjson.dumps({"sql": ENDLESS_SQL}))
        wait_for_load(loaded, lanes.SQL, lanes.SQL.at_once, 0)
    # Left to itself, each would hold its place for 30 s.
    wait_for_load(loaded, lanes.SQL, 0, 0, timeout=20)
    assert statelog.History(loaded.url).sql("SELECT 1 AS n") == [{"n": 1}]


def test_a_read_ends_at_its_time_limit(tmp_path):
    with Server(tmp_path, "--read-timeout", "1s") as server:
        server.send(long_agent())
        with pytest.raises(statelog.LimitExceeded, match="more than 1 s.*--read-timeout"):
            statelog.History(server.url).bisect("long", SLOW)
        wait_for_load(server, lanes.SCANS, 0, 0)


class Clock:
    """Stands for the module `time`."""

    def __init__(self):
        self.now = self.cpu = 1.0

    def monotonic(self):
        return self.now

    def thread_time(self):
        return self.cpu

    def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize(("storing", "share"), [(False, 1), (True, pacing.SHARE_WHILE_STORING)])
def test_a_read_gives_way_only_while_something_is_stored(storing, share, monkeypatch):
    monkeypatch.setattr(pacing, "time", clock := Clock())
    pace = pacing.Pacer(lambda: storing).for_one_read()
    for _ in range(10_000):
        clock.now, clock.cpu = clock.now + 0.0001, clock.cpu + 0.0001
        pace()
    assert (clock.cpu - 1) / (clock.now - 1) == pytest.approx(share, rel=0.02)
